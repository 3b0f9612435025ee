"""The host side of a plan, as the Python text that the runtime runs."""

from __future__ import annotations

import keyword
from collections.abc import Sequence
from typing import Any

from retrograde.compiler.analysis.flow import written_in
from retrograde.compiler.codegen.cuda import kernel, kernel_name, kernel_params
from retrograde.compiler.codegen.names import Names, names_for
from retrograde.ir.core import Buffer, Const, Entry, Function, Op, Region, Value, free_in
from retrograde.ir.launch import Launch, threads_of
from retrograde.ir.ops import Alloc, Apply, Clear, Copy, Load, Parallel, Require, Resident, SizeOf
from retrograde.ir.types import BOOL, I64
from retrograde.plan.plan import Plan
from retrograde.plan.request import Request

_PRELUDE = """\
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import convert, evaluate, trips
from retrograde.ir.types import Scalar

known = {}

def remembered(measure, host, key):
    found = known.get(key)
    if found is None:
        if len(known) > 1024:
            known.clear()
        found = known[key] = measure(host, *key)
    return found
"""
_PLAIN = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "trips": "trips({}, {}, {})"}
_ANY_TYPE = {
    "min": "min({}, {})",
    "max": "max({}, {})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "select": "{1} if {0} else {2}",
}


def forward_plan(plan: Function, *, fast_math: bool, checked: bool) -> Plan:
    written = written_in(Launch(plan).body.ops)
    positions = frozenset(at for at, argument in enumerate(plan.body.params[7:]) if argument in written)
    return _printed(plan, fast_math, checked)._replace(written=positions)


def gradient_plan(plan: Function, entry: Entry, request: Request, *, fast_math: bool) -> Plan:
    needed = _needed_of_arrays(plan, len(entry.signature.leaves()) + len(entry.variables))
    return _printed(plan, fast_math, request.checked)._replace(**needed)


def _needed_of_arrays(plan: Function, count: int) -> dict[str, Any]:
    ops = plan.body.walk()
    used = {value for op in ops if not isinstance(op, SizeOf) for value in op.operands if isinstance(value, Buffer)}
    used |= {value for op in ops for region in op.regions for value in region.yields if isinstance(value, Buffer)}
    sized = {op.operands[0] for op in ops if isinstance(op, SizeOf)}
    arguments = list(enumerate(plan.body.params[7 : 7 + count]))
    return {
        "used": frozenset(at for at, value in arguments if value in used),
        "sized": frozenset(at for at, value in arguments if value in sized),
    }


def _printed(plan: Function, fast_math: bool, checked: bool) -> Plan:
    """`plan` takes the grid, the block, the bytes of shared memory, and then the values."""
    order = plan.body.params[7:]
    launches = [op for op in plan.body.find(Parallel) if op.level == "blocks"]
    params = {blocks: kernel_params(blocks, order) for blocks in launches}
    kernels = tuple(kernel(blocks, params[blocks], fast_math=fast_math, checked=checked) for blocks in launches)
    names = names_for(lambda names: _Host(plan, params, names).text, keyword.kwlist)
    return Plan(kernels, _Host(plan, params, names).text)


def _partition(plan: Region) -> tuple[list[Op], list[Op]]:
    """The operations that depend on no address and no count, and the others."""
    fixed: list[Op] = []
    steps: list[Op] = []
    varying: set[Value] = set()
    for op in plan.ops:
        pure = isinstance(op, Apply | SizeOf | Resident | Require) and varying.isdisjoint(op.operands)
        (fixed if pure else steps).append(op)
        varying.update(() if pure else op.results)
    return fixed, steps


class _Host:
    """What follows from a launch's sizes alone goes in a function of its own, whose answers are remembered."""

    def __init__(self, plan: Function, launches: dict[Parallel, list[Value]], taken: Names) -> None:
        self.launches = launches
        self.numbers = {blocks.name: number for number, blocks in enumerate(launches)}
        self.names: dict[Value, str] = {}
        self.taken = taken
        self.lines = [_PRELUDE]
        self.depth = 0
        params = plan.body.params
        self.arguments = params[7:]
        self.names[params[6]] = "shared_mem"
        fixed, steps = _partition(plan.body)
        inputs = [value for value in free_in(fixed) if value not in params[:7] and not isinstance(value, Buffer)]
        outputs = [value for value in free_in(steps) if value.op in fixed]

        def unpack(ops: Sequence[Op]) -> None:
            for extents, source in ((params[:3], "grid"), (params[3:6], "block")):
                if not set(extents).isdisjoint(free_in(ops)):
                    self.line(f"{self.tuple(extents)} = {source}")

        if fixed:
            self.line(f"def measure(host, grid, block, shared_mem, sizes, {', '.join(map(self.of, inputs))}):")
            self.depth = 1
            unpack(fixed)
            self.region(Region(ops=fixed))
            self.line(f"return {self.tuple(outputs)}\n")
        self.depth = 0
        self.line("def run(host, grid, block, shared_mem, values, sizes):")
        self.depth = 1
        self.line(f"{self.tuple(self.arguments)} = values")
        unpack(steps)
        if fixed:
            given = ", ".join(["grid", "block", "shared_mem", "tuple(sizes)", *map(self.of, inputs)])
            self.line(f"{self.tuple(outputs)} = remembered(measure, host, ({given}))")
        self.region(Region(ops=steps))
        self.text = "\n".join(self.lines) + "\n"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def of(self, value: Value) -> str:
        if isinstance(value, Const):
            return repr(value.value)
        if value not in self.names:
            self.names[value] = self.taken.new(value.name)
        return self.names[value]

    def tuple(self, values: Sequence[Value]) -> str:
        return f"({', '.join(map(self.of, values))}{',' * (len(values) == 1)})"

    def region(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, Require):
                self.line(f"if not {self.of(op.operands[0])}:")
                self.line(f"    raise ArgumentError({op.message!r}.format(*{self.tuple(op.operands[1:])}))")
            else:
                self.line(f"{self.of(op.result)} = {self.expression(op)}" if op.results else self.expression(op))

    def expression(self, op: Op) -> str:
        operands = [self.of(value) for value in op.operands]
        if isinstance(op, Apply):
            return _arithmetic(op, operands)
        if isinstance(op, Parallel):
            threads = threads_of(op)
            shared = [
                self.of(inner.operands[0]) for inner in op.body.ops if isinstance(inner, Alloc) and inner.operands
            ]
            shape = f"{self.tuple(op.operands)}, {self.tuple(threads.operands)}, {' + '.join(shared) or 0}"
            return (
                f"host.launch({self.numbers[op.name]}, {shape}, {self.tuple(self.launches[op])})  # {kernel_name(op)}"
            )
        if isinstance(op, SizeOf):
            return f"sizes[{self.arguments.index(op.operands[0])}]"
        if isinstance(op, Resident):
            return f"host.resident_blocks({self.numbers[op.kernel]}, {', '.join(operands)})"
        if isinstance(op, Load):
            return f"host.read({operands[0]} + {operands[1]} * {op.type.size}, {op.type.dtype!r})"
        methods: dict[type[Op], str] = {Alloc: "allocate", Clear: "clear", Copy: "copy"}
        return f"host.{methods[type(op)]}({', '.join(operands)})"


def _arithmetic(op: Apply, operands: list[str]) -> str:
    source, type = op.operands[-1].type, op.result.type
    if op.function == "cast":
        fits = not source.is_float and type.lowest <= source.lowest and source.highest <= type.highest
        return operands[0] if fits else f"convert({operands[0]}, Scalar.{type.name})"
    if op.function in _ANY_TYPE:
        return _ANY_TYPE[op.function].format(*operands)
    if type is I64 and op.function in _PLAIN and (op.function != "trips" or isinstance(op.operands[2], Const)):
        return _PLAIN[op.function].format(*operands)
    if type is BOOL and op.function in ("and", "or", "not"):
        return f"not {operands[0]}" if op.function == "not" else f" {op.function} ".join(operands)
    # The kernel may guard a division that the host does regardless.
    return f"evaluate({op.function!r}, [{', '.join(operands)}], Scalar.{source.name}, Scalar.{type.name}) or 0"

"""The host side of a plan, as the Python text that the runtime runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.emit.cuda import kernel, kernel_name, kernel_params
from retrograde.emit.names import identifier
from retrograde.ir.core import Const, Function, Op, Region, Value
from retrograde.ir.launch import threads_of
from retrograde.ir.ops import Alloc, Apply, Clear, Copy, If, Load, Parallel, Require, Resident, SizeOf
from retrograde.ir.types import BOOL, I64
from retrograde.program import Program

_PRELUDE = """\
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import convert, evaluate, trips
from retrograde.ir.types import Scalar

def run(host, grid, block, shared_mem, values, sizes):"""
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


def program(plan: Function, *, fast_math: bool, checked: bool = False, written: Iterable[int] = ()) -> Program:
    """`plan` takes the grid, the block, the bytes of shared memory, and then the values."""
    order = plan.body.params[7:]
    launches = [op for op in plan.body.find(Parallel) if op.level == "blocks"]
    params = {blocks: kernel_params(blocks, order) for blocks in launches}
    kernels = tuple(kernel(blocks, params[blocks], fast_math=fast_math, checked=checked) for blocks in launches)
    return Program(kernels, _Host(plan, params).text, frozenset(written))


class _Host:
    def __init__(self, plan: Function, launches: dict[Parallel, list[Value]]) -> None:
        self.launches = launches
        self.numbers = {blocks.name: number for number, blocks in enumerate(launches)}
        self.names: dict[Value, str] = {}
        self.lines = [_PRELUDE]
        self.depth = 1
        params = plan.body.params
        self.arguments = params[7:]
        for targets, source in ((params[:3], "grid"), (params[3:6], "block"), (self.arguments, "values")):
            if targets:
                self.line(f"{self.tuple(targets)} = {source}")
        self.names[params[6]] = "shared_mem"
        self.region(plan.body)
        self.text = "\n".join(self.lines) + "\n"

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def of(self, value: Value) -> str:
        if isinstance(value, Const):
            return repr(value.value)
        return self.names.setdefault(value, f"{identifier(value.name) or 't'}_{len(self.names)}")

    def tuple(self, values: Sequence[Value]) -> str:
        return f"({', '.join(map(self.of, values))}{',' * (len(values) == 1)})"

    def region(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, If | Require):
                self.line(f"if {'not ' * isinstance(op, Require)}{self.of(op.operands[0])}:")
                self.depth += 1
                if isinstance(op, Require):
                    self.line(f"raise ArgumentError({op.message!r}.format(*{self.tuple(op.operands[1:])}))")
                else:
                    assert not op.results and not op.regions[1].ops
                    self.region(op.regions[0])
                self.depth -= 1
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

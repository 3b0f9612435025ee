"""A plan as C++: its kernels, and the statements with which the host runs them through an `rg::Run`."""

from __future__ import annotations

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from retrograde.compiler.codegen.cuda import GUARDED_TRIPS, kernel, kernel_name, kernel_params
from retrograde.compiler.codegen.expressions import CHOICE, LOGIC, UNARY, Expression, call, expression, literal
from retrograde.compiler.codegen.names import Names
from retrograde.ir.core import Const, Function, Op, Value, free_in
from retrograde.ir.launch import AXES, UNIT, threads_of
from retrograde.ir.ops import Alloc, Apply, Clear, Copy, Load, Parallel, Require, Resident, SizeOf
from retrograde.ir.types import UNSIGNED

WIDTH = 120
_SHAPE = [*(f"launch.{what}.{axis}" for what in ("grid", "block") for axis in AXES), "(long long)launch.shared_mem"]
_OWN_NAMES = ("a", "at", "Thread", "host", "launch", "run", "holds", "records", "Arguments", "dim3")
_LONGEST_INLINED = 48
_HEAD = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\((\s*)')
_BUILT_INS = {"gridDim": "grid_dim", "blockDim": "block_dim", "blockIdx": "block", "threadIdx": "thread"}


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def wrapped(statement: str, indent: int = 2) -> str:
    """A statement over as many lines as it needs, broken after commas and logical operators."""
    unbreakable = re.sub(r'"(?:\\.|[^"\\])*"|(?<!,)(?<!&&)(?<!\|\|) ', lambda m: m[0].replace(" ", "\0"), statement)
    lines = textwrap.wrap(
        unbreakable,
        WIDTH,
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + 4),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "\n".join(lines).replace("\0", " ")


def function_text(head: str, statements: Iterable[str]) -> str:
    return "\n".join([wrapped(f"{head} {{", 0), *map(wrapped, statements), "}\n"])


def shape_and(arguments: Iterable[str]) -> list[Expression]:
    """What the host calls a launch's parameters."""
    return [Expression(text, UNARY) if text[0] == "(" else Expression(text) for text in (*_SHAPE, *arguments)]


class Arithmetic:
    """Prints the host's integers. One that is short and used once needs no name."""

    def __init__(self, known: Mapping[Value, Expression], uses: Mapping[Value, int], taken: Iterable[str]) -> None:
        self.known, self.uses = dict(known), uses
        self.names = Names([*_OWN_NAMES, *taken])
        self.lines: list[str] = []

    def of(self, value: Value) -> Expression:
        return literal(value) if isinstance(value, Const) else self.known[value]

    def line(self, statement: str) -> None:
        self.lines.append(wrapped(statement))

    def define(self, value: Value, text: object, type: str = "") -> None:
        name = self.names.new(value.name)
        self.line(f"const {type or value.type.cuda} {name} = {text};")
        self.known[value] = Expression(name)

    def compute(self, op: Apply) -> None:
        operands = [self.of(value) for value in op.operands]
        if op.function == "trips":
            text = call(f"rg::trips<{UNSIGNED[op.result.type.size].cuda}, {op.result.type.cuda}>", *operands)
        else:
            text = expression(op, operands)
        if op.function in ("div", "rem", "trips") and not isinstance(op.operands[-1], Const):
            # The kernel may guard a division that the host does regardless.
            text = Expression(f"{operands[-1].within(LOGIC)} ? {text} : 0", CHOICE)
        short = len(text.text) <= _LONGEST_INLINED and text.binding != CHOICE
        if short and (op.function == "cast" or (self.uses.get(op.result, 0) <= 1 and not op.result.name)):
            self.known[op.result] = text
        else:
            self.define(op.result, text)


class PlanText:
    """`qualifiers` are those of a function whose gradient runs on the calling thread. A kernel's gradient has none."""

    def __init__(self, plan: Function, names: Mapping[Value, Expression], qualifiers: str = "") -> None:
        self.qualifiers = qualifiers
        launches = [op for op in plan.body.ops if isinstance(op, Parallel)]
        self.params = {blocks: kernel_params(blocks, plan.body.params[7:]) for blocks in launches}
        self.kernel_names = {blocks.name: kernel_name(blocks) for blocks in launches}
        self.kernels = [self._kernel(blocks) for blocks in launches]
        self.sized = [names[op.operands[0]].text for op in plan.body.ops if isinstance(op, SizeOf)]

        uses = Counter(value for op in plan.body.ops for value in (free_in([op]) if op.regions else op.operands))
        self.out = Arithmetic(names, uses, self.kernel_names.values())
        for op in _failures_first(plan.body.ops):
            self._step(op)
        self.statements = self.out.lines

    def _kernel(self, blocks: Parallel) -> str:
        text = kernel(blocks, self.params[blocks], fast_math=False, checked=False).text
        text = re.sub(r"^#include .*\n", "", text, flags=re.MULTILINE).replace(GUARDED_TRIPS, "").lstrip()
        text = text.replace("rg_trips<", "rg::trips<")
        if not self.qualifiers:
            return text.replace('extern "C" __global__', "__global__")
        text = re.sub(rf"\b({'|'.join(_BUILT_INS)})\.", lambda match: f"rg_at.{_BUILT_INS[match[1]]}.", text)
        text = re.sub(r" *#pragma unroll.*\n", "", text)  # which the host's compiler does not know
        first = "const Thread& rg_at" + ", " * bool(self.params[blocks])
        return _HEAD.sub(lambda match: f"{self.qualifiers} inline void {match[1]}({match[2]}{first}", text)

    def _step(self, op: Op) -> None:
        out = self.out
        operands = [out.of(value) for value in op.operands]
        if isinstance(op, Apply):
            out.compute(op)
        elif isinstance(op, Parallel):
            self._launch(op)
        elif isinstance(op, Require):
            details = [f"(long long){operand.within(UNARY)}" for operand in operands[1:]]
            message = string(op.message.replace("%", "%%").replace("{}", "%lld"))
            out.line(f"if (!{operands[0].within(UNARY)}) {call('rg::fail', 'host.function', message, *details)};")
        elif isinstance(op, Alloc):
            out.define(op.result, call("host.allocate", *operands), "rg::Memory")
        elif isinstance(op, SizeOf):
            op.result.name = f"{op.operands[0].name}_bytes"
            out.define(op.result, call("host.size_of", *operands))
        elif isinstance(op, Resident):
            op.result.name = "resident"
            of = [] if self.qualifiers else [self.kernel_names[op.kernel]]
            out.define(op.result, call("host.resident", *of, *operands))
        elif isinstance(op, Load):
            out.define(op.result, call(f"host.read<{op.type.cuda}>", *operands))
        else:
            methods: dict[type[Op], str] = {Clear: "host.clear", Copy: "host.copy"}
            out.line(f"{call(methods[type(op)], *operands)};")

    def _launch(self, blocks: Parallel) -> None:
        out, name = self.out, kernel_name(blocks)
        grid, block = self._extents(blocks.operands, "grid"), self._extents(threads_of(blocks).operands, "block")
        arguments = [out.of(value) for value in self.params[blocks]]
        if self.qualifiers:
            out.line(f"for (Thread at = {{{grid}, {block}}}; at; ++at) {call(name, 'at', *arguments)};")
            return
        sizes = [op.operands[0] for op in blocks.body.ops if isinstance(op, Alloc) and op.operands]
        shared = " + ".join(out.of(size).within(UNARY) for size in sizes) or "0"
        out.line(f"{call('host.launch', name, grid, block, shared, *arguments)};")

    def _extents(self, extents: Sequence[Value], what: str) -> str:
        texts = [self.out.of(value).text for value in extents]
        if texts == [f"launch.{what}.{axis}" for axis in AXES]:
            return f"launch.{what}"
        while len(texts) > 1 and extents[len(texts) - 1] is UNIT:
            texts.pop()
        return f"dim3({', '.join(texts)})"


def _failures_first(ops: Sequence[Op]) -> list[Op]:
    """Whatever can be refused comes before the work that it need not wait for, so that nothing is half written."""
    ordered: list[Op] = []
    work: list[Op] = []
    for op in ops:
        (work if isinstance(op, Parallel | Clear | Copy | Load) else ordered).append(op)
        if isinstance(op, Load):
            ordered += work
            work = []
    return ordered + work

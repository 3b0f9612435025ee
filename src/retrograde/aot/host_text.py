"""A plan as C++: its kernels, and the statements with which the host runs them through an `rg::Run`."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Sequence

from retrograde.compiler.codegen.expressions import CHOICE, LOGIC, UNARY, Expression, call, expression, literal
from retrograde.compiler.codegen.helpers import without_helpers
from retrograde.compiler.codegen.names import Names
from retrograde.ir.core import Const, Value, const
from retrograde.ir.launch import AXES
from retrograde.ir.ops import Apply
from retrograde.ir.types import BOOL, I64, UNSIGNED, Scalar
from retrograde.plan.plan import (
    AllocateStep,
    ComputeStep,
    FillStep,
    LaunchStep,
    OccupancyStep,
    Plan,
    ReadBackStep,
    RequireStep,
    Step,
)

WIDTH = 120
SHAPE = [Expression(f"launch.{what}.{axis}") for what in ("grid", "block") for axis in AXES]
SHAPE.append(Expression("(long long)launch.shared_mem", UNARY))
_OWN_NAMES = ("a", "at", "Thread", "host", "launch", "run", "holds", "fits", "records", "Arguments", "dim3")
_LONGEST_INLINED = 48
_HEAD = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\([^)]*\) )?(\w+)\((\s*)')
_BUILT_INS = {"gridDim": "grid_dim", "blockDim": "block_dim", "blockIdx": "block", "threadIdx": "thread"}


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def wrapped(statement: str, indent: int = 2) -> str:
    """A statement over as many lines as it needs, broken after commas and logical operators."""
    lines = []
    for line in statement.split("\n"):
        margin = " " * (indent + len(line) - len(line.lstrip()))
        whole = re.sub(r'"(?:\\.|[^"\\])*"|(?<!,)(?<!&&)(?<!\|\|) ', lambda m: m[0].replace(" ", "\0"), line.lstrip())
        wrapper = textwrap.TextWrapper(WIDTH, margin, f"{margin}    ", break_long_words=False, break_on_hyphens=False)
        lines += wrapper.wrap(whole)
    return "\n".join(lines).replace("\0", " ")


def function_text(head: str, statements: Iterable[str]) -> str:
    return "\n".join([wrapped(f"{head} {{", 0), *map(wrapped, statements), "}\n"])


class Integers:
    """Prints the host's integers, for a plan's steps and for its guards. A short cast or test needs no name."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.names = Names([*_OWN_NAMES, *taken])
        self.statements: list[str] = []

    def define(self, name: str, type: str, text: object) -> Expression:
        name = self.names.new(name)
        self.statements.append(f"const {type} {name} = {text};")
        return Expression(name)

    def compute(
        self, name: str, function: str, operands: Sequence[Expression | int], source: Scalar, type: Scalar
    ) -> Expression:
        """As `ir.numbers.evaluate` computes it: `source` is the type of the last operand."""
        values, texts = [], []
        for at, operand in enumerate(operands):
            own = type if function in ("shl", "shr") and at == 0 else source
            values.append(const(own, operand) if isinstance(operand, int) else Value(own))
            texts.append(literal(const(own, operand)) if isinstance(operand, int) else operand)
        if function == "trips":
            text = call(f"rg::trips<{UNSIGNED[type.size].cuda}, {type.cuda}>", *texts)
        else:
            text = expression(Apply(function, values, type), texts)
        if function in ("div", "rem", "trips") and not isinstance(values[-1], Const):
            # The kernel may guard a division that the host does regardless.
            text = Expression(f"{texts[-1].within(LOGIC)} ? {text} : 0", CHOICE)
        is_short = (function == "cast" or type is BOOL) and len(text.text) <= _LONGEST_INLINED
        return text if is_short else self.define(name, type.cuda, text)


class PlanText(Integers):
    """`qualifiers` are those of a function whose gradient runs on the calling thread. A kernel's gradient has none."""

    def __init__(
        self, plan: Plan, arguments: Sequence[str], qualifiers: str = "", adjoints: Sequence[str] = (), limit: int = -1
    ) -> None:
        """`arguments` and `adjoints` have what the statements call each, by position."""
        super().__init__(code.name for code in plan.kernels)
        self.plan, self.qualifiers = plan, qualifiers
        self.kernels = [self._kernel(code.text, bool(code.params)) for code in plan.kernels]
        self.known: dict[int, Expression] = {}
        for at, (name, role, number) in enumerate(plan.slots):
            if role == "shape":
                self.known[at] = SHAPE[number]
            elif role == "size":
                self.known[at] = self.define(name, I64.cuda, call("host.size_of", arguments[number]))
            elif role == "scratch limit":
                self.known[at] = self.define(name, I64.cuda, limit)
            elif role == "constant":
                self.known[at] = Expression(str(number), UNARY)
            elif role in ("argument", "output", "scalar", "integer", "adjoint"):
                self.known[at] = Expression((adjoints if role == "adjoint" else arguments)[number])
        for step in _failures_first(plan.steps):
            self._step(step)

    def _kernel(self, text: str, has_parameters: bool) -> str:
        text = without_helpers(re.sub(r"^#include .*\n", "", text, flags=re.MULTILINE)).lstrip()
        if not self.qualifiers:
            return text.replace('extern "C" __global__', "__global__")
        text = re.sub(rf"\b({'|'.join(_BUILT_INS)})\.", lambda match: f"rg_at.{_BUILT_INS[match[1]]}.", text)
        text = re.sub(r" *#pragma unroll.*\n", "", text)  # which the host's compiler does not know
        first = "const Thread& rg_at, " if has_parameters else "const Thread& rg_at"
        return _HEAD.sub(lambda match: f"{self.qualifiers} inline void {match[1]}({match[2]}{first}", text)

    def _call(self, function: str, *arguments: int | str) -> Expression:
        """An integer among the arguments is a slot."""
        return call(function, *(self.known[one] if isinstance(one, int) else one for one in arguments))

    def _step(self, step: Step) -> None:
        known, slots, kernels = self.known, self.plan.slots, self.plan.kernels
        match step:
            case ComputeStep(target, function, operands, source, type):
                given = [slots[at].number if slots[at].role == "constant" else known[at] for at in operands]
                known[target] = self.compute(slots[target].name, function, given, source, type)
            case OccupancyStep(target, kernel, threads, shared):
                of = [] if self.qualifiers else [kernels[kernel].name]
                known[target] = self.define("resident", I64.cuda, self._call("host.resident", *of, threads, shared))
            case AllocateStep(target, size):
                known[target] = self.define(slots[target].name, "rg::Memory", self._call("host.allocate", size))
            case ReadBackStep(target, array, element, type):
                read = self._call(f"host.read<{type.cuda}>", array, element)
                known[target] = self.define(slots[target].name, type.cuda, read)
            case RequireStep(condition, message, details):
                format = string(message.replace("%", "%%").replace("{}", "%lld"))
                numbers = (f"(long long){known[at].within(UNARY)}" for at in details)
                failure = call("rg::fail", "host.function", format, *numbers)
                self.statements.append(f"if (!{known[condition].within(UNARY)}) {failure};")
            case FillStep(target, None, size):
                self.statements.append(f"{self._call('host.clear', target, size)};")
            case FillStep(target, int(array), size):
                self.statements.append(f"{self._call('host.copy', target, array, size)};")
            case LaunchStep(kernel, grid, block, parts, arguments):
                name, extents = kernels[kernel].name, f"{self._extents(grid, 'grid')}, {self._extents(block, 'block')}"
                launch = self._call("host.launch", name, extents, self.total(parts), *arguments)
                loop = f"for (Thread at = {{{extents}}}; at; ++at) {self._call(name, 'at', *arguments)}"
                self.statements.append(f"{loop if self.qualifiers else launch};")

    def total(self, slots: Sequence[int]) -> str:
        return " + ".join(self.known[at].within(UNARY) for at in slots) or "0"

    def _extents(self, slots: Sequence[int], what: str) -> str:
        texts = [self.known[at].text for at in slots]
        if texts == [f"launch.{what}.{axis}" for axis in AXES]:
            return f"launch.{what}"
        while len(texts) > 1 and texts[-1] == "1":
            texts.pop()
        return f"dim3({', '.join(texts)})"


def room_tests(plan: Plan, arguments: Sequence[str]) -> list[str]:
    """Statements that return whether each launch's dynamic shared memory fits the present GPU, if any has some."""
    launches = [step for step in plan.steps if isinstance(step, LaunchStep) and step.shared]
    needed, steps = {at for step in launches for at in step.shared}, []
    for step in reversed(plan.steps):
        if isinstance(step, ComputeStep) and step.target in needed:
            steps.append(step)
            needed.update(step.operands)
    slots = (slot if at in needed else slot._replace(role="computed") for at, slot in enumerate(plan.slots))
    text = PlanText(Plan(plan.kernels, tuple(slots), tuple(reversed(steps))), arguments)
    sums = [(plan.kernels[step.kernel].name, text.total(step.shared)) for step in launches]
    tests = [f"rg::has_room(host.function, {name}, {total})" for name, total in sums]
    return [*text.statements, f"return {' && '.join(tests)};"] if tests else []


def _failures_first(steps: Sequence[Step]) -> list[Step]:
    """Whatever can be refused comes before the work that it need not wait for, so that nothing is half written."""
    ordered: list[Step] = []
    work: list[Step] = []
    for step in steps:
        (work if isinstance(step, LaunchStep | FillStep | ReadBackStep) else ordered).append(step)
        if isinstance(step, ReadBackStep):
            ordered += work
            work = []
    return ordered + work

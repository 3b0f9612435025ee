"""Gives each value its text: an expression inside its user's, a new variable, or one that is there already."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from retrograde.compiler.codegen.expressions import (
    PRODUCT,
    SUM,
    Expression,
    literal,
)
from retrograde.compiler.codegen.hints import NameHints
from retrograde.compiler.codegen.names import Names
from retrograde.compiler.codegen.variables import CxxVariable, Liveness, Point
from retrograde.compiler.codegen.warp_sums import PrintedCall
from retrograde.errors import Span
from retrograde.ir.core import FALSE, Const, Region, Value
from retrograde.ir.ops import (
    COMPARISONS,
    Apply,
    If,
    Store,
    applied,
)

_LONGEST_INLINE = 64  # characters of an unnamed expression before it gets a line of its own
_LONGEST_REPEATED = 24  # of a comparison or a negation that is printed at each of its uses
_COMPOUND = {"add": SUM, "sub": SUM, "mul": PRODUCT, "div": PRODUCT}


class Definitions:
    def __init__(self, body: Region, names: Names, file: str) -> None:
        """Statements are marked with their lines in the user's `file`, if one is given."""
        self.names, self.file = names, file
        self.bound: dict[Value, Expression] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.inlined: set[Value] = set()
        self.ordered: set[Value] = set()  # those of `inlined` that must be computed before the next effect
        self.liveness = Liveness(body, self.inlined)
        self.users, self.hints = self.liveness.users, NameHints(self.liveness, self.bound)
        self.variables: dict[Value, CxxVariable] = {}
        self.targets: dict[Value, CxxVariable] = {}  # where each value that is yielded goes
        self.untouched: dict[CxxVariable, Value] = {}  # those that surely hold the constant that they started with
        self.span: Span | None = None  # of the operation that is being printed
        self.marked = ""

    def line(self, text: str) -> None:
        if text.startswith("#"):
            return self.lines.append(text)
        span, mark = self.span, ""
        if span and self.file and not text.startswith("}"):
            place = (
                "line" if span.file == self.file else re.sub(r"[^\w.-]", "_", os.path.basename(span.file), flags=re.A)
            )
            if self.marked != (latest := f"  // {place} {span.line}"):
                mark = self.marked = latest
        self.lines.append("  " * self.depth + text + mark)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        with self.names.scope(), self.liveness.arm():
            yield
        self.depth -= 1
        self.line("}")

    def of(self, value: Value) -> Expression:
        return literal(value) if isinstance(value, Const) else self.bound[value]

    def name(self, value: Value, hint: str = "") -> str:
        name = self.names.new(value.name or hint or self.hints.of(value))
        self.bound[value] = Expression(name)
        return name

    def declare_variable(self, value: Value, start: object = None, hint: str = "") -> CxxVariable:
        """It is `const` until something is assigned to it."""
        variable = CxxVariable(self.name(value, hint), value.name or hint, len(self.lines))
        self.line(f"const {value.type.cuda} {variable.name}{'' if start is None else f' = {start}'};")
        return variable

    def put(self, value: Value, variable: CxxVariable) -> None:
        self.bound[value], self.variables[value] = Expression(variable.name), variable
        self.liveness.hold(variable, value)

    def make_mutable(self, variable: CxxVariable) -> None:
        self.lines[variable.declaration] = re.sub(r"^( *)const ", r"\1", self.lines[variable.declaration])

    def reassign(self, variable: CxxVariable, value: Value, text: Expression) -> None:
        self.make_mutable(variable)
        self.untouched.pop(variable, None)
        op = value.op
        if isinstance(op, Apply) and op.function in _COMPOUND and text.binding == _COMPOUND[op.function]:
            start, (symbol, _, rest) = f"{variable.name} ", text.text[len(variable.name) + 1 :].partition(" ")
            if self.variables.get(op.operands[0]) is variable and text.text.startswith(start):
                is_whole = symbol not in "+-" or self.of(op.operands[1]).binding <= PRODUCT
                return self.line(f"{start}{symbol}= {rest if is_whole else self.of(op.operands[1])};")
        self.line(f"{variable.name} = {text};")

    def reusable(self, value: Value) -> CxxVariable | None:
        """Where it is going, or else where its earlier value is: one of the same name, or a sum that it adds to."""
        if not (op := value.op):
            return None
        candidates = [self.targets[value]] if value in self.targets else []
        for source in (inner for operand in op.operands for inner in self.mentioned(operand)):
            variable = self.variables.get(source)
            if variable and source.type is value.type:
                adds = applied(value, "add", "sub") or isinstance(op, PrintedCall)
                continues = adds and source is op.operands[0] and (variable.is_merged or not variable.stem)
                if value.name == variable.stem if value.name else continues and value.type.is_float:
                    candidates.append(variable)
        fitting = (one for one in candidates if _may_share(value.name, one.stem))
        return next((one for one in fitting if self.liveness.is_free(one, op)), None)

    def define(self, value: Value, text: Expression) -> None:
        if not self.users[value]:
            return self.line(f"{text};")
        if variable := self.reusable(value):
            self.reassign(variable, value, text)
        self.put(value, variable or self.declare_variable(value, text))

    def sole_user(self, value: Value) -> Point | None:
        """If it stands in the same region as the value's definition."""
        users, around = self.users[value], self.liveness.around
        return users[0] if len(users) == 1 and value.op and around[users[0]] is around[value.op] else None

    def inline(self, value: Value, text: Expression) -> None:
        self.bound[value] = text
        self.inlined.add(value)

    def compute(self, value: Value, result: Expression) -> None:
        """Binds a value that is the same wherever it is printed."""
        assert value.op
        user, operands = self.sole_user(value), value.op.operands
        once = user is not None and len(result.text) <= _LONGEST_INLINE
        source = applied(value, "cast", "not")
        trivial = source and source[0] not in self.inlined and not value.type.is_float
        # Repeated in chains of `&&`, a comparison would be made again in each.
        is_chained = any(isinstance(each, Apply) and each.function in ("and", "or") for each in self.users[value])
        is_short = len(result.text) <= _LONGEST_REPEATED and not is_chained
        if is_short and applied(value, *COMPARISONS, "alive", "neg", "not"):
            trivial = trivial or all(one not in self.inlined or applied(one, *COMPARISONS, "cast") for one in operands)
        assigned = once and isinstance(user, Region) and self.liveness.around[user]  # its variable has its name
        if not self.ordered.isdisjoint(operands):
            self.compute_in_order(value, result)
        elif assigned or (not value.name and (once or trivial)):
            self.inline(value, result)
        elif self.users[value]:
            self.define(value, result)

    def compute_in_order(self, value: Value, result: Expression) -> None:
        """Binds a value that must not be computed after an effect, nor conditionally."""
        assert value.op
        user, position = self.sole_user(value), self.liveness.position
        is_next = user is not None and position[user] == position[value.op] + 1 and len(result.text) <= _LONGEST_INLINE
        is_plain = isinstance(user, Apply) and user.function in (*_COMPOUND, "fmaxf", "fminf", "fmax", "fmin")
        is_assigned = isinstance(user, Region) and len(user.yields) == 1 and self.liveness.around[user]
        if is_next and (is_assigned or (not value.name and (is_plain or isinstance(user, Store)))):
            self.inline(value, result)
            self.ordered.add(value)
        else:
            self.define(value, result)

    def merged_into(
        self, result: Value, sources: Sequence[Value], ends: Sequence[Point], taken: Sequence[CxxVariable]
    ) -> CxxVariable | None:
        """A variable that is there already, for a result of a branch or of a loop."""
        for variable in filter(None, [*map(self.variables.get, sources), self.targets.get(result)]):
            is_free = variable not in taken and all(self.liveness.is_free(variable, end) for end in ends)
            if is_free and _may_share(result.name, variable.stem):
                return variable
        return None

    def aim(self, region: Region, moves: Sequence[tuple[CxxVariable, Value]]) -> None:
        """Notes where each value that `region` yields goes, and so does the sum that it continues."""
        own = set(region.ops)
        for variable, last in moves:
            value: Value | None = last
            while value and value.op in own and value not in self.targets:
                self.targets[value] = variable
                value = _continued(value)

    def holds(self, variable: CxxVariable, value: Value) -> bool:
        return self.variables.get(value) is variable or self.untouched.get(variable) is value

    def move(self, moves: Sequence[tuple[CxxVariable, Value]]) -> None:
        """Assigns as if all at once: a variable waits until no other move reads it."""
        waiting = {variable: value for variable, value in moves if not self.holds(variable, value)}
        reads = {variable: {*map(self.variables.get, self.mentioned(value))} for variable, value in waiting.items()}
        readers = Counter(read for variable in waiting for read in reads[variable] - {variable})
        last: list[tuple[CxxVariable, str]] = []
        while waiting:
            variable = next((one for one in waiting if not readers[one]), None)
            value = waiting.pop(variable := variable or next(iter(waiting)))
            self.span = value.op.span if value.op and value in self.inlined else None
            if readers[variable]:  # a cycle
                last.append((variable, self.names.new(f"next_{variable.name}")))
                self.line(f"const {value.type.cuda} {last[-1][1]} = {self.of(value)};")
            else:
                self.reassign(variable, value if value in self.inlined else FALSE, self.of(value))
            readers.subtract(reads[variable] - {variable})
        for variable, name in last:
            self.reassign(variable, FALSE, Expression(name))

    def mentioned(self, value: Value) -> Sequence[Value]:
        """The variables that a value's expression reads."""
        if value.op and value in self.inlined:
            return [inner for operand in value.op.operands for inner in self.mentioned(operand)]
        return [value]


def _continued(value: Value) -> Value | None:
    """What an addition adds to, or what a branch gives where it does nothing."""
    if isinstance(op := value.op, If):
        return next((arm.yields[op.results.index(value)] for arm in op.regions if not arm.ops), None)
    added = applied(value, "add", "sub")
    return added[0] if added and value.type.is_float else None


def _may_share(name: str, other: str) -> bool:
    return name == other or not name or not other

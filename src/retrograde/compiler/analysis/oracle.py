"""Answers the compiler's guards from one launch's numbers."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value
from retrograde.ir.numbers import Number, can_evaluate
from retrograde.ir.ops import Apply
from retrograde.ir.types import BOOL
from retrograde.plan.guards import Guard, Guards, Symbol


class Symbols:
    """The integers that are the same for the whole launch and that the host can compute."""

    def __init__(self, params: Sequence[Value]) -> None:
        self.known = {param: _is_exact(param) for param in params}

    def __contains__(self, value: Value) -> bool:
        if value not in self.known:
            op = value.op
            computed = isinstance(op, Apply) and bool(op.operands) and can_evaluate(op.function, op.operands[-1].type)
            from_symbols = op is not None and computed and all(operand in self for operand in op.operands)
            self.known[value] = _is_exact(value) and (isinstance(value, Const) or from_symbols)
        return self.known[value]


def _is_exact(value: Value) -> bool:
    return value.type.is_integer or value.type is BOOL


class Oracle:
    """Answers guards from one launch's numbers, and records them: a plan holds wherever the answers are the same.

    With no numbers it says no to everything, which gives the plan that holds for any launch.
    """

    def __init__(self, params: Sequence[Value], inputs: Sequence[Number] | None, sizes: Sequence[int] = ()) -> None:
        self.params, self.inputs, self.sizes = list(params), inputs, sizes
        self.uniform = Symbols(params)
        self.symbols: dict[Value, int] = {}
        self.definitions: list[Symbol] = []
        self.answers: dict[Guard, bool] = {}

    @property
    def guards(self) -> Guards:
        return Guards(tuple(self.definitions), tuple(self.answers))

    def ask(self, guard: Guard) -> bool:
        if self.inputs is not None and guard not in self.answers:
            alone = Guards(tuple(self.definitions), (guard,))
            self.answers[guard] = alone.answer(self.inputs, self.sizes)[0]
        return self.answers.get(guard, False)

    def holds(self, condition: Value) -> bool:
        if isinstance(condition, Const):
            return bool(condition.value)
        return condition in self.uniform and self.ask(Guard("true", symbol=self.symbol(condition)))

    def at_most(self, value: Value, limit: int) -> bool:
        return self.holds(Builder().apply("le", value, limit))

    def value_of(self, value: Value) -> int:
        """For this launch alone. Nothing may rest on it that is not also asked."""
        symbol = self.symbol(value)
        return Guards(tuple(self.definitions)).numbers(self.inputs or ())[symbol]

    def symbol(self, value: Value) -> int:
        if value not in self.symbols:
            if isinstance(value.op, Apply):
                operands = tuple(map(self.symbol, value.op.operands))
                definition = Symbol(value.op.function, operands, value.op.operands[-1].type, value.type)
            elif isinstance(value, Const):
                definition = Symbol("literal", (int(value.value),), value.type, value.type)
            else:
                definition = Symbol("input", (self.params.index(value),), value.type, value.type)
            self.symbols[value] = len(self.definitions)
            self.definitions.append(definition)
        return self.symbols[value]

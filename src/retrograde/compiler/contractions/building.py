"""The code that computes a formula."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping

from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.contractions.formulas import Formula, Terms
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Value, const
from retrograde.ir.ops import Apply
from retrograde.ir.types import U32, UNSIGNED, Scalar


def is_uniform(formula: Formula, oracle: Oracle) -> bool:
    """Whether the host can compute it."""
    return not formula.arrays and all(leaf.subject and leaf.subject in oracle.uniform for leaf in formula.leaves)


class FormulaBuilder:
    """A leaf that is not `given` is its own value, as `outside` has it.

    The formula may be computed where the source would not have. So a load past the `length` of its array gives zero.
    The terms that have none of the `changing` leaves are summed first, so that they can leave a loop.
    """

    def __init__(
        self,
        b: Builder,
        given: Mapping[Formula, Value] = {},
        *,
        outside: Callable[[Value], Value] = lambda value: value,
        length: Callable[[Buffer, Scalar], Value] | None = None,
        changing: Container[Formula] = (),
    ) -> None:
        self.b, self.built, self.outside, self.length, self.changing = b, dict(given), outside, length, changing

    def of(self, formula: Formula) -> Value:
        if formula not in self.built:
            self.built[formula] = self._build(formula)
        return self.b.cast(self.built[formula], formula.type)

    def _build(self, formula: Formula) -> Value:
        if formula.function == "load":
            return self.load(formula)
        if formula.subject:
            return self.outside(formula.subject)
        if formula.function == "polynomial":
            type = UNSIGNED[formula.type.size]
            steady = {a: f for a, f in formula.terms.items() if not any(map(self._changes, a))}
            rest = {atoms: factor for atoms, factor in formula.terms.items() if atoms not in steady}
            sums = [self._sum(terms, type) for terms in (steady, rest) if terms]
            return self.b.apply("add", *sums) if len(sums) > 1 else sums[0]
        result = self.b.apply(formula.function, *map(self.of, formula.operands), type=formula.type)
        if formula.pinned and isinstance(result.op, Apply):
            result.op.pinned = True
        return result

    def _changes(self, atom: Formula) -> bool:
        return any(leaf in self.changing for leaf in atom.leaves)

    def _sum(self, terms: Terms, type: Scalar) -> Value:
        b = self.b
        total: Value = const(type, 0)
        for atoms, factor in sorted(terms.items(), key=lambda term: (not term[0], term[1] < 0)):
            term: Value = const(type, abs(factor))
            for atom in atoms:
                term = b.apply("mul", b.cast(self.of(atom), type), term)
            total = b.apply("add" if factor > 0 else "sub", total, term)
        return total

    def fetch(self, formula: Formula, wanted: Value = TRUE) -> Callable[[], Value]:
        """Makes the loads, and gives what makes the rest, so that work can come between. Zero unless `wanted`."""
        b, casts = self.b, list[Formula]()
        while True:
            if formula.function == "cast" and formula.operands[0].type.is_float:
                casts.append(formula)
                formula = formula.operands[0]
            elif formula.function == "select" and 0 in (formula.operands[1].number, formula.operands[2].number):
                condition, then, otherwise = formula.operands
                mask = self.of(condition) if otherwise.number == 0 else b.apply("not", self.of(condition))
                wanted, formula = b.all([wanted, mask]), then if otherwise.number == 0 else otherwise
            else:
                break
        loads = {
            part: self.load(part, wanted) for part in formula.parts() if part.function == "load" and part.type.is_float
        }

        def finished() -> Value:
            self.built |= loads
            value = self.of(formula) if formula in loads else b.apply("select", wanted, self.of(formula), 0)
            for cast in reversed(casts):
                value = b.cast(value, cast.type)
            return value

        return finished

    def load(self, formula: Formula, wanted: Value = TRUE) -> Value:
        """Zero unless it is `wanted`."""
        b, array = self.b, formula.subject
        assert isinstance(array, Buffer) and self.length
        index = b.cast(self.of(formula.operands[0]), U32)
        exists = b.all([wanted, b.apply("lt", index, self.length(array, formula.type))])
        return b.guarded(exists, lambda: [b.load(array, formula.type, index)])[0]

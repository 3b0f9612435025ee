"""Finds the comparisons that only pick the larger or the smaller of two floats, however that is written."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from retrograde.compiler.analysis.provenance import Provenance, uncast
from retrograde.ir.core import Const, Op, Region, Value
from retrograde.ir.ops import COMPARISONS, Apply, If, Load, Store, applied
from retrograde.ir.types import BOOL


class Extremum(NamedTuple):
    """`op` is a call of `fmax` or `fmin`, or the comparison `first < second` or `first <= second`."""

    op: Apply
    first: Value
    second: Value
    results: tuple[Value, ...] = ()  # each is one of the two
    chooses_integers: bool = False  # as an index is chosen with its maximum

    @property
    def sides(self) -> tuple[Value, Value]:
        return self.first, self.second

    @property
    def is_call(self) -> bool:
        return self.op.result.type is not BOOL


def _compared(op: Apply) -> list[Value] | None:
    """The two floats of `a < b` or of `a - b < 0`, in that order."""
    if op.function not in COMPARISONS or not op.operands[0].type.is_float:
        return None
    sides = op.operands
    for at, side in enumerate(op.operands):
        if isinstance(side, Const) and side.value == 0 and (terms := applied(op.operands[1 - at], "sub")):
            sides = terms if at else terms[::-1]
    return [uncast(side) for side in sides]


def _unsigned(sides: list[Value]) -> list[Value]:
    inner = [applied(side, "fabs", "fabsf") for side in sides]
    return [uncast(operands[0]) for operands in inner if operands] if all(inner) else sides


class _ExtremumFinder:
    def __init__(self, body: Region, provenance: Provenance) -> None:
        self.provenance = provenance
        self.users: dict[Value, list[Op]] = defaultdict(list)
        self.yielded_as: dict[Value, list[Value]] = defaultdict(list)
        for op in body.walk():
            for value in op.operands:
                self.users[value].append(op)
            for region in op.regions:
                for at, value in enumerate(region.yields):
                    if isinstance(op, If):
                        self.yielded_as[value].append(op.results[at])
                    else:
                        self.users[value].append(op)

    def same(self, a: Value, b: Value) -> bool:
        a, b = uncast(a), uncast(b)
        if isinstance(a.op, Load) and isinstance(b.op, Load) and a is not b:
            return self.same_place(a.op, b.op)
        alike = isinstance(a.op, Apply) and isinstance(b.op, Apply) and a.op.function == b.op.function
        return a is b or bool(alike and a.op and b.op and all(map(self.same, a.op.operands, b.op.operands)))

    def same_place(self, a: Load, b: Load | Store) -> bool:
        of = self.provenance.polynomials.of
        return a.buffer is b.buffer and (of(a.index) == of(b.index) or self.same(a.index, b.index))

    def picks(self, sides: list[Value], a: Value, b: Value) -> bool:
        return any(self.same(sides[0], first) and self.same(sides[1], second) for first, second in ((a, b), (b, a)))

    def keeps_or_stores(self, sides: list[Value], store: Op) -> bool:
        """As in `if (v > best[i]) best[i] = v;`."""
        return isinstance(store, Store) and any(
            self.same(store.value, new) and isinstance(old.op, Load) and self.same_place(old.op, store)
            for new, old in (sides, sides[::-1])
        )

    def extremum(self, test: Apply, sides: list[Value]) -> Extremum | None:
        """None if it also decides something else about floats, whose derivatives must then agree with its own."""
        conditions, results, integers, is_choice = [test.result], list[Value](), False, False
        for condition in conditions:
            found = list(self.yielded_as[condition])
            for user in self.users[condition]:
                if isinstance(user, If):
                    effects = [op for op in user.walk()[1:] if not isinstance(op, Apply | Load | If)]
                    stores = [op for op in effects if not (isinstance(op, Store) and op.type.is_integer)]
                    if len(stores) > 1 or not all(self.keeps_or_stores(sides, op) for op in stores):
                        return None
                    integers |= len(effects) > len(stores)
                    is_choice |= bool(stores)
                elif not isinstance(user, Apply):
                    return None
                for at, result in enumerate(user.results):
                    arms = [arm.yields[at] for arm in user.regions] or (applied(result, "select") or [])[1:]
                    if result.type.is_float and not (arms and self.picks(sides, *arms)):
                        return None
                    if result.type.is_float:
                        results.append(result)
                    elif result.type is BOOL:
                        found.append(result)
                    else:
                        integers = True
            conditions += [each for each in found if each not in conditions]
        if not (results or is_choice) or self.is_broken_by_hand(test, conditions):
            return None
        return Extremum(test, sides[0], sides[1], tuple(results), integers)

    def is_broken_by_hand(self, test: Apply, conditions: list[Value]) -> bool:
        """As in `a > b || (a == b && i < j)`."""
        pending = [value.op for value in conditions]
        for op in pending:
            inputs = [*op.operands, *(value for arm in op.regions for value in arm.yields)] if op else []
            pending += [value.op for value in inputs if value.type is BOOL and value.op not in pending]
        others = (_compared(op) for op in pending if isinstance(op, Apply) and op is not test)
        return any(sides and self.picks(sides, *(_compared(test) or ())) for sides in others)


def find_extrema(body: Region, provenance: Provenance) -> list[Extremum]:
    finder, found = _ExtremumFinder(body, provenance), []
    for op in body.find(Apply):
        if provenance.in_custom(op):
            continue
        if op.function in ("fmax", "fmaxf", "fmin", "fminf"):
            found.append(Extremum(op, uncast(op.operands[0]), uncast(op.operands[1]), (op.result,)))
        elif op.function in ("lt", "le") and (sides := _compared(op)):
            extremum = finder.extremum(op, sides) or finder.extremum(op, _unsigned(sides))
            if extremum:
                found.append(extremum)
    return [each for each in found if not isinstance(each.first, Const) and not isinstance(each.second, Const)]

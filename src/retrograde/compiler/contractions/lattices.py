"""Folds the products that one block was traced to make into one product, of formulas with more variables.

Sums with the same left factors are a row, and those with the same right ones a column. Rows, columns and the addends
of a sum may differ only in whole numbers, and those must step evenly along a few digits, which become the variables.

    s0 adds x[0] * w[0], x[1] * w[1];  s1 adds x[8] * w[0], x[9] * w[1]   ->   s(m) adds x[8 * m + k] * w[k]
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from retrograde.compiler.contractions.formulas import (
    Formula,
    Formulas,
    NoContractionError,
    Terms,
    is_index,
    product,
    total,
)
from retrograde.compiler.contractions.sums import Addend, Iteration, Lanes
from retrograde.ir.core import Value
from retrograde.ir.types import I32, Scalar

Numbers = NDArray[np.int64]
_Pattern = Callable[[Sequence[Terms]], Formula]  # from what stands in each of its holes
_MOST_PARTS = 400  # of a factor, as a tree. An iterated formula has exponentially many
_MOST_PARTS_IN_ALL = 3_000_000
_LARGEST = 1 << 31


class ProductAxis(NamedTuple):
    """A variable in `range(extent)`. Unless it is summed over, a thread's sums each have their `places` along it."""

    variable: Formula
    extent: Formula
    places: Lanes = ()


class _Digit(NamedTuple):
    extent: int
    steps: Numbers


def fold(
    formulas: Formulas, sums: Sequence[Sequence[Addend]], threads: Sequence[Value], shape: Sequence[int]
) -> tuple[list[Formula], list[ProductAxis]]:
    """The factors and their new axes. `shape` has the extents of the `threads` that were told apart."""
    count, by_serial = int(np.prod(shape)), list(formulas.made.values())
    serials = functools.cache(lambda lanes: np.resize([lane.serial for lane in lanes], count))
    tables = [  # a row for each sum of each thread, and a column for each addend
        np.array([[serials(each.factors[at]) for each in addends] for addends in sums])
        .swapaxes(1, 2)
        .reshape(-1, len(sums[0]))
        for at in range(len(sums[0][0].factors))
    ]
    try:
        return _folded(formulas, tables, by_serial, threads, shape)
    except NoContractionError:
        if count == 1:
            raise
        return _folded(formulas, _in_order(formulas, tables, by_serial), by_serial, threads, shape)


def _folded(
    formulas: Formulas,
    tables: Sequence[Numbers],
    by_serial: Sequence[Formula],
    threads: Sequence[Value],
    shape: Sequence[int],
) -> tuple[list[Formula], list[ProductAxis]]:
    sides, side_of = _sides(tables)
    patterns = []
    holes: list[tuple[int, Numbers]] = []  # a side, and its number for each class of that side and each addend
    for table, side in zip(tables, side_of, strict=True):
        rows = table[np.unique(sides[side], return_index=True)[1]]
        distinct, where = np.unique(rows, return_inverse=True)
        found: list[list[int]] = []
        patterns.append(_generalise(formulas, [by_serial[at] for at in distinct], found, len(holes)))
        holes += [(side, np.array(numbers)[where.reshape(rows.shape)]) for numbers in found]
    if any((numbers != numbers[:, :1] + numbers[:1] - numbers[0, 0]).any() for _, numbers in holes):
        raise NoContractionError

    axes: list[ProductAxis] = []
    meanings: list[Terms] = [{(): int(numbers[0, 0])} for _, numbers in holes]

    def add_axes(points: Numbers, name: str, classes: Numbers | None) -> None:
        """`points` has a row of the holes' numbers for each addend, or else for each class."""
        order, digits = _lattice(points)
        rank = np.argsort(order)
        for at, (own, first) in enumerate(zip(points[order[0]], points[0], strict=True)):
            meanings[at] = total([meanings[at], {(): int(own - first)}])
        for extent, steps in digits:
            variable = formulas.leaf(Value(I32, name))
            for at, step in enumerate(steps):
                meanings[at] = total([meanings[at], {(variable,): int(step)}])
            places = () if classes is None else _places(formulas, (rank % extent)[classes], threads, shape)
            axes.append(ProductAxis(variable, formulas.literal(extent), places))
            rank //= extent

    def stacked(columns: Sequence[Numbers], length: int) -> Numbers:
        return np.array(columns, dtype=np.int64).reshape(len(columns), length).T

    add_axes(stacked([numbers[0] for _, numbers in holes], tables[0].shape[1]), "k", None)
    for side, classes in enumerate(sides):
        length = int(classes.max()) + 1
        columns = [numbers[:, 0] if own == side else np.zeros(length, np.int64) for own, numbers in holes]
        add_axes(stacked(columns, length), "mn"[side], classes)
    return [pattern(meanings) for pattern in patterns], axes


def _in_order(formulas: Formulas, tables: Sequence[Numbers], by_serial: Sequence[Formula]) -> list[Numbers]:
    """Sorts the addends of each sum, as threads may start at different places to keep to different banks."""
    keys: list[Numbers] = []
    for table in tables:
        distinct, where = np.unique(table, return_inverse=True)
        holes: list[list[int]] = []
        _generalise(formulas, [by_serial[at] for at in distinct], holes, 0)
        keys += [np.array(numbers)[where.reshape(table.shape)] for numbers in holes]
    order = np.lexsort(keys) if keys else None
    return [table if order is None else np.take_along_axis(table, order, 1) for table in tables]


class SumFolder:
    """Folds one thread's sum into a formula: `sum(product(factors...), variable, extent, ...)`."""

    def __init__(self, formulas: Formulas) -> None:
        self.formulas, self.generalised = formulas, functools.cache(self._generalised)
        self.variable = functools.cache(lambda number: formulas.leaf(Value(I32, "d")))

    def _generalised(self, cases: tuple[Formula, ...]) -> tuple[_Pattern, list[list[int]]]:
        holes: list[list[int]] = []
        return _generalise(self.formulas, cases, holes, 0), holes

    def fold(self, columns: Sequence[tuple[Formula, ...]], loops: Sequence[Iteration], type: Scalar) -> Formula:
        """`columns` has each factor of all the addends."""
        formulas, found = self.formulas, [*map(self.generalised, columns)]
        holes = [numbers for _, own in found for numbers in own]
        points = np.array(holes, dtype=np.int64).reshape(len(holes), len(columns[0])).T
        order, digits = _lattice(points)
        extents = [*(formulas.literal(digit.extent) for digit in digits), *(count for _, count in loops)]
        variables = [*map(self.variable, range(len(extents)))]
        meanings: list[Terms] = [
            {(): int(start)} | {(v,): int(digit.steps[at]) for v, digit in zip(variables, digits, strict=False)}
            for at, start in enumerate(points[order[0]])
        ]
        starts = itertools.accumulate((len(own) for _, own in found), initial=0)
        factors = [pattern(meanings[start:]) for (pattern, _), start in zip(found, starts, strict=False)]
        if loops:
            counters = dict(zip((counter for counter, _ in loops), variables[len(digits) :], strict=True))
            factors = [*map(formulas.substitution(counters, exact=True), factors)]
        axes = [each for pair in zip(variables, extents, strict=True) for each in pair]
        return formulas.apply("sum", type, formulas.apply("product", type, *factors), *axes)


def _sides(tables: Sequence[Numbers]) -> tuple[list[Numbers], list[int]]:
    """At most two ways to class the sums, and for each factor the one that decides it."""
    classes = []
    for table in tables:
        seen: dict[bytes, int] = {}
        classes.append(np.array([seen.setdefault(row.tobytes(), len(seen)) for row in table]))
    sides: list[Numbers] = []
    side_of = [0] * len(tables)
    for at in sorted(range(len(tables)), key=lambda at: -classes[at].max()):
        deciding = (
            side for side, each in enumerate(sides) if len(np.unique(each << 32 | classes[at])) == each.max() + 1
        )
        side_of[at] = next(deciding, len(sides))
        if side_of[at] == len(sides):
            sides.append(classes[at])
    if len(sides) > 2:
        raise NoContractionError
    return sides, side_of


def _generalise(formulas: Formulas, cases: Sequence[Formula], holes: list[list[int]], first: int) -> _Pattern:
    """One formula for all `cases`, with a hole for each whole number that differs. Adds those numbers to `holes`."""
    like = cases[0]
    if any(case.type is not like.type or case is formulas.unknown for case in cases):
        raise NoContractionError
    if cases.count(like) == len(cases):
        return lambda meanings: like
    sizes = [case.size for case in cases]
    if max(sizes) > _MOST_PARTS or sum(sizes) > _MOST_PARTS_IN_ALL:
        raise NoContractionError
    # A part often varies only with the thread or only with the addend, and so has far fewer cases than the whole.
    distinct, start = {case: at for at, case in enumerate(dict.fromkeys(cases))}, len(holes)
    pattern = (_generalise_terms if is_index(like.type) else _generalise_operands)(formulas, [*distinct], holes, first)
    if len(distinct) < len(cases):
        where = [distinct[case] for case in cases]
        holes[start:] = [[numbers[at] for at in where] for numbers in holes[start:]]
    return pattern


def _generalise_operands(formulas: Formulas, cases: Sequence[Formula], holes: list[list[int]], first: int) -> _Pattern:
    like = cases[0]
    if len({(case.function, case.type, case.subject, case.pinned, len(case.operands)) for case in cases}) > 1:
        raise NoContractionError
    parts = [_generalise(formulas, column, holes, first) for column in zip(*(c.operands for c in cases), strict=True)]
    return lambda meanings: formulas.remade(like, (part(meanings) for part in parts)) if parts else like


def _generalise_terms(formulas: Formulas, cases: Sequence[Formula], holes: list[list[int]], first: int) -> _Pattern:
    outline = functools.cache(lambda atom: _outline(atom, outline))
    columns: dict[Hashable, dict[int, tuple[list[Formula], int]]] = {}
    for at, case in enumerate(cases):
        seen: Counter[Hashable] = Counter()
        for atoms, factor in sorted(case.terms.items(), key=lambda term: term[1]):
            ordered = sorted(atoms, key=outline)
            key = tuple(map(outline, ordered))
            columns.setdefault((key, seen[key]), {})[at] = ordered, factor
            seen[key] += 1
    terms = []
    for column in columns.values():
        rows = [column.get(at, (next(iter(column.values()))[0], 0)) for at in range(len(cases))]
        if any(abs(factor) > _LARGEST for _, factor in rows):
            raise NoContractionError
        holes.append([factor for _, factor in rows])
        hole = first + len(holes) - 1
        by_atom = zip(*(atoms for atoms, _ in rows), strict=True)
        terms.append((hole, [_generalise_operands(formulas, atoms, holes, first) for atoms in by_atom]))

    def pattern(meanings: Sequence[Terms]) -> Formula:
        type = cases[0].type
        factors = (
            [meanings[hole], *(formulas.apply("cast", type, atom(meanings)).terms for atom in atoms)]
            for hole, atoms in terms
        )
        return formulas.polynomial(total(functools.reduce(product, each) for each in factors), type)

    return pattern


def _outline(atom: Formula, outline: Callable[[Formula], str]) -> str:
    """Alike for atoms that may differ only in whole numbers. It only guides which are compared."""
    if atom.function == "leaf":
        return str(atom.serial)
    inner = [part for operand in atom.operands for atoms in operand.terms for part in atoms if part.function != "leaf"]
    by = atom.operands[-1] if atom.function in ("div", "rem", "shr", "and") else atom
    return f"{atom.function}{'' if by.operands else by.serial}({sorted(map(outline, inner))})"


def _lattice(points: Numbers) -> tuple[Numbers, list[_Digit]]:
    """An order of the points in which they step evenly, and its digits, lowest first."""
    orders = [np.lexsort(keys) for keys in (points.T, points.T[::-1]) if len(keys)]
    for order in [*orders, np.arange(len(points))]:
        if (digits := _digits(points[order])) is not None:
            return order, digits
    raise NoContractionError


def _digits(points: Numbers) -> list[_Digit] | None:
    if len(points) == 1:
        return []
    steps = points[1] - points[0]
    for extent in (each for each in range(len(points), 1, -1) if len(points) % each == 0):
        runs = points.reshape(len(points) // extent, extent, points.shape[1])
        if (np.diff(runs, axis=1) == steps).all():
            higher = _digits(runs[:, 0])
            return None if higher is None else [_Digit(extent, steps), *higher]
    return None


def _places(formulas: Formulas, numbers: Numbers, threads: Sequence[Value], shape: Sequence[int]) -> Lanes:
    """For each sum, its number as a formula of the thread."""
    table = numbers.reshape(-1, *shape[::-1])
    rest, terms = table - table[:, :1, :1, :1], list[Terms]()
    for index, axis in zip(threads, (3, 2, 1), strict=True):
        along = rest[tuple(slice(None) if each == axis else slice(1) for each in range(4))]
        rest, digits = rest - along, _digits(along.reshape(-1, 1))
        if digits is None:
            raise NoContractionError
        weights = itertools.accumulate((digit.extent for digit in digits), lambda a, b: a * b, initial=1)
        for (extent, (step,)), weight in zip(digits, weights, strict=False):
            digit = formulas.leaf(index)
            if weight > 1:
                digit = formulas.apply("div", index.type, digit, formulas.literal(weight, index.type))
            if weight * extent < along.size:
                digit = formulas.apply("rem", index.type, digit, formulas.literal(extent, index.type))
            terms.append({(digit,): int(step)})
    if rest.any():
        raise NoContractionError
    return tuple(formulas.polynomial(total([*terms, {(): int(start)}])) for start in table[:, 0, 0, 0])

"""Derivatives of a call, of any order and in any mode, and its batches. The frameworks only record these.

The k-th derivative at some arrays is linear in each of k + 1 slots: one of seeds, for the results, and k of directions,
for the arrays. All slots but one are given, and what is computed is the open one:

    seeds open: k tangents in a row, forwards          a direction open: k - 1 tangents, and then a backward pass

So a derivative's own derivative has one more slot, and its transpose has another slot open. The order rises only when
the arrays themselves move.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from retrograde.errors import Error
from retrograde.frameworks.execution import TICKET, VARIABLES, Form
from retrograde.frameworks.interface import Flat

Sparse = dict[int, Any]  # by the index of an array or of a result; what is absent is zero


class Point(NamedTuple):
    """A call. `residuals` has what its forward pass left, and `suffix` says how it derives from the user's own call."""

    form: Form
    flat: Flat
    residuals: Sparse
    suffix: str = ""


class ArrayFunctions(Protocol):
    xp: Any  # a module that has them as NumPy names them

    def dtype(self, array: Any) -> str: ...
    def to_front(self, array: Any, axis: int) -> Any: ...


class Framework(ArrayFunctions, Protocol):
    def launch(self, point: Point) -> Sequence[Any]: ...
    def pullback(self, point: Point, seeds: Sparse, needed: Sequence[int]) -> Sequence[Any]: ...


class DerivativeTerm(NamedTuple):
    """A `Multilinear` without its arrays. With no slots, it is the call itself."""

    residuals: tuple[int, ...] = ()
    slots: tuple[tuple[int, ...], ...] = ()
    open: int = 0


class Multilinear(NamedTuple):
    """The seeds' slot is the first. The open slot has None for each item."""

    arrays: Sequence[Any]
    residuals: Sparse
    slots: Sequence[Sparse]
    open: int

    @staticmethod
    def of(term: DerivativeTerm, operands: Sequence[Any]) -> Multilinear:
        given = [slot for at, slot in enumerate(term.slots) if at != term.open]
        count = len(operands) - len(term.residuals) - sum(map(len, given))
        rest = iter(operands[count:])
        residuals = {code: next(rest) for code in term.residuals}
        slots = [{i: None if at == term.open else next(rest) for i in slot} for at, slot in enumerate(term.slots)]
        return Multilinear(operands[:count], residuals, slots, term.open)

    @staticmethod
    def value(form: Form, arrays: Sequence[Any], residuals: Sequence[Any]) -> Multilinear:
        """The derivative of order 0, of which the others are made. `residuals` are as `form.residuals` lists them."""
        kept = dict(zip(form.residuals, residuals, strict=True))
        return Multilinear(arrays, kept, [dict.fromkeys(form.float_results)], 0)

    @property
    def term(self) -> DerivativeTerm:
        return DerivativeTerm(tuple(self.residuals), tuple(map(tuple, self.slots)), self.open)

    @property
    def operands(self) -> list[Any]:
        given = [item for at, slot in enumerate(self.slots) if at != self.open for item in slot.values()]
        return [*self.arrays, *self.residuals.values(), *given]

    def _with(self, at: int, slot: Sparse) -> Multilinear:
        return self._replace(slots=[*self.slots[:at], slot, *self.slots[at + 1 :]])

    def _by_slot(self, items: Sequence[Any]) -> Iterator[tuple[int, Sparse]]:
        """Sorts something of each operand, leaving out None. What belongs to the arrays is for a new slot."""
        arrays, _, slots, _ = Multilinear.of(self.term, [*items, *[None] * (len(self.operands) - len(items))])
        for at, slot in enumerate([*slots, dict(enumerate(arrays))]):
            if present := {index: item for index, item in slot.items() if item is not None}:
                yield at, present

    def along(self, tangents: Sequence[Any]) -> list[Multilinear]:
        """Those whose sum is its tangent, when its first operands have these."""
        return [self._with(at, slot) for at, slot in self._by_slot(tangents)] if self.slots[0] else []

    def transposed(self, cotangents: Sparse, wanted: Sequence[bool]) -> Iterator[tuple[Multilinear, list[int]]]:
        """Those that give the `wanted` operands' cotangents, each with the positions of its operands."""
        closed = self._with(self.open, cotangents)
        positions = [at if is_wanted else None for at, is_wanted in enumerate(wanted)]
        for at, slot in self._by_slot(positions) if cotangents else ():
            yield closed._with(at, dict.fromkeys(slot))._replace(open=at), list(slot.values())

    def evaluate(self, form: Form, flat: Flat, framework: Framework) -> Sequence[Any]:
        """The open slot's items. `flat` is the call, with these arrays."""
        point, places = Point(form, flat, self.residuals), {index: index for index in self.slots[0]}
        for at, directions in enumerate(self.slots):
            if at not in (0, self.open):
                point, moved = _tangent_of(point, directions, framework)
                places = {index: moved[place] for index, place in places.items()}
        if self.open:
            seeds = {places[index]: seed for index, seed in self.slots[0].items()}
            return framework.pullback(point, seeds, tuple(self.slots[self.open]))
        results = framework.launch(point)
        return [results[place] for place in places.values()]


def _tangent_of(point: Point, directions: Sparse, framework: Framework) -> tuple[Point, dict[int, int]]:
    """The forward-mode call, and where it gives each result's tangent."""
    if point.form.execution.backward:
        raise Error(
            f"{point.form.function.signature.name} was given its own backward, so it has no forward mode and no "
            "second derivative"
        )
    tangent = point.form.tangent(tuple(directions))
    flat = tangent.call(point.flat, directions, framework.xp.zeros_like)
    flat.arrays += [point.residuals[VARIABLES]] if VARIABLES in point.residuals else []
    form = tangent.execution.form(flat, [*map(framework.dtype, flat.arrays)])
    kept = {code: array for code, array in point.residuals.items() if code in (VARIABLES, TICKET)}
    return Point(form, flat, kept, f"{point.suffix}\n{tangent.description}"), tangent.results


class Batch(NamedTuple):
    """A batch of some term's calls as one call of it, whose arrays have the batch as their first axis or share it."""

    flat: Flat
    operands: list[Any]
    size: int
    inner: int | None  # the size of the batch that each call already had
    summed: list[bool]  # for each result: whether that batch shared its array, and so had one gradient for it

    @staticmethod
    def of(
        form: Form,
        flat: Flat,
        term: DerivativeTerm,
        operands: Sequence[Any],
        axes: Sequence[Any],
        size: int,
        framework: ArrayFunctions,
    ) -> Batch | None:
        """`operands` have their batches along `axes`, or None. It gives None if each item needs a call of its own."""
        xp, pairs = framework.xp, Multilinear.of(term, list(zip(operands, axes, strict=True)))
        if form.is_program or (term.slots and form.execution.backward):
            return None
        if any(axis is not None for _, axis in pairs.residuals.values()):
            return None
        batched = {*form.batched, *(source for source in form.sources if source is not None)}
        for slot in (dict(enumerate(pairs.arrays)), *pairs.slots[1:]):
            batched.update(index for index, pair in slot.items() if pair is None or pair[1] is not None)

        def in_front(array: Any, axis: int | None) -> Any:
            return xp.broadcast_to(array, (size, *array.shape)) if axis is None else framework.to_front(array, axis)

        inner = in_front(*pairs.arrays[form.batched[0]]).shape[1] if form.batched else None

        def spread(pair: Any, has_inner: bool) -> Any:
            array = in_front(*pair)
            if inner is None:
                return array
            array = array if has_inner else xp.broadcast_to(array[:, None], (size, inner, *array.shape[1:]))
            return array.reshape((size * inner, *array.shape[2:]))

        def of_arrays(slot: Sparse) -> Sparse:
            return {i: p and (spread(p, i in form.batched) if i in batched else p[0]) for i, p in slot.items()}

        if not batched or not size:
            return None
        arrays = list(of_arrays(dict(enumerate(pairs.arrays))).values())
        whole = Flat(flat.layout, arrays, flat.integers, flat.floats).marked(batched=sorted(batched))
        if not form.execution.form(whole, [*map(framework.dtype, arrays)]).takes_batch(whole):
            return None
        slots = [{index: pair and spread(pair, True) for index, pair in seeds.items()} for seeds in pairs.slots[:1]]
        slots += map(of_arrays, pairs.slots[1:])
        residuals = {code: array for code, (array, _) in pairs.residuals.items()}
        opened = term.slots[term.open] if term.slots else form.results
        summed = [term.open > 0 and index not in form.batched for index in opened]
        return Batch(whole, Multilinear(arrays, residuals, slots, term.open).operands, size, inner, summed)

    def results(self, found: Sequence[Any]) -> tuple[list[Any], list[int | None]]:
        """The call's results as the batch's, and their axes. The copy of the variables is shared."""
        results = list(found)
        for at, summed in enumerate(self.summed if self.inner is not None else ()):
            results[at] = found[at].reshape((self.size, self.inner, *found[at].shape[1:]))
            results[at] = results[at].sum(1) if summed else results[at]
        return results, [0 if at < len(self.summed) else None for at in range(len(found))]

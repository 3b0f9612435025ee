"""Which loads read bytes that were stored as another type, in memory that holds floats.

Dynamic shared memory and workspaces are cut into arrays of several types, often at offsets that only the launch knows.
So two accesses *may* meet unless their addresses or their order rule it out, and one *surely* meets those whose
addresses lie nearest its own. Indices are taken not to be negative.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.fields import mistyped, starts_in_its_own_type
from retrograde.compiler.analysis.flow import Places, accesses_by_buffer, merges, on_floats, reachable
from retrograde.ir.core import Buffer, Const, Region, Space, Value
from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.ops import Access, Apply, Atomic, LaunchValue, Load, Puns
from retrograde.ir.types import Scalar

_SAMPLE_SIZES = (8, 1024)  # what each size that the launch gives is taken to be. Both must lead to one answer
_BELOW = 4  # an address is this many times less likely to lie below the start of its array than as far above
_NEAR = 16  # bytes within which two accesses start in one array, as a stencil's do


class _ByteAddress(NamedTuple):
    """Of an access, in bytes."""

    fixed: dict[tuple[Value, ...], int]  # the terms that are the same for the whole launch
    steps: tuple[int, ...]  # the factors of the others
    size: int
    samples: tuple[int, ...]  # for the first thread and iteration, at each sample size
    descends: bool  # the second thread's is lower


class _Meeting(NamedTuple):
    store: Access
    load: Access
    distances: tuple[int, ...]  # at each sample size
    lag: int
    is_near: bool

    def partner(self, op: Access) -> Access:
        return self.load if op is self.store else self.store


def mark_puns(body: Region, only_copies: Callable[[Access], bool]) -> None:
    """Sets `puns` on each access. `body` has its `LaunchValue`s."""
    survey = None
    for buffer, accesses in accesses_by_buffer(body).items():
        types = {op.type for op in accesses} | _declared(buffer)
        for op in accesses:
            op.puns = Puns()
        if buffer.record or (len(types) > 1 and any(type.is_float for type in types)):
            survey = survey or _Survey(body)
            survey.mark(buffer, accesses, set(filter(only_copies, accesses)))


def _declared(buffer: Buffer) -> set[Scalar]:
    """The floats that the caller's array is sure to hold."""
    return {buffer.element} if buffer.space is Space.GLOBAL and buffer.element and buffer.element.is_float else set()


def _apart(a: _ByteAddress, b: _ByteAddress) -> bool:
    gap = {atoms: b.fixed.get(atoms, 0) - a.fixed.get(atoms, 0) for atoms in a.fixed | b.fixed}
    distance = gap.pop((), 0)
    stride = math.gcd(*gap.values(), *a.steps, *b.steps)
    if stride and a.size <= distance % stride <= stride - b.size:
        return True
    growth = [*gap.values(), *b.steps, *(-step for step in a.steps)]
    if distance >= a.size:
        return all(step >= 0 for step in growth)
    return -distance >= b.size and all(step <= 0 for step in growth)


def _distance(store: _ByteAddress, load: _ByteAddress, sample: int, is_own_type: bool) -> int:
    """How far the load starts from the array that the store fills."""
    above = load.samples[sample] - store.samples[sample]
    if -load.size < above < store.size or (is_own_type and abs(above) < _NEAR):
        return 0
    return above if above > 0 else -above * (1 if store.descends else _BELOW)


class _Survey:
    def __init__(self, body: Region) -> None:
        self.places, self.polynomials, self.params = Places(body), Polynomials(), set(body.params)
        self.sources = {value: sources for op in body.walk() for value, sources in merges(op)}
        self.fixed: dict[Value, bool] = {}
        self.numbers: dict[tuple[Value, int, int], Number] = {}

    def is_fixed(self, value: Value) -> bool:
        if value not in self.fixed:
            op = value.op
            if isinstance(op, Apply):
                self.fixed[value] = all(map(self.is_fixed, op.operands))
            elif isinstance(op, LaunchValue):
                self.fixed[value] = op.what.endswith("Dim")
            else:
                self.fixed[value] = isinstance(value, Const) or value in self.params
        return self.fixed[value]

    def sample(self, value: Value, size: int, thread: int) -> Number:
        key, op = (value, size, thread), value.op
        if key not in self.numbers:
            number: Number | None = 0
            if isinstance(value, Const):
                number = value.value
            elif value in self.params:
                number = size
            elif isinstance(op, LaunchValue):
                along_x = {"threadIdx": thread, "blockIdx": 0}.get(op.what, size)
                number = int(op.what.endswith("Dim")) if op.axis else along_x
            elif value in self.sources:
                number = self.sample(self.sources[value][0], size, thread)
            elif isinstance(op, Apply) and not on_floats(op):
                operands = [self.sample(operand, size, thread) for operand in op.operands]
                number = evaluate(op.function, operands, op.operands[-1].type, value.type)
            self.numbers[key] = number or 0
        return self.numbers[key]

    def address(self, op: Access) -> _ByteAddress:
        size, polynomial = op.type.size, self.polynomials.of(op.index) * op.type.size
        fixed = polynomial.where(lambda atoms: all(map(self.is_fixed, atoms)))
        samples = tuple(size * int(self.sample(op.index, each, 0)) for each in _SAMPLE_SIZES)
        descends = size * self.sample(op.index, _SAMPLE_SIZES[-1], 1) < samples[-1]
        return _ByteAddress(fixed.terms, tuple((polynomial - fixed).terms.values()), size, samples, descends)

    def lag(self, store: Access, load: Access) -> int | None:
        """How many operations lie between them; None if the store cannot come first."""
        order, outermost = self.places.order, self.places.outermost
        if order[store] < order[load]:
            return order[load] - order[store]
        if store is not load and outermost(store) is outermost(load):
            return order[load] - order[store] + len(order)
        return None

    def updates(self, store: Access) -> bool:
        """Whether it puts back what the buffer held as that type, changed or not. That says nothing of the type."""

        def parts(value: Value) -> Iterable[Value]:
            operands = value.op.operands if isinstance(value.op, Apply) else self.sources.get(value, ())
            return (operand for operand in operands if operand.type.is_float == store.type.is_float)

        loads = (value.op for value in reachable([store.value], parts))
        return store.reads or any(
            isinstance(load, Load) and load.buffer is store.buffer and load.type is store.type for load in loads
        )

    def meetings(self, addresses: dict[Access, _ByteAddress]) -> dict[Access, list[_Meeting]]:
        """For each access, the loads that may see it and the stores that it may see."""
        found: dict[Access, list[_Meeting]] = defaultdict(list)
        as_declared = {op for op in addresses if starts_in_its_own_type(op, self.polynomials)}
        for store, load in product([op for op in addresses if op.writes], [op for op in addresses if op.reads]):
            pair, lag = (addresses[store], addresses[load]), self.lag(store, load)
            in_two_fields = store.type is not load.type and as_declared >= {store, load}
            if lag is not None and not _apart(*pair) and not in_two_fields:
                distances = tuple(_distance(*pair, at, store.type is load.type) for at in range(len(_SAMPLE_SIZES)))
                is_near = max(distances) < _NEAR or any(address.descends for address in pair)
                for op in (store, load):
                    found[op].append(_Meeting(store, load, distances, lag, is_near))
        return found

    def also_loaded_as(self, op: Access, accesses: Sequence[Access]) -> set[Scalar]:
        """The floats that the same thread takes an integer's very bytes for, and not just in another branch."""
        around, start = self.places.around, self.polynomials.of(op.index) * op.type.size
        return {
            other.type
            for other in accesses
            if isinstance(other, Load) and other.type.is_float and other.buffer.space is Space.GLOBAL
            if around[other] == around[op][: len(around[other])]
            if self.polynomials.of(other.index) * other.type.size == start
        }

    def mark(self, buffer: Buffer, accesses: Sequence[Access], copies: set[Access]) -> None:
        addresses = {op: self.address(op) for op in accesses}
        meetings = self.meetings(addresses)
        updates = {op for op in accesses if op.writes and self.updates(op)}
        sure, fills_own_array = _sure_partners(accesses, meetings, updates)
        for op in accesses:
            may = set() if op in fills_own_array else {each.partner(op).type for each in meetings[op]}
            if buffer.space is Space.LOCAL:  # nobody cuts one of these into arrays
                sure[op] |= may & {buffer.element}
            declared = _others(op, mistyped(op, self.polynomials) | _declared(buffer))
            if isinstance(op, Load) and op.type.is_integer and not any(each.writes for each in accesses):
                sure[op] |= self.also_loaded_as(op, accesses)
            counts = isinstance(op, Atomic) and op.function.startswith(("atomicAdd", "atomicInc"))
            surely = _others(op, sure[op]) | (frozenset() if counts else declared)  # a workspace may hold a counter
            earlier = (other for other in accesses if other.writes and other.type in surely and self.lag(other, op))
            overwrites = op.writes and any(not _apart(addresses[other], addresses[op]) for other in earlier)
            beyond = [e for e in meetings[op] if e.partner(op) not in copies or e.partner(op).type is not op.type]
            likely = {each.partner(op).type for each in _nearest(beyond, op)} if op in copies else set()
            op.puns = Puns(surely, surely | _others(op, may), declared, _others(op, likely) or surely, overwrites)


def _sure_partners(
    accesses: Sequence[Access], meetings: dict[Access, list[_Meeting]], updates: set[Access]
) -> tuple[dict[Access, set[Scalar]], set[Access]]:
    """The types that each access surely meets, and the stores that a load of their own type surely reads."""
    sure: dict[Access, set[Scalar]] = defaultdict(set)
    # What is far from every store, the caller may have put there.
    telling = {
        op: [each for each in meetings[op] if each.is_near or op.buffer.space is not Space.GLOBAL] for op in accesses
    }
    for load in accesses:
        stores = [each for each in telling[load] if each.load is load]
        fresh = [each for each in stores if each.store not in updates or each.store.type is not load.type]
        for each in _nearest(fresh, load):
            sure[load].add(each.store.type)
            sure[each.store].add(load.type)
    read_back = {op for op in accesses if op.writes and op not in updates and op.type in sure[op]}
    for store in accesses:
        if store.writes and not sure[store]:
            loads = [each for each in telling[store] if each.store is store]
            sure[store].update(each.load.type for each in _nearest(loads, store))
    return sure, read_back


def _nearest(meetings: list[_Meeting], op: Access) -> list[_Meeting]:
    """The nearest in address and then in time, if that leads to one type at every sample size."""
    if not meetings:
        return []
    found = [min(meetings, key=lambda each: (each.distances[at], each.lag)) for at in range(len(_SAMPLE_SIZES))]
    return found if len({each.partner(op).type for each in found}) == 1 else []


def _others(op: Access, types: set[Scalar]) -> frozenset[Scalar]:
    """Integers of several types may share memory freely."""
    return frozenset(type for type in types if type is not op.type and (type.is_float or op.type.is_float))

"""Most threads of a large launch pass all its bounds tests alike, and can have a copy of the code without them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import is_cheap, reachable
from retrograde.compiler.analysis.ownership import Oracle
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import Addresses
from retrograde.compiler.prepare import tidy
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Region, Value, clone_region, const, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import COMPARISONS, Apply, applied
from retrograde.ir.types import BOOL, U32

_SAMPLES = (1, 7)  # eighths of the way along each axis


class Interior(NamedTuple):
    """Both regions use the launch's indices. Where `test` yields true, `code` does what the launch's body does."""

    test: Region
    code: Region


class Samples:
    """Two threads of the launch, far apart and away from its edges."""

    def __init__(self, addresses: Addresses) -> None:
        self.context, self.oracle, launch, b = addresses.context, addresses.context.oracle, addresses.launch, Builder()
        self.threads: list[dict[Value, Value]] = []  # what each value is there, as a symbol
        for eighths in _SAMPLES:
            indices: dict[Value, Value] = dict.fromkeys([*launch.block_index, *launch.thread_index], const(U32, 0))
            for thread, (block, _, threads) in addresses.axes.items():
                coordinate = b.cast(
                    b.apply("div", b.apply("mul", addresses.extent(thread), eighths), 8),
                    U32,
                )
                indices |= {block: b.apply("div", coordinate, threads), thread: b.apply("rem", coordinate, threads)}
            self.threads.append(indices)

    def symbols(self, value: Value) -> list[Value]:
        for op in _in_order(_parts([value])):
            for thread in self.threads:
                if op.result not in thread:
                    op.clone(thread)
        return [thread.get(value, value) for thread in self.threads]

    def agreed(self, condition: Value) -> bool | None:
        """What it is in both, if the host can tell. The plan does not come to depend on it."""
        aside, symbols = Oracle(self.oracle.params, self.oracle.inputs), self.symbols(condition)
        if not all(symbol in self.oracle.uniform for symbol in symbols):
            return None
        first, last = map(aside.holds, symbols)
        return first if first == last else None

    def require(self, condition: Value) -> None:
        """Has a launch in which they do not both meet it get a plan of its own."""
        for symbol in self.symbols(condition):
            self.context.prefers(symbol)


def _in_order(values: set[Value]) -> list[Apply]:
    """The arithmetic that makes them, each after its operands."""
    sorter = TopologicalSorter(
        {v: v.op.operands for v in sorted(values, key=lambda v: v.serial) if isinstance(v.op, Apply)}
    )
    return [value.op for value in sorter.static_order() if isinstance(value.op, Apply)]


def find_interior(launch: Launch, axes: Collection[int], context: Context) -> Interior:
    """Guesses each comparison of a coordinate along `axes` from two threads. A wrong guess only costs time."""
    addresses = Addresses(launch, context)
    tests = _bounds_tests(launch, [launch.thread_index[axis] for axis in axes], addresses)
    samples = Samples(addresses)
    guesses = {test: truth for test in tests.yields if (truth := samples.agreed(test)) is not None}

    b = Builder(Region(ops=tests.ops, yields=[TRUE]))
    for test in _tightest(guesses):
        b.region.yields = [b.apply("and", b.region.yields[0], test if guesses[test] else b.apply("not", test))]
    samples.require(b.region.yields[0])

    copies: dict[Value, Value] = {}
    code = clone_region(Region(ops=launch.body.ops), copies)
    substitute(code, {copies[test]: const(BOOL, truth) for test, truth in guesses.items()})
    tidy(code)
    return Interior(clone_region(b.region, {}), code)


def _may_wrap(value: Value) -> bool:
    return not value.type.is_signed or bool(applied(value, "cast"))


def _parts(values: Sequence[Value]) -> set[Value]:
    return reachable(values, lambda value: value.op.operands if isinstance(value.op, Apply) else ())


def _is_hoistable(values: Sequence[Value], addresses: Addresses) -> bool:
    """Whether they follow from the launch's indices and numbers, by arithmetic that any thread may do."""
    indices = {*addresses.launch.block_index, *addresses.launch.thread_index}
    return all(
        is_cheap(part.op)
        if part.op in addresses.places.order and part.op
        else part in indices or part in addresses.uniform
        for part in _parts(values)
    )


def _tightest(guesses: Mapping[Value, bool]) -> list[Value]:
    """Leaves out each bound that follows from another, which differs from it by a constant."""
    polynomials = Polynomials(_may_wrap)
    least: dict[object, tuple[int, Value]] = {}
    for test, truth in guesses.items():
        key: object = test
        slack = 0
        if (operands := applied(test, "lt", "le")) and operands[0].type.is_signed:
            gap = polynomials.of(operands[1]) - polynomials.of(operands[0]) - bool(applied(test, "lt"))
            gap = gap if truth else gap * -1 - 1
            key, slack = gap - gap.constant, gap.constant
        if key not in least or slack < least[key][0]:
            least[key] = slack, test
    return [test for _, test in least.values()]


def _bounds_tests(launch: Launch, coordinates: Sequence[Value], addresses: Addresses) -> Region:
    """Yields the comparisons of one coordinate with what is the same for the whole launch. Not a copy."""
    tests: list[Value] = []
    arithmetic = launch.body.find(Apply)
    for op in arithmetic:
        if op.function in COMPARISONS and op.operands[0].type.is_integer:
            left, right = map(addresses.polynomials.of, op.operands)
            moving = [
                variable for variable, scale in (addresses.linear(right - left, ()) or {}).items() if variable and scale
            ]
            if len(moving) == 1 and moving[0] in coordinates and _is_hoistable([op.result], addresses):
                tests.append(op.result)
    needed = _parts(tests)
    return Region(ops=[op for op in arithmetic if op.result in needed], yields=tests)

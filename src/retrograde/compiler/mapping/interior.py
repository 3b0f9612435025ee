"""The `partition` primitive, or index-set splitting: threads away from the edges get code without bounds tests.

Each test is guessed from two threads, and the guesses are tested in the kernel, so a wrong one only costs time.

    if (x >= 1) a;  if (x < n - 1) b;     ->     if (x >= 1 && x < n - 1) { a; b; } else { as before }
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import computed_from, is_cheap
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.context import Context
from retrograde.compiler.prepare import tidy
from retrograde.ir.builder import Builder
from retrograde.ir.core import Region, Value, clone_region, const, substitute
from retrograde.ir.ops import COMPARISONS, Apply, applied
from retrograde.ir.types import BOOL, U32

_SAMPLES = (1, 7)  # eighths of the way along each axis


class Interior(NamedTuple):
    """Both regions use the launch's indices. Where `test` yields true, `code` does what the launch's body does."""

    test: Region
    code: Region


class Samples:
    """Two threads of the launch, far apart and away from its edges."""

    def __init__(self, domain: Domain, context: Context) -> None:
        self.context, self.oracle, b = context, context.oracle, Builder()
        self.threads: list[dict[Value, Value]] = []  # what each value is there, as a symbol
        for eighths in _SAMPLES:
            indices: dict[Value, Value] = dict.fromkeys(domain.indices, const(U32, 0))
            for thread, axis in domain.coordinates.items():
                at = b.cast(b.apply("div", b.apply("mul", axis.extent(b), eighths), 8), U32)
                indices |= {axis.block: b.apply("div", at, axis.threads), thread: b.apply("rem", at, axis.threads)}
            self.threads.append(indices)

    def symbols(self, value: Value) -> list[Value]:
        for op in _in_order(computed_from([value])):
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


def find_interior(domain: Domain, coordinates: Collection[Value], context: Context) -> Interior:
    """Guesses each comparison of one of `coordinates` with what is the same for the whole launch."""
    tests, samples = _bounds_tests(domain, coordinates), Samples(domain, context)
    guesses = {test: truth for test in tests.yields if (truth := samples.agreed(test)) is not None}

    b = Builder(Region(ops=tests.ops))
    b.region.yields = [b.all(test if guesses[test] else b.apply("not", test) for test in _tightest(guesses, domain))]
    samples.require(b.region.yields[0])

    copies: dict[Value, Value] = {}
    code = clone_region(Region(ops=domain.launch.body.ops), copies)
    substitute(code, {copies[test]: const(BOOL, truth) for test, truth in guesses.items()})
    tidy(code)
    return Interior(clone_region(b.region, {}), code)


def _is_hoistable(value: Value, domain: Domain) -> bool:
    """Whether it follows from the launch's indices and numbers, by arithmetic that any thread may do."""
    return all(
        is_cheap(part.op)
        if part.op and part.op in domain.places.order
        else part in domain.indices or part in domain.uniform
        for part in computed_from([value])
    )


def _tightest(guesses: Mapping[Value, bool], domain: Domain) -> list[Value]:
    """Leaves out each bound that follows from another, which differs from it by a constant."""
    least: dict[object, tuple[int, Value]] = {}
    for test, truth in guesses.items():
        key: object = test
        slack = 0
        if (operands := applied(test, "lt", "le")) and domain.fits(domain.claims(*operands)):
            (gap,) = domain.inequalities(test, truth)
            key, slack = gap - gap.constant, gap.constant
        if key not in least or slack < least[key][0]:
            least[key] = slack, test
    return [test for _, test in least.values()]


def _bounds_tests(domain: Domain, coordinates: Collection[Value]) -> Region:
    """Yields them. Not a copy."""
    tests: list[Value] = []
    arithmetic = domain.launch.body.find(Apply)
    for op in arithmetic:
        if op.function in COMPARISONS and op.operands[0].type.is_integer:
            left, right = map(domain.polynomials.of, op.operands)
            moving = [
                variable
                for variable, scale in (domain.over_coordinates(right - left) or {}).items()
                if variable and scale
            ]
            if len(moving) == 1 and moving[0] in coordinates and _is_hoistable(op.result, domain):
                tests.append(op.result)
    needed = computed_from(tests)
    return Region(ops=[op for op in arithmetic if op.result in needed], yields=tests)

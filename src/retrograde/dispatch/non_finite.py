"""`check=True`: runs a gradient as usual, and if the result is not finite, finds the operation that is to blame.

Many bad terms are harmless, as a later `fmaxf` or branch discards them. So the search runs an instrumented gradient
that replaces each by zero, and lets them back in, in order, until one spoils the result.
"""

from __future__ import annotations

import math
import struct
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from retrograde.dispatch.blame import Culprit, blame, unexplained
from retrograde.dispatch.floats import Floats, floats_of, to_doubles
from retrograde.dispatch.variants import Convention, Variants
from retrograde.errors import Error
from retrograde.ir.numbers import Number
from retrograde.plan.plan import DeviceStep, LaunchShape, Plan
from retrograde.plan.specialise import Places, Stage
from retrograde.runtime.cpu.checking import index_in
from retrograde.runtime.executor import Executable, Replayable
from retrograde.runtime.memo import unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.compiler.autodiff.watch import Operation
    from retrograde.ir.core import Entry

# As csrc/retrograde_watch.cuh has them: the record, and the fields of a key.
_WATCH = struct.Struct("4Q7d")
_KIND, _BLOCK, _THREAD = 62, 30, 20
_TERM_FROM_FINITE, _TERM_FROM_NON_FINITE, _RESULT_FROM_FINITE, _RESULT_FROM_INFINITE = range(4)
_ALL_TERMS, _NO_KEY = _RESULT_FROM_FINITE << _KIND, (1 << 64) - 1


def checked(
    variants: Variants,
    convention: Convention,
    device: int,
    shape: LaunchShape,
    values: Sequence[Number],
    sizes: Sequence[int],
) -> Replayable:
    """If its run raises, the adjoints are as they were."""
    usual = variants.specialised(convention, device, shape, values, sizes)
    return _Checked(_CheckedGradient(variants, convention, device, shape, tuple(sizes), usual), ())


class _Checked(Replayable):
    def __init__(self, gradient: _CheckedGradient, steps: Sequence[DeviceStep]) -> None:
        super().__init__(gradient.usual.executable, Stage(tuple(steps)))
        self.gradient = gradient

    def after(self, steps: Sequence[DeviceStep]) -> Replayable:
        return _Checked(self.gradient, (*steps, *self.stage.steps))

    @unlocked_cached_property
    def _actions(self) -> list[Callable[[list[Any], int], None]]:
        return [*filter(None, map(self._action, self.stage.steps)), self.gradient.run]


class _CheckedGradient:
    def __init__(
        self,
        variants: Variants,
        convention: Convention,
        device: int,
        shape: LaunchShape,
        sizes: Sequence[int],
        usual: Replayable,
    ) -> None:
        self.variants, self.convention, self.shape, self.sizes, self.usual = variants, convention, shape, sizes, usual
        self.function, self.device = variants.function.on(device), usual.device
        self.floats = floats_of(self.function)[0]
        # What the call writes: `pullback` has no gradient for an array that is only written.
        only_written = self.function.usage.written - self.function.usage.loaded
        fresh = convention.seeds is not None
        self.results = tuple((at, place) for at, place in convention.adjoints if not (fresh and at in only_written))

    def read(self, places: Places, values: Sequence[Any], stream: int) -> dict[Floats, bytes]:
        """The memory at each place, which is laid out as its argument is."""
        found, place_of = {}, dict(places)
        for floats in self.floats:
            at = floats.position
            is_array = at in self.function.pointers or at in self.function.variables
            if at in place_of and values[place_of[at]] and (size := self.sizes[at] if is_array else floats.type.size):
                found[floats] = self.device.read(values[place_of[at]], size, stream)
        return found

    def write(self, contents: dict[Floats, bytes], values: Sequence[Any], stream: int) -> None:
        for floats, data in contents.items():
            self.device.write(values[dict(self.results)[floats.position]], data, stream)

    def run(self, values: list[Any], stream: int) -> None:
        self.device.require_no_capture(stream)
        before = self.read(self.results, values, stream) if self.convention.seeds is None else {}
        self.usual.run(values, stream, None)
        after = self.read(self.results, values, stream)
        if _count(after):
            with ExitStack() as stack:
                error = _Search(self, values, stream, before, stack).explain(after)
            self.write(before if error else after, values, stream)
            if error:
                raise error

    @unlocked_cached_property
    def watched(self) -> tuple[Executable, list[Operation]]:
        request = self.variants.request(self.convention, self.device.index, self.shape)
        request = request._replace(transforms=frozenset(), chooser=None)

        def build(entry: Entry) -> tuple[Plan, list[Operation]]:
            from retrograde.compiler.diagnosis import compile_watched

            return compile_watched(entry, request, fast_math=self.function.fast_math)

        plan, sites = self.function.cached(("watched", request), build)
        return Executable(plan, self.device.index), sites


def _count(contents: dict[Floats, bytes]) -> int:
    return sum(len(floats.non_finite(data)) for floats, data in contents.items())


class _Trial(NamedTuple):
    spoilt: int  # elements of the result that are not finite
    least: int  # key


class _Search:
    def __init__(
        self, gradient: _CheckedGradient, values: list[Any], stream: int, before: dict[Floats, bytes], stack: ExitStack
    ) -> None:
        self.gradient, self.values, self.stream, self.before = gradient, values, stream, before
        self.device, (executable, self.sites) = gradient.device, gradient.watched
        self.watch, free = self.device.allocate(_WATCH.size, stream)
        stack.callback(free, self.watch)

        at, convention = len(gradient.function.labels), gradient.convention
        self.frame = [*values[:at], self.watch, *values[at:]]
        sizes = [*gradient.sizes[:at], 0, *gradient.sizes[at:]]
        adjoints, seeds = (
            tuple((position, place + 1) for position, place in places or ())
            for places in (convention.adjoints, convention.seeds)
        )
        self.replay = executable.specialised(
            gradient.shape, self.frame, sizes, adjoints, seeds, gradient.variants.limit
        )

    def trial(self, kept: int, start: int = 0) -> _Trial:
        """Drops the bad terms whose keys are `kept` or more, and finds the first fault from `start` on."""
        gradient, stream = self.gradient, self.stream
        gradient.write(self.before, self.values, stream)
        self.device.write(self.watch, _WATCH.pack(kept, start, _NO_KEY, 0, *[math.nan] * 7), stream)
        self.replay.run(self.frame, stream, None)
        _, _, least, _, *self.shown = _WATCH.unpack(self.device.read(self.watch, _WATCH.size, stream))
        return _Trial(_count(gradient.read(gradient.results, self.values, stream)), least)

    def explain(self, result: dict[Floats, bytes]) -> Error | None:
        """None if the call was given the NaN or the infinity, and only passed it on."""
        name, clean = self.gradient.function.signature.name, self.trial(0)

        def spoils(key: int) -> bool:
            return self.trial(key + 1).spoilt > clean.spoilt

        if clean.least >= _ALL_TERMS or not spoils(_ALL_TERMS - 1):
            return (
                unexplained(name, self.effect(result))
                if self.arguments_are_finite() and self.seeds_are_finite()
                else None
            )
        key = clean.least
        if not spoils(key):
            kind = _TERM_FROM_FINITE if spoils((_TERM_FROM_NON_FINITE << _KIND) - 1) else _TERM_FROM_NON_FINITE
            key = (kind << _KIND) + bisect_left(range(1 << _KIND), True, key=lambda at: spoils((kind << _KIND) + at))
        culprit, origin = self.culprit(key), None
        if key >> _KIND == _TERM_FROM_NON_FINITE:
            origin = self.origin(key)
            is_new = math.isnan(culprit.term) and not any(map(math.isnan, culprit.operands))
            if not (origin or is_new or self.arguments_are_finite()):
                return None
        return blame(name, culprit, origin, self.effect(result))

    def origin(self, key: int) -> Culprit | None:
        """The forward's operation that made a term's bad operand: the nearest before it, else any in its block."""
        place = key % (1 << _KIND)
        for kind in _RESULT_FROM_FINITE, _RESULT_FROM_INFINITE:
            for start, alike in (place, _THREAD), (place >> _BLOCK << _BLOCK, _BLOCK):
                first = kind << _KIND | start
                if (found := self.trial(0, first).least) >> alike == first >> alike:
                    return self.culprit(found)
        return None

    def culprit(self, key: int) -> Culprit:
        self.trial(0, key)
        (adjoint, term, result, *operands), (grid, block, _) = self.shown, self.gradient.shape
        site, place = self.sites[key % (1 << _THREAD)], key % (1 << _KIND)
        thread = (
            f"thread {index_in(place % (1 << _BLOCK) >> _THREAD, block)} of block {index_in(place >> _BLOCK, grid)}"
        )
        return Culprit(site, thread, adjoint, term, result, operands[: len(site.operands)])

    def seeds_are_finite(self) -> bool:
        seeds = self.gradient.read(self.gradient.convention.seeds or (), self.values, self.stream)
        return not _count(seeds) and not _count(self.before)

    def arguments_are_finite(self) -> bool:
        function = self.gradient.function
        arrays = self.gradient.read(tuple((at, at) for at in function.usage.loaded), self.values, self.stream)
        return not _count(arrays) and all(map(math.isfinite, self.values[: len(function.labels)]))

    def effect(self, result: dict[Floats, bytes]) -> str:
        floats, data = next((floats, data) for floats, data in result.items() if len(floats.non_finite(data)))
        first, label = floats.non_finite(data)[0], self.gradient.function.labels[floats.position]
        element = f"{label}[{first}]" if floats.position in self.gradient.function.pointers else label
        others = (
            f", and {count - 1:,} more {'is' if count == 2 else 'are'} not finite"
            if (count := _count(result)) > 1
            else ""
        )
        return f"The gradient of {element} is {to_doubles(data, floats.type)[first]}{others}"

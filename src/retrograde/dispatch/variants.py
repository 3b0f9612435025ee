"""Finds, or compiles, the variant of a gradient that holds for a launch."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.dispatch.functions import Instantiation
from retrograde.errors import ArgumentError, SourceError
from retrograde.ir.numbers import Number
from retrograde.notices import ticking, warn
from retrograde.plan.estimate import Estimate, numbers_of_launch
from retrograde.plan.plan import LaunchShape
from retrograde.plan.request import Request, Variant
from retrograde.plan.schedule import Overrides
from retrograde.plan.specialise import Places
from retrograde.runtime import cache
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Executable, Replayable, picker
from retrograde.runtime.memo import Memo

_MOST_REMEMBERED = 4096  # launches whose variant is looked up rather than worked out
_MOST_SPECIALISED = 6  # variants of one request. Later ones hold for any flags and small integers
_SLOW = 20  # times the forward launch
_NOTICEABLE_SECONDS = 1e-4

_found_slow: weakref.WeakSet[Instantiation] = weakref.WeakSet()


class Convention(NamedTuple):
    """What a gradient's call has beside its arguments, and what is known of its addresses, as in `Request`."""

    adjoints: Places  # of each named argument
    seeds: Places | None = None  # given in `pullback`'s convention, and not in `execute_kernel`'s
    null: tuple[int, ...] = ()
    contended: tuple[int, ...] = ()
    aligned: bool = True
    overrides: Overrides | None = None  # what tuning found


class Loaded(NamedTuple):
    variant: Variant
    executable: Executable
    forward: Executable | None = None


class Variants:
    """A request has a short list of variants, in memory and on disk. A launch takes the first that holds for it."""

    def __init__(self, function: Instantiation, options: Request, limit: int = -1) -> None:
        self.function, self.options, self.limit = function, options, limit
        self.loaded: dict[tuple[Request, int], list[Loaded]] = {}
        self._integers = picker(function.integers)
        self._chosen = Memo[Loaded | SourceError](_MOST_REMEMBERED)

    def specialised(
        self,
        convention: Convention,
        device: int,
        shape: LaunchShape,
        values: Sequence[Number],
        sizes: Sequence[int],
        check: bool = False,
    ) -> Replayable:
        """With `check`, its run waits for the result, and raises at a NaN or an infinity that it made."""
        if check:
            from retrograde.dispatch.non_finite import checked

            return checked(self, convention, device, shape, values, sizes)
        executable = self.choose(convention, device, shape, values, sizes).executable
        return executable.specialised(shape, values, sizes, convention.adjoints, convention.seeds or (), self.limit)

    def choose(
        self, convention: Convention, device: int, shape: LaunchShape, values: Sequence[Number], sizes: Sequence[int]
    ) -> Loaded:
        key = (convention, device, shape, *sizes, *self._integers(values))
        chosen = self._chosen.get(key)
        if chosen is None:
            inputs = [*shape[0], *shape[1], shape[2], *values]
            try:
                chosen = self.find(self.request(convention, device, shape), device, inputs, sizes)
                self._warn_if_slow(chosen.variant.estimate, device)
            except SourceError as refusal:  # a host function's run goes on, and may meet it at every step
                chosen = refusal
            self._chosen.keep(key, chosen)
        if isinstance(chosen, SourceError):
            raise chosen.with_traceback(None)
        return chosen

    def _warn_if_slow(self, estimate: Estimate, device: int) -> None:
        is_slow = estimate.work > max(_SLOW * estimate.forward, _NOTICEABLE_SECONDS)
        if is_slow and device != CPU and self.function not in _found_slow:
            _found_slow.add(self.function)
            warn(
                f"the gradient of {self.function.signature.name} is estimated to take "
                f"{estimate.seconds / estimate.forward:,.0f} times as long as its forward launch. Its explain method "
                "says where, and what to change"
            )

    def request(self, convention: Convention, device: int, shape: LaunchShape) -> Request:
        (grid, block, shared), target, usage = shape, get_device(device).target, self.function.usage
        if shared > (most_shared := target.shared_per_block):
            raise ArgumentError(f"shared_mem is {shared:,} bytes, but only {most_shared:,} fit in a block")
        named, seeds = tuple(dict(convention.adjoints)), convention.seeds
        unseeded = [] if seeds is None else sorted(usage.written.intersection(named) - dict(seeds).keys())
        return self.options._replace(
            named=named,
            fresh=seeds is not None,
            unseeded=tuple(unseeded),
            null=convention.null,
            contended=convention.contended,
            aligned=convention.aligned,
            grid=(int(grid == (1, 1, 1) and usage.signals), int(grid[1] == 1), int(grid[2] == 1)),
            block=block,
            target=self.options.target or target,
            tunes=False,
            chooser=convention.overrides or self.options.chooser,
        )

    def find(self, request: Request, device: int, inputs: Sequence[Number], sizes: Sequence[int]) -> Loaded:
        def holds(variant: Variant) -> bool:
            return variant.guards.answer(inputs, sizes) == variant.answers

        loaded = self.loaded.setdefault((request, device), [])
        for each in loaded:
            if holds(each.variant):
                return each
        function = self.function.on(device)
        for number in itertools.count():
            key = cache.digest(function.digest, "gradient", request.stable, number)
            variant = cache.fetch(key)
            if variant is None:
                with ticking(f"compiling the gradient of {function.signature.name}"):
                    asked = request if number < _MOST_SPECIALISED else request.without("specialise", "chain divisions")
                    variant = Variants(function, self.options).compile(asked, inputs, sizes)
                cache.store(key, variant)
                break
            if holds(variant):
                break
        forward = variant.forward and Executable(variant.forward, device)
        loaded.append(found := Loaded(variant, Executable(variant.program, device), forward))
        return found  # the last one may be another thread's by now

    def estimate(
        self, convention: Convention, device: int, shape: LaunchShape, values: Sequence[Number], sizes: Sequence[int]
    ) -> Estimate:
        """For this launch. Its variant has that of the first launch that it served."""
        inputs = [*shape[0], *shape[1], shape[2], *values]
        first = self.choose(convention, device, shape, values, sizes).variant.estimate
        if first.launch == numbers_of_launch(inputs, sizes):
            return first
        here = Variants(self.function.on(device), self.options)
        return here.compile(self.request(convention, device, shape), inputs, sizes).estimate

    def general(self, request: Request) -> Variant:
        """The variant that holds for any launch."""
        return cache.cached((self.function.digest, "general", request.stable), lambda: self.compile(request, None, ()))

    def compile(self, request: Request, inputs: Sequence[Number] | None, sizes: Sequence[int]) -> Variant:
        from retrograde.compiler.driver import compile_gradient

        return compile_gradient(self.function.lower(), request, inputs, sizes, fast_math=self.function.fast_math)

"""The two halves of a `vjp`: a forward launch that keeps some bytes, and the gradient that reads them.

Those bytes are the arrays that the forward kernel stores for its gradient, and then a copy of each argument that it
overwrites and that the gradient needs. The caller holds them, at one address that is aligned to 16 bytes.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from retrograde.dispatch.aliasing import InPlace
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.instances import Instance, is_aligned
from retrograde.dispatch.tuning import tuned
from retrograde.dispatch.variants import Convention, Variants
from retrograde.errors import ArgumentError
from retrograde.plan.plan import FillStep, LaunchShape, ReadBackStep
from retrograde.runtime.device import get_device
from retrograde.runtime.executor import Replayable, picker
from retrograde.runtime.memo import Memo

_MOST_REMEMBERED = 1024
_ALIGNMENT = 16
_MOST_BULK = 8  # times the arguments' bytes


class Keeper:
    """Chooses what each launch keeps."""

    def __init__(self, serving: Instance | InPlace, copies: bool = True) -> None:
        """It makes no `copies` of the arguments for a caller that still has them as they were."""
        self.serving, self.copies = serving, copies
        self.instance = instance = serving if isinstance(serving, Instance) else serving.joined
        options, self.limit = instance.variants.options._replace(keeps=True), instance.variants.limit
        self.by_cost = Variants(instance.function, options, self.limit)
        self.recomputing = Variants(instance.function, options.without("keep results"), self.limit)
        self._integers = picker(instance.function.integers)
        self._chosen = Memo[Keeping](_MOST_REMEMBERED)

    def prepare(self, shape: LaunchShape, call: Arguments) -> Keeping:
        """Raises whatever the gradient would, and writes nothing. The grid must not be empty."""
        self.instance.function.place_variables(call)
        if isinstance(self.serving, InPlace):
            self.serving.require_no_race(shape, call)
            call = self.serving.without_repeats(call.again())
        convention = self.instance.fully_seeded(call)
        key = (convention, call.device, shape, *call.sizes, *self._integers(call.values))
        return self._chosen.get(key) or self._chosen.keep(key, self.choose(convention, shape, call))

    def choose(self, convention: Convention, shape: LaunchShape, call: Arguments) -> Keeping:
        convention = tuned(self.instance.variants, convention, shape, call)
        keeping = Keeping(self, self.by_cost, convention, shape, call)
        if keeping.has_results and (keeping.is_bulky or 0 <= self.limit < 2 * keeping.nbytes):
            keeping = Keeping(self, self.recomputing, convention, shape, call)
        if 0 <= self.limit < keeping.nbytes:
            needs = f"this gradient needs at least {keeping.nbytes} for what its forward launch keeps"
            raise ArgumentError(f"scratch_limit is {self.limit} bytes, and {needs}")
        keeping.backward(convention, keeping.extended(call, 0))  # checks the rest of the limit
        return keeping


class Keeping:
    """For the launches that agree in their shape, integers and sizes."""

    def __init__(
        self, keeper: Keeper, variants: Variants, convention: Convention, shape: LaunchShape, call: Arguments
    ) -> None:
        self.keeper, self.variants, self.convention, self.shape = keeper, variants, convention, shape
        usage, count = keeper.instance.usage, len(call.values)
        variant, gradient, forward = variants.choose(convention, call.device, shape, call.values, call.sizes)
        self.plan, self.forward = variant.forward, forward or keeper.instance.function.forward(call.device)
        self.has_results = any(step.name == "keep results" for step in variant.schedule.steps)
        arrays = self.forward.specialised(shape, call.values, call.sizes).stage.results
        # With other seeds, the gradient may have to recompute the results after all.
        self.overwritten = usage.written & (gradient.read | usage.loaded if self.has_results else gradient.read)
        copied = sorted(at for at in self.overwritten if call.sizes[at] and keeper.copies)
        self.copies = dict(zip(copied, itertools.count(count + len(arrays))))
        self.sizes = [*arrays, *(call.sizes[at] for at in self.copies)]
        *self.offsets, self.nbytes = itertools.accumulate((size + -size % _ALIGNMENT for size in self.sizes), initial=0)
        would_replay_most = variant.estimate.work < variant.estimate.forward / 2
        self.is_bulky = sum(arrays) > sum(call.sizes) * (_MOST_BULK if would_replay_most else 1)
        whole = self.extended(call, 0)
        copying = [FillStep(copy, at, call.sizes[at]) for at, copy in self.copies.items()]
        self._launch = self.forward.specialised(shape, whole.values, whole.sizes).after(copying)
        slots = [gradient.plan.slots[step.source] for step in gradient.plan.steps if isinstance(step, ReadBackStep)]
        self.counts = {slot.number - count for slot in slots if slot.role == "argument"}  # among the kept arrays
        self._device = get_device(call.device)

    def extended(self, call: Arguments, kept: int) -> Arguments:
        call = call.again(call.stream)
        for offset, size in zip(self.offsets, self.sizes, strict=True):
            call.add(kept + offset, size)
        return call

    def launch(self, call: Arguments, kept: int) -> Arguments:
        """Runs the kernel, and fills the `nbytes` at `kept`. Gives the call as it ran."""
        call.note_writes(self.forward.written)
        call = self.extended(call, kept)
        if isinstance(self.keeper.serving, InPlace):
            self.keeper.serving.without_repeats(call)
        call.run(self._launch)
        return call

    def send_counts(self, kept: int, stream: int, owner: object) -> None:
        """After the launch, so that the backward pass need not wait for the stream. `kept` lasts as `owner` does."""
        device = self._device
        for at in self.counts:
            if not device.is_capturing(stream):
                address = kept + self.offsets[at]
                device.sent_counts[address] = device.read_later(address, self.sizes[at], stream)
                weakref.finalize(owner, device.sent_counts.pop, address, None).atexit = False

    def pullback(self, call: Arguments, seeds: Mapping[str, Any]) -> dict[str, Any]:
        """`call` is as `launch` had it, with its variables placed, and then `extended`."""
        return self.keeper.serving.pullback(self.shape, call, seeds, self._run)

    def _run(self, shape: LaunchShape, call: Arguments, adjoints: dict[int, int], seeds: dict[int, int]) -> None:
        for at, copy in self.copies.items():
            call.values[at] = call.values[copy]
        convention = self.convention._replace(
            adjoints=tuple(adjoints.items()),
            seeds=tuple(seeds.items()),
            aligned=self.convention.aligned and is_aligned(call),
        )
        call.run(self.backward(convention, call))

    def backward(self, convention: Convention, call: Arguments) -> Replayable:
        """Other seeds have another variant. That may read what was kept only if it would have kept the same."""
        launch = convention, call.device, self.shape, call.values, call.sizes
        if call.check:
            return self.keeper.recomputing.specialised(*launch, check=True)
        loaded = self.variants.choose(*launch)
        if loaded.variant.forward not in (None, self.plan):
            loaded = self.keeper.recomputing.choose(*launch)
            assert loaded.variant.forward in (None, self.plan), "counters are recorded whatever the seeds"
        limit = self.keeper.limit
        return loaded.executable.specialised(
            self.shape, call.values, call.sizes, convention.adjoints, convention.seeds or (), limit, self.nbytes
        )

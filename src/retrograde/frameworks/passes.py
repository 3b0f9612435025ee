"""The forward and the backward pass of a call: the kernel's plans, after the steps that set their arrays up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.variants import Convention
from retrograde.frameworks.execution import Form, is_inexact
from retrograde.frameworks.interface import Flat
from retrograde.plan.plan import AllocateStep, DeviceStep, FillStep
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import CPU
from retrograde.runtime.executor import Replayable, without_kernels
from retrograde.runtime.memo import Memo

Kind = tuple[Sequence[int], str, int]  # an array's shape, dtype and device
Wanted = tuple[tuple[int, ...], tuple[int, ...]]  # the results that have seeds, and the arrays that need gradients


class _Pass(NamedTuple):
    """Its values are the kernel's arguments, a spare place for each, and then the addresses that it is given."""

    replayable: Replayable
    pointers: list[tuple[int, int, int]]  # an argument's position, the place of the address that it takes, an offset


class Passes:
    """Of calls that differ only in their floats and their arrays' addresses, which must be multiples of 16."""

    def __init__(self, form: Form, flat: Flat, kinds: Sequence[Kind], device: int = CPU) -> None:
        self.form, self._kinds, self.shapes = form, kinds, form.shapes(flat)
        self._flat = Flat(flat.layout, (), flat.integers, flat.floats)  # it must not keep the arrays alive
        self._results = [BorrowedArray(*kind, device) for kind in zip(self.shapes, form.dtypes, strict=True)]
        self._values = self._bind(()).values
        grid, block, (shared,) = flat.rebuild(flat.arrays)[2]
        self._shape = launch_shape(grid, block, shared)
        self._arrays = range(len(self._values), len(self._values) + len(kinds))  # their places
        self._passes = Memo[_Pass](256)

    def _bind(self, scalars: Sequence[Any]) -> Arguments:
        form, arrays = self.form, [BorrowedArray(*kind) for kind in self._kinds]
        for index, number in zip(form.scalars, scalars, strict=False):
            arrays[index].value = number
        arguments = form.arguments(self._flat, arrays, lambda *_: None)
        for at, result in zip(form.results, self._results, strict=False):
            arguments[at] = result
        call = form.function.bind(arguments)
        call.sizes[form.function.variables.start :] = [size for _, size in form.variables]
        for _ in form.function.labels:  # a place for each adjoint that is only scratch, or null
            call.add(0)
        return call

    def run(
        self,
        wanted: Wanted | None,
        addresses: list[int],
        floats: Sequence[float],
        scalars: Sequence[Any],
        like: Array,
        stream: int,
    ) -> None:
        """Runs the forward pass, or the backward pass if something is `wanted`.

        `addresses` has the arrays', and then the results' or else the seeds' and the gradients'. `scalars` has the
        value of each of `form.scalars`.
        """
        form = self.form
        if form.variables and not form.takes_variables and not wanted:
            settings = form.function.settings()  # they own their memory until the copies are under way
            addresses += [setting.address(like.device, stream) for setting in settings]
        key: tuple[object, ...] = wanted, like.device
        if scalars:
            values = self._bind(scalars).values + addresses
            key += tuple(values[at] for at in form.function.integers)
        else:
            values = self._values + addresses
        found = self._passes.get(key)
        if found is None:
            call = self._bind(scalars)
            found = self._backward(call, like.device, *wanted) if wanted else self._forward(call, like.device)
            self._passes.keep(key, found)
        for position, place, offset in found.pointers:
            values[position] = values[place] + offset
        for position, value in zip(form.floats, floats):  # noqa: B905
            values[position] = value
        found.replayable.run(values, stream, like)

    def _declare(self, call: Arguments, buffers: Sequence[Array]) -> range:
        """Gives the places of the addresses that follow the arrays'."""
        for array in [*(BorrowedArray(*kind) for kind in self._kinds), *buffers]:
            call.add(0, array.nbytes)
        return range(self._arrays.stop, len(call.values))

    def _pointers(self, call: Arguments, outputs: dict[int, int], variables: int) -> list[tuple[int, int, int]]:
        form = self.form
        places = {place: self._arrays[at] for at in form.pointers if (place := form.places[at]) is not None} | outputs
        pointers = [(position, place, 0) for position, place in places.items() if call.sizes[position]]
        offsets = zip(form.function.variables, form.variables, strict=True)
        return [*pointers, *((position, variables, offset) for position, (offset, _) in offsets)]

    def _forward(self, call: Arguments, device: int) -> _Pass:
        form, results = self.form, self._declare(call, self._results)
        steps = [
            FillStep(place, None if source is None else self._arrays[source], call.sizes[place])
            for place, source in zip(results, (*form.sources, -1 if form.takes_variables else None), strict=False)
        ]
        if not form.takes_variables:
            for position in form.function.variables:
                steps.append(FillStep(position, len(call.values), call.sizes[position]))
                call.add(0)
        pointers = self._pointers(call, dict(zip(form.positions, results, strict=False)), results.stop - 1)
        if 0 in self._shape[0] or not call.like:
            return _Pass(without_kernels(device, steps), pointers)
        executable = form.function.forward(device)
        return _Pass(executable.specialised(self._shape, call.values, call.sizes).after(steps), pointers)

    def _backward(self, call: Arguments, device: int, seeded: Sequence[int], needed: Sequence[int]) -> _Pass:
        form, sizes, function = self.form, call.sizes, self.form.function
        usage, instance = function.usage, form.instance(seeded, needed)
        gradients = [BorrowedArray(self._kinds[at][0], form.gradient_dtypes[at], device) for at in needed]
        places = self._declare(call, [*(self._results[at] for at in seeded), *gradients])
        given = dict(zip(seeded, places, strict=False))
        pointers = self._pointers(call, {}, given.get(len(form.results), 0))
        seeds = {position: given[at] for at, position in enumerate(form.positions) if at in given and sizes[position]}
        runs = instance and 0 not in self._shape[0] and not usage.written.isdisjoint(seeds)
        steps: list[DeviceStep] = []
        adjoints: dict[int, int] = {}
        for index, position, place in zip(needed, form.places_of(needed), places[len(seeded) :], strict=True):
            if runs and sizes[place] and (index in form.scalars or position in usage.loaded | usage.written):
                adjoints[position] = place
            else:
                steps.append(FillStep(place, seeds.get(position), sizes[place]))
        if not instance or not adjoints:
            return _Pass(without_kernels(device, steps), pointers)

        # `pullback`'s convention has no gradient for an array that is only written, and no seed for one that is only
        # read. An "inout" array can be either, and then takes `execute_kernel`'s.
        seeds = {at: place for at, place in seeds.items() if at in usage.written or at in adjoints}
        fresh = usage.loaded >= usage.written.intersection(adjoints) and usage.written >= set(seeds)
        for position in sorted(seeds.keys() - adjoints.keys()):
            adjoints[position] = len(function.labels) + position
            if position in usage.loaded or not fresh:
                steps.append(AllocateStep(adjoints[position], sizes[position]))
        if not fresh:
            steps += [FillStep(place, seeds.get(at), sizes[place] or sizes[at]) for at, place in adjoints.items()]
        null = tuple(position for position in function.pointers if not sizes[position])
        convention = Convention(tuple(sorted(adjoints.items())), tuple(seeds.items()) if fresh else None, null)
        replayable = instance.variants.specialised(convention, device, self._shape, call.values, sizes)
        for position, source, dtype in zip(form.positions, form.sources, form.dtypes, strict=False):
            if source is None and sizes[position] and position in replayable.executable.read:  # an output, as it began
                steps.append(AllocateStep(position, sizes[position]))
                if position in usage.loaded or not is_inexact(dtype):
                    steps.append(FillStep(position, None, sizes[position]))
        return _Pass(replayable.after(steps), pointers)

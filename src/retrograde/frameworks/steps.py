"""What the forward and the backward pass of a call do, written down as scripts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.instances import Instance
from retrograde.dispatch.launching import launch_shape
from retrograde.frameworks.execution import Form, is_inexact
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.script import BorrowedArray, Script
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import Triple

Kind = tuple[Sequence[int], str, int]  # an array's shape, dtype and device
Shapes = tuple[Triple, Triple, int]  # a launch's grid, block and shared memory


class Steps:
    """The two passes of calls that differ only in their arrays' addresses, which must be multiples of 16.

    `numbers` has the value of each of `form.scalars`, or nothing if they are not known yet.
    """

    def __init__(self, form: Form, flat: Flat, kinds: Sequence[Kind], numbers: Sequence[Any], device: int) -> None:
        self.form, self._kinds, self._numbers, self._device = form, kinds, numbers, device
        self._flat = Flat(flat.layout, (), flat.integers, flat.floats)  # it must not keep the arrays alive
        self.shapes = form.shapes(flat)
        self._forward: Script | None = None
        self._backward: dict[object, Script] = {}
        script, arrays = self._begin()
        self._bind(arrays, self._results(script))

    def _begin(self) -> tuple[Script, list[BorrowedArray]]:
        script = Script(self._device)
        arrays = [script.buffer(*kind) for kind in self._kinds]
        for index, number in zip(self.form.scalars, self._numbers, strict=False):
            arrays[index].value = number
        return script, arrays

    def _results(self, script: Script) -> list[BorrowedArray]:
        return [script.buffer(shape, dtype) for shape, dtype in zip(self.shapes, self.form.dtypes, strict=True)]

    def _bind(self, arrays: Sequence[BorrowedArray], results: Sequence[BorrowedArray]) -> tuple[Shapes, Arguments]:
        form = self.form
        arguments, (grid, block, (shared,)) = form.arguments(self._flat, arrays, lambda *_: None)
        for at, result in zip(form.results, results, strict=False):
            arguments[at] = result
        call = form.function.bind(arguments)
        for offset, size in form.variables:
            call.add(results[-1].address + offset, size)
        return launch_shape(grid, block, shared), call

    def forward(self, addresses: list[int], stream: int, like: Array) -> None:
        """`addresses` are those of the arrays and then of the results."""
        if self._forward is None:
            self._forward = self._plan_forward()
        if self.form.variables and not self.form.takes_variables:
            settings = self.form.function.settings()  # they own their memory until the copies are under way
            addresses += [setting.address(self._device, stream) for setting in settings]
        self._forward.run(addresses, stream, like)

    def _plan_forward(self) -> Script:
        form, (script, arrays) = self.form, self._begin()
        results = self._results(script)
        for result, source in zip(results, (*form.sources, None), strict=False):
            script.fill(result, None if source is None else arrays[source])
        if form.takes_variables:
            script.fill(results[-1], arrays[-1])
        else:
            for offset, size in form.variables:
                script.fill(results[-1], script.buffer((size,), "uint8"), offset)
        shapes, call = self._bind(arrays, results)
        if 0 not in shapes[0] and call.like:
            script.launch(form.function.forward(self._device), shapes, call)
        return script

    def backward(self, seeded: Sequence[int], needed: Sequence[int]) -> Script:
        """It takes the addresses of the arrays, of the seeds of these results, and of these arrays' gradients."""
        key = (*seeded, None, *needed)
        return self._backward.get(key) or self._backward.setdefault(key, self._plan_backward(seeded, needed))

    def _plan_backward(self, seeded: Sequence[int], needed: Sequence[int]) -> Script:
        form, (script, arrays) = self.form, self._begin()
        usage, instance = form.function.usage, form.instance(seeded, needed)
        given = {index: script.buffer(self.shapes[index], form.dtypes[index]) for index in seeded}
        targets = {index: script.buffer(arrays[index].shape, form.gradient_dtypes[index]) for index in needed}

        def as_it_started(index: int) -> BorrowedArray:
            source = form.sources[index]
            if source is not None:
                return arrays[source]
            output = script.scratch(self.shapes[index], form.dtypes[index])
            if form.positions[index] in usage.loaded or not is_inexact(form.dtypes[index]):
                script.fill(output, None)
            return output

        outputs = [as_it_started(index) for index in range(len(form.results))]
        shapes, call = self._bind(arrays, [*outputs, given[len(outputs)]] if form.variables else outputs)
        seeds = {place: given[at] for at, place in enumerate(form.positions) if at in given and given[at].nbytes}
        runs = instance and 0 not in shapes[0] and not usage.written.isdisjoint(seeds)
        adjoints: dict[int, BorrowedArray] = {}
        for index, target in targets.items():
            place = form.places[index]
            assert place is not None
            if runs and target.nbytes and (index in form.scalars or place in usage.loaded | usage.written):
                adjoints[place] = target
            else:
                script.fill(target, seeds.get(place))
        if instance and adjoints:
            seeds = {place: seed for place, seed in seeds.items() if place in usage.written or place in adjoints}
            _differentiate(script, instance, shapes, call, adjoints, seeds)
        return script


def _differentiate(
    script: Script,
    instance: Instance,
    shapes: Shapes,
    call: Arguments,
    adjoints: dict[int, BorrowedArray],
    seeds: dict[int, BorrowedArray],
) -> None:
    """Use `pullback`'s convention if it serves, and otherwise `execute_kernel`'s.

    The first has no gradient for an array that is only written, and no seed for one that is only read. An "inout"
    array can be either.
    """
    usage, named = instance.function.usage, tuple(sorted({*adjoints, *seeds}))
    fresh = usage.loaded >= usage.written.intersection(adjoints) and usage.written >= set(seeds)
    for place in named:
        adjoint = adjoints.get(place)
        if adjoint is None and (place in usage.loaded or not fresh):
            adjoint = script.scratch(seeds[place].shape, seeds[place].dtype)
        if adjoint and not fresh:
            script.fill(adjoint, seeds.get(place))
        call.add(*((adjoint.address, adjoint.nbytes, adjoint) if adjoint else (0,)))
    for seed in map(seeds.get, named if fresh else ()):
        call.add(*((seed.address, seed.nbytes, seed) if seed else (0,)))
    unseeded = tuple(place for place in named if fresh and place in usage.written and place not in seeds)
    script.launch(instance.choose(*shapes, call, named, fresh, unseeded).executable, shapes, call)

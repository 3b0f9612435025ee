"""The forward and the backward pass of a call: the kernel's plans, after the steps that set their arrays up."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.keeping import Keeper, Keeping
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.tuning import tuned
from retrograde.dispatch.variants import Convention
from retrograde.errors import ArgumentError, SourceError
from retrograde.frameworks.batched import BatchAxis, alignments, batched_kernel, free_axis
from retrograde.frameworks.execution import VARIABLES, Form, is_inexact
from retrograde.frameworks.interface import Flat
from retrograde.plan.plan import AllocateStep, DeviceStep, FillStep
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import SCALARS, Array
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Replayable, without_kernels
from retrograde.runtime.memo import Memo

Kind = tuple[Sequence[int], str, int]  # an array's shape, dtype and device
Wanted = tuple[tuple[int, ...], tuple[int, ...]]  # the results that have seeds, and the arrays that need gradients


class Run(NamedTuple):
    """What differs between calls that share their passes."""

    addresses: list[int]  # the arrays', and then the results' or else the seeds' and the gradients'. Not a ticket's
    floats: Sequence[float]
    scalars: Sequence[Any]  # the value of each of `form.scalars`
    like: Array
    stream: int
    deterministic: bool = False  # even if the operator was not made so
    check: bool = False  # as `pullback` takes it


def _adds_floats_atomically(entry: Any) -> bool:
    from retrograde.compiler.driver import as_launch
    from retrograde.ir.ops import Atomic

    return any(op.adds and op.type.is_float for op in as_launch(entry).body.find(Atomic))


class _Pass(NamedTuple):
    """Its values are the kernel's arguments, a spare place for each, and then the addresses that it is given."""

    replayable: Replayable
    pointers: list[tuple[int, int, int]]  # an argument's position, the place of the address that it takes, an offset


class ResolvedPass:
    """A pass with all of its values but the floats and the addresses."""

    def __init__(self, found: _Pass, values: list[Any], floats: Sequence[int], like: Array) -> None:
        self._replay, self._pointers = found.replayable.run, found.pointers
        self._values, self._floats, self._like = values, floats, like

    def run(self, addresses: list[int], floats: Sequence[float], stream: int) -> None:
        values = self._values + addresses
        for position, place, offset in self._pointers:
            values[position] = values[place] + offset
        for position, value in zip(self._floats, floats):  # noqa: B905
            values[position] = value
        self._replay(values, stream, self._like)


class Passes:
    """Of calls that differ only in their floats and their arrays' addresses, which must be multiples of 16.

    With `kept`, the forward pass is that of `vjp`. The last array then has the bytes that it keeps.
    """

    def __init__(
        self, form: Form, flat: Flat, kinds: Sequence[Kind], device: int = CPU, kept: Keeping | None = None
    ) -> None:
        self.form, self._kinds, self.shapes, self.kept = form, kinds, form.shapes(flat), kept
        self._flat = Flat(flat.layout, (), flat.integers, flat.floats)  # it must not keep the arrays alive
        self._results = [BorrowedArray(*kind, device) for kind in zip(self.shapes, form.dtypes, strict=True)]
        grid, block, (shared,) = flat.rebuild(flat.arrays)[2]
        self._shape, self.function = launch_shape(grid, block, shared), form.function
        self._items = 0
        self._strides: list[int] = []
        self._batch: BatchAxis | None = None
        if form.batched:
            self._add_batch_axis()
        self._values = self._bind(()).values
        self._arrays = range(len(self._values), len(self._values) + len(kinds))  # their places
        self._passes, self._keeping = Memo[_Pass](256), Memo[Passes](256)

    def _add_batch_axis(self) -> None:
        form, sizes, (grid, block, shared) = self.form, self._bind_item(()).sizes, self._shape
        self._items = self._kinds[form.batched[0]][0][0]
        dtypes = dict(zip(form.places_of(form.batched), (self._kinds[at][1] for at in form.batched), strict=True))
        scalars = tuple((at, SCALARS[dtype]) for at, dtype in dtypes.items() if at not in form.function.pointers)
        units = tuple((at, alignments(form.function)[at]) for at in sorted({*dtypes, *form.positions}) if sizes[at])
        self._batch = batch = BatchAxis(*free_axis(grid, self._items), units, scalars)
        self.function = batched_kernel(form.function, batch)
        self._strides = [*(sizes[at] // unit for at, unit in units), grid[batch.axis]]
        whole = [extent * self._items if axis == batch.axis else extent for axis, extent in enumerate(grid)]
        self._shape = launch_shape(whole, block, shared)

    def _bind_item(self, scalars: Sequence[Any]) -> Arguments:
        form = self.form
        arrays = [BorrowedArray(shape[at in form.batched :], *rest) for at, (shape, *rest) in enumerate(self._kinds)]  # type: ignore[arg-type]
        for index, number in zip(form.scalars, scalars, strict=False):
            arrays[index].value = number
        arguments = form.arguments(self._flat, arrays, lambda *_: None)
        for at, result in zip(form.results, self._results, strict=False):
            arguments[at] = BorrowedArray(result.shape[bool(form.batched) :], result.dtype, result.device)
        return form.function.bind(arguments)

    def _bind(self, scalars: Sequence[Any]) -> Arguments:
        call, start = self._bind_item(scalars), self.form.function.variables.start
        if self._batch:
            for at, size in (*((at, call.sizes[at]) for at, _ in self._batch.units), *self._batch.scalar_sizes):
                call.values[at], call.sizes[at] = 0, size * self._items
            call.values[start:start], call.sizes[start:start] = self._strides, [0] * len(self._strides)
        call.sizes[self.function.variables.start :] = [size for _, size in self.form.variables]
        for size in self.kept.sizes if self.kept else ():
            call.add(0, size)
        for _ in self.function.labels:  # a place for each adjoint that is only scratch, or null
            call.add(0)
        return call

    def keeping(self, run: Run, needed: tuple[int, ...]) -> Passes:
        """The passes for a call whose backward pass will give these gradients. `run` has only the arrays' addresses."""
        key = (needed, run.like.device, run.deterministic, *[one for one in run.scalars if type(one) is not float])
        return self._keeping.get(key) or self._keeping.keep(key, self._choose_keeping(run, needed))

    def _choose_keeping(self, run: Run, needed: tuple[int, ...]) -> Passes:
        form, call, count = self.form, self._bind(run.scalars), len(self.function.labels)
        try:
            instance = form.instance(self.function, form.float_results, needed, run.deterministic)
            if not instance or 0 in self._shape[0] or not call.like:
                return self
            named = tuple((at, count) for at in instance.named if call.sizes[at] or at not in self.function.pointers)
            with self._placed(call, run) as placed:
                kept = Keeper(instance, copies=False).choose(
                    Convention(named, named, self._null(call)), self._shape, placed
                )
        except (ArgumentError, SourceError):  # the backward pass will say so, if one comes
            return self
        kinds = [*self._kinds, ((kept.nbytes,), "uint8", run.like.device)] if kept.nbytes else self._kinds
        flat = Flat(self._flat.layout, [BorrowedArray(*kind) for kind in kinds], self._flat.integers, self._flat.floats)
        return Passes(form, flat, kinds, run.like.device, kept)

    def _null(self, call: Arguments) -> tuple[int, ...]:
        return tuple(position for position in self.function.pointers if not call.sizes[position])

    @contextmanager
    def _placed(self, call: Arguments, run: Run) -> Iterator[Arguments]:
        """The kernel's own arguments. For tuning they have addresses, and the outputs are scratch."""
        form, call, count = self.form, call.again(run.stream), len(self.function.labels)
        del call.values[count:], call.sizes[count:], call.arrays[count:]
        call.like, call.device = run.like, run.like.device
        with ExitStack() as stack:
            if form.execution.options.tunes:
                self.function.place_variables(call)
                given = {form.places[at]: run.addresses[at] for at in form.pointers}
                for position, value in zip(form.floats, run.floats, strict=True):
                    call.values[position] = value
                for at in (at for at in self.function.pointers if call.sizes[at]):
                    call.values[at] = given.get(at) or stack.enter_context(call.scratch(at, call.sizes[at]))
                    if at not in given:
                        get_device(call.device).clear(int(call.values[at]), call.sizes[at], run.stream)
            yield call

    def forward(self, run: Run) -> None:
        if self.form.variables and not self.form.takes_variables:
            settings = self.function.settings()  # they own their memory until the copies are under way
            run.addresses.extend(setting.address(run.like.device, run.stream) for setting in settings)
        self.resolved(run, None).run(run.addresses, run.floats, run.stream)

    def backward(self, run: Run, wanted: Wanted, ticket: None = None) -> None:
        self.resolved(run, wanted).run(run.addresses, run.floats, run.stream)

    def overwritten(self) -> Collection[int]:
        """The positions that the kernel writes, and whose earlier values its backward pass may need."""
        return self.kept.overwritten if self.kept else self.function.usage.loaded

    def resolved(self, run: Run, wanted: Wanted | None, unfilled: Collection[int] = ()) -> ResolvedPass:
        """The results in `unfilled` start as they are, and the backward pass does not get what they then held."""
        _, _, scalars, like, _, deterministic, check = run
        key: tuple[object, ...] = wanted, like.device, deterministic, check, tuple(unfilled)
        values = self._values
        if scalars:
            values = self._bind(scalars).values
            key += tuple(values[at] for at in self.function.integers)
        found = self._passes.get(key)
        if found is None:
            call, device = self._bind(scalars), like.device
            if deterministic and not wanted:
                self._warn_of_atomics()
            found = self._backward(call, *wanted, run, unfilled) if wanted else self._forward(call, device, unfilled)
            self._passes.keep(key, found)
        return ResolvedPass(found, values, self.form.floats, like)

    def _warn_of_atomics(self) -> None:
        if self.function.cached(("adds floats atomically",), _adds_floats_atomically):
            name = self.function.signature.name
            warnings.warn(
                f"{name} adds floats atomically, so only its backward pass can be deterministic", stacklevel=2
            )

    def _declare(self, call: Arguments, buffers: Sequence[Array]) -> range:
        """Gives the places of the addresses that follow the arrays'."""
        for array in [*(BorrowedArray(*kind) for kind in self._kinds), *buffers]:
            call.add(0, array.nbytes)
        return range(self._arrays.stop, len(call.values))

    def _pointers(self, call: Arguments, outputs: dict[int, int], variables: int) -> list[tuple[int, int, int]]:
        form = self.form
        places = {place: self._arrays[at] for at in form.pointers if (place := form.places[at]) is not None} | outputs
        pointers = [(position, place, 0) for position, place in places.items() if call.sizes[position]]
        offsets = zip(self.function.variables, form.variables, strict=True)
        pointers += [(position, variables, offset) for position, (offset, _) in offsets]
        kept = enumerate(self.kept.offsets if self.kept else (), len(self.function.labels))
        return [*pointers, *((position, self._arrays[-1], offset) for position, offset in kept)]

    def _forward(self, call: Arguments, device: int, unfilled: Collection[int]) -> _Pass:
        form, results = self.form, self._declare(call, self._results)
        steps = [
            FillStep(place, None if source is None else self._arrays[source], call.sizes[place])
            for place, source in zip(results, (*form.sources, -1 if form.takes_variables else None), strict=False)
            if place - results.start not in unfilled
        ]
        if not form.takes_variables:
            for position in self.function.variables:
                steps.append(FillStep(position, len(call.values), call.sizes[position]))
                call.add(0)
        pointers = self._pointers(call, dict(zip(form.positions, results, strict=False)), results.stop - 1)
        if 0 in self._shape[0] or not call.like:
            return _Pass(without_kernels(device, steps), pointers)
        executable = self.kept.forward if self.kept else self.function.forward(device)
        return _Pass(executable.specialised(self._shape, call.values, call.sizes).after(steps), pointers)

    def _backward(
        self, call: Arguments, seeded: Sequence[int], needed: Sequence[int], run: Run, unfilled: Collection[int]
    ) -> _Pass:
        form, sizes, function, device = self.form, call.sizes, self.function, run.like.device
        usage, instance = function.usage, form.instance(function, seeded, needed, run.deterministic)
        gradients = [BorrowedArray(self._kinds[at][0], form.gradient_dtypes[at], device) for at in needed]
        places = self._declare(call, [*(self._results[at] for at in seeded), *gradients])
        given = dict(zip(seeded, places, strict=False))
        pointers = self._pointers(call, {}, given.get(VARIABLES, 0))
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
            adjoints[position] = self._arrays.start - len(function.labels) + position
            if position in usage.loaded or not fresh:
                steps.append(AllocateStep(adjoints[position], sizes[position]))
        if not fresh:
            steps += [FillStep(place, seeds.get(at), sizes[place] or sizes[at]) for at, place in adjoints.items()]
        convention = Convention(
            tuple(sorted(adjoints.items())), tuple(seeds.items()) if fresh else None, self._null(call)
        )
        if self.kept:
            call.device, call.check = device, run.check
            replayable = self.kept.backward(convention._replace(overrides=self.kept.convention.overrides), call)
        else:
            with self._placed(call, run) as placed:
                convention = tuned(instance.variants, convention, self._shape, placed)
            replayable = instance.variants.specialised(convention, device, self._shape, call.values, sizes, run.check)
        for at, (position, source, dtype) in enumerate(zip(form.positions, form.sources, form.dtypes, strict=False)):
            is_gone = source is None or at in unfilled
            if is_gone and sizes[position] and position in replayable.executable.read:  # an output, as it began
                steps.append(AllocateStep(position, sizes[position]))
                if position in usage.loaded or not is_inexact(dtype):
                    steps.append(FillStep(position, None, sizes[position]))
        return _Pass(replayable.after(steps), pointers)

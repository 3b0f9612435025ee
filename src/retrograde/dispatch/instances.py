"""The gradient of one function: from a bound call, through its adjoints or seeds, to the variant that runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from retrograde.dispatch.adjoints import (
    Companion,
    bind_adjoints,
    check_overlaps,
    find_slots,
    new_gradient,
    pick,
    put,
    require_an_output,
    returns_floats,
)
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.launching import ONE_THREAD
from retrograde.dispatch.objects import ones
from retrograde.dispatch.stopwatch import Profile, Stopwatch
from retrograde.dispatch.tuning import tuned
from retrograde.dispatch.variants import Convention, Variants
from retrograde.errors import ArgumentError
from retrograde.notices import warn
from retrograde.plan.estimate import Estimate
from retrograde.plan.plan import DeviceStep, FillStep, LaunchShape
from retrograde.plan.request import Request, Variant
from retrograde.runtime.device import get_device
from retrograde.runtime.executor import Replayable, picker, without_kernels
from retrograde.runtime.memo import Memo
from retrograde.suggestions import suggestion

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

_MOST_REMEMBERED = 1024  # calls whose addresses need not be checked again

Run = Callable[[LaunchShape, Arguments, dict[int, int], dict[int, int]], None]  # as `Instance.run`


class Rehearsal(NamedTuple):
    """What `pullback` does for one launch, when every output has a seed."""

    variant: Variant
    steps: list[DeviceStep | int]  # with the counts that it read
    estimate: Estimate
    profile: Profile | None


class Instance:
    """The gradient of one function, with its template arguments known."""

    def __init__(self, function: Instantiation, names: frozenset[str] | None, options: Request, limit: int) -> None:
        self.function, self.usage, signature = function, function.usage, function.signature
        self.slots = find_slots(signature, names, self.usage.floats, self.usage.inferred)
        self.parameters = list(dict.fromkeys(slot.parameter for slot in self.slots))
        self.outputs = [slot for slot in self.slots if slot.position in self.usage.written]
        positions = [position for slot in self.slots for position in slot.positions]
        self.named = named = (*positions, len(function.labels)) if returns_floats(signature) else tuple(positions)
        require_an_output(signature, self.slots, self.usage)
        self._constant = function.cached(("differentiable", named), lambda entry: _require_differentiable(entry, named))
        if self.usage.written.intersection(named) <= {*self._constant}:  # else a framework may have left inputs out
            self._warn_of_constants()

        self.adjoints = [Companion(slot, "the adjoint of") for slot in self.slots]
        self.seeds = [Companion(slot, "the seed of") for slot in self.outputs]
        self.variants = Variants(function, options, limit)
        self._exact = picker([*function.pointers, *function.integers])
        self._checked = Memo[Replayable](_MOST_REMEMBERED)

    def _warn_of_constants(self) -> None:
        constant, self._constant, labels = self._constant, (), [*self.function.labels, "the result"]
        if constant:
            warn(
                f"{', '.join(labels[at] for at in constant)} of {self.function.signature.name} depends on no named "
                "input, so passes no gradient back. Comparisons, rounding and integers have no slope: a search such "
                "as a bisection needs a custom derivative, or one last Newton step"
            )

    def convention(self, call: Arguments, adjoints: dict[int, int], seeds: dict[int, int] | None) -> Convention:
        """Checks a call's addresses. `adjoints` and `seeds` have their places by their arguments' positions."""
        function, values = self.function, call.values
        adjoint_of = {place: position for position, place in adjoints.items()} if seeds is None else {}
        labels = [*function.labels, "the result"] if function.signature.result else function.labels
        return Convention(
            adjoints=tuple(adjoints.items()),
            seeds=None if seeds is None else tuple(seeds.items()),
            null=tuple(position for position in function.pointers if not values[position]),
            contended=check_overlaps(call, labels, self.usage, adjoint_of),
            aligned=is_aligned(call),
        )

    def fully_seeded(self, call: Arguments) -> Convention:
        """Of a `pullback` in which every output has a seed. Those and the adjoints have the place after the last."""
        named = [at for at in self.named if at not in self.function.pointers or call.values[at]]
        unused = dict.fromkeys(named, len(call.values))
        return self.convention(call, unused, unused)

    def run(
        self, shape: LaunchShape, call: Arguments, adjoints: dict[int, int], seeds: dict[int, int] | None = None
    ) -> None:
        self.function.place_variables(call)
        device, values, sizes = call.device, call.values, call.sizes
        if self._constant:
            self._warn_of_constants()
        if 0 not in shape[0]:
            given = tuple(adjoints), None if seeds is None else tuple(seeds)
            key = (given, call.check, device, shape, *sizes, *self._exact(values), *values[len(self.function.labels) :])
            if not (found := self._checked.get(key)):
                convention = tuned(self.variants, self.convention(call, adjoints, seeds), shape, call)
                found = self.variants.specialised(convention, device, shape, values, sizes, call.check)
                self._checked.keep(key, found)
            call.run(found)
        elif seeds is not None:  # with no threads, each array stays as it was
            call.run(without_kernels(device, [FillStep(at, seeds.get(of), sizes[at]) for of, at in adjoints.items()]))

    def bind_adjoints(self, call: Arguments, adjoints: Sequence[Any]) -> dict[int, int]:
        return bind_adjoints(call, self.adjoints, dict(zip(self.parameters, adjoints, strict=True)))

    def execute(self, shape: LaunchShape, call: Arguments, adjoints: Sequence[Any]) -> None:
        self.run(shape, call, self.bind_adjoints(call, adjoints))

    def call(self, call: Arguments, adjoints: Sequence[Any]) -> Any:
        """The backward pass runs first, as it needs the arguments as they were."""
        function, places = self.function, self.bind_adjoints(call, adjoints)
        result, position = function.signature.result, len(function.labels)
        call.note_writes(function.forward(call.device).written)
        if result is None:
            self.run(ONE_THREAD, call, places)
            return function.call(call)
        seed, place = ones(result), len(call.values)
        call.add(0)
        with call.scratch(position, len(seed)), call.scratch(place, len(seed)) as address:
            if position in self.named:
                get_device(call.device).write(address, seed, call.stream)
                places[position] = place
            self.run(ONE_THREAD, call, places)
        return function.call(call)

    def pullback(
        self, shape: LaunchShape, call: Arguments, seeds: Mapping[str, Any], run: Run | None = None
    ) -> dict[str, Any]:
        seeded = self.bind_seeds(call, seeds)
        gradients: dict[str, Any] = {}
        adjoints: dict[int, int] = {}
        for slot in self.slots:
            fresh = None
            if slot.position in self.usage.loaded or not slot.is_array:
                fresh = new_gradient(slot, call)
                put(gradients, slot, fresh and fresh.object)
            if not slot.is_array or call.values[slot.position]:
                size = (fresh.nbytes if fresh else 0) // slot.length
                for offset, position in enumerate(slot.positions):
                    adjoints[position] = len(call.values)
                    call.add(fresh.address + offset * size if fresh else 0, size, fresh)
        (run or self.run)(shape, call, adjoints, seeded)
        return gradients

    def bind_seeds(self, call: Arguments, seeds: Mapping[str, Any]) -> dict[int, int]:
        """Gives the place of each by its argument's position."""
        if not isinstance(seeds, Mapping):
            raise ArgumentError(f"seeds needs a dict from output names to arrays, got a {type(seeds).__name__}")
        outputs = [slot.parameter for slot in self.outputs]
        for name in seeds:
            if name not in outputs:
                raise ArgumentError(
                    f"seeds has {name!r}, which is not a named output ({', '.join(dict.fromkeys(outputs))})"
                    f"{suggestion(str(name), outputs)}"
                )
        places = {}
        for slot, companion in zip(self.outputs, self.seeds, strict=True):
            given = pick(slot, seeds.get(slot.parameter), companion.role, optional=True)
            if given is not None and call.values[slot.position]:
                places[slot.position] = len(call.values)
                companion.bind(call, given)
        return places

    def rehearse(self, shape: LaunchShape, call: Arguments, profile: bool) -> Rehearsal:
        self.function.place_variables(call)
        convention, measured = tuned(self.variants, self.fully_seeded(call), shape, call), None
        if profile:
            with ExitStack() as scratch:
                measured = Stopwatch(self.variants, convention, shape, call, scratch).profile()
        launch = convention, call.device, shape, call.values, call.sizes
        estimate = self.variants.estimate(*launch)
        call.add(0)  # what runs in a rehearsal reaches no adjoint and no seed
        steps: list[DeviceStep | int] = []
        self.variants.specialised(*launch).run(call.values, call.stream, call.like, steps)
        return Rehearsal(self.variants.choose(*launch).variant, steps, estimate, measured)


def is_aligned(call: Arguments) -> bool:
    return not any(address % 16 for address, size in zip(call.values, call.sizes, strict=True) if size > 4)


def _require_differentiable(entry: Entry, named: tuple[int, ...]) -> tuple[int, ...]:
    from retrograde.compiler.driver import require_differentiable

    return require_differentiable(entry, named)

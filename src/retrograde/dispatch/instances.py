"""The gradient of one function: from a bound call, through its adjoints or seeds, to the variant that runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from retrograde.api import explain
from retrograde.dispatch.adjoints import (
    Companion,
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
from retrograde.dispatch.objects import decode
from retrograde.dispatch.variables import Setting
from retrograde.dispatch.variants import Loaded, Variants
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import to_bytes
from retrograde.ir.types import PointerType, Scalar, leaves, size_of
from retrograde.plan.request import Request
from retrograde.runtime.device import Triple, get_device
from retrograde.runtime.executor import Executable
from retrograde.suggestions import suggestion

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

_ONE = (1, 1, 1)
_MOST_REMEMBERED = 1024  # launches whose variant is looked up rather than worked out


class Instance:
    """The gradient of one function, with its template arguments known."""

    def __init__(self, function: Instantiation, names: frozenset[str] | None, options: Request, limit: int) -> None:
        self.function, self.options, self.limit = function, options, limit
        signature = function.signature
        flat = signature.leaves()
        self.usage = function.usage
        self.slots = find_slots(signature, names, self.usage.floats, self.usage.inferred)
        self.parameters = list(dict.fromkeys(slot.parameter for slot in self.slots))
        self.labels = [*(leaf.path for leaf in flat), *(variable.name for variable in signature.variables)]
        self.named = tuple(position for slot in self.slots for position in slot.positions)
        self.outputs = [slot for slot in self.slots if slot.position in self.usage.written]
        self.returns_floats = returns_floats(signature)
        self.named += (len(self.labels),) * self.returns_floats
        self.labels += ["the result"] * (signature.result is not None)
        require_an_output(signature, self.slots, self.usage)
        named = self.named
        function.cached(("differentiable", named), lambda entry: _require_differentiable(entry, named))

        self.adjoints = [(self.parameters.index(s.parameter), s, Companion(s, "the adjoint of")) for s in self.slots]
        self.seeds = {slot.position: Companion(slot, "the seed of") for slot in self.outputs}
        self.pointers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, PointerType)]
        self.integers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, Scalar) and not leaf.type.is_float]
        simple = all(isinstance(parameter.type, Scalar | PointerType) for parameter in signature.parameters)
        self.is_flat = simple and not signature.variables  # its values are its arguments, one for one
        self.variants = Variants(function)
        self.remembered: dict[object, Loaded] = {}

    def choose(
        self,
        grid: Triple,
        block: Triple,
        shared: int,
        call: Arguments,
        named: tuple[int, ...],
        fresh: bool,
        unseeded: tuple[int, ...],
    ) -> Loaded:
        """The variant for a call that has all its values but the scratch limit, which this adds."""
        values, count = call.values, len(self.labels)
        numbers = [values[position] for position in self.integers]
        pointers = [values[position] for position in self.pointers]
        key = (grid, block, shared, call.device, named, fresh, unseeded, *numbers, *call.sizes)
        exact = (key, *pointers, *values[count:])
        loaded = self.remembered.get(exact)
        if loaded is None:
            adjoint_of = {} if fresh else {count + at: position for at, position in enumerate(named)}
            contended = check_overlaps(call, self.labels, self.usage, adjoint_of)
            aligned = not any(at % 16 for at, size in zip(values, call.sizes, strict=True) if size > 4)
            loaded = self.remembered.get((key, contended, aligned))
            if loaded is None:
                most_shared = get_device(call.device).most_shared
                if shared > most_shared:
                    raise ArgumentError(f"shared_mem is {shared:,} bytes, but only {most_shared:,} fit in a block")
                request = self.options._replace(
                    named=named,
                    fresh=fresh,
                    unseeded=unseeded,
                    null=tuple(position for position in self.pointers if not values[position]),
                    contended=contended,
                    aligned=aligned,
                    grid=(1 if grid == _ONE and self.usage.signals else 0, int(grid[1] == 1), int(grid[2] == 1)),
                    block=block,
                    shared_limit=most_shared,
                )
                loaded = self.variants.find(request, call.device, [*grid, *block, shared, *values], call.sizes)
            if len(self.remembered) > _MOST_REMEMBERED:
                self.remembered.clear()
            self.remembered[exact] = self.remembered[key, contended, aligned] = loaded
        call.add(self.limit)
        return loaded

    def bind_adjoints(self, call: Arguments, adjoints: Sequence[Any]) -> tuple[int, ...]:
        """Gives the positions of the arguments that have one."""
        start = len(call.values)
        absent: list[int] = []
        for index, slot, companion in self.adjoints:
            given = pick(slot, adjoints[index], "the adjoint of", optional=False) if slot.keys else adjoints[index]
            if (given is None and slot.keys) or (companion.pointer and not call.values[slot.position]):
                absent += slot.positions
            else:
                companion.bind(call, given)
        call.note_writes(range(start, len(call.values)))
        return tuple(position for position in self.named if position not in absent) if absent else self.named

    def execute(
        self, grid: Triple, block: Triple, shared: int, call: Arguments, adjoints: Sequence[Any]
    ) -> Executable | None:
        """Gives what it ran."""
        first_variable = self.reserve_variables(call)
        named = self.bind_adjoints(call, adjoints)
        _settings = self.fill_variables(call, first_variable)
        if 0 in grid:
            return None
        executable = self.choose(grid, block, shared, call, named, False, ()).executable
        executable.run(grid, block, shared, call.values, call.sizes, call.stream, call.like)
        return executable

    def reserve_variables(self, call: Arguments) -> int:
        """Their addresses depend on the device, which an adjoint may be the first to show."""
        first = len(call.values)
        for _ in self.function.signature.variables:
            call.add(0)
        return first

    def fill_variables(self, call: Arguments, first: int, settings: list[Setting] | None = None) -> list[Setting]:
        settings = settings or (self.function.settings() if self.function.signature.variables else [])
        for position, setting in enumerate(settings, first):
            call.values[position], call.sizes[position] = setting.address(call.device, call.stream), len(setting.data)
        return settings

    def call(self, call: Arguments, adjoints: Sequence[Any]) -> Any:
        """The way back runs first, as it needs the arguments as they were."""
        result, first_variable = self.function.signature.result, self.reserve_variables(call)
        if result is not None:
            call.add(0)
        named = self.bind_adjoints(call, adjoints)
        _settings = self.fill_variables(call, first_variable)
        forward, stream, count = self.function.forward(call.device), call.stream, len(self.labels)
        call.note_writes(forward.program.written)
        size = 0 if result is None else size_of(result)
        seed_at = -(-size // 16) * 16
        address, free = (call.like or forward.device).allocate(2 * seed_at or 1, stream)
        try:
            if result is not None:
                call.values[count - 1], call.sizes[count - 1] = address, size
            if result is not None and self.returns_floats:
                ones = bytearray(size)
                for _, offset, scalar in leaves(result):
                    if isinstance(scalar, Scalar) and scalar.is_float:
                        ones[offset : offset + scalar.size] = to_bytes(1.0, scalar)
                forward.device.write(address + seed_at, bytes(ones), stream)
                call.add(address + seed_at, size)
            executable = self.choose(_ONE, _ONE, 0, call, named, False, ()).executable
            executable.run(_ONE, _ONE, 0, call.values, call.sizes, stream, call.like)
            forward.run(_ONE, _ONE, 0, call.values[:count], call.sizes[:count], stream, call.like)
            return None if result is None else decode(result, forward.device.read(address, size, stream))
        finally:
            free(address)

    def pullback(
        self,
        grid: Triple,
        block: Triple,
        shared: int,
        call: Arguments,
        seeds: Mapping[str, Any],
        settings: list[Setting] | None = None,
    ) -> dict[str, Any]:
        first_variable, seed_of = self.reserve_variables(call), self.bind_seeds(call, seeds)
        settings = self.fill_variables(call, first_variable, settings)
        gradients: dict[str, Any] = {}
        named: list[int] = []
        for slot in self.slots:
            fresh = None
            if slot.position in self.usage.loaded or not slot.is_array:
                fresh = new_gradient(slot, call)
                put(gradients, slot, fresh and fresh.object)
            if not slot.is_array or call.values[slot.position]:
                size = (fresh.nbytes if fresh else 0) // slot.length
                for offset, position in enumerate(slot.positions):
                    named.append(position)
                    call.add(fresh.address + offset * size if fresh else 0, size)
        for position in named:
            call.add(*seed_of.get(position, (0,)))

        if 0 in grid:
            self.pass_seeds_through(call, len(named))
        else:
            unseeded = tuple(position for position in self.seeds if position not in seed_of)
            executable = self.choose(grid, block, shared, call, tuple(named), True, unseeded).executable
            executable.run(grid, block, shared, call.values, call.sizes, call.stream, call.like)
        return gradients

    def bind_seeds(self, call: Arguments, seeds: Mapping[str, Any]) -> dict[int, tuple[int, int, Any]]:
        """The address, size and array of each seed, by its argument's position."""
        if not isinstance(seeds, Mapping):
            raise ArgumentError(f"seeds needs a dict from output names to arrays, got a {type(seeds).__name__}")
        outputs = [slot.parameter for slot in self.outputs]
        for name in seeds:
            if name not in outputs:
                raise ArgumentError(
                    f"seeds has {name!r}, which is not a named output ({', '.join(dict.fromkeys(outputs))})"
                    f"{suggestion(str(name), outputs)}"
                )
        found = {}
        for slot in self.outputs:
            given = pick(slot, seeds.get(slot.parameter), "the seed of", optional=True)
            if given is not None and call.values[slot.position]:
                self.seeds[slot.position].bind(call, given)
                found[slot.position] = int(call.values.pop()), call.sizes.pop(), call.arrays.pop()
        return found

    def pass_seeds_through(self, call: Arguments, count: int) -> None:
        """With no threads, each array stays as it was."""
        device, first = get_device(call.device), len(self.labels)
        for at in range(first, first + count):
            address, seed, size = int(call.values[at]), int(call.values[at + count]), call.sizes[at]
            if size and seed:
                device.copy(address, seed, size, call.stream)
            elif size:
                device.clear(address, size, call.stream)
        if call.like is not None and call.like.synchronous:
            device.synchronize(call.stream)

    def explain(self, grid: Triple, block: Triple, shared: int, call: Arguments) -> str:
        if 0 in grid:
            return "The grid is empty, so nothing runs."
        _settings = self.fill_variables(call, self.reserve_variables(call))
        named = tuple(at for at in self.named if at not in self.pointers or call.values[at])
        for position in (*named, *named):
            call.add(0, call.sizes[position])
        return explain.explain(self.choose(grid, block, shared, call, named, True, ()), grid, block, shared, call)


def _require_differentiable(entry: Entry, named: tuple[int, ...]) -> None:
    from retrograde.compiler.pipeline import require_differentiable

    require_differentiable(entry, named)

"""`rg.gradient`, and the two conventions for calling what it gives."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retrograde import explanation
from retrograde.adjoint_arguments import Companion, check_overlaps, find_slots, new_gradient, parse_names, pick, put
from retrograde.arguments import Call
from retrograde.errors import ArgumentError
from retrograde.functions import Function, Target
from retrograde.ir.numbers import to_bytes
from retrograde.ir.types import PointerType, Scalar, leaves, size_of
from retrograde.launching import launch_shape, stream_handle
from retrograde.module import target_of
from retrograde.objects import decode
from retrograde.request import Request, Usage
from retrograde.runtime.device import Triple, get_device
from retrograde.suggestions import suggestion
from retrograde.variables import Setting
from retrograde.variants import Loaded, Variants

_ONE = (1, 1, 1)
_MOST_REMEMBERED = 1024  # launches whose variant is looked up rather than worked out


def gradient(
    function: object,
    names: str | Iterable[str] | None = None,
    *,
    deterministic: bool = False,
    scratch_limit: int | None = None,
) -> Gradient:
    """The gradient of a kernel or function, between the outputs and the inputs in `names`.

    Without names, every floating-point parameter is taken. `deterministic` gives the same bits on every run, and
    `scratch_limit` bounds the bytes of temporary memory.
    """
    target = target_of(function, "rg.gradient")
    if not isinstance(deterministic, bool):
        raise ArgumentError(f"deterministic needs True or False, got {deterministic!r:.80}")
    if scratch_limit is not None and not (hasattr(scratch_limit, "__index__") and scratch_limit >= 0):
        raise ArgumentError(f"scratch_limit needs a count of bytes or None, got {scratch_limit!r:.80}")
    named = parse_names(names, target.name, target.parameter_names)
    return Gradient(target, named, Request((), deterministic=deterministic), scratch_limit)


class Gradient:
    """What `rg.gradient` gives."""

    def __init__(
        self, target: Target, names: frozenset[str] | None, options: Request, scratch_limit: int | None = None
    ) -> None:
        self._target, self._names, self._options = target, names, options
        self._limit = -1 if scratch_limit is None else min(operator.index(scratch_limit), 1 << 62)
        self._instances: dict[Function, Instance] = {}
        self._fixed = self._instance(target.fixed) if target.fixed else None

    def _instance(self, function: Function) -> Instance:
        if function not in self._instances:
            self._instances[function] = Instance(function, self._names, self._options, self._limit)
        return self._instances[function]

    def _resolve(self, args: Sequence[object]) -> Instance:
        return self._fixed or self._instance(self._target.resolve(args))

    def _require(self, kernel: bool, method: str) -> None:
        if kernel != (self._target.kind == "kernel"):
            what, other = ("a function", "execute") if kernel else ("a kernel", "execute_kernel or pullback")
            raise ArgumentError(f"{self._target.name} is {what}, so its gradient takes {other}, not {method}")

    def execute_kernel(self, grid: Any, block: Any, /, *args: Any) -> None:
        """Add to the adjoints of what the kernel reads, and zero those of what it overwrites.

        Takes the kernel's arguments as they were before its launch, then an adjoint for each name, in the order of
        the parameters. `shared_mem` and `stream` may come first, together.
        """
        self._require(True, "execute_kernel")
        count, shared_mem, stream = len(self._target.parameter_names), 0, None
        extra = self._extra_arguments(args, count)
        if extra == 2:
            shared_mem, stream, args = args[0], stream_handle(args[1]), args[2:]
        elif extra:
            instance = self._fixed or self._resolve(args[:count])
            both = " shared_mem and stream come both or neither." if extra == 1 else ""
            raise ArgumentError(
                f"{instance.expects('execute_kernel', 'grid and block, then ')}, got {len(args)}.{both}"
            )
        grid, block, shared_mem = launch_shape(grid, block, shared_mem)
        instance = self._resolve(args[:count])
        instance.execute(grid, block, shared_mem, instance.function.bind(args[:count], stream), args[count:])

    def _extra_arguments(self, args: Sequence[object], count: int) -> int:
        if self._fixed or self._names is not None:
            return len(args) - count - len(self._fixed.parameters if self._fixed else self._names or ())
        # Which parameters of a template have adjoints depends on the arguments, so try the longer form first.
        if len(args) > count + 2 and type(args[0]) is int and not hasattr(args[1], "shape"):
            try:
                if len(args) - count - len(self._resolve(args[2 : 2 + count]).parameters) == 2:
                    return 2
            except ArgumentError:
                pass
        return len(args) - count - len(self._resolve(args[:count]).parameters)

    def pullback(
        self, grid: Any, block: Any, /, *args: Any, seeds: Mapping[str, Any], shared_mem: int = 0, stream: Any = None
    ) -> dict[str, Any]:
        """Fresh gradients of the named inputs, from `seeds`, the gradients of the named outputs. Changes nothing."""
        self._require(True, "pullback")
        grid, block, shared_mem = launch_shape(grid, block, shared_mem)
        instance = self._resolve(args)
        return instance.pullback(grid, block, shared_mem, instance.function.bind(args, stream_handle(stream)), seeds)

    def execute(self, *args: Any) -> Any:
        """Call the function, give its result, and add that result's gradient to the adjoints after the arguments."""
        self._require(False, "execute")
        count = len(self._target.parameter_names)
        instance = self._resolve(args[:count])
        if len(args) != count + len(instance.parameters):
            raise ArgumentError(f"{instance.expects('execute', '')}, got {len(args)}")
        return instance.call(instance.function.bind(args[:count]), args[count:])

    @property
    def source(self) -> str:
        """CUDA text that holds for any launch, in `execute_kernel`'s convention."""
        if self._fixed is None:
            raise ArgumentError(
                f"{self._target.name} is chosen by its arguments, so it has no one source: name it in full, as in "
                'module["k<float>"], or use explain'
            )
        readable = self._options.optimisations - {"walking", "warp sums"}  # keeps the forward's launch, if it can
        variant = self._fixed.variants.general(self._options._replace(named=self._fixed.named, optimisations=readable))
        return explanation.standalone_source(variant.program, self._fixed.function.signature.name)

    def explain(self, grid: Any, block: Any, /, *args: Any, shared_mem: int = 0) -> str:
        """What `pullback` does for this launch: what is saved, recomputed or atomic and why, its steps, its code."""
        self._require(True, "explain")
        grid, block, shared_mem = launch_shape(grid, block, shared_mem)
        instance = self._resolve(args)
        return instance.explain(grid, block, shared_mem, instance.function.bind(args))

    def __repr__(self) -> str:
        names = self._fixed.parameters if self._fixed else sorted(self._names or ())
        return f"<gradient of {self._target.name}{' in ' * bool(names)}{', '.join(names)}>"


class Instance:
    """The gradient of one function, with its template arguments known."""

    def __init__(self, function: Function, names: frozenset[str] | None, options: Request, limit: int) -> None:
        self.function, self.options, self.limit = function, options, limit
        signature = function.signature
        flat = signature.leaves()
        self.usage: Usage = function.cached(("usage",), _find_usage)
        self.slots = find_slots(signature, names, self.usage.floats)
        self.parameters = list(dict.fromkeys(slot.parameter for slot in self.slots))
        self.labels = [*(leaf.path for leaf in flat), *(variable.name for variable in signature.variables)]
        self.named = tuple(position for slot in self.slots for position in slot.positions)
        self.outputs = [slot for slot in self.slots if slot.position in self.usage.written]
        self.returns_floats = signature.result is not None and any(
            isinstance(leaf.type, Scalar) and leaf.type.is_float for leaf in leaves(signature.result)
        )
        self.named += (len(self.labels),) * self.returns_floats
        self.labels += ["the result"] * (signature.result is not None)
        if not self.outputs and not self.returns_floats:
            written = [self.labels[position] for position in sorted(self.usage.written)]
            advice = f"It writes {', '.join(written)}" if written else "It writes to none of its arguments"
            raise ArgumentError(f"the names must include an output of {signature.name}. {advice}")
        named = self.named
        function.cached(("differentiable", named), lambda entry: _require_differentiable(entry, named))

        self.adjoints = [(self.parameters.index(s.parameter), s, Companion(s, "the adjoint of")) for s in self.slots]
        self.seeds = {slot.position: Companion(slot, "the seed of") for slot in self.outputs}
        self.pointers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, PointerType)]
        self.integers = [at for at, leaf in enumerate(flat) if isinstance(leaf.type, Scalar) and not leaf.type.is_float]
        self.variants = Variants(function)
        self.remembered: dict[object, Loaded] = {}

    def expects(self, method: str, before: str) -> str:
        arguments = [parameter.name for parameter in self.function.signature.parameters]
        listed = f"{len(arguments)} arguments ({', '.join(arguments)})"
        adjoints = f"{len(self.parameters)} adjoints ({', '.join(self.parameters)})"
        return f"{method} of {self.function.signature.name} takes {before}{listed} and {adjoints}"

    def choose(
        self,
        grid: Triple,
        block: Triple,
        shared: int,
        call: Call,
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
                request = self.options._replace(
                    named=named,
                    fresh=fresh,
                    unseeded=unseeded,
                    null=tuple(position for position in self.pointers if not values[position]),
                    contended=contended,
                    aligned=aligned,
                    grid=(1 if grid == _ONE and self.usage.signals else 0, int(grid[1] == 1), int(grid[2] == 1)),
                    block=block,
                    shared_limit=get_device(call.device).most_shared,
                )
                loaded = self.variants.find(request, call.device, [*grid, *block, shared, *values], call.sizes)
            if len(self.remembered) > _MOST_REMEMBERED:
                self.remembered.clear()
            self.remembered[exact] = self.remembered[key, contended, aligned] = loaded
        call.add(self.limit)
        return loaded

    def bind_adjoints(self, call: Call, adjoints: Sequence[Any]) -> tuple[int, ...]:
        """Gives the positions of the arguments that have one."""
        start = len(call.values)
        absent: list[int] = []
        for index, slot, companion in self.adjoints:
            given = pick(slot, adjoints[index], "the adjoint of", optional=False) if slot.keys else adjoints[index]
            if (given is None and slot.keys) or (companion.pointer and not call.values[slot.position]):
                absent += slot.positions
            else:
                companion.bind(call, given)
        call.require_writable(range(start, len(call.values)))
        return tuple(position for position in self.named if position not in absent) if absent else self.named

    def execute(self, grid: Triple, block: Triple, shared: int, call: Call, adjoints: Sequence[Any]) -> None:
        first_variable = self.reserve_variables(call)
        named = self.bind_adjoints(call, adjoints)
        _settings = self.fill_variables(call, first_variable)
        if 0 not in grid:
            executable = self.choose(grid, block, shared, call, named, False, ()).executable
            executable.run(grid, block, shared, call.values, call.sizes, call.stream, call.like)

    def reserve_variables(self, call: Call) -> int:
        """Their addresses depend on the device, which an adjoint may be the first to show."""
        first = len(call.values)
        for _ in self.function.signature.variables:
            call.add(0)
        return first

    def fill_variables(self, call: Call, first: int, settings: list[Setting] | None = None) -> list[Setting]:
        settings = settings or (self.function.settings() if self.function.signature.variables else [])
        for position, setting in enumerate(settings, first):
            call.values[position], call.sizes[position] = setting.address(call.device, call.stream), len(setting.data)
        return settings

    def call(self, call: Call, adjoints: Sequence[Any]) -> Any:
        """The way back runs first, as it needs the arguments as they were."""
        result, first_variable = self.function.signature.result, self.reserve_variables(call)
        if result is not None:
            call.add(0)
        named = self.bind_adjoints(call, adjoints)
        _settings = self.fill_variables(call, first_variable)
        forward, stream, count = self.function.forward(call.device), call.stream, len(self.labels)
        call.require_writable(forward.program.written)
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
        call: Call,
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

    def bind_seeds(self, call: Call, seeds: Mapping[str, Any]) -> dict[int, tuple[int, int, Any]]:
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

    def pass_seeds_through(self, call: Call, count: int) -> None:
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

    def explain(self, grid: Triple, block: Triple, shared: int, call: Call) -> str:
        if 0 in grid:
            return "The grid is empty, so nothing runs."
        _settings = self.fill_variables(call, self.reserve_variables(call))
        named = tuple(at for at in self.named if at not in self.pointers or call.values[at])
        for position in (*named, *named):
            call.add(0, call.sizes[position])
        return explanation.explain(self.choose(grid, block, shared, call, named, True, ()), grid, block, shared, call)


def _find_usage(entry: Any) -> Usage:
    from retrograde.compiler import find_usage

    return find_usage(entry)


def _require_differentiable(entry: Any, named: tuple[int, ...]) -> None:
    from retrograde.compiler import require_differentiable

    require_differentiable(entry, named)

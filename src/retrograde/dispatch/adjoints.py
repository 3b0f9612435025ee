"""Which arguments a gradient's names pick, and the adjoints, seeds and gradients that go with them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments, Binder, binder, mismatch
from retrograde.dispatch.functions import Callee
from retrograde.dispatch.launching import stream_handle
from retrograde.errors import ArgumentError
from retrograde.ir.types import (
    ArrayType,
    CType,
    PointerType,
    Scalar,
    Signature,
    StructType,
    leaves,
    scalars_in,
    size_of,
    sole_scalar,
)
from retrograde.plan.request import Usage
from retrograde.runtime.arrays.views import Array, NumpyArray, is_dense, view
from retrograde.suggestions import suggestion


def parse_names(names: str | Iterable[str] | None, function: str, parameters: Sequence[str]) -> frozenset[str] | None:
    if names is None:
        return None
    given = names.split(",") if isinstance(names, str) else list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) for name in given):
        raise ArgumentError(f'names needs a string such as "out, x", or a list of strings, got {names!r:.80}')
    found = [name.strip() for name in given if name.strip()]
    for name in found:
        if name not in parameters:
            raise ArgumentError(f"{function} has no parameter '{name}'{suggestion(name, parameters)}")
        if found.count(name) > 1:
            raise ArgumentError(f"'{name}' is named twice")
    return frozenset(found)


def miscounted(method: str, target: Callee, named: Sequence[str], role: str, given: int) -> ArgumentError:
    names, kernel = target.parameter_names, target.kind == "kernel"
    wanted = f"{len(names)} arguments ({', '.join(names)}) and {len(named)} {role} ({', '.join(named)})"
    takes = f"grid and block, then {wanted}" if kernel else wanted
    hint = ". shared_mem and stream come both or neither" if kernel and given == len(names) + len(named) + 1 else ""
    return ArgumentError(f"{method} of {target.name} takes {takes}, got {given}{hint}")


def split_launch_options(
    args: tuple[Any, ...],
    target: Callee,
    names: frozenset[str] | None,
    named: Callable[[Sequence[Any]], Sequence[str]],
    role: str,
) -> tuple[Any, int | None, tuple[Any, ...]]:
    """`execute_kernel`'s `shared_mem` and stream, and the rest. `named` gives the named parameters for arguments."""
    count = len(target.parameter_names)
    expected: Sequence[str] = [name for name in target.parameter_names if name in (names or ())]
    if names is None:  # which parameters hold floats may depend on the arguments
        with contextlib.suppress(ArgumentError):
            expected = named(args[2:]) if len(args) > count + 2 and type(args[0]) is int else ()
        if len(args) != count + len(expected) + 2 or not expected:
            expected = named(args)
    if len(args) == count + len(expected) + 2:
        return args[0], stream_handle(args[1]), args[2:]
    if len(args) != count + len(expected):
        raise miscounted("execute_kernel", target, expected, role, len(args))
    return 0, None, args


class Slot(NamedTuple):
    """Something that has an adjoint of its own: a pointer, a float, or a vector of floats passed by value."""

    parameter: str
    keys: tuple[str | int, ...]  # the way to it within the parameter
    position: int  # among the flattened arguments
    type: CType
    length: int = 1  # of a vector, whose scalars are arguments in a row
    is_inferred: bool = False  # only the code, or the array passed, says that it points to floats

    @property
    def path(self) -> str:
        return self.parameter + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys)

    @property
    def is_array(self) -> bool:
        return data_pointer(self.type) is not None

    @property
    def positions(self) -> range:
        return range(self.position, self.position + self.length)

    def layout(self, type: Scalar) -> tuple[int, list[int]]:
        """The size of an array's elements, and the offsets within one of its scalars of `type`."""
        pointer = data_pointer(self.type)
        pointee = pointer and pointer.pointee
        offsets = [leaf.offset for leaf in leaves(pointee) if leaf.type is type] if pointee else []
        return (size_of(pointee), offsets) if pointee and offsets else (type.size, [0])


def data_pointer(ctype: CType) -> PointerType | None:
    data = ctype.fields[0].type if isinstance(ctype, StructType) and ctype.kind == "accessor" else ctype
    return data if isinstance(data, PointerType) else None


def find_slots(
    signature: Signature,
    names: frozenset[str] | None,
    used_as_floats: frozenset[int],
    even_unnamed: frozenset[int] = frozenset(),
) -> list[Slot]:
    def within(name: str, keys: tuple[str | int, ...], ctype: CType, position: int) -> list[Slot]:
        pointer, scalar = data_pointer(ctype), sole_scalar(ctype)
        if pointer:
            floats = any(scalar.is_float for scalar in scalars_in(pointer.pointee))
            is_used = position in (used_as_floats if names else even_unnamed)
            return [Slot(name, keys, position, ctype, is_inferred=not floats)] if floats or is_used else []
        if isinstance(ctype, Scalar) or (scalar and scalar.is_float and getattr(ctype, "kind", "") != "struct"):
            return [Slot(name, keys, position, ctype, len([*leaves(ctype)]))] if scalar and scalar.is_float else []
        parts: list[tuple[str | int, CType]]
        if isinstance(ctype, ArrayType):
            parts = [(index, ctype.element) for index in range(ctype.length)]
        else:
            assert isinstance(ctype, StructType)
            parts = [(field.name, field.type) for field in ctype.fields]
        found = []
        for key, part in parts:
            found += within(name, (*keys, key), part, position)
            position += len([*leaves(part)])
        return found

    slots, position = [], 0
    for name, ctype in signature.parameters:
        own = within(name, (), ctype, position) if names is None or name in names else []
        if names and name in names and not own:
            raise ArgumentError(f"'{name}' holds no floating-point numbers, so it has no gradient: leave it out")
        slots += own
        position += len([*leaves(ctype)])
    return slots


def declared_names(
    target: Callee, args: Sequence[Any], slots_of: Callable[[Sequence[Any]], Sequence[Slot]]
) -> frozenset[str] | None:
    """The parameters that are declared as floats, if a call with no names gives adjoints or tangents for just those."""
    count = len(target.parameter_names)
    has_options = target.kind == "kernel" and len(args) > 1 and type(args[0]) is int
    for start in (0, 2) if has_options else (0,):
        with contextlib.suppress(ArgumentError):
            slots = slots_of(args[start : start + count])
            every = {slot.parameter for slot in slots}
            declared = {slot.parameter for slot in slots if not slot.is_inferred}
            if len(args) == start + count + len(declared) and declared != every:
                return frozenset(declared)
    return None


def returns_floats(signature: Signature) -> bool:
    return any(scalar.is_float for scalar in scalars_in(signature.result))


def require_an_output(signature: Signature, slots: Sequence[Slot], usage: Usage) -> None:
    if not returns_floats(signature) and usage.written.isdisjoint(slot.position for slot in slots):
        written = [leaf.path for position, leaf in enumerate(signature.leaves()) if position in usage.written]
        advice = f"It writes {', '.join(written)}" if written else "It writes to none of its arguments"
        raise ArgumentError(f"the names must include an output of {signature.name}. {advice}")


def pick(slot: Slot, given: Any, role: str, optional: bool) -> Any:
    """A slot's part of what was given for its whole parameter."""
    for key in slot.keys:
        if given is None:
            return None
        found = (
            key in given if isinstance(given, Mapping) else isinstance(given, tuple | list) and key in range(len(given))
        )
        if not found and not ((optional or slot.is_inferred) and isinstance(given, Mapping)):
            raise ArgumentError(
                f"{role} '{slot.parameter}' needs an entry for '{slot.path}', as the argument has, or None there"
            )
        given = given[key] if found else None
    return given


def put(gradients: dict[Any, Any], slot: Slot, value: object) -> None:
    """Files a slot's gradient as its argument was laid out."""
    *outer, last = slot.parameter, *slot.keys
    for key in outer:
        gradients = gradients.setdefault(key, {})
    gradients[last] = value


class Companion:
    """Binds a slot's adjoint or seed, which adds a value to the call for each of the slot's positions."""

    def __init__(self, slot: Slot, role: str) -> None:
        self.slot, self.role, self.label = slot, role, f"{role} '{slot.path}'"
        self.pointer = data_pointer(slot.type)
        self.is_accessor = self.pointer is not None and self.pointer is not slot.type
        self.scalar = sole_scalar(slot.type)
        self.binder: Binder = binder(slot.path, slot.type if self.pointer else PointerType(self.scalar), role)

    def bind(self, call: Arguments, value: Any) -> None:
        if self.pointer is None:
            self.bind_scalars(call, value)
            return
        position, start = self.slot.position, len(call.values)
        self.binder(call, value)
        own, primal = call.arrays[start], call.arrays[position]
        if self.is_accessor:
            del call.values[start + 1 :], call.sizes[start + 1 :], call.arrays[start + 1 :]
            if own and primal and own.nbytes and not _same_layout(own, primal):
                raise ArgumentError(
                    f"{self.label} needs the shape {primal.shape} and strides {primal.strides} of its array, "
                    f"got {own.shape} and {own.strides}"
                )
        if call.sizes[start] < call.sizes[position]:
            assert primal is not None
            raise mismatch(self.label, f"an array as long as its own, which has shape {primal.shape}", value)
        if (
            own
            and primal
            and own.dtype != primal.dtype
            and own.nbytes
            and not scalars_in(self.pointer.pointee) & _FLOATS
        ):
            raise mismatch(self.label, f"an array of {primal.dtype}, as its own is", value)

    def bind_scalars(self, call: Arguments, value: Any) -> None:
        length, scalar = self.slot.length, self.scalar
        assert scalar is not None
        if length > 1 and isinstance(value, Mapping | tuple | list) and len(value) == length:
            names = [leaf.path.lstrip(".") for leaf in leaves(self.slot.type)]
            for item in [value.get(name) for name in names] if isinstance(value, Mapping) else value:
                Companion(self.slot._replace(type=scalar, length=1), self.role).bind(call, item)
            return
        array = view(value)
        complex_pair = array is not None and length == 2 and array.dtype == f"complex{16 * scalar.size}"
        if array is None or array.nbytes != length * scalar.size:
            count = "one element" if length == 1 else f"{length} elements"
            raise mismatch(self.label, f"an array of {scalar.dtype} with {count}", value)
        if complex_pair:
            call.add_array(self.label, array, scalar.size)
        else:
            self.binder(call, value)
        call.sizes[-1] = scalar.size
        for offset in range(1, length):
            call.add(array.address + offset * scalar.size, scalar.size, array)


_FLOATS = {scalar for scalar in Scalar if scalar.is_float}


def bind_adjoints(call: Arguments, companions: Sequence[Companion], given: Mapping[str, Any]) -> dict[int, int]:
    """Adds the adjoints that a caller gave, by parameter. Gives the place of each by its argument's position."""
    start, positions = len(call.values), list[int]()
    for companion in companions:
        slot = companion.slot
        adjoint = given[slot.parameter]
        if slot.keys and (adjoint := pick(slot, adjoint, companion.role, optional=False)) is None:
            continue
        if not companion.pointer or call.values[slot.position]:
            companion.bind(call, adjoint)
            positions += slot.positions
    places = range(start, len(call.values))
    call.note_writes(places)
    return dict(zip(positions, places, strict=True))


def _same_layout(a: Array, b: Array) -> bool:
    return a.shape == b.shape and all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def new_gradient(slot: Slot, call: Arguments) -> Array | None:
    """An empty array for a slot's gradient. None for a null pointer."""
    given, stream = call.arrays[slot.position], call.stream
    if not slot.is_array:
        scalar = sole_scalar(slot.type)
        assert scalar is not None
        like = call.like or given or _any_array()
        if getattr(slot.type, "kind", "") == "complex" and scalar.size > 2:
            return like.empty((), f"complex{16 * scalar.size}", stream=stream)
        return like.empty(
            (slot.length,) if slot.length > 1 else given.shape if given else (), scalar.dtype, stream=stream
        )
    if given is None or given.contiguous:
        return given and given.empty_like(stream)
    order = sorted(range(len(given.shape)), key=lambda axis: -given.strides[axis])
    if not is_dense(tuple(given.shape[axis] for axis in order), tuple(given.strides[axis] for axis in order)):
        raise ArgumentError(f"'{slot.path}' is named, so its elements must lie without gaps: pass a contiguous copy")
    return given.empty(given.shape, strides=given.strides, stream=stream)


def _any_array() -> Array:
    import numpy

    return NumpyArray(numpy.empty(0))


def check_overlaps(
    call: Arguments, labels: Sequence[str], usage: Usage, adjoint_of: Mapping[int, int], role: str = "adjoint"
) -> tuple[int, ...]:
    """Refuses the overlaps that would change a gradient. Gives the arguments whose adjoints overlap harmlessly.

    `adjoint_of` has the argument of each value that is an adjoint. Seeds are only read, and need no check.
    """
    count, sizes = len(labels), call.sizes

    def label(at: int) -> str:
        return f"the {role} of '{labels[adjoint_of[at]]}'" if at in adjoint_of else f"'{labels[at]}'"

    spans = sorted(
        [(start, at) for at, start in enumerate(call.values) if sizes[at] and (at < count or at in adjoint_of)]
    )
    contended: set[int] = set()
    for place, (start, first) in enumerate(spans):
        for later, second in spans[place + 1 :]:
            if later >= start + sizes[first]:
                break
            pair = sorted((first, second))
            arguments = [adjoint_of.get(at, at) for at in pair]
            a, b = map(label, pair)
            written, adjoints = usage.written.intersection(arguments), [at in adjoint_of for at in pair]
            narrow = any((array := call.arrays[at]) and array.dtype.endswith("float16") for at in pair)
            if adjoints == [True, True] and not written and not narrow:
                contended.update(arguments)
            elif any(adjoints) and (written or role == "adjoint"):
                raise ArgumentError(f"{b} overlaps {a}: give each {role} memory of its own")
            elif written:
                raise ArgumentError(
                    f"{a} overlaps {b}, and '{labels[min(written)]}' is written: to differentiate, pass them apart"
                )
    return tuple(sorted(contended))

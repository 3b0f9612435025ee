"""Runs a host function that launches kernels, alone or with its backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from retrograde.dispatch.adjoints import Companion, bind_adjoints, find_slots, returns_floats
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import ArgumentError
from retrograde.host_ad import bridge
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.code import HostCode, floats_among
from retrograde.host_ad.launches import LaunchedKernel, Launcher
from retrograde.host_ad.placement import MixedCall, available_memory, choose_device
from retrograde.host_ad.recording import Cost, Recording
from retrograde.ir.numbers import convert, from_bytes, to_bytes
from retrograde.ir.types import CType, PointerType, Scalar, is_untyped, scalars_in, size_of
from retrograde.plan.request import Request
from retrograde.runtime.arrays.views import SCALARS
from retrograde.runtime.device import CPU, device_name, get_device
from retrograde.runtime.memo import unlocked_cached_property

__all__ = ["Cost", "HostProgram", "host_code"]


def host_code(function: Instantiation) -> HostCode:
    def build(entry: Any) -> HostCode:
        from retrograde.host_ad.pipeline import compile_host

        return compile_host(entry)

    return function.cached(("host",), build)


class HostProgram:
    """With no `names` at all, it only runs the function."""

    def __init__(self, function: Instantiation, names: frozenset[str] | None, options: Request, limit: int) -> None:
        self.function, self.signature = function, function.signature
        self.code = host_code(function)
        bridge.require_linked(self.code)
        self.leaves = self.signature.leaves()
        pointers = {at: leaf.type for at, leaf in enumerate(self.leaves) if isinstance(leaf.type, PointerType)}
        self.untyped = frozenset(at for at, pointer in pointers.items() if is_untyped(pointer.pointee))
        unknown = frozenset(at for at, pointer in pointers.items() if not pointer.pointee)
        self.slots = find_slots(self.signature, names, self.untyped, unknown)
        self.parameters = list(dict.fromkeys(slot.parameter for slot in self.slots))
        self.labels = function.labels
        self.limit, self.cost = limit, Cost(0, 0)
        self.suited: set[int] = set()  # the devices that it is known to hold for
        self.launcher = functools.cache(lambda number: Launcher(LaunchedKernel(function, number), options, limit))

    def require_an_output(self) -> None:
        types = [self.leaves[slot.position].type for slot in self.slots]
        if not returns_floats(self.signature) and not any(isinstance(t, PointerType) and not t.const for t in types):
            raise ArgumentError(f"the names must include an output of {self.signature.name}: an array that it writes")

    @unlocked_cached_property
    def address(self) -> int:
        return bridge.load_function(self.signature.name, self.code)

    def run(self, arguments: Sequence[object], adjoints: Sequence[Any], device: object) -> Any:
        call = self.function.bind(arguments, call=MixedCall())
        adjoint_at = self.bind_adjoints(call, adjoints)
        index, stream = choose_device(call, self.code, device), call.stream
        settings = self.function.settings()
        variables = [
            setting.address(CPU if variable.on_host else index, stream)
            for variable, setting in zip(self.signature.variables, settings, strict=True)
        ]
        recording = self.open(call, adjoint_at, variables, Backend(index, stream, call.like, self.launcher))
        try:
            result = recording.record(self.address, self.signature.result)
            if adjoint_at:
                recording.reverse()
        finally:
            recording.close()
            call.note_writes([at for at, given in enumerate(recording.inputs) if given.written])  # only the run knows
        self.cost = recording.cost
        for at, place in adjoint_at.items():
            if isinstance(type := self.leaves[at].type, Scalar):
                _add_to(call, place, type, recording.inputs[at].gradient)
        if call.like is None or call.waits:
            get_device(index).synchronize(stream)
        return result

    def open(
        self,
        call: Arguments,
        adjoint_at: dict[int, int],
        variables: Sequence[int],
        backend: Backend,
        is_repeat: bool = False,
    ) -> Recording:
        """A run that has yet to start. `variables` has their addresses."""
        device = backend.device
        self.require_same_code(device.index)
        inputs = [self.input(call, at, adjoint_at, device.index) for at in range(len(self.leaves))]
        for variable, address in zip(self.signature.variables, variables, strict=True):
            given = bridge.BridgeInput(variable.name.encode(), address, size_of(variable.type), is_pointer=True)
            given.space = bridge.HOST if variable.on_host else bridge.DEVICE
            _describe_elements(given, variable.type)
            inputs.append(given)
        available = available_memory(device, backend.stream) if adjoint_at else bridge.FAR  # it is slow to ask
        options = bridge.BridgeOptions(self.limit, available, device.processors, is_repeat)
        return Recording(inputs, backend, options, self.code.sites)

    def require_same_code(self, device: int) -> None:
        """Its kernels follow the GPU, but what the run knows of them was printed for the first."""
        if device not in self.suited:
            function = self.function.on(device)
            if function is not self.function and host_code(function).text != self.code.text:
                raise self.function.read_for_another_gpu(device)
            self.suited.add(device)

    def bind_adjoints(self, call: Arguments, adjoints: Sequence[Any]) -> dict[int, int]:
        """Where among the call's values each argument's adjoint is."""
        companions = [Companion(slot, "the adjoint of") for slot in self.slots]
        found = bind_adjoints(call, companions, dict(zip(self.parameters, adjoints, strict=True)))
        for at, place in found.items():
            own, array = call.arrays[place], call.arrays[at]
            if own and array and call.sizes[at] and own.device != array.device:
                raise ArgumentError(
                    f"the adjoint of '{self.labels[at]}' is on {device_name(own.device)}, but its array is on "
                    f"{device_name(array.device)}"
                )
            self.require_apart(call, at, found)
        return found

    def require_apart(self, call: Arguments, at: int, adjoint_at: dict[int, int]) -> None:
        """Arrays that overlap are one to the run, which checks that their adjoints overlap likewise."""

        def overlap(*pair: int) -> bool:
            return max(call.values[i] for i in pair) < min(call.values[i] + call.sizes[i] for i in pair)

        others = {other: f"'{label}'" for other, label in enumerate(self.labels)}
        for other, place in adjoint_at.items():
            if other != at and call.sizes[at] and not overlap(at, other):
                others[place] = f"the adjoint of '{self.labels[other]}'"
        for other, label in others.items():
            if overlap(adjoint_at[at], other):
                raise ArgumentError(f"the adjoint of '{self.labels[at]}' overlaps {label}: give it memory of its own")

    def input(self, call: Arguments, at: int, adjoint_at: dict[int, int], device: int) -> bridge.BridgeInput:
        type, value, array, name = self.leaves[at].type, call.values[at], call.arrays[at], self.labels[at].encode()
        if isinstance(type, Scalar):
            return bridge.BridgeInput(name, int.from_bytes(to_bytes(value, type), "little"), named=at in adjoint_at)
        given = bridge.BridgeInput(name, value, call.sizes[at], is_pointer=True, named=at in adjoint_at)
        if array and value:
            given.adjoint = call.values[adjoint_at[at]] if at in adjoint_at else 0
            given.read_only = not array.writable
            given.space = bridge.BOTH if device == CPU else bridge.HOST if array.device == CPU else bridge.DEVICE
            held = SCALARS.get(array.dtype) if at in self.untyped else None
            _describe_elements(given, held if held and held.is_float else type.pointee or held)
        return given


def _describe_elements(given: bridge.BridgeInput, element: CType | None) -> None:
    given.floats, given.has_integers = _kinds_of(element)


@functools.lru_cache(maxsize=256)
def _kinds_of(element: CType | None) -> tuple[int, bool]:
    scalars = scalars_in(element)
    return floats_among(scalars), not all(scalar.is_float for scalar in scalars)


def _add_to(call: Arguments, place: int, type: Scalar, amount: float) -> None:
    array, address = call.arrays[place], int(call.values[place])
    assert array is not None
    device = get_device(array.device)
    before = from_bytes(device.read(address, type.size, call.stream), type)
    device.write(address, to_bytes(convert(before + amount, type), type), call.stream)

"""Runs a host function that launches kernels, alone or with its backward pass."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from retrograde.dispatch.adjoints import Companion, bind_adjoints, find_slots, returns_floats
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.objects import decode
from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.host_ad import bridge
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.code import FailureSite, HostCode, floats_among
from retrograde.host_ad.launches import LaunchedKernel, Launcher
from retrograde.host_ad.placement import MixedCall, available_memory, choose_device
from retrograde.ir.numbers import convert, from_bytes, to_bytes
from retrograde.ir.types import CType, PointerType, Scalar, is_untyped, leaves, scalars_in, size_of
from retrograde.plan.request import Request
from retrograde.runtime.arrays.views import SCALARS
from retrograde.runtime.device import CPU, device_name, get_device
from retrograde.runtime.memo import unlocked_cached_property


class Cost(NamedTuple):
    """Of the last run."""

    kept_bytes: int  # the most that were held at once for the backward pass
    repeated_steps: int  # launches and copies that were run again from a checkpoint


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
        self.require_same_code(index)
        inputs = (bridge.BridgeInput * len(self.labels))(
            *(self.input(call, at, adjoint_at, index) for at in range(len(self.leaves)))
        )
        settings = self.function.settings()
        for at, (variable, setting) in enumerate(
            zip(self.signature.variables, settings, strict=True), len(self.leaves)
        ):
            inputs[at] = bridge.BridgeInput(
                variable.name.encode(), setting.address(CPU if variable.on_host else index, stream), len(setting.data)
            )
            inputs[at].is_pointer, inputs[at].space = True, bridge.HOST if variable.on_host else bridge.DEVICE
            _describe_elements(inputs[at], variable.type)
        try:
            result = self.execute(inputs, Backend(index, stream, call.like, self.launcher))
        finally:
            call.note_writes([at for at, given in enumerate(inputs) if given.written])  # only the run shows which
        for at, place in adjoint_at.items():
            if isinstance(type := self.leaves[at].type, Scalar):
                _add_to(call, place, type, inputs[at].gradient)
        if call.like is None or call.waits:
            get_device(index).synchronize(stream)
        return result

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

    def execute(self, inputs: ctypes.Array[bridge.BridgeInput], backend: Backend) -> Any:
        result = self.signature.result
        parts = list(leaves(result)) if result else []
        results, outcome = (bridge.BridgeOperand * len(parts))(), bridge.Outcome()
        options = bridge.BridgeOptions(self.limit, available_memory(backend.device), backend.device.processors)
        try:
            succeeded = bridge.runner()(
                *(self.address, bridge.Serve(backend.serve), ctypes.byref(backend.answer)),
                *(inputs, len(inputs), results, len(results), ctypes.byref(options), ctypes.byref(outcome)),
            )
        finally:
            backend.release_all()
        if not succeeded or backend.failure:
            raise self.explain(backend.failure, outcome)
        self.cost = Cost(outcome.most_kept, outcome.repeated)
        data = bytearray(size_of(result) if result else 0)
        for part, operand in zip(parts, results, strict=True):
            size = size_of(part.type)
            data[part.offset : part.offset + size] = operand.value.to_bytes(8, "little")[:size]
        return decode(result, bytes(data)) if result else None

    def explain(self, failure: BaseException | None, outcome: bridge.Outcome) -> BaseException:
        site = self.code.sites[outcome.site] if outcome.site >= 0 else FailureSite(None)
        if isinstance(failure, SourceError):
            return failure if failure.span else SourceError(site.span, failure.cause, failure.advice)
        if failure is not None and not (isinstance(failure, Error) and site.span):
            return failure
        cause = str(failure or "") or outcome.cause.decode(errors="replace") or site.cause
        if not cause:
            return KeyboardInterrupt()  # only that stops a callback before it can note a failure
        return SourceError(site.span, cause, site.advice) if site.span else Error(cause)


def _describe_elements(given: bridge.BridgeInput, element: CType | None) -> None:
    scalars = scalars_in(element)
    given.floats, given.has_integers = floats_among(scalars), not all(scalar.is_float for scalar in scalars)


def _add_to(call: Arguments, place: int, type: Scalar, amount: float) -> None:
    array, address = call.arrays[place], int(call.values[place])
    assert array is not None
    device = get_device(array.device)
    before = from_bytes(device.read(address, type.size, call.stream), type)
    device.write(address, to_bytes(convert(before + amount, type), type), call.stream)

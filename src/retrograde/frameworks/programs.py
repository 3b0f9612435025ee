"""The forward and the backward pass of a host function's call.

A run that a backward pass may follow is kept until then. It works on copies of the call's arrays, because a framework
may move or reuse those in between. The framework holds its ticket. Without one, the backward pass runs it again.
"""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.frameworks.execution import TICKET_BYTES, VARIABLES, Form, undeclared_output
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.passes import Kind, Run, Wanted
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.placement import MixedCall, choose_device
from retrograde.host_ad.recording import Recording
from retrograde.ir.numbers import convert, to_bytes
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import SCALARS
from retrograde.runtime.device import CPU, get_device


class _Kept(NamedTuple):
    recording: Recording
    results: list[BorrowedArray]
    adjoints: dict[int, BorrowedArray]  # by position
    variables: list[BorrowedArray]


class Ticket(ctypes.c_ubyte * TICKET_BYTES):  # type: ignore[misc]
    """Random bytes that name a forward pass, and keep its run for as long as they live."""

    run: tuple[tuple[object, ...], _Kept] | None = None  # with the kind of backward pass that it was made for


tickets: weakref.WeakValueDictionary[bytes, Ticket] = weakref.WeakValueDictionary()


def _move(target: BorrowedArray, source: BorrowedArray | None, stream: int) -> None:
    """No source stands for zeros."""
    device, size = get_device(target.device), target.nbytes
    if size and source is None:
        device.clear(target.address, size, stream)
    elif size and source and source.device == target.device:
        device.copy(target.address, source.address, size, stream)
    elif size and source:
        device.write(target.address, get_device(source.device).read(source.address, size, stream), stream)


class ProgramPasses:
    """As `Passes`. The arrays may lie on the host beside others on `device`, where the results are."""

    def __init__(self, form: Form, flat: Flat, kinds: Sequence[Kind], device: int = CPU) -> None:
        self.form, self._kinds, self.shapes = form, kinds, form.shapes(flat)
        self._layout, self._integers = flat.layout, flat.integers
        self._results: list[Kind] = [(*kind, device) for kind in zip(self.shapes, form.dtypes, strict=True)][:-1]
        arrays, results = [[BorrowedArray(*kind) for kind in each] for each in (kinds, self._results)]
        self._runs_on = choose_device(self._bind(arrays, results, flat.floats), form.program(False).code, None)

    def _bind(self, arrays: list[BorrowedArray], results: list[BorrowedArray], floats: Sequence[float]) -> Arguments:
        form = self.form
        arguments = form.arguments(Flat(self._layout, (), self._integers, floats), arrays, lambda *_: None)
        for at, result in zip(form.results, results, strict=False):
            arguments[at] = result
        return form.function.bind(arguments, call=MixedCall())

    def _variables_in(self, address: int) -> list[BorrowedArray]:
        return [BorrowedArray([size], "uint8", self._results[-1][2], address + at) for at, size in self.form.variables]

    def forward(self, run: Run) -> Ticket:
        form, stream, count = self.form, run.stream, len(self._kinds)
        results = [BorrowedArray(*kind, at) for kind, at in zip(self._results, run.addresses[count:], strict=True)]
        settings = [] if form.takes_variables else form.function.settings()
        variables = self._variables_in(run.addresses[count - 1]) if form.takes_variables else []
        for setting, declared in zip(settings, form.function.signature.variables, strict=False):
            device = CPU if declared.on_host else self._runs_on
            variables.append(BorrowedArray([len(setting.data)], "uint8", device, setting.address(device, stream)))
        for copy, variable in zip(self._variables_in(run.addresses[-1]), variables, strict=True):
            _move(copy, variable, stream)
        with ExitStack() as stack:
            kept = self._record(run, variables, form.needed, form.execution.is_tangent, stack)
            for result, own in zip(results, kept.results, strict=False):
                _move(result, own, stream)
            for at, variable, own in zip(form.function.variables, variables, kept.variables, strict=True):
                if settings and kept.recording.inputs[at].written:
                    _move(variable, own, stream)
            self._finish(run)
            ticket = Ticket.from_buffer_copy(os.urandom(TICKET_BYTES))
            if form.needed:
                ticket.run, tickets[bytes(ticket)] = ((form.function, form.needed, run.deterministic), kept), ticket
                stack.pop_all()
        return ticket  # type: ignore[no-any-return]

    def backward(self, run: Run, wanted: Wanted, ticket: Ticket | None = None) -> None:
        form, stream, (seeded, needed) = self.form, run.stream, wanted
        given = dict(zip(seeded, run.addresses[len(self._kinds) :], strict=False))
        with ExitStack() as stack:
            kept = self._redeem(ticket, needed, run.deterministic)
            if kept:
                stack.callback(kept.recording.close)
                kept.recording.backend.stream = stream
            else:
                kept = self._record(run, self._variables_in(given.get(VARIABLES, 0)), needed, True, stack)
            inputs = kept.recording.inputs
            seeds = {form.positions[at]: BorrowedArray(*self._results[at], given[at]) for at in seeded if at >= 0}
            for position, adjoint in kept.adjoints.items():
                _move(adjoint, seeds.get(position), stream)
                inputs[position].named = position in seeds
            kept.recording.reverse()
            form.execution.cost = kept.recording.cost
            for at, position, address in zip(
                needed, form.places_of(needed), run.addresses[-len(needed) :], strict=True
            ):
                if at in form.scalars:
                    scalar = SCALARS[form.gradient_dtypes[at]]
                    data = to_bytes(convert(inputs[position].gradient, scalar), scalar)
                    get_device(run.like.device).write(address, data, stream)
                else:
                    _move(BorrowedArray(*self._kinds[at], address), kept.adjoints.get(position), stream)
            self._finish(run)

    def _redeem(self, ticket: Ticket | None, needed: Sequence[int], deterministic: bool) -> _Kept | None:
        """The ticket's run, if that can give these gradients. It then serves no other backward pass."""
        if ticket is None or ticket.run is None:
            return None
        (function, recorded, was_deterministic), kept = ticket.run
        if function is not self.form.function or not set(needed) <= set(recorded):  # type: ignore[call-overload]
            return None
        ticket.run = None
        return None if deterministic and not was_deterministic else kept

    def _finish(self, run: Run) -> None:
        if self._runs_on != run.like.device:  # the framework knows nothing of that stream
            get_device(self._runs_on).synchronize(run.stream)

    def _record(
        self, run: Run, variables: list[BorrowedArray], needed: Sequence[int], is_repeat: bool, stack: ExitStack
    ) -> _Kept:
        form, function, program = self.form, self.form.function, self.form.program(run.deterministic)
        like = run.like if run.like.device == self._runs_on else None
        backend = Backend(self._runs_on, run.stream, like, program.launcher)
        stack.callback(backend.release_all)

        def new(shape: Sequence[int], dtype: str, device: int) -> BorrowedArray:
            array = BorrowedArray(shape, dtype, device)
            array.address = backend.lend(array.nbytes, device)
            return array

        def copy(kind: Kind, source: BorrowedArray | None) -> BorrowedArray:
            _move(array := new(*kind), source, run.stream)
            return array

        given = [BorrowedArray(*kind, address) for kind, address in zip(self._kinds, run.addresses, strict=False)]
        arrays = [
            copy(kind, given[at]) if at in form.pointers and at not in form.sources else BorrowedArray(*kind)
            for at, kind in enumerate(self._kinds)
        ]
        for at, number in zip(form.scalars, run.scalars, strict=True):
            arrays[at].value = number
        sources = [None if source is None else given[source] for source in form.sources]
        results = [copy(kind, source) for kind, source in zip(self._results, sources, strict=False)]
        own = [
            copy((source.shape, "uint8", CPU if variable.on_host else self._runs_on), source)
            for variable, source in zip(function.signature.variables, variables, strict=True)
        ]
        call = self._bind(arrays, results, run.floats)

        adjoints: dict[int, BorrowedArray] = {}
        places: dict[int, int] = {}
        named = [*form.places_of(needed), *(form.positions[at] for at in form.float_results)] if needed else []
        for position in dict.fromkeys(named):
            if (array := call.arrays[position]) and call.sizes[position]:
                adjoints[position] = new(array.shape, array.dtype, array.device)
            elif position in function.pointers:
                continue
            places[position] = len(call.values)
            call.add(adjoints[position].address if position in adjoints else 0)
        recording = program.open(call, places, [variable.address for variable in own], backend, is_repeat)
        stack.callback(recording.close)
        recording.record(program.address, None)
        for position in function.pointers:
            if recording.inputs[position].written and position not in form.positions:
                raise undeclared_output(function, position)
        return _Kept(recording, results, adjoints, own)

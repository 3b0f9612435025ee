"""Runs a call's passes from XLA, which calls back with its own buffers and stream, so that no array is copied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from retrograde.frameworks.custom import users_pullback
from retrograde.frameworks.derivatives import Point, Sparse
from retrograde.frameworks.execution import TICKET, Execution, Form
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.jax.partitioning import call_on_each_shard, is_partitioned
from retrograde.frameworks.jax.tickets import waiting_for
from retrograde.frameworks.passes import Passes, Run
from retrograde.frameworks.programs import ProgramPasses
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.foreign import dlpack_place
from retrograde.runtime.arrays.views import dtype_name
from retrograde.runtime.device import CPU, get_device


class JaxArrays:
    xp = jax.numpy

    def dtype(self, array: Any) -> str:
        return dtype_name(array.dtype)

    def to_front(self, array: Any, axis: int) -> Any:
        return jax.numpy.moveaxis(array, axis, 0)


def passes_of(form: Form, flat: Flat, device: int = CPU) -> Any:
    """For arrays of these shapes. Making them refuses a bad argument."""
    kinds = [(tuple(one.shape), dtype, device) for one, dtype in zip(flat.arrays, form.outline.dtypes, strict=True)]
    key, memory = (flat.layout, *flat.integers, *kinds), form.execution.memory
    return memory.get(key) or memory.keep(
        key, (ProgramPasses if form.is_program else Passes)(form, flat, kinds, device)
    )


def _buffer(buffer: Any) -> BorrowedArray:
    return BorrowedArray(buffer.shape, dtype_name(buffer.dtype), *dlpack_place(buffer.__dlpack__()))


class Callbacks(JaxArrays):
    """For one lowering of a call of `execution`, or of a derivative of that."""

    def __init__(self, ctx: Any, execution: Execution) -> None:
        self._ctx, self._waiting = ctx, waiting_for(execution)

    def launch(self, point: Point) -> list[Any]:
        form, waiting = point.form, self._waiting

        def forward(passes: Any, run: Run, _: Any) -> None:
            if not form.is_program:
                passes.forward(run)
                return
            address, ticket = run.addresses.pop(), passes.forward(run)
            get_device(run.like.device).write(address, bytes(ticket), run.stream)
            if ticket.run:
                waiting.add(ticket)

        kinds = list(zip(form.shapes(point.flat), form.dtypes, strict=True))
        return self._call_back(point, forward, [], kinds, [at < len(form.results) for at in range(len(kinds))])

    def pullback(self, point: Point, seeds: Sparse, needed: Sequence[int]) -> list[Any]:
        form, arrays = point.form, point.flat.arrays
        if form.execution.backward:
            gradients = users_pullback(point, seeds, needed, self)
        else:
            given = seeds | {code: array for code, array in point.residuals.items() if code != TICKET}
            wanted, kinds = (
                (tuple(given), tuple(needed)),
                [(arrays[at].shape, form.gradient_dtypes[at]) for at in needed],
            )
            if not form.is_program:
                form.instance(form.function, *wanted)  # what cannot be differentiated is refused now, not within XLA

            def backward(passes: Any, run: Run, ticket: Any) -> None:
                passes.backward(run, wanted, ticket)

            batched = [*(code >= 0 for code in given), *(at in form.batched for at in needed)]
            gradients = self._call_back(point, backward, [*given.values()], kinds, batched)
        return [jax.numpy.asarray(one).astype(arrays[at].dtype) for at, one in zip(needed, gradients, strict=True)]

    def _call_back(
        self,
        point: Point,
        work: Callable[[Any, Run, Any], None],
        seeds: Sequence[Any],
        kinds: Sequence[tuple[Any, str]],
        batched: Sequence[bool],
    ) -> list[Any]:
        """Results of these shapes and dtypes. `batched` says which seeds and results have the call's batch, if any."""
        form, layout, integers, floats = point.form, point.flat.layout, point.flat.integers, point.flat.floats
        count, waiting = len(point.flat.arrays), self._waiting
        tickets = [point.residuals[TICKET]] if TICKET in point.residuals else []  # forward mode only frees its run
        inputs, start = [*tickets, *point.flat.arrays, *seeds], len(tickets)
        first_result = count + len(seeds)
        passes_of(form, point.flat)

        def callback(context: Any, *given: Any) -> None:
            names, buffers = [*map(_buffer, given[:start])], [*map(_buffer, given[start:])]
            like = buffers[first_result]
            device, stream = get_device(like.device), 0 if like.device == CPU else context.stream
            ticket = waiting.take(device.read(names[0].address, names[0].nbytes, stream)) if names else None
            scalars = [buffers[index].item(stream) for index in form.scalars]
            passes = passes_of(form, Flat(layout, buffers[:count], integers, floats), like.device)
            work(passes, Run([buffer.address for buffer in buffers], floats, scalars, like, stream), ticket)

        results = [jax.ShapeDtypeStruct(tuple(shape), dtype) for shape, dtype in kinds]
        if form.batched and is_partitioned(self._ctx):
            batched = [*(at in form.batched for at in range(count)), *batched]
            return call_on_each_shard(self._ctx, callback, inputs, results, batched, sums_shared=bool(seeds))
        whole = buffer_callback(lambda context, made, *given: callback(context, *given, *made), results)
        return list(whole(*inputs)) if results else []

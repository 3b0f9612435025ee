"""All that a call does, worked out once for its layouts: what is left is to fill in addresses and launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from retrograde.elementwise.layout import Layout, Shape, collapse
from retrograde.elementwise.source import FINISH_THREADS, FunctionText, finish_code, sweep_code
from retrograde.elementwise.tiling import MOST_THREADS, choose_steps, slot_bytes, tile_space
from retrograde.ir.numbers import Number
from retrograde.runtime.device import CPU, Allocation, CompiledKernel, get_device

# Threads in a block of the sweep and of the finish. On the CPU more would only take turns.
GPU_THREADS = (MOST_THREADS, FINISH_THREADS)
CPU_THREADS = (1, 1)
_SLOT_ALIGNMENT = 256


class SweepPlan:
    """Applies `body` over `shape`. Each output is reduced over the dimensions that its own shape lacks.

    An output that is a reduction must have no gaps. Making a plan compiles its kernels, unless a cache has them.
    """

    def __init__(
        self, body: FunctionText, shape: Shape, inputs: Sequence[Layout], outputs: Sequence[Layout], device: int
    ) -> None:
        self.outputs, self.device = tuple(outputs), get_device(device)
        self.scratch_bytes = 0
        self._sweep: CompiledKernel | None = None
        self._finish: CompiledKernel | None = None
        sweep_threads, finish_threads = CPU_THREADS if device == CPU else GPU_THREADS
        if 0 in shape:
            slots = {at: 0 for at, output in enumerate(outputs) if 0 not in output.shape}  # empty reductions
        else:
            slots = self._plan_sweep(body, shape, inputs, sweep_threads)
        if slots:
            self._plan_finish(slots, finish_threads)

    def _plan_sweep(self, body: FunctionText, shape: Shape, inputs: Sequence[Layout], threads: int) -> dict[int, int]:
        """Gives, for each output that is a reduction, how many partial sums each of its elements has."""
        in_memory = [layout for layout in inputs if layout.strides is not None]
        arrays = [*in_memory, *self.outputs]
        dims = collapse(shape, in_memory, self.outputs)
        tiling = tile_space(dims, arrays, len(in_memory), threads)
        self._sweep = self.device.load(sweep_code(body, tiling, inputs, self.outputs)[0])
        self.tiling = tiling = choose_steps(tiling, arrays, self._sweep.resident_blocks(math.prod(tiling.block), 0))
        self._sweep_values = sweep_code(body, tiling, inputs, self.outputs)[1]
        self._grid, self._block = (tiling.blocks, 1, 1), (*tiling.block, 1)
        return {array - len(in_memory): tiling.slots(array) for array in sorted(tiling.axes.reductions)}

    def _plan_finish(self, slots: dict[int, int], threads: int) -> None:
        # Loaded even if this size needs no finish, so that a larger one needs no compilation.
        kernel = self.device.load(finish_code([self.outputs[at].dtype for at in slots]))
        self._reductions: list[tuple[int, int | None]] = []  # an output, and where in scratch its partial sums are
        values: list[int] = []
        for at, count in slots.items():
            output = self.outputs[at]
            columns = 0 if count == 1 else math.prod(output.shape)
            shift = _columns_per_block(columns, count, threads, self.device.processors).bit_length() - 1
            values += [columns, count, shift, -(-columns >> shift)]
            self._reductions.append((at, self.scratch_bytes if columns else None))
            nbytes = count * slot_bytes(output) if columns else 0
            self.scratch_bytes += -(-nbytes // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT
        if blocks := sum(values[3::4]):
            self._finish, self._finish_values = kernel, tuple(values)
            self._finish_grid, self._finish_block = (blocks, 1, 1), (threads, 1, 1)

    def launch(
        self, inputs: Sequence[Number], outputs: Sequence[int], stream: int, allocate: Callable[[int, int], Allocation]
    ) -> None:
        """`inputs` are addresses or values, two for a complex one. `allocate(nbytes, stream)` gives scratch."""
        sweep, finish = self._sweep, self._finish
        if finish is None:
            if sweep is not None:
                sweep.launch(self._grid, self._block, 0, (*inputs, *outputs, *self._sweep_values), stream)
            return
        scratch, free = allocate(self.scratch_bytes or 1, stream)
        try:
            targets, addresses = list(outputs), []
            for at, offset in self._reductions:
                if offset is not None:
                    targets[at] = scratch + offset
                addresses += [outputs[at], targets[at]]
            if sweep is not None:
                sweep.launch(self._grid, self._block, 0, (*inputs, *targets, *self._sweep_values), stream)
            finish.launch(self._finish_grid, self._finish_block, 0, (*addresses, *self._finish_values), stream)
        finally:
            free(scratch)


def _columns_per_block(columns: int, slots: int, threads: int, processors: int) -> int:
    """As many as leave each thread one batch of loads, or a few where the device is full anyway."""
    width = 1
    while width < min(columns, threads) and (slots * width < 8 * threads or columns >= 2 * width * processors):
        width *= 2
    return width

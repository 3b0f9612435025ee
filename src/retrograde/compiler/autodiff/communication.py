"""Refuses threads that talk to each other by any means but barriers and warp operations, which have a reverse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import (
    Places,
    accesses_by_buffer,
    controls,
    merges,
    reachable,
    read_by,
    written_in,
)
from retrograde.compiler.autodiff.refusals import UNKNOWN_ORDER
from retrograde.errors import SourceError
from retrograde.ir.core import AdjointOf, Buffer, Op, Space, const, defined_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Atomic, Barrier, Fence, Load, Loop, Store


def refuse_waits(launch: Launch, one_block: bool) -> None:
    """It must see the whole kernel, as no output uses the result of a wait, and so a gradient would leave it out."""
    for loop, read, buffer in waits(launch):
        if buffer.space is Space.SHARED:
            cause = f"this waits for another thread to write to '{buffer.name}'"
            raise SourceError(read.span, cause, f"{UNKNOWN_ORDER} Wait with __syncthreads.")
        if not (one_block and loop.body.find(Barrier)):
            cause = f"this waits for other blocks of the same launch to write to '{buffer.name}'"
            raise SourceError(read.span, cause, f"{UNKNOWN_ORDER} End the launch here, and go on in another.")


def waits(launch: Launch) -> Iterator[tuple[Loop, Op, Buffer]]:
    """Each read that decides whether a loop goes on, of memory that other threads may change meanwhile."""
    for loop in launch.body.find(Loop):
        inside = loop.body.walk()
        fenced = any(isinstance(op, Fence) for op in inside)
        polls = [op for op in inside if _sees_others(op) or (fenced and isinstance(op, Load))]
        deciding = _deciding(loop) if polls else set()
        for op in polls:
            if deciding.isdisjoint(op.results) or _makes_progress(op, loop):
                continue
            for buffer in written_in(launch.body.ops).intersection(read_by(op)):
                accesses = accesses_by_buffer(launch.body).get(buffer, [])
                in_block = buffer.space is not Space.GLOBAL or _kept_apart(accesses, launch)
                works = not deciding.isdisjoint(loop.body.params) or any(isinstance(op, Barrier) for op in inside)
                if buffer.space is not Space.LOCAL and not (in_block and works):
                    yield loop, op, buffer


def _deciding(loop: Loop) -> set[object]:
    """The values, and the buffers that it writes itself, on which it depends whether a loop goes on."""
    needs: dict[object, list[object]] = defaultdict(list)
    places = Places(loop.body)
    for op in loop.walk():
        for value, sources in merges(op):
            needs[value] += sources if op is loop else [*sources, *controls(op)]
        if not op.regions:
            for result in op.results:
                needs[result] += op.operands
        if isinstance(op, Store):
            needs[op.buffer] += [op.value, *(value for outer, _ in places.around[op] for value in controls(outer))]
    return reachable([loop.body.yields[0]], needs.__getitem__)


def _sees_others(op: Op) -> bool:
    """Whether it gives what another thread may just have written. Atomics and inline PTX do."""
    return op.is_fresh if isinstance(op, Load) else bool(op.results and read_by(op))


def _makes_progress(op: Op, loop: Loop) -> bool:
    """As does a compare-and-swap that tries another place or expects what it last saw, and a draw from a counter."""
    if not isinstance(op, Atomic):
        return False
    if op.function.startswith("atomicCAS"):
        return not defined_in([loop]).isdisjoint(op.operands[1:3])
    return op.adds and op.value is not const(op.type, 0)


def shared_between_blocks(launch: Launch) -> Load | None:
    """A load that may see another block's write. Without a fence, an atomic or `volatile`, that would be a race."""
    fenced = any(op.function != "__threadfence_block" for op in launch.body.find(Fence))
    for buffer, accesses in accesses_by_buffer(launch.body).items():
        loads = [op for op in accesses if isinstance(op, Load)]
        if buffer.space is not Space.GLOBAL or isinstance(buffer, AdjointOf) or len(loads) in (0, len(accesses)):
            continue
        signals = fenced or any(op.volatile or isinstance(op, Atomic) for op in accesses)
        if signals and not _kept_apart(accesses, launch):
            return loads[0]
    return None


def refuse_reads_between_blocks(launch: Launch) -> None:
    if load := shared_between_blocks(launch):
        cause = f"'{load.buffer.name}' is read here while other blocks of the same launch may write to it"
        raise SourceError(load.span, cause, f"{UNKNOWN_ORDER} Read it in a later launch.")


def _kept_apart(accesses: list[Access], launch: Launch) -> bool:
    """Blocks keep to their own part if all accesses move with the block's index alike, less than a block apart."""
    indices = {*map(Polynomials().of, (op.index for op in accesses))}
    parts = {index.where(lambda atoms: bool({*atoms} & {*launch.block_index})) for index in indices}
    if len(parts) != 1 or not (part := parts.pop()):
        return False
    strides = [part.replaced(axis, Polynomial.of(axis) + 1) - part for axis in launch.block_index if axis in part.atoms]
    return not any(_spans(a - b, stride) for a, b in combinations(indices, 2) for stride in strides)


def _spans(gap: Polynomial, stride: Polynomial) -> bool:
    """Whether it is at least a whole stride, one way or the other."""
    return any(all(factor > 0 for _, factor in signed - stride) for signed in (gap, gap * -1))

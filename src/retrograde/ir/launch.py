"""A kernel launch as IR: a host function round a `Parallel` over blocks and one over threads."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Function, Op, Region, Value, const
from retrograde.ir.ops import WARP, Access, Alloc, Barrier, Parallel, WarpBarrier
from retrograde.ir.types import I32, U32

AXES = "xyz"
UNIT = const(U32, 1)
_MOST_THREADS = 1024


class Extent(Value):
    """A side of the caller's grid or block, and so at least 1."""


def triple(name: str, kind: type[Value] = Value) -> list[Value]:
    return [kind(U32, f"{name}_{axis}") for axis in AXES]


def parallel(name: str, grid: Sequence[Value], block: Sequence[Value], shared: Sequence[Op] = ()) -> Parallel:
    """A launch whose threads do nothing yet. `shared` allocates the blocks' memory."""
    threads = Parallel("threads", block, Region(triple("thread")))
    blocks = Parallel("blocks", grid, Region(triple("block"), [*shared, threads]))
    blocks.name = name
    return blocks


def threads_of(blocks: Parallel) -> Parallel:
    threads = blocks.body.ops[-1]
    assert isinstance(threads, Parallel)
    return threads


class Launch:
    """A view of a host function that is one launch.

    Its parameters are the grid, the block, the bytes of dynamic shared memory, and then the kernel's arguments.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        blocks = function.body.ops[-1]
        assert isinstance(blocks, Parallel)
        self.blocks, self.threads = blocks, threads_of(blocks)
        self.coarsening = 1  # how many of the forward's threads each of its own stands for

    @property
    def body(self) -> Region:
        """What each thread does."""
        return self.threads.body

    @property
    def grid(self) -> list[Value]:
        return self.blocks.operands

    @property
    def block(self) -> list[Value]:
        return self.threads.operands

    @property
    def block_index(self) -> list[Value]:
        return self.blocks.body.params

    @property
    def thread_index(self) -> list[Value]:
        return self.threads.body.params

    @property
    def params(self) -> list[Value]:
        return self.function.body.params

    @property
    def shared_bytes(self) -> Value:
        return self.params[6]

    @property
    def arguments(self) -> list[Value]:
        return self.params[7:]

    @property
    def shared(self) -> list[Buffer]:
        return [op.buffer for op in self.blocks.body.ops if isinstance(op, Alloc)]

    def lane(self, b: Builder) -> Value:
        return b.apply(
            "cast", b.apply("rem", linear_index(b, self.thread_index, self.block), WARP), type=I32, name="lane"
        )

    def keep_resident(self, threads: int) -> None:
        """Asks for few enough registers that each processor holds this many threads."""
        size = volume(Builder(), self.block)
        if isinstance(size, Const):
            self.blocks.least_resident = max(self.blocks.least_resident, threads // max(int(size.value), 64))

    def declare_bounds(self) -> None:
        """Tells the C++ compiler the size of a block, and what it may not assume."""
        size = volume(Builder(), self.block)
        self.blocks.most_threads = int(size.value) if isinstance(size, Const) else _MOST_THREADS
        # `__restrict__` would let it hold other threads' writes in registers.
        if any(isinstance(op, Barrier | WarpBarrier) for op in self.body.walk()):
            for op in self.body.find(Access):
                op.buffer.restrict &= not op.writes

    def with_blocks(self, blocks: Parallel) -> Launch:
        """Another launch, from the same parameters."""
        return Launch(Function(blocks.name, Region(self.params, [blocks]), self.function.span))

    def clone(self, name: str, mapping: dict[Value, Value]) -> Launch:
        blocks = self.blocks.clone(mapping)
        blocks.name = name
        return self.with_blocks(blocks)


def linear_index(b: Builder, index: Sequence[Value], extents: Sequence[Value]) -> Value:
    """A thread's rank in its block, or a block's in its grid."""
    rank: Value | None = None
    for place, extent in zip(index[::-1], extents[::-1], strict=True):
        if extent is not UNIT:
            rank = b.apply("add", b.apply("mul", rank, extent), place) if rank else place
    return rank or const(U32, 0)


def volume(b: Builder, extents: Sequence[Value]) -> Value:
    return b.apply("mul", b.apply("mul", extents[0], extents[1]), extents[2])

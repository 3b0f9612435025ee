"""The primitives that every remapping of threads and iterations is made of, as in Halide and TVM.

`split` and `fuse` use up axes and give new ones, and `bind` takes each that is left, in any order, for the grid, the
block or serial code. So each point of the old domain is one point of the new, and the new points that stand for no old
one are known.

    outer, inner = axes.split(axes.block[0], 16)            thread_x  ->  16 * thread_y + thread_x
    axes.bind(axes.grid, [inner, outer, axes.block[2]])
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.compiler.context import Context
from retrograde.compiler.passes.rewriter import splice
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Region, Value, const, substitute
from retrograde.ir.launch import UNIT, Launch, threads_of, triple
from retrograde.ir.ops import WARP, If, Loop
from retrograde.ir.types import I32, U32, U64

_MOST = (I32.highest, 65535, 65535, 1024, 1024, 64)  # blocks, and then threads, along each axis


class Axis:
    """An index that runs from 0 up to `extent`, which the host knows."""

    def __init__(self, extent: Value = UNIT, multiple: int = 1) -> None:
        self.extent = extent
        self.multiple = int(extent.value) if isinstance(extent, Const) else multiple  # it divides the extent


class _Relation(NamedTuple):
    """`whole = outer * inner.extent + inner`"""

    whole: Axis
    outer: Axis
    inner: Axis
    fused: bool

    @property
    def is_ragged(self) -> bool:
        return not self.fused and (self.inner.extent is UNIT or self.whole.multiple % self.inner.multiple != 0)


class OldPoint(NamedTuple):
    """Where a thread of the new launch stands in the old domain."""

    of: dict[Axis, Value]
    indices: dict[Value, Value]  # what each of the old launch's indices is
    exists: Value  # false in the padding of a split that leaves something over


class Remapping:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.oracle, self.host = launch, context.oracle, context.host
        self.free: set[Axis] = set()
        self.grid, self.block = [*map(self.new, launch.grid)], [*map(self.new, launch.block)]
        self.original = dict(zip([*launch.block_index, *launch.thread_index], [*self.grid, *self.block], strict=True))
        self.relations: list[_Relation] = []
        self.bound: dict[Value, Axis] = {}
        self.serial: Sequence[Axis] = ()

    def new(self, extent: Value | int = 1, multiple: int = 1) -> Axis:
        """An axis that the old launch does not have, such as the parts of a loop."""
        axis = Axis(const(U32, extent) if isinstance(extent, int) else self.host.cast(extent, U32), multiple)
        self.free.add(axis)
        return axis

    def use(self, *axes: Axis) -> None:
        for axis in axes:
            assert axis in self.free or axis.extent is UNIT, "an axis is used twice"
            self.free.discard(axis)

    def split(self, axis: Axis, factor: int) -> tuple[Axis, Axis]:
        """The outer part, and the inner one, whose extent is `factor`."""
        if factor == 1:
            return axis, Axis()
        if axis.extent is const(U32, factor):
            return Axis(), axis
        self.use(axis)
        multiple = 1 if axis.multiple % factor else axis.multiple // factor
        outer, inner = self.new(self.host.apply("trips", 0, axis.extent, factor), multiple), self.new(factor)
        self.relations.append(_Relation(axis, outer, inner, fused=False))
        return outer, inner

    def fuse(self, *axes: Axis) -> Axis:
        """The outermost comes first."""

        def pair(outer: Axis, inner: Axis) -> Axis:
            self.use(outer, inner)
            whole = self.new(self.host.apply("mul", outer.extent, inner.extent), outer.multiple * inner.multiple)
            self.relations.append(_Relation(whole, outer, inner, fused=True))
            return whole

        return functools.reduce(pair, [axis for axis in axes if axis.extent is not UNIT] or [Axis()])

    def pad(self, axis: Axis, multiple: int) -> Axis:
        self.use(axis)
        padded = self.new(
            self.host.apply("mul", self.host.apply("trips", 0, axis.extent, multiple), multiple), multiple
        )
        self.relations.append(_Relation(axis, padded, Axis(), fused=False))
        return padded

    def bind(self, grid: Sequence[Axis], block: Sequence[Axis], serial: Sequence[Axis] = ()) -> None:
        self.use(*grid, *block, *serial)
        assert all(axis.extent is UNIT for axis in self.free), "an axis is left over"
        axes = [*[*grid, Axis(), Axis()][:3], *[*block, Axis(), Axis()][:3]]
        self.bound, self.serial = dict(zip([*triple("block"), *triple("thread")], axes, strict=True)), serial

    def tile(self, axes: Sequence[Axis], block: Sequence[int]) -> None:
        """Binds a thread to each point of `axes`, innermost first, in place of the old launch's threads."""
        self.use(*self.grid, *self.block)
        axes = [*axes[:2], self.fuse(*reversed(axes[2:]))]
        self.bind(*zip(*map(self.split, axes, block), strict=True))

    def fits(self) -> bool:
        """Whether no fused index wraps round, and CUDA can launch what was bound."""
        host = self.host
        needs = [
            host.apply("le", host.apply("mul", host.cast(outer.extent, U64), host.cast(inner.extent, U64)), U32.highest)
            for _, outer, inner, fused in self.relations
            if fused
        ]
        for axis, old, most in zip(self.bound.values(), self.original.values(), _MOST, strict=True):
            if axis is not old:
                needs.append(host.apply("le", axis.extent, most))
        return self.oracle.holds(host.all(needs))

    @property
    def whole_warps(self) -> bool:
        return math.prod(axis.multiple for axis in [*self.bound.values()][3:]) % WARP == 0

    @property
    def padded(self) -> list[tuple[Value, Value]]:
        """Each of the old launch's indices that may now reach its extent, with that."""
        split = {each.whole for each in self.relations if each.is_ragged}
        assert split <= {*self.original.values()}
        return [(index, axis.extent) for index, axis in self.original.items() if axis in split]

    def locate(self, b: Builder, *serial: Value) -> OldPoint:
        at: dict[Axis, Value] = defaultdict(lambda: const(U32, 0))
        given = [*self.bound.items(), *zip(serial, self.serial, strict=True)]
        at.update((axis, index) for index, axis in given if axis.extent is not UNIT)
        inside = []
        for relation in reversed(self.relations):
            whole, outer, inner, fused = relation
            if fused:
                at[outer], at[inner] = (b.apply(function, at[whole], inner.extent) for function in ("div", "rem"))
                continue
            padded = inner.extent is UNIT
            at[whole] = at[outer] if padded else b.apply("add", b.apply("mul", at[outer], inner.extent), at[inner])
            if relation.is_ragged:
                inside.append(b.apply("lt", at[whole], whole.extent))
        return OldPoint(at, {index: at[axis] for index, axis in self.original.items()}, b.all(inside))

    def install(self, launch: Launch | None = None) -> None:
        """Gives a launch, by default the old one, the new indices and extents."""
        blocks = (launch or self.launch).blocks
        indices, extents = [*self.bound], [axis.extent for axis in self.bound.values()]
        blocks.body.params, blocks.operands = indices[:3], extents[:3]
        threads_of(blocks).body.params, threads_of(blocks).operands = indices[3:], extents[3:]

    def remap(self) -> OldPoint:
        """Makes the launch run its old code at the new points. No axis may be serial."""
        b, body = Builder(), self.launch.body
        point = self.locate(b)
        substitute(body, point.indices)
        guarded = body.ops if point.exists is TRUE else [If(point.exists, Region(ops=body.ops))]
        body.ops = [*b.region.ops, *guarded]
        self.install()
        return point


def strip(loop: Loop, first: Value, count: Value, state: Sequence[Value], *, step: int = 1, run: int = 1) -> Loop:
    """`count` runs of `loop`'s iterations, from `state`: the runs `first`, `first + step` and so on, each unrolled."""
    params = [Value(loop.count.type, "step"), *(param.fresh() for param in loop.body.params[1:])]
    b = Builder(Region(params, yields=[TRUE, *params[1:]]), loop.span)
    start = b.apply("mul", b.apply("add", first, b.apply("mul", params[0], step)), run)
    for offset in range(run):
        counter = b.apply("add", start, offset, name=loop.counter.name)
        b.region.yields = splice(b, loop.body, [counter, *b.region.yields[1:]])
    part = Loop(count, TRUE, state, b.region)
    part.span, part.unroll = loop.span, loop.unroll
    return part

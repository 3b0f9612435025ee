"""Gives each shadow its memory, and fills or copies it as the calling convention needs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from retrograde.compiler.analysis.activity import Contents
from retrograde.compiler.analysis.flow import accesses_by_buffer
from retrograde.compiler.autodiff.adjoints import ShadowBuffer, Shadows
from retrograde.compiler.context import Context
from retrograde.compiler.memory.facts import ArrayFacts
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.reductions.exact_bins import Bins, Winners, total
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, const, used_in
from retrograde.ir.launch import UNIT, Launch, linear_index, parallel, threads_of, volume
from retrograde.ir.ops import UNROLL, Access, Accumulate, Alloc, Barrier, Clear, Copy, Load, Parallel, SizeOf, Wide
from retrograde.ir.types import F32, I32, I64, U32, Scalar, computed_as
from retrograde.plan.request import Request, Usage

_THREADS = 256


class Named:
    """A named argument: an array, or a scalar with an array of one element for its adjoint."""

    def __init__(self, argument: Value, position: int, usage: Usage, request: Request) -> None:
        self.argument = argument
        self.seeded = position in usage.written and position not in request.unseeded
        self.returned = position in usage.loaded or not isinstance(argument, Buffer)  # by `pullback`
        if isinstance(argument, Buffer):
            self.primal = argument
        else:
            self.primal = Buffer(argument.name, Space.GLOBAL, argument.type, argument.type.size)
        self.widened = position in request.widened
        element = F32 if self.widened else self.primal.element
        self.adjoint = Buffer(f"d_{argument.name}", Space.GLOBAL, element, restrict=True)
        self.seed = Buffer(f"d_{argument.name}", Space.GLOBAL, self.primal.element, restrict=True)
        self.seed_serves = False  # its seed is read where it lies


class Arrays:
    def __init__(self, launch: Launch, usage: Usage, context: Context) -> None:
        self.context, request = context, context.request
        self.named = [Named(launch.arguments[position], position, usage, request) for position in request.named]
        for position in request.contended:
            self.named[request.named.index(position)].adjoint.restrict = False
        # An output keeps its seed even if this launch turns out never to write it.
        self.empty = {named.primal for named in self.named if request.fresh and not named.seeded}
        self.shadows = Shadows()
        self.placed: dict[Buffer, Buffer] = {}
        self.narrowed: set[Buffer] = set()  # shadows of 16-bit floats that are placed in arrays of 16-bit floats
        self.copies: dict[Buffer, Buffer] = {}  # the argument that each private copy stands for
        self.unruly: set[Buffer] = set()  # shadows whose reductions must stay atomic
        self.intermediates: dict[Buffer, Value] = {}  # arrays in scratch whose gradients later launches take, and sizes
        self.afterwards: list[Callable[[], None]] = []

    @property
    def params(self) -> list[Value]:
        seeds = [named.seed for named in self.named] if self.context.request.fresh else []
        return [*(named.adjoint for named in self.named), *seeds]

    def shadows_of(self, primal: Buffer) -> list[ShadowBuffer]:
        return [shadow for shadow in self.shadows.values() if shadow.primal is primal]

    def add_intermediate(self, array: Buffer, size: Value) -> None:
        self.intermediates[array] = size
        self.empty.add(array)

    def is_named(self, buffer: Buffer) -> bool:
        return isinstance(buffer, ShadowBuffer) and any(named.primal is buffer.primal for named in self.named)

    def is_wanted(self, buffer: Buffer) -> bool:
        """Whether it is a gradient that outlasts the kernel."""
        return self.is_named(buffer) or (isinstance(buffer, ShadowBuffer) and buffer.primal in self.intermediates)

    def starts_empty(self, buffer: Buffer) -> bool:
        """Whether it is a fresh gradient with no seed in it."""
        return isinstance(buffer, ShadowBuffer) and buffer.primal in self.empty

    def whole(self, buffer: Buffer) -> bool:
        """Whether a shadow stands for all of an array argument."""
        return isinstance(buffer, ShadowBuffer) and buffer.primal.element is buffer.stored_as and not buffer.primal.size

    def learn(self, facts: Mapping[Contents, ArrayFacts]) -> None:
        for contents, shadow in self.shadows.items():
            contended = any(named.primal is shadow.primal and not named.adjoint.restrict for named in self.named)
            if contended or facts.get(contents, ArrayFacts()).unruly:
                self.unruly.add(shadow)

    def seeds(self, facts: Mapping[Contents, ArrayFacts]) -> set[Buffer]:
        """The shadows that the backward pass need only read: no element of theirs is taken twice, or added to."""
        found: set[Buffer] = set()
        for named in self.named:
            shadows = self.shadows_of(named.primal)
            known = [facts.get((named.primal, shadow.stored_as), ArrayFacts()) for shadow in shadows]
            if known and all(fact.stored_once and not fact.read for fact in known):
                found.update(shadows)
                named.seed_serves = named.seeded and not named.returned
        return found

    def size(self, primal: Buffer) -> Value:
        if primal in self.intermediates:
            return self.intermediates[primal]
        return const(I64, primal.size) if primal.size else self.context.host.add(SizeOf(primal)).result

    def read_in_place(self) -> set[Buffer]:
        """The shadows that are the caller's seeds themselves, which must not be written."""
        served = [named for named in self.named if named.seed_serves and self.context.request.fresh]
        return {shadow for named in served for shadow in self.shadows_of(named.primal)}

    def length(self, buffer: Buffer, type: Scalar) -> Value:
        """How many scalars of `type` a global shadow or private copy has."""
        if isinstance(buffer, ShadowBuffer):
            return self.context.host.apply("div", self.size(buffer.primal), buffer.stored_as.size)
        return self.context.host.apply("div", self.size(self.copies[buffer]), type.size)

    def copy_arguments(self, launches: Sequence[Launch]) -> None:
        used = {value for launch in launches for value in used_in(launch.body.ops)}
        for copy, argument in self.copies.items():
            if copy in used:
                size = self.size(argument)
                if copy.op is None:
                    self.context.allocate(copy, size)
                    self.context.note("private copy", argument)
                self.context.host.add(Copy(copy, argument, size))

    def place(self, launches: Sequence[Launch]) -> None:
        """They must be in their final order, as the first to use an array shows whether it needs a zero fill."""
        host, accesses, stored_whole = self.context.host, defaultdict[Buffer, list[Access]](list), set()
        for launch in launches:
            for buffer, ops in accesses_by_buffer(launch.body).items():
                if buffer not in accesses and all(
                    isinstance(op, Accumulate) and op.how == "store" and op.covers for op in ops
                ):
                    stored_whole.add(buffer)
                accesses[buffer] += ops
        for named in self.named:
            shadows = [shadow for shadow in self.shadows_of(named.primal) if shadow in accesses]
            ops = [op for shadow in shadows for op in accesses[shadow]]
            self.place_named(named, shadows, ops, bool(shadows) and stored_whole.issuperset(shadows))
        for shadow in self.shadows.values():
            if shadow in accesses and shadow.space is Space.GLOBAL and not self.is_named(shadow):
                size = host.apply("mul", self.size(shadow.primal), shadow.scale)
                host.add(Clear(self.context.allocate(shadow, size), size))
                if shadow.primal not in self.intermediates:
                    self.context.note("private adjoint", shadow)

    def place_named(self, named: Named, shadows: list[ShadowBuffer], ops: Sequence[Access], covered: bool) -> None:
        host, fresh, size = self.context.host, self.context.request.fresh, self.size(named.primal)
        if fresh and named.seed_serves:
            self.placed |= dict.fromkeys(shadows, named.seed)
            self.narrowed.update(shadow for shadow in shadows if shadow.scale > 1)
            return
        takes_seed = fresh and named.seeded
        narrow = next((shadow for shadow in shadows if shadow.scale > 1), None)
        if (narrow or named.widened) and shadows not in ([], [narrow]):
            raise SourceError(ops[0].span, f"'{named.primal.name}' mixes 16-bit floats with others, so cannot be named")
        home = named.adjoint
        if named.widened:
            self.placed |= dict.fromkeys(shadows, home)
            return
        if narrow and any(op.how != "store" if isinstance(op, Accumulate) else op.reads and op.writes for op in ops):
            self.widen(named, narrow, named.seed if takes_seed else None if fresh else named.adjoint)
            return
        if fresh and not named.returned:
            if not shadows:
                return
            home = self.context.allocate(
                Buffer(named.adjoint.name, Space.GLOBAL, named.primal.element, restrict=True), size
            )
            self.context.note("private seed", home)
        self.placed |= dict.fromkeys(shadows, home)
        self.narrowed.update(shadow for shadow in shadows if shadow.scale > 1)
        if takes_seed:
            host.add(Copy(home, named.seed, size))
        elif fresh and not covered:
            host.add(Clear(home, size))

    def widen(self, named: Named, shadow: ShadowBuffer, start: Buffer | None) -> None:
        """Reductions of 16-bit floats are made in float, and rounded once."""
        host, narrow, wide = self.context.host, shadow.stored_as, computed_as(shadow.stored_as)
        count = self.length(shadow, wide)
        size = host.apply("mul", count, wide.size)
        self.context.allocate(shadow, size)
        if start:
            self.convert(f"widen_{shadow.name}", shadow, wide, start, narrow, count)
        else:
            host.add(Clear(shadow, size))
        if named.returned or not self.context.request.fresh:
            self.afterwards.append(
                lambda: self.convert(f"round_{shadow.name}", named.adjoint, narrow, shadow, wide, count)
            )

    def convert(self, name: str, target: Buffer, to: Scalar, source: Buffer, of: Scalar, count: Value) -> None:
        def element(b: Builder, index: Value) -> None:
            b.store(target, b.cast(b.load(source, of, index), to), index)

        for_each(self.context, name, count, element)

    def allocate_bins(self, bins: Bins) -> Callable[[], None]:
        """In scratch. Gives what adds them to their array once the kernel has run."""
        context, host, reduced = self.context, self.context.host, bins.primal
        count, array = self.length(reduced, bins.summed), self.placed.get(reduced, reduced)
        bins.widen_if_small(count, context)
        size, bins.size = host.apply("mul", count, bins.each), None
        host.add(Clear(context.allocate(bins, size), size))
        context.note("exact bins", reduced)

        def element(b: Builder, index: Value) -> None:
            b.store(array, b.apply("add", b.load(array, bins.summed, index), total(b, bins, index)), index)

        return lambda: for_each(context, f"total_{reduced.name}", count, element)

    def bind(self, body: Region) -> None:
        """Points a kernel's accesses to shadows at the memory that they were given."""

        def rule(b: Builder, op: Op) -> list[Value] | None:
            if (
                not isinstance(op, Access)
                or not isinstance(shadow := op.buffer, ShadowBuffer)
                or shadow not in self.placed
            ):
                return None
            op.operands[0] = self.placed[shadow]
            op.wide = op.wide if self.context.request.aligned else None
            return _narrow(b, op, shadow) if shadow in self.narrowed else None

        rewrite(rule, body)


def _narrow(b: Builder, op: Access, shadow: ShadowBuffer) -> list[Value]:
    narrowed: Access
    if isinstance(op, Load):
        narrowed = b.add(Load(op.buffer, op.index, shadow.stored_as))
    else:
        narrowed = b.store(op.buffer, b.cast(op.value, shadow.stored_as), op.index)
    narrowed.wide = op.wide and Wide(op.wide.size // shadow.scale, op.wide.offset // shadow.scale)
    return [b.cast(value, op.type) for value in narrowed.results]


def _alphanumerics(name: str) -> str:
    return re.sub(r"[^0-9A-Za-z]", "", name)


def for_each(context: Context, name: str, count: Value, build: Callable[[Builder, Value], None]) -> None:
    """Adds a launch with a thread for each of `count` elements."""
    host, name = context.host, f"{context.name}_{name}"
    earlier = [_alphanumerics(op.name) for op in host.region.ops if isinstance(op, Parallel)]
    if _alphanumerics(name) in earlier:  # the arrays `x` and `x_` print alike
        name += f"_{len(earlier)}"
    grid = host.cast(host.apply("trips", 0, count, _THREADS), U32)
    blocks = host.add(parallel(name, [grid, UNIT, UNIT], [const(U32, _THREADS), UNIT, UNIT]))
    body = threads_of(blocks).body
    b = Builder(body)
    first = b.apply("mul", b.cast(blocks.body.params[0], I64), _THREADS)
    index = b.apply("add", first, b.cast(body.params[0], I64), name="i")
    with b.when(b.apply("lt", index, count)):
        build(b, index)


def allocate_shadows(launch: Launch, shadows: Sequence[ShadowBuffer | Bins | Winners], context: Context) -> None:
    """Declares and zeroes the shadows of local and shared arrays."""
    b, host = Builder(), context.host
    shared: list[Op] = []
    for shadow in shadows:
        assert shadow.element
        zero = const(shadow.element, 0)
        if shadow.space is Space.LOCAL and shadow.size:
            b.add(Alloc(shadow))
            length = shadow.size // zero.type.size
            with b.repeat(const(I32, length), unroll=UNROLL if length <= 64 else None) as index:
                b.store(shadow, zero, index)
        elif shadow.space is Space.SHARED:
            size = (
                const(I64, shadow.size)
                if shadow.size
                else host.apply("mul", launch.shared_bytes, shadow.scale * getattr(shadow.primal, "scale", 1))
            )
            shared.append(Alloc(shadow, None if shadow.size else size))
            rank, threads = linear_index(b, launch.thread_index, launch.block), volume(b, launch.block)
            count = host.apply("cast", host.apply("div", size, zero.type.size), type=U32, name=f"{shadow.name}_length")
            if isinstance(count, Const) and isinstance(threads, Const) and count.value <= threads.value:
                with b.when(b.apply("lt", rank, count) if count is not threads else TRUE):
                    b.store(shadow, zero, rank)
                continue
            with b.stride(rank, count, threads) as index:
                b.store(shadow, zero, index)
    if shared:
        b.add(Barrier())
    launch.blocks.body.ops[-1:-1] = shared
    launch.body.ops[:0] = b.region.ops

"""Hands values from a forward launch to its gradient, in arrays laid out as [iteration][thread].

v = f(); use(v);   ->   forward:  v = f(); kept[thread] = v; use(v);
                        gradient: f(); v = kept[thread]; use(v);
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.uniformity import BLOCK
from retrograde.compiler.autodiff.sums import restore_writes
from retrograde.compiler.context import Context
from retrograde.compiler.passes.prune import prune
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Function, Op, Region, Space, Value, const, substitute
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Apply, Clear, Load, Store
from retrograde.ir.types import I64


class KeptLayout(NamedTuple):
    """Where a value is defined once."""

    loops: Sequence[tuple[Value, Value]]  # each counter around it, with a bound that the host computes
    group: int = 1  # so many neighbouring threads have the same


def keep(launch: Launch, layouts: Mapping[Value, KeptLayout], context: Context, *later: Region) -> dict[Value, Value]:
    """Gives `context` the forward launch, and makes `launch` and the `later` regions load what that stores.

    Gives the forward launch's copy of each value.
    """
    copies: dict[Value, Value] = {}
    stores = _add_stores(launch, layouts, context)
    context.kept |= {store.buffer: size for store, size in stores.items()}
    computed = [op for op in context.host.region.ops if isinstance(op, Apply)]
    host = Region([*context.params, *context.kept], [*computed, launch.blocks.clone(copies)], context.kept.values())
    restore_writes(host)
    substitute(host, {copies[tile]: copies[tile.same_memory_as] for tile in launch.shared if tile.same_memory_as})
    prune(host)
    context.forward = Launch(Function(context.name, host, launch.function.span))
    _load_instead(stores, launch.body, *later)
    return copies


def keep_in_scratch(
    launch: Launch, layouts: Mapping[Value, KeptLayout], context: Context, *later: Region
) -> tuple[Launch, set[Buffer]]:
    """As `keep`, for a forward launch that is part of the gradient's own plan. Gives that, and the arrays."""
    stores = _add_stores(launch, layouts, context)
    forward = launch.clone(f"{context.name}_results", {})
    _load_instead(stores, launch.body, *later)
    return forward, {context.allocate(store.buffer, size) for store, size in stores.items()}


def _add_stores(launch: Launch, layouts: Mapping[Value, KeptLayout], context: Context) -> dict[Store, Value]:
    """Gives each with the bytes of its array."""
    stores = {}
    for b, op in rebuild(launch.body):
        b.add(op)
        for value in op.results:
            if value in layouts:
                array = Buffer(f"{value.name or 'value'}_kept", Space.GLOBAL, value.type, restrict=True)
                index, length = _place(b, launch, layouts[value], context)
                stores[b.store(array, value, index)] = context.host.apply("mul", length, value.type.size)
    return stores


def _load_instead(stores: Container[Op], body: Region, *later: Region) -> None:
    loaded: dict[Value, Value] = {}
    for b, op in rebuild(body):
        if isinstance(op, Store) and op in stores:
            load = b.add(Load(op.buffer, op.index, op.type))
            load.original, load.result.name, loaded[op.value] = True, op.value.name, load.result
        else:
            b.add(op)
    for region in body, *later:
        substitute(region, loaded)


def keep_zeroed(array: Buffer, size: Value, context: Context) -> None:
    """One more array, of a literal size, which the forward launch finds full of zeros."""
    assert context.forward
    host, context.kept[array] = context.forward.function.body, size
    host.params.append(array)
    host.ops.insert(0, Clear(array, size))
    host.yields.append(size)


def _place(b: Builder, launch: Launch, layout: KeptLayout, context: Context) -> tuple[Value, Value]:
    """This thread's index, and the array's length."""
    host = context.host
    grid = [host.cast(context.on_host(extent), I64) for extent in launch.grid]
    index: Value = const(I64, 0)
    length = volume(host, grid)
    for place, extent in zip(launch.block_index[::-1], grid[::-1], strict=True):
        if extent is not const(I64, 1):
            index = b.apply("add", b.apply("mul", index, extent), b.cast(place, I64))
    if layout.group < BLOCK:
        threads = volume(host, [host.cast(context.on_host(extent), I64) for extent in launch.block])
        groups = host.apply("trips", 0, threads, layout.group)
        rank = b.apply("div", linear_index(b, launch.thread_index, launch.block), layout.group)
        index, length = (
            b.apply("add", b.apply("mul", index, groups), b.cast(rank, I64)),
            host.apply("mul", length, groups),
        )
    for counter, bound in layout.loops:
        index = b.apply("add", b.apply("mul", b.cast(counter, I64), length), index)
        length = host.apply("mul", length, bound)
    return index, length

"""Reductions that give the same bits in any order, for `deterministic=True`.

Each element that gets atomic adds has a few integer bins beside it (see `rg::add_exactly`). Its value is what it holds
plus what its bins do.

    atomicAdd(&d_x[i], d);     ->     rg::add_exactly(d_x_bins + 24 * i, d);
"""

from __future__ import annotations

from retrograde.compiler.context import Context
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, Buffer, Op, Region, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Atomic, Offset, Opaque, Store, Take
from retrograde.ir.types import F32, F64, I64, U64, UNSIGNED, Scalar

_BINS = {F32: 3, F64: 5}
_ALL_PLACES = {F32: 10, F64: 67}  # bins that cover a type's whole range
_MOST_BYTES = 64 << 20  # of those, for one array


class Bins(Buffer):
    def __init__(self, primal: Buffer, type: Scalar) -> None:
        self.scale = _BINS[type] * U64.size // type.size
        super().__init__(
            f"{primal.name}_bins", primal.space, U64, primal.size and primal.size * self.scale, alignment=8
        )
        self.primal, self.summed = primal, type
        self.whole: Value = FALSE  # whether it has a bin for every place
        self.each: Value = const(I64, self.scale * type.size)  # bytes for an element

    def widen_if_small(self, elements: Value, context: Context) -> None:
        """Many threads meet in a small array. With a bin for every place, none of them waits for another."""
        host, wide = context.host, _ALL_PLACES[self.summed] * U64.size
        # Under a limit, other scratch may need the room.
        room = host.apply("select", context.limited, host.apply("div", context.scratch_limit, 16), _MOST_BYTES)
        self.whole = host.apply(
            "le", host.apply("mul", elements, wide), host.apply("min", room, _MOST_BYTES), name=f"{self.name}_whole"
        )
        self.each = host.apply("select", self.whole, wide, self.each, name=f"{self.name}_bytes")


class Winners(Buffer):
    """For each element of a shared shadow, the highest rank among the threads that are taking it, plus one."""

    def __init__(self, shadow: Buffer, type: Scalar) -> None:
        super().__init__(f"{shadow.name}_winners", shadow.space, UNSIGNED[type.size], shadow.size, alignment=8)
        self.primal, self.scale = shadow, 1


def bins_for(launch: Launch) -> dict[tuple[Buffer, Scalar], Bins]:
    racing: list[Access] = [op for op in launch.body.find(Accumulate) if op.how == "atomic"]
    racing += [op for op in launch.body.find(Atomic) if op.adds]
    keys = dict.fromkeys((op.buffer, op.type) for op in racing)
    return {
        (buffer, type): Bins(buffer, type) for buffer, type in keys if type in _BINS and buffer.space is not Space.LOCAL
    }


def _bins_of(b: Builder, bins: Bins, index: Value) -> Value:
    offset = b.apply("mul", b.cast(index, I64), bins.each)
    return b.add(Offset(bins, offset, 1)).result


def total(b: Builder, bins: Bins, index: Value, emptying: bool = False) -> Value:
    template = f"{{r0}} = rg::exact_total<{bins.summed.cuda}>({{0}}, {{1}}, {str(emptying).lower()});"
    operands = [_bins_of(b, bins, index), bins.whole]
    return b.add(Opaque("a sum", template, operands, [bins.summed], "memory" if emptying else "none")).result


def add_exactly(body: Region, bins: dict[tuple[Buffer, Scalar], Bins]) -> None:
    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Access) or not (own := bins.get((op.buffer, op.type))):
            return None
        if isinstance(op, Atomic):
            operands = [_bins_of(b, own, op.index), own.whole, op.value]
            b.add(Opaque("a sum", "rg::add_exactly({0}, {1}, {2});", operands, [], "memory"))
            return op.results
        plain = b.add(op.clone({}))
        binned = total(b, own, op.index, emptying=isinstance(op, Store | Take))
        return [b.apply("add", value, binned) for value in plain.results]

    rewrite(rule, body)

"""Sums that give the same bits in any order, for `deterministic=True`.

Each element that gets atomic adds has a few integer bins beside it (see `rg::add_exactly`). Its value is what it holds
plus what its bins do.
"""

from __future__ import annotations

from retrograde.compiler.context import Context
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import FALSE, Buffer, Region, Space, Value, const, substitute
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


def racing_sums(launch: Launch) -> list[tuple[Buffer, Scalar]]:
    sums = [op for op in launch.body.find(Access) if op.type in _BINS and op.buffer.space is not Space.LOCAL]
    racing = [
        op for op in sums if (isinstance(op, Accumulate) and op.how == "atomic") or (isinstance(op, Atomic) and op.adds)
    ]
    return list(dict.fromkeys((op.buffer, op.type) for op in racing))


def _bins_of(b: Builder, bins: Bins, index: Value) -> Value:
    offset = b.apply("mul", b.cast(index, I64), bins.each)
    return b.add(Offset(bins, offset, 1)).result


def total(b: Builder, bins: Bins, index: Value, emptying: bool = False) -> Value:
    template = f"{{r0}} = rg::exact_total<{bins.summed.cuda}>({{0}}, {{1}}, {str(emptying).lower()});"
    return b.add(
        Opaque(
            "a sum", template, [_bins_of(b, bins, index), bins.whole], [bins.summed], "memory" if emptying else "none"
        )
    ).result


def add_exactly(body: Region, bins: dict[tuple[Buffer, Scalar], Bins]) -> None:
    replaced: dict[Value, Value] = {}
    for b, op in rebuild(body):
        own = bins.get((op.buffer, op.type)) if isinstance(op, Access) else None
        if own is None or not isinstance(op, Access):
            b.add(op)
        elif isinstance(op, Atomic):
            b.add(
                Opaque(
                    "a sum",
                    "rg::add_exactly({0}, {1}, {2});",
                    [_bins_of(b, own, op.index), own.whole, op.value],
                    [],
                    "memory",
                )
            )
        elif isinstance(op, Store):
            b.add(op)
            total(b, own, op.index, emptying=True)
        else:
            plain = b.add(op.clone({})).result
            replaced[op.result] = b.apply("add", plain, total(b, own, op.index, emptying=isinstance(op, Take)))
    substitute(body, replaced)

"""Sums that give the same bits in any order, for `deterministic=True`.

Each element that gets atomic adds has a few integer bins beside it (see `rg::add_exactly`). Its value is what it holds
plus what its bins do.
"""

from __future__ import annotations

from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Region, Space, Value, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Atomic, Offset, Opaque, Store, Take
from retrograde.ir.types import F32, F64, I64, U64, Scalar

_BINS = {F32: 3, F64: 5}


class Bins(Buffer):
    def __init__(self, primal: Buffer, type: Scalar) -> None:
        self.scale = _BINS[type] * U64.size // type.size
        super().__init__(
            f"{primal.name}_bins", primal.space, U64, primal.size and primal.size * self.scale, alignment=8
        )
        self.primal, self.summed = primal, type


def racing_sums(launch: Launch) -> list[tuple[Buffer, Scalar]]:
    sums = [op for op in launch.body.find(Access) if op.type in _BINS and op.buffer.space is not Space.LOCAL]
    racing = [
        op for op in sums if (isinstance(op, Accumulate) and op.how == "atomic") or (isinstance(op, Atomic) and op.adds)
    ]
    return list(dict.fromkeys((op.buffer, op.type) for op in racing))


def _bins_of(b: Builder, bins: Bins, index: Value) -> Value:
    offset = b.apply("mul", b.cast(index, I64), bins.scale * bins.summed.size)
    return b.add(Offset(bins, offset, 1)).result


def total(b: Builder, bins: Bins, index: Value, emptying: bool = False) -> Value:
    template = f"{{r0}} = rg::exact_total<{bins.summed.cuda}>({{0}}, {str(emptying).lower()});"
    return b.add(
        Opaque("a sum", template, [_bins_of(b, bins, index)], [bins.summed], "memory" if emptying else "none")
    ).result


def add_exactly(body: Region, bins: dict[tuple[Buffer, Scalar], Bins]) -> None:
    replaced: dict[Value, Value] = {}
    for b, op in rebuild(body):
        own = bins.get((op.buffer, op.type)) if isinstance(op, Access) else None
        if own is None or not isinstance(op, Access):
            b.add(op)
        elif isinstance(op, Atomic):
            b.add(Opaque("a sum", "rg::add_exactly({0}, {1});", [_bins_of(b, own, op.index), op.value], [], "memory"))
        elif isinstance(op, Store):
            b.add(op)
            total(b, own, op.index, emptying=True)
        else:
            plain = b.add(op.clone({})).result
            replaced[op.result] = b.apply("add", plain, total(b, own, op.index, emptying=isinstance(op, Take)))
    substitute(body, replaced)

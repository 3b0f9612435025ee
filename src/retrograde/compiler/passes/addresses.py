"""Turns back into pointers the integers that inline PTX uses as addresses in shared memory. Calls must be inlined.

Such an integer is a pointer's own address, perhaps cut to 32 bits, and what has been added to it.

    unsigned a = (size_t)tile; *(float*)(a + 4 * i)   ->   tile[i]
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value
from retrograde.ir.ops import Apply, Distance, Offset, Shuffle, applied
from retrograde.ir.types import I32, POINTER, U32


def recover_pointers(body: Region) -> None:
    casts = {op for op in body.find(Apply) if op.function == "cast" and op.result.type is POINTER}
    if not casts:
        return
    addresses = _Addresses(body)

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if op not in casts:
            return None
        array = addresses.array_of(op.operands[0])
        if array is None:
            raise SourceError(
                op.span,
                "this inline PTX takes its address as an integer, and the shared array that it lies in is not known",
                "Take the address with __cvta_generic_to_shared, and only add to it.",
            )
        return [addresses.pointer(b, op.operands[0], array)]

    rewrite(rule, body)


class _Addresses:
    def __init__(self, body: Region) -> None:
        self.merged = {value: sources for op in body.walk() for value, sources in merges(op)}

    def inputs(self, value: Value) -> list[Value]:
        if isinstance(value.op, Shuffle):
            return value.op.operands[1:2]
        return value.op.operands if isinstance(value.op, Apply | Offset) else self.merged.get(value, [])

    def has_address(self, value: Value) -> bool:
        return any(each.type is POINTER for each in reachable([value], self.inputs))

    def bases(self, value: Value) -> list[Value]:
        """The values that it is, or adds a number to. None are known for any other computation."""
        if isinstance(value.op, Offset | Shuffle) or (applied(value, "cast") and value.type.size >= U32.size):
            return self.inputs(value)[:1]
        if terms := applied(value, "add", "sub"):
            found = list(filter(self.has_address, terms))
            return found if len(found) == 1 and (found[0] is terms[0] or applied(value, "add")) else []
        return (applied(value, "select") or [])[1:] or self.merged.get(value, [])

    def array_of(self, address: Value) -> Buffer | None:
        root, *others = [value for value in reachable([address], self.bases) if not self.bases(value)] or [address]
        return root if not others and isinstance(root, Buffer) and root.space is Space.SHARED else None

    def pointer(self, b: Builder, address: Value, array: Buffer) -> Value:
        """It keeps the terms of a sum apart, so that their strides show."""
        if address.type is POINTER:
            return address
        if applied(address, "cast"):
            return self.pointer(b, self.bases(address)[0], array)
        if isinstance(shuffle := address.op, Shuffle):  # as `ldmatrix` has
            mask, own, lane, width = shuffle.operands
            offset = b.add(Distance(self.pointer(b, own, array), array, 1, I32)).result
            return b.add(Offset(array, b.add(Shuffle(shuffle.mode, mask, offset, lane, width)).result, 1)).result
        if terms := applied(address, "add"):
            (base,) = self.bases(address)
            return _advanced(b, self.pointer(b, base, array), terms[terms[0] is base], 1)
        return _advanced(b, array, b.apply("sub", b.cast(address, U32), b.cast(array, U32)), 1)


def _advanced(b: Builder, pointer: Value, count: Value, stride: int) -> Value:
    """Only the low 32 bits of an offset matter."""
    if (source := applied(count, "cast")) and source[0].type.is_integer and count.type.size >= U32.size:
        return _advanced(b, pointer, source[0], stride)
    factors = applied(count, "mul") if count.type.size >= U32.size else None
    if factors and isinstance(factors[1], Const) and 0 < factors[1].value * stride <= I32.highest:
        return _advanced(b, pointer, factors[0], stride * int(factors[1].value))
    return b.add(Offset(pointer, b.cast(count, I32), stride)).result

"""Where each bit of a value came from, through shifts, masks, casts and permutations of bytes.

A bit is the exclusive or of a set of terms: none for 0, `ONE` for 1. One that is not understood is its own term.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from retrograde.compiler.analysis.flow import reachable
from retrograde.ir.core import TRUE, Const, Region, Value
from retrograde.ir.numbers import to_bytes
from retrograde.ir.ops import BIT_TRICKS, Apply
from retrograde.ir.types import BOOL

_MOST_TERMS = 4  # a hash would otherwise mix all its bits into each
_BITWISE = ("and", "or", "xor", "not", "add", "mul", "shl", "shr", "select", "cast", "__byte_perm")


class BitTerm(NamedTuple):
    value: Value
    position: int


Bit = frozenset[BitTerm]
ZERO: Bit = frozenset()
ONE: Bit = frozenset([BitTerm(TRUE, 0)])


def bit_origins(body: Region, wanted: Iterable[Value]) -> dict[Value, list[Bit]]:
    """The bits of each of `wanted`, lowest first."""
    needed = reachable(wanted, lambda value: value.op.operands if value.op and _moves_bits(value) else ())
    known = {value: _own_bits(value) for value in needed}
    for op in body.find(Apply):
        if op.result in needed and _moves_bits(op.result):
            own, traced = known[op.result], _traced(op, [known[value] for value in op.operands])
            for at, bit in enumerate(traced[: len(own)]):
                if bit is not None and len(bit) <= _MOST_TERMS:
                    own[at] = bit
    return known


def _moves_bits(value: Value) -> bool:
    op = value.op
    if not isinstance(op, Apply):
        return False
    on_integers = value.type.is_integer and all(each.type.is_integer or each.type is BOOL for each in op.operands)
    return op.function in BIT_TRICKS or (on_integers and op.function in _BITWISE)


def _own_bits(value: Value) -> list[Bit]:
    width = 1 if value.type is BOOL else 8 * value.type.size
    if isinstance(value, Const) and value.value == value.value:  # a NaN's payload is not kept
        number = int.from_bytes(to_bytes(value.value, value.type), "little")
        return [ONE if number >> at & 1 else ZERO for at in range(width)]
    return [frozenset([BitTerm(value, at)]) for at in range(width)]


def _traced(op: Apply, operands: list[list[Bit]]) -> list[Bit | None]:
    """It may give too many bits, or too few. None is one that is not understood."""
    function, bits, width = op.function, operands[0], 8 * op.result.type.size
    if function in ("bitcast", "pack"):
        return [bit for part in operands for bit in part]
    extended: list[Bit | None] = [*bits, *[bits[-1] if op.operands[0].type.is_signed else ZERO] * width]
    if function == "cast":
        return extended
    if function == "not":
        return [bit ^ ONE for bit in bits]
    if function == "add":
        return _sum(*operands)
    if function in _OF_TWO_BITS:
        return list(map(_OF_TWO_BITS[function], *operands[-2:]))
    last = op.operands[-1]
    if not isinstance(last, Const) or (number := int(last.value)) < 0:
        return []
    if function == "part":
        return [*bits[number * width :]]
    if function == "__byte_perm":
        picks, pool = [number >> 4 * at & 15 for at in range(4)], [*bits, *operands[1]]
        return [pool[8 * pick + at] if pick < 8 else None for pick in picks for at in range(8)]
    if function == "mul":
        return [*[ZERO] * (number.bit_length() - 1), *bits] if number.bit_count() == 1 else []
    if number >= width:
        return []
    return [*[ZERO] * number, *bits] if function == "shl" else extended[number:]


def _sum(a: list[Bit], b: list[Bit]) -> list[Bit | None]:
    """Up to the first bit that may carry."""
    bits: list[Bit | None] = []
    for left, right in zip(a, b, strict=True):
        bits.append(left ^ right)
        if left and right:
            break
    return bits


def _absorbing(absorbs: Bit) -> Callable[[Bit, Bit], Bit | None]:
    def combine(a: Bit, b: Bit) -> Bit | None:
        if absorbs in (a, b):
            return absorbs
        return a if b in (a, absorbs ^ ONE) else b if a == absorbs ^ ONE else None

    return combine


_OF_TWO_BITS: dict[str, Callable[[Bit, Bit], Bit | None]] = {
    "and": _absorbing(ZERO),
    "or": _absorbing(ONE),
    "xor": lambda a, b: a ^ b,
    "select": lambda a, b: a if a == b else None,
}

"""Writes as operations on floats the shifts and masks that have a derivative. Pointers must be resolved.

Each bit of a float that is made from integers is traced to where it came from. If they are another float's, in order,
that is a move, a change of sign or a widened bfloat16, however it was spelled. Any other bit trick stays as it is.
No bit changes, but for the payload of a NaN that is negated.

    as_float(as_uint(x) ^ flip << 31)   ->   flip & 1 ? -x : x
    as_float(pair & 0xffff0000)         ->   float(high_bfloat16(pair))
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.bit_origins import ONE, ZERO, Bit, BitTerm, bit_origins
from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.analysis.moves import before_casts, passes_on
from retrograde.compiler.passes.bits import is_computed
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, Const, Op, Region, Space, Value, const, regions_in, substitute
from retrograde.ir.numbers import from_bytes
from retrograde.ir.ops import BIT_TRICKS, Apply, Load, Shuffle
from retrograde.ir.types import BF16, BOOL, F32, F64, I32, UNSIGNED, Scalar, computed_as


class _BitField(NamedTuple):
    """The part of `source` at `position`, counted in parts of its own size."""

    source: Value
    position: int

    def read(self, b: Builder, type: Scalar) -> Value:
        if self.source.type.size > type.size:
            return b.apply("part", self.source, const(I32, self.position), type=type)
        return self.source if self.source.type is type else b.apply("bitcast", self.source, type=type)


def recognise_bit_idioms(body: Region) -> bool:
    """Says whether it changed anything, which may show more once simplified."""
    made = [op for op in body.find(Apply) if op.function in BIT_TRICKS and op.result.type.is_float]
    if not made:
        return False
    origins, tricks, given = bit_origins(body, [op.result for op in made]), set(made), _callers_integers(body)

    def rule(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Apply) or op not in tricks:
            return None
        bits = origins[op.result]
        found = None if any(term.value in given for bit in bits[:-1] for term in bit) else _as_floats(b, op, bits)
        return [found] if found else None

    # Two loads of one float must be one value, for its halves to be seen to belong together.
    return rewrite(rule, body) or _shuffle_doubles_whole(body, made) or simplify(body, resolved=True)


def _callers_integers(body: Region) -> set[Value]:
    """Those read from global arrays, and their copies. They stay integers unless a call says that they are floats."""
    copies: dict[Value, list[Value]] = defaultdict(list)
    for op in body.walk():
        for value, sources in [*merges(op), *((result, passes_on(op)) for result in op.results)]:
            for source in sources:
                copies[source].append(value)
    loads = [op.result for op in body.find(Load) if op.type.is_integer and op.buffer.space is Space.GLOBAL]
    return reachable(loads, copies.__getitem__)


def _as_floats(b: Builder, op: Apply, bits: list[Bit]) -> Value | None:
    type, width = op.result.type, len(bits)
    if whole := _field(bits, width):
        return None if whole.source is op.operands[0] else whole.read(b, type)
    if (magnitude := _field(bits[:-1], width)) and magnitude.source.type.is_float:
        own_sign = BitTerm(magnitude.source, (magnitude.position + 1) * width - 1)
        return _negated_if(b, bits[-1] ^ {own_sign}, magnitude.read(b, type))
    if bits[-1] not in (ZERO, ONE) and all(bit in (ZERO, ONE) for bit in bits[:-1]):
        number = sum(1 << at for at, bit in enumerate(bits[:-1]) if bit)
        size = from_bytes(number.to_bytes(type.size, "little"), type)
        return None if math.isnan(size) else _negated_if(b, bits[-1], const(type, size))
    low, high = (_field(half, width // 2) for half in (bits[: width // 2], bits[width // 2 :]))
    if type is F32 and high and not any(bits[:16]):
        return b.cast(high.read(b, BF16), F32)
    if low and high and op.function != "pack":
        half = UNSIGNED[type.size // 2]
        return b.apply("pack", low.read(b, half), high.read(b, half), type=type)
    return None


def _field(bits: Sequence[Bit], width: int) -> _BitField | None:
    """The aligned part of `width` bits that starts with these, unless integer arithmetic made it."""
    if len(bits[0]) != 1:
        return None
    ((source, start),) = bits[0]
    if start % width or isinstance(source, Const) or (source.type.is_integer and is_computed(source)):
        return None
    in_order = all(bit == {BitTerm(source, start + at)} for at, bit in enumerate(bits))
    return _BitField(source, start // width) if in_order else None


def _negated_if(b: Builder, bit: Bit, value: Value) -> Value:
    """Not `fabs` or `copysign`, which have no slope at 0: a sign that is cleared is often put back later."""
    condition: Value = FALSE
    for source, position in sorted(bit, key=lambda term: (term.value.serial, term.position)):
        if source.type is not BOOL:
            word = _BitField(source, 0).read(b, UNSIGNED[source.type.size])
            source = b.apply("ne", b.apply("and", word, 1 << position), 0)
        condition = source if condition is FALSE else b.apply("ne", condition, source)
    negated = b.cast(b.apply("neg", b.cast(value, computed_as(value.type))), value.type)
    return b.apply("select", condition, negated, value)


def _shuffle_doubles_whole(body: Region, made: list[Apply]) -> bool:
    """`pack(shuffle(low), shuffle(high))` is `shuffle(pack(low, high))`, made where the later half was shuffled."""
    regions = {op: region for region in regions_in(body) for op in region.ops if isinstance(op, Shuffle)}
    replaced: dict[Value, Value] = {}
    for op in made:
        if op.function != "pack" or op.result.type is not F64 or len(op.operands) != 2:
            continue
        low, high = (before_casts(value).op for value in op.operands)
        if not (isinstance(low, Shuffle) and isinstance(high, Shuffle) and regions[low] is regions[high]):
            continue
        if (low.mode, low.operands[0], *low.operands[2:]) != (high.mode, high.operands[0], *high.operands[2:]):
            continue
        b, ops = Builder(span=low.span), regions[low].ops
        whole = b.apply("pack", *(_BitField(half.operands[1], 0).read(b, I32) for half in (low, high)), type=F64)
        replaced[op.result] = b.add(Shuffle(low.mode, low.operands[0], whole, *low.operands[2:])).result
        after = max(ops.index(low), ops.index(high)) + 1
        ops[after:after] = b.region.ops
    substitute(body, replaced)
    return bool(replaced)

"""Finds the accesses that this launch's sizes and addresses allow to be 8 or 16 bytes wide.

a = x[2 * i];  b = x[2 * i + 1];     ->     the same, each marked as half of an aligned 8 bytes
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.context import Context
from retrograde.ir.core import Buffer, Region, Space, Tape, regions_in
from retrograde.ir.ops import Access, Wide

WIDEST = 16


def divisible(polynomial: Polynomial, by: int, context: Context) -> bool:
    """Whether each term but the constant one is a multiple of `by`."""
    return all(
        not atoms or factor % by == 0 or any(context.divides(by, a) for a in atoms) for atoms, factor in polynomial
    )


def _is_opaque_to_the_compiler(buffer: Buffer) -> bool:
    """It joins accesses by itself only where it places the array."""
    is_carved = buffer.space is Space.SHARED and buffer.size is None
    return is_carved or (buffer.space is Space.GLOBAL and not isinstance(buffer, Tape))


def mark_wide(body: Region, context: Context) -> None:
    if not context.request.aligned or not context.allows("vectorise"):
        return
    polynomials = Polynomials()
    for region in regions_in(body):
        runs: dict[object, list[Access]] = defaultdict(list)
        for op in region.ops:
            if isinstance(op, Access) and _is_opaque_to_the_compiler(op.buffer):
                index = polynomials.of(op.index)
                runs[type(op), op.buffer, op.type, index - index.constant] += [] if op.wide else [op]
        for ops in (ops for ops in runs.values() if len(ops) > 1):
            offsets, size = {polynomials.of(op.index).constant for op in ops}, ops[0].type.size
            for length in (length for length in (8, 4, 2) if 4 <= length * size <= WIDEST):
                whole = {at for at in offsets if offsets.issuperset(range(at - at % length, at - at % length + length))}
                if whole and divisible(polynomials.of(ops[0].index), length, context):
                    if step := context.offer("vectorise", ops[0]):
                        context.take(step, size=length * size)
                        for op in ops:
                            offset = polynomials.of(op.index).constant
                            op.wide = Wide(length * size, offset % length * size) if offset in whole else None
                    break

"""An asynchronous copy may finish at any time before it is waited for, so it is made at once."""

from __future__ import annotations

from retrograde.frontend.lower.memory import MemoryBuilder
from retrograde.ir.core import Value
from retrograde.ir.ops import Opaque
from retrograde.ir.types import U8, U32, ArrayType, Field, Scalar, StructType

SIZES = (4, 8, 16)


def aligned_array(element: Scalar, length: int) -> StructType:
    """One that moves in a single access."""
    size = element.size * length
    return StructType("", size, size, (Field("", 0, ArrayType(element, length)),))


def copy_async(b: MemoryBuilder, target: Value, source: Value, size: int, present: Value, unit: Scalar | None) -> None:
    """Copies `present` bytes, and fills up to `size` with zeros. Less than all moves as the source's `unit`, if any."""
    words, unit = aligned_array(U32, size // U32.size), unit or U8
    is_whole = b.apply("eq", present, size)
    with b.when(is_whole):
        b.copy(target, source, words)
    with b.when(b.apply("not", is_whole)):
        b.zero(target, words)
    with b.when(b.all([b.apply("not", is_whole), b.apply("ne", present, 0)])):
        with b.when(b.apply("ne", b.apply("rem", present, unit.size), 0)):
            b.add(Opaque("a copy of part of an element", "rg::trap();", [], [], "report"))
        with b.count(b.apply("div", present, unit.size)) as index:
            b.copy(b.element(target, index, unit.size), b.element(source, index, unit.size), unit)

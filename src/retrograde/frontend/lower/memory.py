"""Emits what objects in memory need: addresses, copies and fills, leaf by leaf."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from retrograde.frontend.clang.layout import count_leaves
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import Buffer, Const, Function, Space, Value, const
from retrograde.ir.ops import Access, Alloc, Call, Load, Offset, Store, While, Wide
from retrograde.ir.types import (
    I32,
    POINTER,
    U8,
    ArrayType,
    CType,
    Leaf,
    PointerType,
    Scalar,
    StructType,
    leaves,
    size_of,
    sole_scalar,
)

MAX_UNROLLED_LEAVES = 64
_WIDEST_ACCESS = 16


def held_as(leaf: Leaf) -> Scalar:
    return POINTER if isinstance(leaf.type, PointerType) else leaf.type


def alignment_of(ctype: CType) -> int:
    if isinstance(ctype, ArrayType):
        return alignment_of(ctype.element)
    return ctype.alignment if isinstance(ctype, StructType) else size_of(ctype)


def new_buffer(name: str, space: Space, ctype: CType, alignment: int = 1) -> Buffer:
    labelled = isinstance(ctype, StructType) and count_leaves(ctype) <= MAX_UNROLLED_LEAVES
    labels = {leaf.offset: leaf.path for leaf in leaves(ctype)} if labelled else None
    element = sole_scalar(ctype) if count_leaves(ctype) else U8
    buffer = Buffer(name, space, element, size_of(ctype), alignment=max(alignment, alignment_of(ctype)), labels=labels)
    buffer.layout = ctype
    return buffer


class MemoryBuilder(Builder):
    def allocate(self, name: str, ctype: CType, alignment: int = 1) -> Buffer:
        return self.add(Alloc(new_buffer(name, Space.LOCAL, ctype, alignment))).buffer

    def call(self, function: Function, arguments: Sequence[Value]) -> list[Value]:
        return self.add(Call(function, arguments, [value.type for value in function.body.yields])).results

    def element(self, address: Value, index: Value, stride: int) -> Value:
        if isinstance(index, Const) and index.value == 0:
            return address
        return self.add(Offset(address, index, stride)).result

    def offset(self, address: Value, offset: int) -> Value:
        return self.element(address, const(I32, offset), 1)

    @contextmanager
    def count(self, stop: Value, start: int = 0) -> Iterator[Value]:
        """`for (i = start; i < stop; ++i)`. Gives `i`."""
        counter = self.cell("i", const(stop.type, start))
        with self.inside() as test:
            test.yields = [self.apply("lt", self.load(counter, stop.type), stop)]
        with self.inside() as body:
            yield self.load(counter, stop.type)
            self.store(counter, self.apply("add", self.load(counter, stop.type), 1))
        self.add(While(test, body))

    def load_leaves(self, address: Value, ctype: CType, volatile: bool = False, hint: str = "") -> list[Value]:
        loads = [Load(self.offset(address, leaf.offset), ZERO, held_as(leaf)) for leaf in leaves(ctype)]
        self._add_accesses(loads, address, ctype, volatile, hint)
        return [load.result for load in loads]

    def store_leaves(
        self, address: Value, ctype: CType, values: Sequence[Value], volatile: bool = False, hint: str = ""
    ) -> None:
        pairs = zip(leaves(ctype), values, strict=True)
        stores = [Store(self.offset(address, leaf.offset), ZERO, value) for leaf, value in pairs]
        self._add_accesses(stores, address, ctype, volatile, hint)

    def _add_accesses(
        self, accesses: Sequence[Access], address: Value, ctype: CType, volatile: bool, hint: str
    ) -> None:
        is_local = isinstance(address, Buffer) and address.space is Space.LOCAL
        width = min(alignment_of(ctype), _WIDEST_ACCESS)
        for access, leaf in zip(accesses, leaves(ctype), strict=True):
            access.volatile, access.hint = volatile, hint
            if width > access.type.size and width >= 4 and len(accesses) > 1 and not (volatile or is_local):
                access.wide = Wide(width, leaf.offset % width)
            self.add(access)

    def copy(self, target: Value, source: Value, ctype: CType, volatile: tuple[bool, bool] = (False, False)) -> None:
        """`volatile` is the target's and the source's."""
        for (to, start), part in self._pieces([target, source], ctype):
            self.store_leaves(to, part, self.load_leaves(start, part, volatile[1]), volatile[0])

    def zero(self, address: Value, ctype: CType) -> None:
        for (to,), part in self._pieces([address], ctype):
            self.store_leaves(to, part, [const(held_as(leaf), 0) for leaf in leaves(part)])

    def _pieces(self, addresses: list[Value], ctype: CType) -> Iterator[tuple[list[Value], CType]]:
        """Parts that are small enough to unroll. While one of a large array is out, the builder is in a loop."""
        if count_leaves(ctype) <= MAX_UNROLLED_LEAVES:
            yield addresses, ctype
        elif isinstance(ctype, ArrayType):
            with self.count(const(I32, ctype.length)) as index:
                stride = size_of(ctype.element)
                yield from self._pieces([self.element(address, index, stride) for address in addresses], ctype.element)
        elif isinstance(ctype, StructType):
            for field in ctype.fields:
                yield from self._pieces([self.offset(address, field.offset) for address in addresses], field.type)

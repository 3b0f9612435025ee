"""Turns local variables, and structs and arrays that are only indexed by literals, into values. There may be no jumps.

Of a struct that stays in memory, as an array within it has a varying index, the pointers still become values.

float a[1]; a[0] = x; if (c) a[0] = y; f(a[0]);   ->   a = if (c) { yield y } else { yield x }; f(a);
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from retrograde.compiler.passes.bits import join, split
from retrograde.ir.builder import Builder
from retrograde.ir.core import AdjointOf, Buffer, Const, Op, Region, Space, Value, const, regions_in
from retrograde.ir.ops import Alloc, Custom, If, Load, Loop, Offset, Store
from retrograde.ir.types import POINTER, UNSIGNED, Scalar


class Location(NamedTuple):
    buffer: Buffer
    offset: int
    type: Scalar

    @property
    def name(self) -> str:
        buffer = self.buffer
        if not buffer.name or buffer.size == self.type.size:
            return buffer.name
        label = buffer.labels.get(self.offset, str(self.offset // self.type.size))
        return label if label.startswith(buffer.name + ".") else f"{buffer.name}_{label}"


def promote(region: Region) -> None:
    # Each round may uncover more: a variable whose address was only held in another.
    while any(op.buffer.space is Space.LOCAL for op in region.find(Alloc)):
        promoter = _Promoter(region)
        if not (promoter.buffers or promoter.pieces):
            return
        promoter.rewrite(region, {})


def _partition(uses: set[Location]) -> dict[Location, list[Location]] | None:
    """For each way in which one buffer is accessed, the slots that hold it. A union's members share slots."""
    clusters: list[list[Location]] = []
    end = 0
    for use in sorted(uses, key=lambda use: (use.offset, -use.type.size, use.type.name)):
        if not clusters or use.offset >= end:
            clusters.append([])
        clusters[-1].append(use)
        end = max(end, use.offset + use.type.size)
    pieces: dict[Location, list[Location]] = {}
    for cluster in clusters:
        types = [use.type for use in cluster]
        size = min(type.size for type in types)
        if len(cluster) > 1 and (POINTER in types or any(use.offset % size for use in cluster)):
            return None
        floats = [type for type in types if type.size == size and type.is_float]
        piece = types[0] if len(cluster) == 1 else floats[0] if floats else UNSIGNED[size]
        for use in cluster:
            pieces[use] = [Location(use.buffer, use.offset + at, piece) for at in range(0, use.type.size, size)]
    return pieces


class _Promoter:
    def __init__(self, region: Region) -> None:
        self.b = Builder()
        self.replaced: dict[Value, Value] = {}
        self.addresses: dict[Value, tuple[Buffer, int]] = {}
        self.accesses: dict[Op, Location] = {}
        self.indexed: dict[Value, Buffer] = {}  # addresses at places that are not known
        escaped, in_memory = self.survey(region)
        uses: dict[Buffer, set[Location]] = {buffer: set() for buffer, _ in self.addresses.values()}
        for use in self.accesses.values():
            uses[use.buffer].add(use)
        self.pieces: dict[Location, list[Location]] = {}
        self.buffers: set[Buffer] = set()
        pointers = {use for op, use in self.accesses.items() if op.writes and use.type is POINTER}
        for buffer in uses.keys() - escaped:
            pieces = _partition(uses[buffer])
            if pieces is not None and buffer in in_memory:
                self.pieces |= {use: slots for use, slots in pieces.items() if use in pointers}
            elif pieces is not None:
                self.pieces |= pieces
                self.buffers.add(buffer)
        self.stored = {op: self.pieces.get(use, []) for op, use in self.accesses.items() if op.writes}
        for op in reversed(region.walk()):
            if op.regions:
                self.stored[op] = self.stored_in(op)

    def survey(self, region: Region) -> tuple[set[Buffer], set[Buffer]]:
        """Finds the accesses at known places. Gives the buffers that escape, and those with numbers at other places."""
        in_memory: set[Buffer] = set()
        other_uses = [value for inner in regions_in(region) for value in inner.yields]
        for op in region.walk():
            operands = op.operands
            if isinstance(op, Alloc) and op.buffer.space is Space.LOCAL:
                self.addresses[op.buffer] = (op.buffer, 0)
            elif operands and operands[0] in self.addresses and isinstance(op, Offset | Load | Store):
                (buffer, offset), index = self.addresses[operands[0]], operands[1]
                if isinstance(index, Const):
                    operands = operands[2:]
                    if isinstance(op, Offset):
                        self.addresses[op.result] = (buffer, offset + int(index.value) * op.stride)
                    else:
                        self.accesses[op] = Location(buffer, offset + int(index.value) * op.type.size, op.type)
            if operands is op.operands and isinstance(op, Offset | Load | Store) and (whole := self.of(operands[0])):
                in_memory.add(whole)
                if isinstance(op, Offset):
                    self.indexed[op.result] = whole
                operands = operands if isinstance(op, Load | Store) and op.type is POINTER else operands[2:]
            other_uses += operands
        # What a call with a custom derivative stores to keeps its adjoint, unless that derivative changes it.
        for custom in region.find(Custom):
            own = {op.buffer for op in custom.regions[0].find(Alloc)}
            slots = [self.accesses[op] for op in custom.regions[0].find(Store) if op in self.accesses]
            other_uses += [s.buffer for s in slots if s.buffer not in own and (s.type.is_float or custom.pushes)]
        other_uses += [value.primal for value in other_uses if isinstance(value, AdjointOf)]
        escaping = (self.addresses.keys() | self.indexed.keys()).intersection(other_uses)
        return {*filter(None, map(self.of, escaping))}, in_memory

    def of(self, address: Value) -> Buffer | None:
        return self.addresses[address][0] if address in self.addresses else self.indexed.get(address)

    def stored_in(self, op: Op) -> list[Location]:
        """The slots from outside that its regions store to. Those of the operations within it must be known."""
        inside = [inner for region in op.regions for inner in region.ops]
        own = {inner.buffer for inner in inside if isinstance(inner, Alloc)}
        slots: dict[Buffer, dict[Location, None]] = defaultdict(dict)
        for slot in (slot for inner in inside for slot in self.stored.get(inner, ())):
            slots[slot.buffer][slot] = None
        return [slot for buffer, group in slots.items() if buffer not in own for slot in group]

    def rewrite(self, region: Region, held: dict[Location, Value]) -> None:
        ops, region.ops = region.ops, []
        with self.b.inside(region):
            for op in ops:
                self.b.span = op.span
                op.operands = [self.replaced.get(value, value) for value in op.operands]
                if self.accesses.get(op) in self.pieces:
                    self.access(op, held)
                elif not (op.results and self.addresses.get(op.result, (None,))[0] in self.buffers):
                    self.b.add(op)
                    if op.regions:
                        self.structure(op, held)
        region.yields = [self.replaced.get(value, value) for value in region.yields]

    def access(self, op: Op, held: dict[Location, Value]) -> None:
        pieces = self.pieces[self.accesses[op]]
        if isinstance(op, Store):
            for slot, value in zip(pieces, split(self.b, op.value, pieces[0].type), strict=True):
                held[slot] = value
                if not value.name and not isinstance(value, Const):
                    value.name = slot.name
        else:
            self.replaced[op.result] = join(self.b, [_read(held, slot) for slot in pieces], op.result.type)

    def structure(self, op: Op, held: dict[Location, Value]) -> None:
        slots = self.stored[op]
        before = {slot: _read(held, slot) for slot in slots}
        if isinstance(op, Loop):
            params = [Value(slot.type, slot.name) for slot in slots]
            held.update(zip(slots, params, strict=True))
            self.rewrite(op.body, held)
            for slot, param in zip(slots, params, strict=True):
                held[slot] = op.carry(before[slot], param, held[slot])
            return
        for position, region in enumerate(op.regions):
            self.rewrite(region, held)
            if isinstance(op, If) or (isinstance(op, Custom) and position == 0):
                region.yields += [_read(held, slot) for slot in slots]
            held.update(before)
        if isinstance(op, If | Custom):
            held.update({slot: op.add_result(slot.type, slot.name) for slot in slots})


def _read(held: dict[Location, Value], slot: Location) -> Value:
    """A variable that was never set reads as zero."""
    return held.get(slot) or const(slot.type, 0)

"""Tags floats at run time with the integer of their origin (see `analysis/provenance.py`), or with `NONE`.

A tag moves just as its float does, so it is right whichever slots a tile's fill skips:

    tile[t] = on[j] ? x[j] : 0;         tile_tags[t] = on[j] ? j : NONE;
    xj = __shfl_sync(mask, tile[k], l); xj_tag = __shfl_sync(mask, tile_tags[k], l);
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from retrograde.compiler.analysis.flow import breadth_first
from retrograde.compiler.analysis.provenance import Column, Origin, Provenance, as_choice, width_for
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.builder import ZERO, Builder, rebuild
from retrograde.ir.core import Buffer, Op, Region, Space, Value, const, regions_in, remove, substitute
from retrograde.ir.launch import Launch, linear_index, volume
from retrograde.ir.ops import Access, Alloc, If, Load, Loop, Shuffle, Store
from retrograde.ir.types import I32, I64

NONE: Value = const(I32, I32.lowest)


class TagBuffer(Buffer):
    """A tag for each row of one column of `primal`."""

    takes_any_writer = True  # threads that store one value each give it their own tag

    def __init__(self, column: Column) -> None:
        self.primal, self.row_bytes = column.buffer, column.stride * column.type.size
        size = self.primal.size and -(-self.primal.size // self.row_bytes) * I32.size
        super().__init__(f"{self.primal.name}_tags", self.primal.space, I32, size, alignment=I32.size)


def _below(b: Builder, number: Value, limit: int, tag: Value) -> Value:
    """What a tag cannot hold has none, as wrapping round could confuse two elements."""
    fits = b.apply("and", b.apply("le", 0, number), b.apply("le", number, limit - 1))
    return b.apply("select", fits, tag, NONE)


class Tags:
    """Computes the tags of the `wanted` values. `insert` adds that code to the launch."""

    def __init__(self, launch: Launch, provenance: Provenance, wanted: Iterable[tuple[Value, Origin]]) -> None:
        self.launch, self.provenance = launch, provenance
        self.start = Builder()
        self.after: dict[Op, list[Op]] = {}
        self.tags: dict[tuple[Value, Origin], Value] = {}
        self.origins: dict[Value, list[Origin]] = defaultdict(list)
        self.held: dict[Column, list[Origin]] = defaultdict(list)
        for value, origin in breadth_first(wanted, lambda node: provenance.needs(*node)):
            self.origins[value].append(origin)
            if isinstance(load := value.op, Load) and provenance.sources(value):
                held = self.held[provenance.column(load)]
                if origin not in held:
                    held.append(origin)
        self.buffers = {column: TagBuffer(column) for column in self.held}
        self.region(launch.body)

    def of(self, value: Value, origin: Origin) -> Value:
        return self.tags.get((value, origin), NONE)

    def insert(self) -> None:
        launch = self.launch
        for b, op in rebuild(launch.body):
            b.region.ops += [op, *self.after.get(op, ())]
        for buffer in self.buffers.values():
            if buffer.space is Space.LOCAL:
                self.start.add(Alloc(buffer))
            else:
                launch.blocks.body.ops.insert(-1, Alloc(buffer, None if buffer.size else launch.shared_bytes))
        launch.body.ops[:0] = self.start.region.ops

    def region(self, region: Region) -> None:
        for op in region.ops:
            b = Builder(span=op.span)
            if isinstance(op, Loop):
                self.loop(op)
            elif isinstance(op, If):
                self.branch(op)
            else:
                if isinstance(op, Access) and op.writes:
                    self.write(b, op)
                for result in op.results:
                    for origin in self.origins.get(result, ()):
                        self.tags[result, origin] = self.tag(b, result, origin)
            self.after[op] = b.region.ops

    def branch(self, op: If) -> None:
        for arm in op.regions:
            self.region(arm)
        for position, result in enumerate(list(op.results)):
            for origin in self.origins.get(result, ()):
                for arm in op.regions:
                    arm.yields.append(self.of(arm.yields[position], origin))
                self.tags[result, origin] = op.add_result(I32, _name(result))

    def loop(self, op: Loop) -> None:
        origins = self.origins
        rows = [(row, each) for row in op.carried() for each in dict.fromkeys(origins[row.param] + origins[row.result])]
        for row, origin in rows:
            self.tags[row.param, origin] = Value(I32, _name(row.param))
        self.region(op.body)
        for row, origin in rows:
            self.tags[row.result, origin] = op.carry(*(self.of(value, origin) for value in row[:3]))

    def tag(self, b: Builder, value: Value, origin: Origin) -> Value:
        op, sources = value.op, self.provenance.sources(value)
        if not sources:
            return self.first_tag(b, value, origin)
        if isinstance(op, Load):
            return self.read(b, op, origin)
        tags = [self.of(source, origin) for source in sources]
        if isinstance(op, Shuffle):
            return b.add(Shuffle(op.mode, op.operands[0], tags[0], *op.operands[2:])).result
        choice = as_choice(value)
        return b.apply("select", choice[0], *tags) if choice else tags[0]

    def first_tag(self, b: Builder, original: Value, origin: Origin) -> Value:
        if isinstance(origin, Column):
            load = original.op
            assert isinstance(load, Load)
            polynomial = self.provenance.row(load)
            row = polynomial.build(b, width_for(polynomial, load))
            return row if row.type is I32 else _below(b, row, I32.highest, b.cast(row, I32))
        if isinstance(origin, Value):
            return self.thread_and_iteration(b, original)
        tag, *others = (self.of(*part) for part in self.provenance.needs(original, origin))
        for other in others:
            tag = b.apply("select", b.apply("eq", tag, other), tag, NONE)
        return tag

    def thread_and_iteration(self, b: Builder, value: Value) -> Value:
        launch, places = self.launch, self.provenance.places
        together = launch.shared or any(op.collective for op in places.order)
        thread = b.cast(linear_index(b, launch.thread_index, launch.block), I32) if together else ZERO
        if not places.loops(self.provenance.maker[value]):
            return thread
        cell = self.start.cell("iteration", ZERO)
        iteration = b.load(cell, I32)
        b.store(cell, b.apply("add", iteration, 1))
        threads = b.cast(volume(b, launch.block), I64) if together else const(I64, 1)
        number = b.apply("add", b.apply("mul", b.cast(iteration, I64), threads), b.cast(thread, I64))
        return _below(b, number, I32.highest, b.cast(number, I32))

    # Where one column holds floats of several origins, a stored tag's low bits say which.

    def read(self, b: Builder, load: Load, origin: Origin) -> Value:
        column = self.provenance.column(load)
        held, tag = self.held[column], b.load(self.buffers[column], I32, self.provenance.row(load).build(b, I32))
        tag.name, bits = _name(load.result), (len(held) - 1).bit_length()
        if not bits:
            return tag
        matches = b.apply("eq", b.apply("and", tag, I32.lowest + 2**bits - 1), held.index(origin))
        return b.apply("select", matches, b.apply("shr", tag, bits), NONE)

    def write(self, b: Builder, op: Access) -> None:
        for column, held in self.held.items():
            if column.buffer is not op.buffer or op not in self.provenance.writes_to(column):
                continue
            stored, bits = NONE, (len(held) - 1).bit_length()
            is_plain = isinstance(op, Store) and op.type is column.type
            for number, origin in enumerate(held):
                tag = self.of(op.value, origin) if is_plain else NONE
                if not bits:
                    stored = tag
                elif tag is not NONE:
                    fits = b.apply("eq", b.apply("shr", tag, 31 - bits), 0)
                    stored = b.apply("select", fits, b.apply("or", b.apply("shl", tag, bits), number), stored)
            row = self.provenance.row(op).build(b, I32)
            wider, narrower = op.type.size // column.type.size, column.type.size // op.type.size
            first = b.apply("mul", row, wider) if wider else b.apply("div", row, narrower)
            for part in range(wider or 1):
                b.store(self.buffers[column], stored, b.apply("add", first, part))


def _name(value: Value) -> str:
    return value.name and f"{value.name}_tag"


def share_tags(body: Region) -> None:
    """A body's x, y and z mostly move together, so that one buffer of tags, or one shuffle, serves all three."""
    while True:
        simplify(body, distinct_buffers=True)
        stores: dict[TagBuffer, dict[Op, object]] = defaultdict(dict)
        first: dict[object, Value] = {}
        shared: dict[Value, Value] = {}
        for region in regions_in(body):
            stretch = 0  # within one, no other thread and no load can tell which store came first
            for op in region.ops:
                tags = op.buffer if isinstance(op, Access) and isinstance(op.buffer, TagBuffer) else None
                if tags and isinstance(op, Store):
                    stores[tags][op] = region, stretch, op.index, op.value
                elif tags or op.collective or op.regions:
                    stretch += 1
                if isinstance(op, Shuffle) and op.result.type is I32:
                    shared[op.result] = first.setdefault((region, op.mode, *op.operands), op.result)
        for tags, alike in stores.items():
            shared[tags] = first.setdefault((tags.size, tags.row_bytes, tags.space, *alike.values()), tags)
        shared = {value: same for value, same in shared.items() if value is not same}
        if not shared:
            return
        remove(body, {op for tags in stores.keys() & shared.keys() for op in stores[tags]})
        substitute(body, shared)
        prune(body, lambda buffer: True)

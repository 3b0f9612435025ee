"""For a while, has each load from a row that the kernel filled compute its element again, so that it can be traced.

for (j) row[j] = dot(q, k[j]);  barrier;  for (j) sum += row[j] * v[j];   ->   for (j) sum += dot(q, k[j]) * v[j];
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import cooperates, written_in
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.analysis.sweeps import Sweeps, Writer
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Const, Op, Region, Space, Value, free_in, region_of, remove, substitute, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop
from retrograde.ir.types import F32, F64

_MOST_OPERATIONS = 400  # for one element


class SeenThrough:
    """`recomputed` has the operations that stand in for loads, until `restore`."""

    def __init__(self, launch: Launch, oracle: Oracle) -> None:
        self.body, self.sources, self.recomputed = launch.body, dict[Load, Region](), set[Op]()
        self.hoisted = _load_statistics_early(self.body)
        for load, value in self.hoisted.items():
            self.replace(load, _ending_in(Builder(), value))
        sweeps = Sweeps(launch, oracle)
        loads = [op for op in self.body.find(Load) if op.type.is_float and not op.is_fresh]
        for load, writer in [(load, writer) for load in loads if (writer := sweeps.writer(load))]:
            if source := _recomputed(writer, sweeps):
                self.replace(load, source)
                self.recomputed.update(source.ops)

    def replace(self, load: Load, source: Region) -> None:
        self.sources[load] = source
        self.exchange([load], load.result, source.ops, source.yields[0])

    def restore(self, but_for_maxima: bool) -> None:
        """A maximum's candidates may keep their own slopes, so that the row is not active for their sake alone."""
        users = [op for op in self.body.walk() if not isinstance(op, Apply) or not _chooses(op)]
        computed_with = {value for op in users for value in op.operands}
        for load, source in self.sources.items():
            b, element, result = Builder(Region(ops=[load])), source.yields[0], load.result
            is_candidate = element not in computed_with and load not in self.hoisted
            if but_for_maxima and is_candidate and load.type in (F32, F64):  # 16-bit floats take no `with_slope`
                b.region.ops += source.ops[:-1]
                result = b.apply("with_slope", result, source.ops[-1].operands[0])
            self.exchange(source.ops, element, b.region.ops, result)
        used = set(used_in(self.body.ops))
        remove(self.body, {value.op for value in self.hoisted.values() if value.op and value not in used})

    def exchange(self, old: list[Op], result: Value, new: list[Op], replacement: Value) -> None:
        ops = region_of(old[0], self.body).ops
        at = ops.index(old[0])
        ops[at : at + len(old)] = new
        substitute(self.body, {result: replacement})


def _chooses(op: Apply) -> bool:
    return op.function in ("lt", "le", "select") or rule_name(op.function) == "fmax"


def _load_statistics_early(body: Region) -> dict[Load, Value]:
    """Loads each shared scalar that a loop only reads, such as a row's maximum, before the outermost such loop too."""
    hoisted: dict[Load, Value] = {}
    for b, op in rebuild(body):
        if isinstance(op, Loop) and not cooperates(op):
            changing, early = written_in([op]), dict[object, Value]()
            for load in op.body.find(Load):
                is_scalar = load.buffer.space is Space.SHARED and isinstance(load.index, Const) and load.type.is_float
                if is_scalar and load.buffer not in changing and not load.is_fresh and load not in hoisted:
                    key = load.buffer, load.type, load.index
                    hoisted[load] = early[key] = early.get(key) or b.add(load.clone({})).result
        b.add(op)
    return hoisted


def _ending_in(b: Builder, value: Value) -> Region:
    """Its result is a value of its own, so that the load's can take its place again."""
    b.region.yields = [b.add(Apply("cast", [value], value.type)).result]
    return b.region


def _recomputed(writer: Writer, sweeps: Sweeps) -> Region | None:
    b, copies = Builder(span=writer.store.span), dict[Value, Value]()

    def is_simple(op: Op) -> bool:
        if isinstance(op, Loop):
            return not op.body.find(Loop)
        return isinstance(op, Apply | If) or (isinstance(op, Load) and op.buffer not in sweeps.writes)

    def copy(value: Value) -> bool:
        if value in copies or writer.shares(value):
            return True
        if writer.variable and value.type.is_integer and sweeps.of(value) == writer.variable:
            copies[value] = writer.place.build(b, value.type)
            return True
        op = value.op
        if not op or not all(map(is_simple, op.walk())) or not all(map(copy, free_in([op]))):
            return False
        b.add(op.clone(copies))
        return len(b.region.walk()) <= _MOST_OPERATIONS

    stored = writer.store.value
    return _ending_in(b, copies.get(stored, stored)) if copy(stored) else None

"""Folds literals, shares equal computations, and removes branches and carried values that decide nothing.

It takes any IR without jumps, and changes no float's rounding. What it leaves unused is for `prune`.

    a = i * 1 + j; b = j + i; if (a == b) y[a] = v;   ->   a = i + j; y[a] = v;
"""

from __future__ import annotations

from collections.abc import Hashable

from retrograde.compiler.analysis.flow import implied, is_cheap, pointed_at, written_by, written_in
from retrograde.compiler.passes.algebra import COMMUTATIVE, literal, simpler
from retrograde.ir.core import FALSE, TRUE, AdjointOf, Buffer, Const, Op, Region, Space, Value, const
from retrograde.ir.ops import Access, Apply, Barrier, Fence, If, Load, Loop, Opaque, Store, applied
from retrograde.ir.types import BOOL, Scalar

_MOST_SPECULATED = 6  # integer operations in a branch that becomes a selection
_MOST_REMEMBERED = 24  # elements of a buffer that is written to

_Memory = dict[Buffer, dict[tuple[Value, Scalar], Value]]


def simplify(body: Region, *, distinct_buffers: bool = False, resolved: bool = False) -> bool:
    """Says whether it replaced any value.

    If `resolved`, each access names a buffer, so loads are shared too. With `distinct_buffers`, no two overlap either.
    """
    simplifier = _Simplifier(body, distinct_buffers, resolved or distinct_buffers)
    simplifier.region(body)
    return bool(simplifier.replaced)


def _base_and_offset(index: Value) -> tuple[Value | None, int]:
    if isinstance(index, Const):
        return None, int(index.value)
    terms = applied(index, "add")
    return (terms[0], int(terms[1].value)) if terms and isinstance(terms[1], Const) else (index, 0)


def _surely_differ(a: Value, b: Value) -> bool:
    (base_a, offset_a), (base_b, offset_b) = _base_and_offset(a), _base_and_offset(b)
    return base_a is base_b and offset_a != offset_b


class _Simplifier:
    def __init__(self, body: Region, distinct_buffers: bool, resolved: bool) -> None:
        self.replaced: dict[Value, Value] = {}
        self.known: dict[Hashable, Value] = {}  # computations done, and conditions decided, on the way here
        self.out: list[Op] = []
        self.current: Op = Op()
        self.remembers, self.distinct = resolved, distinct_buffers
        self.memory: _Memory = {}
        self.written = written_in(body.ops) if resolved else set()
        self.clobbers: dict[Op, set[Buffer | Space]] = {}  # kept, so that a nest is not walked once for each level

    def value(self, value: Value) -> Value:
        value = self.replaced.get(value, value)
        return self.known.get(value, value) if value.type is BOOL else value

    def replace(self, old: Value, new: Value) -> None:
        self.replaced[old] = new
        if not new.name and not isinstance(new, Const):
            new.name = old.name

    def region(self, region: Region, facts: dict[Value, bool] | None = None) -> None:
        """What is learnt within it is forgotten after it."""
        outer, memory, known, count = self.out, self.memory, self.known, len(self.known)
        self.out, self.memory = [], {buffer: dict(elements) for buffer, elements in memory.items()}
        for condition, truth in (facts or {}).items():
            known.setdefault(condition, TRUE if truth else FALSE)
        region.yields = self.splice(region)
        region.ops, self.out, self.memory = self.out, outer, memory
        for _ in range(len(known) - count):
            known.popitem()

    def splice(self, region: Region) -> list[Value]:
        for op in region.ops:
            self.operation(op)
        return [self.value(value) for value in region.yields]

    def operation(self, op: Op) -> None:
        for value in op.operands:
            if value in self.replaced or value in self.known:
                op.operands = [self.value(value) for value in op.operands]
                break
        self.current = op
        self.clobbers.pop(op, None)
        if isinstance(op, Apply):
            result = self.apply(op)
            if result is not op.results[0]:
                self.replace(op.result, result)
        elif isinstance(op, If):
            self.branch(op)
        elif isinstance(op, Loop):
            self.loop(op)
        elif isinstance(op, Load) and self.remembers and not (op.volatile if self.distinct else op.is_fresh):
            self.load(op)
        elif not (self.distinct and isinstance(op, Barrier) and not op.vote and self.just_synchronised()):
            for region in op.regions:
                self.region(region)
            self.out.append(op)
            self.forget(op)

    def just_synchronised(self) -> bool:
        """Whether nothing that is ever written has been touched since the last barrier."""
        for op in reversed(self.out[-_MOST_REMEMBERED:]):
            if isinstance(op, Barrier):
                return True
            if any(self.written.intersection(pointed_at(inner)) or inner.collective for inner in op.walk()):
                return False
        return False

    def make(self, function: str, *operands: Value, type: Scalar) -> Value:
        op = Apply(function, operands, type)
        op.span = self.current.span
        return self.apply(op)

    def apply(self, op: Apply) -> Value:
        function, operands, result = op.function, op.operands, op.results[0]
        if not op.pinned:
            if function == "add" and self.distinct and (zero := const(result.type, 0)) in operands:
                return operands[operands[0] is zero]  # a gradient does not mind the sign of a zero
            if (other := simpler(self.make, function, operands, result.type)) is not None:
                return self.value(other)
        key = (function, result.type, op.pinned, frozenset(operands) if function in COMMUTATIVE else tuple(operands))
        earlier = self.known.setdefault(key, result)
        if earlier is not result:
            return self.value(earlier)
        self.out.append(op)
        return result

    def load(self, op: Load) -> None:
        if op.buffer in self.written or isinstance(op.buffer, AdjointOf) or not self.distinct:
            elements = self.memory.setdefault(op.buffer, {})
            if len(elements) >= _MOST_REMEMBERED:
                del elements[next(iter(elements))]
            result = elements.setdefault((op.index, op.type), op.result)
        else:
            result = self.known.setdefault((op.buffer, op.index, op.type), op.result)
        if result is op.result:
            self.out.append(op)
        else:
            self.replace(op.result, result)

    def forget(self, op: Op) -> None:
        """Drops what is known of the memory that `op` may change, or lets other threads change."""
        if isinstance(op, Store) and self.distinct and not op.volatile:
            kept = self.memory.get(op.buffer, {})
            kept = {key: value for key, value in kept.items() if key[1] is op.type and _surely_differ(key[0], op.index)}
            self.memory[op.buffer] = dict([*kept.items()][-_MOST_REMEMBERED:]) | {(op.index, op.type): op.value}
            if isinstance(op.buffer, AdjointOf):  # two of these may yet turn out to be one array
                self.memory = {b: e for b, e in self.memory.items() if b is op.buffer or not isinstance(b, AdjointOf)}
        elif self.memory:
            lost = self.clobbered_by(op)
            self.memory = {b: elements for b, elements in self.memory.items() if lost.isdisjoint((b, b.space))}

    def clobbered_by(self, op: Op) -> set[Buffer | Space]:
        lost: set[Buffer | Space] = {*written_by(op)}
        if (lost and not self.distinct) or (isinstance(op, Opaque) and op.effect == "memory"):
            return {*Space}
        if op.collective or isinstance(op, Fence) or (isinstance(op, Access) and op.volatile):
            lost |= {*Space} - {Space.LOCAL}
        for inner in (inner for region in op.regions for inner in region.ops if type(inner) is not Apply):
            if inner not in self.clobbers:
                self.clobbers[inner] = self.clobbered_by(inner)
            lost |= self.clobbers[inner]
        return lost

    def branch(self, op: If) -> None:
        if inverse := applied(op.condition, "not"):
            op.operands, op.regions = [self.value(inverse[0])], op.regions[::-1]
        if isinstance(op.condition, Const):
            for result, value in zip(op.results, self.splice(op.regions[op.condition is FALSE]), strict=True):
                self.replace(result, value)
            return
        for arm, truth in zip(op.regions, (True, False), strict=True):
            if arm.ops or arm.yields:
                self.region(arm, implied(op.condition, truth))
        inner = [*op.regions[0].ops, *op.regions[1].ops]
        if len(inner) <= _MOST_SPECULATED and all(map(is_cheap, inner)):
            then, otherwise = map(self.splice, op.regions)
            self.current = op
            for result, a, b in zip(op.results, then, otherwise, strict=True):
                self.replace(result, self.make("select", op.condition, a, b, type=result.type))
            return
        self.forget(op)
        self.out.append(op)
        self.current = op
        seen: dict[tuple[Value, Value], Value] = {}
        for result, a, b in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            if a is b or (result.type is BOOL and isinstance(a, Const) and isinstance(b, Const)):
                self.replace(result, self.make("select", op.condition, a, b, type=result.type))
            elif seen.setdefault((a, b), result) is not result:
                self.replace(result, seen[a, b])

    def loop(self, op: Loop) -> None:
        if op.operands[1] is FALSE or literal(op.count) == 0:
            for result, value in zip(op.results, [const(op.count.type, 0), *op.operands[2:]], strict=True):
                self.replace(result, value)
            return
        self.drop_unchanging(op)
        self.forget(op)
        self.region(op.body)
        only_waits = op.body.ops and all(isinstance(inner, Barrier) and not inner.vote for inner in op.body.ops)
        if only_waits and self.distinct and not op.exits_early and not op.carried():
            self.current = op
            self.out.append(If(self.make("lt", const(op.count.type, 0), op.count, type=BOOL), Region(ops=op.body.ops)))
        else:
            self.out.append(op)
        if not op.exits_early:
            self.replace(op.result, op.count)

    def drop_unchanging(self, op: Loop) -> None:
        rows = []
        for row in op.carried():
            if row.next is row.param or self.value(row.next) is row.init:
                self.replace(row.param, row.init)
                self.replace(row.result, row.init)
            else:
                rows.append(row)
        op.keep(rows)

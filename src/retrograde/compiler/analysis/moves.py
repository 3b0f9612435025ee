"""What a value really holds, where the source only moves it: eight halves in an `int4`, or a float in a shuffled `int`.

Values that selects, branches, loops, shuffles and bit casts pass on unchanged form one class, with the loads and stores
at its ends. What any member is computed as, made from, taken apart into or declared as tells what all of them hold.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.analysis.punning import mark_puns
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value
from retrograde.ir.ops import BIT_TRICKS, COMPARISONS, Access, Apply, Atomic, If, Load, Loop, Shuffle, Store
from retrograde.ir.types import Scalar

Member = Value | Access


@dataclass
class _Evidence:
    computed: set[Scalar] = field(default_factory=set)  # the floats that arithmetic takes or gives
    declared: set[Scalar] = field(default_factory=set)
    parts: set[Scalar] = field(default_factory=set)  # smaller floats
    wholes: set[Scalar] = field(default_factory=set)  # larger floats
    in_memory: set[Scalar] = field(default_factory=set)  # what the same bytes are accessed as elsewhere
    moved_as: set[Scalar] = field(default_factory=set)
    counts: bool = False  # it is computed with as an integer
    declared_integer: bool = False

    @property
    def is_unknown(self) -> bool:
        return not (self.computed or self.declared or self.parts or self.counts or self.declared_integer)


def passes_on(op: Op) -> list[Value]:
    """The operands that it gives as its result, bit for bit."""
    if isinstance(op, Shuffle):
        return op.operands[1:2]
    if not isinstance(op, Apply):
        return []
    if op.function == "select":
        return op.operands[1:]
    types = [value.type for value in (*op.operands, op.result)]
    changes_sign = op.function == "cast" and all(type.is_integer and type.size == types[0].size for type in types)
    return op.operands if changes_sign or op.function == "bitcast" else []


def before_casts(value: Value) -> Value:
    """What it was before the casts that keep its bits."""
    while isinstance(value.op, Apply) and len(sources := passes_on(value.op)) == 1:
        value = sources[0]
    return value


class Moves:
    def __init__(self, body: Region) -> None:
        self.leader: dict[Member, Member] = {}
        ops = body.walk()
        for op in ops:
            if isinstance(op, If | Loop):
                for value, sources in merges(op):
                    self.unite(value, sources)
            elif sources := passes_on(op):
                self.unite(op.result, sources)
            elif isinstance(op, Load | Store):
                self.unite(op, [op.result if isinstance(op, Load) else op.value])
        self.evidence: dict[Member, _Evidence] = defaultdict(_Evidence)
        self.note_computed([*body.params, *body.yields])
        for op in ops:
            self.note(op)

    def learn_from_memory(self, body: Region) -> None:
        """Also marks each access's `puns`."""
        mark_puns(body, lambda op: isinstance(op, Load | Store) and self.of(op).is_unknown)
        for op in body.walk():
            if isinstance(op, Load | Store):
                self.of(op).in_memory |= {type for type in op.puns.likely if type.is_float}

    def find(self, member: Member) -> Member:
        while (above := self.leader.get(member, member)) is not member:
            self.leader[member] = member = self.leader.get(above, above)
        return member

    def unite(self, member: Member, others: list[Value]) -> None:
        for other in others:
            if not isinstance(other, Const):
                self.leader[self.find(other)] = self.find(member)

    def of(self, member: Member) -> _Evidence:
        return self.evidence[self.find(member)]

    def note_computed(self, values: list[Value]) -> None:
        for value in values:
            if value.type.is_float and not isinstance(value, Const):
                self.of(value).computed.add(value.type)
            elif not isinstance(value, Const):
                self.of(value).counts = True

    def note(self, op: Op) -> None:
        if isinstance(op, Load | Store):
            element, evidence = op.buffer.element, self.of(op)
            if op.buffer.space is Space.GLOBAL and element and element.is_float:
                evidence.declared.add(element)
            if op.type.is_float:
                evidence.moved_as.add(op.type)
            evidence.declared_integer |= op.buffer.space is Space.GLOBAL and op.type is element and not op.wide
            self.note_computed([op.index])
        elif isinstance(op, Apply) and op.function in ("pack", "part"):
            whole, parts = (op.result, op.operands) if op.function == "pack" else (op.operands[0], op.results)
            self.of(whole).parts |= {part.type for part in parts if part.type.is_float}
            if whole.type.is_float:
                for part in parts:
                    self.of(part).wholes.add(whole.type)
        elif isinstance(op, Apply) and op.function in COMPARISONS:
            self.note_computed([value for value in op.operands if value.type.is_float])
        elif not isinstance(op, If | Loop) and not passes_on(op):
            self.note_computed([*op.operands, *op.results, *(v for region in op.regions for v in region.yields)])

    def only_copies(self, op: Access) -> bool:
        """Whether nothing computes with what it moves, so that those bytes could be of any type."""
        known = self.of(op)
        return isinstance(op, Load | Store) and not (known.computed or known.counts or known.parts)

    def holds(self, member: Member) -> Scalar | None:
        """The floats that its bits are, if they are known and it has another type. They may be larger than it."""
        if isinstance(member, Access) and len(member.puns.declared) == 1:
            (found,) = member.puns.declared
        else:
            known, size = self.of(member), member.type.size
            inferred = known.in_memory
            if member.type.is_float:
                inferred = {type for type in inferred if type.size < size}
            types = known.computed or known.declared or known.parts or inferred or known.moved_as or known.wholes
            if len(types) != 1:
                return None
            (found,) = types
        is_carrier = not member.type.is_float or found.size < member.type.size
        return found if found.is_float and is_carrier and member.type.kind not in ("bool", "pointer") else None


def carrying_buffers(body: Region) -> set[Buffer]:
    """The buffers whose bytes the code copies, or makes floats from, without ever computing with them as floats.

    Only the arrays that are passed can tell whether those are floats, and of which type.
    """
    sources: dict[Value, list[Value]] = defaultdict(list)
    reaching: list[Value] = []  # a float
    for op in body.walk():
        for value, merged in merges(op):
            sources[value] += merged
        is_trick = isinstance(op, Apply) and op.function in BIT_TRICKS
        if isinstance(op, Apply) and not op.result.type.is_float and not is_trick:
            sources[op.result] += [value for value in op.operands if value.type.is_integer]
        elif is_trick or passes_on(op):
            sources[op.result] += op.operands if is_trick else passes_on(op)
        if isinstance(op, Apply) and op.result.type.is_float:
            reaching += [value for value in op.operands if is_trick or value.type.is_integer]
    accesses = body.find(Access)
    used = reachable([*reaching, *(v for op in accesses for v in op.operands[2:])], sources.__getitem__)

    def carries(op: Access) -> bool:
        if not op.writes:
            return op.result in used
        made_by = [value.op for value in reachable(op.operands[2:], sources.__getitem__)]
        return any(isinstance(by, Load) or (isinstance(by, Apply) and by.function in BIT_TRICKS) for by in made_by)

    moves = Moves(body)
    computed = {op.buffer for op in accesses if op.type.is_float and (moves.of(op).computed or isinstance(op, Atomic))}
    return {op.buffer for op in accesses if op.buffer.space is Space.GLOBAL and carries(op)} - computed

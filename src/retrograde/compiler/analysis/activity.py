"""Which values and which memory lie between a named input and a named output.

It fails closed. Only the operations that are listed here pass a derivative on. Any other, and any change of type that
keeps a float's bits, is an obstacle: it is taken to carry a derivative from all that it reads to all that it writes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from retrograde.compiler.analysis.flow import controls, merges, pointed_at, reachable, written_by, written_in
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Value, used_in
from retrograde.ir.ops import (
    BIT_TRICKS,
    Access,
    Alloc,
    Apply,
    Atomic,
    Ballot,
    Barrier,
    Custom,
    If,
    Load,
    Loop,
    MatrixProduct,
    Offset,
    Shuffle,
    Store,
)
from retrograde.ir.types import BOOL, POINTER, Scalar

Slopes = Callable[[Apply], list[int] | None]
Contents = tuple[Buffer, Scalar]


class Left(NamedTuple):
    """What the launch leaves in a buffer."""

    buffer: Buffer


# A value; the scalars of one type in a buffer; a buffer, for what it holds at the start; or what it holds at the end.
Node = Value | Contents | Left

_ROUNDS_TO_INTEGER = re.compile(r"cast|(ilogb|l?lrint|l?lround)f?|__(float|double)2(u?int|u?ll)_r[nzud]")
_ONLY_DECIDE = (If, Loop, Alloc, Offset, Barrier, Ballot)  # their own operands choose, count or locate


class Obstacle(NamedTuple):
    op: Op
    sources: list[Node]
    targets: list[Node]


def walk_outside_custom(region: Region) -> list[Op]:
    within = {inner for call in region.find(Custom) for inner in call.walk()[1:]}
    return [op for op in region.walk() if op not in within]


def carriers(op: Apply, slopes: Slopes) -> tuple[list[Value], list[Value]]:
    """The operands that reach the result by a rule, and those that reach it without one.

    An integer carries a derivative only as a float's bits.
    """
    if op.function in BIT_TRICKS:
        return [], op.operands
    if op.result.type in (BOOL, POINTER) or any(value.type is POINTER for value in op.operands):
        return [], []
    integers = [value for value in op.operands if value.type.is_integer]
    if not op.result.type.is_float:
        return [], integers if _ROUNDS_TO_INTEGER.fullmatch(op.function) else op.operands
    positions = slopes(op)
    return ([], op.operands) if positions is None else ([op.operands[at] for at in positions], integers)


class Activity:
    def __init__(self, body: Region, inputs: Iterable[Value], outputs: Iterable[Value], slopes: Slopes) -> None:
        self.slopes = slopes
        self.after: dict[Node, list[Node]] = defaultdict(list)
        self.before: dict[Node, list[Node]] = defaultdict(list)
        self.obstacles: list[Obstacle] = []
        self.types: dict[Buffer, dict[Scalar, None]] = defaultdict(dict)
        for access in body.find(Access):
            buffer = access.buffer.primal if isinstance(access.buffer, AdjointOf) else access.buffer
            self.types[buffer][access.type] = None
        for buffer in self.types:
            floats = self.nodes([buffer], floats=True)
            self.connect([buffer], floats)
            self.connect(floats, [Left(buffer)])
        ops = walk_outside_custom(body)
        for op in ops:
            self.link(op)
        self.link_doubtful_reads(ops)
        self.varied = self.downstream(inputs)
        self.obstruct_rebuilt_floats(ops)
        self.useful = self.upstream(Left(value) if isinstance(value, Buffer) else value for value in outputs)

    def __contains__(self, node: object) -> bool:
        return node in self.varied and node in self.useful

    def count_as(self, new: Value, old: Value) -> None:
        """For a value that a rewrite has made to stand for another."""
        for nodes in self.varied, self.useful:
            nodes |= {new} if old in nodes else set()

    def downstream(self, nodes: Iterable[Node]) -> set[Node]:
        return reachable(nodes, self.after.__getitem__)

    def upstream(self, nodes: Iterable[Node]) -> set[Node]:
        return reachable(nodes, self.before.__getitem__)

    def in_the_way(self) -> Iterator[Op]:
        """The obstacles that a derivative would have to cross."""
        for op, sources, targets in self.obstacles:
            if not self.varied.isdisjoint(sources) and not self.useful.isdisjoint(targets):
                yield op

    def nodes(self, values: Iterable[Value], floats: bool = False) -> list[Node]:
        nodes: list[Node] = []
        for value in values:
            if isinstance(value, Buffer):
                nodes += [(value, type) for type in self.types.get(value, ()) if type.is_float or not floats]
            else:
                nodes.append(value)
        return nodes

    def connect(self, sources: Iterable[Node], targets: list[Node]) -> None:
        for source in sources:
            self.after[source] += targets
            for target in targets:
                self.before[target].append(source)

    def obstruct(self, op: Op, sources: Iterable[Node], targets: list[Node]) -> None:
        if sources := list(sources):
            self.connect(sources, targets)
            self.obstacles.append(Obstacle(op, sources, targets))

    def link(self, op: Op) -> None:
        if isinstance(op, Custom):
            self.custom(op)
        elif isinstance(op, Apply):
            by_rule, without = carriers(op, self.slopes)
            self.connect(by_rule, [op.result])
            self.obstruct(op, without, [op.result])
        elif isinstance(op, Load | Store | Atomic):
            self.access(op)
        elif isinstance(op, Shuffle):
            self.connect(op.operands[1:2], [op.result])
        elif isinstance(op, MatrixProduct):  # a lane's results need all of them, from some lane
            self.connect(op.operands[1:], [*op.results])
        elif isinstance(op, _ONLY_DECIDE):
            for value, sources in merges(op):
                self.connect(sources, [value])
        else:
            written, read = written_by(op), pointed_at(op)
            targets = [*op.results, *self.nodes(written), *map(Left, written)]
            self.obstruct(op, [*op.operands, *read, *self.nodes(read)], targets)

    def access(self, op: Access) -> None:
        buffer, puns, own = op.buffer, op.puns, (op.buffer, op.type)
        if op.reads:
            read: list[Node] = [*op.results, own] if op.writes else [*op.results]
            self.obstruct(op, [(buffer, type) for type in puns.surely], read)
            if puns.declared:
                self.obstruct(op, [buffer], read)
        if not op.writes:
            self.connect([own], [op.result])
            return
        values: list[Node] = [*op.operands[2:]]
        if isinstance(op, Atomic):
            self.obstruct(op, [own], [op.result])
            values += [(buffer, type) for type in puns.surely]
        if isinstance(op, Atomic) and not op.adds:
            self.obstruct(op, [own, *values], [own])
        else:
            self.connect(values, [own])
        # An integer that is known to hold a float's bits needs no more evidence that floats are read there.
        readers: list[Node] = [(buffer, type) for type in (puns.surely if op.type.is_float else puns.possibly)]
        if puns.declared or (not op.type.is_float and not buffer.record):
            readers.append(Left(buffer))
        self.obstruct(op, values, readers)
        spoilt: list[Node] = [(buffer, type) for type in puns.surely if puns.overwrites and type.is_float]
        if puns.declared:
            spoilt += [buffer, Left(buffer)]
        self.obstacles.append(Obstacle(op, spoilt, spoilt))

    def link_doubtful_reads(self, ops: list[Op]) -> None:
        """An integer that ends as a float's bits needs no more evidence that it was read from floats."""
        ends: list[Node] = [value for op in filter(_makes_float_from_bits, ops) for value in op.operands]
        ends += [value for op in ops if isinstance(op, Access) and op.puns.surely for value in op.operands[2:]]
        bits = reachable(filter(_is_integer, ends), lambda node: filter(_is_integer, self.before[node]))
        for op in ops:
            if isinstance(op, Load) and op.result in bits:
                start: list[Node] = [] if op.buffer.record else [op.buffer]
                self.obstruct(op, [*start, *((op.buffer, type) for type in op.puns.possibly)], [op.result])

    def obstruct_rebuilt_floats(self, ops: list[Op]) -> None:
        """A test of a float's bits has no slope, unless such tests make a float again, as a radix select's do."""
        bits = [node for node in self.varied if _is_integer(node)]
        if not bits:
            return
        decides: dict[Node, list[Node]] = defaultdict(list)
        for op in ops:
            decided: list[Node] = [*op.results, *(param for region in op.regions for param in region.params)]
            decided += [(inner.buffer, inner.type) for inner in op.walk() if isinstance(inner, Access) and inner.writes]
            for value in op.operands[2:] if isinstance(op, Access) else controls(op):
                decides[value] += decided
        rebuilt = reachable(bits, lambda node: filter(_is_no_float, [*decides[node], *self.after[node]]))
        for op in filter(_makes_float_from_bits, ops):
            if not rebuilt.isdisjoint(op.operands):
                self.obstacles.append(Obstacle(op, bits, [op.result]))

    def custom(self, op: Custom) -> None:
        forward, backward = op.regions
        shadowed = [value.primal for value in used_in(backward.ops) if isinstance(value, AdjointOf)]
        written = written_in(forward.ops)
        results = [value for value in op.results if value.type.is_float]
        self.connect(self.nodes([*op.operands, *shadowed], floats=True), self.nodes([*results, *written], floats=True))


def _makes_float_from_bits(op: Op) -> bool:
    return isinstance(op, Apply) and op.function in BIT_TRICKS and op.result.type.is_float


def _is_no_float(node: Node) -> bool:
    return _is_integer(node) or (isinstance(node, Value) and node.type is BOOL)


def _is_integer(node: Node) -> bool:
    type = node.type if isinstance(node, Value) else node[-1]
    return isinstance(type, Scalar) and type.is_integer

"""Which values and which memory lie between a named input and a named output."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from retrograde.analysis.flow import merges, pointed_at, reachable, written_by
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Space, Value
from retrograde.ir.ops import BIT_TRICKS, Access, Apply, Custom, Load, Opaque, Shuffle, Store, WarpReduce
from retrograde.ir.types import BOOL, POINTER, Scalar

# A node is a value, or the scalars of one type in a buffer.
Contents = tuple[Buffer, Scalar]
Node = Value | Contents


def walk_outside_custom(region: Region) -> Iterator[Op]:
    stack = region.ops[::-1]
    while stack:
        op = stack.pop()
        yield op
        for inner in () if isinstance(op, Custom) else reversed(op.regions):
            stack += inner.ops[::-1]


class Activity:
    """An integer is followed only if it holds a float's bits: whatever made it is then on the path, with no rule."""

    def __init__(
        self,
        body: Region,
        inputs: Iterable[Value],
        outputs: Iterable[Value],
        slopes: Callable[[Apply], list[int] | None],
    ) -> None:
        self.slopes, self.inputs = slopes, list(inputs)
        self.after: dict[Node, list[Node]] = defaultdict(list)
        self.before: dict[Node, list[Node]] = defaultdict(list)
        self.types: dict[Buffer, dict[Scalar, None]] = defaultdict(dict)
        self.stored: set[Contents] = set()
        for access in body.find(Access):
            buffer = access.buffer
            self.types[buffer.primal if isinstance(buffer, AdjointOf) else buffer][access.type] = None
        for op in walk_outside_custom(body):
            self.link(op)
        self.varied = reachable(self.nodes(self.inputs, floats=True), self.after.__getitem__)
        self.useful = reachable(self.nodes(outputs, floats=True), self.before.__getitem__)

    def __contains__(self, node: object) -> bool:
        return node in self.varied and node in self.useful

    def nodes(self, values: Iterable[Value], floats: bool = False) -> list[Node]:
        nodes: list[Node] = []
        for value in values:
            if isinstance(value, Buffer):
                every = _holds_floats(value) or not floats
                nodes += [(value, type) for type in self.types[value] if type.is_float or every]
            else:
                nodes.append(value)
        return nodes

    def connect(self, sources: Iterable[Node], targets: list[Node]) -> None:
        for source in sources:
            self.after[source] += targets
            for target in targets:
                self.before[target].append(source)

    def link(self, op: Op) -> None:
        if isinstance(op, Custom):
            self.custom(op)
            return
        for value, sources in merges(op):
            self.connect(sources, [value])
        if isinstance(op, Apply):
            self.connect(self.carriers(op), [op.result])
        elif isinstance(op, Load):
            self.connect(self.sources_of(op), [op.result])
        elif isinstance(op, Access):
            self.stored.add((op.buffer, op.type))
            self.connect(op.operands[2:], [(op.buffer, op.type)])
        elif isinstance(op, Shuffle | WarpReduce):
            self.connect(op.operands[1:2], [op.result])
        elif isinstance(op, Opaque):
            self.connect(self.nodes([*op.operands, *pointed_at(op)]), self.nodes([*op.results, *written_by(op)]))

    def sources_of(self, load: Load) -> list[Node]:
        """Memory that was never stored to as the type it is read as must hold the bits of some other type."""
        own = (load.buffer, load.type)
        punned = load.buffer.space is not Space.GLOBAL and own not in self.stored
        named_as_other = load.buffer.space is Space.GLOBAL and load.buffer.element not in (None, load.type)
        return [own, *self.nodes([load.buffer])] if punned or (named_as_other and _holds_floats(load.buffer)) else [own]

    def carriers(self, op: Apply) -> list[Value]:
        if op.function in (*BIT_TRICKS, "__double2hiint", "__double2loint"):
            return op.operands
        if op.result.type is BOOL or any(value.type is POINTER for value in op.operands):
            return []
        integers = [value for value in op.operands if value.type.is_integer]
        if not op.result.type.is_float:
            return integers
        positions = self.slopes(op)
        return op.operands if positions is None else [*integers, *(op.operands[position] for position in positions)]

    def custom(self, op: Custom) -> None:
        forward, backward = op.regions
        shadowed = [
            value.primal for inner in backward.walk() for value in inner.operands if isinstance(value, AdjointOf)
        ]
        written = [buffer for inner in forward.walk() for buffer in written_by(inner)]
        self.stored.update((inner.buffer, inner.type) for inner in forward.find(Store))
        results = [value for value in op.results if value.type.is_float]
        self.connect(self.nodes([*op.operands, *shadowed], floats=True), self.nodes([*results, *written], floats=True))


def _holds_floats(buffer: Buffer) -> bool:
    return buffer.element is not None and buffer.element.is_float

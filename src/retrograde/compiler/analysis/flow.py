"""Where values come from, through branches and loops, and where operations stand."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter
from typing import TypeVar

from retrograde.ir.core import Buffer, Const, Op, Region, Value, const, regions_in
from retrograde.ir.ops import Access, Apply, Custom, If, Loop, Offset, Opaque, applied

MOST_IMPLIED = 48  # a long chain of early returns would otherwise take quadratic time
Node = TypeVar("Node", bound=Hashable)


def reachable(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> set[Node]:
    return set(breadth_first(starts, following))


def breadth_first(starts: Iterable[Node], following: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for node in queue:
        yield node
        for other in following(node):
            if other not in seen:
                seen.add(other)
                queue.append(other)


def computed_from(values: Iterable[Value]) -> set[Value]:
    """`values`, and all that arithmetic alone makes them from."""
    return reachable(values, lambda value: value.op.operands if isinstance(value.op, Apply) else ())


def use_counts(region: Region) -> Counter[Value]:
    uses = Counter(value for op in region.walk() for value in op.operands)
    uses.update(value for inner in regions_in(region) for value in inner.yields)
    return uses


def merges(op: Op) -> Iterator[tuple[Value, list[Value]]]:
    """Each value that a branch or a loop passes on unchanged, with the values that it may be."""
    if isinstance(op, If):
        for result, *arms in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
            yield result, arms
    elif isinstance(op, Loop):
        for row in op.carried():
            yield row.param, [row.init, row.next]
            yield row.result, [row.init, row.next]
    elif isinstance(op, Custom):
        for result, value in zip(op.results, op.regions[0].yields, strict=True):
            yield result, [value]


def carries_only_sums(loop: Loop) -> bool:
    """Whether each value that it carries is a float that is only added to."""
    sum_of = {row.param: row.param for row in loop.carried()}  # the parameter that each partial sum grew from

    def visit(region: Region) -> bool:
        for op in region.ops:
            held = [position for position, value in enumerate(op.operands) if value in sum_of]
            if not all(map(visit, op.regions)):
                return False
            choices = [(op.result, op.operands[1:])] if isinstance(op, Apply) and op.function == "select" else []
            for value, sources in [*merges(op), *choices]:
                roots = {sum_of.get(source) for source in sources}
                if len(roots) > 1:
                    return False
                sum_of.update((value, root) for root in roots if root)
            if held and not choices:
                if not isinstance(op, Apply) or (op.function, held) not in (("add", [0]), ("add", [1]), ("sub", [0])):
                    return False
                sum_of[op.result] = sum_of[op.operands[held[0]]]
        return True

    return visit(loop.body) and all(
        row.param.type.is_float and sum_of.get(row.next) is row.param for row in loop.carried()
    )


def controls(op: Op) -> list[Value]:
    """The values that decide whether, and how often, an operation's regions run."""
    return [*op.operands[:2], op.body.yields[0]] if isinstance(op, Loop) else op.operands


def ranges_of(count: Value) -> list[list[Value]]:
    """A start, a stop and a step for each test that a loop's count came from. It runs while all are in range."""
    if parts := applied(count, "min"):
        return [each for part in parts for each in ranges_of(part)]
    choice = applied(count, "select")
    if choice and applied(choice[0], "lt") == [choice[2], const(count.type, 0)]:  # saturated where it overflows
        count = choice[2] if choice[1] is const(count.type, count.type.highest) else count
    trips = applied((applied(count, "cast") or [count])[0], "trips")
    return [trips or [const(count.type, 0), count, const(count.type, 1)]]


def pointed_at(op: Op) -> list[Buffer]:
    """The buffers that an operation is handed."""
    bases = [value.op.operands[0] if type(value.op) is Offset else value for value in op.operands]
    return [base for base in bases if isinstance(base, Buffer)]


def _accessed(op: Op) -> list[Buffer]:
    base = op.operands[0]
    return [base] if isinstance(base, Buffer) else pointed_at(op)[:1]


def written_by(op: Op) -> list[Buffer]:
    if isinstance(op, Opaque):
        return pointed_at(op) if op.effect == "memory" else []
    return _accessed(op) if op.writes else []


def read_by(op: Op) -> list[Buffer]:
    if isinstance(op, Opaque):
        return pointed_at(op)
    return _accessed(op) if op.reads else []


def written_in(ops: Iterable[Op]) -> set[Buffer]:
    return {buffer for op in Region(ops=ops).walk() if type(op) is not Apply for buffer in written_by(op)}


def cooperates(op: Op) -> bool:
    return any(inner.collective for inner in op.walk())


def containing(region: Region, wanted: Callable[[Op], bool]) -> set[Op]:
    """The operations that are `wanted` or contain one that is. To ask of each in turn would be quadratic in a nest."""
    found: set[Op] = set()
    for op in reversed(region.walk()):
        if wanted(op) or (op.regions and not all(found.isdisjoint(inner.ops) for inner in op.regions)):
            found.add(op)
    return found


def cooperating(region: Region) -> set[Op]:
    return containing(region, attrgetter("collective"))


def accesses_by_buffer(region: Region) -> dict[Buffer, list[Access]]:
    accesses: dict[Buffer, list[Access]] = defaultdict(list)
    for op in region.find(Access):
        accesses[op.buffer].append(op)
    return dict(accesses)


def on_floats(op: Op) -> bool:
    return isinstance(op, Apply) and any(value.type.is_float for value in (*op.operands, op.result))


def is_cheap(op: Op) -> bool:
    """Integer arithmetic that is safe to do where the source did not."""
    if not isinstance(op, Apply) or on_floats(op):
        return False
    divisor = op.operands[-1]
    return op.function not in ("div", "rem", "trips") or (isinstance(divisor, Const) and divisor.value > 0)


def implied(condition: Value, holds: bool = True) -> dict[Value, bool]:
    """What follows for other conditions where `condition` is `holds`. The nearest `MOST_IMPLIED` facts at most."""
    facts: dict[Value, bool] = {}
    stack = deque([(condition, holds)])
    while stack and len(facts) < MOST_IMPLIED:
        value, truth = stack.popleft()
        if isinstance(value, Const) or value in facts:
            continue
        facts[value] = truth
        if operands := applied(value, "not"):
            stack.append((operands[0], not truth))
        elif operands := applied(value, "and" if truth else "or"):
            stack += [(operand, truth) for operand in operands]
        elif isinstance(branch := value.op, If):
            arms = [arm.yields[branch.results.index(value)] for arm in branch.regions]
            for taken, (mine, other) in ((True, arms), (False, arms[::-1])):
                if isinstance(other, Const) and other.value != truth:
                    stack += [(branch.condition, taken), (mine, truth)]
    return facts


class Places:
    """The order and nesting of a region's operations."""

    def __init__(self, region: Region) -> None:
        self.order: dict[Op, int] = {}
        self.around: dict[Op, tuple[tuple[Op, Region], ...]] = dict.fromkeys(region.ops, ())  # outermost first
        for op in region.walk():
            self.order[op] = len(self.order)
            for inner in op.regions:
                self.around.update(dict.fromkeys(inner.ops, (*self.around[op], (op, inner))))

    def loops(self, op: Op) -> list[Loop]:
        return [outer for outer, _ in self.around[op] if isinstance(outer, Loop)]

    def outermost(self, op: Op) -> Op:
        """The outermost loop around `op`, or `op`. One access may come before another if this one of it does."""
        return next(iter(self.loops(op)), op)

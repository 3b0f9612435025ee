"""The reverse transform: the forward operations in mirrored order, each passing its adjoint to its operands.

It takes normalised code that `refusals.py` has let through, and says what to compute. The result adds to memory with
`Accumulate`, and names forward values in or out of scope: it is valid IR only once `residuals/replay.py` has run.

    a = x[i]; y[i] = sin(a);   ->   d = Take(d_y[i]); Accumulate(d_x[i], d * cos(a));
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from retrograde.compiler.analysis.activity import Contents, Node
from retrograde.compiler.autodiff.adjoints import Adjoint, Adjoints, Shadows
from retrograde.compiler.autodiff.formulas import differentiable_operands, term
from retrograde.compiler.autodiff.matrices import product_adjoints
from retrograde.compiler.autodiff.partials import OVERFLOWING, rule_name
from retrograde.compiler.autodiff.shuffles import transpose_shuffle
from retrograde.compiler.autodiff.watch import Watcher
from retrograde.compiler.passes.rewriter import rewrite, splice
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import FALSE, TRUE, AdjointOf, Op, Region, Value, const
from retrograde.ir.ops import (
    ALL_LANES,
    Access,
    Accumulate,
    Apply,
    Atomic,
    Barrier,
    Custom,
    If,
    Load,
    Loop,
    MatrixProduct,
    Shuffle,
    Store,
    Take,
    WarpBarrier,
    Wide,
)
from retrograde.ir.types import BOOL, computed_as


@dataclass
class Directions:
    """What the reverse transform is told."""

    active: Container[Node]
    shadows: Shadows = field(default_factory=Shadows)
    seeded: Container[Contents] = ()  # outputs whose every store survives, so that its adjoint is surely alive
    undo: Mapping[Op, Value] = field(default_factory=dict)  # stores to take back, and what they overwrote
    lane: Value = ZERO
    warp_uniform: Callable[[Value], bool] = lambda value: False
    watcher: Watcher | None = None


def reverse(
    forward: Region, setting: Directions, seeds: Sequence[tuple[Value, Value]], wanted: Sequence[Value]
) -> Region:
    """The backward pass from `seeds`, pairs of a value and its adjoint. It yields the adjoints of `wanted`."""
    b = Builder()
    adjoints = Adjoints(b)
    for value, seed in seeds:
        adjoints.add(value, Adjoint(seed))
    _Reverser(b, setting).region(forward, adjoints)
    b.region.yields = [_read(b, adjoints.take(value), value) for value in wanted]
    return b.region


def _read(b: Builder, adjoint: Adjoint | None, primal: Value) -> Value:
    return adjoint.read(b) if adjoint else const(computed_as(primal.type), 0)


def _adjoint_value(primal: Value) -> Value:
    return Value(computed_as(primal.type), primal.name and f"d_{primal.name}")


def _alive(adjoint: Adjoint | None) -> bool:
    return adjoint is not None and adjoint.alive is TRUE


class _Reverser:
    def __init__(self, b: Builder, setting: Directions) -> None:
        self.b, self.setting = b, setting
        self.may_die: set[Value] = set()  # loop parameters whose adjoints are not alive in every iteration

    def active(self, value: Value) -> bool:
        return value.type.is_float and value in self.setting.active

    def add(self, adjoints: Adjoints, value: Value, adjoint: Adjoint | None) -> None:
        if adjoint and self.active(value):
            adjoints.add(value, adjoint)

    def region(self, forward: Region, adjoints: Adjoints) -> None:
        b = self.b
        for op in reversed(forward.ops):
            b.span = op.span
            if isinstance(op, Apply):
                self.arithmetic(op, adjoints)
            elif isinstance(op, Access):
                self.access(op, adjoints)
            elif isinstance(op, If):
                self.branch(op, adjoints)
            elif isinstance(op, Loop):
                self.loop(op, adjoints)
            elif isinstance(op, Custom):
                self.custom(op, adjoints)
            elif isinstance(op, Barrier | WarpBarrier):
                b.add(Barrier() if isinstance(op, Barrier) else WarpBarrier(ALL_LANES))
            elif isinstance(op, Shuffle) and (adjoint := adjoints.take(op.result)):
                back = transpose_shuffle(b, op, adjoint.read(b), self.setting.lane, self.setting.warp_uniform)
                self.add(adjoints, op.operands[1], Adjoint.of(b, back, surely_alive=False))
            elif isinstance(op, MatrixProduct) and not adjoints.of.keys().isdisjoint(op.results):
                incoming = [_read(b, adjoints.take(result), result) for result in op.results]
                for operand, back in product_adjoints(b, op, incoming, self.active):
                    self.add(adjoints, operand, Adjoint.of(b, back, surely_alive=False))
            assert adjoints.of.keys().isdisjoint(op.results), f"{type(op).__name__} has no reverse"

    def arithmetic(self, op: Apply, adjoints: Adjoints) -> None:
        b, adjoint = self.b, adjoints.take(op.result)
        if adjoint is None:
            return
        name, positions = rule_name(op.function), differentiable_operands(op)
        assert positions is not None, f"{op.function} has no rule"
        if name in OVERFLOWING:
            nonzero = b.apply("alive", adjoint.value, type=BOOL)
            adjoint = Adjoint(adjoint.value, b.apply("and", adjoint.alive, nonzero), masked=False)
        if name in ("mul", "fma") and op.operands[0] is op.operands[1] and self.active(op.operands[0]):
            doubled = b.apply("add", adjoint.value, adjoint.value)  # a sum of squares shares this
            value = self.watched(op, 0, adjoint.alive, adjoint.value, term(b, op, 0, doubled).value)
            adjoints.add(op.operands[0], Adjoint(value, adjoint.alive, masked=False))
            positions = positions[2:]
        for position in positions:
            operand = op.operands[position]
            if self.active(operand):
                value, condition, finite = term(b, op, position, adjoint.value)
                alive = adjoint.alive if condition is TRUE else b.apply("and", adjoint.alive, condition)
                masked = adjoint.masked and finite and condition is TRUE
                value = self.watched(op, position, alive, adjoint.value, b.cast(value, computed_as(operand.type)))
                adjoints.add(operand, Adjoint(value, alive, masked))

    def watched(self, op: Apply, position: int, alive: Value, d: Value, value: Value) -> Value:
        watcher = self.setting.watcher
        return watcher.term(self.b, op, position, alive, d, value, self.setting.active) if watcher else value

    def access(self, op: Access, adjoints: Adjoints) -> None:
        b, contents = self.b, (op.buffer, op.type)
        if op in self.setting.undo:
            b.store(op.buffer, self.setting.undo[op], op.index)
        if not op.type.is_float or contents not in self.setting.active:
            return
        shadow, type = self.setting.shadows[contents], computed_as(op.type)
        mirrored: Access
        if isinstance(op, Load):
            if not self.active(op.result):
                return
            # Even a zero is added: the scheduler may turn this into the one store that the element gets.
            mirrored = b.add(Accumulate(shadow, op.index, _read(b, adjoints.take(op.result), op.result)))
            mirrored.fissioned = op.fissioned
        else:
            mirrored = b.add((Load if isinstance(op, Atomic) else Take)(shadow, op.index, type))
            self.add(adjoints, op.value, Adjoint.of(b, mirrored.result, contents in self.setting.seeded))
        mirrored.wide = op.wide and Wide(op.wide.size * shadow.scale, op.wide.offset * shadow.scale)

    def branch(self, op: If, adjoints: Adjoints) -> None:
        b = self.b
        incoming = [adjoints.take(result) for result in op.results]
        arms, outgoing = [], []
        for forward in op.regions:
            with b.inside() as arm:
                inner = Adjoints(b)
                for value, adjoint in zip(forward.yields, incoming, strict=True):
                    self.add(inner, value, adjoint)
                self.region(forward, inner)
            arms.append(arm)
            outgoing.append(inner.of)
        reached = list(outgoing[0] | outgoing[1])
        if not reached and not any(arm.ops for arm in arms):
            return  # so that nothing seems to need its condition
        for arm, found in zip(arms, outgoing, strict=True):
            with b.inside(arm):
                arm.yields = [_read(b, found.get(value), value) for value in reached]
        b.span = op.span
        branch = b.add(If(op.condition, *arms))
        branch.mirror = op
        for value, result in zip(reached, branch.results, strict=True):
            adjoints.add(value, Adjoint.of(b, result, all(_alive(found.get(value)) for found in outgoing)))

    def loop(self, op: Loop, adjoints: Adjoints) -> None:
        """Carries the adjoint of each carried value, and a running sum for each value from outside."""
        b = self.b
        rows = [row for row in op.carried() if self.active(row.param) or self.active(row.result)]
        incoming = [adjoints.take(row.result) for row in rows]
        self.may_die.update(row.param for row, adjoint in zip(rows, incoming, strict=True) if not _alive(adjoint))
        while True:
            params = [_adjoint_value(row.param) for row in rows]
            with b.inside(Region([op.counter.fresh(), *params])) as body:
                inner = Adjoints(b)
                for row, param in zip(rows, params, strict=True):
                    self.add(inner, row.next, Adjoint.of(b, param, row.param not in self.may_die))
                self.region(op.body, inner)
                previous = [inner.take(row.param) for row in rows]
                body.yields = [TRUE, *(_read(b, a, row.param) for row, a in zip(rows, previous, strict=True))]
            dying = {row.param for row, adjoint in zip(rows, previous, strict=True) if not _alive(adjoint)}
            if dying <= self.may_die:
                break
            self.may_die |= dying
        if not rows and not body.ops:
            return

        b.span = op.span
        inits = [_read(b, adjoint, row.param) for row, adjoint in zip(rows, incoming, strict=True)]
        loop = b.add(Loop(op.result if op.exits_early else op.count, TRUE, inits, body))
        loop.descending, loop.mirror, loop.unroll = True, op, op.unroll
        for row, result in zip(rows, loop.results[1:], strict=True):
            self.add(adjoints, row.init, Adjoint.of(b, result, row.param not in self.may_die))
        for value, adjoint in inner.of.items():
            total = _adjoint_value(value)
            with b.inside(body):
                following = b.apply("add", total, adjoint.value)
                following = following if adjoint.masked else b.apply("select", adjoint.alive, following, total)
            adjoints.add(value, Adjoint.of(b, loop.carry(const(total.type, 0), total, following), surely_alive=False))

    def custom(self, op: Custom, adjoints: Adjoints) -> None:
        """The user's derivative sees memory as it was before the call, and what the call overwrote is then zeroed."""
        b, setting, (forward, backward) = self.b, self.setting, op.regions
        returned = [result for result in op.results if result.type.is_float][: len(backward.params)]
        incoming = [adjoints.take(result) for result in returned]
        for result in op.results:
            adjoints.take(result)
        stored = {(inner.buffer, inner.type) for inner in forward.find(Access) if inner.writes}
        stored = {contents for contents in stored if contents in setting.active}
        if any(inner in setting.undo for inner in forward.walk()):
            _Reverser(b, Directions((), undo=setting.undo)).region(forward, Adjoints(b))

        if stored or any(incoming):
            seeds = [b.cast(_read(b, a, r), r.type) for a, r in zip(incoming, returned, strict=True)]
            with b.inside() as copy:
                copy.yields = splice(b, backward, seeds)
            rewrite(self.bind_adjoint, copy)
            if setting.watcher:
                setting.watcher.custom(op, copy)
            alive: Value = TRUE
            if not stored and not any(inner.collective for inner in copy.walk()):
                alive = FALSE
                for adjoint in filter(None, incoming):
                    alive = b.apply("or", alive, adjoint.alive)
            results = b.add(If(alive, copy, Region(yields=[const(value.type, 0) for value in copy.yields]))).results
            for operand, result in zip(op.operands, results, strict=True):
                self.add(adjoints, operand, Adjoint.of(b, b.cast(result, computed_as(result.type)), False))

        if overwritten := stored & {(store.buffer, store.type) for store in forward.find(Store) if store.blind}:
            _Reverser(b, Directions(overwritten, setting.shadows)).region(forward, Adjoints(b))

    def bind_adjoint(self, b: Builder, op: Op) -> list[Value] | None:
        """Points a custom derivative at the real shadows. An array that has none reads as zeros and ignores writes."""
        if not isinstance(op, Access) or not isinstance(op.buffer, AdjointOf):
            return None
        if (op.buffer.primal, op.type) not in self.setting.active or not op.type.is_float:
            return [const(op.type, 0) for _ in op.results]
        shadow, type = self.setting.shadows[op.buffer.primal, op.type], computed_as(op.type)
        if isinstance(op, Load):
            return [b.cast(b.load(shadow, type, op.index), op.type)]
        if isinstance(op, Store | Accumulate):
            return b.add(op.__class__(shadow, op.index, b.cast(op.value, type))).results
        op.operands[0] = shadow
        return None

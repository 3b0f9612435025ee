"""The forward transform: beside each active value, its tangent, from the same partials as the reverse.

It takes a normalised launch with no obstacle in the way, and leaves no custom call.

    a = x[i]; y[i] = sin(a);   ->   a = x[i]; d_a = d_x[i]; y[i] = sin(a); d_y[i] = d_a * cos(a);
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from retrograde.compiler.analysis.flow import written_by
from retrograde.compiler.autodiff.formulas import differentiable_operands, term
from retrograde.compiler.autodiff.matrices import product_tangents
from retrograde.compiler.autodiff.partials import OVERFLOWING, SINGULAR, rule_name
from retrograde.compiler.passes.counterparts import zero_if_spoilt
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.errors import SourceError
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import TRUE, AdjointOf, Buffer, Op, Region, Space, Value, const, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Apply, Custom, If, Load, Loop, MatrixProduct, Shuffle
from retrograde.ir.types import BOOL, computed_as


def push_forward(launch: Launch, active: Container[object], given: Mapping[Value, Value]) -> None:
    """Adds tangents in place. `given` has those of the arguments. The threads then yield their results' tangents."""
    body, pusher = launch.body, Pusher(active, given)
    pusher.b.region = start = Region()
    for argument, tangent in given.items():
        if argument.type.is_float:
            pusher.tangents[argument] = pusher.b.cast(tangent, computed_as(tangent.type))
    pusher.region(body)
    with pusher.b.inside(body):
        body.yields = [pusher.b.cast(pusher.read(v), v.type) if v.type.is_float else v for v in body.yields]
    for b, op in rebuild(launch.blocks.body):
        if isinstance(op, Alloc) and op.buffer in pusher.twins:
            b.add(Alloc(pusher.twins[op.buffer], *op.operands))
        b.add(op)
    body.ops[:0] = start.ops
    substitute(body, pusher.replaced)
    dissolve_custom_calls(body)


def _mended(b: Builder, op: Apply, tangent: Value, value: Value) -> Value:
    """Zero in place of a term that would spoil a result that is smooth, as in `sqrt(fmax(x, 0))` or a sigmoid."""
    name = rule_name(op.function)
    if name in OVERFLOWING:
        return b.apply("select", b.apply("isinf", op.result, type=BOOL), 0, value)
    return zero_if_spoilt(b, tangent, value) if name in SINGULAR else value


def _without_tangent(b: Builder, op: Op) -> list[Value] | None:
    """An array that a pushforward names, and that has no tangent, reads as zeros and ignores writes."""
    is_absent = isinstance(op, Access) and isinstance(op.buffer, AdjointOf)
    return [const(result.type, 0) for result in op.results] if is_absent else None


class Pusher:
    def __init__(self, active: Container[object], given: Mapping[Value, Value]) -> None:
        self.b, self.active = Builder(), active
        self.tangents: dict[Value, Value] = {}  # one that is absent is zero
        self.twins = {a: t for a, t in given.items() if isinstance(a, Buffer) and isinstance(t, Buffer)}
        self.replaced: dict[Value, Value] = {}

    def is_active(self, value: Value) -> bool:
        return value.type.is_float and value in self.active

    def read(self, value: Value) -> Value:
        return self.tangents.get(value) or const(computed_as(value.type), 0)

    def new(self, value: Value) -> Value:
        self.tangents[value] = Value(computed_as(value.type), value.name and f"d_{value.name}")
        return self.tangents[value]

    def twin(self, buffer: Buffer) -> Buffer:
        if buffer not in self.twins:
            if buffer.space is Space.GLOBAL:
                cause = f"values pass through the variable '{buffer.name}', which has no tangent in forward mode"
                raise SourceError(self.b.span, cause, "Pass that memory as an argument.")
            self.twins[buffer] = buffer.fresh()
            self.twins[buffer].name = f"d_{buffer.name}"
        return self.twins[buffer]

    def region(self, region: Region) -> None:
        self.b.refill(region, self.operation)

    def operation(self, op: Op) -> None:
        if isinstance(op, Loop):
            self.loop(op)
        elif isinstance(op, Custom):
            self.custom(op)
        else:
            self.b.add(op)
        if isinstance(op, Apply) and self.is_active(op.result):
            self.arithmetic(op)
        elif isinstance(op, Access) and op.type.is_float and (op.buffer, op.type) in self.active:
            self.access(op)
        elif isinstance(op, If):
            self.branch(op)
        elif isinstance(op, Shuffle) and self.is_active(op.result):
            shuffle = Shuffle(op.mode, op.operands[0], self.read(op.operands[1]), *op.operands[2:])
            self.tangents[op.result] = self.b.add(shuffle).result
        elif isinstance(op, MatrixProduct) and any(map(self.is_active, op.results)):
            tangents = product_tangents(self.b, op, self.read, self.is_active)
            self.tangents.update(zip(op.results, tangents, strict=True))

    def arithmetic(self, op: Apply) -> None:
        b, type, total = self.b, computed_as(op.result.type), None
        for position in differentiable_operands(op) or ():
            if tangent := self.tangents.get(op.operands[position]):
                value, condition, finite = term(b, op, position, tangent)
                value = value if finite else _mended(b, op, tangent, value)
                value = b.cast(value if condition is TRUE else b.apply("select", condition, value, 0), type)
                total = b.apply("add", total, value) if total else value
        if total:
            self.tangents[op.result] = total
            total.name = total.name or (op.result.name and total.op and f"d_{op.result.name}") or ""

    def access(self, op: Access) -> None:
        copy = op.clone({op.buffer: self.twin(op.buffer)})
        if isinstance(op, Load):
            self.tangents[op.result] = self.b.cast(self.b.add(copy).result, computed_as(op.type))
        else:
            copy.operands[2] = self.b.cast(self.read(op.value), op.type)
            self.b.add(copy)

    def branch(self, op: If) -> None:
        positions = [position for position, result in enumerate(op.results) if self.is_active(result)]
        for arm in op.regions:
            self.region(arm)
            arm.yields += [self.read(arm.yields[position]) for position in positions]
        for position in positions:
            op.add_result(self.new(op.results[position]))

    def loop(self, op: Loop) -> None:
        rows = [row for row in op.carried() if self.is_active(row.param) or self.is_active(row.result)]
        params = [self.new(row.param) for row in rows]
        self.region(op.body)
        for row, param in zip(rows, params, strict=True):
            self.tangents[row.result] = op.carry(self.read(row.init), param, self.read(row.next))
        self.b.add(op)

    def custom(self, op: Custom) -> None:
        """The pushforward does the call's work too: it yields the results, and then the floats' tangents."""
        b, (forward, pushforward) = self.b, op.regions
        stored = {(inner.buffer, inner.type) for inner in forward.find(Access) if written_by(inner)}
        if not any(map(self.is_active, op.results)) and not any(contents in self.active for contents in stored):
            b.add(op)
            return
        floats = [result for result in op.results if result.type.is_float]
        if not op.pushes or len(pushforward.yields) != len(op.results) + len(floats):
            raise SourceError(
                op.span,
                f"'{op.name}' takes pointers or works with other threads, and has a custom pullback, "
                "so forward mode needs a pushforward for it",
                f"Write {op.name}_pushforward beside the pullback.",
            )
        seeds = [b.cast(self.read(value), p.type) for p, value in zip(pushforward.params, op.operands, strict=True)]
        mapping = dict(zip(pushforward.params, seeds, strict=True))
        for inner in pushforward.find(Access):
            if isinstance(inner.buffer, AdjointOf):
                primal = inner.buffer.primal
                has_twin = primal.space in (Space.LOCAL, Space.SHARED) or primal in self.twins
                if has_twin and (primal, inner.type) in self.active:
                    mapping[inner.buffer] = self.twin(primal)
        substitute(pushforward, mapping)
        rewrite(_without_tangent, pushforward)
        b.region.ops += pushforward.ops
        yields = [self.replaced.get(value, value) for value in pushforward.yields]  # it may pass on an earlier result
        self.replaced.update(zip(op.results, yields, strict=False))
        for result, tangent in zip(floats, pushforward.yields[len(op.results) :], strict=True):
            self.tangents[result] = b.cast(tangent, computed_as(result.type))

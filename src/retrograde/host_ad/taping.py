"""Rewrites a host function so that it records itself: each number that may carry a derivative gets an id."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from retrograde.compiler.analysis.activity import carriers
from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.autodiff.formulas import differentiable_operands, term
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.errors import SourceError
from retrograde.host_ad.code import FLOATS, floats_among
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Value, const, free_in, substitute
from retrograde.ir.hosts import External, KernelLaunch, Service
from retrograde.ir.ops import BIT_TRICKS, Alloc, Apply, Custom, Distance, If, Load, Loop, Offset, Opaque, Shadow, Store
from retrograde.ir.types import F32, F64, I64, POINTER, U32, Scalar, computed_as, scalars_in

PASSIVE = const(U32, 0)


class Obstruct(Service):
    """An operation with no derivative, which is refused if one is needed."""

    def __init__(self, id: Value, source: Value, cause: str) -> None:
        super().__init__("obstruct", "{r0} = run.obstruct({0}, {1});", [id, source], [U32])
        self.cause = cause


class TapedLaunch(Op):
    """Operands: as a `KernelLaunch`'s, then an id for each of its arguments."""

    def __init__(self, launch: KernelLaunch, ids: Sequence[Value]) -> None:
        super().__init__([*launch.operands, *ids])
        self.number, self.count = launch.number, len(ids)


class Enter(Op):
    """Starts a call whose inside is not recorded. Operands: the pointers that it is given, then its floats' ids."""

    def __init__(self, pointers: Sequence[Value], ids: Sequence[Value], has_pullback: bool) -> None:
        super().__init__([*pointers, *ids])
        self.pointers, self.has_pullback = len(pointers), has_pullback


class Leave(Op):
    """Ends it, and gives its float results' ids. `pullback` takes the pointers, then the seeds."""

    def __init__(self, pullback: Region, pointers: int) -> None:
        super().__init__([], [U32] * (len(pullback.params) - pointers), [pullback])
        self.pointers = pointers


class LeaveUnknown(Op):
    """Ends one that has no derivative, and gives its float results' ids."""

    def __init__(self, call: External) -> None:
        super().__init__([], [U32 for result in call.results if result.type.is_float])
        self.cause, self.advice = f"'{call.name}' has no body here, and a named output depends on it", call.advice


def tape(body: Region) -> dict[Value, Value]:
    """Gives the id of each value that has one. Those of the parameters are for the caller to bind."""
    taper = _Taper(_carriers(body))
    taper.ids = {param: Value(U32, f"{param.name}_id") for param in body.params if param.type.is_float}
    taper.function(body)
    return taper.ids


def _carried_by(op: Apply) -> list[Value]:
    return [value for operands in carriers(op, differentiable_operands) for value in operands]


def _carriers(body: Region) -> set[Value]:
    """Floats, and the integers that may be a float's bits where that could matter."""
    following: dict[Value, list[Value]] = defaultdict(list)
    preceding: dict[Value, list[Value]] = defaultdict(list)
    starts, kept = list(body.params), list[Value]()
    for op in body.walk():
        for value, sources in [(op.result, _carried_by(op))] if isinstance(op, Apply) else merges(op):
            preceding[value] += [source for source in sources if source.type.is_integer and value.type.is_integer]
            for source in sources:
                following[source].append(value)
        starts += op.results if isinstance(op, Load | Custom | External) else ()
        if isinstance(op, Store | KernelLaunch):
            kept += [op.value] if isinstance(op, Store) else op.arguments
        elif isinstance(op, Apply) and op.function in BIT_TRICKS:
            kept += op.operands
    bits = [value for value in reachable(kept, preceding.__getitem__) if isinstance(value.op, Load)]
    starts = [value for value in starts if value.type.is_float] + [value for value in bits if value.type.is_integer]
    return reachable(starts, following.__getitem__)


class _Taper:
    def __init__(self, carriers: set[Value], records: bool = True) -> None:
        self.carriers, self.records = carriers, records
        self.ids: dict[Value, Value] = {}
        self.b = Builder()
        self.allocations: list[Op] = []

    def id(self, value: Value) -> Value:
        return self.ids.get(value, PASSIVE)

    def serve(self, template: str, operands: Iterable[Value], result: Scalar | Value | None = None) -> Service:
        service = self.b.add(Service("", template, operands))
        if result:
            service.add_result(result)
        return service

    def function(self, body: Region) -> None:
        """Its arrays last as long as it does."""
        outer, self.allocations = self.allocations, []
        self.region(body)
        body.ops[:0], self.allocations = self.allocations, outer

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        with self.b.inside(region):
            for op in ops:
                self.b.span = op.span
                self.operation(op)

    def operation(self, op: Op) -> None:
        b = self.b
        if isinstance(op, Apply):
            self.apply(b.add(op))
        elif isinstance(op, Load | Store):
            self.access(op)
        elif isinstance(op, Offset):
            self.compute(op.result, "advance", op.operands[0], b.apply("mul", b.cast(op.operands[1], I64), op.stride))
        elif isinstance(op, Distance):
            self.compute(op.result, "cast", b.apply("div", b.apply("distance", *op.operands, type=I64), op.stride))
        elif isinstance(op, Alloc):
            with b.inside() as made:
                self.serve(f"{{r0}} = run.allocate({op.buffer.size}, Space::host);", [], op.buffer)
            self.allocations += made.ops
        elif isinstance(op, Shadow):
            self.serve("{r0} = run.shadow({0});", op.operands, op.result)
        elif isinstance(op, KernelLaunch):
            b.add(TapedLaunch(op, [self.id(value) for value in op.arguments]))
        elif isinstance(op, If):
            self.branch(op)
        elif isinstance(op, Loop):
            self.loop(op)
        elif isinstance(op, Custom):
            self.custom(op)
        elif isinstance(op, External):
            self.external(op)
        elif isinstance(op, Opaque) and op.what == "__trap":
            self.serve('run.fail("an assertion failed");', [])
        elif isinstance(op, Opaque) and op.what in ("clock", "clock64"):
            self.serve("{r0} = (long long)(1000 * run.milliseconds());", [], op.result)
        elif isinstance(op, Service) or (isinstance(op, Opaque) and op.what == "printf"):
            b.add(op)
        else:
            raise SourceError(op.span, "only a kernel can do this, but a host function reaches it")

    def compute(self, result: Value, function: str, *operands: Value) -> None:
        apply = self.b.add(Apply(function, operands, result.type))
        apply.results.clear()
        apply.add_result(result)

    def access(self, op: Load | Store) -> None:
        b, type, address = self.b, op.type, op.operands[0]
        if not (isinstance(op.index, Const) and op.index.value == 0):
            address = b.apply("advance", address, b.apply("mul", b.cast(op.index, I64), type.size), type=POINTER)
        described = f"{type.size}, {type.name if type in FLOATS else 0}"
        if type is POINTER:
            self.serve(f"run.{'load' if op.reads else 'store'}_pointer({{0}});", [address])
        elif op.writes:
            self.serve(f"run.store({{0}}, {described}, {{1}});", [address, self.id(op.value)])
        elif op.result in self.carriers:
            self.ids[op.result] = self.serve(f"{{r0}} = run.load({{0}}, {described});", [address], U32).result
        else:
            self.serve(f"run.load({{0}}, {described});", [address])
        if op.writes:
            self.serve(f"write<{type.cuda}>({{0}}, {{1}});", [address, op.value])
        else:
            self.serve(f"{{r0}} = read<{type.cuda}>({{0}});", [address], op.result)

    def apply(self, op: Apply) -> None:
        b, result = self.b, op.result
        sources = [value for value in _carried_by(op) if value in self.ids]
        if not sources:
            return
        if op.function == "select":
            found = b.apply("select", op.operands[0], *map(self.id, op.operands[1:]))
        elif op.function == "cast" and result.type.is_float and sources[0].type.is_float:
            found = self.id(sources[0])
        else:
            varied = self.id(sources[0])
            for source in sources[1:]:
                varied = b.apply("or", varied, self.id(source))
            (found,) = b.guarded(b.apply("ne", varied, PASSIVE), lambda: [self.record(op, sources)])
        found.name = found.name or (result.name and f"{result.name}_id")
        self.ids[result] = found

    def record(self, op: Apply, sources: list[Value]) -> Value:
        b, id = self.b, PASSIVE
        positions = differentiable_operands(op) if op.result.type.is_float and op.function not in BIT_TRICKS else None
        made: Value = id
        for at, operand in enumerate(op.operands):
            if operand not in sources:
                continue
            if positions is not None and at in positions:
                slope, condition, _ = term(b, op, at, const(computed_as(op.result.type), 1))
                source = self.id(operand) if condition is TRUE else b.apply("select", condition, self.id(operand), id)
                made = self.serve("{r0} = run.depend({0}, {1}, {2});", [made, source, b.cast(slope, F64)], U32).result
            elif not operand.type.is_float or not op.result.type.is_float or op.function in BIT_TRICKS:
                made = b.add(Obstruct(made, self.id(operand), "a float's bits are used as another type's")).result
            elif positions is None:
                made = b.add(Obstruct(made, self.id(operand), f"'{op.function}' has no derivative rule")).result
        return made

    def branch(self, op: If) -> None:
        for arm in op.regions:
            self.region(arm)
        for at, result in enumerate(list(op.results)):
            if result in self.carriers:
                self.ids[result] = op.add_result(U32, result.name and f"{result.name}_id")
                for arm in op.regions:
                    arm.yields.append(self.id(arm.yields[at]))
        self.b.add(op)

    def loop(self, op: Loop) -> None:
        rows = [row for row in op.carried() if row.param in self.carriers]
        for row in rows:
            self.ids[row.param] = Value(U32, row.param.name and f"{row.param.name}_id")
        self.region(op.body)
        with self.b.inside(op.body):
            self.serve("run.iterate();", [])
        for row in rows:
            self.ids[row.result] = op.carry(self.id(row.init), self.ids[row.param], self.id(row.next))
        op.unroll = None
        self.b.add(op)

    def external(self, op: External) -> None:
        b = self.b
        if self.records:
            ids = [self.id(value) for value in op.operands if value.type.is_float]
            b.add(Enter([op.operands[at] for at in op.arrays], ids, has_pullback=False))
        for at, type in op.arrays.items():
            scalars = scalars_in(type.pointee) or {F32, U32}  # `void*` may lead to anything
            flags = not type.const, floats_among(scalars), not all(scalar.is_float for scalar in scalars)
            self.serve("run.lend({{0}}, {:d}, {}, {:d});".format(*flags), [op.operands[at]])
        b.add(op)
        self.serve("run.take_back();", [])
        if self.records:
            self.ids.update(zip(op.results, b.add(LeaveUnknown(op)).results, strict=False))

    def custom(self, op: Custom) -> None:
        forward, backward = op.regions
        dissolve_custom_calls(forward)
        _require_plain_pointers(op)
        pointers = [value for value in free_in([op]) if value.type is POINTER]
        self.b.add(Enter(pointers, [self.id(value) for value in op.operands], has_pullback=True))
        recalled = [Value(POINTER, pointer.name) for pointer in pointers]
        substitute(backward, dict(zip(pointers, recalled, strict=True)))
        backward.params[:0] = recalled
        passive = _Taper(set(), records=False)
        passive.region(forward)
        self.allocations += passive.allocations
        passive.function(backward)
        self.b.region.ops += forward.ops
        for result, value in zip(op.results, forward.yields, strict=True):
            self.compute(result, "cast", value)
        floats = [result for result in op.results if result.type.is_float]
        self.ids.update(zip(floats, self.b.add(Leave(backward, len(pointers))).results, strict=False))


def _require_plain_pointers(op: Custom) -> None:
    """The run keeps what a call's pointers lead to. It cannot follow those that lie in that memory."""
    own = {inner.buffer for inner in op.walk() if isinstance(inner, Alloc)}
    for inner in op.walk():
        if isinstance(inner, Load | Store) and inner.type is POINTER:
            base = inner.operands[0]
            while isinstance(base.op, Offset):
                base = base.op.operands[0]
            if base not in own:
                cause = f"'{op.name}' has a custom derivative, and reaches memory through a pointer within an object"
                raise SourceError(inner.span, cause, "Pass the pointer itself.")

"""Makes a host function record itself on a tape as it runs, since its control flow and pointers are known only then.

Each number that may carry a derivative gets an id: its place on the tape, or 0 if it depends on no named input. The
result has no parameters, results or memory operations, only statements that use `run` (csrc/host_ad/program.h).

    y[0] = a * b;    becomes    id = a_id | b_id ? run.depend(run.depend(0, a_id, b), b_id, a) : 0;
                                run.store(y, 4, F32, id), write<float>(y, a * b);
"""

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
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, const, free_in, remove, substitute
from retrograde.ir.hosts import External, KernelLaunch, Service
from retrograde.ir.ops import BIT_TRICKS, Alloc, Apply, Custom, Distance, If, Load, Loop, Offset, Opaque, Shadow, Store
from retrograde.ir.types import F32, F64, I32, I64, POINTER, U32, Scalar, computed_as, scalars_in

PASSIVE = const(U32, 0)
_LAUNCH = """{{
  const Shape shape = {{{{{}, {}, {}}}, {{{}, {}, {}}}, {}}};
  Operand operands[] = {{OPERANDS}};
  reach_NUMBER(shape, operands);
  run.launch(kernel_NUMBER, shape, operands);
}}"""
_ENTER = """{{
  void* const pointers[] = {{POINTERS}};
  const Id ids[] = {{IDS}};
  run.enter(pointers, {}, ids, {}, {});
}}"""


class Obstruct(Service):
    """An operation with no derivative, which is refused if one is needed."""

    def __init__(self, id: Value, source: Value, cause: str) -> None:
        super().__init__("obstruct", "{r0} = run.obstruct({0}, {1});", [id, source], [U32])
        self.cause = cause


class Leave(Op):
    """Ends a call whose inside is not recorded, and gives its float results' ids.

    Its region is the pullback, which takes the call's pointers and then the seeds. If it has none, `cause` says so.
    """

    cause = advice = ""


def drop_annotations(body: Region) -> None:
    """Removes what our headers tell only the compiler. An event waits for the device only if some time is asked for."""
    is_timed = any(op.what == "events_are_timed" for op in body.find(Service))
    untimed = [op for op in body.find(Service) if op.what == "event_time" and not is_timed]
    remove(body, {*untimed, *(op for op in body.find(Service) if op.what in ("on_device", "events_are_timed"))})
    substitute(body, {op.result: const(F64, 0) for op in untimed})


def tape(body: Region) -> None:
    taper = _Taper(_carriers(body))
    start = taper.b.region
    taper.take_arguments(body)
    taper.function(body)
    with taper.b.inside(body):
        for at, value in enumerate(body.yields):
            taper.serve(f"results[{at}] = {_operand(value)};", [value, taper.id(value)])
    body.params, body.ops, body.yields = [], [*start.ops, *body.ops], []


def _operand(value: Value) -> str:
    """The template of an `Operand`, from a value and its id."""
    return "{{bits<" + value.type.cuda + ">({}), {}, {{}}}}"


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
        if isinstance(op, Load | Custom | External):
            starts += op.results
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

    def take_arguments(self, body: Region) -> None:
        """Defines the function's parameters, their ids, and the constant tables that it uses."""
        for at, param in enumerate(body.params):
            self.serve(f"{{r0}} = read<{param.type.cuda}>(&arguments[{at}].value);", [], param)
            if param.type.is_float:
                self.ids[param] = self.serve(f"{{r0}} = arguments[{at}].id;", [], Value(U32, f"{param.name}_id")).result
        for table in free_in(body.ops):
            if isinstance(table, Buffer) and table.space is Space.TABLE:
                data = table.contents.ljust(table.size or 0, b"\0")
                text = "".join(
                    c if " " <= c <= "~" and c not in '"\\?{}' else f"\\{ord(c):03o}" for c in map(chr, data)
                )
                self.serve(f'{{r0}} = run.table("{text}", {len(data)});', [], table)

    def function(self, body: Region) -> None:
        """Its arrays last as long as it does."""
        outer, self.allocations = self.allocations, []
        self.region(body)
        body.ops[:0], self.allocations = self.allocations, outer

    def region(self, region: Region) -> None:
        self.b.refill(region, self.operation)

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
            self.launch(op)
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
        elif isinstance(op, Opaque) and op.what == "printf":
            self.serve(f"run.print(nullptr, {op.template.removeprefix('printf(')}", op.operands)
        elif isinstance(op, Service):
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

    def launch(self, op: KernelLaunch) -> None:
        operands = ", ".join(map(_operand, op.arguments)) or "{{}}"
        pairs = (each for value in op.arguments for each in (value, self.id(value)))
        self.serve(_LAUNCH.replace("OPERANDS", operands).replace("NUMBER", str(op.number)), [*op.operands[:7], *pairs])

    def enter(self, pointers: Sequence[Value], operands: Sequence[Value], has_pullback: bool) -> None:
        """Starts a call whose inside is not recorded."""
        ids = [self.id(value) for value in operands if value.type.is_float]
        lists = [", ".join("{}" for _ in values) or "0" for values in (pointers, ids)]
        template = _ENTER.replace("POINTERS", lists[0]).replace("IDS", lists[1])
        self.serve(template, [*pointers, *ids, *(const(I32, n) for n in (len(pointers), len(ids), has_pullback))])

    def leave(self, floats: Sequence[Value], *pullback: Region) -> Leave:
        leave = self.b.add(Leave([], [U32] * len(floats), pullback))
        self.ids.update(zip(floats, leave.results, strict=True))
        return leave

    def external(self, op: External) -> None:
        if self.records:
            self.enter([op.operands[at] for at in op.arrays], op.operands, has_pullback=False)
        for at, type in op.arrays.items():
            scalars = scalars_in(type.pointee) or {F32, U32}  # `void*` may lead to anything
            flags = not type.const, floats_among(scalars), not all(scalar.is_float for scalar in scalars)
            self.serve("run.lend({{0}}, {:d}, {}, {:d});".format(*flags), [op.operands[at]])
        self.b.add(op)
        self.serve("run.take_back();", [])
        if self.records:
            leave = self.leave([result for result in op.results if result.type.is_float])
            leave.cause, leave.advice = f"'{op.name}' has no body here, and a named output depends on it", op.advice

    def custom(self, op: Custom) -> None:
        forward, backward = op.regions
        dissolve_custom_calls(forward)
        _require_plain_pointers(op)
        pointers = [value for value in free_in([op]) if value.type is POINTER]
        self.enter(pointers, op.operands, has_pullback=True)
        floats = [result for result in op.results if result.type.is_float][: len(backward.params)]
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
        self.leave(floats, backward)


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

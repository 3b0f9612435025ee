"""The forward transform of a host function. Its pointers are known only when it runs, so the run finds their twins.

A twin is memory with the same layout, for tangents. What forward mode cannot follow fails when a tangent reaches it.

    y[0] = a * b;        becomes    y[0] = a * b, run.twin(y)[0] = d_a * b + a * d_b;
    k<<<g, b>>>(y, s);   becomes    k_with_tangents<<<g, b>>>(y, s, run.twin(y), d_s);
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import carriers
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.forward import Pusher
from retrograde.compiler.driver import as_launch
from retrograde.compiler.passes.normalise import dissolve_custom_calls, inlined
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.dispatch.adjoints import find_slots
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.rearranged import Rearranged
from retrograde.dispatch.tangents import TangentFunction
from retrograde.errors import SourceError
from retrograde.host_ad.kernels import describe_parameters
from retrograde.host_ad.launches import LaunchedKernel
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, NULL, TRUE, Function, Op, Value, const, free_in, substitute
from retrograde.ir.hosts import External, HostEntry, KernelLaunch, Service
from retrograde.ir.ops import Apply, Custom, If, Load, Loop, Offset, Shadow, Store
from retrograde.ir.types import BOOL, I64, POINTER, computed_as
from retrograde.limits import compilation

_AS_INTEGERS = "forward mode cannot follow floats that have a tangent where they are taken as integers or bytes"


class _PushedKernel(NamedTuple):
    """What a launch needs to know. Positions count its flattened parameters and then its variables."""

    tangent: TangentFunction | None  # None if it writes no floats, or has a `refusal`
    refusal: str
    written: frozenset[int]
    opaque: list[int]  # the arrays that it takes as integers, and not only to index others


def _describe(kernel: Instantiation) -> _PushedKernel:
    function = Rearranged(kernel, variables=tuple(variable.name for variable in kernel.signature.variables))
    usage, signature = function.usage, function.signature
    slots = find_slots(signature, None, usage.floats, usage.floats)
    floats = {position for slot in slots for position in slot.positions}
    rows = describe_parameters(as_launch(function.lower()), signature)
    others = [at for at in function.pointers if at not in floats and at in usage.loaded | usage.written]
    opaque = [
        at
        for at in others
        if at in usage.written or not rows[at]["only_indexes"] or any(row["sources"] >> at % 64 & 1 for row in rows)
    ]
    if any(rows[at]["sources"] >> source % 64 & 1 for at in others for source in floats):
        return _PushedKernel(
            None, f"{signature.name} stores the bits of floats as integers: {_AS_INTEGERS}", usage.written, []
        )
    if usage.written.isdisjoint(floats):
        return _PushedKernel(None, "", usage.written, opaque)
    try:
        tangent = TangentFunction(function, frozenset(slot.parameter for slot in slots))
        tangent.usage  # noqa: B018  (raises now what cannot be differentiated)
    except SourceError as error:
        return _PushedKernel(None, f"{signature.name} has no forward mode: {error}", usage.written, [])
    return _PushedKernel(tangent, "", usage.written, opaque)


@compilation
def push_program(entry: HostEntry, primal: Instantiation, given: Sequence[int], named: Container[int]) -> None:
    """The leaves at the positions `given` get tangents as more parameters, of which those `named` count."""
    kernels = [_describe(LaunchedKernel(primal, number)) for number in range(len(entry.kernels))]
    numbers = {}
    for number, kernel in enumerate(kernels):
        if kernel.tangent:
            numbers[number] = len(entry.kernels)
            entry.kernels.append(kernel.tangent.lower())
    body, pusher = inlined(entry.function, forward_mode=True), _ProgramPusher(kernels, numbers)
    added, start = [body.params[at].fresh() for at in given], pusher.b.region
    for at, tangent in zip(given, added, strict=True):
        param, tangent.name = body.params[at], f"d_{tangent.name}"
        if at in named and param.type is POINTER:
            pusher.b.add(Service("pair", "run.pair({0}, {1});", [param, tangent]))
        elif at in named:
            pusher.tangents[param] = pusher.b.cast(tangent, computed_as(param.type))
    pusher.region(body)
    with pusher.b.inside(body):
        body.yields = [pusher.b.cast(pusher.read(v), v.type) if v.type.is_float else v for v in body.yields]
    body.ops[:0], body.params = start.ops, [*body.params, *added]
    substitute(body, pusher.replaced)
    entry.function = Function(entry.function.name, body, entry.function.span)


def _twin(b: Builder, pointer: Value, gets_tangents: Value) -> Value:
    return b.add(Service("twin", "{r0} = run.twin({0}, {1});", [pointer, gets_tangents], [POINTER])).result


class _ProgramPusher(Pusher):
    def __init__(self, kernels: Sequence[_PushedKernel], numbers: dict[int, int]) -> None:
        super().__init__((), {})
        self.kernels, self.numbers = kernels, numbers

    def is_active(self, value: Value) -> bool:
        return value.type.is_float

    def any_moves(self, values: Iterable[Value]) -> Value:
        """Whether any of these floats has a tangent, or any of these pointers leads to some."""
        b, found = self.b, FALSE
        for value in values:
            if value.type is POINTER:
                moves = b.add(Service("has_tangents", "{r0} = run.has_tangents({0}, 0);", [value], [BOOL])).result
            elif value in self.tangents:
                moves = b.apply("ne", self.tangents[value], 0)
            else:
                continue
            found = moves if found is FALSE else b.apply("or", found, moves)  # type: ignore[assignment]
        return found

    def refuse(self, condition: Value, cause: str) -> None:
        if condition is not FALSE:
            text = json.dumps(cause.replace("?", "")).replace("{", "{{").replace("}", "}}")
            with self.b.when(condition):
                self.b.add(Service("fail", f"run.fail({text});", []))

    def operation(self, op: Op) -> None:
        b = self.b
        if isinstance(op, Loop):
            return self.loop(op)
        if isinstance(op, Custom):
            return self.custom(op)
        if isinstance(op, KernelLaunch):
            return self.launch(op)
        if isinstance(op, External):
            self.refuse(
                self.any_moves(op.operands), f"'{op.name}' has no body here, so forward mode needs a pushforward for it"
            )
        b.add(op)
        if isinstance(op, Apply):
            cause = f"'{op.function}' has no derivative rule" if op.result.type.is_float else _AS_INTEGERS
            self.refuse(self.any_moves(carriers(op, differentiable_operands)[1]), cause)
            if op.result.type.is_float:
                self.arithmetic(op)
        elif isinstance(op, Load | Store):
            self.access(op)
        elif isinstance(op, If):
            self.branch(op)
        elif isinstance(op, Service) and op.what == "copy":
            b.add(Service("copy_tangents", "run.copy_tangents({0}, {1}, {2});", op.operands))
        elif isinstance(op, Service) and op.what == "fill":
            b.add(Service("copy_tangents", "run.copy_tangents({0}, nullptr, {1});", op.operands[::2]))
        return None

    def access(self, op: Load | Store) -> None:  # type: ignore[override]
        b, type = self.b, op.type
        address = b.add(Offset(op.operands[0], op.index, type.size)).result
        if isinstance(op, Load) and type.is_float:
            self.tangents[op.result] = b.cast(b.load(_twin(b, address, FALSE), type), computed_as(type))
        elif type.is_float:
            b.store(_twin(b, address, self.any_moves([op.value])), b.cast(self.read(op.value), type))
        elif isinstance(op, Load):
            test = Service(
                "has_tangents", "{r0} = run.has_tangents({0}, {1});", [address, const(I64, type.size)], [BOOL]
            )
            self.refuse(b.add(test).result, _AS_INTEGERS)
        else:
            b.add(Service("copy_tangents", "run.copy_tangents({0}, nullptr, {1});", [address, const(I64, type.size)]))

    def launch(self, op: KernelLaunch) -> None:
        (tangent, refusal, written, opaque), arguments = self.kernels[op.number], op.arguments
        self.refuse(
            self.any_moves(arguments[at] for at in opaque), f"{_AS_INTEGERS}: give those an allocation of their own"
        )
        if refusal:
            self.refuse(self.any_moves(arguments), refusal)
        if tangent:
            moves, floats = self.any_moves(arguments), {at for slot in tangent.slots for at in slot.positions}
            for at in tangent.primal_of:
                value = arguments[at]
                if value.type is POINTER:
                    value = _twin(self.b, value, moves if at in written else FALSE) if at in floats else NULL
                op.operands.append(self.b.cast(self.read(value), value.type) if value.type.is_float else value)
            op.number = self.numbers[op.number]
        self.b.add(op)

    def custom(self, op: Custom) -> None:
        """A pushforward does the call's work too: it yields the results, and then the floats' tangents."""
        b, (forward, pushforward) = self.b, op.regions
        floats = [result for result in op.results if result.type.is_float]
        if op.pushes and len(pushforward.yields) == len(op.results) + len(floats):
            pairs = zip(pushforward.params, op.operands, strict=True)
            substitute(pushforward, {param: b.cast(self.read(value), param.type) for param, value in pairs})
            rewrite(lambda b, op: [_twin(b, op.operands[0], TRUE)] if isinstance(op, Shadow) else None, pushforward)
            chosen = pushforward
        else:
            reached = [*op.operands, *(value for value in free_in(forward.ops) if value.type is POINTER)]
            cause = f"'{op.name}' has a custom pullback, so forward mode needs {op.name}_pushforward beside it"
            self.refuse(self.any_moves(reached), cause)
            dissolve_custom_calls(chosen := forward)
        b.region.ops += chosen.ops
        self.replaced.update(
            zip(op.results, (self.replaced.get(value, value) for value in chosen.yields), strict=False)
        )
        for result, tangent in zip(floats, chosen.yields[len(op.results) :], strict=False):
            self.tangents[result] = b.cast(tangent, computed_as(result.type))

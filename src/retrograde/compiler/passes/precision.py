"""Promotes a normalised launch with no custom calls to double, so that its finite differences are accurate.

k(float* y) { y[i] = expf(y[i]); }   ->   k(float* y, double* y_wide) { y_wide[i] = exp(y_wide[i]); }
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Space, Value, const, defined_in, regions_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Apply, Opaque
from retrograde.ir.types import F64, Scalar


def promote_to_double(launch: Launch, in_double: Callable[[Apply], str | None]) -> list[tuple[int, Scalar]]:
    """`in_double` names a function's double form, if it has one.

    The floats of each type in each array move to an array of doubles, at the same indices. For the arguments, those
    are new last parameters: this gives the position and type that each stands for.
    """
    twins: dict[tuple[Buffer, Scalar], Buffer] = {}
    values = [*launch.params, *defined_in(launch.body.ops)]
    declared = {value: value.type for value in values if value.type.is_float}
    for value in declared:
        value.type = F64

    def widened(value: Value) -> Value:
        return const(F64, value.value) if isinstance(value, Const) and value.type.is_float else value

    for region in regions_in(launch.body):
        region.yields = [widened(value) for value in region.yields]
    for b, op in rebuild(launch.body):
        if isinstance(op, Access) and op.type.is_float and op.buffer.space is not Space.TABLE:
            twin = twins.setdefault((op.buffer, op.type), _twin(op.buffer, op.type))
            op.operands[0], op.type, op.wide, op.hint = twin, F64, None, ""
        elif isinstance(op, Apply) and (name := in_double(op)):
            op.function, op.pinned = name, False
        elif isinstance(op, Apply | Opaque | Access):
            _keep_narrow(b, op, declared)
            continue
        op.operands = [widened(value) for value in op.operands]
        b.add(op)

    host = Builder()
    for b, op in rebuild(launch.blocks.body):
        for (buffer, type), twin in twins.items():
            if buffer.op is op:
                b.add(Alloc(twin, *(host.apply("mul", size, F64.size // type.size) for size in op.operands)))
        b.add(op)
    launch.function.body.ops[:0] = host.region.ops
    moved = [(launch.arguments.index(buffer), type) for buffer, type in twins if buffer.space is Space.GLOBAL]
    launch.params.extend(twin for twin in twins.values() if twin.space is Space.GLOBAL)
    return moved


def _twin(buffer: Buffer, type: Scalar) -> Buffer:
    return Buffer(buffer.name, buffer.space, F64, buffer.size and buffer.size * (F64.size // type.size))


def _keep_narrow(b: Builder, op: Op, declared: dict[Value, Scalar]) -> None:
    """What has no double form, such as a bit trick, runs as it was written."""
    op.operands = [b.cast(value, declared.get(value, value.type)) for value in op.operands]
    results, op.results = op.results, []
    b.add(op)
    for result in results:
        if declared.get(result, result.type) is result.type:
            op.add_result(result)
        else:
            cast = b.add(Apply("cast", [op.add_result(declared[result])], F64))
            cast.results = []
            cast.add_result(result)

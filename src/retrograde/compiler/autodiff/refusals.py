"""What lies on the derivative's path and cannot be differentiated."""

from __future__ import annotations

from retrograde.compiler.analysis.activity import Activity, walk_outside_custom
from retrograde.compiler.analysis.flow import computed_from, written_by
from retrograde.errors import SourceError
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import BIT_TRICKS, Access, Alloc, Apply, Atomic, Custom, Opaque, applied

UNKNOWN_ORDER = "The order in which the threads of the forward launch ran is not known to the backward pass."


def refuse_the_undifferentiable(launch: Launch, activity: Activity) -> None:
    """`launch` must hold only what the named outputs depend on."""
    body = launch.body
    used = {*used_in(body.ops), *body.yields}
    for op in body.walk():
        _order_dependent(op, used)
        if isinstance(op, Custom):
            _pullback_writes(op)
    refuse_obstacles(launch, activity)


def refuse_obstacles(launch: Launch, activity: Activity) -> None:
    """This is all that forward mode refuses: its tangents run beside their values, in whatever order the threads do."""
    for op in activity.in_the_way():
        raise _no_rule(op)
    for op in walk_outside_custom(launch.body):
        if isinstance(op, Opaque) and _takes_address_as_integer(op):
            raise _no_rule(op)


def _order_dependent(op: Op, used: set[Value]) -> None:
    if used.isdisjoint(op.results):
        return
    if isinstance(op, Atomic):
        raise _result_of_atomic(op)
    if isinstance(op, Opaque) and op.effect == "unordered":
        cause = f"{op.what} depends on the order of threads or on time, and a named output depends on it"
        raise SourceError(op.span, cause, f"{UNKNOWN_ORDER} For a mask, use __ballot_sync.")


def is_counter(op: Atomic) -> bool:
    return op.type.is_integer and op.function.startswith(("atomicAdd", "atomicSub", "atomicInc", "atomicDec"))


def _result_of_atomic(op: Atomic) -> SourceError:
    cause = f"the result of {op.function} depends on the order of threads, and a named output depends on it"
    advice = "Compute it in a kernel of its own, and pass it in."
    if is_counter(op):
        advice = (
            f"Use vjp, which records a counter's results, unless data decide how often a thread draws one. {advice}"
        )
    return SourceError(op.span, cause, f"{UNKNOWN_ORDER} {advice}")


def _no_rule(op: Op) -> SourceError:
    if isinstance(op, Atomic) and not op.adds:
        cause = f"which thread's value {op.function} keeps depends on the order of threads"
        return SourceError(op.span, cause, f"{UNKNOWN_ORDER} Reduce with shuffles or shared memory instead.")
    if isinstance(op, Atomic) and op.type.is_float and not op.puns.surely:
        return _result_of_atomic(op)
    if isinstance(op, Access) and op.buffer.record:
        cause = f"floats in '{op.buffer.name}' may be used as another type here"
        return SourceError(op.span, cause, "Copy the struct or its fields, or use memcpy.")
    if isinstance(op, Access) and op.writes:
        cause = f"floats in '{op.buffer.name}' are written as another type"
        return SourceError(op.span, cause, "Assign them as floats, or use memset.")
    if isinstance(op, Access):
        cause = f"floats in '{op.buffer.name}' are read as another type"
    elif isinstance(op, Apply):
        has_bits = op.function in BIT_TRICKS or not all(value.type.is_float for value in (*op.operands, op.result))
        cause = "a float's bits are used as another type's" if has_bits else f"'{op.function}' has no derivative rule"
    else:
        cause = f"{op.what if isinstance(op, Opaque) else 'this operation'} has no derivative"
    advice = getattr(op, "advice", "") or (op.span.advice if op.span else "")
    return SourceError(
        op.span, cause, advice or "Move it into a __device__ function, and give that a custom derivative."
    )


def _takes_address_as_integer(op: Opaque) -> bool:
    """Nothing then says what it reads or writes."""
    return any(
        isinstance(each, Buffer) for value in computed_from(op.operands) for each in applied(value, "cast") or ()
    )


def _pullback_writes(op: Custom) -> None:
    backward: Region = op.regions[1]
    own = {inner.buffer for inner in backward.find(Alloc)}
    for inner in backward.walk():
        for buffer in written_by(inner):
            if not isinstance(buffer, AdjointOf) and buffer not in own:
                cause = f"the custom derivative of '{op.name}' writes to '{buffer.name}', which is not an adjoint"
                raise SourceError(inner.span, cause, "Work on a local copy.")

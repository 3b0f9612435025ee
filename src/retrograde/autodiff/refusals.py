"""What lies on the derivative's path and cannot be differentiated."""

from __future__ import annotations

from retrograde.analysis.activity import Activity, walk_outside_custom
from retrograde.analysis.affine import Polynomials
from retrograde.analysis.fields import mistyped
from retrograde.analysis.flow import accesses_by_buffer, reachable, written_by
from retrograde.autodiff.formulas import differentiable_operands
from retrograde.errors import SourceError
from retrograde.ir.core import AdjointOf, Buffer, Const, Op, Region, Space, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import BIT_TRICKS, Access, Alloc, Apply, Atomic, Custom, Fence, Load, Opaque, Store, applied
from retrograde.passes.bits import types_read

_UNKNOWN_ORDER = "The order in which the threads of the forward launch ran is not known to the way back."


def refuse_the_undifferentiable(launch: Launch, activity: Activity) -> None:
    """`launch` must hold only what the named outputs depend on."""
    body = launch.body
    used = {*used_in(body.ops), *body.yields}
    for op in body.walk():
        _order_dependent(op, used)
        if isinstance(op, Custom):
            _pullback_writes(op)
    _refuse_parts_of_floats(body, activity)
    for op in walk_outside_custom(body):
        _no_rule(op, activity)


def refuse_in_forward_mode(launch: Launch, activity: Activity) -> None:
    """Tangents run beside their values, so the order of threads matters only where a float's value depends on it."""
    used = {*used_in(launch.body.ops), *launch.body.yields}
    _refuse_parts_of_floats(launch.body, activity)
    for op in walk_outside_custom(launch.body):
        _no_rule(op, activity)
        if isinstance(op, Atomic) and (op.buffer, op.type) in activity.varied and op.result in activity.useful:
            _order_dependent(op, used)


def _custom_derivative(op: Op) -> str:
    advice = getattr(op, "advice", "") or (op.span.advice if op.span else "")
    return advice or "Move it into a __device__ function, and give that a custom derivative."


def _order_dependent(op: Op, used: set[Value]) -> None:
    if used.isdisjoint(op.results):
        return
    if isinstance(op, Atomic):
        cause = f"the result of {op.function} depends on the order of threads, and a named output depends on it"
        raise SourceError(op.span, cause, f"{_UNKNOWN_ORDER} Compute it in a kernel of its own, and pass it in.")
    if isinstance(op, Opaque) and op.effect == "unordered":
        cause = f"{op.what} depends on the order of threads or on time, and a named output depends on it"
        raise SourceError(op.span, cause, f"{_UNKNOWN_ORDER} For a mask, use __ballot_sync.")


def _no_rule(op: Op, activity: Activity) -> None:
    active = any(result in activity for result in op.results)
    if isinstance(op, Apply) and active and any(value.type.is_float and value in activity for value in op.operands):
        if op.function in BIT_TRICKS or not op.result.type.is_float:
            raise SourceError(op.span, "a float's bits are used as another type's", _custom_derivative(op))
        if differentiable_operands(op) is None:
            raise SourceError(op.span, f"'{op.function}' has no derivative rule", _custom_derivative(op))
    elif isinstance(op, Load) and active and any(n in activity for n in activity.sources_of(op)[1:] if _other(n, op)):
        raise SourceError(op.span, f"floats in '{op.buffer.name}' are read as another type", _custom_derivative(op))
    elif isinstance(op, Access) and op.buffer.element and op.buffer.element.is_float and op.buffer.element != op.type:
        if op.buffer.space is Space.GLOBAL and (op.buffer, op.type) in activity:
            raise SourceError(op.span, f"floats in '{op.buffer.name}' are used as another type", _custom_derivative(op))
    elif isinstance(op, Atomic) and not op.adds and (op.buffer, op.type) in activity:
        cause = f"which thread's value {op.function} keeps depends on the order of threads"
        raise SourceError(op.span, cause, f"{_UNKNOWN_ORDER} Reduce with shuffles or shared memory instead.")
    elif isinstance(op, Opaque):
        outputs = activity.nodes([*op.results, *written_by(op)])
        if any(node in activity for node in outputs) or _takes_address_as_integer(op):
            raise SourceError(op.span, f"{op.what} has no derivative", _custom_derivative(op))


def _refuse_parts_of_floats(body: Region, activity: Activity) -> None:
    """Those that could not be turned into accesses to whole floats."""
    read_as, polynomials = types_read(body), Polynomials()
    for access in body.find(Access):
        buffer = access.buffer
        matters = buffer.record and (buffer in activity.inputs or any(n in activity for n in activity.nodes([buffer])))
        if matters and mistyped(access, polynomials):
            cause = f"floats in '{buffer.name}' may be used as another type here"
            raise SourceError(access.span, cause, "Copy the struct or its fields, or use memcpy.")
    for op in body.find(Store):  # a smaller type that is never read as such can only be meant for the floats
        floats = op.buffer.element
        in_pieces = floats and floats.size > op.type.size and op.type not in read_as[op.buffer]
        if in_pieces and op.buffer.size and (op.buffer, floats) in activity:
            cause = f"floats in '{op.buffer.name}' are written as another type"
            raise SourceError(op.span, cause, "Assign them as floats, or use memset.")


def _other(node: object, load: Load) -> bool:
    return isinstance(node, tuple) and node[1] is not load.type and node[1].is_float


def _takes_address_as_integer(op: Opaque) -> bool:
    """Nothing then says what it reads or writes."""
    parts = reachable(op.operands, lambda value: value.op.operands if isinstance(value.op, Apply) else ())
    return any(isinstance(source, Buffer) for value in parts for source in applied(value, "cast") or ())


def _pullback_writes(op: Custom) -> None:
    backward: Region = op.regions[1]
    own = {inner.buffer for inner in backward.find(Alloc)}
    for inner in backward.walk():
        for buffer in written_by(inner):
            if not isinstance(buffer, AdjointOf) and buffer not in own:
                cause = f"the custom derivative of '{op.name}' writes to '{buffer.name}', which is not an adjoint"
                raise SourceError(inner.span, cause, "Work on a local copy.")


def refuse_blocks_that_communicate(launch: Launch) -> None:
    if not all(isinstance(extent, Const) for extent in launch.grid) and (load := shared_between_blocks(launch)):
        cause = f"'{load.buffer.name}' is read here while other blocks of the same launch may write to it"
        raise SourceError(load.span, cause, f"{_UNKNOWN_ORDER} Read it in a later launch.")


def shared_between_blocks(launch: Launch) -> Load | None:
    """A load that may see another block's write. Without a fence, an atomic or `volatile`, that would be a race."""
    fenced = any(op.function != "__threadfence_block" for op in launch.body.find(Fence))
    polynomials = Polynomials()
    for buffer, accesses in accesses_by_buffer(launch.body).items():
        loads = [op for op in accesses if isinstance(op, Load)]
        writes = [op for op in accesses if op.writes]
        if buffer.space is not Space.GLOBAL or isinstance(buffer, AdjointOf) or not loads or not writes:
            continue
        signals = fenced or any(op.volatile or isinstance(op, Atomic) for op in accesses)
        # Blocks keep to their own part if all accesses move with the block's index alike.
        parts = {
            polynomials.of(op.index).where(lambda atoms: bool({*atoms} & {*launch.block_index})) for op in accesses
        }
        if signals and (len(parts) > 1 or not parts.pop().terms):
            return loads[0]
    return None

"""From the front end's IR to one launch in SSA form. The forward kernel and its gradient both start from this.

It leaves no call, jump or pointer: each access names a buffer and an index. Local arrays are allocated at the top.

    float* p = y + threadIdx.x; *p = twice(*p);   ->   parallel (block) parallel (thread) y[thread] = y[thread] * 2;
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import read_by
from retrograde.compiler.passes.addresses import recover_pointers
from retrograde.compiler.passes.atomic_extrema import recognise_atomic_extrema
from retrograde.compiler.passes.bit_idioms import recognise_bit_idioms
from retrograde.compiler.passes.bits import move_floats_as_floats
from retrograde.compiler.passes.choices import load_before_choosing
from retrograde.compiler.passes.exact import forget_exactness
from retrograde.compiler.passes.inline import Inliner
from retrograde.compiler.passes.pointers import resolve_pointers
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.rounding import pin_rounding
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.swap_loops import recognise_atomic_adds
from retrograde.errors import ArgumentError, SourceError
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Entry, Function, Op, Region, Space, Value, free_in, remove
from retrograde.ir.launch import Extent, Launch, parallel, triple
from retrograde.ir.ops import Alloc, Call, Custom, LaunchValue, Store, applied
from retrograde.ir.types import I64, PointerType, is_untyped

MOST_RECURSION = 64
_MOST_RECURSIVE_CALLS = 2000


def normalise(entry: Entry) -> Launch:
    """The launch's arguments are the entry's parameters and then its variables. Each thread yields its results."""
    if entry.signature.is_program:
        cause = "launches kernels or manages memory, and here a function that runs on the device is needed"
        raise ArgumentError(f"{entry.signature.name} {cause}")
    body = inlined(entry.function, entry.in_forward_mode)
    if any(value.type.kind == "pointer" for value in body.yields):
        raise SourceError(entry.function.span, f"'{entry.signature.name}' returns a pointer, which Python cannot take")
    for param, leaf in zip(body.params, entry.signature.leaves(), strict=False):
        if isinstance(param, Buffer) and isinstance(leaf.type, PointerType):
            param.record = None if param.element else leaf.type.pointee
            param.untyped = is_untyped(leaf.type.pointee)
    for position, scalar in entry.held.items():
        argument = [*body.params, *entry.variables][position]
        assert isinstance(argument, Buffer)
        argument.element, argument.record, argument.untyped = scalar, None, False
    recover_pointers(body)
    resolve_pointers(body)
    _mark_blind_stores(body)
    _read_launch_values_once(body)
    simplify(body)
    promote(body)  # variables that were reached through a pointer that could point to several
    simplify(body)
    prune(body)
    recognise_atomic_adds(body)
    while recognise_atomic_extrema(body) or move_floats_as_floats(body) or recognise_bit_idioms(body):
        simplify(body)
        prune(body)
    forget_exactness(body)
    pin_rounding(body)
    prune(body)
    _hoist_allocations(body)
    return _as_launch(entry, body)


def inlined(function: Function, forward_mode: bool) -> Region:
    """Its body in SSA form, with no calls. Pointers are still values."""
    inliner = Inliner(forward_mode)
    params = function.body.params
    call = Call(function, params, [value.type for value in function.body.yields])
    body = Region(params, [call], call.results)
    for _ in range(MOST_RECURSION):
        inliner.inline(body)
        load_before_choosing(body)
        for custom in body.find(Custom):  # a derivative's own calls are never differentiated
            dissolve_custom_calls(custom.regions[1])
        promote(body)
        simplify(body)
        promote(body)  # arrays whose indices have become literals
        calls = body.find(Call)
        if not calls:
            return body
        if len(calls) > _MOST_RECURSIVE_CALLS:
            break
    raise SourceError(
        calls[0].span and calls[0].span._replace(caller=None),
        f"the recursion of '{calls[0].callee.name}' has no bound that is known when compiling "
        f"(up to {MOST_RECURSION} levels are unrolled)",
        "Write it as a loop.",
    )


def _mark_blind_stores(body: Region) -> None:
    """This must come before any load is replaced by the value that is known to be there."""
    for custom in reversed(body.find(Custom)):  # the outermost call has the last word
        forward = custom.regions[0]
        read = {buffer for op in forward.walk() for buffer in read_by(op)}
        for store in forward.find(Store):
            store.blind = store.buffer not in read


def _read_launch_values_once(body: Region) -> None:
    """So that two addresses with `threadIdx.x` in them can be compared."""
    first: dict[tuple[str, int], LaunchValue] = {}
    rewrite(
        lambda _, op: first.setdefault((op.what, op.axis), op).results if isinstance(op, LaunchValue) else None, body
    )
    body.ops[:0] = first.values()


def _hoist_allocations(body: Region) -> None:
    """Local arrays last as long as the thread, so that the backward pass can reach them."""
    in_derivatives = {op for custom in body.find(Custom) for op in custom.regions[1].find(Alloc)}
    allocations = dict.fromkeys(op for op in body.find(Alloc) if op not in in_derivatives)
    remove(body, allocations)
    body.ops[:0] = allocations


def _as_launch(entry: Entry, body: Region) -> Launch:
    grid, block, shared_bytes = triple("grid_dim", Extent), triple("block_dim", Extent), Value(I64, "shared_mem")
    shared = [
        Alloc(value, None if value.size is not None else shared_bytes)
        for value in free_in(body.ops)
        if type(value) is Buffer and value.space is Space.SHARED
    ]
    params = [*grid, *block, shared_bytes, *body.params, *entry.variables]
    host = Builder(Region(params), entry.function.span)
    host.add(parallel(entry.signature.name, grid, block, shared))
    launch = Launch(Function(entry.signature.name, host.region, entry.function.span))
    launch.body.ops, launch.body.yields = body.ops, body.yields

    values = {"gridDim": grid, "blockDim": block, "blockIdx": launch.block_index, "threadIdx": launch.thread_index}
    rewrite(lambda _, op: [values[op.what][op.axis]] if isinstance(op, LaunchValue) else None, launch.body)
    return launch


def dissolve_custom_calls(*bodies: Region) -> None:
    """Leaves only the value of whatever has a slope of its own. A body may use an earlier one's values."""

    def dissolve(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Custom):
            return None
        b.region.ops += op.regions[0].ops
        return op.regions[0].yields

    rewrite(dissolve, *bodies)
    marks = "with_slope", "detach"
    rewrite(lambda _, op: op.operands[:1] if op.results and applied(op.result, *marks) else None, *bodies)

"""Narrows a normalised launch to one request, and puts it in the form that the analyses expect."""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.passes.branches import merge_branches
from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.passes.leading_tests import move_leading_tests
from retrograde.compiler.passes.limits import join_limits
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.passes.unroll import unroll
from retrograde.ir.builder import rebuild
from retrograde.ir.core import FALSE, Buffer, Region, Space, Value, const, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, Loop
from retrograde.ir.types import I64, U32, U64
from retrograde.plan.request import Request


def is_output(buffer: Buffer) -> bool:
    return buffer.space is Space.GLOBAL


def tidy(body: Region, kept: Callable[[Buffer], bool] = is_output) -> None:
    prune(body, kept, reports=False)
    for _ in range(2):  # a carried value is seen not to change only once its loop has been simplified
        promote(body)
        merge_branches(body)
        changed = simplify(body, distinct_buffers=True)
        prune(body, kept, reports=False)
        if not changed or not any(op.regions for op in body.ops):
            break


def sign_long_indices(body: Region) -> None:
    """`x[i - 1]` is the same place whether or not a `size_t` wraps round, so nothing has to prove that it does not."""
    for b, op in rebuild(body):
        if isinstance(op, Access) and op.index.type is U64:
            op.operands[1] = b.cast(op.index, I64)
        b.add(op)


def subtracts_from_long_indices(body: Region) -> bool:
    polynomials = Polynomials()
    return any(factor < 0 for op in body.find(Access) if op.index.type is U64 for _, factor in polynomials.of(op.index))


def find_loops(body: Region, kept: Callable[[Buffer], bool]) -> None:
    while body.find(Loop):
        hoist_invariants(body)
        tidy(body, kept)
        before = _stepped_in_nests(body)
        count_loops(body)
        tidy(body, kept)
        if join_limits(body) | move_leading_tests(body):
            tidy(body, kept)
        if 0 < _stepped_in_nests(body) < before:  # an inner loop's steps may now be one of the outer loop's
            continue
        # What is left without a plain count, such as `offset /= 2`, would need its state saved.
        unrolled = unroll(body, lambda loop: loop.exits_early)
        if not unrolled:
            hoist_invariants(body)
        tidy(body, kept)
        if not unrolled:
            break


def _stepped_in_nests(body: Region) -> int:
    nests = [loop for loop in body.find(Loop) if loop.body.find(Loop)]
    return sum(row.param.type.is_integer for loop in nests for row in loop.carried())


def specialise(launch: Launch, request: Request) -> None:
    known: dict[Value, Value] = {}
    extents, indices = [*launch.grid, *launch.block], [*launch.block_index, *launch.thread_index]
    for extent, index, size in zip(extents, indices, (*request.grid, *request.block), strict=True):
        known |= {extent: const(U32, size)} if size else {}
        known |= {index: const(U32, 0)} if size == 1 else {}
    substitute(launch.function.body, known)

    null = {launch.arguments[position] for position in request.null}
    for buffer in launch.arguments:
        if isinstance(buffer, Buffer):
            buffer.restrict = True
    tests: dict[Value, Value] = {}
    for op in launch.body.find(Apply) if any(request.block) else ():
        pointer = next((value for value in op.operands if isinstance(value, Buffer)), None)
        if pointer and pointer.space is Space.GLOBAL and op.function == "eq":
            tests[op.result] = const(FALSE.type, pointer in null)
        elif pointer in null:
            tests[op.result] = const(U64, 0)
    substitute(launch.body, tests)

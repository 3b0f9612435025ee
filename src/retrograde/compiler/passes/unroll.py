"""Unrolls loops whose iterations are known when compiling, and keeps those rolled that would be slow to compile.

A loop need not be counted, if literals alone decide when it ends. The copies are left for `simplify`.

    for (d = 2; d > 0; d /= 2) s += f(d);   ->   s += f(2); s += f(2 / 2);
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container

from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.rewriter import rewrite, splice
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Const, Op, Region, Value, clone_region, const
from retrograde.ir.ops import Apply, If, Loop
from retrograde.ir.types import F64

_MOST_ITERATIONS = 16
_MOST_OPERATIONS = 4000
_MOST_CALLS = 512  # a sine counts twice: NVRTC takes seconds over 256 in a row, and minutes over 1,275
_PLAIN = re.compile(r"add|sub|mul|neg|select|cast|f(ma|min|max|abs)f?")
_PERIODIC = re.compile(r"(sin|cos|tan)f?")  # each call holds a loop that reduces large angles
_SHORT_CALL, _LONG_CALL = 5, 25  # what a costly function weighs, in operations


def is_costly(op: Op) -> bool:
    """Whether it is a function that the C++ compiler expands into many instructions."""
    return isinstance(op, Apply) and op.result.type.is_float and not _PLAIN.fullmatch(op.function)


def _is_periodic(op: Op) -> bool:
    return isinstance(op, Apply) and bool(_PERIODIC.fullmatch(op.function))


def is_bulky(loop: Loop) -> bool:
    """Whether it would be slow to compile if unrolled. That time grows faster than the code's length."""
    return isinstance(loop.count, Const) and loop.count.value * sum(map(_weight, loop.walk())) > _MOST_OPERATIONS


def _weight(op: Op) -> int:
    if not is_costly(op):
        return 1
    return _LONG_CALL if op.result.type is F64 or _is_periodic(op) else _SHORT_CALL


def keep_bulky_loops_rolled(body: Region) -> None:
    """A `#pragma unroll` was written for the forward's body, in which each loop may have become several."""
    for loop in body.find(Loop):
        open_ended = any(not isinstance(inner.count, Const) for inner in loop.body.find(Loop))
        if loop.unroll == 0 and open_ended and is_bulky(loop):
            loop.unroll = None


def keep_costly_loops_rolled(body: Region, *, counted: bool) -> None:
    """Drops each bare `#pragma unroll` that would unroll too many costly calls.

    Loops that are not yet `counted` keep their form, as a copy of them is counted instead.
    """
    loops = twins = body.find(Loop)
    if not counted and any(loop.unroll == 0 for loop in loops):
        copy = clone_region(body, {})
        twins = copy.find(Loop)
        count_loops(copy)
    for loop, twin in zip(loops, twins, strict=True):
        if loop.unroll == 0 and _calls_unrolled(twin) > _MOST_CALLS:
            loop.unroll = None


def _calls_unrolled(op: Op) -> int:
    calls = is_costly(op) + _is_periodic(op)
    calls += sum(_calls_unrolled(inner) for region in op.regions for inner in region.ops)
    if not isinstance(op, Loop) or not isinstance(op.count, Const) or not op.bounded:
        return calls
    iterations = int(op.count.value)
    # The C++ compiler unrolls a short loop unasked.
    whole = op.unroll == 0 or (op.unroll is None and iterations <= _MOST_ITERATIONS)
    return calls * (iterations if whole else min(iterations, max(op.unroll or 1, 1)))


def unroll(body: Region, wanted: Callable[[Loop], bool]) -> bool:
    """Says whether it unrolled any loop."""

    def unrolled(b: Builder, op: Op) -> list[Value] | None:
        iterations = _iterations(op) if isinstance(op, Loop) and wanted(op) else None
        if not isinstance(op, Loop) or not iterations or iterations * len(op.walk()) > _MOST_OPERATIONS:
            return None
        return _copies(b, op, iterations)

    return rewrite(unrolled, body)


def _copies(b: Builder, loop: Loop, iterations: int) -> list[Value]:
    carried = loop.operands[2:]
    for counter in range(iterations)[:: -1 if loop.descending else 1]:
        carried = splice(b, loop.body, [const(loop.count.type, counter), *carried])[1:]
    return [const(loop.count.type, iterations), *carried]


def unroll_nests(body: Region, loops: Container[Op]) -> bool:
    """Their counts must be literals. Where one may exit early, each copy runs only if the one before it went on."""

    def unrolled(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Loop) or op not in loops:
            return None
        if not op.exits_early:
            return _copies(b, op, _most_iterations(op))
        state = [const(op.count.type, 0), *op.operands[1:]]
        for counter in range(_most_iterations(op)):
            with b.inside() as taken:
                following = splice(b, op.body, [const(op.count.type, counter), *state[2:]])
                taken.yields = [const(op.count.type, counter + 1), *following]
            state = list(b.add(If(state[1], taken, Region(yields=[state[0], FALSE, *state[2:]]))).results)
        return [state[0], *state[2:]]

    return rewrite(unrolled, body)


def unrolled_size(region: Region, loops: Container[Op]) -> int:
    """What its operations would weigh after `unroll_nests`."""
    size = 0
    for op in region.ops:
        copies = _most_iterations(op) if isinstance(op, Loop) and op in loops else 1
        size += copies * (_weight(op) + sum(unrolled_size(inner, loops) for inner in op.regions))
    return size


def _most_iterations(loop: Loop) -> int:
    assert isinstance(loop.count, Const)
    return max(int(loop.count.value), 0)


def _iterations(loop: Loop) -> int | None:
    if loop.operands[1] is not TRUE or not isinstance(loop.count, Const):
        return None
    if not loop.exits_early:
        return int(loop.count.value)
    carried = loop.operands[2:]
    for iterations in range(1, _MOST_ITERATIONS + 1):
        if iterations >= loop.count.value:
            return int(loop.count.value)
        known = dict(zip(loop.body.params, [const(loop.count.type, iterations - 1), *carried], strict=True))
        for op in loop.body.ops:
            if isinstance(op, Apply):  # a builder folds literals
                operands = [known.get(value, value) for value in op.operands]
                known[op.result] = Builder().apply(op.function, *operands, type=op.result.type)
        go, *carried = (known.get(value, value) for value in loop.body.yields)
        if go is not TRUE:
            return iterations if go is FALSE else None
    return None

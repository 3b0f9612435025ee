"""Makes the tests of several iterations of a loop over a tile together.

The C++ compiler moves nothing above a branch, so each iteration would wait for its own loads and its own test.

for (j < n) { a = f(tile[j]); if (a) g(j); if (done) break; }
->   for (j < n; j += 2) { a = f(tile[j]); b = f(tile[j + 1]); if (a) g(j); if (done) break; if (b) g(j + 1); ... }
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from retrograde.compiler.analysis.flow import Places, is_cheap, reachable, written_in
from retrograde.compiler.analysis.inequalities import Inequalities
from retrograde.compiler.analysis.sampling import GUESSED_ITERATIONS
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.axes import strip
from retrograde.compiler.passes.unroll import is_costly
from retrograde.ir.builder import Builder
from retrograde.ir.core import (
    FALSE,
    TRUE,
    Const,
    Op,
    Region,
    Space,
    Value,
    const,
    defined_in,
    free_in,
    replace,
    substitute,
)
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Barrier, If, Load, Loop
from retrograde.ir.types import F64
from retrograde.plan.schedule import Factors

_LONGEST_TEST, _LONGEST_BODY, _LIGHT_KERNEL = 48, 400, 800  # operations
_FEWEST_ITERATIONS = 32
_RESIDENT_THREADS = 768


def look_ahead(launch: Launch, context: Context) -> bool:
    seldom = {op for loop in launch.body.find(Loop) if loop.usual_count == 0 for op in loop.walk()}
    changed, is_light = False, len(launch.body.walk()) <= _LIGHT_KERNEL
    for loop in launch.body.find(Loop):
        is_innermost = not any(isinstance(op, Loop | Barrier) for op in loop.body.walk())
        if is_innermost and loop.bounded and loop not in seldom and (test := _test(launch, loop)):
            # Only together do a loop that leaves early and its reverse gain more than their registers cost.
            proposal = (loop.exits_early or (changed and loop.descending)) and _propose(loop, test)
            changed |= context.attempt("look ahead", loop, proposal, partial(_unroll, launch, loop, test))
    if changed and is_light:
        launch.keep_resident(_RESIDENT_THREADS)
    return changed


def _propose(loop: Loop, test: list[Op]) -> Factors | bool:
    ops = loop.walk()
    is_light = len(test) <= _LONGEST_TEST and len(ops) <= _LONGEST_BODY
    is_long = not isinstance(loop.count, Const) or loop.count.value >= _FEWEST_ITERATIONS
    in_double = any(value.type is F64 for op in ops for value in op.results)
    return is_light and is_long and not in_double and any(map(is_costly, Region(ops=test).walk())) and {"count": 4}


def _test(launch: Launch, loop: Loop) -> list[Op]:
    """What the main branch of an iteration needs, as far as that needs nothing of the iterations before it."""
    inside, written = defined_in(loop.body.ops), written_in([loop])
    branches = sorted((op for op in loop.body.ops if isinstance(op, If)), key=lambda op: len(op.walk()))
    conditions = [branch.condition for branch in branches[-1:]]
    needed = reachable(conditions, lambda value: free_in([value.op]) if value.op and value in inside else ())

    def may_move(op: Op) -> bool:
        if isinstance(op, Load):
            is_steady = op.buffer.space is Space.SHARED and op.buffer not in written and not op.is_fresh
            return is_steady and (not loop.exits_early or _stays_in_tile(launch, op))
        return isinstance(op, If) or is_cheap(op) or (isinstance(op, Apply) and op.operands[-1].type.is_float)

    late, found = set(loop.body.params[1:]), []
    for op in loop.body.ops:
        if not needed.isdisjoint(op.results) and late.isdisjoint(free_in([op])) and all(map(may_move, op.walk())):
            found.append(op)
        else:
            late.update(op.results)
    return found if any(isinstance(op, Load) for op in found) else []


def _stays_in_tile(launch: Launch, load: Load) -> bool:
    """Even in an iteration that an exit would have spared."""
    known, length = Inequalities(launch, Places(launch.body).around[load]), (load.buffer.size or 0) // load.type.size
    index = known.of(load.index)
    return known.proves(index) and known.proves(index * -1 + (length - 1))


def _unroll(launch: Launch, loop: Loop, test: list[Op], count: int) -> bool:
    if loop.descending and loop.exits_early:
        return False
    b, type, start = Builder(span=loop.span), loop.count.type, loop.operands[1]
    total = b.apply("max", loop.count, 0)
    chunks = b.apply("div", total, count, name="chunks")

    def remainder(go: Value, state: Sequence[Value]) -> list[Value]:
        rest = b.add(strip(loop, b.apply("mul", chunks, count), b.apply("rem", total, count), state))
        rest.operands[1], rest.descending, rest.unroll = go, loop.descending, 1
        rest.usual_count = count // 2
        return rest.results

    inits = remainder(TRUE, loop.operands[2:])[1:] if loop.descending else loop.operands[2:]
    state = [row.param.fresh() for row in loop.carried()]
    with b.inside(Region([Value(type, "chunk"), Value(type, "iterations"), Value(TRUE.type), *state])) as chunk:
        first, offsets = b.apply("mul", chunk.params[0], count), sorted(range(count), reverse=loop.descending)
        copies = [{loop.counter: b.apply("add", first, offset, name=loop.counter.name)} for offset in offsets]
        b.region.ops += [op.clone(copy) for copy in copies for op in test]
        made, go, *state = _in_turn(b, loop, set(test), copies, state)
        chunk.yields = [go, made, go, *state]
    whole = b.add(Loop(chunks, start, [const(type, 0), start, *inits], chunk))
    whole.descending, whole.unroll, whole.usual_count = loop.descending, 1, GUESSED_ITERATIONS // count
    made, go, *state = whole.results[1:]
    if not loop.descending:
        more, *state = remainder(go, state)
        made = b.apply("add", made, more)
    replace(launch.body, loop, b.region.ops)
    substitute(launch.body, dict(zip(loop.results, [made if loop.exits_early else total, *state], strict=True)))
    return True


def _in_turn(
    b: Builder, loop: Loop, done: set[Op], copies: list[dict[Value, Value]], state: Sequence[Value]
) -> list[Value]:
    """The rest of each iteration. Gives how many the loop has then made, whether it goes on, and its state."""
    copy, *later = copies
    copy.update(zip(loop.body.params[1:], state, strict=True))
    b.region.ops += [op.clone(copy) for op in loop.body.ops if op not in done]
    go, *state = (copy.get(value, value) for value in loop.body.yields)
    made = b.apply("add", copy[loop.counter], 1)
    if not later:
        return [made, go, *state]
    if go is TRUE:
        return _in_turn(b, loop, done, later, state)
    with b.inside() as going_on:
        going_on.yields = _in_turn(b, loop, done, later, state)
    return b.add(If(go, going_on, Region(yields=[made, FALSE, *state]))).results

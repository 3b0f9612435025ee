"""Starts several iterations of a loop over a tile at once, though it may leave early.

The C++ compiler moves nothing above an exit, so each iteration would wait for its own loads and its own test.

for (j < n) { a = f(tile[j]); if (a) g(j); if (done) break; }
->   for (j < n; j += 2) { a = f(tile[j]); b = f(tile[j + 1]); if (a) g(j); if (done) break; if (b) g(j + 1); ... }
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from retrograde.compiler.analysis.flow import Places, is_cheap, reachable, written_in
from retrograde.compiler.analysis.inequalities import Inequalities
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.axes import strip
from retrograde.compiler.passes.unroll import is_costly
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Const, Op, Region, Space, Value, const, defined_in, replace, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop
from retrograde.plan.schedule import Factors

_LONGEST_TEST, _LONGEST_BODY = 48, 120  # operations
_FEWEST_ITERATIONS = 32


def look_ahead(launch: Launch, context: Context) -> bool:
    seldom = {op for loop in launch.body.find(Loop) if loop.usual_count == 0 for op in loop.walk()}
    changed = False
    for loop in launch.body.find(Loop):
        if not loop.exits_early or not loop.bounded or loop.descending or loop in seldom:
            continue
        if not any(isinstance(op, Loop) or op.collective for op in loop.body.walk()) and (test := _test(launch, loop)):
            changed |= context.attempt("look ahead", loop, _propose(loop, test), partial(_unroll, launch, loop, test))
    return changed


def _propose(loop: Loop, test: list[Op]) -> Factors | bool:
    is_light = len(test) <= _LONGEST_TEST and len(loop.walk()) <= _LONGEST_BODY
    is_long = not isinstance(loop.count, Const) or loop.count.value >= _FEWEST_ITERATIONS
    return is_light and is_long and any(map(is_costly, test)) and {"count": 4}


def _test(launch: Launch, loop: Loop) -> list[Op]:
    """What the first branch of an iteration needs, as far as that needs nothing of the iterations before it."""
    inside, written = defined_in(loop.body.ops), written_in([loop])
    first = [op.condition for op in loop.body.ops if isinstance(op, If)][:1]
    needed = reachable(first, lambda value: value.op.operands if value.op and value in inside else ())
    late, found = set(loop.body.params[1:]), []
    for op in loop.body.ops:
        if not needed.isdisjoint(op.results) and late.isdisjoint(op.operands):
            is_arithmetic = is_cheap(op) or (isinstance(op, Apply) and op.operands[-1].type.is_float)
            if is_arithmetic or (isinstance(op, Load) and op.buffer not in written and _stays_in_tile(launch, op)):
                found.append(op)
                continue
        late.update(op.results)
    return found if any(isinstance(op, Load) for op in found) else []


def _stays_in_tile(launch: Launch, load: Load) -> bool:
    """Even in an iteration that an exit would have spared."""
    if load.buffer.space is not Space.SHARED or not load.buffer.size or load.is_fresh:
        return False
    known = Inequalities(launch, Places(launch.body).around[load])
    index = known.of(load.index)
    return known.proves(index) and known.proves(index * -1 + (load.buffer.size // load.type.size - 1))


def _unroll(launch: Launch, loop: Loop, test: list[Op], count: int) -> bool:
    b, type, start = Builder(span=loop.span), loop.count.type, loop.operands[1]
    total = b.apply("max", loop.count, 0)
    chunks = b.apply("div", total, count, name="chunks")
    state = [row.param.fresh() for row in loop.carried()]
    with b.inside(Region([Value(type, "chunk"), Value(type, "iterations"), Value(TRUE.type), *state])) as chunk:
        first = b.apply("mul", chunk.params[0], count)
        copies = [{loop.counter: b.apply("add", first, offset, name=loop.counter.name)} for offset in range(count)]
        b.region.ops += [op.clone(copy) for copy in copies for op in test]
        made, go, *state = _in_turn(b, loop, set(test), copies, state)
        chunk.yields = [go, made, go, *state]
    whole = b.add(Loop(chunks, start, [const(type, 0), start, *loop.operands[2:]], chunk))
    made, go, *state = whole.results[1:]
    rest = b.add(strip(loop, b.apply("mul", chunks, count), b.apply("rem", total, count), state))
    rest.operands[1], rest.unroll, whole.unroll = go, 1, 1
    results = [b.apply("add", made, rest.result), *rest.results[1:]]
    replace(launch.body, loop, b.region.ops)
    substitute(launch.body, dict(zip(loop.results, results, strict=True)))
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
    with b.inside() as going_on:
        going_on.yields = _in_turn(b, loop, done, later, state)
    return b.add(If(go, going_on, Region(yields=[made, FALSE, *state]))).results

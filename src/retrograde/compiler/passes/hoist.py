"""Moves out of a loop what is the same in every iteration. No two buffers may overlap.

What could fault, as a load or an integer division can, still runs only if the loop does. The count of an inner loop
stays, as a branch round it would hide that loop's range.

    for (k = 0; k < n; ++k) y[k] = a * x[0];   ->   v = a * (0 < n ? x[0] : 0); for (k = 0; k < n; ++k) y[k] = v;
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import is_cheap, on_floats, written_in
from retrograde.compiler.passes.rewriter import predicate
from retrograde.ir.builder import Builder, rebuild, rebuild_inside_out
from retrograde.ir.core import AdjointOf, Buffer, Op, Region, Value, defined_in, remove, substitute
from retrograde.ir.ops import Apply, If, Load, Loop


def hoist_invariants(body: Region) -> None:
    written = written_in(body.ops) | {op.buffer for op in body.find(Load) if isinstance(op.buffer, AdjointOf)}
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Loop):
            _hoist(b, op, op.body, defined_in([op]), written)
        b.add(op)


def hoist_divisions(body: Region) -> None:
    """Also moves a division out of the branch that guards it. That hides it from the affine analyses, so comes last."""
    for b, op in rebuild(body):
        if isinstance(op, Loop):
            varying, first = defined_in([op]), dict[object, Value]()
            divisions = [
                each for each in op.body.find(Apply) if each.function in ("div", "rem") and not on_floats(each)
            ]
            moved = [each for each in divisions if varying.isdisjoint(each.operands)]
            remove(op.body, set(moved))
            for division in moved:
                same = first.setdefault((division.function, *division.operands), division.result)
                if same is division.result:
                    predicate(b, b.apply("ne", division.operands[1], 0), [division], division.results)
                else:
                    substitute(op.body, {division.result: same})
        b.add(op)


def _hoist(b: Builder, loop: Loop, region: Region, varying: set[Value], written: set[Buffer]) -> None:
    every_iteration = region is loop.body
    staying: list[Op] = []
    for op in region.ops:
        invariant, results = varying.isdisjoint(op.operands), op.results
        harmless = is_cheap(op) or (every_iteration and on_floats(op))
        unchanged = isinstance(op, Load) and op.buffer not in written and not op.volatile
        if invariant and harmless:
            b.add(op)
        elif invariant and every_iteration and (unchanged or (isinstance(op, Apply) and op.function != "trips")):
            predicate(b, b.apply("and", loop.operands[1], b.apply("lt", 0, loop.count)), [op], results)
        else:
            staying.append(op)
            if isinstance(op, If):
                for arm in op.regions:
                    _hoist(b, loop, arm, varying, written)
            continue
        varying.difference_update(results)
    region.ops = staying

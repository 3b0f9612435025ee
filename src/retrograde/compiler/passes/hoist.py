"""Moves out of a loop what is the same on every pass."""

from __future__ import annotations

from retrograde.compiler.analysis.flow import is_cheap, written_in
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import (
    TRUE,
    AdjointOf,
    Buffer,
    Op,
    Region,
    Value,
    const,
    defined_in,
    regions_in,
    remove,
    substitute,
)
from retrograde.ir.ops import Apply, If, Load, Loop


def hoist_invariants(body: Region) -> None:
    """No two buffers may overlap."""
    written = written_in(body.ops)
    for b, op in rebuild_inside_out(body):
        if isinstance(op, Loop):
            _hoist(b, op, op.body, defined_in([op]), written)
        b.add(op)


def hoist_divisions(body: Region) -> None:
    """Also moves a division out of the branch that guards it. That hides it from the affine analyses, so comes last."""
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        for op in ops:
            if not isinstance(op, Loop):
                region.ops.append(op)
                continue
            b, varying = Builder(region, op.span), defined_in([op])
            moved = [
                inner
                for inner in op.body.find(Apply)
                if inner.function in ("div", "rem") and not _on_floats(inner) and varying.isdisjoint(inner.operands)
            ]
            remove(op.body, set(moved))
            first: dict[object, Value] = {}
            for division in moved:
                same = first.setdefault((division.function, *division.operands), division.result)
                if same is division.result:
                    _only_if(b, b.apply("ne", division.operands[1], 0), division)
                else:
                    substitute(op.body, {division.result: same})
            b.add(op)


def _hoist(b: Builder, loop: Loop, region: Region, varying: set[Value], written: set[Buffer]) -> None:
    every_pass = region is loop.body
    staying: list[Op] = []
    for op in region.ops:
        invariant = varying.isdisjoint(op.operands)
        harmless = is_cheap(op) or (every_pass and isinstance(op, Apply) and _on_floats(op))
        unchanged = isinstance(op, Load) and op.buffer not in written and not isinstance(op.buffer, AdjointOf)
        if invariant and harmless:
            b.add(op)
        elif invariant and every_pass and (isinstance(op, Apply) or (unchanged and not getattr(op, "volatile", 0))):
            _only_if(b, b.apply("and", loop.operands[1], b.apply("lt", 0, loop.count)), op)
        else:
            staying.append(op)
            for arm in op.regions if isinstance(op, If) else ():
                _hoist(b, loop, arm, varying, written)
            continue
        varying.difference_update(op.results)
    region.ops = staying


def _only_if(b: Builder, runs: Value, op: Op) -> None:
    if runs is TRUE:
        b.add(op)
        return
    copy = op.clone({})
    branch = b.add(If(runs, Region(ops=[copy]), Region(yields=[const(op.result.type, 0)])))
    branch.regions[0].yields.append(copy.result)
    branch.add_result(op.result)


def _on_floats(op: Op) -> bool:
    return any(value.type.is_float for value in (*op.operands, op.result))

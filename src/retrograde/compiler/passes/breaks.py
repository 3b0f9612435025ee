"""Puts a loop's `break` back in the branch where the source had it. It comes last, as no analysis knows `Break`.

With only a flag there, the C++ compiler runs a short branch under a predicate, even for warps that could skip it.
Nor does it see the count of a loop that it is asked to unroll, whose arrays then stay in local memory.

    do { if (c) { f(); left = d; } } while (!left);   ->   do { if (c) { f(); left = d; if (d) break; } } while (!left);
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import implied
from retrograde.ir.core import FALSE, TRUE, Op, Region, Value, clone_region, used_in
from retrograde.ir.ops import Apply, Break, If, Loop


def restore_breaks(body: Region) -> None:
    used = {*used_in(body.ops), *body.yields}
    for loop in body.find(Loop):
        ops = loop.body.ops
        last = max((at for at, op in enumerate(ops) if not isinstance(op, Apply)), default=0)
        if not ops or not isinstance(branch := ops[last], If) or loop.result in used:
            continue
        going_on, rest = implied(loop.body.yields[0]), Region(ops=ops[last + 1 :], yields=loop.body.yields[1:])
        for position, flag in enumerate(branch.results):
            for arm, other in (branch.regions, branch.regions[::-1]):
                only_here = other.yields[position] is FALSE and arm.yields[position] is not FALSE
                if only_here and going_on.get(flag) is False:
                    leaving = _leaving(branch, arm, rest, {flag: TRUE})
                    arm.ops.append(If(arm.yields[position], Region(ops=leaving)))
        if branch.condition in going_on and loop.unroll is not None:
            arm = branch.regions[going_on[branch.condition]]
            arm.ops += _leaving(branch, arm, rest, {})


def _leaving(branch: If, arm: Region, rest: Region, known: dict[Value, Value]) -> list[Op]:
    """The rest of an iteration that ends the loop in `arm`."""
    copy = clone_region(rest, dict(zip(branch.results, arm.yields, strict=True)) | known)
    return [*copy.ops, Break(copy.yields)]

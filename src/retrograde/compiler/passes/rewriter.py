"""What many passes do: put other operations in the place of one, and other values in the place of its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Op, Region, Value, const, substitute
from retrograde.ir.ops import If


def rewrite(rule: Callable[[Builder, Op], Sequence[Value] | None], *bodies: Region) -> bool:
    """Offers `rule` each operation, after those within it. It builds new results and gives them, or None to keep it.

    What it builds is not offered again. A body may use an earlier one's values. Says whether any result was replaced.
    """
    replaced: dict[Value, Value] = {}

    def visit(region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            op.operands = [replaced.get(value, value) for value in op.operands]
            for inner in op.regions:
                visit(inner)
            results = rule(Builder(region, op.span), op)
            if results is None:
                region.ops.append(op)
            else:
                for old, new in zip(op.results, results, strict=True):
                    replaced[old] = new
                    new.name = new.name or (old.name if new.op else "")
        region.yields = [replaced.get(value, value) for value in region.yields]

    for body in bodies:
        visit(body)
    return bool(replaced)


def splice(b: Builder, region: Region, arguments: Sequence[Value]) -> list[Value]:
    """Adds a copy of a region's operations, with `arguments` for its parameters. Gives what that yields."""
    mapping = dict(zip(region.params, arguments, strict=True))
    b.region.ops += [op.clone(mapping) for op in region.ops]
    return [mapping.get(value, value) for value in region.yields]


def predicate(b: Builder, condition: Value, ops: list[Op], escaping: Sequence[Value]) -> None:
    """Adds `ops`, to run only under `condition`. Their `escaping` results can be used after, and are zero elsewhere."""
    if condition is TRUE:
        b.region.ops += ops
        return
    renamed = {value: value.fresh() for value in escaping}
    for op in ops:
        results, op.results = op.results, []
        for result in results:
            op.add_result(renamed.get(result, result))
    branch = b.add(If(condition, Region(ops=ops), Region(yields=[const(value.type, 0) for value in escaping])))
    branch.regions[0].yields = [branch.add_result(value) for value in escaping]
    substitute(branch.regions[0], renamed)

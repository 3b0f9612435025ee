"""Small passes that join, move and flatten branches. Each takes SSA form, and leaves every thread's results the same.

merge_branches        if (c) f(); if (c) g();                    ->   if (c) { f(); g(); }
pair_warp_operations  v = c ? shuffle(a) : shuffle(b);           ->   v = shuffle(c ? a : b);
sink_into_branches    d = c ? f() : 0; v = d != 0 ? g(d) : 0;    ->   v = c ? (d = f(), d != 0 ? g(d) : 0) : 0;
join_stores           if (c) y[i] = a; else y[i] = b;            ->   y[i] = c ? a : b;
flatten_branches      if (c) { a = x[i]; y[i] = a * a; }         ->   a = c ? x[i] : 0; v = a * a; if (c) y[i] = v;
sink_tests            t = alive(d); if (c) f(t);                 ->   if (c) f(alive(d));
"""

from __future__ import annotations

from collections.abc import Callable

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import computed_from, cooperating, is_cheap, on_floats
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import TRUE, Op, Region, Value, clone_region, const, regions_in, substitute, used_in
from retrograde.ir.ops import Apply, If, MatrixProduct, Store, WarpOp


def merge_branches(body: Region) -> None:
    """Joins each branch with an earlier one on the same condition, if only arithmetic lies between."""
    _merge(body, cooperating(body))


def _merge(region: Region, collective: set[Op]) -> None:
    last: If | None = None
    place = 0  # of `last`, which moves down past the arithmetic each time that it grows
    ops, region.ops = region.ops, []
    for op in ops:
        mergeable = op if isinstance(op, If) and op not in collective else None
        if last and mergeable and mergeable.condition is last.condition:
            _append(last, mergeable)
            op = region.ops.pop(place)
            place = len(region.ops)
        elif not isinstance(op, Apply) or any(value.op is last for value in op.operands):
            last, place = mergeable, len(region.ops)
        region.ops.append(op)
    for op in region.ops:
        for inner in op.regions:
            _merge(inner, collective)


def _append(first: If, second: If) -> None:
    for arm, later in zip(first.regions, second.regions, strict=True):
        substitute(later, dict(zip(first.results, arm.yields, strict=True)))
        arm.ops += later.ops
        arm.yields += later.yields
    for result in second.results:
        first.add_result(result)


def pair_warp_operations(body: Region) -> None:
    """Lanes in the two arms of a branch may meet at like warp operations. Makes each such pair one operation."""
    collective = cooperating(body)

    def paired(b: Builder, op: Op) -> list[Value] | None:
        kinds = [_kinds([inner for inner in arm.ops if inner in collective]) for arm in op.regions]
        return _pair(b, op) if isinstance(op, If) and kinds[0] and kinds[0] == kinds[1] else None

    rewrite(paired, body)


def _kinds(collectives: list[Op]) -> list[object]:
    if not all(isinstance(op, WarpOp) and not isinstance(op, MatrixProduct) for op in collectives):
        return []
    return [
        (type(op), getattr(op, "mode", getattr(op, "how", "")), [value.type for value in op.operands])
        for op in collectives
    ]


def _pair(b: Builder, branch: If) -> list[Value]:
    outside: dict[Value, Value] = {}  # what stands for an arm's value once its stretch of the arm has ended

    def chosen(then: Value, otherwise: Value, name: str = "") -> Value:
        return b.apply(
            "select", branch.condition, outside.get(then, then), outside.get(otherwise, otherwise), name=name
        )

    stretches: list[list[list[Op]]] = [[[]], [[]]]
    for arm, own in zip(branch.regions, stretches, strict=True):
        for op in arm.ops:
            own[-1].append(op)
            if isinstance(op, WarpOp):
                own.append([])
    for pair in zip(*stretches, strict=True):
        meeting = [ops.pop() for ops in pair if ops and isinstance(ops[-1], WarpOp)]
        arms = [Region(ops=ops) for ops in pair]
        stretch = b.add(If(branch.condition, *arms))
        for arm, other in (arms, arms[::-1]):
            substitute(Region(ops=arm.ops), outside)
            for value in (value for op in arm.ops for value in op.results):
                arm.yields.append(value)
                other.yields.append(const(value.type, 0))
                outside[value] = stretch.add_result(value.type, value.name)
        if meeting:
            first, second = meeting
            first.operands = list(map(chosen, first.operands, second.operands))
            b.add(first)
            outside.update(zip(second.results, first.results, strict=True))
    return list(map(chosen, *(arm.yields for arm in branch.regions), (result.name for result in branch.results)))


def sink_into_branches(body: Region, costly: Callable[[Region], bool]) -> None:
    """Moves the `costly` end of a region into both arms of its last branch, if in an empty arm it then folds away."""
    collective = cooperating(body)
    for region in reversed(regions_in(body)):
        last = max((at for at, op in enumerate(region.ops) if op.regions), default=None)
        branch = None if last is None else region.ops[last]
        if last is None or not isinstance(branch, If) or not collective.isdisjoint(region.ops[last:]):
            continue
        tail = Region(ops=region.ops[last + 1 :], yields=region.yields)
        if not costly(tail):
            continue
        tails = [clone_region(tail, dict(zip(branch.results, arm.yields, strict=True))) for arm in branch.regions]
        idle = [clone_region(copy, {}) for copy, arm in zip(tails, branch.regions, strict=True) if not arm.ops]
        for copy in idle:
            simplify(copy)
        if all(map(costly, idle)):
            continue
        for arm, copy in zip(branch.regions, tails, strict=True):
            arm.ops, arm.yields = arm.ops + copy.ops, copy.yields
        branch.results = []
        region.ops[last + 1 :] = []
        region.yields = [branch.add_result(value.type, value.name) for value in region.yields]


def join_stores(body: Region) -> None:
    """Where both arms of a branch end by storing to one place, stores once after it."""
    polynomials = Polynomials()
    for b, op in rebuild_inside_out(body):
        b.add(op)
        after = len(b.region.ops)
        while isinstance(op, If):
            effects = [[each for each in arm.ops if not isinstance(each, Apply)] for arm in op.regions]
            if not all(effects):
                break
            first, second = (each[-1] for each in effects)
            if not (isinstance(first, Store) and isinstance(second, Store) and first.type is second.type):
                break
            parts = computed_from([first.index])
            addressing = [each for each in op.regions[0].ops if not parts.isdisjoint(each.results)]
            alike = first.buffer is second.buffer and first.index.type is second.index.type
            alike &= polynomials.form(first.index) == polynomials.form(second.index)
            if not alike or first.volatile or second.volatile or not all(map(is_cheap, addressing)):
                break
            for arm, store in zip(op.regions, (first, second), strict=True):
                arm.ops.remove(store)
                arm.yields.append(store.value)
            copies: dict[Value, Value] = {}
            b.region.ops[after:after] = [*(each.clone(copies) for each in addressing), first]
            first.operands[1:] = copies.get(first.index, first.index), op.add_result(first.type)


def flatten_branches(body: Region) -> None:
    """Leaves only branches round one access each, so that the loads of all the arms can be in flight together.

    The body must neither loop nor cooperate.
    """
    b, replaced = Builder(), dict[Value, Value]()

    def visit(ops: list[Op], live: Value) -> None:
        for op in ops:
            b.span, op.operands = op.span, [replaced.get(value, value) for value in op.operands]
            if isinstance(op, If):
                visit(op.regions[0].ops, b.apply("and", live, op.condition))
                visit(op.regions[1].ops, b.apply("and", live, b.apply("not", op.condition)))
                for result, *arms in zip(op.results, *(arm.yields for arm in op.regions), strict=True):
                    arms = [replaced.get(value, value) for value in arms]
                    replaced[result] = b.apply("select", op.condition, *arms, name=result.name)
            elif live is TRUE or is_harmless(op):
                b.add(op)
            else:
                divides = isinstance(op, Apply) and op.function in ("div", "rem")
                runs = b.apply("ne", op.operands[1], 0) if divides else live  # so that an invariant stays one
                zeros = Region(yields=[const(value.type, 0) for value in op.results])
                branch = b.add(If(runs, Region(ops=[op], yields=op.results), zeros))
                replaced.update(zip(op.results, branch.results, strict=True))

    visit(body.ops, TRUE)
    body.ops = b.region.ops


def is_harmless(op: Op) -> bool:
    """Whether a thread that would not have got here may do it all the same."""
    if isinstance(op, If):
        return all(is_harmless(inner) for arm in op.regions for inner in arm.ops)
    return is_cheap(op) or on_floats(op)


def sink_tests(body: Region) -> None:
    """Moves each test for a dead adjoint that only one arm uses into that arm, where it takes no register."""
    for region in regions_in(body):
        for op in [op for op in region.ops if isinstance(op, Apply) and op.function == "alive"]:
            users = [other for other in region.ops if op.result in used_in([other])]
            if len(users) == 1 and isinstance(users[0], If) and op.result not in (*region.yields, users[0].condition):
                arms = [arm for arm in users[0].regions if op.result in (*used_in(arm.ops), *arm.yields)]
                if len(arms) == 1:
                    region.ops.remove(op)
                    arms[0].ops.insert(0, op)

"""Takes a running extremum's slope from the iteration that won, so that its loop has no reverse and needs no tape.

The loop still gives the value, and notes the last iteration that replaced it. That one is then repeated for its slope.

    for (k < n) if (f(k) < low) low = f(k);   ->   for (k < n) if (f(k) < low) low = f(k), at = k;
                                                   low = with_slope(low, at != -1 ? f(at) : start);

`fmax` and `fmin` share the slope at a tie. So all from that iteration to the last tie are repeated, by the same rules.
They need no tape either, as each after the first starts from the final value.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.analysis.flow import implied, merges
from retrograde.compiler.context import Context
from retrograde.compiler.identities.copies import Copies, add_after
from retrograde.compiler.identities.selections import EXTREMA, Selection, is_long, selections
from retrograde.compiler.passes.algebra import simpler
from retrograde.compiler.passes.rewriter import splice
from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Op, Region, Value, const, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Loop
from retrograde.ir.types import BOOL, Scalar


class _Credit(NamedTuple):
    """Where a value's slope goes: to what the iteration started from, to its candidates, or at a tie to both."""

    keeps: Value
    gains: Value


def reverse_winners_only(launch: Launch, loop: Loop, activity: Activity, context: Context) -> list[Op]:
    """Gives what it added after `loop`. It may leave dead code."""
    found = [
        each for each in selections(loop, activity) if each.row.result in activity and _is_only_selected(each, activity)
    ]
    copies = Copies(launch, loop)
    found = [each for each in found if _can_repeat(copies, each)]
    if not found or not context.accepts("winners", loop, lambda: is_long(loop, found)):
        return []
    groups: dict[_Credit, list[Selection]] = defaultdict(list)
    for each, credit in zip(found, _Credits(loop, found).at_end, strict=True):
        groups[credit].append(each)
    b, replaced = Builder(span=loop.span), {}
    repeat = _SecondRun(b, copies)
    for credit, group in groups.items():
        if any(each.shares_ties for each in group):
            slopes = [repeat.tied_winners(each, credit) for each in group]
        else:
            slopes = repeat.one_winner([each.row.init for each in group], *_nest(loop, group, credit.gains, activity))
        for each, slope in zip(group, slopes, strict=True):
            replaced[each.row.result] = b.apply("with_slope", each.row.result, slope, name=each.row.result.name)
    add_after(launch, loop, b.region, replaced)
    return b.region.ops


def _is_only_selected(selection: Selection, activity: Activity) -> bool:
    """If its earlier values have slopes of their own, the loop is reversed anyway."""
    own = {*selection.chain, selection.row.result}
    return all(user in own or user not in activity for value in selection.chain for user in activity.after[value])


def _can_repeat(copies: Copies, selection: Selection) -> bool:
    """Between two ties, the loop's other state is not known."""
    loop, body = copies.loop, copies.iteration([selection.row.next])
    if not body or not selection.shares_ties:
        return bool(body)
    others = [
        new for row, new in zip(loop.carried(), body.params[1:], strict=True) if row.param is not selection.row.param
    ]
    return set(others).isdisjoint(used_in(body.ops))


def _nest(
    loop: Loop, group: Sequence[Selection], wins: Value, activity: Activity
) -> tuple[list[Loop], Sequence[Selection], Value]:
    """The loops that only hand `group` down to the next, and the selections and the test in the innermost."""
    inner = group[0].row.next.op
    if isinstance(inner, Loop) and inner in loop.body.ops:
        outer = {value for each in group for value in each.chain}  # to go back to one of these is not to win
        own = {
            (each.row.init, each.row.result): each
            for each in selections(inner, activity)
            if outer.isdisjoint(each.candidates)
        }
        handed = [own[ends] for each in group if (ends := (each.row.param, each.row.next)) in own]
        credits = set(_Credits(inner, handed).at_end) if len(handed) == len(group) else set()
        if len(credits) == 1:
            nest, group, wins = _nest(inner, handed, credits.pop().gains, activity)
            return [loop, *nest], group, wins
    return [loop], group, wins


class _Credits:
    """Adds the code that tells each value's `_Credit`. Values that are chosen together get the same one."""

    def __init__(self, loop: Loop, found: Sequence[Selection]) -> None:
        self.made: dict[object, Value] = {}
        self.chains = [
            (each.chain, {each.row.param: _Credit(TRUE, FALSE)} | dict.fromkeys(each.candidates, _Credit(FALSE, TRUE)))
            for each in found
        ]
        self.visit(loop.body)
        self.at_end = [known[each.row.next] for each, (_, known) in zip(found, self.chains, strict=True)]

    def visit(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            b = Builder(region, op.span)
            b.add(op)
            if isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Loop):
                self.inner_loop(op)
            elif isinstance(op, Apply):
                for known in (known for chain, known in self.chains if op.result in chain):
                    known[op.result] = self.arithmetic(b, op, known)

    def make(self, b: Builder, function: str, *operands: Value, type: Scalar = BOOL) -> Value:
        key = (b.region, function, *operands)
        if key not in self.made:
            simple = simpler(functools.partial(self.make, b), function, [*operands], type)
            self.made[key] = simple or b.apply(function, *operands, type=type)
        return self.made[key]

    def arithmetic(self, b: Builder, op: Apply, known: dict[Value, _Credit]) -> _Credit:
        make = functools.partial(self.make, b)
        if op.function == "select":
            condition, then, otherwise = op.operands
            return _Credit(
                *(make("select", condition, *pair) for pair in zip(known[then], known[otherwise], strict=True))
            )
        if op.function in EXTREMA:
            shares = [[make("and", make("eq", op.result, side), flag) for flag in known[side]] for side in op.operands]
            return _Credit(*(make("or", *pair) for pair in zip(*shares, strict=True)))
        return known[op.operands[0]]

    def branch(self, op: If) -> None:
        for arm in op.regions:
            self.visit(arm)
        for result, arms in list(merges(op)):
            for known in (known for chain, known in self.chains if result in chain):
                pairs = zip(*(known[value] for value in arms), strict=True)
                known[result] = _Credit(*(self.yielded(op, pair) for pair in pairs))

    def yielded(self, op: If, flags: tuple[Value, ...]) -> Value:
        if (op, flags) not in self.made:
            for arm, flag in zip(op.regions, flags, strict=True):
                arm.yields.append(flag)
            self.made[op, flags] = op.add_result(BOOL)
        return self.made[op, flags]

    def inner_loop(self, op: Loop) -> None:
        rows = [(row, known) for row in op.carried() for chain, known in self.chains if {row.param, row.result} & chain]
        for row, known in rows:
            known[row.param] = _Credit(Value(BOOL, "keeps"), Value(BOOL, "gains"))
        self.visit(op.body)
        for row, known in rows:
            columns = known[row.init], known[row.param], known[row.next]
            known[row.result] = _Credit(*(op.carry(*flags) for flags in zip(*columns, strict=True)))


def _noted(loop: Loop, when: Value, value: Value, otherwise: Value, name: str) -> Value:
    """What `value` was in the last iteration in which `when` held."""
    param = Value(value.type, name)
    return loop.carry(otherwise, param, Builder(loop.body, loop.span).apply("select", when, value, param))


class _SecondRun:
    """Repeats iterations of `loop` after it."""

    def __init__(self, b: Builder, copies: Copies) -> None:
        self.b, self.copies, self.loop = b, copies, copies.loop

    def noted(self, when: Value, value: Value, otherwise: Value, name: str) -> Value:
        return self.without_slope(_noted(self.loop, when, value, otherwise, name))

    def without_slope(self, value: Value) -> Value:
        return self.b.apply("detach", value) if value.type.is_float else value

    def one_winner(self, starts: list[Value], nest: list[Loop], group: Sequence[Selection], wins: Value) -> list[Value]:
        # The tests that made it win need not be repeated, nor their operands noted.
        known: dict[Value, Value] = {fact: const(BOOL, truth) for fact, truth in implied(wins).items()}
        body = self.copies.iteration([each.row.next for each in group], known, nest[1:])
        assert body
        params, used = [param for loop in nest for param in loop.body.params], {*used_in(body.ops), *body.yields}
        needed = {param for param, copy in zip(params, body.params, strict=True) if copy in used}
        noted: dict[Value, Value] = {}
        for loop in reversed(nest):
            noted |= {param: param for param in loop.body.params[1:] if param in needed}
            noted = {param: _noted(loop, wins, v, const(v.type, 0), v.name) for param, v in noted.items()}
            none = const(loop.count.type, -1)
            noted[loop.counter] = _noted(loop, wins, loop.counter, none, "winner")
            around = self.b if loop is self.loop else Builder(nest[nest.index(loop) - 1].body, loop.span)
            wins = around.apply("ne", noted[loop.counter], none)
        state = [self.without_slope(noted.get(param, const(param.type, 0))) for param in params]
        with self.b.inside() as won:
            won.yields = splice(self.b, body, state)
        return self.b.add(If(wins, won, Region(yields=starts))).results

    def tied_winners(self, selection: Selection, credit: _Credit) -> Value:
        loop, b, row, zero = self.loop, self.b, selection.row, const(self.loop.count.type, 0)
        body = self.copies.iteration([row.next])
        assert body
        within = Builder(loop.body, loop.span)
        replaced = within.apply("not", credit.keeps)
        first = self.noted(replaced, loop.counter, zero, "first_winner")
        last = self.noted(within.apply("or", replaced, credit.gains), loop.counter, zero, "last_winner")
        before = self.noted(replaced, row.param, row.init, row.param.name)
        with b.inside(Region([loop.counter.fresh(), row.param.fresh()])) as ties:
            since, so_far = ties.params
            state = b.apply("with_slope", b.apply("select", b.apply("eq", since, 0), before, row.result), so_far)
            ties.yields = [TRUE, *splice(b, body, [b.apply("add", first, since), *[state] * len(body.params[1:])])]
        count = b.apply("min", b.apply("add", b.apply("sub", last, first), 1), loop.result)
        repeats = b.add(Loop(count, TRUE, [row.init], ties))
        repeats.unroll = 1
        return repeats.results[1]

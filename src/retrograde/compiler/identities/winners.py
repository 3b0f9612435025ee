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
    repeat = _Repeat(b, copies)
    for credit, group in groups.items():
        if any(each.shares_ties for each in group):
            slopes = [repeat.tied_winners(each, credit) for each in group]
        else:
            slopes = repeat.one_winner(group, credit.gains)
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


class _Repeat:
    """Repeats iterations of `loop` after it."""

    def __init__(self, b: Builder, copies: Copies) -> None:
        self.b, self.copies, self.loop = b, copies, copies.loop

    def noted(self, when: Value, value: Value, otherwise: Value, name: str) -> Value:
        """What `value` was in the last iteration in which `when` held."""
        b, param = Builder(self.loop.body, self.loop.span), Value(value.type, name)
        noted = self.loop.carry(otherwise, param, b.apply("select", when, value, param))
        return self.b.apply("detach", noted) if value.type.is_float else noted

    def one_winner(self, group: Sequence[Selection], wins: Value) -> list[Value]:
        loop, b, none = self.loop, self.b, const(self.loop.count.type, -1)
        # The tests that made it win need not be repeated, nor their operands noted.
        known: dict[Value, Value] = {fact: const(BOOL, truth) for fact, truth in implied(wins).items()}
        body = self.copies.iteration([each.row.next for each in group], known)
        assert body
        used = {*used_in(body.ops), *body.yields}
        state = [
            self.noted(wins, param, const(param.type, 0), param.name) if copy in used else const(param.type, 0)
            for param, copy in zip(loop.body.params[1:], body.params[1:], strict=True)
        ]
        at = self.noted(wins, loop.counter, none, "winner")
        with b.inside() as won:
            won.yields = splice(b, body, [at, *state])
        return b.add(If(b.apply("ne", at, none), won, Region(yields=[each.row.init for each in group]))).results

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

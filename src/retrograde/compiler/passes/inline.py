"""Replaces each call by its callee's body, with no jumps. One with a custom derivative becomes a `Custom`.

y = square(a) + smooth(b);   ->   y = a * a + Custom(b) { smooth's body } { smooth_pullback's body };
"""

from __future__ import annotations

import functools

from retrograde.compiler.passes.counterparts import counterpart
from retrograde.compiler.passes.jumps import remove_jumps
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.rewriter import rewrite, splice
from retrograde.errors import SourceError, Span
from retrograde.ir.builder import Builder
from retrograde.ir.core import Function, Op, Region, Value
from retrograde.ir.ops import Call, Custom

MOST_OPERATIONS = 500_000
MOST_CALL_DEPTH = 200


class Inliner:
    """Leaves recursive calls standing, so that the caller can fold the test that ends them and ask again."""

    def __init__(self, forward_mode: bool) -> None:
        self.forward_mode = forward_mode
        self.counterparts: dict[Function, Function | None] = {}
        self.prepared: dict[Function, int] = {}  # and its size
        self.size = 0

    def prepare(self, function: Function) -> None:
        if function not in self.prepared:
            for op in function.body.walk():
                op.span = op.span and op.span._replace(advice=function.advice)
            remove_jumps(function.body)
            promote(function.body)
            self.prepared[function] = len(function.body.walk())

    def inline(self, region: Region, active: tuple[Function, ...] = ()) -> None:
        rewrite(functools.partial(self.expand, active), region)

    def expand(self, active: tuple[Function, ...], b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Call) or op.callee in active:
            return None
        callee = op.callee
        forward = self.instance(callee, op.operands, op, active)
        rule = self.rule(callee)
        if rule is None or any(own in active for own in (rule, callee.pullback, callee.pushforward)):
            b.region.ops += forward.ops
            return forward.yields
        seeds = [param.fresh() for param in rule.body.params[len(op.operands) :]]
        backward = self.instance(rule, [*op.operands, *seeds], op, active)
        backward.params = seeds
        custom = Custom(callee.name, [value for value in op.operands if value.type.is_float], forward, backward)
        custom.pushes = self.forward_mode and rule is not callee.pullback
        return b.add(custom).results

    def rule(self, callee: Function) -> Function | None:
        """The custom derivative for this mode. In forward mode a pullback stands in, to be refused if it is needed."""
        own = callee.pushforward if self.forward_mode else callee.pullback
        if own or not (callee.pullback or callee.pushforward):
            return own
        if callee not in self.counterparts:
            self.counterparts[callee] = counterpart(callee)
        return self.counterparts[callee] or callee.pullback

    def instance(self, function: Function, arguments: list[Value], call: Op, active: tuple[Function, ...]) -> Region:
        self.prepare(function)
        self.size += self.prepared[function] + 1
        if self.size > MOST_OPERATIONS or len(active) > MOST_CALL_DEPTH:
            limit = (
                f"{MOST_CALL_DEPTH} calls deep" if self.size <= MOST_OPERATIONS else f"{MOST_OPERATIONS:,} operations"
            )
            raise SourceError(
                call.span and call.span._replace(caller=None),
                f"with its calls inlined, the code passes the limit of {limit}",
                "Turn repeated calls or recursion into a loop.",
            )
        body = Region()
        body.yields = splice(Builder(body), function.body, arguments)
        is_wrapper = bool(function.span and call.span and call.span[:3] == function.span[:3])
        for op in body.walk():
            op.span = _at_call(op.span, call.span, is_wrapper)
        self.inline(body, (*active, function))
        return body


def _at_call(span: Span | None, call: Span | None, wrapper: bool) -> Span | None:
    """Library code has no span, and takes its call's. A wrapper's call is not one that the user wrote."""
    return span._replace(caller=call and call.caller if wrapper else call) if span else call

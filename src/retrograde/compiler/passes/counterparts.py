"""Makes a custom pullback from a pushforward, or the other way round, for a function of scalars.

Either gives all the partials, when called once for each input or output.

    pushforward(x, y, d_x, d_y)   ->   pullback(x, y, d) = d * pushforward(x, y, 1, 0), d * pushforward(x, y, 0, 1)
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.flow import reachable
from retrograde.ir.builder import Builder
from retrograde.ir.core import Function, Value, const
from retrograde.ir.ops import Call
from retrograde.ir.types import POINTER, computed_as


def _call(b: Builder, function: Function, arguments: Sequence[Value]) -> list[Value]:
    converted = [b.cast(value, param.type) for value, param in zip(arguments, function.body.params, strict=True)]
    return b.add(Call(function, converted, [value.type for value in function.body.yields])).results


def _floats(values: Sequence[Value]) -> list[Value]:
    return [Value(computed_as(value.type)) for value in values if value.type.is_float]


def zero_if_spoilt(b: Builder, weight: Value, term: Value) -> Value:
    """Zero in place of the NaN that a zero weight makes of an infinite slope.

    To test the weight alone would lose the term's own slope, in a second derivative.
    """
    return b.apply("select", b.apply("and", b.apply("eq", weight, 0), b.apply("ne", term, term)), 0, term)


def _contract(b: Builder, rule: Function, params: list[Value], ends: list[Value], weights: list[Value]) -> list[Value]:
    """For each of `ends`, the partials that `rule` gives for a unit there, summed with `weights`."""
    totals = []
    for end in ends:
        found = _call(b, rule, [*params, *(const(other.type, other is end) for other in ends)])
        total: Value = const(end.type, 0)
        for weight, partial in zip(weights, found[len(found) - len(weights) :], strict=True):
            term = b.apply("mul", b.cast(weight, end.type), b.cast(partial, end.type))
            total = b.apply("add", total, zero_if_spoilt(b, weight, term))
        totals.append(total)
    return totals


def _cooperates(function: Function) -> bool:
    reached = reachable([function], lambda each: [call.callee for call in each.body.find(Call)])
    return any(op.collective for each in reached for op in each.body.walk())


def counterpart(function: Function) -> Function | None:
    """The rule that `function` lacks. None if its inputs, in arrays or other threads, cannot be tried singly."""
    params = [param.fresh() for param in function.body.params]
    if any(param.type is POINTER for param in params) or _cooperates(function):
        return None
    inputs, outputs, b = _floats(params), _floats(function.body.yields), Builder()
    if function.pushforward:
        b.region.params = [*params, *outputs]
        b.region.yields = _contract(b, function.pushforward, params, inputs, outputs)
    else:
        assert function.pullback
        b.region.params = [*params, *inputs]
        b.region.yields = [*_call(b, function, params), *_contract(b, function.pullback, params, outputs, inputs)]
    return Function(function.name, b.region)

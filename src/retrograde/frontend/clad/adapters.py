"""Adapts a user's custom derivatives to `Function.pullback` and `Function.pushforward`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from retrograde.errors import SourceError
from retrograde.frontend.clad.rules import RuleParameter, inputs_of
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.layout import Layouts, count_leaves
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.flattening import Passed, flattened
from retrograde.frontend.lower.memory import MAX_UNROLLED_LEAVES, MemoryBuilder
from retrograde.ir.core import Function, Region, Value, const
from retrograde.ir.ops import Shadow
from retrograde.ir.types import POINTER, PointerType, computed_as


class Adapter:
    """Builds a function of scalars round the user's, so that objects passed by value need no derivatives in memory."""

    def __init__(self, layouts: Layouts, declaration: Node, inner: Function, outer: Function) -> None:
        """Makes `outer` run `inner` through `core`, the function of scalars that gets the rules."""
        self.layouts, self.inner = layouts, inner
        self.inputs, result = inputs_of(declaration), declaration.type.result
        if result.is_reference or result.is_pointer:
            cause = "a function that returns a pointer or a reference cannot have a custom derivative"
            raise SourceError(inner.span, cause)
        self.slots = [self._slot(one) for one in self.inputs]
        self.result = None if result.is_void else Passed("y", layouts.of(result), result.is_aggregate)
        self.core = self._flattened()
        self._call_core(outer.body)

    def _slot(self, one: RuleParameter) -> Passed:
        if not one.is_pointer and (one.target.const or not one.type.is_reference):
            ctype = self.layouts.of(one.target)
            if count_leaves(ctype) <= MAX_UNROLLED_LEAVES:
                return Passed(one.name, ctype, one.type.is_reference or one.type.is_aggregate)
        return Passed(one.name, PointerType(None), False)

    def attach_zeros(self) -> None:
        """As Clad treats a `non_differentiable` function: it runs, and no derivative is touched."""
        body = self.core.body
        back, forth = (MemoryBuilder(Region(value.fresh() for value in body.params), self.core.span) for _ in range(2))
        forth.region.yields = list(forth.call(self._flattened(), list(forth.region.params)))
        for b, taken, given in (back, body.yields, body.params), (forth, body.params, body.yields):
            b.region.params += [Value(computed_as(value.type)) for value in taken if value.type.is_float]
            b.region.yields += _given(b, [const(value.type, 0) for value in given])
        self.core.pullback, self.core.pushforward = (Function(self.core.name, b.region, b.span) for b in (back, forth))

    def _flattened(self) -> Function:
        return flattened(self.inner, self.slots, self.result, [v for slot in self.slots for v in slot.new_values()])

    def _call_core(self, body: Region) -> None:
        b, params = MemoryBuilder(body), list(body.params)
        made = params.pop(0) if self.result and self.result.by_address else None
        arguments: list[Value] = []
        for slot, param in zip(self.slots, params, strict=True):
            arguments += b.load_leaves(param, slot.ctype) if slot.by_address else [param]
        results = b.call(self.core, arguments)
        if made and self.result:
            b.store_leaves(made, self.result.ctype, results)
        else:
            body.yields = results

    def _begin(self, rule: Function) -> tuple[MemoryBuilder, list[list[Value]]]:
        held = [slot.new_values() for slot in self.slots]
        return MemoryBuilder(Region(value for values in held for value in values), rule.span), held

    def _arguments(self, b: MemoryBuilder, held: Sequence[list[Value]], types: Iterator[Type]) -> list[Value]:
        """Each input's scalars, in the form that the next of `types` takes."""
        arguments = []
        for one, slot, values in zip(self.inputs, self.slots, held, strict=True):
            type = next(types)
            if not isinstance(slot.ctype, PointerType):
                arguments.append(_passed(b, slot, type, values))
            elif one.is_pointer or type.is_reference or type.is_aggregate:
                arguments += values
            else:
                arguments += b.load_leaves(values[0], self.layouts.of(type))
        return arguments

    def attach_pullback(self, rule: Function, signature: Type) -> None:
        b, held = self._begin(rule)
        types = iter(signature.parameters)
        arguments = self._arguments(b, held, types)
        if self.result:
            seeds = [
                _taken(b, value) if value.type.is_float else const(value.type, 0) for value in self.result.new_values()
            ]
            arguments.append(_passed(b, self.result, next(types), seeds))
        adjoints = [
            Passed(f"d_{slot.name}", slot.ctype, not isinstance(slot.ctype, PointerType)).gather(
                b, (_shadow_or_zero(b, value) for value in values)
            )
            for slot, values in zip(self.slots, held, strict=True)
        ]
        b.call(rule, arguments + adjoints)
        for slot, adjoint in zip(self.slots, adjoints, strict=True):
            if not isinstance(slot.ctype, PointerType):
                b.region.yields += _given(b, b.load_leaves(adjoint, slot.ctype))
        self.core.pullback = Function(rule.name, b.region, rule.span)

    def attach_pushforward(self, rule: Function, signature: Type) -> None:
        b, held = self._begin(rule)
        tangents = [[_taken(b, v) if v.type.is_float else _shadow_or_zero(b, v) for v in values] for values in held]
        types = iter(signature.parameters)
        arguments = self._arguments(b, held, types) + self._arguments(b, tangents, types)
        if self.result is None:
            b.call(rule, arguments)
        else:
            pair = self.layouts.of(signature.result)
            made = b.allocate("", pair)
            b.call(rule, [made, *arguments])
            both, count = b.load_leaves(made, pair), count_leaves(self.result.ctype)
            b.region.yields = both[:count] + _given(b, both[count:])
        self.core.pushforward = Function(rule.name, b.region, rule.span)


def _taken(b: MemoryBuilder, like: Value) -> Value:
    """A new parameter, for the derivative of a float. Those of 16-bit floats come and go as floats."""
    b.region.params.append(Value(computed_as(like.type), f"d_{like.name}"))
    return b.cast(b.region.params[-1], like.type)


def _given(b: MemoryBuilder, derivatives: list[Value]) -> list[Value]:
    return [b.cast(value, computed_as(value.type)) for value in derivatives if value.type.is_float]


def _shadow_or_zero(b: MemoryBuilder, value: Value) -> Value:
    return b.add(Shadow(value)).result if value.type is POINTER else const(value.type, 0)


def _passed(b: MemoryBuilder, slot: Passed, parameter: Type, values: list[Value]) -> Value:
    return slot._replace(by_address=parameter.is_reference or parameter.is_aggregate).gather(b, iter(values))

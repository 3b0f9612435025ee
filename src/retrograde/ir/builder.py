"""Appends operations to a region."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from retrograde.errors import Span
from retrograde.ir.core import TRUE, AnyOp, Buffer, Const, Op, Region, Space, Value, const, regions_in
from retrograde.ir.numbers import Number, evaluate
from retrograde.ir.ops import COMPARISONS, Alloc, Apply, If, Load, Loop, Store
from retrograde.ir.types import BOOL, I32, I64, Scalar

ZERO = const(I32, 0)


class Builder:
    def __init__(self, region: Region | None = None, span: Span | None = None) -> None:
        self.region = region or Region()
        self.span = span  # given to each new operation that has none

    def add(self, op: AnyOp) -> AnyOp:
        op.span = op.span or self.span
        self.region.ops.append(op)
        return op

    @contextmanager
    def inside(self, region: Region | None = None) -> Iterator[Region]:
        outer, self.region = self.region, region or Region()
        try:
            yield self.region
        finally:
            self.region = outer

    def apply(self, function: str, *operands: Value | Number, type: Scalar | None = None, name: str = "") -> Value:
        """Python numbers take the type of the last operand that is a value. Literals are folded."""
        like = next((value.type for value in reversed(operands) if isinstance(value, Value)), BOOL)
        if function == "select" and type:
            like = type
        values = [value if isinstance(value, Value) else const(like, value) for value in operands]
        type = type or (BOOL if function in COMPARISONS else values[0].type if function in ("shl", "shr") else like)
        literals = [value.value for value in values if isinstance(value, Const)]
        if values and len(literals) == len(values):
            folded = evaluate(function, literals, values[-1].type, type)
            if folded is not None:
                return const(type, folded)
        result = self.add(Apply(function, values, type)).result
        result.name = name
        return result

    def cast(self, value: Value, type: Scalar) -> Value:
        return value if value.type is type else self.apply("cast", value, type=type)

    def all(self, conditions: Iterable[Value]) -> Value:
        result: Value = TRUE
        for condition in conditions:
            if condition is not TRUE:
                result = condition if result is TRUE else self.apply("and", result, condition)
        return result

    def sum(self, sizes: Iterable[Value]) -> Value:
        zero: Value = const(I64, 0)
        return functools.reduce(functools.partial(self.apply, "add"), sizes, zero)

    def load(self, base: Value, type: Scalar, index: Value = ZERO) -> Value:
        return self.add(Load(base, index, type)).result

    def store(self, base: Value, value: Value, index: Value = ZERO) -> Store:
        return self.add(Store(base, index, value))

    def local(self, name: str, type: Scalar, length: int = 1) -> Buffer:
        return self.add(Alloc(Buffer(name, Space.LOCAL, type, length * type.size, alignment=type.size))).buffer

    def cell(self, name: str, value: Value) -> Buffer:
        """A local variable that starts as `value`."""
        cell = self.local(name, value.type)
        self.store(cell, value)
        return cell

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.inside() as then:
            yield
        self.add(If(condition, then))

    def guarded(self, condition: Value, build: Callable[[], Sequence[Value]]) -> list[Value]:
        """What `build` gives, run only under `condition`; zeros otherwise."""
        with self.inside() as then:
            then.yields = list(build())
        return self.add(If(condition, then, Region(yields=[const(value.type, 0) for value in then.yields]))).results

    @contextmanager
    def repeat(self, count: Value, name: str = "i", unroll: int | None = None) -> Iterator[Value]:
        """A loop that carries nothing. Gives its counter."""
        with self.inside(Region([Value(count.type, name)], yields=[TRUE])) as body:
            yield body.params[0]
        self.add(Loop(count, TRUE, [], body)).unroll = unroll

    def refill(self, region: Region, build: Callable[[Op], None]) -> None:
        """Empties `region`, and has `build` add what takes the place of each of its operations."""
        ops, region.ops = region.ops, []
        with self.inside(region):
            for op in ops:
                self.span = op.span
                build(op)

    @contextmanager
    def stride(self, start: Value, stop: Value, step: Value, name: str = "i") -> Iterator[Value]:
        """`for (i = start; i < stop; i += step)`. Gives `i`."""
        with self.repeat(self.apply("trips", start, stop, step), f"{name}_step", unroll=1) as counter:
            yield self.apply("add", start, self.apply("mul", counter, step), name=name)


def rebuild(body: Region) -> Iterator[tuple[Builder, Op]]:
    """Each operation within `body`, with a builder at its place. What is not added again is gone."""
    for region in regions_in(body):
        ops, region.ops = region.ops, []
        for op in ops:
            yield Builder(region, op.span), op


def rebuild_inside_out(region: Region) -> Iterator[tuple[Builder, Op]]:
    """As `rebuild`, but each operation comes after those that it contains, and what is added is not visited."""
    ops, region.ops = region.ops, []
    for op in ops:
        for inner in op.regions:
            yield from rebuild_inside_out(inner)
        yield Builder(region, op.span), op

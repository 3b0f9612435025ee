"""The derivatives of a warp's matrix product, which are more of the same. They are made in float, by shuffles.

d = c + a b;   ->   d_a = d_d transpose(b);  d_b = transpose(a) d_d;  d_c = d_d;
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from retrograde.ir.builder import Builder
from retrograde.ir.core import Value, const
from retrograde.ir.ops import Fragment, MatrixProduct
from retrograde.ir.types import computed_as


def product_adjoints(
    b: Builder, op: MatrixProduct, adjoints: Sequence[Value], is_active: Callable[[Value], bool]
) -> Iterator[tuple[Value, Value]]:
    """Each operand with its adjoint, given those of the results."""
    for name, values in op.fragments.items():
        if name == op.adds_to:
            yield from zip(values, adjoints, strict=True)
        elif any(map(is_active, values)):
            zeros = [const(adjoints[0].type, 0)] * len(values)
            yield from zip(values, _like(b, op, name, {op.adds_to: adjoints, name: zeros}), strict=True)


def product_tangents(
    b: Builder, op: MatrixProduct, tangent: Callable[[Value], Value], is_active: Callable[[Value], bool]
) -> Sequence[Value]:
    """Those of its results."""
    total = [tangent(value) for value in op.fragments[op.adds_to]]
    for name, values in op.fragments.items():
        if name != op.adds_to and any(map(is_active, values)):
            total = _like(b, op, op.adds_to, {op.adds_to: total, name: [tangent(value) for value in values]})
    return total


def _like(
    b: Builder, op: MatrixProduct, adds_to: Fragment, replaced: Mapping[Fragment, Sequence[Value]]
) -> list[Value]:
    fragments = [replaced.get(name, values) for name, values in op.fragments.items()]
    left, right, sums = ([b.cast(value, computed_as(value.type)) for value in values] for values in fragments)
    return b.add(MatrixProduct(left, right, sums, adds_to=adds_to)).results

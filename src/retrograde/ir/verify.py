"""Checks that the IR is well formed. A failure is a fault of the compiler, never of the user's source."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from retrograde.ir.core import Buffer, Const, Function, Op, Region, Value
from retrograde.ir.ops import COMPARISONS, Access, Apply, Call, Custom, If, Loop
from retrograde.ir.types import BF16, BOOL, F16, POINTER, Scalar

_SAME_TYPE = ("add", "sub", "mul", "div", "rem", "neg", "min", "max", "abs", "and", "or", "xor", "not", "trips")


def verify(function: Function) -> None:
    _region(function.body, set(), set())


def _where(op: Op) -> str:
    return f"{getattr(op, 'function', type(op).__name__)} at {op.span}"


def _types(values: Iterable[Value]) -> list[Scalar]:
    return [value.type for value in values]


def _region(region: Region, visible: set[Value], seen: set[Value]) -> None:
    defined = list(region.params)
    _define(region.params, visible, seen)
    for op in region.ops:
        if not visible.issuperset(op.operands):
            _use(op.operands, visible, op)
        for inner in op.regions:
            _region(inner, visible, seen)
        assert _well_typed(op), f"{_where(op)} takes {_types(op.operands)} and gives {_types(op.results)}"
        for result in op.results:
            assert result.op is op, f"a result of {_where(op)} names another operation"
        _define(op.results, visible, seen)
        defined += op.results
    _use(region.yields, visible, None)
    visible.difference_update(defined)


def _define(values: list[Value], visible: set[Value], seen: set[Value]) -> None:
    assert seen.isdisjoint(values), f"{values} is defined twice"
    seen.update(values)
    visible.update(values)


def _use(values: list[Value], visible: set[Value], user: Op | None) -> None:
    for value in values:
        if isinstance(value, Const):
            visible.add(value)
        elif value not in visible:
            free_standing = isinstance(value, Buffer) and value.op is None
            assert free_standing, f"{value} is not visible to {_where(user) if user else 'a yield'}"


@functools.cache
def _applies(function: str, result: Scalar, *operands: Scalar) -> bool:
    if function == "select":
        return operands == (BOOL, result, result)
    if function == "bitcast":
        return operands[0].size == result.size
    if function not in ("cast", "pack", "part") and {F16, BF16} & {*operands, result}:
        return False
    if function in COMPARISONS:
        return operands[0] is operands[1] and result is BOOL
    if function in ("shl", "shr"):
        return operands[0] is result
    return function not in _SAME_TYPE or set(operands) == {result}


def _well_typed(op: Op) -> bool:
    if isinstance(op, Apply):
        return _applies(op.function, op.results[0].type, *[value.type for value in op.operands])
    operands, results = _types(op.operands), _types(op.results)
    if isinstance(op, Access):
        return operands[0] is POINTER and operands[1].is_integer and {*operands[2:], *results} == {op.type}
    if isinstance(op, If):
        return operands == [BOOL] and all(_types(arm.yields) == results for arm in op.regions)
    if isinstance(op, Loop):
        params, yields = _types(op.body.params), _types(op.body.yields)
        return params == results == [operands[0], *operands[2:]] and yields == operands[1:] and yields[0] is BOOL
    if isinstance(op, Custom):
        return _types(op.regions[0].yields) == results and (op.pushes or len(op.regions[1].yields) == len(operands))
    if isinstance(op, Call):
        return operands == _types(op.callee.body.params) and results == _types(op.callee.body.yields)
    return True

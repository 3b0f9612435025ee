"""C++'s meaning of scalar operations on Python numbers, for folding literals and for the host side of a launch."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from retrograde.ir.types import BF16, BOOL, F16, F32, F64, Scalar

Number = int | float

_FORMATS = {F16: (11, -24, 65504.0), BF16: (8, -133, 3.3895313892515355e38), F32: (24, -149, 3.4028234663852886e38)}
_PACKING = {F16: "<e", F32: "<f", F64: "<d"}


def _round(value: Number, scalar: Scalar) -> float:
    if scalar is F64 or value == 0 or not math.isfinite(value):
        return float(value)
    digits, smallest, largest = _FORMATS[scalar]
    if abs(value) >= 2 * largest:
        return math.copysign(math.inf, value)
    last_place = max(math.frexp(value)[1] - digits, smallest)
    if isinstance(value, int) and last_place > 0:  # going through a double would round twice
        whole, rest = divmod(value, 1 << last_place)
        steps = whole + (2 * rest + whole % 2 > 1 << last_place)
    else:
        steps = round(math.ldexp(value, -last_place))
    rounded = math.ldexp(steps, last_place)
    return math.copysign(rounded if abs(rounded) <= largest else math.inf, value)


def convert(value: Number, scalar: Scalar) -> Number:
    """A C++ cast. As on a GPU, a float that is out of an integer's range saturates."""
    if scalar.is_float:
        return _round(value, scalar)
    if scalar is BOOL:
        return bool(value)
    if isinstance(value, float):
        return 0 if math.isnan(value) else int(min(max(value, scalar.lowest), scalar.highest))
    return (value - scalar.lowest & scalar.highest - scalar.lowest) + scalar.lowest


def to_bytes(value: Number, scalar: Scalar) -> bytes:
    if scalar is BF16:
        return struct.pack("<f", value)[2:]
    if scalar.is_float:
        return struct.pack(_PACKING[scalar], value)
    return int(value).to_bytes(scalar.size, "little", signed=scalar.is_signed)


def from_bytes(data: bytes, scalar: Scalar) -> Number:
    if scalar is BF16:
        return from_bytes(b"\0\0" + data, F32)
    if scalar.is_float:
        return float(struct.unpack(_PACKING[scalar], data)[0])
    return convert(int.from_bytes(data, "little"), scalar)


def quotient(a: int, b: int) -> int:
    """Integer division towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def trips(start: int, stop: int, step: int) -> int:
    """How often `for (i = start; i < stop; i += step)` runs, for a positive step."""
    return max(0, -((start - stop) // step))


_Table = dict[str, Callable[..., Any]]
_ANY_TYPE: _Table = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "cast": lambda a: a,
    "select": lambda condition, a, b: a if condition else b,
}
_FLOAT: _Table = _ANY_TYPE | {"div": operator.truediv, "alive": bool}
_INTEGER: _Table = _ANY_TYPE | {
    "div": quotient,
    "exact_div": quotient,
    "rem": lambda a, b: a - quotient(a, b) * b,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 64),
    "min": min,
    "max": max,
    "abs": abs,
    "trips": trips,
}
_BOOLEAN: _Table = _INTEGER | {"not": operator.not_}


def _table(operand: Scalar) -> _Table:
    return _FLOAT if operand.is_float else _BOOLEAN if operand is BOOL else _INTEGER


def can_evaluate(function: str, operand: Scalar) -> bool:
    return function in _table(operand)


def evaluate(function: str, values: Sequence[Number], operand: Scalar, result: Scalar) -> Number | None:
    """`function` of `values`, the last of which has the type `operand`. None if only the device can say."""
    if function == "bitcast":
        value = from_bytes(to_bytes(values[0], operand), result)
        return None if math.isnan(values[0]) or math.isnan(value) else value  # a NaN's payload would be lost
    implementation = _table(operand).get(function)
    if implementation is None or (function in ("div", "rem", "trips") and values[-1] == 0):
        return None
    return convert(implementation(*values), result)

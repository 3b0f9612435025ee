"""The element types of operands, by NumPy's names, and PyTorch's rules for promoting them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

from retrograde.ir.types import Scalar
from retrograde.runtime.arrays.views import ITEM_SIZES
from retrograde.runtime.arrays.views import SCALARS as SCALARS

_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_WHOLES = {part: whole for whole, part in _PARTS.items()} | {"bfloat16": "complex64"}
KNOWN = ITEM_SIZES.keys()


def is_complex(dtype: str) -> bool:
    return dtype in _PARTS


def real_of(dtype: str) -> str:
    return _PARTS.get(dtype, dtype)


def complex_of(dtype: str) -> str:
    return _WHOLES.get(dtype, dtype)


def is_inexact(dtype: str) -> bool:
    return SCALARS[real_of(dtype)].is_float


def parts_of(dtype: str) -> list[Scalar]:
    """The scalars that make one element."""
    return [SCALARS[real_of(dtype)]] * (2 if is_complex(dtype) else 1)


def size_of(dtype: str) -> int:
    return ITEM_SIZES[dtype]


def spell(dtype: str) -> str:
    """The type's name in the kernels."""
    name = SCALARS[real_of(dtype)].cuda
    return f"Complex<{name}>" if is_complex(dtype) else name


def computed_as(dtype: str) -> str:
    """The type that arithmetic and accumulators use."""
    return {"float16": "float32", "bfloat16": "float32", "complex32": "complex64"}.get(dtype, dtype)


def common(first: str, second: str) -> str:
    """The narrowest inexact type that holds both of two inexact types."""
    a, b = real_of(first), real_of(second)
    real = a if a == b else "float64" if "float64" in (a, b) else "float32"
    return complex_of(real) if is_complex(first) or is_complex(second) else real


def promote(tiers: Iterable[Iterable[str]]) -> str | None:
    """The result's type, or None if no operand is inexact.

    The tiers are arrays with dimensions, then arrays of rank 0, then Python numbers. The first that has an inexact
    type decides the precision; a later one can only make the result complex.
    """
    result = None
    for tier in tiers:
        inexact = [dtype for dtype in tier if is_inexact(dtype)]
        if inexact and result is None:
            result = reduce(common, inexact)
        elif result is not None and any(map(is_complex, inexact)):
            result = complex_of(result)
    return result

"""C++'s numbers, strings and pointers to host objects, as translated wrappers use them.

An integer may be symbolic. A float may be a float64 tensor with no axes, which is how one that came from a tensor keeps
its gradient.
"""

from __future__ import annotations

import math
import os
import re
import sys
import warnings
from collections.abc import Sequence
from ctypes import c_float
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from retrograde.errors import ArgumentError, SourceError

Element = tuple[str, int]  # the dtype and the size of what a pointer points to

_CONVERSION = re.compile(r"%([-+ #0]*[\d*]*(?:\.[\d*]*)?)(?:hh|ll|[hlzjtL])?([a-zA-Z])")
_IN_NUMPY = {"rint": "rint", "nearbyint": "rint", "fmin": "fmin", "fmax": "fmax", "signbit": "signbit", "pow": "power"}
_IN_NUMPY |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_IN_TORCH = {"fabs": "abs", "rint": "round", "nearbyint": "round"}
_COMPOSED: dict[str, Any] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": abs,
    "rsqrt": lambda x: divide(1.0, mathematics("sqrt", x)),
    "exp10": lambda x: 10.0**x,
    "fma": lambda a, b, c: a * b + c,
    "tgamma": math.gamma,
    "lrint": lambda x: round(float(x)),
    **dict.fromkeys(("round", "lround", "llround"), lambda x: math.copysign(math.floor(abs(x) + 0.5), x)),
}


class FailedCheck(ArgumentError, RuntimeError):
    """The wrapper stopped, or an operation in it failed. Also a RuntimeError, as the compiled extension's is."""


class Stopped(FailedCheck):
    """By the wrapper's own check."""


def fail(message: object, otherwise: str) -> NoReturn:
    raise Stopped(str(message) or otherwise)


def warn(message: str) -> None:
    warnings.warn(str(message), stacklevel=2)


# Numbers


def wrap(number: Any, bits: int, signed: bool) -> Any:
    lowest = -(1 << bits - 1) if signed else 0
    return number if lowest <= number < lowest + (1 << bits) else (number - lowest) % (1 << bits) + lowest


def rounded(number: Any, dtype: str) -> Any:
    if isinstance(number, Tensor):
        return number.to(getattr(torch, dtype)).double()
    if dtype == "float32":
        return c_float(float(number)).value
    if dtype == "bfloat16":
        bits = int(np.float32(c_float(float(number)).value).view(np.uint32))
        return (
            number if math.isnan(number) else float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view("f"))
        )
    with np.errstate(over="ignore"):
        return float(np.dtype(dtype).type(number))


def number(value: Any, element: Element) -> Any:
    """A `Scalar` as this type."""
    dtype, size = element
    if "float" in dtype:
        return rounded(value, dtype)
    return bool(value) if dtype == "bool" else wrap(int(value), 8 * size, not dtype.startswith("u"))


def quotient(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


def remainder(a: Any, b: Any) -> Any:
    return a - quotient(a, b) * b


def divide(a: Any, b: Any) -> Any:
    return a / b if isinstance(b, Tensor) or b != 0 else a * math.copysign(math.inf, b)


def mathematics(name: str, *values: Any) -> Any:
    """A function of the C library. Its float and its double form are one here, as the caller rounds."""
    if not any(name in known for known in (_COMPOSED, _IN_NUMPY, vars(math))):
        name = name.removesuffix("f")
    if tensor := [value for value in values if isinstance(value, Tensor)]:
        function = getattr(torch, _IN_TORCH.get(name, name), None)
        values = tuple(value if isinstance(value, Tensor) else tensor[0].new_tensor(value) for value in values)
    else:
        function = _COMPOSED.get(name) or getattr(math, name, None) or getattr(np, _IN_NUMPY.get(name, ""), None)
    if function is None:
        raise SourceError(None, f"'{name}' is not supported in a wrapper", "Compute it in the kernel, or in Python.")
    try:
        result = function(*values)
    except (ValueError, OverflowError):  # C gives a NaN or an infinity
        with np.errstate(all="ignore"):
            result = getattr(np, _IN_NUMPY.get(name, name))(*values)
    return float(result) if type(values[0]) is float and not tensor else result


def product(numbers: Sequence[Any]) -> Any:
    return math.prod(numbers)


# Host objects


class Address:
    """A pointer to an item of a list, or to a field of a dict. As a `void*`, it remembers its `element`."""

    __slots__ = ("container", "element", "key")

    def __init__(self, container: Any, key: Any, element: Element | None = None) -> None:
        self.container, self.key, self.element = container, key, element

    def _key(self, index: Any) -> Any:
        if isinstance(self.key, str):
            if index == 0:
                return self.key
        elif 0 <= self.key + index < len(self.container):
            return self.key + index
        raise FailedCheck("this index is outside its array")

    def __getitem__(self, index: Any) -> Any:
        return self.container[self._key(index)]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.container[self._key(index)] = value

    def advanced(self, count: Any) -> Address:
        return self if count == 0 else Address(self.container, self.key + count)

    def __sub__(self, other: Address) -> Any:
        return self.key - other.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and other.container is self.container and other.key == self.key

    def __lt__(self, other: Address) -> Any:
        return self.key < other.key

    def __le__(self, other: Address) -> Any:
        return self.key <= other.key

    def retyped(self, new: Element, old: Element | None) -> Address:
        if new[0] == "void":
            return Address(self.container, self.key, old)
        if new != (self.element or old):
            raise SourceError(None, "reading a host variable as another type is not supported", "Convert its value.")
        return Address(self.container, self.key)


class RetypedSlot:
    """A pointer to a pointer, after a cast that changes what the inner one points to."""

    def __init__(self, slot: Any, held: Element, seen: Element) -> None:
        self.slot, self.held, self.seen = slot, held, seen

    def __getitem__(self, index: int) -> Any:
        return cast(self.slot[index], self.seen, self.held)

    def __setitem__(self, index: int, pointer: Any) -> None:
        self.slot[index] = cast(pointer, self.held, self.seen)


class Tie(list[Any]):
    """What `std::tie` gives: references."""


def address(container: Any, key: Any) -> Any:
    if container is None:
        raise FailedCheck("this follows a null pointer")
    return Address(container, key) if isinstance(container, list | dict | tuple) else advance(container, key)


def advance(pointer: Any, count: Any) -> Any:
    return None if pointer is None else pointer.advanced(count)


def cast(pointer: Any, new: Element, old: Element | None) -> Any:
    return None if pointer is None else pointer.retyped(new, old)


def decay(array: Any) -> Any:
    return array if isinstance(array, Text) else Address(array, 0)


def end(items: Sequence[Any]) -> Address:
    return Address(items, len(items))


def null(number: int) -> None:
    if number:
        raise SourceError(None, "an integer cannot become a pointer", "Do the arithmetic on a char*.")


def copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: copy(item) for key, item in value.items()}
    return [copy(item) for item in value] if type(value) is list else value


def assign(value: Any, reference: Any) -> Any:
    """A struct or an array stays the same Python object, for pointers may lead into it."""
    old = reference[0] if isinstance(value, dict | list) else None
    if type(old) is dict and isinstance(value, dict):
        for key in old.keys() & value.keys():
            assign(value[key], Address(old, key))
    elif type(old) is Tie:
        for item, target in zip(value, old, strict=True):
            assign(item, target)
    elif type(old) is list and isinstance(value, list):
        old[:] = value
    else:
        reference[0] = value
    return reference


def swap(a: Any, b: Any) -> None:
    first, second = copy(a[0]), copy(b[0])
    assign(second, a)
    assign(first, b)


def filled(count: int, value: Any) -> list[Any]:
    return [copy(value) for _ in range(count)]


def resize(items: list[Any], count: int, value: Any, keeps: bool) -> None:
    kept = items[:count] if keeps else []
    items[:] = kept + filled(count - len(kept), value)


def elements(pointer: Any, count: int) -> list[Any]:
    return [copy(pointer[at]) for at in range(count)]


def between(first: Any, last: Any) -> list[Any]:
    return elements(first, last - first)


def engaged(optional: Any) -> Any:
    if optional[0] is None:
        raise FailedCheck("this optional has no value")
    return optional


def value_or(optional: Any, other: Any) -> Any:
    return copy(other if optional is None else optional)


# Strings


class Text(str):
    """A `std::string`, or a pointer to characters."""

    def __getitem__(self, index: Any) -> Any:
        return (self.encode() + b"\0")[index]

    def advanced(self, count: int) -> Text:
        return Text(str(self)[count:])

    def retyped(self, *_: object) -> Text:
        return self


def text(value: Any) -> Text:
    """As `operator<<` prints it."""
    if isinstance(value, Address):
        return Text(bytes(value.container[value.key :]).partition(b"\0")[0].decode(errors="replace"))
    if isinstance(value, list | tuple):
        return Text(f"[{', '.join(map(text, value))}]")
    if isinstance(value, float | Tensor):
        return Text(f"{value:g}")
    return Text(int(value) if isinstance(value, bool) else value)


def to_string(value: Any) -> Text:
    return Text(f"{value:f}") if isinstance(value, float | Tensor) else text(value)


def extend(reference: Any, more: str) -> Any:
    return assign(Text(reference[0] + more), reference)


def environment(name: str) -> Text | None:
    return Text(os.environ[name]) if name in os.environ else None


def print_formatted(stream: object, form: Any, *values: Any) -> int:
    pattern = _CONVERSION.sub(lambda match: "%" + match[1] + match[2].replace("p", "s"), str(text(form)))
    printed = pattern % tuple(text(value) if isinstance(value, Address) else value for value in values)
    return (sys.stdout if stream is None else sys.stderr).write(printed)

"""Converts arguments from Python to C++, and results back, as pybind11 would."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from retrograde.dispatch.arguments import mismatch
from retrograde.errors import ArgumentError, SourceError
from retrograde.frameworks.registration import is_tracked
from retrograde.frameworks.torch.extension.cxx import Text, rounded
from retrograde.frameworks.torch.extension.devices import DTYPES, SCALAR_TYPES, real, running
from retrograde.frameworks.torch.extension.tensors import UNDEFINED, Storage, TensorHandle, as_number
from retrograde.frontend.wrappers.records import Passing

Handles = dict[int, TensorHandle]  # a call's tensors, by their ids
Converter = Callable[[Any, Handles], Any]

_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "float": "float", "bool": "bool", "str": "str"}
_SCHEMA_TYPES |= {"scalar": "Scalar", "dtype": "ScalarType", "device": "Device"}


def converter(label: str, passing: Passing) -> Converter:
    kind, *parts = passing
    if kind == "reference":
        inner = converter(label, parts[0])
        return lambda value, handles: [inner(value, handles)]
    if kind == "optional":
        inner = converter(label, parts[0])
        return lambda value, handles: None if value is None else inner(value, handles)
    if kind in ("list", "view", "tuple"):
        return _sequence(label, kind, [converter(f"each item of {label}", part) for part in parts])
    simple = _CONVERSIONS[kind]
    return lambda value, handles: simple(label, value, handles, *parts)


def _sequence(label: str, kind: str, items: list[Converter]) -> Converter:
    def convert(value: Any, handles: Handles) -> Any:
        if not isinstance(value, list | tuple) or (kind == "tuple" and len(value) != len(items)):
            raise mismatch(label, f"a tuple of length {len(items)}" if kind == "tuple" else "a list", value)
        found = [items[at if kind == "tuple" else 0](item, handles) for at, item in enumerate(value)]
        return tuple(found) if kind == "view" else found

    return convert


def _tensor(label: str, value: Any, handles: Handles) -> TensorHandle:
    if not isinstance(value, Tensor):
        raise mismatch(label, "a tensor", value)
    if id(value) not in handles:
        if value.layout is not torch.strided or value.dtype not in SCALAR_TYPES or value.is_nested:
            raise ArgumentError(f"{label} needs a dense tensor of plain numbers, got {value.layout}, {value.dtype}")
        storage = Storage(value, running.gpu)
        storage.argument, handles[id(value)] = value, TensorHandle(storage)
    return handles[id(value)]


def _integer(label: str, value: Any, _: Handles, bits: int, signed: bool) -> Any:
    if type(value) is not int and not isinstance(value, torch.SymInt):
        try:
            value = int(operator.index(value))
        except TypeError:
            raise mismatch(label, "an integer", value) from None
    lowest = -(1 << bits - 1) if signed else 0
    if not lowest <= value < lowest + (1 << bits):
        raise mismatch(label, f"an integer from {lowest} to {lowest + (1 << bits) - 1}", value)
    return value


def _float(label: str, value: Any, _: Handles, dtype: str) -> Any:
    if type(value) is not float:
        if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
            value = as_number(value)
        elif not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
            raise mismatch(label, "a real number, or a tensor of one element", value)
        value = value if isinstance(value, Tensor) else float(value)
    return value if dtype == "float64" else rounded(value, dtype)


def _scalar(label: str, value: Any, handles: Handles) -> Any:
    return value if isinstance(value, int | torch.SymInt) else _float(label, value, handles, "float64")


def _instance(types: Any, needs: str, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def checked(label: str, value: Any, _: Handles) -> Any:
        if not isinstance(value, types):
            raise mismatch(label, needs, value)
        return convert(value)

    return checked


def _other(label: str, _: Any, __: Handles, spelling: str) -> None:
    raise ArgumentError(f"{label} is a '{spelling}', which Python cannot pass: take tensors and numbers")


def _device(value: Any) -> torch.device:
    device = torch.device(value)
    return running.gpu if device.type == "cuda" and device.index is None else device


_CONVERSIONS: dict[str, Callable[..., Any]] = {
    "tensor": _tensor,
    "int": _integer,
    "float": _float,
    "scalar": _scalar,
    "bool": lambda label, value, handles: bool(
        value if type(value).__name__.startswith("bool") else _integer(label, value, handles, 64, True)
    ),
    "str": _instance(str, "a string", Text),
    "dtype": _instance(torch.dtype, "a dtype", SCALAR_TYPES.__getitem__),
    "device": _instance(torch.device | str, "a device", _device),
    "other": _other,
}


def to_python(value: Any, passing: Passing, read: Callable[[TensorHandle], Any] = TensorHandle.read) -> Any:
    kind = passing[0]
    if kind == "tensor":
        return None if value is UNDEFINED else read(value)
    if value is None or kind == "void":
        return None
    if kind in ("reference", "optional"):
        return to_python(value[0] if kind == "reference" else value, passing[1], read)
    if kind in ("list", "view"):
        return [to_python(item, passing[1], read) for item in value]
    if kind == "tuple":
        return tuple(to_python(item, part, read) for item, part in zip(value, passing[1:], strict=True))
    if isinstance(value, Tensor):
        return value if is_tracked([value]) else value.item()
    if kind in ("dtype", "device"):
        return DTYPES[value] if kind == "dtype" else real(value)
    return str(value) if kind == "str" else bool(value) if kind == "bool" else value


def require_returnable(name: str, passing: Passing) -> None:
    if passing[0] == "other":
        raise SourceError(None, f"{name} returns '{passing[1]}', which Python cannot take", "Return a tuple.")
    for part in passing[1:]:
        if isinstance(part, tuple):
            require_returnable(name, part)


def schema_type(passing: Passing) -> str:
    """As `TORCH_LIBRARY` infers it."""
    kind, *parts = passing
    if kind in ("void", "tuple"):
        return f"({', '.join(map(schema_type, parts))})"
    suffixes = {"reference": "", "optional": "?", "list": "[]", "view": "[]"}
    return schema_type(parts[0]) + suffixes[kind] if kind in suffixes else _SCHEMA_TYPES.get(kind, "Any")

"""Variables that were set from PyTorch tensors that require gradients. Operators then take them as inputs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from retrograde.ir.types import VariableInfo, sole_scalar


class Learned(NamedTuple):
    given: Any
    version: int  # of `given`, when it was set
    value: Any  # all the variable's floats as they were then, in a tensor that autograd connects to `given`


def _items(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _items(item)
    else:
        yield value


def version_of(given: Any) -> int:
    return sum(getattr(item, "_version", 0) for item in _items(given))


def learn(variable: VariableInfo, given: Any, data: bytes) -> Learned | None:
    """`data` is the whole variable once `given` is stored. None if nothing in `given` requires a gradient."""
    tracked = [item for item in _items(given) if getattr(item, "requires_grad", False) is True]
    if not tracked:
        return None
    scalar, items = sole_scalar(variable.type), given if isinstance(given, tuple | list) else [given]
    if not (scalar and scalar.is_float) or any(isinstance(item, Mapping | tuple | list) for item in items):
        cause = "only floats of one type get one, set from a tensor or a flat tuple"
        warnings.warn(f"'{variable.name}' is set from a tensor that will get no gradient: {cause}", stacklevel=4)
        return None
    import torch

    whole = torch.frombuffer(bytearray(data), dtype=getattr(torch, scalar.dtype)).to(tracked[0].device)
    with torch.enable_grad():  # a training loop may set it where it takes its step
        parts = [torch.as_tensor(item, dtype=None if torch.is_tensor(item) else torch.float64) for item in items]
        parts = [(torch.view_as_real(part) if part.is_complex() else part).reshape(-1).to(whole) for part in parts]
        return Learned(given, version_of(given), torch.cat([*parts, whole[sum(map(len, parts)) :]]))

"""Remembers calls that were checked, so that one on the same PyTorch tensors goes straight to its launch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from retrograde.arguments import Call
from retrograde.ir.numbers import Number
from retrograde.runtime.arrays import view
from retrograde.runtime.device import Triple
from retrograde.runtime.host import Executable

_MOST_REMEMBERED = 256


def fingerprint(args: Sequence[Any]) -> tuple[object, ...] | None:
    """All that the checks of a call depend on, if it has only tensors, Python numbers and None."""
    torch = sys.modules.get("torch")
    if torch is None:
        return None
    tensor, parameter = torch.Tensor, torch.nn.Parameter
    key: list[object] = []
    try:
        for value in args:
            kind = type(value)
            if kind is tensor or kind is parameter:
                key += value.data_ptr(), value.nbytes, value.dtype, value.is_contiguous(), value.is_neg()
            elif kind is int or kind is float or value is None:
                key.append(float if kind is float else value)
            else:
                return None
    except RuntimeError:  # it has no memory of its own, which the checks will say
        return None
    return tuple(key)


class _Warm(NamedTuple):
    executable: Executable
    values: list[Number]
    sizes: list[int]
    floats: list[int]  # the arguments that are read afresh
    like: int  # the argument whose library gives the stream and the scratch


class WarmCalls:
    def __init__(self) -> None:
        self.calls: dict[object, _Warm] = {}

    def repeat(self, shape: tuple[Triple, Triple, int], key: object, args: Sequence[Any], stream: int | None) -> bool:
        """Runs the call if it is remembered, and says whether it was."""
        warm = self.calls.get((shape, key))
        like = warm and view(args[warm.like])
        if not warm or not like:
            return False
        values = warm.values.copy()
        for position in warm.floats:
            values[position] = args[position]
        warm.executable.run(*shape, values, warm.sizes, like.stream() if stream is None else stream, like)
        return True

    def remember(
        self, shape: tuple[Triple, Triple, int], key: object, args: Sequence[Any], call: Call, executable: Executable
    ) -> None:
        """The call's first values must be `args`, one for one."""
        arrays = [(size, array) for size, array in zip(call.sizes, call.arrays, strict=True) if array]
        # A scalar that lies in a tensor, and a complex tensor's lazy conjugation, are not in the key.
        if call.like and all(size and not array.dtype.startswith("complex") for size, array in arrays):
            if len(self.calls) >= _MOST_REMEMBERED:
                self.calls.clear()
            floats = [position for position, value in enumerate(args) if type(value) is float]
            like = next(position for position, value in enumerate(args) if view(value))
            self.calls[shape, key] = _Warm(executable, call.values, call.sizes, floats, like)

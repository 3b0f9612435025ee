"""Remembers calls that were checked, so that one on the same PyTorch tensors goes straight to its launch."""

from __future__ import annotations

import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from retrograde.arguments import Call
from retrograde.runtime.arrays import view
from retrograde.runtime.device import Triple
from retrograde.runtime.host import Executable, Recording
from retrograde.runtime.memo import Memo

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


class _Packed(NamedTuple):
    floats: bytes  # their bits, as 0.0 == -0.0
    stream: int
    recording: Recording | None  # made once these come a second time


class _Warm:
    def __init__(self, executable: Executable, call: Call, args: Sequence[Any]) -> None:
        from retrograde.runtime.torch_arrays import stream_getter

        self.executable, self.values, self.sizes = executable, call.values, call.sizes
        self.floats = [position for position, value in enumerate(args) if type(value) is float]  # read afresh
        self.bits = struct.Struct(f"{len(self.floats)}d").pack
        self.like = next(position for position, value in enumerate(args) if view(value))  # gives the scratch
        self.current_stream = stream_getter(call.device)
        self.last = _Packed(b"", -1, None)

    def run(self, shape: tuple[Triple, Triple, int], args: Sequence[Any], stream: int | None) -> None:
        stream = self.current_stream() if stream is None else stream
        floats, last = self.bits(*[args[position] for position in self.floats]), self.last
        same, recording = last.floats == floats and last.stream == stream, last.recording
        if same and recording and recording.replay(view(args[self.like]) if recording.sizes else None):
            return
        values, like = self.values.copy(), view(args[self.like])
        assert like
        for position in self.floats:
            values[position] = args[position]
        self.executable.run(*shape, values, self.sizes, stream, like)
        ready = same and not recording
        self.last = _Packed(
            floats, stream, self.executable.record(*shape, values, self.sizes, stream, like) if ready else None
        )


class WarmCalls:
    def __init__(self) -> None:
        self.calls = Memo[_Warm](_MOST_REMEMBERED)

    def repeat(self, shape: tuple[Triple, Triple, int], key: object, args: Sequence[Any], stream: int | None) -> bool:
        """Runs the call if it is remembered, and says whether it was."""
        warm = self.calls.get((shape, key))
        if warm:
            warm.run(shape, args, stream)
        return warm is not None

    def remember(
        self, shape: tuple[Triple, Triple, int], key: object, args: Sequence[Any], call: Call, executable: Executable
    ) -> None:
        """The call's first values must be `args`, one for one."""
        arrays = [(size, array) for size, array in zip(call.sizes, call.arrays, strict=True) if array]
        # A scalar that lies in a tensor, and a complex tensor's lazy conjugation, are not in the key.
        if call.like and all(size and not array.dtype.startswith("complex") for size, array in arrays):
            self.calls.keep((shape, key), _Warm(executable, call, args))

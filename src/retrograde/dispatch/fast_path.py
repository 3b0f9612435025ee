"""Remembers calls that were checked, so that one on the same PyTorch tensors goes straight to its launches.

Every step here is counted in tenths of a microsecond, hence `map` and `itemgetter` in place of loops.
"""

from __future__ import annotations

import operator
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.runtime.arrays.views import view
from retrograde.runtime.device import Triple
from retrograde.runtime.executor import Executable, Recording
from retrograde.runtime.memo import Memo

_MOST_REMEMBERED = 256

_Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
Given = tuple[object, object, int]  # the grid, the block and the shared bytes, unchecked


def _picker(positions: list[int]) -> _Picker:
    start = positions[0] if positions else 0
    return (
        operator.itemgetter(*positions)
        if len(positions) > 1
        else operator.itemgetter(slice(start, start + len(positions)))
    )


class _Kinds(NamedTuple):
    """Picks each kind out of arguments of certain types."""

    tensors: _Picker
    integers: _Picker
    address: Callable[[Any], int]


class _Last(NamedTuple):
    floats: bytes  # their bits, as 0.0 == -0.0
    stream: int
    recording: Recording | None  # made once these come a second time


class _Warm:
    def __init__(
        self,
        shape: tuple[Triple, Triple, int],
        args: Sequence[Any],
        tensors: Sequence[Any],
        call: Arguments,
        executable: Executable,
    ) -> None:
        from retrograde.runtime.arrays.torch import layout_test, note_writes, stream_getter

        self.shape, self.executable, self.values, self.sizes = shape, executable, call.values, call.sizes
        self.positions = [position for position, value in enumerate(args) if type(value) is float]  # read afresh
        self.floats, self.bits = _picker(self.positions), struct.Struct(f"{len(self.positions)}d").pack
        self.is_alike, self.current_stream = layout_test(tensors), stream_getter(call.device)
        self.last = _Last(b"", -1, None)
        written = {id(array.object) for position in call.written if (array := call.arrays[position])}
        self.written = _picker([position for position, value in enumerate(args) if id(value) in written])
        self.note_writes = note_writes

    def run(self, args: Sequence[Any], tensor: Any, stream: int | None) -> None:
        """The library of `tensor` gives the scratch."""
        self.note_writes(self.written(args))
        stream = self.current_stream() if stream is None else stream
        floats, (last_floats, last_stream, recording) = self.bits(*self.floats(args)), self.last
        same = last_floats == floats and last_stream == stream
        if same and recording and recording.replay(view(tensor) if recording.sizes else None):
            return
        values, like = self.values.copy(), view(tensor)
        assert like
        for position in self.positions:
            values[position] = args[position]
        run = (*self.shape, values, self.sizes, stream, like)
        self.executable.run(*run)
        self.last = _Last(floats, stream, self.executable.record(*run) if same and not recording else None)


class WarmCalls:
    def __init__(self) -> None:
        self.kinds = Memo[_Kinds](_MOST_REMEMBERED)
        self.calls = Memo[_Warm](_MOST_REMEMBERED)

    def repeat(self, given: Given, args: tuple[Any, ...], stream: int | None) -> bool:
        """Runs the call if it is remembered, and says whether it was."""
        kinds = self.kinds.get(tuple(map(type, args)))
        if kinds is None:
            return False
        tensors = kinds.tensors(args)
        try:
            warm = self.calls.get((kinds, given, kinds.integers(args), *map(kinds.address, tensors)))
        except (RuntimeError, TypeError):  # a tensor with no memory or an odd grid, which the checks will name
            return False
        if warm is None or not warm.is_alike(*tensors):
            return False
        warm.run(args, tensors[0], stream)
        return True

    def remember(
        self,
        given: Given,
        shape: tuple[Triple, Triple, int],
        args: tuple[Any, ...],
        call: Arguments,
        executable: Executable,
    ) -> None:
        """The call's first values must be its first `args`, one for one."""
        torch, types = sys.modules.get("torch"), tuple(map(type, args))
        if torch is None or not {torch.Tensor, torch.nn.Parameter, int, float, type(None)}.issuperset(types):
            return
        # The checks read a scalar that lies in a tensor, and copy a tensor that is lazily negated or conjugated.
        arrays = [(size, array) for size, array in zip(call.sizes, call.arrays, strict=True) if array]
        if not call.like or not all(size and array.writable for size, array in arrays):
            return
        if not all(type(n) is int for extents in given for n in (extents if type(extents) is tuple else [extents])):
            return
        kinds = self.kinds.get(types)
        if kinds is None:
            arrays_at = [position for position, value in enumerate(args) if isinstance(value, torch.Tensor)]
            integers_at = [position for position, kind in enumerate(types) if kind is int]
            kinds = self.kinds.keep(types, _Kinds(_picker(arrays_at), _picker(integers_at), torch.Tensor.data_ptr))
        tensors = kinds.tensors(args)
        key = (kinds, given, kinds.integers(args), *map(kinds.address, tensors))
        self.calls.keep(key, _Warm(shape, args, tensors, call, executable))

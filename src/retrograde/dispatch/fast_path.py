"""Recognises a call on the same PyTorch tensors as one that was checked, so that it goes straight to its replay.

Every step here is counted in tenths of a microsecond, hence `map` and `picker` in place of loops.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from retrograde.dispatch.arguments import Arguments
from retrograde.runtime.executor import Picker, picker
from retrograde.runtime.memo import Memo

_MOST_REMEMBERED = 256
_EXACT = {int, bool, str, tuple}  # the types whose values are part of a key

Gradients = dict[str, Any]


class _Kinds(NamedTuple):
    """Picks each kind out of items of certain types."""

    tensors: Picker
    exact: Picker
    address: Callable[[Any], int]


class _WarmCall:
    def __init__(self, items: Sequence[Any], tensors: Sequence[Any], call: Arguments, gradients: Gradients) -> None:
        import torch

        from retrograde.runtime.arrays.torch import layout_test, note_writes, stream_getter

        assert call.like and call.replayed
        self.replay, self.values, self.like = call.replayed.run, call.values, call.like.empty((0,))
        self.floats = [at for at, value in enumerate(call.values) if type(value) is float and type(items[at]) is float]
        self.is_alike, self.current_stream = layout_test(tensors), stream_getter(call.device)
        written = {id(array.object) for position in call.written if (array := call.arrays[position])}
        self.written = picker([position for position, item in enumerate(items) if id(item) in written])
        self.note_writes, self.out_of_memory = note_writes, torch.cuda.OutOfMemoryError
        self.nulls = dict.fromkeys(gradients)
        places = {id(array.object): place for place, array in enumerate(call.arrays) if array}
        self.fresh = [
            (name, places[id(t)], partial(torch.empty_strided, t.shape, t.stride(), dtype=t.dtype, device=t.device))
            for name, t in gradients.items()
            if t is not None
        ]

    def run(self, items: Sequence[Any], stream: int | None) -> Gradients | None:
        self.note_writes(self.written(items))
        values, gradients = self.values.copy(), self.nulls.copy()
        for position in self.floats:
            values[position] = items[position]
        if stream is None:
            stream = self.current_stream()
        elif self.fresh and stream != self.current_stream():  # the gradients must come from that stream's pool
            return None
        try:
            for name, place, allocate in self.fresh:
                gradients[name] = gradient = allocate()
                values[place] = gradient.data_ptr()
        except self.out_of_memory:
            return None
        self.replay(values, stream, self.like)
        return gradients


class WarmCalls:
    """A call's `items` are all that it was given but the stream, with the kernel's arguments first."""

    def __init__(self) -> None:
        self.kinds = Memo[_Kinds | None](_MOST_REMEMBERED)
        self.calls = Memo[_WarmCall | None](_MOST_REMEMBERED)
        self.is_repeat = False  # whether the last call to be checked had come before, and so is worth remembering

    def repeat(self, items: tuple[Any, ...], stream: int | None) -> Gradients | None:
        """Runs the call if it is remembered, and gives its fresh gradients. None if it must be checked."""
        types = tuple(map(type, items))
        try:
            kinds = self.kinds[types]
        except KeyError:
            kinds = self.kinds.keep(types, _kinds_of(types))
        if kinds is None:
            return None
        tensors = kinds.tensors(items)
        try:
            warm = self.calls.get(key := (kinds, kinds.exact(items), *map(kinds.address, tensors)))
        except (RuntimeError, TypeError):  # a tensor with no memory or an odd grid, which the checks will name
            return None
        if warm and warm.is_alike(*tensors):
            return warm.run(items, stream)
        self.is_repeat = key in self.calls
        self.calls.keep(key, None)
        return None

    def remember(self, items: tuple[Any, ...], call: Arguments, gradients: Gradients) -> None:
        """The call's first values must be the kernel's arguments, one for one."""
        kinds = self.is_repeat and self.kinds.get(tuple(map(type, items)))
        self.is_repeat = False
        if not (kinds and call.like and call.replayed):
            return
        tensors, exact = kinds.tensors(items), kinds.exact(items)
        plain = all({*map(type, item)} == {int} for item in exact if type(item) is tuple)
        if plain and _uses_only(call, [*tensors, *gradients.values()]):
            self.calls.keep((kinds, exact, *map(kinds.address, tensors)), _WarmCall(items, tensors, call, gradients))


def _kinds_of(types: tuple[type, ...]) -> _Kinds | None:
    torch = sys.modules.get("torch")
    if torch is None or not {torch.Tensor, torch.nn.Parameter, float, type(None), *_EXACT}.issuperset(types):
        return None
    tensors = [position for position, kind in enumerate(types) if issubclass(kind, torch.Tensor)]
    exact = [position for position, kind in enumerate(types) if kind in _EXACT]
    return _Kinds(picker(tensors), picker(exact), torch.Tensor.data_ptr)


def _uses_only(call: Arguments, tensors: Sequence[Any]) -> bool:
    """Whether the call took just the addresses of these.

    The checks read a scalar that lies in a tensor, and copy a tensor that is lazily negated or conjugated.
    """
    addresses = {id(tensor): tensor.data_ptr() for tensor in tensors if tensor is not None}
    arrays = [(size, array) for size, array in zip(call.sizes, call.arrays, strict=True) if array]
    return all(size and addresses.get(id(array.object)) == array.address for size, array in arrays)

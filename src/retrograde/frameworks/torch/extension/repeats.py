"""A wrapper that only looks at metadata, allocates and launches does the same whenever its arguments are alike.

Its first such call is recorded, and later ones make only the launches. These write to the caller's tensors in place,
which is safe as no check can fail any more. Anything else that a wrapper does leaves no record, and it runs each time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retrograde.frameworks.torch.autograd import Call
from retrograde.frameworks.torch.extension.tensors import Storage, TensorHandle, memory_of
from retrograde.frameworks.torch.operators import find_form
from retrograde.frameworks.torch.warm import WarmLaunch, can_be_warm
from retrograde.runtime.arrays.torch import layout_test

_native: Any = torch._C


class _RepeatedLaunch(NamedTuple):
    launch: WarmLaunch
    floats: Sequence[float]
    inputs: list[int]  # slots
    outputs: list[int]


class Returned(NamedTuple):
    """A tensor among a wrapper's results."""

    slot: int
    view: Callable[[Tensor], Tensor] | None


class Repeat:
    """Each storage has a slot. The arguments' are the first."""

    def __init__(self, arguments: Sequence[Storage]) -> None:
        tensors = [storage.value for storage in arguments]
        self.is_faithful = True
        self._fits, self._count = layout_test(tensors), len(tensors)
        self._launches: list[_RepeatedLaunch] = []
        self._zeros: list[tuple[int, torch.Size, torch.dtype, torch.device]] = []
        self._written: list[int] = []  # of the arguments
        self._result: Any = None
        self._blanks: list[Any] = []
        # While it records: each storage's slot and the value that the record gives it, and those that autograd kept.
        self._known = {storage: (slot, storage.value) for slot, storage in enumerate(arguments)}
        self._saved: set[int] = set()

    def slot_of(self, storage: Storage, is_read: bool = True) -> int:
        """Asked before the storage is read."""
        value = storage.value
        if storage in self._known:
            self.is_faithful &= self._known[storage][1] is value and not storage.is_blank
        else:
            self.is_faithful &= storage.is_blank and storage.argument is None
            self._known[storage] = len(self._known), value
            self._blanks.append(None)
            if is_read:
                self._zeros.append((self._known[storage][0], value.shape, value.dtype, value.device))
        self.is_faithful &= memory_of(value) is value and not value.is_neg()
        return self._known[storage][0]

    def add_launch(
        self, call: Call, arrays: list[Tensor], inputs: list[int], outputs: list[int], unset: Collection[int]
    ) -> None:
        """`unset` are the fresh outputs that may start as anything."""
        self.is_faithful = self.is_faithful and can_be_warm(find_form(call, arrays)[0], arrays)
        if not self.is_faithful:
            return
        unfilled = [at for at, slot in enumerate(outputs) if slot in unset or slot in set(inputs) - self._saved]
        launch = WarmLaunch(call, arrays, unfilled)
        self._launches.append(_RepeatedLaunch(launch, call[3], inputs, outputs))
        for at, slot in enumerate(outputs):
            self._saved.discard(slot)
            if slot < self._count:
                self.is_faithful &= at in launch.in_place
                self._written += {slot} - set(self._written)
        self._saved.update(set(inputs) - set(outputs) if launch.needed else ())

    def follow(self, storages: Sequence[Storage]) -> None:
        """The record accounts for their present values."""
        for storage in storages:
            self._known[storage] = self._known[storage][0], storage.value

    def returned(self, handle: TensorHandle) -> Returned:
        slot = self.slot_of(handle.storage)
        handle.storage.read()
        self.follow([handle.storage])
        return Returned(slot, handle.view)

    def finish(self, result: Any, arguments: Sequence[Storage]) -> None:
        """`result` has a `Returned` for each tensor."""
        for storage in arguments:
            self.slot_of(storage)
        self._result, self._known = result, {}

    def fits(self, tensors: list[Tensor]) -> bool:
        if not self._fits(*tensors) or len(set(map(id, tensors))) < len(tensors):
            return False
        for slot in self._written:
            target = tensors[slot]
            if target._base is not None or (target.requires_grad and target.is_leaf):
                return False
            for other in tensors:
                if other is not target and _native._is_alias_of(target, other):
                    return False
        return True

    def __call__(self, tensors: list[Tensor]) -> Any:
        slots = tensors + self._blanks
        for slot, shape, dtype, device in self._zeros:
            slots[slot] = torch.zeros(shape, dtype=dtype, device=device)
        for launch, floats, inputs, outputs in self._launches:
            for slot, result in zip(outputs, launch([slots[at] for at in inputs], floats)):  # noqa: B905
                slots[slot] = result
        return _filled(self._result, slots)


def _filled(result: Any, slots: list[Tensor]) -> Any:
    kind = type(result)
    if kind is Returned:
        return result.view(slots[result.slot]) if result.view else slots[result.slot]
    return kind([_filled(item, slots) for item in result]) if kind in (list, tuple) else result

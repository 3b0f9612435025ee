"""The values of a module's `__constant__` and `__device__` variables, which kernels take as hidden arguments."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from retrograde.ir.types import VariableInfo, size_of
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.device import Device, get_device

_ALIGNMENT = 16
_captured: set[Setting] = set()  # a CUDA graph may replay these at any time


class Setting:
    """One value that a variable was given. Setting it again makes a new one, so to keep this is to keep the value."""

    def __init__(self, data: bytes, is_constant: bool) -> None:
        self.data, self.is_constant = data, is_constant
        self._addresses: dict[int, int] = {}

    def address(self, index: int, stream: int) -> int:
        """Of the copy on a device, which is made at first use. What a kernel stores there stays there."""
        device = get_device(index)
        if index not in self._addresses:
            device.require_no_capture(stream)
            address, free = device.allocate_lasting(len(self.data) or 1)
            weakref.finalize(self, _release, device, address, free).atexit = False
            device.write(address, self.data, stream)
            if self.is_constant:
                device.constants[address] = self.data
            self._addresses.setdefault(index, address)
        elif device.is_capturing(stream):
            _captured.add(self)
        return self._addresses[index]

    def allow_writes(self) -> None:
        """From now on, the copy on a device may differ from `data`."""
        self.is_constant = False
        for index, address in self._addresses.items():
            get_device(index).constants.pop(address, None)


def _release(device: Device, address: int, free: Callable[[int], object]) -> None:
    device.constants.pop(address, None)
    free(address)


def lay_out(variables: Sequence[VariableInfo]) -> tuple[list[int], int]:
    """The offset of each in one copy of them all, which a forward pass makes for its backward pass; and its size."""
    offsets, end = [], 0
    for variable in variables:
        offsets.append(end)
        end += size_of(variable.type) + -size_of(variable.type) % _ALIGNMENT
    return offsets, end


def copy_settings(variables: Sequence[VariableInfo], settings: Sequence[Setting], target: Array) -> None:
    """As they are on the target's device, where a kernel may have changed them."""
    device, stream = get_device(target.device), target.stream()
    for offset, setting in zip(lay_out(variables)[0], settings, strict=True):
        device.copy(target.address + offset, setting.address(target.device, stream), len(setting.data), stream)

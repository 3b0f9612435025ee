"""Where a host function's arguments are, and which device its `cudaMalloc`s and launches use."""

from __future__ import annotations

import re

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import ArgumentError, Error
from retrograde.host_ad.bridge import FAR
from retrograde.host_ad.code import HostCode
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.cuda import driver
from retrograde.runtime.cuda.backend import CudaDevice
from retrograde.runtime.device import CPU, Device, device_name


class MixedCall(Arguments):
    """Takes arrays in host memory beside those on one GPU. `device` and `like` are that GPU's."""

    def add_array(self, label: str, array: Array, size: int) -> None:
        if array.device != CPU:
            return super().add_array(label, array, size)
        if not array.writable:
            self._read_only += ((len(self.values), label),)
        self.add(array.address, size, array)


def choose_device(call: Arguments, code: HostCode, asked: object) -> int:
    if asked is not None:
        match = re.fullmatch(r"cpu|cuda(?::(\d{1,3}))?", str(asked))
        if not match:
            raise ArgumentError(f'device needs "cpu", "cuda" or "cuda:N", got {asked!r:.80}')
        index = CPU if match[0] == "cpu" else int(match[1]) if match[1] else max(call.device, 0)
        if call.device not in (CPU, index):
            raise ArgumentError(f"device is {device_name(index)}, but an array is on {device_name(call.device)}")
        return index
    if call.device != CPU or not code.allocates_on_device:
        return call.device
    if any(call.sizes[at] for at in code.device_arguments if at < len(call.sizes)):
        return CPU  # a host array stands for device memory
    try:
        return 0 if driver.call("cuDeviceGetCount") else CPU
    except Error:
        return CPU


def available_memory(device: Device, stream: int) -> int:
    return (
        int(device.call("cuMemGetInfo")) if isinstance(device, CudaDevice) and not device.is_capturing(stream) else FAR
    )


def require_no_device(function: Instantiation, device: object) -> None:
    if device is not None:
        raise ArgumentError(f"{function.name} launches no kernel, so it takes no device: it runs where its arrays are")

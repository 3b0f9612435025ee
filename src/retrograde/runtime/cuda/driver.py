"""The CUDA driver: loading it, and turning its result codes into errors."""

from __future__ import annotations

import functools
from typing import Any

from retrograde.errors import ArgumentError, Error

_OLDEST = 12  # of CUDA's major versions


def install_advice(extra: str) -> str:
    return f'install retrograde with its "{extra}" extra: pip install ".[{extra}]" in a clone'


@functools.cache
def api() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        advice = f'{install_advice("cuda13")}. With a driver before 580, or a V100, take "cuda12"'
        raise Error(f"running on a GPU needs NVIDIA's Python bindings; {advice}") from None
    try:
        (result,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise Error("no GPU can be used: the NVIDIA driver is not installed. Pass arrays in host memory") from None
    if result:
        raise Error(f"no GPU can be used: the NVIDIA driver says {result.name}. Pass arrays in host memory")
    if driver.cuDriverGetVersion()[1] < 1000 * _OLDEST:
        raise Error(f"no GPU can be used: the NVIDIA driver is too old for CUDA {_OLDEST}. Update it to 525 or later")
    return driver


@functools.cache
def version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. None if no GPU can be used."""
    try:
        return divmod(int(call("cuDriverGetVersion")) // 10, 100)
    except Error:
        return None


def failure(code: int, doing: str) -> Error:
    result = api().CUresult(code)
    return Error(f"CUDA failed {doing}: {api().cuGetErrorString(result)[1].decode()} ({result.name})")


def call(function: str, *arguments: object) -> Any:
    """Call a driver function, and give its first output if it has one."""
    result, *outputs = getattr(api(), function)(*arguments)
    if result:
        raise failure(result, f"in {function}")
    return outputs[0] if outputs else None


def architecture_of(index: int) -> int:
    """A GPU's `__CUDA_ARCH__`. Asking makes no context on it."""
    attributes, handle = api().CUdevice_attribute, call("cuDeviceGet", index)
    major = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, handle)
    minor = call("cuDeviceGetAttribute", attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, handle)
    return int(100 * major + 10 * minor)


@functools.cache
def first_architecture() -> int | None:
    """None if no GPU can be used."""
    try:
        return architecture_of(0)
    except Error:
        return None


def device_holding(address: int) -> int:
    result, ordinal = api().cuPointerGetAttribute(
        api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    if result:
        raise ArgumentError(f"an array claims to be on a GPU, but the driver does not know its address, {address:#x}")
    return int(ordinal)

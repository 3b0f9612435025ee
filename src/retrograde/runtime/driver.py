"""The CUDA driver: loading it, and turning its result codes into errors."""

from __future__ import annotations

import functools
from typing import Any

from retrograde.errors import ArgumentError, Error

INSTALL_ADVICE = 'install retrograde with its "cuda" extra: pip install ".[cuda]" in a clone'


@functools.cache
def api() -> Any:
    """The driver's bindings, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Error(f"running on a GPU needs NVIDIA's Python bindings; {INSTALL_ADVICE}") from None
    try:
        (result,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise Error("no GPU can be used: the NVIDIA driver is not installed. Pass arrays in host memory") from None
    if result:
        raise Error(f"no GPU can be used: the NVIDIA driver says {result.name}. Pass arrays in host memory")
    return driver


def failure(code: int, doing: str) -> Error:
    result = api().CUresult(code)
    return Error(f"CUDA failed {doing}: {api().cuGetErrorString(result)[1].decode()} ({result.name})")


def call(function: str, *arguments: object) -> Any:
    """Call a driver function, and give its first output if it has one."""
    result, *outputs = getattr(api(), function)(*arguments)
    if result:
        raise failure(result, f"in {function}")
    return outputs[0] if outputs else None


def device_holding(address: int) -> int:
    result, ordinal = api().cuPointerGetAttribute(
        api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
    )
    if result:
        raise ArgumentError(f"an array claims to be on a GPU, but the driver does not know its address, {address:#x}")
    return int(ordinal)

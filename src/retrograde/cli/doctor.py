"""`retrograde doctor`: tries each part for real, and says how to get those that are missing."""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Callable

from retrograde.errors import Error
from retrograde.ir.types import POINTER
from retrograde.plan.plan import KernelCode
from retrograde.runtime import cache
from retrograde.runtime.cuda import driver, nvrtc
from retrograde.runtime.device import CPU, get_device

_PROBE = KernelCode(
    "probe", '#include "retrograde.cuh"\nextern "C" __global__ void probe(char* y) { *y = 42; }', (POINTER,), False
)


def _installed(package: str, needed_for: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        raise Error(f"needed for {needed_for}: pip install {package}") from None


def _parser() -> str:
    version = _installed("libclang-ng", "reading CUDA source")
    from retrograde.frontend.unit import Unit

    Unit("__global__ void probe() {}", "<probe>", (), {}).lower("probe")
    return f"libclang {version}"


def _run_probe(index: int) -> None:
    device = get_device(index)
    kernel = device.load(_PROBE)
    address, free = device.allocate_lasting(1)
    try:
        kernel.launch((1, 1, 1), (1, 1, 1), 0, [address], 0)
        if device.read(address, 1, 0)[0] != 42:
            raise Error("a test kernel ran, but gave a wrong result")
    finally:
        free(address)


def _cpu() -> str:
    from retrograde.runtime.cpu.cxx import compiler

    _run_probe(CPU)
    return f"{compiler()[0]}, {get_device(CPU).processors} cores"


def _nvrtc() -> str:
    architecture = driver.first_architecture()
    found = nvrtc.chosen(f"sm_{architecture // 10}" if architecture else "")
    return f"{'.'.join(map(str, found.version))}, for {found.architectures[0]} to {found.architectures[-1]}"


def _driver() -> str:
    driver.api()  # which says why there is none
    return f"for CUDA {'.'.join(map(str, driver.version() or ()))}"


def _gpu() -> str:
    name = driver.call("cuDeviceGetName", 128, driver.call("cuDeviceGet", 0)).split(b"\0")[0].decode()
    _run_probe(0)
    return f"{name}, the first of {driver.call('cuDeviceGetCount')}"


def _cache() -> str:
    key = cache.digest("doctor")
    cache.store(key, token := os.urandom(8))
    if cache.fetch(key) != token:
        raise Error(f"{cache.folder()} cannot be written, so every process compiles afresh: set RETROGRADE_CACHE")
    return cache.folder()


_PARTS: dict[str, Callable[[], str]] = {
    "parser": _parser,
    "CPU": _cpu,
    "driver": _driver,
    "NVRTC": _nvrtc,
    "GPU": _gpu,
    "cache": _cache,
    "PyTorch": functools.partial(_installed, "torch", "rg.torch"),
    "JAX": functools.partial(_installed, "jax", "rg.jax"),
    "ONNX": functools.partial(_installed, "onnx", "rg.onnx.DivGrad"),
}


def examine(_: argparse.Namespace) -> int:
    """Succeeds if source can be read, and run on at least one device."""
    working = set()
    for name, check in _PARTS.items():
        try:
            print(f"ok       {name:8} {check()}")
            working.add(name)
        except Error as error:
            print(f"missing  {name:8} {error}")
    return 0 if "parser" in working and working & {"CPU", "GPU"} else 1

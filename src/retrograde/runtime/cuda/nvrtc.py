"""CUDA text to a cubin. This needs neither a GPU nor a toolkit.

A driver runs only what an NVRTC of its own major version, or an older one, has compiled. NVIDIA's Python bindings load
the NVRTC of their own version whatever the driver, so it is loaded here.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from retrograde.errors import Error
from retrograde.notices import ticking
from retrograde.plan.plan import KernelCode
from retrograde.runtime.cache import cached
from retrograde.runtime.cuda import driver
from retrograde.runtime.device import INCLUDE

_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}  # by major version, the newest first
_DROPPED_BY_13 = 75  # the architectures before it, such as a V100's


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(numbers := (ctypes.c_int * count.value)())
        self.version = major.value, minor.value
        self.architectures = [f"sm_{number}" for number in sorted(numbers)]

    def __str__(self) -> str:
        return f"NVRTC {self.version[0]}.{self.version[1]}"

    def compile(self, code: KernelCode, options: list[str]) -> bytes:
        library, program = self._library, ctypes.c_void_p()
        flags = [option.encode() for option in (*options, f"--include-path={INCLUDE}")]
        library.nvrtcCreateProgram(ctypes.byref(program), code.text.encode(), f"{code.name}.cu".encode(), 0, None, None)
        try:
            if library.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags)):
                log = self._output(program, "ProgramLog")[:-1].decode(errors="replace")
                raise Error(f"NVRTC could not compile {code.name}:\n{log[:4000]}")
            return self._output(program, "CUBIN")
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        self._library[f"nvrtcGet{what}"](program, data := ctypes.create_string_buffer(size.value))
        return data.raw


@functools.cache
def _load(major: int) -> Nvrtc | None:
    """From a wheel, else from where the system's loader looks, else from a toolkit."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    wheels = (os.path.join(folder or ".", _WHEEL_FOLDERS[major]) for folder in sys.path)
    for folder in (*wheels, "", os.path.join(sys.prefix, "lib"), os.path.join(toolkit, "lib64")):
        with suppress(OSError):
            return Nvrtc(os.path.join(folder, f"libnvrtc.so.{major}"))
    return None


def _installed(newest: int = max(_WHEEL_FOLDERS)) -> Iterator[Nvrtc]:
    return filter(None, (_load(major) for major in _WHEEL_FOLDERS if major <= newest))


def chosen(architecture: str = "") -> Nvrtc:
    """The newest that suits the driver, if there is one, and that knows `architecture`, if one is given."""
    newest, plain = (driver.version() or (max(_WHEEL_FOLDERS), 0))[0], architecture.rstrip("af")
    for each in _installed(newest):
        if not plain or plain in each.architectures:
            return each
    number = plain.removeprefix("sm_")
    is_old = newest < 13 or (number.isdecimal() and int(number) < _DROPPED_BY_13)
    advice = driver.install_advice("cuda12" if is_old else "cuda13")
    if usable := next(_installed(newest), None):
        known = ", ".join(usable.architectures)
        raise Error(f"{usable} cannot compile for {architecture}, only for {known}. For another NVRTC, {advice}")
    if too_new := next(_installed(), None):
        cause = f"{too_new} needs NVIDIA's driver 580 or later, but this driver is for CUDA {newest}"
        raise Error(f"{cause}. Update it, or {advice}")
    raise Error(f"compiling for a GPU needs NVRTC; {advice}")


def version() -> tuple[int, ...]:
    return chosen().version


def architectures() -> list[str]:
    """The targets that the newest usable NVRTC offers, oldest first."""
    return chosen().architectures


def compile_cubin(code: KernelCode, architecture: str, most_registers: int = 0) -> bytes:
    """`architecture` is such as "sm_90"."""
    options = [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        "--device-int128",
        *(["--use_fast_math"] if code.fast_math else []),
    ]
    options += [f"--maxrregcount={most_registers}"] if most_registers else []
    nvrtc = chosen(architecture)
    with ticking(f"compiling {code.name} for {architecture}"):
        return cached(("cubin", code.text, options, nvrtc.version), lambda: nvrtc.compile(code, options))

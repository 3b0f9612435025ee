"""CUDA text to a cubin. This needs neither a GPU nor a toolkit."""

from __future__ import annotations

import functools
from typing import Any

from retrograde.errors import Error
from retrograde.plan.plan import KernelCode
from retrograde.runtime.cache import cached
from retrograde.runtime.cuda.driver import INSTALL_ADVICE
from retrograde.runtime.device import INCLUDE


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # this is what loads the library
    except (ImportError, RuntimeError, OSError):
        raise Error(f"compiling for a GPU needs NVRTC; {INSTALL_ADVICE}") from None
    return nvrtc


def version() -> tuple[int, ...]:
    return tuple(_api().nvrtcVersion()[1:])


def architectures() -> list[str]:
    """The targets that this NVRTC offers, oldest first."""
    return [f"sm_{number}" for number in sorted(_api().nvrtcGetSupportedArchs()[1])]


def compile_cubin(code: KernelCode, architecture: str) -> bytes:
    """`architecture` is such as "sm_90"."""
    options = [f"--gpu-architecture={architecture}", "--std=c++17", *(["--use_fast_math"] if code.fast_math else [])]
    return cached(("cubin", code.text, options, version()), lambda: _compile(code, architecture, options))


def _compile(code: KernelCode, architecture: str, options: list[str]) -> bytes:
    nvrtc = _api()
    if architecture.rstrip("af") not in architectures():
        raise Error(
            f"NVRTC {'.'.join(map(str, version()))} cannot compile for {architecture}, only for "
            f"{', '.join(architectures())}. Install a version of it that knows this GPU"
        )
    flags = [option.encode() for option in (*options, f"--include-path={INCLUDE}")]
    _, program = nvrtc.nvrtcCreateProgram(code.text.encode(), f"{code.name}.cu".encode(), 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise Error(f"NVRTC could not compile {code.name}:\n{log[:-1].decode(errors='replace')[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

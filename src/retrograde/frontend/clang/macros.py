"""Gives the macros that name a compiler, a version or a feature the values that they have under nvcc."""

from __future__ import annotations

import functools
import re
import subprocess
from collections.abc import Iterable
from typing import NamedTuple

from retrograde.errors import Error
from retrograde.frontend.clang.headers import Sources

_OF_CLANG = r"__clang\w*|__llvm__|__CUDA__|__NVPTX__|__PTX__|_LIBCPP_VERSION"
_OF_THE_COMPILER = re.compile(
    rf"\b(?:{_OF_CLANG}|__CUDACC_[A-Z]\w*|__NVCC_[A-Z]\w*|__CUDA_API_VER\w+|__CUDART_API_VERSION|__VERSION__"
    r"|(?:CUDA|CUDART|CUB|THRUST|CCCL|CUBLAS|CURAND|CUFFT|CUSPARSE|CUDNN)_(?:\w+_)?(?:VERSION|VER_\w+|MAJOR|MINOR)"
    r"|_LIBCUDACXX_CUDA_API_VERSION\w*|__GNU[CG]_\w+|__GLIBC\w+|_GLIBCXX_(?:RELEASE|USE_CXX11_ABI)|__cpp_\w+"
    r"|_GNU_SOURCE|__STRICT_ANSI__|__STDC_HOSTED__|__STDC_IEC_559__|__OPTIMIZE__|__FAST_MATH__|_OPENMP)\b"
)
_QUICK_SIGN = r"__(?:clang|llvm|CUDA|NV|PTX|VERSION|GNU|GLIBC|cpp_|ST|OPT|FAST)|_VER|_M[AI][JN]OR|_G[LN]|_OPENMP"
_WITHOUT_NVCC = {"__GNUC__": " 12", "__GNUG__": " 12", "__GNUC_MINOR__": " 2", "__GNUC_PATCHLEVEL__": " 0"}
_DEFINITION = re.compile(r"^#define (\w+)(.*)", re.MULTILINE)
_OF_TORCH = ("torch/", "ATen/", "c10/", "THC/")


class Macros(NamedTuple):
    definitions: dict[str, str | None]  # what follows each name in its `#define`; None if it has none
    warning: str = ""


def compilers_macros(sources: Sources, standard: str) -> Macros:
    """Those that the sources use. nvcc is asked only if there are any."""
    wanted = _named_in([*sources.texts.values(), *sources.defines.values()]) - sources.defines.keys()
    known, warning = _torch_version(sources), ""
    sources.asked_nvcc |= bool(wanted)
    if wanted and sources.environment.nvcc:
        try:
            real = _ask(sources.environment.nvcc, standard, _probe(sources), repr(sources.environment.nvcc_stamp()))
        except Error as error:
            warning = f"{sources.path} is read with the macros of CUDA 13.0 and GCC 12, as {error}"
        else:
            wanted |= _named_in(real.get(name, "") for name in wanted)
            return Macros(known | {name: real.get(name) for name in sorted(wanted)})
    settled = sorted(name for name in wanted if name in _WITHOUT_NVCC or re.fullmatch(_OF_CLANG, name))
    return Macros(known | {name: _WITHOUT_NVCC.get(name) for name in settled}, warning)


def _named_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _named_in_one(text)}


@functools.lru_cache(maxsize=2048)  # each parse asks of every header again
def _named_in_one(text: str) -> list[str]:
    return _OF_THE_COMPILER.findall(text) if re.search(_QUICK_SIGN, text) else []


def _probe(sources: Sources) -> str:
    """Many of the macros come with a header: `CUDA_VERSION` with cuda.h, `__cpp_lib_clamp` with <algorithm>."""
    names = {name for name in sources.library_headers if not name.startswith(_OF_TORCH)}
    if any(name.startswith(_OF_TORCH) for name in sources.library_headers):
        names.add("version")  # they include most of the standard library
    if any(name.startswith(_OF_TORCH) and "cuda" in name.lower() for name in sources.library_headers):
        names.add("cuda.h")
    return "".join(
        f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n" for name in sorted(names) if sources.knows(name)
    )


@functools.lru_cache(maxsize=16)
def _ask(nvcc: tuple[str, ...], standard: str, probe: str, _stamp: str) -> dict[str, str]:
    """What follows each macro's name in its definition."""
    options = ["-std=c++20"] if standard == "c++20" else []
    command = [*nvcc, *options, "-E", "-Xcompiler", "-dM", "-x", "cu", "-"]
    try:
        done = subprocess.run(command, input=probe, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise Error(f"{nvcc[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise Error(f"{nvcc[0]} failed: {done.stderr.strip()[:500]}")
    return dict(_DEFINITION.findall(done.stdout))


def _torch_version(sources: Sources) -> dict[str, str | None]:
    if not sources.mention("TORCH_VERSION_") or not any(name.startswith("torch/") for name in sources.library_headers):
        return {}
    import importlib.metadata  # slow, and seldom needed

    found = list(importlib.metadata.distributions(name="torch"))
    numbers = re.findall(r"\d+", found[0].version) if found else []
    parts = zip(("MAJOR", "MINOR", "PATCH"), numbers, strict=False)
    return {f"TORCH_VERSION_{part}": f" {number}" for part, number in parts}

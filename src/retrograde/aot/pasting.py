"""Our own headers as text to paste, and the guard that keeps a program's macros out of generated code.

A program gets one copy of each header, from whichever gradient it includes first, and that may be of an older release.
So a released header keeps its names and layouts. To change those, give it a new path and a new namespace. The run of
host functions gets both as it is exported, from `_RUN_LAYOUT`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from retrograde.runtime.device import INCLUDE

_FOR_KERNELS = (
    "export/limits.cuh",
    "export/proof.cuh",
    "retrograde_instructions.cuh",
    "retrograde_mma.cuh",
    "retrograde_warp.cuh",
)
_SUPPORT = {
    "kernel": _FOR_KERNELS,
    "program": ("export/host_call.cuh", "export/vectors.cuh", *_FOR_KERNELS),
    "function": ("export/serial.cuh",),
}
_RUN_LAYOUT = 2  # raise it when a name or a layout of host_ad/ or export/host_call.cuh changes after a release
_OF_THE_RUN = re.compile(r"\b(?:host_ad|host_call)\b(?![/.])|RETROGRADE_PASTED_(?:HOST_AD|EXPORT_HOST_CALL)")
_OUR_INCLUDE = re.compile(r'^#include "(?!cpu/)([\w./]+)"\n', re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_NOT_CODE = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"|^#include.*', re.MULTILINE)
_SYSTEM_INCLUDE = re.compile(r"^#include <.*>\n", re.MULTILINE)


def support(kind: str, deterministic: bool = False) -> list[str]:
    """The headers of ours that must come before a gradient of this kind, a key of `_SUPPORT`."""
    headers = ["retrograde.cuh", *_SUPPORT[kind]]
    return [*headers, "retrograde_exact.cuh"] if deterministic else headers


def _texts(headers: Iterable[str]) -> dict[str, str]:
    """These headers and those of ours that they include, each after what it needs."""
    texts: dict[str, str] = {}
    for name in headers:
        with open(os.path.join(INCLUDE, name), encoding="utf-8") as file:
            text = file.read()
        needed = (os.path.normpath(os.path.join(os.path.dirname(name), one)) for one in _OUR_INCLUDE.findall(text))
        texts |= _texts(needed) | {name: text}
    return texts


def _guard(name: str) -> str:
    return "RETROGRADE_PASTED_" + re.sub(r"\W", "_", name).upper()


def pasted(headers: Iterable[str]) -> str:
    """The lines that include what these headers need of the system's, and then their text, each under a guard."""
    texts, parts = _texts(headers), []
    for name, text in texts.items():
        text = _SYSTEM_INCLUDE.sub("", _OUR_INCLUDE.sub("", text)).replace("#pragma once\n", "")
        parts.append(f"#ifndef {_guard(name)}\n#define {_guard(name)}\n" + re.sub(r"\n{3,}", "\n\n", text) + "#endif\n")
    system = {line for text in texts.values() for line in _SYSTEM_INCLUDE.findall(text)}
    return "\n".join(["".join(sorted(system, key=lambda line: (".h" not in line, line))), *parts])


def included(headers: Iterable[str]) -> str:
    """Lines that include these headers, and turn off their pasted copies."""
    return "".join(f'#include "{name}"\n#define {_guard(name)}\n' for name in _texts(headers))


def versioned(code: str) -> str:
    """`code` with the run's namespaces and guards named for its present layout."""
    return _OF_THE_RUN.sub(rf"\g<0>_{_RUN_LAYOUT}", code)


def macros_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _DEFINITION.findall(text)}


def shielded(code: str, macros: set[str]) -> str:
    """`code`, out of the reach of these macros and of those named by one capital, as `N` so often is."""
    words = set(re.findall(r"\b[A-Za-z]\w*", _NOT_CODE.sub("", code)))
    clashes = sorted(word for word in words if word in macros or (len(word) == 1 and word.isupper()))
    before = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in clashes)
    after = "".join(f'#pragma pop_macro("{name}")\n' for name in clashes)
    return "\n".join(filter(None, [before, code, after]))

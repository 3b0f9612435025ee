"""Our own headers as text to paste, and the guard that keeps a program's macros out of generated code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from retrograde.runtime.device import INCLUDE

_OUR_INCLUDE = re.compile(r'^#include "([\w./]+\.cuh)"\n', re.MULTILINE)
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_NOT_CODE = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"|^#include.*', re.MULTILINE)
_SYSTEM_INCLUDE = re.compile(r"^#include <.*>\n", re.MULTILINE)


def pasted(headers: Iterable[str]) -> tuple[list[str], str]:
    """The lines that include what these headers need of the system's, and their text, each under a guard."""
    texts: dict[str, str] = {}
    system: set[str] = set()

    def paste(name: str) -> None:
        with open(os.path.join(INCLUDE, name), encoding="utf-8") as file:
            text = file.read()
        for needed in _OUR_INCLUDE.findall(text):
            paste(os.path.normpath(os.path.join(os.path.dirname(name), needed)))
        system.update(line.strip() for line in _SYSTEM_INCLUDE.findall(text))
        guard = "RETROGRADE_PASTED_" + re.sub(r"\W", "_", name).upper()
        text = _SYSTEM_INCLUDE.sub("", _OUR_INCLUDE.sub("", text)).replace("#pragma once\n", "")
        texts.setdefault(name, f"#ifndef {guard}\n#define {guard}\n" + re.sub(r"\n{3,}", "\n\n", text) + "#endif\n")

    for header in sorted(headers, key=lambda name: name != "retrograde.cuh"):
        paste(header)
    return sorted(system, key=lambda line: (".h" not in line, line)), "\n".join(texts.values())


def macros_in(texts: Iterable[str]) -> set[str]:
    return {name for text in texts for name in _DEFINITION.findall(text)}


def shielded(code: str, macros: set[str]) -> str:
    """`code`, out of the reach of these macros and of those named by one capital, as `N` so often is."""
    words = set(re.findall(r"\b[A-Za-z]\w*", _NOT_CODE.sub("", code)))
    clashes = sorted(word for word in words if word in macros or (len(word) == 1 and word.isupper()))
    before = "".join(f'#pragma push_macro("{name}")\n#undef {name}\n' for name in clashes)
    after = "".join(f'#pragma pop_macro("{name}")\n' for name in clashes)
    return "\n".join(filter(None, [before, code, after]))

"""The small functions that a kernel's text defines for itself. Each has a guard, as several texts may share a file."""

from __future__ import annotations

import re
from pathlib import Path

from retrograde.compiler.codegen.expressions import TRIPS

GUARDED_TRIPS = f"#ifndef RG_TRIPS\n#define RG_TRIPS\n{TRIPS}#endif\n\n"
_HEADERS = ("retrograde_warp.cuh", "retrograde_instructions.cuh")
_TEXTS = "".join((Path(__file__).parents[2] / "csrc" / name).read_text(encoding="ascii") for name in _HEADERS)
_GUARDED = re.compile(r"^#ifndef (RG_\w+)\n.*?^#endif\n", re.MULTILINE | re.DOTALL)
_HELPERS = {found[1].lower(): f"{found[0]}\n" for found in _GUARDED.finditer(GUARDED_TRIPS + _TEXTS)}


def with_helpers(text: str) -> str:
    for name, definition in reversed(_HELPERS.items()):  # one may call those before it
        if re.search(rf"\b{name}[<(]", text):
            text = definition + text
    return text


def without_helpers(text: str) -> str:
    """For a namespace, whose helpers a guard would hide from the next. It needs `_HEADERS` and `rg::trips`."""
    for definition in _HELPERS.values():
        text = text.replace(definition, "")
    return text.replace("rg_trips<", "rg::trips<")

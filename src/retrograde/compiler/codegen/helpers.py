"""The small functions that a kernel's text defines for itself. Each has a guard, as several texts may share a file."""

from __future__ import annotations

import re
from pathlib import Path

from retrograde.compiler.codegen.expressions import TRIPS

GUARDED_TRIPS = f"#ifndef RG_TRIPS\n#define RG_TRIPS\n{TRIPS}#endif\n\n"
WARP_HEADER = "retrograde_warp.cuh"
_REDUCTIONS = (Path(__file__).parents[2] / "csrc" / WARP_HEADER).read_text(encoding="ascii")
_GUARDED = re.compile(r"^#ifndef (RG_\w+)\n.*?^#endif\n", re.MULTILINE | re.DOTALL)
_HELPERS = {found[1].lower(): f"{found[0]}\n" for found in _GUARDED.finditer(GUARDED_TRIPS + _REDUCTIONS)}


def with_helpers(text: str) -> str:
    for name, definition in reversed(_HELPERS.items()):  # one may call those before it
        if re.search(rf"\b{name}[<(]", text):
            text = definition + text
    return text


def without_helpers(text: str) -> str:
    """For a namespace, whose helpers a guard would hide from the next. It needs `WARP_HEADER` and `rg::trips`."""
    for definition in _HELPERS.values():
        text = text.replace(definition, "")
    return text.replace("rg_trips<", "rg::trips<")

"""A gradient as text for people: its source, and what one launch of it does."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.variants import Loaded, Variants
from retrograde.frontend.architectures import alternatives, groups_of
from retrograde.ir.numbers import Number
from retrograde.plan.plan import Plan
from retrograde.plan.request import Request
from retrograde.runtime import cache
from retrograde.runtime.device import INCLUDE, Triple
from retrograde.runtime.executor import Executable, Host

_INCLUDE = re.compile(r'#include "(retrograde\w*\.cuh)"\n')


def kernels_text(program: Plan) -> str:
    """The kernels without their includes, and each helper once."""
    paragraphs = [part for code in program.kernels for part in _INCLUDE.sub("", code.text).strip().split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def general_source(function: Instantiation, request: Request) -> str:
    """The gradient for any launch, on any GPU that it may be built for."""

    def write(architecture: int) -> str:
        return standalone_source(Variants(function.at(architecture)).general(request).program, function.signature.name)

    source = function.library.source
    if not source.architectures:
        return write(source.architecture)
    sort = partial(groups_of, lambda architecture: function.at(architecture).lower(), source.architectures)
    groups = cache.cached((function.digest, "groups"), sort)
    return alternatives(groups, write, source.architecture)


def standalone_source(program: Plan, name: str) -> str:
    """Needs nothing but CUDA. A comment gives the host's part."""
    text = re.sub(
        r"RG_EXTERN_SHARED\((\w+)\)", r"extern __shared__ __align__(16) unsigned char \1[]", kernels_text(program)
    )
    headers = dict.fromkeys(header for code in program.kernels for header in _INCLUDE.findall(code.text))
    pasted = [_header(header) for header in headers if "rg::" in text]
    steps = re.split(r"(?=def measure|def run)", program.host, maxsplit=1)[1].splitlines()
    comment = [
        f"// The gradient of {name}, for any launch. The host runs it so:",
        *(f"//   {step}".rstrip() for step in steps),
        "",
    ]
    return "\n".join([*comment, *pasted, text if program.kernels else "// It needs no kernel.\n"])


def _header(name: str) -> str:
    with open(os.path.join(INCLUDE, name), encoding="utf-8") as file:
        return file.read().replace("#pragma once\n", "")


class _Rehearsal(Host):
    """Notes each step, and runs only those that a count depends on. Those write nothing but scratch."""

    def __init__(self, executable: Executable, call: Arguments) -> None:
        super().__init__(executable, call.stream, call.like, call.values, call.sizes)
        self.names = [code.name for code in executable.program.kernels]
        self.log: list[str] = []
        self.scratch_bytes = 0

    def allocate(self, nbytes: int) -> int:
        self.scratch_bytes += nbytes
        self.log.append(f"take {nbytes:,} bytes of scratch")
        return super().allocate(nbytes)

    def launch(self, kernel: int, grid: Triple, block: Triple, shared: int, values: Sequence[Number]) -> None:
        self.log.append(f"{self.names[kernel]}<<<{grid}, {block}{f', {shared}' * bool(shared)}>>>")
        super().launch(kernel, grid, block, shared, values)

    def clear(self, address: int, nbytes: int) -> None:
        self.log.append(f"zero {nbytes:,} bytes")
        super().clear(address, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self.log.append(f"copy {nbytes:,} bytes")
        super().copy(target, source, nbytes)

    def read(self, address: int, dtype: str) -> Number:
        count = super().read(address, dtype)
        self.log.append(f"wait for the count of passes: {count}")
        return count


def explain(loaded: Loaded, grid: Triple, block: Triple, shared_mem: int, call: Arguments) -> str:
    program, host = loaded.variant.program, _Rehearsal(loaded.executable, call)
    scope: dict[str, Any] = {}
    exec(program.host, scope)
    try:
        scope["run"](host, grid, block, shared_mem, call.values, call.sizes)
    finally:
        for address, free in host.scratch:
            free(address)
    notes = loaded.variant.notes or ("nothing named depends on anything named",)
    lines = ["Decisions", *(f"  {note}" for note in notes), "", "Steps", *(f"  {step}" for step in host.log)]
    return "\n".join([*lines, f"  scratch in all: {host.scratch_bytes:,} bytes", "", kernels_text(program)])

"""A gradient's kernels as text for people."""

from __future__ import annotations

import os
import re

from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.variants import Variants
from retrograde.frontend.architectures import Group, alternatives, groups_of
from retrograde.plan.listing import listing
from retrograde.plan.plan import Plan
from retrograde.plan.request import Request
from retrograde.runtime import cache
from retrograde.runtime.device import INCLUDE

_INCLUDE = re.compile(r'#include "(retrograde\w*\.cuh)"\n')


def kernels_text(plan: Plan) -> str:
    """The kernels without their includes, and each helper once."""
    paragraphs = [part for code in plan.kernels for part in _INCLUDE.sub("", code.text).strip().split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs)) + "\n"


def general_source(function: Instantiation, request: Request) -> str:
    """The gradient for any launch, on any GPU that it may be built for."""

    def write(architecture: int) -> str:
        variant = Variants(function.at(architecture), request).general(request)
        return standalone_source(variant.program, function.signature.name)

    source = function.library.source
    if not source.architectures:
        return write(source.architecture)

    def sort() -> list[Group]:
        architectures = source.ask(lambda unit: unit.architectures_for(function.name))
        return groups_of(lambda architecture: function.at(architecture).lower(), architectures, source.architecture)

    return alternatives(cache.cached((function.digest, "groups"), sort), write, source.architecture)


def standalone_source(plan: Plan, name: str) -> str:
    """Needs nothing but CUDA. A comment gives the host's part."""
    text = re.sub(
        r"RG_EXTERN_SHARED\((\w+)\)", r"extern __shared__ __align__(16) unsigned char \1[]", kernels_text(plan)
    )
    headers = dict.fromkeys(header for code in plan.kernels for header in _INCLUDE.findall(code.text))
    pasted = [_header(header) for header in headers if "rg::" in text]
    steps = [f"//   {line}" for line in listing(plan)]
    comment = [f"// The gradient of {name}, for any launch. The host runs it so:", *steps, ""]
    return "\n".join([*comment, *pasted, text if plan.kernels else "// It needs no kernel.\n"])


def _header(name: str) -> str:
    with open(os.path.join(INCLUDE, name), encoding="utf-8") as file:
        return _INCLUDE.sub("", file.read()).replace("#pragma once\n", "")

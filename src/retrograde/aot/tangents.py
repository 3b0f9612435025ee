"""The function that computes another's tangents, as C++ callers can run it: with no scratch that they do not pass."""

from __future__ import annotations

from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.tangents import TangentFunction
from retrograde.errors import ArgumentError
from retrograde.host_ad.tangents import TangentProgram, tangent_of


def exported_tangent(primal: Instantiation, names: frozenset[str] | None) -> TangentFunction | TangentProgram:
    tangent = tangent_of(primal, names)
    if tangent.scratch and primal.signature.kind == "host":
        return TangentProgram(primal, names)  # whose run finds room for the tangents of any memory
    for name in tangent.scratch:
        raise ArgumentError(f"values pass through '{name}' of {primal.signature.name}, so it needs a tangent: name it")
    return tangent

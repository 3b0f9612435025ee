"""A host function, printed. Plain data, so that the cache can keep it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from retrograde.errors import Span
from retrograde.ir.types import BF16, F16, F32, F64, I32, I64, Scalar

FLOATS = {F16: 1, BF16: 2, F32: 4, F64: 8}  # as in csrc/host/program.h
INTEGERS = {I32: 16, I64: 32}


def floats_among(scalars: Iterable[Scalar]) -> int:
    return sum(FLOATS.get(scalar, 0) for scalar in set(scalars))


class FailureSite(NamedTuple):
    """A line at which a run may fail. `cause` is given where the run cannot know it."""

    span: Span | None
    cause: str = ""
    advice: str = ""


class HostCode(NamedTuple):
    """`text` defines `record`, an `rg::host::Function`, and belongs in a namespace of its own within `rg::host`."""

    text: str
    sites: tuple[FailureSite, ...]
    device_arguments: frozenset[int]  # the positions of the pointers that it is seen to use as the device's
    allocates_on_device: bool
    linked: tuple[
        tuple[str, FailureSite], ...
    ]  # the symbols of the functions compiled elsewhere; each site has a name as its cause

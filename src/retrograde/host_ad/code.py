"""A host function, printed. Plain data, so that the cache can keep it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from retrograde.errors import Span
from retrograde.ir.core import Value
from retrograde.ir.types import BF16, F16, F32, F64, I32, I64, POINTER, CType, PointerType, Scalar, Signature

FLOATS = {F16: 1, BF16: 2, F32: 4, F64: 8}  # as in csrc/host_ad/program.h
INTEGERS = {I32: 16, I64: 32}


def floats_among(scalars: Iterable[Scalar]) -> int:
    return sum(FLOATS.get(scalar, 0) for scalar in set(scalars))


def declared(signature: Signature, arguments: Sequence[Value] = ()) -> list[tuple[str, CType | None]]:
    """The name of each leaf and variable, and its type or that of its elements.

    `arguments` may go on beyond those, with the address of the result and with scalars that the compiler added.
    """
    found = [(path, type.pointee if isinstance(type, PointerType) else type) for path, _, type in signature.leaves()]
    found += [(variable.name, variable.type) for variable in signature.variables]
    added = arguments[len(found) :]
    return found + [(value.name, signature.result if value.type is POINTER else value.type) for value in added]


class FailureSite(NamedTuple):
    """A line at which a run may fail. `cause` is given where the run cannot know it."""

    span: Span | None
    cause: str = ""
    advice: str = ""


# The symbols of the functions compiled elsewhere. Each site has the function's name as its cause.
Linked = tuple[tuple[str, FailureSite], ...]


class HostCode(NamedTuple):
    """`text` defines `record`, a `Function`, and belongs in a namespace of its own within `rg::host_ad`."""

    text: str
    sites: tuple[FailureSite, ...]
    device_arguments: frozenset[int]  # the positions of the pointers that it is seen to use as the device's
    allocates_on_device: bool
    linked: Linked

"""The stages from a host function's IR to the C++ that runs it and records it. The IR verifies after each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.driver import as_launch
from retrograde.compiler.passes.breaks import restore_breaks
from retrograde.compiler.passes.normalise import inlined
from retrograde.errors import SourceError
from retrograde.host_ad.code import HostCode
from retrograde.host_ad.kernels import describe_kernel
from retrograde.host_ad.printing import print_function
from retrograde.host_ad.taping import drop_annotations, tape
from retrograde.ir.core import Entry, Function, Region, Value
from retrograde.ir.hosts import HostEntry, KernelLaunch, Service
from retrograde.ir.ops import Offset, applied
from retrograde.ir.types import POINTER
from retrograde.ir.verify import verify
from retrograde.limits import compilation

_STAGES = (
    drop_annotations,
    tape,
    restore_breaks,  # last, as no other stage knows a `Break`
)


@compilation
def compile_host(entry: HostEntry) -> HostCode:
    kernels = [describe_kernel(as_launch(each), each.signature, number) for number, each in enumerate(entry.kernels)]
    return compile_inlined(inline_host(entry), kernels)


def inline_host(entry: Entry) -> Function:
    """In SSA form, with no calls. It takes the signature's leaves, and then its variables."""
    function = Function(entry.signature.name, inlined(entry.function, forward_mode=False), entry.function.span)
    function.body.params += entry.variables
    if any(value.type is POINTER for value in function.body.yields):
        raise SourceError(function.span, f"'{function.name}' returns a pointer, which is not supported")
    return function


def compile_inlined(function: Function, kernels: Sequence[str]) -> HostCode:
    """`kernels` has the description of each kernel that it launches."""
    verify(function)
    body = function.body
    on_device = _device_arguments(body)
    allocates = any(op.what == "allocate_on_device" for op in body.find(Service))
    for stage in _STAGES:
        stage(body)
        verify(function)
    text, sites, linked = print_function(body, kernels)
    return HostCode(text, sites, on_device, allocates, linked)


def _device_arguments(body: Region) -> frozenset[int]:
    """The positions of the pointers from which a kernel's, or one that a copy calls the device's, may be made."""
    sources = {value: found for op in body.walk() for value, found in merges(op)}

    def made_from(value: Value) -> Iterable[Value]:
        if isinstance(value.op, Offset):
            return value.op.operands[:1]
        return applied(value, "select") or sources.get(value, ())

    users = [*body.find(KernelLaunch), *(op for op in body.find(Service) if op.what == "on_device")]
    pointers = reachable((value for op in users for value in op.operands if value.type is POINTER), made_from)
    return frozenset(at for at, param in enumerate(body.params) if param in pointers)

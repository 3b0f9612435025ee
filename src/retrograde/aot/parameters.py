"""A function's parameters in C++: their types, and the statements that flatten them into `Arguments`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import islice

from retrograde.aot.subject import Member
from retrograde.dispatch.adjoints import data_pointer
from retrograde.ir.types import BF16, F16, CType, PointerType, Scalar, Signature, StructType, is_vector, leaves, size_of

_HALVES = {F16: "__half", BF16: "__nv_bfloat16"}
_CUDA_VECTOR = re.compile(r"(?:u?(?:char|short|int|long|longlong)|float|double)[1-4]|dim3")


def element_type(ctype: CType | None) -> str:
    if isinstance(ctype, Scalar):
        return _HALVES.get(ctype, ctype.cuda)
    if ctype is None or isinstance(ctype, PointerType):
        return "void"
    is_cudas = isinstance(ctype, StructType) and ctype.kind == "vector" and _CUDA_VECTOR.fullmatch(ctype.name)
    return is_cudas[0] if is_cudas else f"rg::Object<{size_of(ctype)}>"


def array_in(ctype: CType) -> PointerType | None:
    """A pointer, or that of a vector."""
    return data_pointer(ctype) if is_vector(ctype) or isinstance(ctype, PointerType) else None


def parameter_type(ctype: CType) -> str:
    if array := array_in(ctype):
        return f"{_holder(ctype)}<{'const ' if array.const else ''}{element_type(array.pointee)}>"
    return "rg::Object<2>" if ctype in (F16, BF16) else element_type(ctype)


def adjoint_type(ctype: CType) -> str:
    array = array_in(ctype)
    return f"{_holder(ctype)}<{element_type(array.pointee if array else ctype)}>"


def _holder(ctype: CType) -> str:
    return "rg::Vector" if is_vector(ctype) else "rg::Array"


def arguments_struct(members: Sequence[Member]) -> str:
    fields = [f"{'rg::Memory' if member.is_array else member.type.cuda} {member.name};" for member in members]
    fields += [f"rg::Memory {member.adjoint};" for member in members if member.adjoint]
    return "\n".join(["struct Arguments {", *(f"  {field}" for field in fields), "};"])


def flattening(
    signature: Signature, every: Sequence[Member], values: Mapping[str, str], adjoints: Mapping[str, str]
) -> list[str]:
    """Statements that fill `a`. A pointer's value and each adjoint are `rg::Memory`, a vector is an `rg::Vector`,
    and other values are objects."""
    lines, members = ["Arguments a;"], iter(every)
    uses_runtime = signature.kind == "kernel" or signature.is_program
    function = f'"{signature.name}"'
    for name, ctype in signature.parameters:
        value, adjoint = values[name], adjoints.get(name)
        if is_vector(ctype):
            data, size, stride = islice(members, 3)
            lines.append(f"a.{data.name} = {value}.memory, a.{size.name} = {value}.size, a.{stride.name} = 1;")
            lines += [f"a.{data.adjoint} = {adjoint};"] if data.adjoint else []
            continue
        for leaf in leaves(ctype):
            member = next(members)
            whole = leaf.type is ctype and ctype not in (F16, BF16)
            type = "void*" if member.is_array else leaf.type.cuda if isinstance(leaf.type, Scalar) else ""
            lines.append(f"a.{member.name} = {value if whole else f'rg::field<{type}>(&({value}), {leaf.offset})'};")
            if member.adjoint and not member.is_array:
                lines.append(f"a.{member.adjoint} = {adjoint}.part({leaf.offset}, {size_of(leaf.type)});")
            elif member.adjoint and whole:
                lines.append(f"a.{member.adjoint} = {adjoint};")
            elif member.adjoint:
                read = "rg::pointer_in" if uses_runtime else "rg::serial::pointer_in"
                lines.append(f"a.{member.adjoint} = {read}({function}, {adjoint}, {leaf.offset});")
    for variable in signature.variables:
        address = (
            f"rg::address_of({function}, ::{variable.name})"
            if uses_runtime and not variable.on_host
            else f"&::{variable.name}"
        )
        lines.append(f"a.{next(members).name} = {{{address}, {size_of(variable.type)}}};")
    return lines

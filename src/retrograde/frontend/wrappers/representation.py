"""Which Python object stands for a value of each C++ type, and how numbers and pointers are converted."""

from __future__ import annotations

import math
from typing import Literal

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind, TypeKind
from retrograde.frontend.clang.layout import offset_within, refusal
from retrograde.frontend.wrappers.records import Passing
from retrograde.ir.numbers import Number
from retrograde.ir.types import BOOL, F64, Scalar

Category = Literal["number", "pointer", "opaque", "optional", "sequence", "struct"]

ERRORS = ("runtime_error", "logic_error", "invalid_argument", "out_of_range")
_LIBRARY: dict[str, Category] = {
    **{f"std::{name}": "sequence" for name in ("vector", "array", "tuple", "pair", "initializer_list")},
    **{f"std::{name}": "opaque" for name in ("string", "nullopt_t", *ERRORS)},
    "std::optional": "optional",
}
_PASSED = {
    "at::Tensor": "tensor",
    "std::string": "str",
    "c10::Scalar": "scalar",
    "c10::ScalarType": "dtype",
    "c10::TypeMeta": "dtype",
    "c10::Device": "device",
}
_CONTAINERS = {"std::optional": "optional", "std::vector": "list", "std::array": "list", "c10::ArrayRef": "view"}


def class_name(type: Type) -> str:
    return type.declaration.qualified_name if type.is_record or type.kind == TypeKind.ENUM else ""


def category(type: Type) -> Category:
    if type.is_array:
        return "sequence"
    if not type.is_record:
        return "pointer" if type.is_pointer or type.is_function or type.kind == TypeKind.NULLPTR else "number"
    marks: dict[str, Category] = {"scalar": "number", "opaque": "opaque"}
    return marks.get(type.declaration.annotation) or _LIBRARY.get(class_name(type), "struct")


def is_mutable(type: Type) -> bool:
    """Whether a copy must be a new Python object."""
    kind = category(type)
    return is_mutable(type.template_arguments[0]) if kind == "optional" else kind in ("sequence", "struct")


def number_type(type: Type) -> Scalar:
    """`at::Half` and its kin count as their one field."""
    if type.is_record and category(type) == "number":
        return number_type(type.fields[0].type.fields[0].type if type.fields[0].type.is_record else type.fields[0].type)
    if type.scalar is None:
        raise refusal(f"values of type '{type}' are not supported in a wrapper")
    return type.scalar


def element(type: Type) -> tuple[str, int]:
    """The dtype and size of what a pointer points to. The dtype is "void", or "struct" where no tensor has it."""
    if type.is_void:
        return "void", 1
    if type.is_record and type.declaration.annotation == "complex":
        return f"complex{8 * type.size}", type.size
    return number_type(type).dtype if category(type) == "number" else "struct", type.size


def literal(number: Number, type: Type) -> str:
    scalar = number_type(type)
    if scalar.is_float:
        return f"({float(number)!r})" if math.isfinite(number) else f"float('{number}')"
    if scalar is BOOL:
        return str(bool(number))
    whole = (int(number) - scalar.lowest) % (1 << 8 * scalar.size) + scalar.lowest
    return str(whole) if whole >= 0 else f"({whole})"


def fitted(text: str, scalar: Scalar) -> str:
    """The result of arithmetic in this type. A signed integer that overflows is left too large, for a launch to see."""
    if scalar.is_float:
        return f"({text})" if scalar is F64 else f"rounded({text}, '{scalar.dtype}')"
    return f"({text})" if scalar.is_signed else f"wrap({text}, {8 * scalar.size}, False)"


def convert(text: str, source: Type, target: Type) -> str:
    if source.plain is target.plain or target.is_void:
        return text
    if category(source) == "pointer":
        return _from_pointer(text, source, target)
    if category(target) == "pointer":
        return "None" if text == "0" else f"null({text})"
    old, new = number_type(source), number_type(target)
    if new is BOOL:
        return f"bool({text} != 0)"
    if text.isdigit() and not new.is_float:
        return literal(int(text), target)
    if new.is_float:
        is_wider = old.is_float and (old.size < new.size or old is new)
        return text if is_wider else fitted(text if old.is_float else f"float({text})", new)
    text = f"int({text})" if old.is_float or old is BOOL else text
    fits = not old.is_float and new.lowest <= old.lowest and old.highest <= new.highest
    return text if fits else f"wrap({text}, {8 * new.size}, {new.is_signed})"


def _from_pointer(text: str, source: Type, target: Type) -> str:
    if category(target) != "pointer":
        return f"({text} is not None)" if target.scalar is BOOL else fitted(f"as_integer({text})", number_type(target))
    if not (source.is_pointer and target.is_pointer) or source.pointee.is_function:
        return text
    old, new = source.pointee, target.pointee
    if offset_within(old, new) is not None or offset_within(new, old) is not None:
        return text
    if old.is_pointer and new.is_pointer:  # as in `cudaMalloc((void**)&p, n)`
        return f"RetypedSlot({text}, {element(old.pointee)}, {element(new.pointee)})"
    return f"cast({text}, {element(new)}, {element(old)})"


def passing(type: Type) -> Passing:
    if type.is_reference:
        return "reference", passing(type.pointee)
    name, parts = class_name(type), type.template_arguments
    if name in _PASSED:
        return (_PASSED[name],)
    if name in _CONTAINERS:
        return _CONTAINERS[name], passing(parts[0])
    if name in ("std::tuple", "std::pair"):
        return "tuple", *map(passing, parts)
    if type.is_void:
        return ("void",)
    if type.is_pointer and type.pointee.kind == TypeKind.CHAR_S:
        return ("str",)
    if category(type) != "number" or not (type.is_record or type.scalar):
        return "other", str(type)
    scalar = number_type(type)
    if scalar.is_float:
        return "float", scalar.dtype
    return ("bool",) if scalar is BOOL else ("int", 8 * scalar.size, scalar.is_signed)


def fields_of(record: Type) -> list[tuple[str, Type]]:
    """The key and type of each item of a struct's dict, with those of its bases first. A lambda's have no names."""
    if record.declaration.kind == Kind.UNION or record.has_bit_fields:
        raise refusal(f"'{record}' is a union or has bit-fields, which a wrapper cannot use", "Use a plain struct.")
    found = [field for base, _ in record.bases for field in fields_of(base.type)]
    if any(not field.name for field in record.fields) and not record.declaration.is_lambda:
        raise refusal(f"'{record}' has a member with no name, which a wrapper cannot use", "Give it one.")
    found += [(field.name or f"#{at}", field.type) for at, field in enumerate(record.fields)]
    if len(dict(found)) < len(found):
        raise refusal(f"'{record}' hides a field of its base, which a wrapper cannot use", "Rename the field.")
    return found

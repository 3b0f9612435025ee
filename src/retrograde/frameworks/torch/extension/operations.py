"""PyTorch's own operations in a wrapper. Each one's schema gives both its C++ declaration and how it is run.

aten::sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor
Tensor sum(OptionalIntArrayRef, bool = {}, optional<ScalarType> = {}) const;
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from retrograde.errors import SourceError
from retrograde.frameworks.registration import is_tracked
from retrograde.frameworks.torch.extension.cxx import FailedCheck
from retrograde.frameworks.torch.extension.devices import DTYPES, FORMATS, HOST, SCALAR_TYPES, real
from retrograde.frameworks.torch.extension.tensors import UNDEFINED, TensorHandle, holding

# The stand-in header declares these itself.
_DECLARED_ALREADY = re.compile(
    r"size|stride|dim|numel|storage_offset|is_contiguous|is_floating_point|is_complex|item|contiguous|to|type_as|copy_"
    r"|zero_|resize(_as)?_|index|index_put_|data|(new_)?(empty|zeros)(_like)?|set_|set_data|requires_grad_|backward"
)
_METADATA_IN_PLACE = re.compile(r"(un)?squeeze_|t_|transpose_|swap(axes|dims)_|as_strided_|detach_")
_MAY_COPY = ("reshape", "reshape_as", "flatten", "ravel")
_OPTIONS = ["dtype", "layout", "device", "pin_memory"]
_TYPES = {
    "Tensor": "const Tensor&",
    "List[Tensor]": "TensorList",
    "int": "int64_t",
    "float": "double",
    "bool": "bool",
    "str": "std::string",
    "number": "Scalar",
    "List[int]": "IntArrayRef",
    "List[float]": "ArrayRef<double>",
    "Optional[List[int]]": "OptionalIntArrayRef",
    "options": "TensorOptions",
    **{name: name for name in ("ScalarType", "MemoryFormat", "Generator")},
}
_RESULTS = {
    **{"Tensor": "Tensor", "List[Tensor]": "std::vector<Tensor>"},
    **{"int": "int64_t", "float": "double", "bool": "bool", "ScalarType": "ScalarType"},
}

_native: Any = torch._C


class _Formal(NamedTuple):
    name: str
    type: str
    has_default: bool
    is_out: bool


def _formals(schema: Any) -> list[_Formal]:
    """In the order of C++: outputs first, and the four options of a factory as one."""
    found = [_Formal(one.name, str(one.real_type), one.has_default_value(), one.is_out) for one in schema.arguments]
    names = [one.name for one in found]
    if "layout" in names and names[(start := names.index("layout") - 1) : start + 4] == _OPTIONS:
        found[start : start + 4] = [_Formal("", "options", found[start].has_default, False)]
    return sorted(found, key=lambda one: not one.is_out)


def _full_name(schema: Any) -> str:
    return ".".join(filter(None, [schema.name.removeprefix("aten::"), schema.overload_name]))


def _schemas(name: str) -> list[Any]:
    """Without those that only TorchScript has."""
    found = _native._jit_get_schemas_for_operator(f"aten::{name}")
    return [schema for schema in found if _native._dispatch_has_kernel(f"aten::{_full_name(schema)}")]


def _sibling(name: str, formals: list[_Formal]) -> str | None:
    """The overload of `name` that takes these, and perhaps more that have defaults."""
    wanted = [(one.name, one.type) for one in formals]
    for schema in _schemas(name):
        own = _formals(schema)
        if [(one.name, one.type) for one in own[: len(wanted)]] == wanted:  # noqa: SIM102
            if all(one.has_default for one in own[len(wanted) :]):
                return _full_name(schema)
    return None


def _parameter_type(type: str) -> str | None:
    inner = _TYPES.get(type[len("Optional[") : -1]) if type.startswith("Optional[") else None
    return _TYPES.get(type) or (inner and f"optional<{inner.removeprefix('const ').removesuffix('&')}>")


def _declare(name: str, wants_out: bool) -> Iterator[tuple[bool, str, str]]:
    """For each declaration: whether it is a method, what overloading sees of it, and its text."""
    for schema in _schemas(name):
        formals, returned = _formals(schema), [_RESULTS.get(str(one.real_type)) for one in schema.returns]
        types, outs = [_parameter_type(one.type) for one in formals], sum(one.is_out for one in formals)
        if not (all(types) and returned and all(returned)) or bool(outs) != wants_out:
            continue
        if outs and not _sibling(name, formals[outs:]):
            continue
        result = returned[0] if len(returned) == 1 else f"std::tuple<{', '.join(map(str, returned))}>"
        result = "Tensor&" if result == "Tensor" and schema.is_mutable else result
        required = max((at + 1 for at, one in enumerate(formals) if not one.has_default), default=0)
        parameters = [f"{type}{' = {}' * (at >= required)}" for at, type in enumerate(types)]
        start = f"""RG_PYTHON("aten('{_full_name(schema)}', $*0)") {result} {name}{"_out" * wants_out}"""
        yield False, str(types), f"{start}({', '.join(parameters)});"
        names = [one.name for one in formals]
        if not outs and hasattr(Tensor, name) and names[:1] == ["self"] and formals[0].type == "Tensor":
            yield True, str(types), f"{start}({', '.join(parameters[1:])}) const;"


def declarations(words: Iterable[str]) -> dict[str, str]:
    """The macros that declare the operations among these words."""
    found: dict[tuple[bool, str, str], str] = {}
    for word in sorted(words):
        name = word.removesuffix("_out")
        if not (_DECLARED_ALREADY.fullmatch(name) or _METADATA_IN_PLACE.fullmatch(name)):
            for is_method, types, text in _declare(name, name != word):
                found.setdefault((is_method, word, types), text)
    return {
        macro: " ".join(text for key, text in found.items() if key[0] == is_method)
        for macro, is_method in (("RG_TENSOR_METHODS", True), ("RG_TENSOR_FUNCTIONS", False))
    }


class AtenOperation:
    def __init__(self, full_name: str) -> None:
        self.name, _, overload = full_name.partition(".")
        self.operator = getattr(getattr(torch.ops.aten, self.name), overload or "default")
        schema = self.operator._schema
        self.formals, self.results = _formals(schema), [str(one.real_type) for one in schema.returns]
        self.outs = sum(one.is_out for one in self.formals)
        self.is_in_place = not self.outs and self.name.endswith("_") and schema.arguments[0].is_write
        self.is_view = not schema.is_mutable and schema.returns[0].alias_info is not None
        self.pure = None
        if self.outs or self.is_in_place:
            self.pure = _sibling(self.name if self.outs else self.name[:-1], self.formals[self.outs :])
        elif schema.is_mutable:
            raise SourceError(None, f"'{self.name}' writes to its arguments, which is not supported in a wrapper")

    def __call__(self, *values: Any) -> Any:
        if self.outs:
            assert self.pure
            found = aten(self.pure, *values[self.outs :])
            results = found if self.outs > 1 else [found]
            for out, result in zip(values, results, strict=False):
                out.resize(result.tensor.shape).copy_from(result)
            return list(values[: self.outs]) if self.outs > 1 else values[0]
        if self.pure:
            return values[0].write(aten(self.pure, *values).read())
        tracked = [at for at, value in enumerate(values) if isinstance(value, Tensor) and is_tracked([value])]
        if tracked:
            return self._with_tensors_for_numbers(list(values), tracked)
        keywords, device = self._keywords(values)
        if self.is_view:
            return self._view(values[0], keywords)
        if self.is_in_place:
            return values[0].write(self.operator(**{**keywords, "self": keywords["self"].clone()}))
        found = self.operator(**keywords)
        if len(self.results) > 1:
            return [_wrapped(one, type, device) for one, type in zip(found, self.results, strict=True)]
        if self.results == ["Tensor"] and found is keywords.get(self.formals[0].name):
            return values[0]
        return _wrapped(found, self.results[0], device)

    def _keywords(self, values: tuple[Any, ...]) -> tuple[dict[str, Any], torch.device]:
        """The operator's arguments, and where its results will seem to be."""
        keywords: dict[str, Any] = {}
        devices, chosen = list[torch.device](), None
        for at, ((name, type, *_), value) in enumerate(zip(self.formals, values, strict=False)):
            if value is None or value is UNDEFINED:
                if "Optional" not in type:
                    raise FailedCheck("this tensor is undefined")
                value = None
            elif type == "options":
                keywords["dtype"], chosen = None if value.dtype is None else DTYPES[value.dtype], value.device
                keywords["device"] = real(chosen) if chosen else None if devices else HOST
                continue
            elif "Tensor" in type:
                handles = value if type == "List[Tensor]" else [value]
                devices += [handle.device for handle in handles]
                tensors = [handle.tensor if self.is_view and at == 0 else handle.read() for handle in handles]
                value = tensors if type == "List[Tensor]" else tensors[0]
            elif "ScalarType" in type or "MemoryFormat" in type:
                value = DTYPES[value] if "ScalarType" in type else FORMATS[value]
            elif isinstance(value, Tensor):
                value = value.item()
            elif "bool" in type or "str" in type:
                value = bool(value) if "bool" in type else str(value)
            keywords[name] = value
        return keywords, chosen or next((device for device in devices if device != HOST), HOST)

    def _with_tensors_for_numbers(self, values: list[Any], tracked: list[int]) -> Any:
        """A number that came from a tensor with a gradient must not be read as a constant."""
        if self.name in ("full", "full_like", "new_full"):
            value, values[tracked[0]] = values[tracked[0]], 0.0
            return self(*values).write(value.clone())
        formals = [
            one._replace(type=one.type.replace("number", "Tensor")) if at in tracked else one
            for at, one in enumerate(self.formals)
        ]
        sibling = _sibling(self.name, formals) if formals != self.formals else None
        if sibling is None or not isinstance(values[0], TensorHandle):
            cause = f"'{self.name}' gets a number that has a gradient, and would drop it"
            raise SourceError(None, cause, "Keep the number in a tensor, or detach that tensor.")
        like = values[0].tensor
        for at in tracked:
            dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
            values[at] = holding(values[at].to(like.device, dtype), values[0].device)
        return aten(sibling, *values)

    def _view(self, source: TensorHandle, keywords: dict[str, Any]) -> Any:
        first = self.formals[0].name
        rest = {name: value for name, value in keywords.items() if name != first}

        def step(tensor: Tensor) -> Any:
            return self.operator(**{first: tensor}, **rest)

        found = step(source.tensor)
        if self.results != ["Tensor"]:
            return [source.viewed(functools.partial(lambda at, t: step(t)[at], at)) for at in range(len(found))]
        is_lazy = self.name == "detach" or found.is_conj() or found.is_neg()
        if not is_lazy and (self.name not in _MAY_COPY or _is_viewable(source.tensor, found.shape)):
            return source.viewed(step)
        made = holding(step(source.read()).resolve_conj().resolve_neg(), source.device)
        made.storage.is_detached = is_lazy
        return made


def _is_viewable(tensor: Tensor, shape: torch.Size) -> bool:
    if tensor.is_contiguous():
        return True
    try:
        tensor.view(shape)
    except (RuntimeError, ValueError):  # the second is a fake tensor's
        return False
    return True


def _wrapped(value: Any, type: str, device: torch.device) -> Any:
    if type == "List[Tensor]":
        return [holding(tensor, device) for tensor in value]
    if type == "Tensor":
        return UNDEFINED if value is None else holding(value, device)
    return SCALAR_TYPES[value] if isinstance(value, torch.dtype) else value


_operation = functools.cache(AtenOperation)


def aten(full_name: str, *values: Any) -> Any:
    return _operation(full_name)(*values)

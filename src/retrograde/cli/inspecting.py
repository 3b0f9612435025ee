"""`retrograde list` and `retrograde explain`: what is in a file, and what its gradient would be."""

from __future__ import annotations

import argparse
import ast
from typing import Any

from retrograde.api.module import Module, library_of, load, target_of
from retrograde.dispatch.functions import Callee
from retrograde.errors import ArgumentError, Error, SourceError
from retrograde.ir.types import BF16, F16, ArrayType, CType, PointerType, Scalar, StructType, size_of, sole_scalar
from retrograde.suggestions import suggestion

_QUALIFIERS = {"kernel": "__global__ ", "device": "__device__ ", "host": ""}
_SPELLINGS = {F16: "__half", BF16: "__nv_bfloat16"}
_DEFAULT_LENGTH = 1 << 24  # its pages are never touched


def load_file(options: argparse.Namespace) -> Module:
    defines = {name: value if equals else "1" for name, equals, value in (d.partition("=") for d in options.defines)}
    return load(options.file, include_dirs=options.include_dirs, defines=defines, fast_math=options.fast_math)


def _declare(ctype: CType | None, name: str) -> str:
    if isinstance(ctype, ArrayType):
        return _declare(ctype.element, f"({name})[{ctype.length}]" if name[:1] == "*" else f"{name}[{ctype.length}]")
    if isinstance(ctype, PointerType):
        return ("const " if ctype.const else "") + _declare(ctype.pointee, f"*{name}")
    base = "void" if ctype is None else _SPELLINGS.get(ctype, ctype.cuda) if isinstance(ctype, Scalar) else ctype.name
    bare = name.lstrip("*")
    return f"{base}{name.removesuffix(bare)} {bare}"


def _prototypes(target: Callee) -> list[str]:
    if target.fixed is not None:
        signature = target.fixed.signature
        parameters = ", ".join(_declare(parameter.type, parameter.name) for parameter in signature.parameters)
        return [f"{_QUALIFIERS[signature.kind]}{_declare(signature.result, signature.name)}({parameters})"]
    assert target.open is not None
    return [
        f"{_QUALIFIERS[target.kind]}{one.name}{'' if one.template_arguments is None else '<...>'}"
        + (one.selector or f"({', '.join(parameter.name for parameter in one.parameters)})")
        for one in target.open.candidates
    ]


def list_functions(options: argparse.Namespace) -> int:
    """A function that cannot be read is listed with the cause. If none can be, the first such cause is the error."""
    library = library_of(load_file(options))
    names, failures = list(dict.fromkeys(library.source.names)), []
    if not names:
        raise Error(f"{options.file} defines no functions")
    for name in names:
        try:
            print(*_prototypes(Callee(library, name)), sep="\n")
        except SourceError as error:
            failures.append(error)
            print(f"{name}  // {error.span or 'unusable'}: {error.cause}")
        except Error as error:  # such as a template whose arguments cannot be deduced
            print(f"{name}  // {error}")
    for variable in library.source.variables:
        print(f"variable {_declare(variable.type, variable.name)}")
    if len(failures) == len(names):
        raise failures[0]
    return 0


def numbers_of(assignments: list[str]) -> dict[str, Any]:
    numbers = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        try:
            numbers[name] = ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            raise ArgumentError(f"--with needs NAME=NUMBER, got '{assignment}'") from None
    return numbers


def _stand_in(path: str, ctype: CType, numbers: dict[str, Any], paths: list[str]) -> object:
    """An argument of this type. Each path that `numbers` could give is added to `paths`."""
    if isinstance(ctype, ArrayType):
        return [_stand_in(f"{path}[{at}]", ctype.element, numbers, paths) for at in range(ctype.length)]
    if isinstance(ctype, StructType) and ctype.kind != "accessor":
        return {field.name: _stand_in(f"{path}.{field.name}", field.type, numbers, paths) for field in ctype.fields}
    paths.append(path)
    if isinstance(ctype, Scalar):
        return numbers.get(path, 1)
    pointer, shape = ctype, numbers.get(path, _DEFAULT_LENGTH)
    if isinstance(ctype, StructType):
        pointer = ctype.fields[0].type  # type: ignore[assignment]
    assert isinstance(pointer, PointerType)
    return _array(path, pointer.pointee, shape)


def _array(path: str, pointee: CType | None, shape: Any) -> object:
    import numpy

    from retrograde.runtime.arrays.views import numpy_dtype

    scalar = sole_scalar(pointee)
    try:
        if scalar is None:
            return numpy.empty((shape, size_of(pointee) if pointee else 1), "uint8")
        return numpy.empty(shape, numpy_dtype(scalar.dtype))
    except (TypeError, ValueError, MemoryError):
        raise ArgumentError(f"'{path}' is an array, so --with needs its length or shape, got {shape!r}") from None


def explain(options: argparse.Namespace) -> int:
    from retrograde.api.gradient import gradient

    kernel = load_file(options)[options.kernel]
    target, numbers = target_of(kernel, "explain"), numbers_of(options.values)
    if target.fixed is None:
        raise Error(f"{options.kernel} is a template or is overloaded: name one, as in '{options.kernel}<float>'")
    signature, paths = target.fixed.signature, list[str]()
    arguments = [_stand_in(parameter.name, parameter.type, numbers, paths) for parameter in signature.parameters]
    for name in numbers:
        if name not in paths:
            raise ArgumentError(f"{signature.name} has no parameter '{name}'{suggestion(name, paths)}")
    integers = [leaf.path for leaf in signature.leaves() if isinstance(leaf.type, Scalar) and not leaf.type.is_float]
    if missing := [f"{path}=..." for path in integers if path in paths and path not in numbers]:
        raise ArgumentError(f"the gradient's code can depend on the integers: add --with {' '.join(missing)}")
    grad = gradient(kernel, options.names, deterministic=options.deterministic)
    print(grad.explain(options.grid, options.block, *arguments, shared_mem=options.shared_mem))
    return 0

"""Gives a parameter of its own to each array that the source reaches in another way.

Those are a struct's pointers that are outputs, a float that the function returns, and variables that have derivatives.

    float f(Fields s, int n)   ->   void f(Fields s, float* `s.u`, int n, float* `return`, const float* `gain`)
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from retrograde.dispatch.adjoints import data_pointer
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import ArgumentError
from retrograde.ir.types import ArrayType, CType, Parameter, PointerType, Scalar, StructType, leaves, sole_scalar
from retrograde.suggestions import suggestion

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

RESULT = "return"


def split_path(path: str) -> list[Any]:
    """The parameter and the keys in such as `s.fields[2]`."""
    return [int(part) if part.isdigit() else part for part in re.split(r"[.\[\]]+", path.removesuffix("]"))]


def arrays_in(ctype: CType, path: str, position: int = 0) -> Iterator[tuple[str, CType, int]]:
    """The path, the type and the first leaf of each pointer and accessor within an object."""
    parts: list[tuple[str, CType]] = []
    if data_pointer(ctype):
        yield path, ctype, position
    elif isinstance(ctype, StructType):
        parts = [(f"{path}.{field.name}", field.type) for field in ctype.fields]
    elif isinstance(ctype, ArrayType):
        parts = [(f"{path}[{index}]", ctype.element) for index in range(ctype.length)]
    for inner, part in parts:
        yield from arrays_in(part, inner, position)
        position += len([*leaves(part)])


def fields_of(parameter: str, fields: Sequence[str]) -> list[str]:
    return [path for path in fields if split_path(path)[0] == parameter]


class Rearranged(Instantiation):
    """It returns nothing. A struct keeps the `fields` that have left it, which a call then sets to null."""

    def __init__(
        self,
        original: Instantiation,
        fields: tuple[str, ...] = (),
        stores_result: bool = False,
        variables: tuple[str, ...] = (),
    ) -> None:
        self.original, self.fields, self.stores_result, self.taken = original, fields, stores_result, variables
        derived = "rearranged", original.digest, fields, stores_result, variables
        super().__init__(original.library, original.name, derived)

    def lower(self) -> Entry:
        from retrograde.ir.builder import Builder
        from retrograde.ir.core import Buffer, Function, Region, Space, const
        from retrograde.ir.hosts import Service
        from retrograde.ir.ops import Call
        from retrograde.ir.types import I64

        entry = self.original.lower()
        inner, signature = entry.function, entry.signature
        arguments = [param.fresh() for param in inner.body.params]
        body, parameters, start = Region(), list[Parameter](), 0
        for name, ctype in signature.parameters:
            count, arrays = len([*leaves(ctype)]), {one[0]: one[1:] for one in arrays_in(ctype, name)}
            first = len(body.params)
            body.params += arguments[start : start + count]
            parameters.append(Parameter(name, ctype))
            for path in fields_of(name, self.fields):
                if path not in arrays:
                    raise ArgumentError(f"{signature.name} has no pointer '{path}'{suggestion(path, arrays)}")
                field, offset = arrays[path]
                for at in range(first + offset, first + offset + len([*leaves(field)])):
                    body.params.append(body.params[at])
                    body.params[at] = body.params[at].fresh()
                parameters.append(Parameter(path, field))
            start += count

        b = Builder(body, inner.span)
        results = b.add(Call(inner, arguments, [value.type for value in inner.body.yields])).results
        if self.stores_result:
            if not isinstance(signature.result, Scalar):
                raise ArgumentError(f"{signature.name} returns no number, so '{RESULT}' cannot be an output")
            body.params.append(stored := Buffer("result", Space.GLOBAL, signature.result))
            parameters.append(Parameter(RESULT, PointerType(signature.result)))
            if signature.is_program:  # the array may be on the device
                operands = [stored, b.cell("result", results[0]), const(I64, signature.result.size)]
                b.add(Service("copy", "run.copy({0}, {1}, {2});", operands))
            else:
                b.store(stored, results[0])

        reached = {pair[0].name: pair for pair in zip(signature.variables, entry.variables, strict=True)}
        types = {variable.name: variable.type for variable in (*self.library.source.variables, *signature.variables)}
        for name in self.taken:
            scalar = sole_scalar(types[name])
            body.params.append(reached.pop(name)[1] if name in reached else Buffer("unread", Space.GLOBAL, scalar))
            parameters.append(Parameter(f"::{name}", PointerType(scalar or types[name], const=True)))
        entry.function, entry.variables = Function(inner.name, body, inner.span), [one[1] for one in reached.values()]
        variables = tuple(one[0] for one in reached.values())
        entry.signature = signature._replace(parameters=tuple(parameters), result=None, variables=variables)
        return entry

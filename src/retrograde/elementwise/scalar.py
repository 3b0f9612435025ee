"""A module's scalar function: which instance of it suits a call's types, and that one's text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from retrograde.api.module import DeviceFunction, target_of
from retrograde.dispatch.functions import Instantiation
from retrograde.elementwise import dtypes
from retrograde.elementwise.operands import Operand
from retrograde.elementwise.source import FUNCTION, FunctionText
from retrograde.errors import ArgumentError, SourceError
from retrograde.frontend.deduction import ArgumentKind, Candidate, Deduced
from retrograde.ir.types import I32, CType, Scalar, StructType, sole_scalar

if TYPE_CHECKING:
    from retrograde.ir.core import Entry


def _dtype(ctype: CType | None) -> str | None:
    if isinstance(ctype, StructType) and ctype.kind == "complex" and (part := sole_scalar(ctype)):
        return dtypes.complex_of(part.dtype) if part.is_float else None
    return ctype.dtype if isinstance(ctype, Scalar) else None


class TypedScalar:
    """A function whose types are all known. `takes` and `result` name them as arrays' types are named."""

    def __init__(self, name: str, function: Instantiation) -> None:
        self.function, signature = function, function.signature
        takes = [_dtype(parameter.type) for parameter in signature.parameters]
        result = _dtype(signature.result)
        if None in takes:
            parameter = signature.parameters[takes.index(None)].name
            raise ArgumentError(
                f"rg.elementwise needs a function of numbers, but {name}'s '{parameter}' is not a number"
            )
        if result is None or not takes:
            raise ArgumentError(f"rg.elementwise needs a function that takes numbers, and {name} must return a number")
        self.takes, self.result = tuple(filter(None, takes)), result

    def body(self, need: Sequence[bool] | None, stored: str) -> FunctionText:
        """The function, or with `need` its pullback, which takes the seed last. Results will be rounded to `stored`."""
        function, variables = self.function, len(self.function.signature.variables)
        takes, gives, leaves = self.takes, [self.result], None
        if need is not None:
            takes, gives = (*takes, self.result), [dtype for dtype, needed in zip(takes, need, strict=True) if needed]
            leaves = [needed for dtype, needed in zip(self.takes, need, strict=True) for _ in dtypes.parts_of(dtype)]
            leaves += [False] * variables
        short = dtypes.computed_as(stored) != stored
        text = function.cached(("elementwise", leaves, short), lambda entry: self._text(entry, leaves, short))
        name = "elementwise" if need is None else "pullback"
        return FunctionText(name, text, takes, tuple(gives), function.fast_math, variables, len(self.takes))

    def _text(self, entry: Entry, need: Sequence[bool] | None, short: bool) -> str:
        from retrograde.compiler.driver import scalar_source
        from retrograde.elementwise.division import quotients_only_scale

        if self.function.fast_math or (need is None and not short):
            divide = ""  # as the source asks
        else:
            divide = "rough_divide" if short and quotients_only_scale(self.function.lower()) else "even_divide"
        return scalar_source(entry, FUNCTION, need=need, divide=divide)


class ScalarFunction:
    """A function, a template or a set of overloads. `name` is what errors call it."""

    def __init__(self, routine: object, name: str = "") -> None:
        if not isinstance(routine, DeviceFunction):
            raise ArgumentError(f"rg.elementwise needs a __device__ function of a module, got {routine!r}")
        self._target = target = target_of(routine, "rg.elementwise")
        self.name = name or target.name
        source = target.library.source
        self.digest = target.fixed.digest if target.fixed else source.digest
        self.may_read_variables = bool(target.fixed.signature.variables if target.fixed else source.variables)
        self._fixed = TypedScalar(self.name, target.fixed) if target.fixed else None

    def tangent(self, function: Instantiation, moving: Sequence[bool]) -> ScalarFunction:
        """One instance in forward mode: after its operands, it takes the tangents of those `moving`."""
        from retrograde.api.forward_mode import tangent_target

        names = frozenset(p.name for p, moves in zip(function.signature.parameters, moving, strict=True) if moves)
        return ScalarFunction(DeviceFunction(tangent_target(self._target, function, names)), self.name)

    def _candidates(self, count: int) -> list[Candidate]:
        overloads = self._target.open
        return [one for one in overloads.candidates if len(one.parameters) == count] if overloads else []

    def parameter_names(self, count: int) -> Sequence[str]:
        """Those of a call with `count` operands."""
        candidates = self._candidates(count)
        names = [one.name for one in candidates[0].parameters] if candidates else self._target.parameter_names
        if len(names) != count:
            raise ArgumentError(f"{self.name} takes {len(names)} operands ({', '.join(names)}), got {count}")
        return names

    def deciding(self, operands: Sequence[Operand]) -> list[Operand]:
        """The operands that have a say in the result's type: not a number given to a template's plain parameter."""
        deduced = {
            at
            for candidate in self._candidates(len(operands))
            for argument in candidate.template_arguments or ()
            if isinstance(argument, Deduced)
            for at in argument.positions
        }
        return [operand for at, operand in enumerate(operands) if not (deduced and operand.is_number) or at in deduced]

    def instance(self, promoted: str, operands: Sequence[Operand], seed: Operand | None) -> TypedScalar:
        """The function that computes in the `promoted` type, or in float if that is shorter."""
        real = dtypes.SCALARS[dtypes.computed_as(dtypes.real_of(promoted))]
        typed = [*operands, seed] if seed else operands
        if any(dtypes.is_complex(operand.dtype) for operand in typed):
            instance = self._complex_instance(real, operands, typed)
        else:
            kinds = self._kinds(real, len(operands))
            instance = self._fixed or TypedScalar(self.name, self._target.resolve_kinds(kinds))
        for operand, dtype in zip(operands, instance.takes, strict=True):
            if dtypes.is_inexact(operand.dtype) and not dtypes.is_inexact(dtype):
                raise ArgumentError(f"{self.name}: '{operand.name}' must be an integer, got {operand.dtype}")
        return instance

    def _kinds(self, real: Scalar, count: int) -> tuple[ArgumentKind, ...]:
        def is_integer(at: int) -> bool:
            declared = [candidate.parameters[at].scalar for candidate in self._candidates(count)]
            return all(scalar and not scalar.is_float for scalar in declared)

        return tuple(ArgumentKind("scalar", I32 if is_integer(at) else real) for at in range(count))

    def _complex_instance(self, real: Scalar, operands: Sequence[Operand], typed: Sequence[Operand]) -> TypedScalar:
        """The first that has room for each complex value, with T either the complex type or that of its parts."""
        failure = None
        for name in self._complex_names(real, len(operands)):
            try:
                instance = self._fixed or TypedScalar(self.name, self._target.library.function(name))
            except SourceError as error:
                failure = error
                continue
            pairs = zip(typed, (*instance.takes, instance.result), strict=False)
            if all(dtypes.is_complex(dtype) for operand, dtype in pairs if dtypes.is_complex(operand.dtype)):
                return instance
        types = ", ".join(f"'{one.name}' is {one.dtype}" for one in typed if dtypes.is_complex(one.dtype))
        raise ArgumentError(f"{self.name} takes no complex numbers there, but {types}") from failure

    def _complex_names(self, real: Scalar, count: int) -> Iterator[str]:
        if self._fixed:
            yield self._target.name
        kinds, spelling = self._kinds(real, count), f"cuda::std::complex<{real.cuda}>"
        for one in sorted(self._candidates(count), key=lambda one: one.distance(kinds) or 0):
            yield one.full_name(kinds)
            if one.template_arguments:
                arguments = tuple(spelling if isinstance(item, Deduced) else item for item in one.template_arguments)
                yield one._replace(template_arguments=arguments).full_name(kinds)

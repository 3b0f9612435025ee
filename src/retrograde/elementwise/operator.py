"""The array operator that `rg.elementwise` gives."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from retrograde.dispatch.functions import Instantiation
from retrograde.elementwise import dtypes
from retrograde.elementwise.call import PreparedCall
from retrograde.elementwise.layout import fresh_layout
from retrograde.elementwise.operands import Operand, broadcast_shape, is_followed, promoted_type, read, stand_in
from retrograde.elementwise.outputs import check_output_layout, claim_output_memory
from retrograde.elementwise.scalar import ScalarFunction, TypedScalar
from retrograde.errors import ArgumentError, Error
from retrograde.frameworks.tracing import is_compiled
from retrograde.runtime.arrays.views import Array
from retrograde.runtime.memo import Memo

Need = tuple[bool, ...] | None  # which gradients a pullback gives; None for the function's value

_BOOLEANS = frozenset((False, True))
_serial = itertools.count()
_operators: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()
_in_graphs: set[Operator] = set()


class Operator:
    """A scalar function applied to each element of arrays that broadcast together."""

    def __init__(self, function: ScalarFunction, seed_name: str = "seed", reverse_pullback: Any = None) -> None:
        self._function, self._name, self._seed_name = function, function.name, seed_name
        self._reverse_pullback = reverse_pullback  # for autograd, if the pullback's derivative has a closed form
        self._tangents: dict[object, Operator] = {}
        self._calls: Memo[PreparedCall] = Memo(4096)
        # PyTorch keeps compiled graphs on disk under their arguments, so the key must change with the source.
        self._key = f"{function.name} {function.digest[:16]} {next(_serial)}"
        _operators[self._key] = self

    def __repr__(self) -> str:
        return f"<retrograde elementwise operator {self._name}>"

    def __deepcopy__(self, _: object) -> Operator:
        return self  # it holds no state, and a model that has one must be copyable

    def __call__(self, /, *operands: Any, out: Any = None) -> Any:
        """The function's value at each position. It is written to `out` if given, which may be exactly an operand."""
        if not is_followed(operands if out is None else (*operands, out)):
            return self._value(operands, out)
        from retrograde.elementwise.autograd import store

        result = self._follow(None, None, operands)[0]
        return result if out is None else store(self._name, result, out)

    def pullback(self, seed: Any, /, *operands: Any, need: Sequence[bool] | None = None) -> tuple[Any, ...]:
        """Each operand's gradient, summed back to its shape; None where `need` is false, and for an integer parameter.

        `seed` is the gradient with respect to the operator's result, and has that shape.
        """
        try:
            wanted = (True,) * len(operands) if need is None else tuple(need)
            valid = len(wanted) == len(operands) and _BOOLEANS.issuperset(wanted)
        except TypeError:
            valid = False
        if not valid:
            raise ArgumentError(f"{self._name}: need must be {len(operands)} booleans, got {need!r}")
        if is_followed((seed, *operands)):
            return self._follow(tuple(map(bool, wanted)), None, (seed, *operands))[:-1]
        return self._pullback(seed, operands, wanted)

    def _value(self, operands: Sequence[Any], out: Any, variables: Array | None = None) -> Any:
        key: list[object] = [out is None]
        arguments, arrays = read(operands if out is None else (*operands, out), key)
        call = self._calls.get(tuple(key)) or self._calls.keep(tuple(key), self._plan_value(operands, out))
        if out is None:
            return call.run(arguments, arrays, variables)[0]
        claim_output_memory(self._name, out, operands, call.input_names)
        call.run(arguments[:-1], arrays, variables, arguments[-1:])
        return out

    def _pullback(
        self,
        seed: Any,
        operands: Sequence[Any],
        need: tuple[bool, ...],
        variables: Array | None = None,
        out: Sequence[int] = (),
    ) -> tuple[Any, ...]:
        """With `out`, the gradients that are needed go to those addresses, and none is given back."""
        key: list[object] = [need]
        arguments, arrays = read((*operands, seed), key)
        call = self._calls.get(tuple(key)) or self._calls.keep(tuple(key), self._plan_pullback(seed, operands, need))
        results = call.run(arguments, arrays, variables, out)
        if out or len(results) == len(operands):
            return tuple(results)
        return tuple([results.pop(0) if given else None for given in call.given])

    def _follow(self, need: Need, variables: Any, values: Sequence[Any]) -> tuple[Any, ...]:
        """A call, as `dispatch` describes it, of which PyTorch is told."""
        if is_compiled():
            from retrograde.elementwise.dynamo import elementwise

            return tuple(elementwise(self._key, need, variables, *values))
        from retrograde.elementwise.autograd import apply

        return apply(self, need, variables, values)

    def _outline(self, need: Need, values: Sequence[Any]) -> tuple[Instantiation, Sequence[str | None]]:
        """The function that such a call runs, and the type of each result. It reads neither sizes nor contents."""
        values = [*map(stand_in, values)]
        seed = None if need is None else Operand(self._name, self._seed_name, values.pop(0))
        instance, promoted = self._instantiate(self._operands(values), seed)
        if need is None:
            return instance.function, [_result_type(instance.result, promoted)]
        return instance.function, self._gradient_types(instance, promoted, need)

    def _tangent(self, values: Sequence[Any], seed: Any, moving: tuple[bool, ...]) -> Operator:
        """The operator that takes these operands and the tangents of those `moving`, and gives the result's."""
        *operands, seed = map(stand_in, (*values, seed))
        seed = None if seed is None else Operand(self._name, self._seed_name, seed)
        function = self._instantiate(self._operands(operands), seed)[0].function
        if (function, moving) not in self._tangents:
            self._tangents[function, moving] = Operator(self._function.tangent(function, moving))
        return self._tangents[function, moving]

    def _operands(self, values: Sequence[Any]) -> list[Operand]:
        function = self._function
        names = function.parameter_names(len(values))
        return [Operand(function.name, name, value) for name, value in zip(names, values, strict=True)]

    def _instantiate(self, operands: Sequence[Operand], seed: Operand | None = None) -> tuple[TypedScalar, str]:
        """The function for these operands, and the type that they promote to."""
        function = self._function
        promoted = promoted_type(function.name, [*([seed] if seed else ()), *function.deciding(operands)])
        return function.instance(promoted, operands, seed), promoted

    def _plan_value(self, values: Sequence[Any], out: Any) -> PreparedCall:
        name, operands = self._name, self._operands(values)
        shape = broadcast_shape(name, operands)
        instance, promoted = self._instantiate(operands)
        dtype = _result_type(instance.result, promoted)
        target = None if out is None else Operand(name, "out", out)
        call = PreparedCall(name, instance, operands, target)
        if target is None:
            output = fresh_layout(dtype, shape, call.order(shape, operands))
        else:
            check_output_layout(name, target, dtype, shape)
            output = target.layout
        call.prepare(instance.body(None, promoted), shape, [output])
        return call

    def _plan_pullback(self, seed_value: Any, values: Sequence[Any], need: Sequence[bool]) -> PreparedCall:
        name, operands = self._name, self._operands(values)
        seed, shape = Operand(name, self._seed_name, seed_value), broadcast_shape(name, operands)
        if seed.shape != shape:
            shapes = " and ".join(f"'{operand.name}' {operand.shape}" for operand in operands)
            raise ArgumentError(f"{name}: '{seed.name}' must have the shape {shape} of {shapes}, got {seed.shape}")
        instance, promoted = self._instantiate(operands, seed)
        types = self._gradient_types(instance, promoted, need)
        call = PreparedCall(name, instance, [*operands, seed])
        call.given = [dtype is not None for dtype in types]
        if not any(call.given):
            return call
        order = call.order(shape, [seed, *operands])
        outputs = [fresh_layout(dtype, one.shape, order) for one, dtype in zip(operands, types, strict=True) if dtype]
        call.prepare(instance.body(call.given, promoted), shape, outputs)
        return call

    def _gradient_types(self, instance: TypedScalar, promoted: str, need: Sequence[bool]) -> list[str | None]:
        if not dtypes.is_inexact(instance.result):
            raise ArgumentError(f"{self._name} returns {instance.result}, which has no gradient")
        pairs = zip(need, instance.takes, strict=True)
        return [
            _result_type(dtype, promoted) if needed and dtypes.is_inexact(dtype) else None for needed, dtype in pairs
        ]


def find_operator(key: str) -> Operator:
    """The one that a graph names. From then on it is kept, as the graph may outlive every other reference."""
    operator = _operators.get(key)
    if operator is None:
        raise Error(f"the operator '{key}' does not exist: a graph runs only in the process that traced it")
    _in_graphs.add(operator)
    return operator


def _result_type(computed: str, promoted: str) -> str:
    """The type in which to store what the function computes as `computed`."""
    if not dtypes.is_inexact(computed):
        return computed
    return dtypes.complex_of(promoted) if dtypes.is_complex(computed) else dtypes.real_of(promoted)

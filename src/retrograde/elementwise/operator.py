"""The array operator that `rg.elementwise` gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from retrograde.elementwise import dtypes
from retrograde.elementwise.call import Call
from retrograde.elementwise.layout import fresh_layout
from retrograde.elementwise.operands import Operand, broadcast_shape, is_tracked, promoted_type, read, stand_in
from retrograde.elementwise.outputs import check_output_layout, claim_output_memory
from retrograde.elementwise.scalar import Instance, ScalarFunction
from retrograde.errors import ArgumentError
from retrograde.runtime.memo import Memo

_BOOLEANS = frozenset((False, True))


class Operator:
    """A scalar function applied to each element of arrays that broadcast together."""

    def __init__(self, function: ScalarFunction, seed_name: str = "seed", reverse_pullback: Any = None) -> None:
        self._function, self._seed_name = function, seed_name
        self._reverse_pullback = reverse_pullback  # for autograd, if the pullback's derivative has a closed form
        self._tangents: dict[object, Operator] = {}
        self._calls: Memo[Call] = Memo(4096)

    def __repr__(self) -> str:
        return f"<retrograde elementwise operator {self._function.name}>"

    def __call__(self, /, *operands: Any, out: Any = None) -> Any:
        """The function's value at each position. It is written to `out` if given, which may be exactly an operand."""
        if is_tracked(operands if out is None else (*operands, out)):
            return self._record(operands, out)
        key: list[object] = [out is None]
        arguments, arrays = read(operands if out is None else (*operands, out), key)
        call = self._calls.get(tuple(key)) or self._calls.keep(tuple(key), self._plan_value(operands, out))
        if out is None:
            return call.run(arguments, arrays)[0]
        claim_output_memory(self._function.name, out, operands, call.input_names)
        call.run(arguments[:-1], arrays, arguments[-1])
        return out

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
            raise ArgumentError(f"{self._function.name}: need must be {len(operands)} booleans, got {need!r}")
        if is_tracked((seed, *operands)):
            from retrograde.elementwise.autograd import Pullback

            return tuple(Pullback.apply(self, wanted, seed, *operands))  # type: ignore[no-untyped-call]
        key: list[object] = [wanted]
        arguments, arrays = read((*operands, seed), key)
        call = self._calls.get(tuple(key)) or self._calls.keep(tuple(key), self._plan_pullback(seed, operands, wanted))
        results = call.run(arguments, arrays)
        if len(results) == len(operands):
            return tuple(results)
        return tuple([results.pop(0) if given else None for given in call.given])

    def _record(self, operands: Sequence[Any], out: Any) -> Any:
        from retrograde.elementwise.autograd import Value

        if out is not None:
            name = self._function.name
            raise ArgumentError(f"{name}: autograd cannot follow 'out': leave it out, or call under torch.no_grad()")
        return Value.apply(self, *operands)[0]  # type: ignore[no-untyped-call]

    def _tangent(self, values: Sequence[Any], seed: Any, moving: tuple[bool, ...]) -> Operator:
        """The operator that takes these operands and the tangents of those `moving`, and gives the result's."""
        *operands, seed = map(stand_in, (*values, seed))
        seed = None if seed is None else Operand(self._function.name, self._seed_name, seed)
        function = self._instantiate(self._operands(operands), seed)[0].function
        if (function, moving) not in self._tangents:
            self._tangents[function, moving] = Operator(self._function.tangent(function, moving))
        return self._tangents[function, moving]

    def _operands(self, values: Sequence[Any]) -> list[Operand]:
        function = self._function
        names = function.parameter_names(len(values))
        return [Operand(function.name, name, value) for name, value in zip(names, values, strict=True)]

    def _instantiate(self, operands: Sequence[Operand], seed: Operand | None = None) -> tuple[Instance, str]:
        """The function for these operands, and the type that they promote to."""
        function = self._function
        promoted = promoted_type(function.name, [*([seed] if seed else ()), *function.deciding(operands)])
        return function.instance(promoted, operands, seed), promoted

    def _plan_value(self, values: Sequence[Any], out: Any) -> Call:
        name, operands = self._function.name, self._operands(values)
        shape = broadcast_shape(name, operands)
        instance, promoted = self._instantiate(operands)
        dtype = _result_type(instance.result, promoted)
        target = None if out is None else Operand(name, "out", out)
        call = Call(name, instance, operands, target)
        if target is None:
            output = fresh_layout(dtype, shape, call.order(shape, operands))
        else:
            check_output_layout(name, target, dtype, shape)
            output = target.layout
        call.prepare(instance.body(None, promoted), shape, [output])
        return call

    def _plan_pullback(self, seed_value: Any, values: Sequence[Any], need: Sequence[bool]) -> Call:
        name, operands = self._function.name, self._operands(values)
        seed, shape = Operand(name, self._seed_name, seed_value), broadcast_shape(name, operands)
        if seed.shape != shape:
            shapes = " and ".join(f"'{operand.name}' {operand.shape}" for operand in operands)
            raise ArgumentError(f"{name}: '{seed.name}' must have the shape {shape} of {shapes}, got {seed.shape}")
        instance, promoted = self._instantiate(operands, seed)
        if not dtypes.is_inexact(instance.result):
            raise ArgumentError(f"{name} returns {instance.result}, which has no gradient")
        call = Call(name, instance, [*operands, seed])
        call.given = [
            bool(needed) and dtypes.is_inexact(dtype) for needed, dtype in zip(need, instance.takes, strict=True)
        ]
        if not any(call.given):
            return call
        order = call.order(shape, [seed, *operands])
        outputs = [
            fresh_layout(_result_type(dtype, promoted), operand.shape, order)
            for operand, dtype, given in zip(operands, instance.takes, call.given, strict=True)
            if given
        ]
        call.prepare(instance.body(call.given, promoted), shape, outputs)
        return call


def _result_type(computed: str, promoted: str) -> str:
    """The type in which to store what the function computes as `computed`."""
    if not dtypes.is_inexact(computed):
        return computed
    return dtypes.complex_of(promoted) if dtypes.is_complex(computed) else dtypes.real_of(promoted)

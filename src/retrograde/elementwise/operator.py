"""The array operator that `rg.elementwise` gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy

from retrograde.elementwise import dtypes
from retrograde.elementwise.arguments import (
    Operand,
    broadcast_shape,
    check_output_layout,
    check_output_memory,
    leading_array,
    promoted_type,
    read,
)
from retrograde.elementwise.layout import Layout, Shape, fresh_layout, memory_order
from retrograde.elementwise.plan import Plan
from retrograde.elementwise.scalar import Instance, ScalarFunction
from retrograde.elementwise.source import Body
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number
from retrograde.runtime.arrays import Array, NumpyArray, dense_strides

_MOST_CALLS = 4096  # layouts remembered by one operator
_HOST = NumpyArray(numpy.empty(0))  # stands in as the leading array when all operands are numbers


class Operator:
    """A scalar function applied to each element of arrays that broadcast together."""

    def __init__(self, function: ScalarFunction, seed_name: str = "seed") -> None:
        self._function, self._seed_name = function, seed_name
        self._calls: dict[tuple[object, ...], _Call] = {}

    def __repr__(self) -> str:
        return f"<retrograde elementwise operator {self._function.name}>"

    def __call__(self, /, *operands: Any, out: Any = None) -> Any:
        """The function's value at each position. It is written to `out` if given, which may be exactly an operand."""
        key: list[object] = [out is None]
        arguments, arrays = read(operands if out is None else (*operands, out), key)
        call = self._calls.get(tuple(key)) or self._remember(key, self._plan_value(operands, out))
        if out is None:
            return call.run(arguments, arrays)[0]
        check_output_memory(self._function.name, arrays[-1], arrays[:-1], call.array_names)
        call.run(arguments[:-1], arrays, arguments[-1])
        return out

    def pullback(self, seed: Any, /, *operands: Any, need: Sequence[bool] | None = None) -> tuple[Any, ...]:
        """Each operand's gradient, summed back to its shape; None where `need` is false, and for an integer parameter.

        `seed` is the gradient with respect to the operator's result, and has that shape.
        """
        try:
            wanted = (True,) * len(operands) if need is None else tuple(map(bool, need))
        except (TypeError, ValueError):
            wanted = ()
        if len(wanted) != len(operands) or isinstance(need, str | dict | set):
            raise ArgumentError(f"{self._function.name}: need must be {len(operands)} booleans, got {need!r}")
        key: list[object] = [wanted]
        arguments, arrays = read((*operands, seed), key)
        call = self._calls.get(tuple(key)) or self._remember(key, self._plan_pullback(seed, operands, wanted))
        results = call.run(arguments, arrays)
        if len(results) == len(operands):
            return tuple(results)
        return tuple([results.pop(0) if given else None for given in call.given])

    def _remember(self, key: list[object], call: _Call) -> _Call:
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls[tuple(key)] = call
        return call

    def _operands(self, values: Sequence[Any]) -> list[Operand]:
        function = self._function
        names = function.parameter_names(len(values))
        return [Operand(function.name, name, value) for name, value in zip(names, values, strict=True)]

    def _instantiate(self, operands: Sequence[Operand], seed: Operand | None = None) -> tuple[Instance, str]:
        """The function for these operands, and the type that they promote to."""
        function = self._function
        promoted = promoted_type(function.name, [*([seed] if seed else ()), *function.deciding(operands)])
        return function.instance(promoted, operands, seed), promoted

    def _plan_value(self, values: Sequence[Any], out: Any) -> _Call:
        name, operands = self._function.name, self._operands(values)
        shape = broadcast_shape(name, operands)
        instance, promoted = self._instantiate(operands)
        dtype = _result_type(instance.result, promoted)
        target = None if out is None else Operand(name, "out", out)
        call = _Call(name, instance, operands, target)
        if target is None:
            output = fresh_layout(dtype, shape, call.order(shape, operands))
        else:
            check_output_layout(name, target, dtype, shape)
            output = target.layout
        return call.planned(instance.body(None, promoted), shape, [output])

    def _plan_pullback(self, seed_value: Any, values: Sequence[Any], need: Sequence[bool]) -> _Call:
        name, operands = self._function.name, self._operands(values)
        seed, shape = Operand(name, self._seed_name, seed_value), broadcast_shape(name, operands)
        if seed.shape != shape:
            shapes = " and ".join(f"'{operand.name}' {operand.shape}" for operand in operands)
            raise ArgumentError(f"{name}: '{seed.name}' must have the shape {shape} of {shapes}, got {seed.shape}")
        instance, promoted = self._instantiate(operands, seed)
        if not dtypes.is_inexact(instance.result):
            raise ArgumentError(f"{name} returns {instance.result}, which has no gradient")
        call = _Call(name, instance, [*operands, seed])
        call.given = [needed and dtypes.is_inexact(dtype) for needed, dtype in zip(need, instance.takes, strict=True)]
        if not any(call.given):
            return call
        order = call.order(shape, [seed, *operands])
        outputs = [
            fresh_layout(_result_type(dtype, promoted), operand.shape, order)
            for operand, dtype, given in zip(operands, instance.takes, call.given, strict=True)
            if given
        ]
        return call.planned(instance.body(call.given, promoted), shape, outputs)


def _result_type(computed: str, promoted: str) -> str:
    """The type in which to store what the function computes as `computed`."""
    if not dtypes.is_inexact(computed):
        return computed
    return dtypes.complex_of(promoted) if dtypes.is_complex(computed) else dtypes.real_of(promoted)


class _Call:
    """What calls with the same layouts share. `run` is their whole cost, and is counted in microseconds."""

    def __init__(self, name: str, instance: Instance, inputs: Sequence[Operand], out: Operand | None = None) -> None:
        everything = [*inputs, out] if out else inputs
        arrays = [operand.array for operand in everything if operand.array is not None]
        self.array_names = [operand.name for operand in inputs if operand.array is not None]
        self.given: Sequence[bool] = ()
        self._leader = leading_array(name, everything)
        leader = _HOST if self._leader is None else arrays[self._leader]
        self._device, self._waits = leader.device, any(array.synchronous for array in arrays)
        self._keeps_order = leader.empty((2, 2), "float32", (1, 2)).strides == (1, 2)
        self._inputs = [operand.layout for operand in inputs]
        self._settings = instance.function.settings if instance.function.signature.variables else None
        self._plan: Plan | None = None
        self._unusual_numbers = [
            (at, convert)
            for at, (operand, dtype) in enumerate(zip(inputs, (*instance.takes, instance.result), strict=False))
            if operand.array is None and (convert := _number_converter(name, operand, dtype))
        ][::-1]

    def order(self, shape: Shape, operands: Sequence[Operand]) -> list[int]:
        """The order in memory of fresh results: that of the operands, if their library lets an array have any."""
        layouts = [operand.layout for operand in operands if operand.array is not None and self._keeps_order]
        return memory_order(shape, layouts)

    def planned(self, body: Body, shape: Shape, outputs: Sequence[Layout]) -> _Call:
        self._plan = Plan(body, shape, self._inputs, outputs, self._device)
        self._fresh = [
            (output.shape, output.dtype, None if output.strides == dense_strides(output.shape) else output.strides)
            for output in outputs
        ]
        return self

    def run(self, arguments: list[Any], arrays: Sequence[Array], out: int | None = None) -> list[Any]:
        """Launch, and give the fresh results. With `out`, the one result goes to that address instead."""
        plan = self._plan
        if plan is None:
            return []
        for at, convert in self._unusual_numbers:
            arguments[at : at + 1] = convert(arguments[at])
        leader = _HOST if self._leader is None else arrays[self._leader]
        results, addresses = [], [] if out is None else [out]
        if out is None:
            for shape, dtype, strides in self._fresh:
                result = leader.empty(shape, dtype, strides)
                results.append(result.object)
                addresses.append(result.address)
        stream = leader.stream()
        if self._settings:
            settings = self._settings()  # they own the variables' memory until the launch is made
            arguments += [setting.address(self._device, stream) for setting in settings]
        plan.launch(arguments, addresses, stream, leader.allocate)
        if self._waits:
            plan.device.synchronize(stream)
        return results


def _number_converter(function: str, operand: Operand, parameter: str) -> Callable[[Any], Sequence[Number]] | None:
    """How a number becomes the kernel's arguments, unless it is simply one of them."""
    if dtypes.is_complex(operand.dtype):
        return lambda value: (float(value.real), float(value.imag))
    if dtypes.is_inexact(operand.dtype):
        return None
    scalar = dtypes.SCALARS["int64" if dtypes.is_inexact(parameter) else parameter]

    def checked(value: Any) -> Sequence[Number]:
        if not scalar.lowest <= int(value) <= scalar.highest:
            raise ArgumentError(f"{function}: '{operand.name}' must fit in {scalar.dtype}, got {value}")
        return (int(value),)

    return checked

"""What calls with the same layouts share. `Call.run` is most of a warm call, and is counted in microseconds."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from retrograde.dispatch.arguments import describe
from retrograde.dispatch.variables import lay_out
from retrograde.elementwise import dtypes
from retrograde.elementwise.layout import Layout, Shape, memory_order
from retrograde.elementwise.operands import Operand, is_plain_tensor, leading_operand
from retrograde.elementwise.plan import SweepPlan
from retrograde.elementwise.scalar import TypedScalar
from retrograde.elementwise.source import FunctionText
from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number
from retrograde.runtime.arrays.views import Array, NumpyArray


class PreparedCall:
    """Holds none of the caller's arrays. It does nothing until `prepare` has given it a plan."""

    def __init__(self, name: str, instance: TypedScalar, inputs: Sequence[Operand], out: Operand | None = None) -> None:
        operands = [*inputs, out] if out else inputs
        self.input_names = [operand.name for operand in inputs]
        self.given: Sequence[bool] = ()  # for a pullback: which operands get a gradient
        self.plan: SweepPlan | None = None
        self._inputs = [operand.layout for operand in inputs]
        self._leader = leading_operand(name, operands)
        leader = operands[self._leader].array or NumpyArray(numpy.empty(0))
        self._device = leader.device
        self._waits = any(operand.array.synchronous for operand in operands if operand.array)
        self._keeps_order = leader.empty((2, 2), "float32", (1, 2)).strides == (1, 2)
        self._stand_in = leader.empty((0,), "float32")  # for a leader that `read` gives no adapter for
        self._is_tensor = is_plain_tensor(leader.object.__class__)
        self._settings = instance.function.settings
        self._offsets, self._variable_bytes = lay_out(instance.function.signature.variables)
        self._converters = [
            (at, convert)
            for at, (operand, dtype) in enumerate(zip(inputs, (*instance.takes, instance.result), strict=False))
            if operand.array is None and (convert := _number_converter(name, operand, dtype))
        ][::-1]

    def order(self, shape: Shape, operands: Sequence[Operand]) -> list[int]:
        """The order in memory of fresh results: that of the operands, if their library lets an array have any."""
        return memory_order(shape, [operand.layout for operand in operands if operand.array and self._keeps_order])

    def prepare(self, body: FunctionText, shape: Shape, outputs: Sequence[Layout]) -> None:
        self.plan = SweepPlan(body, shape, self._inputs, outputs, self._device)
        self._makers = [self._tensor_maker(output) for output in outputs] if self._is_tensor else []

    def _tensor_maker(self, output: Layout) -> Callable[[], Any]:
        """PyTorch's quickest way to a new tensor, with every argument ready."""
        torch = sys.modules["torch"]
        options = {"dtype": getattr(torch, output.dtype), "device": self._stand_in.object.device}
        return functools.partial(torch.empty_strided, output.shape, output.strides, **options)

    def run(
        self, arguments: list[Any], arrays: Sequence[Array | None], variables: Array | None, out: Sequence[int] = ()
    ) -> list[Any]:
        """Launch on what `read` gave, and give the fresh results. With `out`, the results go to those addresses.

        `variables` is a copy of the module's, to read in their place.
        """
        plan, results, addresses = self.plan, [], list(out)
        if plan is None:
            return []
        for at, convert in self._converters:
            arguments[at : at + 1] = convert(arguments[at])
        leader = arrays[self._leader] or self._stand_in
        if self._makers and not out:
            try:
                for make in self._makers:
                    results.append(tensor := make())
                    addresses.append(tensor.data_ptr())
            except sys.modules["torch"].cuda.OutOfMemoryError:
                output = plan.outputs[len(results)]
                raise plan.device.out_of_memory(math.prod(output.shape) * dtypes.size_of(output.dtype)) from None
        elif not out:
            for output in plan.outputs:
                array = leader.empty(output.shape, output.dtype, output.strides)
                results.append(array.object)
                addresses.append(array.address)
        stream = leader.stream()
        if variables:
            if (variables.nbytes, variables.device) != (self._variable_bytes, self._device):
                raise ArgumentError(f"this is no copy of the function's variables: {describe(variables)}")
            arguments += [variables.address + offset for offset in self._offsets]
        elif self._offsets:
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

"""Runs a launch's gradient, its kernel, and its kernel in double, on copies of the arguments with some changes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from retrograde.dispatch.adjoints import Slot, data_pointer
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.floats import Doubles, Floats, floats_of, replace_floats, to_doubles
from retrograde.dispatch.instances import Instance
from retrograde.ir.numbers import Number, convert
from retrograde.ir.types import BF16, F16, F32, F64, Scalar, scalars_in, sole_scalar
from retrograde.plan.plan import LaunchShape, Plan
from retrograde.runtime.arrays.views import SCALARS
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Executable, Replayable
from retrograde.runtime.memo import unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

Numbers = Mapping[Floats, Doubles]  # for some of the named floats, a number each

_EPSILONS = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23, F64: 2.0**-52}
_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-5}  # by the size of the narrowest float; relative to an element and its array
_JITTERS = ((1, 1.3), (2, 0.59), (3, 1.7))  # units in the last place for the inputs, and a factor for the seeds
_NOISE_MARGIN = 16


def _compile_in_double(entry: Entry) -> tuple[Plan, list[tuple[int, Scalar]]]:
    from retrograde.compiler.driver import compile_in_double

    return compile_in_double(entry)


def typical(values: Doubles) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if len(sizes) else 0.0


class Probe:
    def __init__(self, instance: Instance, shape: LaunchShape, call: Arguments, stack: ExitStack) -> None:
        self.instance, self.shape, self.call, self.stack = instance, shape, call, stack
        self.device, self.stream, usage = get_device(call.device), call.stream, instance.usage
        instance.function.place_variables(call)
        self.data = {at: self.download(call.values[at], size) for at, size in enumerate(call.sizes) if size}
        self.copies = {at: self.allocate(len(data)) for at, data in self.data.items()}
        self.stale = set(self.data)  # the copies that do not hold their argument's bytes

        accessed, types = floats_of(instance.function)
        self.slots = {floats: slot for slot in instance.slots for floats in self.floats_in(slot, accessed)}
        self.indices = {each: each.indices(len(self.data.get(each.position, b""))) for each in self.slots}
        self.values = {
            each: self.picked(each, self.data[each.position])
            if slot.is_array
            else np.array([call.values[each.position]])
            for each, slot in self.slots.items()
        }
        self.indices |= {each: np.zeros(1, np.intp) for each, slot in self.slots.items() if not slot.is_array}
        self.inputs = [each for each, slot in self.slots.items() if each.position in usage.loaded or not slot.is_array]
        self.outputs = [each for each in self.slots if each.position in usage.written]
        self.narrowest = max([F64, *types, *(each.type for each in self.slots)], key=_EPSILONS.__getitem__)
        self.tolerance = _TOLERANCES[self.narrowest.size]
        self.adjoints = {each.position: self.allocate(self.size(each)) for each in self.slots}

    def floats_in(self, slot: Slot, accessed: list[Floats]) -> list[Floats]:
        """If the compiler sees none in an array, which may be the very fault, its declaration or its dtype tells."""
        pointer, array = data_pointer(slot.type), self.call.arrays[slot.position]
        if not pointer:
            type = sole_scalar(slot.type) or F32
            return [Floats(at, type, type.size, (0,)) for at in slot.positions]
        if slot.position not in self.data or not array:
            return []
        declared = [type for type in Scalar if type.is_float and type in scalars_in(pointer.pointee)]
        given = [type for type in [SCALARS.get(array.dtype)] if type and type.is_float]
        types = [each.type for each in accessed if each.position == slot.position] or declared or given
        return [Floats(slot.position, type, slot.layout(type)[0], (*slot.layout(type)[1],)) for type in types]

    def size(self, floats: Floats) -> int:
        return len(self.data[floats.position]) if floats.position in self.data else floats.type.size

    def allocate(self, size: int) -> int:
        address, free = self.device.allocate(size or 1, self.stream)
        self.stack.callback(free, address)
        return address

    def download(self, address: Number, size: int) -> bytes:
        return self.device.read(int(address), size, self.stream)

    def picked(self, floats: Floats, data: bytes) -> Doubles:
        return to_doubles(data, floats.type)[self.indices[floats]]

    def filled(self, numbers: Numbers, position: int, data: bytes) -> bytes:
        for floats in (floats for floats in numbers if floats.position == position):
            data = replace_floats(data, floats.type, self.indices[floats], numbers[floats])
        return data

    def random_seeds(self, random: np.random.Generator) -> dict[Floats, Doubles]:
        """They are exact in their arrays' types."""
        drawn = {each: random.standard_normal(len(self.indices[each])) for each in self.outputs}
        return {each: self.picked(each, self.filled(drawn, each.position, bytes(self.size(each)))) for each in drawn}

    def arguments(self, changed: Numbers) -> list[Number]:
        """Those of the call, in the copies, with other values for some floats."""
        values, positions = list(self.call.values), {floats.position for floats in changed}
        for at, address in self.copies.items():
            if at in self.stale or at in positions:
                self.device.write(address, self.filled(changed, at, self.data[at]), self.stream)
            values[at] = address
        for floats in (floats for floats in changed if floats.position not in self.data):
            values[floats.position] = convert(float(changed[floats][0]), floats.type)
        self.stale = positions | self.instance.usage.written
        return values

    def gradient(self, seeds: Numbers, changed: Numbers | None = None) -> dict[Floats, Doubles]:
        """On the caller's own arrays, it is checked for NaNs and infinities."""
        call, places = copy.copy(self.call), {}
        call.values = self.arguments(changed) if changed else list(call.values)
        call.sizes, call.arrays, call.check = list(call.sizes), list(call.arrays), changed is None
        for position, size in {each.position: self.size(each) for each in self.slots}.items():
            self.device.write(self.adjoints[position], self.filled(seeds, position, bytes(size)), self.stream)
            places[position] = len(call.values)
            call.add(self.adjoints[position], size)
        self.instance.run(self.shape, call, places)
        return {
            each: self.picked(each, self.download(self.adjoints[each.position], self.size(each)))
            for each in self.inputs
        }

    def rounding_errors(self, seeds: Numbers, gradient: Numbers) -> dict[Floats, Doubles]:
        """How far each element of the gradient moves when its inputs move in their last bits.

        All move by one factor, which keeps ties, and the calmer side counts, as the other may cross a kink.
        """

        def moved(units: int, factor: float) -> dict[Floats, Doubles]:
            changed = {each: self.values[each] * (1 + units * _EPSILONS[each.type]) for each in self.inputs}
            found = self.gradient({each: factor * seed for each, seed in seeds.items()}, changed)
            return {each: np.nan_to_num(abs(found[each] / factor - gradient[each]), posinf=0) for each in found}

        sides = [[moved(sign * units, factor) for units, factor in _JITTERS] for sign in (1, -1)]
        errors = {}
        for each in self.inputs:
            error = _NOISE_MARGIN * np.min([np.max([run[each] for run in side], axis=0) for side in sides], axis=0)
            # The last bits of a 16-bit float are no small change, so there it only excuses what is all noise.
            errors[each] = error if self.narrowest.size > 2 else np.where(error >= abs(gradient[each]), error, 0)
        return errors

    def launch(self, changed: Numbers) -> Doubles:
        """Every named output, from the kernel as it is."""
        values = self.arguments(changed)
        executable = self.instance.function.forward(self.call.device)
        executable.specialised(self.shape, values, self.call.sizes).run(values, self.stream, self.call.like)
        found = [self.picked(each, self.download(values[each.position], self.size(each))) for each in self.outputs]
        return np.concatenate([np.zeros(0), *found])

    @unlocked_cached_property
    def in_double(self) -> tuple[Replayable, dict[tuple[int, Scalar], tuple[int, Doubles]]]:
        """The kernel, and the address and the contents of each array of doubles that stands for an argument."""
        plan, types = self.instance.function.cached(("in double",), _compile_in_double)
        contents = {(at, type): to_doubles(self.data.get(at, b""), type) for at, type in types}
        twins = {key: (self.allocate(values.nbytes) if len(values) else 0, values) for key, values in contents.items()}
        self.stale_twins = set(twins)
        sizes = [*self.call.sizes, *(values.nbytes for values in contents.values())]
        return Executable(plan, self.call.device).specialised(
            self.shape, [*self.call.values, *[0] * len(twins)], sizes
        ), twins

    def launch_in_double(self, changed: Numbers) -> Doubles:
        (kernel, twins), values = self.in_double, self.arguments({})
        by_key = {(floats.position, floats.type): floats for floats in changed}
        for key, (address, contents) in twins.items():
            if key in by_key:
                contents = contents.copy()
                contents[self.indices[by_key[key]]] = changed[by_key[key]]
            if address and (key in by_key or key in self.stale_twins):
                self.device.write(address, contents.tobytes(), self.stream)
            values.append(address)
        for floats in (floats for floats in changed if floats.position not in self.data):
            values[floats.position] = float(changed[floats][0])
        self.stale_twins = {key for key in twins if key in by_key or key[0] in self.instance.usage.written}
        kernel.run(values, self.stream, self.call.like)

        def output(floats: Floats) -> Doubles:
            if (floats.position, floats.type) not in twins:
                return self.values[floats]
            address, contents = twins[floats.position, floats.type]
            return to_doubles(self.download(address, contents.nbytes), F64)[self.indices[floats]]

        return np.concatenate([np.zeros(0), *map(output, self.outputs)])

    def look_for_races(self) -> None:
        """Raises what the CPU's checking mode finds in the kernel, wherever the arrays are."""
        executable = self.instance.function.forward(CPU, checked=True)
        if any(code.gpu_only for code in executable.plan.kernels):
            return
        cpu, values = get_device(CPU), list(self.call.values)
        for at, data in self.data.items():
            values[at], free = cpu.allocate(len(data), 0)
            self.stack.callback(free, int(values[at]))
            cpu.write(int(values[at]), data, 0)
        executable.specialised(self.shape, values, self.call.sizes).run(values, 0, None)

    def label(self, floats: Floats, at: int) -> str:
        """Of the float that is `at` among these."""
        slot, array, index = self.slots[floats], self.call.arrays[floats.position], self.indices[floats][at]
        if not slot.is_array:
            return slot.path + (f"[{floats.position - slot.position}]" if slot.length > 1 else "")
        if array and array.contiguous and array.itemsize == floats.type.size and len(array.shape) > 1:
            return f"{slot.path}[{', '.join(map(str, np.unravel_index(index, array.shape)))}]"
        return f"{slot.path}[{index}]"

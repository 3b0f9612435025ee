"""Copies of a call's arguments, on which a function and its gradient are run with some floats changed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack

import numpy as np

from retrograde.dispatch.adjoints import Slot, data_pointer
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.floats import Doubles, Floats, replace_floats, to_doubles
from retrograde.dispatch.instances import Instance
from retrograde.host_ad.programs import HostProgram
from retrograde.ir.numbers import Number, convert
from retrograde.ir.types import BF16, F16, F32, F64, Scalar, scalars_in, sole_scalar
from retrograde.runtime.arrays.views import SCALARS
from retrograde.runtime.device import Device, get_device

Numbers = Mapping[Floats, Doubles]  # for some of the named floats, a number each

EPSILONS = {BF16: 2.0**-7, F16: 2.0**-10, F32: 2.0**-23, F64: 2.0**-52}
_JITTERS = ((1, 1.3), (2, 0.59), (3, 1.7))  # units in the last place for the inputs, and a factor for the seeds
_NOISE_MARGIN = 16


def typical(values: Doubles) -> float:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return float(np.median(sizes)) if len(sizes) else 0.0


class Probe(ABC):
    inputs: list[Floats]
    outputs: list[Floats]
    written: frozenset[int] = frozenset()
    fixed_seeds: Doubles = np.zeros(0)  # of what `launch` gives after the outputs
    narrowest: Scalar  # of the floats that it computes with
    precision: Scalar = F64  # of `launch_precisely`
    tolerance: float  # relative to an element and its array

    def __init__(
        self, instance: Instance | HostProgram, call: Arguments, stack: ExitStack, accessed: list[Floats]
    ) -> None:
        self.function, self.parameters, self.call, self.stack = instance.function, instance.parameters, call, stack
        self.stream = call.stream
        self.data = {
            at: self.home(at).read(int(call.values[at]), size, self.stream)
            for at, size in enumerate(call.sizes)
            if size
        }
        self.copies = {at: self.allocate(len(data), self.home(at)) for at, data in self.data.items()}
        self.stale = set(self.data)  # the copies that do not hold their argument's bytes

        self.slots = {floats: slot for slot in instance.slots for floats in self.floats_in(slot, accessed)}
        self.indices = {each: each.indices(len(self.data.get(each.position, b""))) for each in self.slots}
        self.values = {
            each: self.picked(each, self.data[each.position])
            if slot.is_array
            else np.array([call.values[each.position]])
            for each, slot in self.slots.items()
        }
        self.indices |= {each: np.zeros(1, np.intp) for each, slot in self.slots.items() if not slot.is_array}
        self.adjoints = {each.position: self.allocate(self.size(each), self.home(each.position)) for each in self.slots}

    @abstractmethod
    def gradient(self, seeds: Numbers, changed: Numbers | None = None) -> dict[Floats, Doubles]: ...

    @abstractmethod
    def launch(self, changed: Numbers) -> Doubles:
        """Every named output, from the function as it is."""

    @abstractmethod
    def launch_precisely(self, changed: Numbers) -> Doubles: ...

    def home(self, position: int) -> Device:
        array = self.call.arrays[position]
        return get_device(array.device if array and self.call.sizes[position] else self.call.device)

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

    def allocate(self, size: int, device: Device) -> int:
        address, free = device.allocate(size or 1, self.stream)
        self.stack.callback(free, address)
        return address

    def read(self, floats: Floats, address: int) -> Doubles:
        return self.picked(floats, self.home(floats.position).read(address, self.size(floats), self.stream))

    def adjoint(self, floats: Floats) -> Doubles:
        return self.read(floats, self.adjoints[floats.position])

    def read_outputs(self) -> Doubles:
        return np.concatenate([np.zeros(0), *(self.read(each, self.copies[each.position]) for each in self.outputs)])

    def add_adjoints(self, call: Arguments, seeds: Numbers) -> dict[int, int]:
        """They hold the seeds, or zeros. Gives their places among the call's values."""
        places = {}
        for position, size in {each.position: self.size(each) for each in self.slots}.items():
            self.home(position).write(self.adjoints[position], self.filled(seeds, position, bytes(size)), self.stream)
            places[position] = len(call.values)
            call.add(self.adjoints[position], size)
        return places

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
                self.home(at).write(address, self.filled(changed, at, self.data[at]), self.stream)
            values[at] = address
        for floats in (floats for floats in changed if floats.position not in self.data):
            values[floats.position] = convert(float(changed[floats][0]), floats.type)
        self.stale = positions | self.written
        return values

    def rounding_errors(self, seeds: Numbers, gradient: Numbers) -> dict[Floats, Doubles]:
        """How far each element of the gradient moves when its inputs move in their last bits.

        All move by one factor, which keeps ties, and the calmer side counts, as the other may cross a kink.
        """

        def moved(units: int, factor: float) -> dict[Floats, Doubles]:
            factor = 1 if len(self.fixed_seeds) else factor
            changed = {each: self.values[each] * (1 + units * EPSILONS[each.type]) for each in self.inputs}
            found = self.gradient({each: factor * seed for each, seed in seeds.items()}, changed)
            return {each: np.nan_to_num(abs(found[each] / factor - gradient[each]), posinf=0) for each in found}

        sides = [[moved(sign * units, factor) for units, factor in _JITTERS] for sign in (1, -1)]
        errors = {}
        for each in self.inputs:
            error = _NOISE_MARGIN * np.min([np.max([run[each] for run in side], axis=0) for side in sides], axis=0)
            # The last bits of a 16-bit float are no small change, so there it only excuses what is all noise.
            errors[each] = error if self.narrowest.size > 2 else np.where(error >= abs(gradient[each]), error, 0)
        return errors

    def label(self, floats: Floats, at: int) -> str:
        """Of the float that is `at` among these."""
        slot, array, index = self.slots[floats], self.call.arrays[floats.position], self.indices[floats][at]
        if not slot.is_array:
            return slot.path + (f"[{floats.position - slot.position}]" if slot.length > 1 else "")
        if array and array.contiguous and array.itemsize == floats.type.size and len(array.shape) > 1:
            return f"{slot.path}[{', '.join(map(str, np.unravel_index(index, array.shape)))}]"
        return f"{slot.path}[{index}]"

"""Runs a launch's gradient, its kernel, and its kernel in double, on copies of the arguments with some changes."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from retrograde.api.checking.probe import EPSILONS, Numbers, Probe
from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.floats import Doubles, Floats, floats_of, to_doubles
from retrograde.dispatch.instances import Instance
from retrograde.ir.types import F64, Scalar
from retrograde.plan.plan import LaunchShape, Plan
from retrograde.runtime.device import CPU, get_device
from retrograde.runtime.executor import Executable, Replayable
from retrograde.runtime.memo import unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

_TOLERANCES = {2: 2e-2, 4: 2e-4, 8: 1e-5}  # by the size of the narrowest float


def _compile_in_double(entry: Entry) -> tuple[Plan, list[tuple[int, Scalar]]]:
    from retrograde.compiler.driver import compile_in_double

    return compile_in_double(entry)


class KernelProbe(Probe):
    def __init__(self, instance: Instance, shape: LaunchShape, call: Arguments, stack: ExitStack) -> None:
        instance.function.place_variables(call)
        (accessed, types), usage = floats_of(instance.function), instance.usage
        super().__init__(instance, call, stack, accessed)
        self.instance, self.shape, self.device, self.written = instance, shape, get_device(call.device), usage.written
        self.inputs = [each for each, slot in self.slots.items() if each.position in usage.loaded or not slot.is_array]
        self.outputs = [each for each in self.slots if each.position in usage.written]
        self.narrowest = max([F64, *types, *(each.type for each in self.slots)], key=EPSILONS.__getitem__)
        self.tolerance = _TOLERANCES[self.narrowest.size]

    def gradient(self, seeds: Numbers, changed: Numbers | None = None) -> dict[Floats, Doubles]:
        """On the caller's own arrays, it is checked for NaNs and infinities."""
        call = self.call.again(self.stream)
        call.values, call.check = self.arguments(changed) if changed else call.values, changed is None
        self.instance.run(self.shape, call, self.add_adjoints(call, seeds))
        return {each: self.adjoint(each) for each in self.inputs}

    def launch(self, changed: Numbers) -> Doubles:
        values, executable = self.arguments(changed), self.function.forward(self.call.device)
        executable.specialised(self.shape, values, self.call.sizes).run(values, self.stream, self.call.like)
        return self.read_outputs()

    @unlocked_cached_property
    def in_double(self) -> tuple[Replayable, dict[tuple[int, Scalar], tuple[int, Doubles]]]:
        """The kernel, and the address and the contents of each array of doubles that stands for an argument."""
        plan, types = self.function.cached(("in double",), _compile_in_double)
        contents = {(at, type): to_doubles(self.data.get(at, b""), type) for at, type in types}
        twins = {
            key: (self.allocate(values.nbytes, self.device) if len(values) else 0, values)
            for key, values in contents.items()
        }
        self.stale_twins = set(twins)
        sizes = [*self.call.sizes, *(values.nbytes for values in contents.values())]
        return Executable(plan, self.call.device).specialised(
            self.shape, [*self.call.values, *[0] * len(twins)], sizes
        ), twins

    def launch_precisely(self, changed: Numbers) -> Doubles:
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
        self.stale_twins = {key for key in twins if key in by_key or key[0] in self.written}
        kernel.run(values, self.stream, self.call.like)

        def output(floats: Floats) -> Doubles:
            if (floats.position, floats.type) not in twins:
                return self.values[floats]
            address, contents = twins[floats.position, floats.type]
            return to_doubles(self.device.read(address, contents.nbytes, self.stream), F64)[self.indices[floats]]

        return np.concatenate([np.zeros(0), *map(output, self.outputs)])

    def look_for_races(self) -> None:
        """Raises what the CPU's checking mode finds in the kernel, wherever the arrays are."""
        executable = self.function.forward(CPU, checked=True)
        if any(code.gpu_only for code in executable.plan.kernels):
            return
        cpu, values = get_device(CPU), list(self.call.values)
        for at, data in self.data.items():
            values[at], free = cpu.allocate(len(data), 0)
            self.stack.callback(free, int(values[at]))
            cpu.write(int(values[at]), data, 0)
        executable.specialised(self.shape, values, self.call.sizes).run(values, 0, None)

"""Runs a host function and its gradient on copies of the arguments with some changes. It prints nothing."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from retrograde.api.checking.probe import EPSILONS, Numbers, Probe
from retrograde.dispatch.floats import Doubles, Floats, floats_of
from retrograde.host_ad.backend import Backend
from retrograde.host_ad.launches import Launcher
from retrograde.host_ad.placement import MixedCall, choose_device
from retrograde.host_ad.programs import HostProgram
from retrograde.host_ad.recording import Recording
from retrograde.ir.types import F64, Scalar, leaves
from retrograde.runtime.device import CPU, get_device

# It cannot be run in double, so its differences are as coarse as its narrowest float. By that float's size:
_TOLERANCES = {2: 0.1, 4: 1e-2, 8: 1e-5}


class ProgramProbe(Probe):
    def __init__(self, program: HostProgram, args: Sequence[object], device: object, stack: ExitStack) -> None:
        call, function = program.function.bind(args, call=MixedCall()), program.function
        self.program, self.runs_on = program, choose_device(call, program.code, device)
        super().__init__(program, call, stack, [])
        self._variables = []
        for variable, setting in zip(function.signature.variables, function.settings(), strict=True):
            home = get_device(CPU if variable.on_host else self.runs_on)
            data = home.read(setting.address(home.index, self.stream), len(setting.data), self.stream)
            self._variables.append((home, self.allocate(len(data), home), data))
        self._launchers: set[Launcher] = set()
        recording, _ = self._run({}, None, Backend)
        self.written = frozenset(at for at in function.pointers if recording.inputs[at].written)
        self.inputs = list(self.slots)
        self.outputs = [each for each in self.slots if each.position in self.written]
        parts = [leaf.type for leaf in leaves(function.signature.result)] if function.signature.result else []
        self._result_floats = [at for at, type in enumerate(parts) if isinstance(type, Scalar) and type.is_float]
        self.fixed_seeds = np.ones(len(self._result_floats))
        types = [F64, *(each.type for each in self.slots), *(parts[at] for at in self._result_floats)]
        types += [type for launcher in self._launchers for type in floats_of(launcher.function)[1]]
        self.narrowest = self.precision = max(types, key=EPSILONS.__getitem__)  # type: ignore[arg-type, assignment]
        self.tolerance = _TOLERANCES[self.narrowest.size]

    def _launcher(self, number: int) -> Launcher:
        self._launchers.add(launcher := self.program.launcher(number))
        return launcher

    def _run(self, changed: Numbers, seeds: Numbers | None, backend: Any) -> tuple[Recording, Any]:
        """With `seeds`, the backward pass too. Gives the closed run and its result."""
        call = self.call.again(self.stream)
        call.values = self.arguments(changed)
        places = self.add_adjoints(call, seeds) if seeds is not None else {}
        for home, address, data in self._variables:
            home.write(address, data, self.stream)
        serving = backend(self.runs_on, self.stream, call.like, self._launcher)
        recording = self.program.open(call, places, [one[1] for one in self._variables], serving, is_repeat=True)
        try:
            result = recording.record(self.program.address, self.function.signature.result)
            if places:
                recording.reverse()
        finally:
            recording.close()
        get_device(self.runs_on).synchronize(self.stream)
        return recording, result

    def reverse(self, backend: type[Backend]) -> Recording:
        """With random seeds."""
        return self._run({}, self.random_seeds(np.random.default_rng(0)), backend)[0]

    def gradient(self, seeds: Numbers, changed: Numbers | None = None) -> dict[Floats, Doubles]:
        inputs = self._run(changed or {}, seeds, Backend)[0].inputs
        return {
            each: self.adjoint(each) if self.slots[each].is_array else np.array([inputs[each.position].gradient])
            for each in self.inputs
        }

    def launch(self, changed: Numbers) -> Doubles:
        returned = _flat(self._run(changed, None, Backend)[1])
        return np.concatenate([self.read_outputs(), [returned[at] for at in self._result_floats]])

    def launch_precisely(self, changed: Numbers) -> Doubles:
        return self.launch(changed)


def _flat(value: Any) -> list[Any]:
    if isinstance(value, complex):
        return [value.real, value.imag]
    if isinstance(value, dict | list | tuple):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _flat(item)]
    return [value]

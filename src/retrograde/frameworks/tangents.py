"""A call's tangent, as a call of the forward-mode kernel. That has a backward pass too: a second derivative."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from retrograde.api.forward_mode import TangentFunction, tangent_target
from retrograde.frameworks.execution import Execution, Form, is_inexact
from retrograde.frameworks.interface import Flat


class Tangent:
    """The forward-mode kernel for calls of `form` in which the arrays `moving` have tangents.

    Its call has the same arrays first, and the same results first. `results` has where each of those has its tangent.
    """

    def __init__(self, form: Form, moving: Sequence[int]) -> None:
        primal, self._form = form.execution, form
        outputs, parameters = primal.interface.outputs, primal.target.parameter_names
        floats = [index for index in range(len(form.results)) if is_inexact(form.dtypes[index])]
        names = {*map(form.parameter_at, form.places_of(moving)), *(parameters[form.results[at]] for at in floats)}
        target = tangent_target(primal.target, form.function, frozenset(names))
        tangent = target.fixed
        assert isinstance(tangent, TangentFunction)
        self._added = dict(zip(tangent.named + tangent.scratch, target.parameter_names[len(parameters) :], strict=True))
        added_outputs = {own: outputs[name] for name, own in self._added.items() if name in outputs}
        interface = primal.interface.like(target, {**outputs, **added_outputs})
        self.execution = Execution(target, interface, primal.options, primal.limit, is_tangent=True)
        self.results = {index: len(form.results) + at for at, index in enumerate(floats)}

    def call(self, flat: Flat, tangents: Mapping[int, Any], zeros_like: Callable[[Any], Any]) -> Flat:
        form, interface = self._form, self._form.execution.interface
        moved = [
            tangents[index]
            if index in tangents
            else zeros_like(array)
            if place is not None and form.parameter_at(place) in self._added
            else array
            for index, (array, place) in enumerate(zip(flat.arrays, form.places, strict=True))
        ]
        inputs, shapes, launch = flat.rebuild(flat.arrays)
        directions = Flat(flat.layout, moved, flat.integers, [0.0] * len(flat.floats)).rebuild(moved)[0]

        def both(names: Sequence[str], own: Sequence[Any], added: Sequence[Any]) -> dict[str, Any]:
            more = {self._added[name]: value for name, value in zip(names, added, strict=True) if name in self._added}
            return dict(zip(names, own, strict=True)) | more

        given = both(interface.input_names, inputs, directions), both(list(interface.shapes), shapes, shapes)
        return self.execution.interface.pack(*given, launch)

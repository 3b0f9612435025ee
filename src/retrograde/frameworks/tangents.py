"""A call's tangent, as a call of the forward-mode kernel. That has a backward pass too: a second derivative."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from retrograde.api.forward_mode import tangent_target
from retrograde.frameworks.execution import Execution, Form, parameter_at
from retrograde.frameworks.interface import Flat


def _added(form: Form, target: Any) -> dict[str, str]:
    """The name of the tangent of each parameter that has one."""
    own = target.parameter_names[len(form.execution.target.parameter_names) :]
    return dict(zip(target.fixed.named + target.fixed.scratch, own, strict=True))


def tangent_execution(form: Form, moving: Sequence[int]) -> Execution:
    primal, outputs = form.execution, form.execution.interface.outputs
    positions = [*form.places_of(moving), *(form.positions[at] for at in form.float_results)]
    target = tangent_target(
        primal.target, form.function, frozenset(parameter_at(form.function, at) for at in positions)
    )
    added = {own: outputs[name] for name, own in _added(form, target).items() if name in outputs}
    return Execution(target, primal.interface.like(target, {**outputs, **added}), primal.options, primal.limit, True)


class Tangent:
    """The forward-mode function for calls of `form` in which the arrays `moving` have tangents.

    Its call has the same arrays first, and the same results first. `results` has where each of those has its tangent.
    """

    def __init__(self, form: Form, moving: Sequence[int]) -> None:
        outline = form.outline._replace(layout=form.outline.layout.partition("|")[0])
        self._form, self.description = form, f"along {json.dumps([moving, outline])}"
        self.execution = form.execution.derived(self.description)
        self._added = _added(form, self.execution.target)
        self.results = {index: len(form.results) + at for at, index in enumerate(form.float_results)}
        origins = [at for name in self._added for at, path in enumerate(form.paths) if path[0] == name]
        self._batched = [*form.batched, *(len(form.paths) + at for at, of in enumerate(origins) if of in form.batched)]

    def call(self, flat: Flat, tangents: Mapping[int, Any], zeros_like: Callable[[Any], Any]) -> Flat:
        form, interface = self._form, self._form.execution.interface
        moved = [
            tangents[index]
            if index in tangents
            else zeros_like(array)
            if place is not None and path[0] in self._added
            else array
            for index, (array, place, path) in enumerate(zip(flat.arrays, form.places, form.paths, strict=False))
        ]
        inputs, shapes, launch = flat.rebuild(flat.arrays)
        directions = Flat(flat.layout, moved, flat.integers, [0.0] * len(flat.floats)).rebuild(moved)[0]

        def both(names: Sequence[str], own: Sequence[Any], added: Sequence[Any]) -> dict[str, Any]:
            more = {self._added[name]: value for name, value in zip(names, added, strict=True) if name in self._added}
            return dict(zip(names, own, strict=True)) | more

        given = both(interface.input_names, inputs, directions), both(list(interface.shapes), shapes, shapes)
        return self.execution.interface.pack(*given, launch).marked(batched=self._batched)

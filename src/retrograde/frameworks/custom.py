"""Calls the backward pass that a user gave for an operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from retrograde.errors import ArgumentError
from retrograde.frameworks.derivatives import ArrayFunctions, Point, Sparse
from retrograde.frameworks.execution import output_code
from retrograde.frameworks.interface import Inputs


def users_pullback(point: Point, seeds: Sparse, needed: Sequence[int], framework: ArrayFunctions) -> list[Any]:
    """The gradients of the arrays `needed`. They have those arrays' shapes, but may have any dtype and layout."""
    form, flat, xp = point.form, point.flat, framework.xp
    execution = form.execution
    assert execution.backward
    names = [execution.target.parameter_names[at] for at in form.results]
    outputs = [point.residuals[output_code(index)] for index in range(len(names))]
    inputs = dict(zip(execution.interface.input_names, flat.rebuild(flat.arrays)[0], strict=True))
    values = dict.fromkeys(execution.interface.output_names) | dict(zip(names, outputs, strict=True)) | inputs
    given = {names[at]: seeds[at] if at in seeds else xp.zeros_like(outputs[at]) for at in form.float_results}
    gradients, what = execution.backward(Inputs(values), given), f"the backward of {form.function.signature.name}"
    if not isinstance(gradients, Mapping):
        raise ArgumentError(f"{what} must give a dict of gradients by name, got a {type(gradients).__name__}")
    found = []
    for index in needed:
        name, *keys = form.paths[index]
        label, array = name.removeprefix("::") + "".join(f"[{key!r}]" for key in keys), flat.arrays[index]
        try:
            gradient = gradients[name.removeprefix("::")]
            for key in keys:
                gradient = None if gradient is None else gradient[key]
        except LookupError:
            raise ArgumentError(f"{what} gave no gradient for '{label}', which needs one: give None for zero") from None
        if gradient is not None and getattr(gradient, "shape", None) != array.shape:
            got = tuple(gradient.shape) if hasattr(gradient, "shape") else f"a {type(gradient).__name__}"
            raise ArgumentError(f"{what} must give an array of shape {tuple(array.shape)} for '{label}', got {got}")
        found.append(xp.zeros_like(array) if gradient is None else gradient)
    return found

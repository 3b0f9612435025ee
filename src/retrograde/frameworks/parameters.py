"""The outputs and the variables of an operator, as parameters of the function that it runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from retrograde.dispatch.adjoints import data_pointer
from retrograde.dispatch.functions import Callee, DerivedCallee
from retrograde.dispatch.rearranged import RESULT, Rearranged, arrays_in, fields_of, split_path
from retrograde.errors import ArgumentError
from retrograde.frameworks.interface import Outputs
from retrograde.ir.types import Scalar


def no_shape(_: object) -> tuple[()]:
    return ()


def _by_path(outputs: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, how in outputs.items():
        yield from _by_path(how, f"{prefix}{name}.") if isinstance(how, Mapping) else [(f"{prefix}{name}", how)]


def with_outputs(target: Callee, outputs: Outputs) -> tuple[Callee, dict[str, Any]]:
    """A target in which each of `outputs` is a parameter, and the outputs by those parameters' names."""
    if not isinstance(outputs, Mapping):
        raise ArgumentError(f'outputs needs a dict such as {{"y": lambda a: a.x.shape}}, got {outputs!r:.80}')
    named = dict(_by_path(outputs))
    if target.fixed:
        signature, given, named = target.fixed.signature, named, {}
        arrays = [one for name, ctype in signature.parameters for one in arrays_in(ctype, name)]
        for path, ctype, _ in arrays:  # in the order of the source
            whole, pointer = split_path(path)[0], data_pointer(ctype)
            if path in given or (pointer and not pointer.const and whole in given):
                named[path] = given.get(path, given.get(whole))
        covered = {split_path(path)[0] for path in named}
        named |= {name: how for name, how in given.items() if name not in covered}
        if isinstance(signature.result, Scalar) and signature.result.is_float:
            named.setdefault(RESULT, no_shape)
    fields = tuple(path for path in named if split_path(path)[1:])
    if not fields and target.kind == "kernel":
        return target, named
    own = [name for whole in target.parameter_names for name in (whole, *fields_of(whole, fields))]
    own += [RESULT] if RESULT in named else []
    return DerivedCallee(target, own, lambda function: Rearranged(function, fields, RESULT in named)), named


def with_variables(target: Callee, names: Sequence[str]) -> Callee:
    """A target that takes these variables as its last parameters, whether or not it reads them."""
    own = [*target.parameter_names, *(f"::{name}" for name in names)]
    return DerivedCallee(target, own, lambda function: Rearranged(function, variables=tuple(names)))

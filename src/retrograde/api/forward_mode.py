"""`rg.differentiate`: forward mode.

The kernel that computes both the outputs and their tangents is a function like any other, so it can be launched,
made an operator, or differentiated in reverse, which gives second derivatives.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from retrograde.api.module import target_of
from retrograde.dispatch.adjoints import (
    check_overlaps,
    declared_names,
    parse_names,
    split_launch_options,
)
from retrograde.dispatch.arguments import Arguments, mismatch
from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.tangents import TangentFunction
from retrograde.dispatch.untyped import typed_by_arguments
from retrograde.errors import ArgumentError, Error
from retrograde.host_ad.placement import MixedCall, require_no_device
from retrograde.host_ad.programs import HostProgram
from retrograde.host_ad.tangents import TangentProgram, tangent_of
from retrograde.ir.types import CType, PointerType, Scalar, StructType
from retrograde.plan.request import Request, Usage
from retrograde.runtime.device import get_device

__all__ = ["Derivative", "TangentFunction", "differentiate", "tangent_target"]


def differentiate(function: object, names: str | Iterable[str] | None = None) -> Derivative:
    """Forward mode for a kernel or function, from the inputs to the outputs in `names`."""
    target = target_of(function, "rg.differentiate")
    return Derivative(target, parse_names(names, target.name, target.parameter_names))


def tangent_target(target: Callee, primal: Instantiation, names: frozenset[str]) -> Callee:
    """`primal`'s tangent function, for a front door that takes a target."""
    if isinstance(primal, TangentProgram):
        raise Error(f"{target.name} has no third derivative, nor a forward-mode one of its forward-mode one")
    return target.fixed_as(tangent_of(primal, names))


class Derivative:
    """What `rg.differentiate` gives."""

    def __init__(self, target: Callee, names: frozenset[str] | None) -> None:
        self._target, self._names = target, names
        self._functions: dict[Instantiation, TangentFunction | TangentProgram] = {}
        self._programs: dict[TangentProgram, HostProgram] = {}
        self._with_names: dict[frozenset[str], Derivative] = {}
        if target.fixed and target.fixed.signature.is_program:
            self._function(())
        elif target.fixed and not target.fixed.usage.only_moved:
            self._function(()).usage  # noqa: B018  (raises now what cannot be differentiated)

    def _function(self, args: Sequence[object]) -> Any:
        args = args[: len(self._target.parameter_names)]
        primal = self._target.resolve(args)
        primal = primal if primal.signature.is_program else typed_by_arguments(primal, args)
        return self._functions.get(primal) or self._functions.setdefault(primal, tangent_of(primal, self._names))

    def _of_declared_floats(self, args: Sequence[object]) -> Derivative | None:
        """With no names, a call may leave out the tangents of the pointers that are not declared as floats."""
        names = self._names is None and declared_names(self._target, args, lambda given: self._function(given).slots)
        if names and names not in self._with_names:
            self._with_names[names] = Derivative(self._target, names)
        return self._with_names[names] if names else None

    def execute_kernel(self, grid: Any, block: Any, /, *args: Any) -> None:
        """Run the kernel, and write the tangents of its named outputs too.

        Takes its arguments, then a tangent for each name, in the order of the parameters: an array for an array,
        and a number for a number. `shared_mem` and `stream` may come first, together.
        """
        if self._target.kind != "kernel":
            raise ArgumentError(f"{self._target.name} is a function, so it takes execute, not execute_kernel")
        if declared := self._of_declared_floats(args):
            declared.execute_kernel(grid, block, *args)
            return
        shared_mem, stream, args = split_launch_options(
            args, self._target, self._names, lambda given: self._function(given).named, "tangents"
        )
        shape, function = launch_shape(grid, block, shared_mem), self._function(args)
        with _bound(function, args, stream) as call:
            if 0 not in shape[0]:
                function.launch(shape, call)

    def execute(self, *args: Any, device: Any = None) -> Any:
        """Call the function with its arguments and then their tangents, and give the tangent of its result.

        `device` says where a host function's launches run, if its arrays do not.
        """
        if self._target.kind == "kernel":
            raise ArgumentError(f"{self._target.name} is a kernel, so it takes execute_kernel, not execute")
        if declared := self._of_declared_floats(args):
            return declared.execute(*args, device=device)
        function = self._function(args)
        count = len(self._target.parameter_names)
        if len(args) != count + len(function.named):
            wanted = f"{count} arguments and {len(function.named)} tangents ({', '.join(function.named)})"
            raise ArgumentError(f"execute of {self._target.name} takes {wanted}, got {len(args)}")
        if isinstance(function, TangentProgram):
            if function not in self._programs:
                self._programs[function] = HostProgram(function, frozenset(), Request(()), -1)
            types = enumerate(leaf.type for leaf in function.primal.signature.leaves())
            writable = frozenset(at for at, type in types if isinstance(type, PointerType) and not type.const)
            whole, usage = _completed_arguments(function, args), Usage(frozenset(), writable, frozenset(), False)
            _check_tangents(function, function.bind(whole, call=MixedCall()), usage)
            return self._programs[function].run(whole, (), device)
        require_no_device(function, device)
        with _bound(function, args, None) as call:
            return function.call(call)

    def __repr__(self) -> str:
        return f"<derivative of {self._target.name}>"


def _completed(tangent: Any, primal: Any, ctype: CType) -> Any:
    """A struct's tangent need not repeat the fields that are not floats."""
    if not (isinstance(ctype, StructType) and isinstance(tangent, Mapping) and isinstance(primal, Mapping)):
        return tangent
    whole = dict(tangent)
    for name, _, type in ctype.fields:
        if name in tangent:
            whole[name] = _completed(tangent[name], primal.get(name), type)
        elif isinstance(type, PointerType) and isinstance(type.pointee, Scalar) and not type.pointee.is_float:
            whole[name] = None
        elif isinstance(type, Scalar) and not type.is_float:
            whole[name] = 0
    return whole


def _completed_arguments(function: TangentFunction | TangentProgram, args: Sequence[Any]) -> list[Any]:
    parameters = function.primal.signature.parameters
    given = {name: (value, type) for (name, type), value in zip(parameters, args, strict=False)}
    tangents = [_completed(t, *given[name]) for name, t in zip(function.named, args[len(parameters) :], strict=True)]
    hidden = [given[name][0] for name in function.scratch]  # these stand in until scratch replaces them
    return [*args[: len(parameters)], *tangents, *hidden]


def _check_tangents(function: TangentFunction | TangentProgram, call: Arguments, usage: Usage) -> dict[int, int]:
    """Gives the argument of each tangent that is not a named array's, by its place."""
    labels = function.labels[: function.primal.variables.start]
    pairs = list(enumerate(function.primal_of, len(labels)))
    differentiated = {slot.position for slot in function.slots if slot.is_array}
    for at, own in pairs:
        if own in differentiated and call.sizes[at] < call.sizes[own]:
            array = call.arrays[at]
            raise mismatch(f"the tangent of '{labels[own]}'", "an array as long as its own", array and array.object)
    check_overlaps(call, labels, usage, {at: own for at, own in pairs if own in differentiated}, "tangent")
    return {at: own for at, own in pairs if own not in differentiated}


@contextmanager
def _bound(function: TangentFunction, args: Sequence[Any], stream: int | None) -> Iterator[Arguments]:
    """A call's arguments and tangents, with zeroed scratch for the tangents that the caller does not see."""
    call, usage = function.bind(_completed_arguments(function, args), stream), function.primal.usage
    hidden = _check_tangents(function, call, usage)
    with ExitStack() as stack:
        for at, own in hidden.items():
            if own in usage.written and (size := call.sizes[own]):
                get_device(call.device).clear(stack.enter_context(call.scratch(at, size)), size, call.stream)
        yield call

"""`rg.differentiate`: forward mode.

The kernel that computes both the outputs and their tangents is a function like any other, so it can be launched,
made an operator, or differentiated in reverse, which gives second derivatives.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from retrograde.api.module import target_of
from retrograde.dispatch.adjoints import (
    check_overlaps,
    declared_names,
    find_slots,
    parse_names,
    require_an_output,
    split_launch_options,
)
from retrograde.dispatch.arguments import Arguments, mismatch
from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.launching import launch_shape
from retrograde.dispatch.untyped import typed_by_arguments
from retrograde.errors import ArgumentError, Error
from retrograde.ir.types import CType, Parameter, PointerType, Scalar, StructType, leaves
from retrograde.runtime.device import get_device

if TYPE_CHECKING:
    from retrograde.ir.core import Entry


def differentiate(function: object, names: str | Iterable[str] | None = None) -> Derivative:
    """Forward mode for a kernel or function, from the inputs to the outputs in `names`."""
    target = target_of(function, "rg.differentiate")
    return Derivative(target, parse_names(names, target.name, target.parameter_names))


class TangentFunction(Instantiation):
    """Takes `primal`'s arguments, then `d_x` for each parameter `x` in `named`, then likewise for `scratch`.

    Those are the unnamed parameters that values pass through, and their tangents must start as zeros. A function
    returns its result's tangent.
    """

    def __init__(self, primal: Instantiation, names: frozenset[str] | None) -> None:
        self.primal, usage, parameters = primal, primal.usage, primal.signature.parameters
        self.slots = find_slots(primal.signature, names, usage.floats, usage.inferred)
        self.named = tuple(dict.fromkeys(slot.parameter for slot in self.slots))
        require_an_output(primal.signature, self.slots, usage)
        through = usage.loaded & usage.written & usage.floats
        flat = [parameter.name for parameter in parameters for _ in leaves(parameter.type)]
        self.scratch = tuple(
            dict.fromkeys(flat[at] for at in sorted(through) if at < len(flat) and flat[at] not in self.named)
        )
        self.primal_of = [at for name in (*self.named, *self.scratch) for at, own in enumerate(flat) if own == name]
        positions = tuple(slot.position for slot in self.slots)
        super().__init__(primal.library, primal.name, ("tangents", primal.digest, positions))

    def lower(self) -> Entry:
        from retrograde.compiler.autodiff.tangent_launch import add_tangents

        entry = self.primal.lower()
        types = dict(entry.signature.parameters)
        prefix = next("d" * n + "_" for n in range(1, 99) if not any("d" * n + "_" + name in types for name in types))
        added = tuple(Parameter(prefix + name, types[name]) for name in (*self.named, *self.scratch))
        entry.signature = entry.signature._replace(parameters=entry.signature.parameters + added)
        named, variables = [position for slot in self.slots for position in slot.positions], len(entry.variables)
        entry.in_forward_mode = True
        entry.rewrites.append(lambda launch: add_tangents(launch, self.primal_of, named, variables))
        return entry


def tangent_target(target: Callee, primal: Instantiation, names: frozenset[str]) -> Callee:
    """`primal`'s tangent function, for a front door that takes a target."""
    if isinstance(primal, TangentFunction):
        raise Error(f"{target.name} has no third derivative, nor a forward-mode one of its forward-mode one")
    tangent = copy.copy(target)
    tangent.open, tangent.fixed = None, TangentFunction(primal, names)
    tangent.parameter_names = tuple(parameter.name for parameter in tangent.fixed.signature.parameters)
    return tangent


class Derivative:
    """What `rg.differentiate` gives."""

    def __init__(self, target: Callee, names: frozenset[str] | None) -> None:
        self._target, self._names = target, names
        self._functions: dict[Instantiation, TangentFunction] = {}
        self._with_names: dict[frozenset[str], Derivative] = {}
        if target.fixed and not target.fixed.usage.only_moved:
            self._function(()).usage  # noqa: B018  (raises now what cannot be differentiated)

    def _function(self, args: Sequence[object]) -> TangentFunction:
        args = args[: len(self._target.parameter_names)]
        primal = typed_by_arguments(self._target.resolve(args), args)
        return self._functions.get(primal) or self._functions.setdefault(primal, TangentFunction(primal, self._names))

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

    def execute(self, *args: Any) -> Any:
        """Call the function with its arguments and then their tangents, and give the tangent of its result."""
        if self._target.kind == "kernel":
            raise ArgumentError(f"{self._target.name} is a kernel, so it takes execute_kernel, not execute")
        if declared := self._of_declared_floats(args):
            return declared.execute(*args)
        function = self._function(args)
        count = len(self._target.parameter_names)
        if len(args) != count + len(function.named):
            wanted = f"{count} arguments and {len(function.named)} tangents ({', '.join(function.named)})"
            raise ArgumentError(f"execute of {self._target.name} takes {wanted}, got {len(args)}")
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


@contextmanager
def _bound(function: TangentFunction, args: Sequence[Any], stream: int | None) -> Iterator[Arguments]:
    """A call's arguments and tangents, with zeroed scratch for the tangents that the caller does not see."""
    parameters, usage = function.primal.signature.parameters, function.primal.usage
    given = {name: (value, type) for (name, type), value in zip(parameters, args, strict=False)}
    tangents = [_completed(t, *given[name]) for name, t in zip(function.named, args[len(parameters) :], strict=True)]
    hidden = [given[name][0] for name in function.scratch]  # these stand in until scratch replaces them
    call = function.bind([*args[: len(parameters)], *tangents, *hidden], stream)
    labels = function.labels[: function.primal.variables.start]
    pairs = list(enumerate(function.primal_of, len(labels)))
    differentiated = {slot.position for slot in function.slots if slot.is_array}
    for at, own in pairs:
        if own in differentiated and call.sizes[at] < call.sizes[own]:
            array = call.arrays[at]
            raise mismatch(f"the tangent of '{labels[own]}'", "an array as long as its own", array and array.object)
    check_overlaps(call, labels, usage, {at: own for at, own in pairs if own in differentiated}, "tangent")
    with ExitStack() as stack:
        for at, own in pairs:
            if own not in differentiated and own in usage.written and (size := call.sizes[own]):
                get_device(call.device).clear(stack.enter_context(call.scratch(at, size)), size, call.stream)
        yield call

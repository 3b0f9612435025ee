"""What is exported: one function, and those of its arguments that have adjoints."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from retrograde.aot.integers import perturb_integers
from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.codegen.names import Names
from retrograde.compiler.pipeline import as_launch, usage_of
from retrograde.compiler.prepare import prepare
from retrograde.dispatch.adjoints import find_slots, require_an_output, returns_floats
from retrograde.errors import SourceError
from retrograde.ir.core import Buffer, Entry, Value, substitute, used_in
from retrograde.ir.launch import AXES, Launch
from retrograde.ir.types import BF16, F16, PointerType, Scalar, Signature, leaves, scalars_in, sole_scalar
from retrograde.plan.request import Request, Usage

_BUILT_INS = [f"{what}.{axis}" for what in ("gridDim", "blockDim", "blockIdx", "threadIdx") for axis in AXES]


class Member(NamedTuple):
    """An argument of the launch, as a member of the exported `Arguments`."""

    name: str
    label: str  # as the source spells it
    type: Scalar
    is_array: bool
    adjoint: str  # its adjoint's member, if it has one


def members_of(signature: Signature, arguments: Sequence[Value], named: Sequence[int]) -> list[Member]:
    labels = [*(leaf.path for leaf in signature.leaves()), *(variable.name for variable in signature.variables)]
    labels += [argument.name for argument in arguments[len(labels) :]]
    names = Names(["Arguments"])
    own = [names.new(label) for label in labels]
    return [
        Member(name, label, value.type, isinstance(value, Buffer), names.new(f"d_{name}") * (at in named))
        for at, (name, label, value) in enumerate(zip(own, labels, arguments, strict=True))
    ]


class Perturbed(NamedTuple):
    launch: Launch
    named: tuple[int, ...]  # with each integer's perturbation in its place
    added: dict[int, tuple[int, Scalar]]  # see `perturb_integers`


class Subject:
    """A kernel's arguments are its leaves and then its variables.

    Any other function runs on the calling thread. Its result's address follows, and then the built-ins that it reads.
    """

    def __init__(
        self, lower: Callable[[], Entry], named: Iterable[int], given: Mapping[int, int] | None = None
    ) -> None:
        """`given` is as for `perturb_integers`."""
        self._lower, self._given = lower, given or {}
        entry = lower()
        self.signature, self.span = entry.signature, entry.function.span
        self.is_kernel = self.signature.kind == "kernel"
        launch = self.launch()
        self.usage = usage_of(launch)
        self.named = tuple(named)
        self.integers = [at for at in self.named if at not in self.usage.floats and _is_integer(launch.arguments[at])]
        if self.integers:
            self._drop_idle_integers()

        self.members = members_of(self.signature, launch.arguments, self.named)
        self.converted = {*self.integers, *(at for at in self.named if self._holds_halves(at))}

    def launch(self) -> Launch:
        """Fresh IR, which the caller may change."""
        launch = as_launch(self._lower())
        if not self.is_kernel:
            self._take_built_ins(launch)
        return launch

    def perturbed(self) -> Perturbed:
        launch = self.launch()
        added = perturb_integers(launch, self.integers, self._given) if self.integers or self._given else {}
        stands_in = {at: twin for twin, (at, type) in added.items() if type is _scalar(launch.arguments[at])}
        return Perturbed(launch, tuple(stands_in[at] if at in self.integers else at for at in self.named), added)

    def _drop_idle_integers(self) -> None:
        """Most integers only count and index, and their adjoints stay as they are."""
        launch, named, _ = self.perturbed()
        prepare(launch, Request(named))
        used = set(used_in(launch.body.ops))
        idle = {at for at, twin in zip(self.named, named, strict=True) if launch.arguments[twin] not in used}
        self.named = tuple(at for at in self.named if at not in self.integers or at not in idle)
        self.integers = [at for at in self.integers if at not in idle]

    def _holds_halves(self, position: int) -> bool:
        flat = self.signature.leaves()
        ctype = flat[position].type if position < len(flat) else self.signature.result
        return not scalars_in(ctype.pointee if isinstance(ctype, PointerType) else ctype).isdisjoint((F16, BF16))

    def _take_built_ins(self, launch: Launch) -> None:
        if launch.shared or cooperates(launch.threads):
            cause = f"'{self.signature.name}' works with other threads, so one thread cannot differentiate it alone"
            raise SourceError(self.span, cause, "Differentiate the kernel that calls it.")
        used = set(used_in(launch.body.ops))
        built_ins = [*launch.grid, *launch.block, *launch.block_index, *launch.thread_index]
        taken = {value: Value(value.type, name) for value, name in zip(built_ins, _BUILT_INS, strict=True)}
        substitute(launch.body, taken)
        launch.params.extend(taken[value] for value in built_ins if value in used)
        for argument in launch.arguments:
            if isinstance(argument, Buffer) and argument.name == "result" and argument.element is None:
                argument.element = sole_scalar(self.signature.result)


def _scalar(argument: Value) -> Scalar | None:
    return argument.element if isinstance(argument, Buffer) else argument.type


def _is_integer(argument: Value) -> bool:
    scalar = _scalar(argument)
    return scalar is not None and scalar.is_integer


class Choice(NamedTuple):
    """The parameters that take an adjoint, in order, and the arguments within them that are differentiated.

    A result that is differentiated comes after the variables.
    """

    parameters: Sequence[str]
    named: tuple[int, ...]


def _usage(entry: Entry) -> Usage:
    """Only its run shows what a host function does with its arrays."""
    if not entry.signature.is_program:
        return usage_of(as_launch(entry))
    pointers = {at: leaf.type for at, leaf in enumerate(entry.signature.leaves()) if isinstance(leaf.type, PointerType)}
    written = frozenset(at for at, type in pointers.items() if not type.const)
    return Usage(
        frozenset(pointers), written, frozenset(at for at, type in pointers.items() if not type.pointee), False
    )


def _warn_of_inputs_left_out(
    signature: Signature, usage: Usage, names: frozenset[str] | None, named: Sequence[int]
) -> None:
    """A header's parameters are written into its callers, so it takes no adjoint that its types do not ask for."""
    owners = [parameter.name for parameter in signature.parameters for _ in leaves(parameter.type)]
    for position, (owner, leaf) in enumerate(zip(owners, signature.leaves(), strict=True)):
        if position in named or position not in usage.loaded or (names is not None and owner not in names):
            continue
        if position in usage.inferred:
            warnings.warn(f"'{leaf.path}' is read as floats, but has no adjoint: name it with --wrt", stacklevel=2)
        elif position in usage.only_moved and isinstance(leaf.type, PointerType) and not leaf.type.pointee:
            warnings.warn(f"'{leaf.path}' has no adjoint: if it points to floats, declare it so", stacklevel=2)


def choose_floats(entry: Entry, names: frozenset[str] | None) -> Choice:
    """As `rg.gradient` does."""
    signature, usage = entry.signature, _usage(entry)
    slots = find_slots(signature, names, usage.floats)
    require_an_output(signature, slots, usage)
    named = tuple(position for slot in slots for position in slot.positions)
    _warn_of_inputs_left_out(signature, usage, names, named)
    named += (len(signature.leaves()) + len(signature.variables),) * returns_floats(signature)
    return Choice(list(dict.fromkeys(slot.parameter for slot in slots)), named)


def choose_as_clad(entry: Entry, names: frozenset[str] | None) -> Choice:
    """Integers count too, and no names means every parameter."""
    signature, usage = entry.signature, _usage(entry)
    parameters = [parameter for parameter in signature.parameters if names is None or parameter.name in names]
    owners = [parameter for parameter in signature.parameters for _ in leaves(parameter.type)]
    named = []
    for position, (owner, leaf) in enumerate(zip(owners, signature.leaves(), strict=True)):
        scalars = scalars_in(leaf.type.pointee if isinstance(leaf.type, PointerType) else leaf.type)
        counts = any(scalar.is_float or (scalar.is_integer and len(scalars) == 1) for scalar in scalars)
        named += [position] if owner in parameters and (counts or position in usage.floats) else []
    _warn_of_inputs_left_out(signature, usage, names, named)
    if any(scalar.is_float or scalar.is_integer for scalar in scalars_in(signature.result)):
        named.append(len(owners) + len(signature.variables))
    elif usage.written.isdisjoint(named):
        require_an_output(signature, [], usage)
    return Choice([parameter.name for parameter in parameters], tuple(named))

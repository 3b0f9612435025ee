"""What is exported: one function, and those of its arguments that have adjoints."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from retrograde.aot.integers import perturb_integers
from retrograde.compiler.analysis.flow import cooperates
from retrograde.compiler.analysis.usage import usage_of
from retrograde.compiler.codegen.names import Names
from retrograde.compiler.driver import as_launch
from retrograde.compiler.pipeline import prepare
from retrograde.dispatch.adjoints import find_slots, require_an_output, returns_floats
from retrograde.errors import SourceError
from retrograde.host_ad.code import declared
from retrograde.ir.core import Buffer, Entry, Function, Value, clone_region, substitute, used_in
from retrograde.ir.launch import AXES, Launch
from retrograde.ir.types import (
    BF16,
    F16,
    F64,
    POINTER,
    CType,
    PointerType,
    Scalar,
    Signature,
    is_vector,
    leaves,
    scalars_in,
    sole_scalar,
)
from retrograde.plan.request import Request, Usage

_BUILT_INS = [f"{what}.{axis}" for what in ("gridDim", "blockDim", "blockIdx", "threadIdx") for axis in AXES]


class Member(NamedTuple):
    """An argument of the launch, as a member of the exported `Arguments`."""

    name: str
    label: str  # as the source spells it
    type: Scalar
    holds: CType | None  # its declared type, or that of its elements
    adjoint: str  # its adjoint's member, if it has one

    @property
    def is_array(self) -> bool:
        return self.type is POINTER


def members_of(signature: Signature, arguments: Sequence[Value], named: Sequence[int]) -> list[Member]:
    names, labelled = Names(["Arguments"]), declared(signature, arguments)
    own = [names.new(label) for label, _ in labelled]
    return [
        Member(own[at], label, arguments[at].type, holds, names.new(f"d_{own[at]}") if at in named else "")
        for at, (label, holds) in enumerate(labelled)
    ]


class Perturbed(NamedTuple):
    launch: Launch
    named: tuple[int, ...]  # with each integer's perturbation in its place
    added: dict[int, tuple[int, Scalar]]  # see `perturb_integers`


class Subject:
    """A kernel's arguments are its leaves, its variables, and a perturbation for each integer among `perturbed`.

    Any other function runs on the calling thread. Its result's address follows, and then the built-ins that it reads.
    """

    def __init__(
        self, signature: Signature, launch: Launch, named: Iterable[int], perturbed: Sequence[int] = ()
    ) -> None:
        self.signature, self.span, self.is_kernel = signature, launch.function.span, signature.kind == "kernel"
        self._launch, self.usage = launch, usage_of(launch)
        self._given = {at: twin for twin, at in enumerate(perturbed, len(launch.arguments))}
        launch.params.extend(Value(F64, f"{launch.arguments[at].name}_real") for at in perturbed)
        self.named = tuple(named)
        self.integers = [at for at in self.named if at not in self.usage.floats and _is_integer(launch.arguments[at])]
        if self.integers:
            self._drop_idle_integers()

        self.members = members_of(signature, launch.arguments, self.named)
        halves = [at for at in self.named if scalars_in(self.members[at].holds) & {F16, BF16}]
        self.converted = {*self.integers, *halves}

    @staticmethod
    def of(entry: Entry, named: Iterable[int] = ()) -> Subject:
        launch = as_launch(entry)
        if entry.signature.kind != "kernel":
            _take_built_ins(launch, entry.signature)
        return Subject(entry.signature, launch, named)

    def naming(self, named: Iterable[int], perturbed: Sequence[int] = ()) -> Subject:
        return Subject(self.signature, self.launch(), sorted(named), perturbed)

    def launch(self) -> Launch:
        """Fresh IR, which the caller may change."""
        function, copies = self._launch.function, dict[Value, Value]()
        body = clone_region(function.body, copies)
        for original, copy in copies.items():
            copy.serial = original.serial  # it orders terms, and the kernels are to be those that Python runs
        return Launch(Function(function.name, body, function.span))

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


def _take_built_ins(launch: Launch, signature: Signature) -> None:
    if launch.shared or cooperates(launch.threads):
        cause = f"'{signature.name}' works with other threads, so one thread cannot differentiate it alone"
        raise SourceError(launch.function.span, cause, "Differentiate the kernel that calls it.")
    if isinstance(result := launch.params[-1], Buffer) and signature.result:
        result.element = sole_scalar(signature.result)
    used = set(used_in(launch.body.ops))
    built_ins = [*launch.grid, *launch.block, *launch.block_index, *launch.thread_index]
    taken = {value: Value(value.type, name) for value, name in zip(built_ins, _BUILT_INS, strict=True)}
    substitute(launch.body, taken)
    launch.params.extend(taken[value] for value in built_ins if value in used)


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
    if returns_floats(signature):
        named += (len(declared(signature)),)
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
        is_extent = is_vector(owner.type) and not isinstance(leaf.type, PointerType)
        if owner in parameters and not is_extent and (counts or position in usage.floats):
            named.append(position)
    _warn_of_inputs_left_out(signature, usage, names, named)
    if any(scalar.is_float or scalar.is_integer for scalar in scalars_in(signature.result)):
        named.append(len(owners) + len(signature.variables))
    elif usage.written.isdisjoint(named):
        require_an_output(signature, [], usage)
    return Choice([parameter.name for parameter in parameters], tuple(named))

"""A host function to export: which of its arguments the run follows, and the gradient that each kernel needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from retrograde.aot.influence import influenced
from retrograde.aot.integers import perturb_values
from retrograde.aot.subject import Subject
from retrograde.compiler.passes.normalise import inlined
from retrograde.errors import SourceError
from retrograde.host_ad.code import INTEGERS, floats_among
from retrograde.ir.core import Entry, Function, Value, const
from retrograde.ir.hosts import HostEntry, KernelLaunch
from retrograde.ir.ops import Apply, Store
from retrograde.ir.types import F64, CType, Parameter, PointerType, Scalar, Signature, scalars_in, sole_scalar

_ONLY_FLOATS = "Name only the floating-point parameters."


def contents(signature: Signature) -> list[CType | None]:
    """The type of each argument, or of what it points to."""
    types = [leaf.type.pointee if isinstance(leaf.type, PointerType) else leaf.type for leaf in signature.leaves()]
    return [*types, *(variable.type for variable in signature.variables)]


class HostSubject:
    """The run takes the leaves, then the perturbation of each of `perturbed` (see integers.py), then the variables."""

    def __init__(self, lower: Callable[[], Entry], named: Sequence[int]) -> None:
        self._lower, self._spare = lower, defaultdict[int, list[Entry]](list)
        entry = self._fresh()
        self.signature, self.span, self.types = entry.signature, entry.function.span, contents(entry.signature)
        self.body = inlined(entry.function, forward_mode=False)
        self.arguments = [*self.body.params, *entry.variables]
        self.launches = self.body.find(KernelLaunch)
        self._plain = [Subject(partial(self._kernel, number, ()), ()) for number in range(len(entry.kernels))]
        self._leaves = self.signature.leaves()

        named = [at for at in named if at < len(self._leaves)]
        for at in (at for at in named if not self.types[at]):
            cause = f"what '{self._leaves[at].path}' points to has no type, so its adjoint cannot be added to"
            raise SourceError(self.span, cause, "Give it a type, or name only the other parameters.")
        floats = [at for at in named if floats_among(scalars_in(self.types[at]))]
        self.perturbed = [at for at in named if at not in floats and isinstance(self._leaves[at].type, Scalar)]
        arrays = [at for at in named if at not in floats and at not in self.perturbed]
        followed = self._integer_arrays(arrays)
        self.named = sorted([*floats, *followed, *self.perturbed])

        counted = self._from_integers(self.arguments[at] for at in followed)
        self.integers = [self._integer_positions(number, counted, INTEGERS) for number in range(len(self._plain))]
        stand_ins = self._perturb(arrays)
        self.kernels = self._kernel_subjects(stand_ins, [self.arguments[at] for at in (*floats, *followed)])
        kernels = [self._kernel(number, positions) for number, positions in enumerate(stand_ins)]
        self.entry = HostEntry(
            self.signature, Function(entry.function.name, self.body, self.span), entry.variables, kernels
        )

    def _fresh(self) -> HostEntry:
        entry = self._lower()
        return (
            entry if isinstance(entry, HostEntry) else HostEntry(entry.signature, entry.function, entry.variables, ())
        )

    def _kernel(self, number: int, perturbed: Sequence[int]) -> Entry:
        """With a parameter more, which it does not use, for each integer that is perturbed."""
        if not self._spare[number]:  # lowering one kernel lowers them all
            for other, kernel in enumerate(self._fresh().kernels):
                self._spare[other].append(kernel)
        entry = self._spare[number].pop()
        added = tuple(Parameter(f"{entry.signature.leaves()[at].path}_real", F64) for at in perturbed)
        entry.signature = entry.signature._replace(parameters=entry.signature.parameters + added)
        entry.function.body.params += [Value(F64, parameter.name) for parameter in added]
        return entry

    def _reached(self, number: int, values: Collection[Value]) -> set[int]:
        own = (op for op in self.launches if op.number == number)
        return {at for op in own for at, value in enumerate(op.arguments) if value in values}

    def _from_integers(self, sources: Iterable[Value]) -> set[Value]:
        return influenced(self.body, sources, [each.usage for each in self._plain], lambda type: type.is_integer)

    def _integer_positions(self, number: int, counted: set[Value], types: Collection[Scalar]) -> set[int]:
        """A kernel's arrays of these types that are among `counted`."""
        subject = self._plain[number]
        held = contents(subject.signature)
        return {
            at
            for at in self._reached(number, counted)
            if subject.members[at].is_array and sole_scalar(held[at]) in types
        }

    def _busy(self, number: int, positions: set[int]) -> set[int]:
        """Those of a kernel's integers that do more than count and index."""
        named = sorted(positions | _with_floats(self._plain[number]))
        return set(Subject(partial(self._kernel, number, ()), named).integers) if positions else set()

    def _matters(self, sources: Sequence[Value], outputs: Sequence[Value]) -> bool:
        """Whether integers in this memory can reach a float, an array among `outputs`, or the result."""
        counted, reaching = self._from_integers(sources), self._from_integers([*sources, *outputs])
        numbers = {value for value in counted if value.type.is_integer}
        if any(op.result.type.is_float and not numbers.isdisjoint(op.operands) for op in self.body.find(Apply)):
            return True
        every = [type for type in Scalar if type.is_integer]
        for number in range(len(self._plain)):
            own = self._integer_positions(number, counted, every) | self._reached(number, numbers)
            if own & self._busy(number, own | self._integer_positions(number, reaching, every)):
                return True
        return not counted.isdisjoint([*outputs, *self.body.yields])

    def _integer_arrays(self, arrays: Sequence[int]) -> list[int]:
        """Most only hold indices, and their adjoints stay as they are."""
        followed = []
        for at in arrays:
            own, others = self.arguments[at], [self.arguments[other] for other in arrays if other != at]
            if self._matters([own], others) or own in self._from_integers(others):
                if sole_scalar(self.types[at]) not in INTEGERS:
                    cause = f"'{self._leaves[at].path}' must hold int or long to be differentiated by a host function"
                    raise SourceError(self.span, cause, _ONLY_FLOATS)
                followed.append(at)
        return followed

    def _perturb(self, arrays: Sequence[int]) -> list[list[int]]:
        """Gives, for each kernel, the positions of the integers whose perturbations its launches now pass too."""
        known = perturb_values(self.body, [self.arguments[at] for at in self.perturbed])
        for op in self.body.find(Store):
            if op.value in known and self._matters(op.operands[:1], [self.arguments[at] for at in arrays]):
                raise SourceError(op.span, "a named integer is stored here, and its derivative cannot be", _ONLY_FLOATS)
        self.body.params += [known[self.arguments[at]] for at in self.perturbed]
        self.body.yields += [known[value] for value in self.body.yields if value in known]
        found = []
        for number, subject in enumerate(self._plain):
            scalars, end = self._reached(number, known), len(subject.signature.leaves())
            found.append(sorted(scalars & self._busy(number, scalars | self.integers[number])))
            for launch in (op for op in self.launches if op.number == number):
                launch.operands[7 + end : 7 + end] = [
                    known.get(launch.arguments[at], const(F64, 0)) for at in found[-1]
                ]
        return found

    def _kernel_subjects(self, stand_ins: Sequence[Sequence[int]], named: Sequence[Value]) -> list[Subject]:
        lowers = [partial(self._kernel, number, positions) for number, positions in enumerate(stand_ins)]
        extended = [Subject(lower, ()) for lower in lowers]
        sources = [*named, *self.body.params[len(self._leaves) :]]
        varied = influenced(self.body, sources, [each.usage for each in extended], lambda type: type.is_float)
        subjects = []
        for number, (lower, positions) in enumerate(zip(lowers, stand_ins, strict=True)):
            end = len(self._plain[number].signature.leaves())
            self.integers[number] = {at + len(positions) * (at >= end) for at in self.integers[number]}
            chosen = (self._reached(number, varied) & _with_floats(extended[number])) | self.integers[number]
            subjects.append(Subject(lower, sorted(chosen), {at: end + place for place, at in enumerate(positions)}))
        return subjects


def _with_floats(subject: Subject) -> set[int]:
    """The arguments that the run may name for their floats."""
    held = enumerate(contents(subject.signature))
    return {at for at, ctype in held if floats_among(scalars_in(ctype))} | subject.usage.floats

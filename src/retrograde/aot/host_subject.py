"""A host function to export: which of its arguments the run follows, and the gradient that each kernel needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from retrograde.aot.influence import flows_within, influenced
from retrograde.aot.integers import perturb_values
from retrograde.aot.subject import Member, Subject, members_of
from retrograde.errors import SourceError
from retrograde.host_ad.code import INTEGERS
from retrograde.host_ad.pipeline import inline_host
from retrograde.ir.core import Entry, Value, const
from retrograde.ir.hosts import HostEntry, KernelLaunch
from retrograde.ir.ops import Apply, Store
from retrograde.ir.types import F64, Scalar, scalars_in, sole_scalar

_ONLY_FLOATS = "Name only the floating-point parameters."


class HostSubject:
    """The run takes the leaves, the variables, and then the perturbation of each of `perturbed` (see integers.py)."""

    def __init__(self, entry: Entry, named: Sequence[int]) -> None:
        self.signature, self.function = entry.signature, inline_host(entry)
        self.body, self.arguments = self.function.body, list(self.function.body.params)
        self.launches = self.body.find(KernelLaunch)
        self._plain = list(map(Subject.of, entry.kernels)) if isinstance(entry, HostEntry) else []
        self._flows = [flows_within(each.launch()) for each in self._plain]
        self._members = members = members_of(self.signature, self.arguments, ())

        named = [at for at in named if at < len(self.signature.leaves())]
        for at in (at for at in named if not members[at].holds):
            cause = f"what '{members[at].label}' points to has no type, so its adjoint cannot be added to"
            raise SourceError(self.function.span, cause, "Give it a type, or name only the other parameters.")
        floats = [at for at in named if _has_floats(members[at])]
        self.perturbed = [at for at in named if at not in floats and not members[at].is_array]
        arrays = [at for at in named if at not in floats and members[at].is_array]
        followed = self._integer_arrays(arrays)
        self.members = members_of(self.signature, self.arguments, [*floats, *followed, *self.perturbed])

        counted = self._from_integers(self.arguments[at] for at in followed)
        self.integers = [self._integer_positions(number, counted, INTEGERS) for number in range(len(self._plain))]
        passed = self._perturb(arrays)
        sources = [*(self.arguments[at] for at in (*floats, *followed)), *self.body.params[len(members) :]]
        # The run takes all that a launch writes to vary, if anything that it reads does.
        everything = [dict.fromkeys(each.usage.written, range(len(each.members))) for each in self._plain]
        varied = influenced(self.body, sources, everything, lambda type: type.is_float)
        self.kernels = []
        for number, (plain, positions) in enumerate(zip(self._plain, passed, strict=True)):
            passive = set(range(len(plain.members))) - _with_floats(plain)
            self.kernels.append(
                plain.naming(self._reached(number, varied) - passive | self.integers[number], positions)
            )

    def _reached(self, number: int, values: Collection[Value]) -> set[int]:
        own = (op for op in self.launches if op.number == number)
        return {at for op in own for at, value in enumerate(op.arguments) if value in values}

    def _from_integers(self, sources: Iterable[Value]) -> set[Value]:
        return influenced(self.body, sources, self._flows, lambda type: type.is_integer)

    def _integer_positions(self, number: int, counted: set[Value], types: Collection[Scalar]) -> set[int]:
        """A kernel's arrays of these types that are among `counted`."""
        members, reached = self._plain[number].members, self._reached(number, counted)
        return {at for at in reached if members[at].is_array and sole_scalar(members[at].holds) in types}

    def _busy(self, number: int, positions: set[int]) -> set[int]:
        """Those of a kernel's integers that do more than count and index."""
        plain = self._plain[number]
        return set(plain.naming(positions | _with_floats(plain)).integers) if positions else set()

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
                if sole_scalar(self._members[at].holds) not in INTEGERS:
                    cause = f"'{self._members[at].label}' must hold int or long to be differentiated by a host function"
                    raise SourceError(self.function.span, cause, _ONLY_FLOATS)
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
        for number, integers in enumerate(self.integers):
            scalars = self._reached(number, known)
            found.append(sorted(scalars & self._busy(number, scalars | integers)))
            for launch in (op for op in self.launches if op.number == number):
                launch.operands += [known.get(launch.arguments[at], const(F64, 0)) for at in found[-1]]
        return found


def _has_floats(member: Member) -> bool:
    return any(scalar.is_float for scalar in scalars_in(member.holds))


def _with_floats(subject: Subject) -> set[int]:
    """The arguments that the run may name for their floats."""
    return {at for at, member in enumerate(subject.members) if _has_floats(member)} | subject.usage.floats

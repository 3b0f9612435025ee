"""Gradients of calls such as `f(x, x)`, in which a written array is passed for several parameters.

Those parameters become one, which the function both reads and writes. All but one of them are then passed null.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from retrograde.dispatch.arguments import Arguments
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.instances import Instance, Rehearsal, Run
from retrograde.errors import ArgumentError
from retrograde.ir.types import PointerType, sole_scalar
from retrograde.plan.guards import Guards
from retrograde.plan.plan import LaunchShape
from retrograde.plan.request import Request
from retrograde.runtime.arrays.views import view
from retrograde.runtime.memo import Memo

if TYPE_CHECKING:
    from retrograde.ir.core import Entry

Groups = tuple[tuple[int, ...], ...]  # the positions of the arguments that are one array; the first stands for all


def find_groups(instance: Instance, call: Arguments) -> Groups:
    """Any other overlap with a written array is left to be refused."""
    function, values, sizes = instance.function, call.values, call.sizes
    if len({values[at] for at in function.pointers}) == len(function.pointers):
        return ()
    types = dict(function.signature.parameters)
    alike: dict[object, list[int]] = {}
    for at in function.pointers:
        pointer = types.get(function.labels[at])
        if sizes[at] and isinstance(pointer, PointerType) and (scalar := sole_scalar(pointer.pointee)):
            alike.setdefault((values[at], sizes[at], scalar), []).append(at)
    return tuple(
        tuple(sorted(group, key=lambda at: (at not in instance.named, at not in instance.usage.loaded)))
        for group in alike.values()
        if len(group) > 1 and not instance.usage.written.isdisjoint(group)
    )


class _Joined(Instantiation):
    def __init__(self, original: Instantiation, groups: Groups) -> None:
        self.original, self.groups = original, groups
        super().__init__(original.library, original.name, ("in place", groups))

    def lower(self) -> Entry:
        from retrograde.compiler.passes.join import join_parameters

        return join_parameters(self.original.lower(), self.groups)


class InPlace:
    """Stands for `original` in the calls that have these groups."""

    def __init__(self, original: Instance, groups: Groups) -> None:
        self.original, self.groups, self.labels = original, groups, original.function.labels
        self.kept = {self.labels[at]: self.labels[group[0]] for group in groups for at in group[1:]}
        names = frozenset(original.parameters) - self.kept.keys()
        options, limit = original.variants.options, original.variants.limit
        self.joined = Instance(_Joined(original.function, groups), names, options, limit)
        self.safe: Memo[bool] = Memo(256)

    def execute(self, shape: LaunchShape, call: Arguments, adjoints: Sequence[Any]) -> None:
        self.require_no_race(shape, call)
        self.joined.execute(shape, self.without_repeats(call), self.join_adjoints(adjoints))

    def call(self, call: Arguments, adjoints: Sequence[Any]) -> Any:
        return self.joined.call(self.without_repeats(call), self.join_adjoints(adjoints))

    def pullback(
        self, shape: LaunchShape, call: Arguments, seeds: Mapping[str, Any], run: Run | None = None
    ) -> dict[str, Any]:
        original = self.original
        self.require_no_race(shape, call)
        seeded = original.bind_seeds(call, seeds)
        returned = original.usage.loaded.intersection(original.named)
        for group in self.groups:
            for what, positions in ("gradient", returned), ("seed", seeded):
                if len(several := [at for at in group if at in positions]) > 1:
                    raise self.refusal(several, f"one array cannot have a {what} for each: use execute_kernel")
        given = {self.kept.get(name, name): seed for name, seed in seeds.items() if seed is not None}
        gradients = self.joined.pullback(shape, self.without_repeats(call), given, run)
        unread = {self.labels[group[0]] for group in self.groups if group[0] not in returned}
        return {name: gradient for name, gradient in gradients.items() if name not in unread}

    def rehearse(self, shape: LaunchShape, call: Arguments, profile: bool) -> Rehearsal:
        self.require_no_race(shape, call)
        return self.joined.rehearse(shape, self.without_repeats(call), profile)

    def refusal(self, positions: Sequence[int], cause: str) -> ArgumentError:
        first, second = (self.labels[at] for at in sorted(positions[:2]))
        return ArgumentError(f"'{first}' overlaps '{second}' exactly, and {cause}")

    def without_repeats(self, call: Arguments) -> Arguments:
        for group in self.groups:
            for at in group[1:]:
                call.values[at], call.sizes[at], call.arrays[at] = 0, 0, None
        return call

    def join_adjoints(self, adjoints: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.original.parameters, adjoints, strict=True))
        for name in given.keys() & self.kept.keys():
            own, kept = view(given[name]), view(given[self.kept[name]])
            if not own or not kept or any(getattr(own, a) != getattr(kept, a) for a in ("address", "nbytes", "dtype")):
                positions = [self.labels.index(each) for each in (name, self.kept[name])]
                raise self.refusal(positions, "one array has one adjoint: pass the same for both")
        return [given[name] for name in self.joined.parameters]

    def require_no_race(self, shape: LaunchShape, call: Arguments) -> None:
        """A stencil in place has no one result, and so no gradient."""
        (grid, block, shared), function = shape, self.original.function
        key = (grid, block, *(call.values[at] for at in function.integers), *call.sizes)
        if 0 in grid or key in self.safe:
            return
        inputs = [*grid, *block, shared, *call.values]
        request = Request(
            tuple(sorted(self.joined.usage.written)),
            null=tuple(at for at in function.pointers if not call.values[at]),
            block=block,
        )
        for group in self.groups:
            owned = self.guards(request, group[0], inputs, call.sizes)
            if owned is None or not all(owned.answer(inputs, call.sizes)):
                cause = "one thread may write an element that another uses: to differentiate, pass them apart"
                raise self.refusal(group, cause)
        self.safe.keep(key, True)

    def guards(self, request: Request, at: int, inputs: Sequence[float], sizes: Sequence[int]) -> Guards | None:
        def build(entry: Entry) -> Guards | None:
            from retrograde.compiler.exclusive import exclusive_when

            return exclusive_when(entry, request, at, inputs, sizes)

        return self.joined.function.cached(("exclusive", at, request.null, request.block), build)

"""Forward mode for a host function: another host function, which can be run, or differentiated in reverse."""

from __future__ import annotations

from typing import TYPE_CHECKING

from retrograde.dispatch.adjoints import find_slots
from retrograde.dispatch.functions import Instantiation
from retrograde.dispatch.tangents import TangentFunction, with_tangents
from retrograde.ir.types import PointerType, is_untyped, leaves

if TYPE_CHECKING:
    from retrograde.ir.core import Entry


class TangentProgram(Instantiation):
    """As `TangentFunction`. It has no scratch: the run gives a twin to any other memory that needs one."""

    scratch: tuple[str, ...] = ()

    def __init__(self, primal: Instantiation, names: frozenset[str] | None) -> None:
        self.primal, signature = primal, primal.signature
        types = [leaf.type for leaf in signature.leaves()]
        untyped = frozenset(
            at for at, one in enumerate(types) if isinstance(one, PointerType) and is_untyped(one.pointee)
        )
        self.slots = find_slots(signature, names, untyped)
        self.named = tuple(dict.fromkeys(slot.parameter for slot in self.slots))
        flat = [parameter.name for parameter in signature.parameters for _ in leaves(parameter.type)]
        self.primal_of = [at for at, name in enumerate(flat) if name in self.named]
        self.positions = tuple(position for slot in self.slots for position in slot.positions)
        super().__init__(primal.library, primal.name, ("program tangents", primal.digest, self.positions))

    def lower(self) -> Entry:
        from retrograde.host_ad.pushing import push_program
        from retrograde.ir.hosts import HostEntry

        entry = self.primal.lower()
        if not isinstance(entry, HostEntry):
            entry = HostEntry(entry.signature._replace(is_program=True), entry.function, entry.variables, [])
        push_program(entry, self.primal, self.primal_of, self.positions)
        entry.signature = with_tangents(entry.signature, self.named)
        return entry


def tangent_of(primal: Instantiation, names: frozenset[str] | None) -> TangentFunction | TangentProgram:
    return TangentProgram(primal, names) if primal.signature.is_program else TangentFunction(primal, names)

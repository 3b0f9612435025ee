"""The function that computes both another's outputs and their tangents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from retrograde.dispatch.adjoints import find_slots, require_an_output
from retrograde.dispatch.functions import Instantiation
from retrograde.ir.types import Parameter, Signature, leaves

if TYPE_CHECKING:
    from retrograde.ir.core import Entry


def with_tangents(signature: Signature, names: Sequence[str]) -> Signature:
    types = dict(signature.parameters)
    prefix = next("d" * n + "_" for n in range(1, 99) if not any("d" * n + "_" + name in types for name in types))
    return signature._replace(parameters=(*signature.parameters, *(Parameter(prefix + n, types[n]) for n in names)))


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
        entry.signature = with_tangents(entry.signature, (*self.named, *self.scratch))
        named, variables = [position for slot in self.slots for position in slot.positions], len(entry.variables)
        entry.in_forward_mode = True
        entry.rewrites.append(lambda launch: add_tangents(launch, self.primal_of, named, variables))
        return entry

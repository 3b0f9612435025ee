"""Keeps the pair of a body with itself out of an all-pairs gradient.

The two terms of `x[i] - x[i]` cancel exactly, but near a singularity they can be so large that adding them would
swallow all the others.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from retrograde.analysis.affine import Polynomial, Polynomials
from retrograde.analysis.flow import Places, written_by
from retrograde.analysis.uniformity import BLOCK, Uniformity
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value, defined_in, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, If, Load, Loop, Store
from retrograde.ir.types import I32, I64


class _Element(NamedTuple):
    """An element of one of the caller's arrays, as it was before the launch."""

    array: Buffer
    at: Polynomial
    through_tile: bool = False


def mask_self_differences(launch: Launch) -> None:
    """Writes `x[j] - x[i]` as `only_if(j != i, x[j] - x[i])`, which has the same value, and no slope where j is i."""
    if not launch.body.find(Loop):
        return
    origins = _Origins(launch)
    for b, op in rebuild(launch.body):
        is_difference = isinstance(op, Apply) and op.function == "sub" and op.result.type.is_float
        first, second = map(origins.of, op.operands) if is_difference else (None, None)
        if isinstance(op, Apply) and first and second and first.array is second.array:
            own, other = set(first.at.atoms), set(second.at.atoms)
            if own - other and other - own:
                difference = b.add(op.clone({})).result
                distinct = _differ(b, first.at, second.at)
                if first.through_tile or second.through_tile:  # should that thread not have filled its slot
                    distinct = b.apply("or", distinct, b.apply("ne", difference, 0))
                op.function, op.operands, op.pinned = "only_if", [distinct, difference], False
        b.add(op)


def unmask(forward: Region, backward: Region) -> None:
    """Once the way back is written, the masks have done their work."""
    masks = {op.result: op.operands[1] for op in forward.find(Apply) if op.function == "only_if"}
    substitute(forward, masks)
    substitute(backward, masks)


def _differ(b: Builder, first: Polynomial, second: Polynomial) -> Value:
    gap = first - second
    scale = math.gcd(*gap.terms.values())  # so that a body's x, y and z share one test
    type = I64 if any(atom.type.size > I32.size for atom in gap.atoms) else I32
    sides = [Polynomial({atoms: sign * f // scale for atoms, f in gap if sign * f > 0}) for sign in (1, -1)]
    return b.apply("ne", *(side.build(b, type) for side in sides))


class _Origins:
    def __init__(self, launch: Launch) -> None:
        self.thread = launch.thread_index[0]
        self.places, self.polynomials = Places(launch.body), Polynomials()
        self.uniformity = Uniformity(launch.blocks)
        self.writes: dict[Buffer, list[Op]] = defaultdict(list)
        for op in launch.body.walk():
            for buffer in written_by(op):
                self.writes[buffer].append(op)

    def of(self, value: Value) -> _Element | None:
        load = value.op
        if not isinstance(load, Load):
            return None
        if load.buffer.space is Space.SHARED:
            return self.through_tile(load)
        order, loop = self.places.order, self.places.outermost(load)
        untouched = all(
            order[op] > order[load] and self.places.outermost(op) is not loop for op in self.writes[load.buffer][:1]
        )
        return _Element(load.buffer, self.polynomials.of(load.index)) if untouched else None

    def through_tile(self, load: Load) -> _Element | None:
        """Where each thread `t` fills `tile[s * t + c]` from an array, the element that a load of the tile gets."""
        wanted, found = self.polynomials.of(load.index), []
        for store in self.writes[load.buffer]:
            place = self.polynomials.of(store.index) if isinstance(store, Store) else Polynomial()
            stride = place.terms.get((self.thread,), 0)
            if not isinstance(store, Store) or stride <= 0 or place.atoms != [self.thread]:
                return None
            distance = wanted - place.constant
            if all(factor % stride == 0 for _, factor in distance):
                found.append((store, Polynomial({atoms: factor // stride for atoms, factor in distance})))
        if len(found) != 1 or self.places.order[found[0][0]] > self.places.order[load]:
            return None
        store, filler = found[0]
        source = self.of(_unpadded(store.value))
        # The tile's index must mean the same at the load: nothing in it may come from a region that has ended.
        ended = [
            outer for outer, region in self.places.around[store] if (outer, region) not in self.places.around[load]
        ]
        hidden = defined_in(ended) | (defined_in([store.value.op]) if isinstance(store.value.op, If) else set())
        if not source or source.through_tile or not hidden.isdisjoint(source.at.atoms):
            return None
        if any(atom is not self.thread and self.uniformity.of(atom) < BLOCK for atom in source.at.atoms):
            return None
        return _Element(source.array, source.at.replaced(self.thread, filler), through_tile=True)


def _unpadded(value: Value) -> Value:
    """The load in `inside ? x[i] : 0`."""
    arms = [arm.yields[value.op.results.index(value)] for arm in value.op.regions] if isinstance(value.op, If) else []
    loaded = [arm for arm in arms if not isinstance(arm, Const)]
    return loaded[0] if len(loaded) == 1 else value

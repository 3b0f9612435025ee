"""Adjoints of values, with zeros kept symbolic, and the memory that holds the adjoints of arrays."""

from __future__ import annotations

from typing import NamedTuple

from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Buffer, Const, Space, Value
from retrograde.ir.ops import applied
from retrograde.ir.types import BOOL, Scalar, computed_as


class Adjoint(NamedTuple):
    """`value` where `alive` holds, and exactly zero elsewhere.

    A value that only an untaken branch uses has a dead adjoint. What is computed from that may be NaN, which is
    harmless as long as it is masked before it meets a live one. `masked` says that `value` is already zero there.
    """

    value: Value
    alive: Value = TRUE
    masked: bool = True

    @staticmethod
    def of(b: Builder, value: Value, surely_alive: bool) -> Adjoint:
        """For an adjoint that came through memory or a merge, where being zero is all that shows that it is dead."""
        return Adjoint(value, TRUE if surely_alive else b.apply("alive", value, type=BOOL))

    def read(self, b: Builder) -> Value:
        return self.value if self.masked or self.alive is TRUE else b.apply("select", self.alive, self.value, 0)

    def plus(self, b: Builder, other: Adjoint) -> Adjoint:
        if self.alive is other.alive:
            return Adjoint(b.apply("add", self.value, other.value), self.alive, self.masked and other.masked)
        total, both = b.apply("add", self.read(b), other.read(b)), (self.alive, other.alive)
        if TRUE in both or all(applied(alive, "alive") for alive in both):  # one test then serves for two
            return Adjoint.of(b, total, surely_alive=TRUE in both)
        return Adjoint(total, b.apply("or", *both))


class Adjoints:
    """The adjoint so far of each value. One that is absent is zero."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self.of: dict[Value, Adjoint] = {}

    def add(self, value: Value, adjoint: Adjoint) -> None:
        earlier = self.of.get(value)
        self.of[value] = earlier.plus(self.b, adjoint) if earlier else adjoint

    def take(self, value: Value) -> Adjoint | None:
        adjoint = self.of.pop(value, None)
        if adjoint and value.name and not adjoint.value.name and not isinstance(adjoint.value, Const):
            adjoint.value.name = f"d_{value.name}"
        return adjoint


class ShadowBuffer(Buffer):
    """The adjoints of the floats of one type in `primal`, at the same indices. Those of 16-bit floats are floats."""

    def __init__(self, primal: Buffer, type: Scalar) -> None:
        element = computed_as(type)
        self.scale = element.size // type.size
        size = primal.size and primal.size * self.scale
        super().__init__(f"d_{primal.name}", primal.space, element, size, alignment=primal.alignment * self.scale)
        self.primal, self.stored_as = primal, type
        self.restrict = primal.space is Space.GLOBAL


class Shadows(dict[tuple[Buffer, Scalar], ShadowBuffer]):
    def __missing__(self, contents: tuple[Buffer, Scalar]) -> ShadowBuffer:
        return self.setdefault(contents, ShadowBuffer(*contents))

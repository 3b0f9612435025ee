"""Upper bounds, which the host can compute, on how often loops run."""

from __future__ import annotations

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import ranges_of
from retrograde.compiler.context import Context
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Loop, applied
from retrograde.ir.types import I64

_TRUSTED_LIMIT = 256  # a loop that may leave early is sized by its limit only up to this


class Bounds:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.context, self.host, self.uniform = context, context.host, context.oracle.uniform
        self.polynomials = Polynomials(lambda value: value in self.uniform)
        self.extents = dict(
            zip([*launch.block_index, *launch.thread_index], [*launch.grid, *launch.block], strict=True)
        )
        self.loops = {loop.counter: loop for loop in launch.body.find(Loop)}

    def iterations(self, loop: Loop) -> Value | None:
        """Enough iterations for any thread, and not wastefully many."""
        limit = self.limit(loop)
        small = isinstance(limit, Const) and limit.value <= _TRUSTED_LIMIT
        return limit if small or not loop.exits_early else None

    def limit(self, loop: Loop) -> Value | None:
        return self.upper(loop.count) if loop.bounded else None

    def upper(self, value: Value) -> Value | None:
        """A bound that is never negative, or None if data decide."""
        host = self.host
        if inner := applied(value, "cast"):
            source = inner[0].type
            if value.type.size < min(source.size, 4):
                return const(I64, value.type.highest)
            is_sum = applied(inner[0], "add", "sub", "mul")  # it may wrap and be cast back, so is judged with its cast
            if not is_sum and (value.type.is_signed or not self.may_be_negative(Polynomial.of(inner[0]))):
                return self.upper(inner[0]) if source.is_integer else None
        if operands := applied(value, "rem"):
            divisor = self.upper(operands[1]) if operands[1] in self.uniform else None
            return divisor and host.apply("max", host.apply("sub", divisor, 1), 0)
        if applied(value, "select") and (ranges := ranges_of(value))[0][1] is not value:
            return self.trips(*ranges[0])
        if choices := applied(value, "min"):
            known = [*filter(None, map(self.upper, choices))]
            small = [each for each in known if isinstance(each, Const) and each.value <= _TRUSTED_LIMIT]
            best = small or known  # a literal lets a tape stay in registers
            return host.apply("min", best[0], best[-1]) if best else None
        if value in self.uniform:
            return host.apply("max", self.exactly(value), 0)
        if operands := applied(value, "max", "select"):
            both = [self.upper(operand) for operand in operands[-2:]]
            return host.apply("max", both[0], both[1]) if both[0] and both[1] else None
        if (operands := applied(value, "div")) and isinstance(operands[1], Const) and operands[1].value > 0:
            dividend = self.upper(operands[0])
            return dividend and host.apply("div", dividend, int(operands[1].value))
        if operands := applied(value, "trips"):
            return self.trips(*operands)
        if value in self.extents or value in self.loops:
            count = self.exactly(self.extents[value]) if value in self.extents else self.limit(self.loops[value])
            return count and host.apply("max", host.apply("sub", count, 1), 0)
        polynomial = self.polynomials.of(value)
        return None if polynomial.atoms == [value] or self.may_wrap_up(value) else self.largest(polynomial)

    def may_wrap_up(self, value: Value) -> bool:
        """Whether an unsigned part of it may go below zero, and so be larger than its polynomial."""
        claims = self.polynomials.conditions(value)
        return any(not type.is_signed and self.may_be_negative(polynomial) for polynomial, type in claims)

    def may_be_negative(self, polynomial: Polynomial) -> bool:
        def is_natural(atom: Value) -> bool:
            known = not atom.type.is_signed or self.never_negative(atom)
            return known or self.context.oracle.holds(Builder().apply("le", 0, atom))

        return not all(factor > 0 and all(map(is_natural, atoms)) for atoms, factor in polynomial)

    def exactly(self, symbol: Value) -> Value:
        return self.host.cast(self.context.on_host(symbol), I64)

    def trips(self, start: Value, stop: Value, step: Value) -> Value | None:
        of, host = self.polynomials.of, self.host
        lengths = [*map(self.largest, self.alternatives(of(stop) - of(start), stop))]
        known = sorted(filter(None, lengths), key=lambda length: not isinstance(length, Const))
        if not known:
            return None
        length = known[0]
        for other in () if isinstance(length, Const) else known[1:]:
            length = host.apply("min", length, other)
        return host.apply("trips", 0, length, host.apply("max", self.exactly(step), 1) if step in self.uniform else 1)

    def alternatives(self, length: Polynomial, stop: Value) -> list[Polynomial]:
        """Each is at least `length`, which `stop` is part of."""
        if self.may_wrap_up(stop):
            return []
        if not (extremum := length.lesser_of()):
            return [length]
        sides = applied(extremum, "min", "max") or []
        return [
            each
            for side in sides
            for each in self.alternatives(length.replaced(extremum, self.polynomials.of(side)), side)
        ]

    def largest(self, polynomial: Polynomial) -> Value | None:
        host = self.host
        total: Value = const(I64, 0)
        for atoms, factor in polynomial:
            moving = [atom for atom in atoms if atom not in self.uniform]
            if not all(map(self.never_negative, moving)):
                return None
            if factor < 0 and moving and len(moving) == len(atoms):
                continue
            term: Value | None = const(I64, factor)
            for atom in atoms:
                size = self.upper(atom) if atom in moving else self.exactly(atom)
                term = term and size and host.apply("mul", term, size)
            if term is None:
                return None
            total = host.apply("add", total, host.apply("max", term, 0) if moving else term)
        return host.apply("max", total, 0)

    def never_negative(self, atom: Value) -> bool:
        if atom in self.extents or atom in self.loops or applied(atom, "trips"):
            return True
        operands = applied(atom, "div", "rem")
        if not operands or not isinstance(operands[1], Const) or operands[1].value <= 0:
            return False
        dividend = self.polynomials.of(operands[0])
        return all(factor > 0 and all(map(self.never_negative, atoms)) for atoms, factor in dividend)

"""Where a float may have been copied from: through branches, loops, casts, shuffles, local arrays and shared tiles.

An origin and one integer name a value, slopes and all. Two floats with the same origin and integer are one function of
the launch's inputs. Two floats that are merely equal are not.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from itertools import islice, product
from typing import NamedTuple

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.analysis.flow import Places, breadth_first, merges, written_by
from retrograde.ir.core import AdjointOf, Buffer, Const, Op, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, Custom, Load, Loop, Shuffle, Store, applied
from retrograde.ir.types import BOOL, I32, I64, Scalar

_DEEPEST_FORMULA = 8
_MOST_FORMULAS = 8  # that a value may be a copy of
_LONGEST_HISTORY = 200  # longer ones are not followed, as that would take quadratic time


class Column(NamedTuple):
    """The elements `stride * row + offset` of an array, such as one member of each struct. The integer is `row`."""

    buffer: Buffer
    type: Scalar
    stride: int
    offset: int


class Fixed(NamedTuple):
    """An operand of a formula that is the same for all of a block's threads, at all times."""

    value: Value


class Derived(NamedTuple):
    """A function of origins that all have the same integer, such as `x[j] + dt * v[j]`."""

    function: str
    operands: tuple[Origin | Fixed, ...]


# A `Value` stands for itself. Its integer says which thread computed it, and in which iteration.
Origin = Column | Derived | Value


def uncast(value: Value) -> Value:
    """A conversion between floats has slope 1."""
    while (source := applied(value, "cast")) and source[0].type.is_float and value.type.is_float:
        value = source[0]
    return value


def as_choice(value: Value) -> list[Value] | None:
    """The condition and the two values of `c ? a : b`, or of `a * c`."""
    factors = applied(value, "mul") or []
    for factor, other in zip(factors, factors[::-1], strict=True):
        flag = factor
        while flag.type is not BOOL and (source := applied(flag, "cast")):
            flag = source[0]
        if flag.type is BOOL:
            return [flag, other, const(value.type, 0)]
    return applied(value, "select")


def orders(function: str, operands: list[Value]) -> list[list[Value]]:
    """The ways to write one call."""
    commutes = function in ("add", "mul", "fma", "fmaf")
    return [operands, [operands[1], operands[0], *operands[2:]]] if commutes else [operands]


def width_for(index: Polynomial, *accesses: Access) -> Scalar:
    """The type in which to compute a part of their indices."""
    large = any(len(atoms) > 1 or any(atom.type.size > I32.size for atom in atoms) for atoms, _ in index)
    return I64 if large and any(access.index.type.size > I32.size for access in accesses) else I32


class Provenance:
    def __init__(self, launch: Launch) -> None:
        self.places, self.polynomials = Places(launch.body), Polynomials()
        self.writes: dict[Buffer, list[Op]] = defaultdict(list)
        self.strides: dict[Buffer, int] = defaultdict(int)
        self.merged: dict[Value, list[Value]] = {}
        self.maker: dict[Value, Op] = {}  # of a loop's parameter too
        self.unruly: set[Buffer] = set()  # written by something other than a plain access
        self.survey(launch)
        self.column = functools.cache(self._column)
        self.writes_to = functools.cache(self._writes_to)
        self.end = functools.cache(lambda op: self.places.order[op.walk()[-1]])
        self.fixed: dict[Value, Value] = {value: value for value in (*launch.params, *launch.block_index)}
        self.find_fixed()
        self.sources = functools.cache(self._sources)
        self.history = functools.cache(self._history)
        self.originals = functools.cache(self._originals)
        self.common = functools.cache(self._common)
        self.parts = functools.cache(self._parts)

    def survey(self, launch: Launch) -> None:
        sizes: dict[Buffer, int] = {}
        for op in launch.body.walk():
            self.maker |= dict.fromkeys([*op.results, *(op.body.params if isinstance(op, Loop) else ())], op)
            if not isinstance(op, Custom):
                self.merged.update(merges(op))
            if isinstance(op, Access):
                factors = [factor for atoms, factor in self.polynomials.of(op.index) if atoms]
                mixed = sizes.setdefault(op.buffer, op.type.size) != op.type.size
                self.strides[op.buffer] = 1 if mixed else math.gcd(self.strides[op.buffer], *factors)
            for buffer in written_by(op):
                self.writes[buffer].append(op)
                if isinstance(buffer, AdjointOf):
                    self.unruly.add(buffer.primal)
                elif not isinstance(op, Access) or self.in_custom(op):
                    self.unruly.add(buffer)

    def find_fixed(self) -> None:
        """Gives each fixed value the first that is computed alike."""
        first: dict[object, Value] = {}
        for op in self.places.order:
            if isinstance(op, Apply) or (isinstance(op, Load) and self.reads_input(op)):
                operands = [self.as_fixed(value) for value in op.operands]
                if all(operands):
                    key = (op.function if isinstance(op, Apply) else "load", op.result.type, *operands)
                    self.fixed[op.result] = first.setdefault(key, op.result)

    def as_fixed(self, value: Value) -> Fixed | None:
        same = value if isinstance(value, Const | Buffer) else self.fixed.get(value)
        return Fixed(same) if same else None

    def position(self, value: Value) -> int:
        return self.places.order[self.maker[value]]

    def in_custom(self, op: Op) -> bool:
        """A custom derivative decides where the adjoints of what is within it go."""
        return any(isinstance(outer, Custom) for outer, _ in self.places.around[op])

    # Memory

    def _column(self, access: Access) -> Column:
        stride = self.strides[access.buffer] or 1
        return Column(access.buffer, access.type, stride, self.polynomials.of(access.index).constant % stride)

    def row(self, access: Access) -> Polynomial:
        stride = self.column(access).stride
        return Polynomial({atoms: factor // stride for atoms, factor in self.polynomials.of(access.index)})

    def _writes_to(self, column: Column) -> list[Op]:
        writes = self.writes[column.buffer]
        return [op for op in writes if not isinstance(op, Access) or self.column(op).offset == column.offset]

    def reads_input(self, load: Load) -> bool:
        """Whether it reads one of the caller's arrays as it was before the launch."""
        if load.buffer.space in (Space.SHARED, Space.LOCAL) or isinstance(load.buffer, AdjointOf):
            return False
        order, loop = self.places.order, self.places.outermost(load)
        writes = self.writes_to(self.column(load))
        return all(order[op] > order[load] and self.places.outermost(op) is not loop for op in writes[:1])

    def unchanged_between(self, first: Access, second: Access) -> bool:
        """Whether nothing writes to their column from one to the other. If another thread did, it would race."""
        order, loops = self.places.order, self.places.loops
        first, second = sorted((first, second), key=order.__getitem__)
        repeated = next((loop for loop in loops(second) if loop not in loops(first)), second)
        end = self.end(repeated)
        return not any(order[first] < order[op] <= end for op in self.writes_to(self.column(first)))

    def stores_read_by(self, load: Load) -> list[Store]:
        """Of a local array or a tile whose every write is known."""
        if load.buffer.space not in (Space.SHARED, Space.LOCAL) or load.buffer in self.unruly:
            return []
        last = self.end(self.places.outermost(load))
        stores = [op for op in self.writes_to(self.column(load)) if isinstance(op, Store) and op.type is load.type]
        return [op for op in stores if self.places.order[op] <= last]

    # Copies

    def _sources(self, value: Value) -> list[Value]:
        """What it may be a copy of, by one move."""
        op = value.op
        if isinstance(op, Load):
            return [store.value for store in self.stores_read_by(op)]
        if isinstance(op, Shuffle):
            return op.operands[1:2]
        if choice := as_choice(value):
            return choice[1:]
        return self.merged.get(value, []) if uncast(value) is value else [uncast(value)]

    def _history(self, value: Value) -> list[Value]:
        """Itself, and all that it may be a copy of."""
        found = list(islice(breadth_first([value], self.sources), _LONGEST_HISTORY + 1))
        return found if len(found) <= _LONGEST_HISTORY else []

    def _originals(self, value: Value) -> list[Value]:
        """Where its history starts, literals apart."""
        return [each for each in self.history(value) if not isinstance(each, Const) and not self.sources(each)]

    def origin_of(self, original: Value) -> Column | Value:
        op = original.op
        return self.column(op) if isinstance(op, Load) and self.reads_input(op) else original

    def _common(self, first: Value, second: Value, depth: int = 0) -> list[Origin]:
        """The origins that both may have."""
        ours, theirs = (dict.fromkeys(map(self.origin_of, self.originals(value))) for value in (first, second))
        found = [origin for origin in ours if origin in theirs and origin not in self.fixed]
        computed = [
            [each.op for each in origins if isinstance(each, Value) and isinstance(each.op, Apply)]
            for origins in (ours, theirs)
        ]
        if depth == _DEEPEST_FORMULA or max(map(len, computed)) > _MOST_FORMULAS:
            return [*found]
        pairs = [(a, b) for a, b in product(*computed) if not (a.result in found and b.result in found)]
        formulas = dict.fromkeys(formula for pair in pairs for formula in self.common_formulas(*pair, depth + 1))
        return [*found, *list(formulas)[:_MOST_FORMULAS]]

    def common_formulas(self, first: Apply, second: Apply, depth: int) -> list[Derived]:
        def choices(a: Value, b: Value) -> list[Origin | Fixed]:
            fixed = self.as_fixed(a)
            if fixed and fixed == self.as_fixed(b):
                return [fixed]
            return [*self.common(a, b, depth)] if a.type.is_float and b.type.is_float else []

        if first.function != second.function or len(first.operands) != len(second.operands):
            return []
        return [
            Derived(first.function, operands)
            for order in orders(second.function, second.operands)
            for operands in product(*map(choices, first.operands, order))
            if not all(isinstance(operand, Fixed) for operand in operands)
        ]

    def may_have(self, value: Value, origin: Origin) -> bool:
        return any(self.parts(original, origin) is not None for original in self.originals(value))

    def _parts(self, original: Value, origin: Origin) -> list[tuple[Value, Origin]] | None:
        """Which of its operands must have which origins, for it to have this one. None if it cannot."""
        op = original.op
        if not isinstance(origin, Derived):
            return [] if self.origin_of(original) == origin else None
        if not isinstance(op, Apply) or (op.function, len(op.operands)) != (origin.function, len(origin.operands)):
            return None
        for order in orders(op.function, op.operands):
            pairs = list(zip(order, origin.operands, strict=True))
            parts = [(value, wanted) for value, wanted in pairs if not isinstance(wanted, Fixed)]
            same_fixed = all(self.as_fixed(value) == wanted for value, wanted in pairs if isinstance(wanted, Fixed))
            if same_fixed and all(self.may_have(*part) for part in parts):
                return parts
        return None

    def needs(self, value: Value, origin: Origin) -> list[tuple[Value, Origin]]:
        """What decides, one step back, whether it has this origin."""
        if sources := self.sources(value):
            return [(source, origin) for source in sources if self.may_have(source, origin)]
        return self.parts(value, origin) or []

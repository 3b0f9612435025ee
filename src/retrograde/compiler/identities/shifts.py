"""Takes the slope off a shift that cancels, as a softmax's maximum does. Whatever found it then needs no reverse.

Suppose that the shift rose by a little. Each value after it would then be moved by a multiple of that, or scaled by the
exponential of one. If all that reaches an output stays as it is, the shift's adjoint is zero.

    m = max(x);  y[i] = exp(x[i] - m) / sum(exp(x - m));   ->   m = detach(max(x));  the same
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity, Node, walk_outside_custom
from retrograde.compiler.analysis.flow import Places, breadth_first, computed_from, merges, reachable
from retrograde.compiler.analysis.lanes import LaneSymmetry
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.context import Context
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Space, Value, region_of, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, Atomic, If, Load, Loop, Shuffle, Store, applied

_MOST_SHIFTS = 16
_MOST_BRANCHES = 3  # that are followed an arm at a time
_BASES = {"exp": "e", "exp2": "2", "exp10": "10", "log": "e", "log2": "2", "log10": "10"}


class _Response(NamedTuple):
    """Moved by `rate` times the rise, or scaled by `base` to that power."""

    rate: Fraction
    symbols: frozenset[Value] = frozenset()  # more factors of the rate, which are the same for the whole launch
    base: str = ""

    def times(self, number: Fraction | int) -> _Response:
        return self._replace(rate=self.rate * number) if self.rate * number else _STEADY


_STEADY = _Response(Fraction(0))


class _Uncancelled(Exception):
    pass


class _DependsOnBranch(Exception):
    """What this branch gives responds differently by the arm that a thread takes."""

    def __init__(self, branch: If) -> None:
        self.branch = branch


def cancel_shifts(launch: Launch, find_activity: Callable[[], Activity], context: Context) -> bool:
    """From the last to the first, as an earlier shift may be among the candidates of a later one."""
    body, order = launch.body, Places(launch.body).order
    places = {shift: order[shift.op] for op in walk_outside_custom(body) for shift in _subtracted_in(op) if shift.op}
    shifts = sorted(places, key=places.__getitem__, reverse=True)
    activity, cancelled = None, False
    for shift in shifts[:_MOST_SHIFTS]:
        activity = activity or find_activity()
        assert shift.op
        if shift in activity and _cancels(launch, shift, activity) and context.accepts("cancel shift", shift.op):
            b = Builder(span=shift.op.span)
            steady = b.apply("detach", shift, name=shift.name)
            substitute(body, {shift: steady})
            region = region_of(shift.op, body)
            region.ops.insert(region.ops.index(shift.op) + 1, *b.region.ops)
            activity, cancelled = None, True
    return cancelled


def _subtracted_in(op: Op) -> list[Value]:
    """From an exponent, whatever it is then multiplied by."""

    def factors(value: Value) -> Iterator[Value]:
        return breadth_first([value], lambda each: applied(each, "mul", "select", "cast", "fmaf", "fma") or ())

    if not isinstance(op, Apply) or rule_name(op.function) not in ("exp", "exp2", "exp10"):
        return []
    subtracted = [operands[-1] for each in factors(op.operands[0]) if (operands := applied(each, "sub", "neg"))]
    return [shift for each in subtracted for shift in (*(applied(each, "mul", "cast") or ()), each)]


def _cancels(launch: Launch, shift: Value, activity: Activity, taken: Mapping[If, Region] = {}) -> bool:
    """In a thread that has `taken` these arms."""
    rise = _Rise(launch, shift, activity, taken)
    try:
        rise.follow()
    except _Uncancelled:
        return False
    except _DependsOnBranch as split:
        arms = [arm for outer, arm in rise.places.around[rise.source] if outer is split.branch] or split.branch.regions
        return all(_cancels(launch, shift, activity, {**taken, split.branch: arm}) for arm in arms)
    return True


class _Rise:
    """A zero has no response of its own: it may be taken as scaled by anything."""

    def __init__(self, launch: Launch, shift: Value, activity: Activity, taken: Mapping[If, Region]) -> None:
        self.launch, self.shift, self.taken = launch, shift, taken
        start: list[Node] = [shift]
        self.after = reachable(start, lambda node: [each for each in activity.after[node] if each in activity])
        self.known: dict[Node, _Response] = {shift: _Response(Fraction(1))}
        self.doubts = False  # whether this pass met a value whose response is not yet known
        assert shift.op
        self.source, self.places = shift.op, Places(launch.body)
        self.around = [outer for outer, _ in self.places.around[shift.op]]

    @functools.cached_property
    def symmetry(self) -> LaneSymmetry:
        return LaneSymmetry(self.launch)

    def follow(self) -> None:
        """A first pass guesses the responses of what loops carry and arrays hold, and a second one checks them."""
        for _ in range(3):
            before, self.doubts = dict(self.known), False
            self.run(self.launch.body.ops)
            if self.known == before and not self.doubts:
                return
        raise _Uncancelled

    def of(self, value: Value) -> _Response | None:
        if isinstance(value, Const) and value.value == 0:
            return None
        if value in self.after and value not in self.known:
            self.doubts = True
            return None
        return self.known.get(value, _STEADY)

    def note(self, node: Node, response: _Response | None) -> None:
        if response is not None and self.known.setdefault(node, response) != response:
            raise _Uncancelled

    def alike(self, values: Iterable[Value]) -> _Response | None:
        values = list(values)
        found = {self.of(value) for value in values} - {None}
        has_zero = any(isinstance(value, Const) and value.value == 0 for value in values)
        if len(found) > 1 or (has_zero and any(each and each.rate and not each.base for each in found)):
            raise _Uncancelled
        return next(iter(found), None)

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if isinstance(op, Loop | If):
                self.merge(op)
                for region in op.regions:
                    self.run(region.ops)
                self.merge(op)
            elif isinstance(op, Access) and op.writes and (op.buffer, op.type) in self.after:
                self.store(op)
            elif self.shift not in op.results and not self.after.isdisjoint(op.results):
                self.note(op.result, self.result_of(op))
            elif op.regions and not self.after.isdisjoint(op.operands):  # a custom derivative
                raise _Uncancelled

    def merge(self, op: Loop | If) -> None:
        """Each iteration round the shift has a shift of its own, so nothing that responds may leave it."""
        for value, sources in merges(op):
            if value in self.after and value is not self.shift:
                doubts = self.doubts
                response = self.through(op, sources) if isinstance(op, If) else self.leaving(op, self.alike(sources))
                self.doubts = doubts or value not in self.known
                self.note(value, response)

    def leaving(self, op: Op, response: _Response | None) -> _Response | None:
        if op in self.around and response not in (None, _STEADY):
            raise _Uncancelled
        return response

    def through(self, branch: If, sources: list[Value]) -> _Response | None:
        """A branch that a thread meets once for each shift may be followed an arm at a time."""
        if branch in self.taken:
            return self.of(sources[branch.regions.index(self.taken[branch])])
        try:
            return self.leaving(branch, self.chosen(branch.condition, *sources))
        except _Uncancelled:
            if len(self.taken) == _MOST_BRANCHES or not {*self.places.loops(branch)} <= {*self.around}:
                raise
            raise _DependsOnBranch(branch) from None

    def store(self, op: Access) -> None:
        contents, space = (op.buffer, op.type), op.buffer.space
        if not isinstance(op, Store) and not (isinstance(op, Atomic) and op.adds):
            raise _Uncancelled
        response = self.of(op.value)
        if response not in (None, _STEADY):
            is_shared = space is Space.SHARED and not self.taken and self.symmetry.is_same_in_block(self.shift)
            adds_moved = isinstance(op, Atomic) and response and not response.base
            is_repeated = any(isinstance(outer, Loop) for outer in self.around)
            if is_repeated or adds_moved or not (space is Space.LOCAL or is_shared):
                raise _Uncancelled
        if isinstance(op.value, Const) and (held := self.known.get(contents)) and held.rate and not held.base:
            raise _Uncancelled
        self.note(contents, response)

    def result_of(self, op: Op) -> _Response | None:
        if isinstance(op, Load):
            self.doubts |= (op.buffer, op.type) not in self.known
            return self.known.get((op.buffer, op.type))
        if isinstance(op, Shuffle):
            response = self.of(op.operands[1])
            alike = 0 if self.taken else self.symmetry.of(self.shift)  # other lanes may take other arms
            if response not in (None, _STEADY) and self.symmetry.crossed_by(op) & ~alike:
                raise _Uncancelled
            return response
        if not isinstance(op, Apply):
            raise _Uncancelled
        return self.arithmetic(rule_name(op.function), op)

    def arithmetic(self, name: str | None, op: Apply) -> _Response | None:
        operands = op.operands
        if name == "select":
            return self.chosen(*operands)
        if name in ("with_slope", "cast"):
            return self.of(operands[-1])
        found = [self.of(operand) for operand in operands if operand.type.is_float]
        if any(each is None and operand in self.after for each, operand in zip(found, operands, strict=False)):
            return next((each for each in found if each and each.base), None) if name in ("add", "fma") else None
        responses = [each or _STEADY for each in found]
        first, last = responses[0], responses[-1]
        if all(each == _STEADY for each in responses):
            return _STEADY
        if name == "add" and None in found:
            return last if found[0] is None else first
        if name in ("add", "sub"):
            return _sum(first, last if name == "add" else _negated(last))
        if name == "neg":
            return _negated(first)
        if name in ("mul", "fma"):
            product = self.product(operands[:2], responses[:2])
            return product if name == "mul" or found[2] is None else _sum(product, last)
        if name in ("div", "rcp") and all(each.base or not each.rate for each in responses):
            return _joined(first if name == "div" else _STEADY, last.times(-1))
        if name in ("fmax", "fmin") and first == last:
            return first
        if name in ("exp", "exp2", "exp10") and not first.base:
            return first._replace(base=_BASES[name])
        if name in _BASES and name.startswith("log") and first.base == _BASES[name]:
            return first._replace(base="")
        raise _Uncancelled

    def product(self, operands: Sequence[Value], responses: Sequence[_Response]) -> _Response:
        if all(each.base or not each.rate for each in responses):
            return _joined(*responses)
        (moved, _), (other, by) = sorted(zip(responses, operands, strict=True), key=lambda pair: pair[0] == _STEADY)
        if isinstance(by, Const) and math.isfinite(by.value):
            return moved.times(Fraction(by.value))
        leaves = {
            each for each in computed_from([by]) if not isinstance(each, Const) and not isinstance(each.op, Apply)
        }
        if other != _STEADY or by in moved.symbols or not leaves <= {*self.launch.params}:
            raise _Uncancelled
        return moved._replace(symbols=moved.symbols | {by})

    def chosen(self, condition: Value, then: Value, otherwise: Value) -> _Response | None:
        """An infinite shift has no slope to lose."""
        return self.of(otherwise) if self.is_infinite(condition) else self.alike([then, otherwise])

    def is_infinite(self, condition: Value) -> bool:
        """Whether it holds only where the shift is."""
        if sides := applied(condition, "eq"):
            return self.shift in sides and any(isinstance(each, Const) and math.isinf(each.value) for each in sides)
        either, both = applied(condition, "or") or [], applied(condition, "and") or []
        return (bool(either) and all(map(self.is_infinite, either))) or any(map(self.is_infinite, both))


def _negated(response: _Response) -> _Response:
    return response if response.base else response.times(-1)


def _sum(first: _Response, second: _Response) -> _Response:
    if (first.base or second.base) and first != second:
        raise _Uncancelled
    return first if first.base else _joined(first, second)


def _joined(first: _Response, second: _Response) -> _Response:
    """Adds their rates."""
    if not first.rate or not second.rate:
        return first if first.rate else second
    if first[1:] != second[1:]:
        raise _Uncancelled
    return first.times(1 + second.rate / first.rate)

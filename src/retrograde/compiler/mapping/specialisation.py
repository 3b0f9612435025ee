"""Takes as literals the numbers of a launch that hide its shape: flags, small counts and small divisors.

Each is held to its value by a guard. A loop that no thread runs twice becomes a branch.

    for (i = t; i < n; i += threads)           ->     if (t < n)
      for (c = 0; c < channels; ++c)                    for (c = 0; c < 3; ++c)
        y[i] += squared ? f(x[i][c]) : g(..);             y[i] += f(x[i][c]);
"""

from __future__ import annotations

from collections.abc import Iterator

from retrograde.compiler.analysis.flow import computed_from, cooperates, implied, ranges_of
from retrograde.compiler.analysis.intervals import Intervals
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.passes.rewriter import rewrite, splice
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Region, Space, Value, const, substitute, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, If, Loop, Shuffle
from retrograde.ir.types import BOOL

_MOST_ITERATIONS = 8
_LARGEST_LOOP = 200  # operations. A larger one gains little, and might be unrolled
_LARGEST_DIVISOR = 64
_LONGEST_ARRAY = 128  # iterations over a local array, which registers can hold only if they are known


def specialise_numbers(launch: Launch, context: Context) -> bool:
    """Says whether it changed the launch, which is then left for `simplify`. Its loops must be counted."""
    if context.oracle.inputs is None:
        return False
    specialiser = _Specialiser(launch, context)
    return context.attempt("specialise", launch, specialiser.is_worthwhile, specialiser.run)


class _Specialiser:
    def __init__(self, launch: Launch, context: Context) -> None:
        self.launch, self.context, self.oracle = launch, context, context.oracle
        self.known: dict[Value, Value] = {}

    def numbers(self) -> Iterator[tuple[Value, int]]:
        """Each with the most that it may be: 1 for a flag."""
        uniform, loops = self.oracle.uniform, self.launch.body.find(Loop)
        # As where lanes share out each of many dot products.
        among_lanes = {inner for loop in loops if loop.body.find(Shuffle) for inner in loop.body.ops}
        for op in self.launch.body.walk():
            if isinstance(op, If) or (isinstance(op, Apply) and op.function == "select" and op.result not in uniform):
                yield from ((one, 1) for one in (*implied(op.operands[0]), *implied(op.operands[0], False)))
            elif isinstance(op, Loop) and len(op.walk()) <= _LARGEST_LOOP and not cooperates(op):
                local = computed_from(each.index for each in op.body.find(Access) if each.buffer.space is Space.LOCAL)
                most = _LONGEST_ARRAY if op.counter in local else _MOST_ITERATIONS
                yield op.count, most
                for start, stop, step in ranges_of(op.count):
                    if all(value in uniform for value in (start, stop, step)):
                        yield Builder().apply("trips", start, stop, step), most
                    elif op in among_lanes and isinstance(step, Const):
                        yield stop, _LONGEST_ARRAY
            elif isinstance(op, Apply) and op.function in ("div", "rem") and op.result not in uniform:
                yield op.operands[1], _LARGEST_DIVISOR

    def lengths(self) -> Iterator[Value]:
        """The conditions of each `row < rows ? length : 0`, which no thread may fail if the rows fill the grid."""
        uniform = self.oracle.uniform
        for op in self.launch.body.find(Apply):
            if op.function == "select" and op.result.type.is_integer and op.operands[0] not in uniform:
                arms = op.operands[1:]
                if const(op.result.type, 0) in arms and all(arm in uniform for arm in arms):
                    yield op.operands[0]

    def is_worthwhile(self) -> bool:
        """Asking whether the launch is large costs a compilation when it becomes so, hence only if that may matter."""
        uniform = self.oracle.uniform
        has_numbers = any(one in uniform and not isinstance(one, Const) for one, _ in self.numbers())
        has_strides = any(loop.count not in uniform for loop in self.launch.body.find(Loop))
        return (has_numbers or has_strides or any(self.lengths())) and self.context.is_large(self.launch)

    def run(self) -> bool:
        body = self.launch.body
        for symbol, most in self.numbers():
            (self.fix if most == 1 else self.fix_small)(symbol, most)
        intervals = Intervals(self.launch, self.oracle)
        for condition in self.lengths():
            if (truth := intervals.truth(condition)) is not None:
                self.known[condition] = const(BOOL, truth)
        is_changed = not self.known.keys().isdisjoint(used_in(body.ops))
        substitute(body, self.known)
        return is_changed or self.straighten()

    def fix(self, symbol: Value, most: int) -> bool:
        if symbol in self.known or isinstance(symbol, Const) or symbol not in self.oracle.uniform:
            return symbol in self.known
        b, number = Builder(), self.oracle.value_of(symbol)
        is_small = symbol.type is BOOL or self.context.prefers(
            b.all([b.apply("le", 0, symbol), b.apply("le", symbol, most)])
        )
        if is_small and self.oracle.holds(b.apply("eq", symbol, number)):
            self.known[symbol] = const(symbol.type, number)
        return symbol in self.known

    def fix_small(self, symbol: Value, most: int) -> None:
        """With the small arguments that it comes from, as those are often strides too."""
        if self.fix(symbol, most):
            parts = computed_from([symbol])
            for argument in self.launch.arguments:
                if argument in parts:
                    self.fix(argument, max(most, _LARGEST_DIVISOR))

    def straighten(self) -> bool:
        bounds = Bounds(self.launch, self.context)
        limits = {loop: bounds.limit(loop) for loop in self.launch.body.find(Loop)}

        def once(b: Builder, op: Op) -> list[Value] | None:
            if not isinstance(op, Loop) or not (limit := limits[op]) or not self.oracle.at_most(limit, 1):
                return None
            zero, inits = const(op.count.type, 0), op.operands[2:]
            runs = b.all([op.operands[1], *(b.apply("lt", start, stop) for start, stop, _ in ranges_of(op.count))])
            with b.inside() as then:
                then.yields = [const(op.count.type, 1), *splice(b, op.body, [zero, *inits])[1:]]
            return list(b.add(If(runs, then, Region(yields=[zero, *inits]))).results)

        return rewrite(once, self.launch.body)

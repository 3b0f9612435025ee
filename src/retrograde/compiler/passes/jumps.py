"""Turns `break`, `continue` and `return` into flags, and `While` into `Loop`.

Values must cross a statement that may jump only through memory. So do the flags, until `promote`.

    while (c) { if (d) break; f(); }  ->  if (c) do { left = false; if (d) left = true; else f(); } while (!left && c)
"""

from __future__ import annotations

from retrograde.ir.builder import Builder
from retrograde.ir.core import FALSE, TRUE, Buffer, Op, Region, Value, clone_region, const
from retrograde.ir.ops import Alloc, If, Jump, Label, Loop, Scope, While
from retrograde.ir.types import BOOL, I32

# What follows `if (...) return;` becomes its `else`, this many times over. After that it tests the flag.
_MOST_NESTED_EXITS = 6


def remove_jumps(region: Region) -> None:
    _Jumps(region).rewrite(region)


class _Jumps:
    """A jump raises the flag of every scope that it leaves, so code need only test the innermost one."""

    def __init__(self, body: Region) -> None:
        self.b = Builder()
        self.flags: dict[Label, Buffer] = {}  # of the open scopes, outermost first
        self.nested_exits = 0
        self.always_jump: set[Op] = set(body.find(Jump))
        for branch in reversed(body.find(If)):
            if not any(self.always_jump.isdisjoint(arm.ops) for arm in branch.regions):
                self.always_jump.add(branch)

    def rewrite(self, region: Region) -> set[Label]:
        """Gives the open scopes that the region may leave."""
        ops, region.ops = region.ops, []
        with self.b.inside(region):
            return self.sequence(ops)

    def sequence(self, ops: list[Op]) -> set[Label]:
        left: set[Label] = set()
        home, depth = self.b.region, self.nested_exits
        for position, op in enumerate(ops):
            self.b.span = op.span
            if isinstance(op, Alloc) and self.b.region is not home:
                home.ops.insert(-1, op)  # later stretches of this region may use it
                continue
            last = isinstance(op, Jump) or self.adopt(op, ops, position + 1)
            leaves = self.statement(op)
            left |= leaves
            if last:
                break
            if leaves and position + 1 < len(ops):
                self.b.region = home
                self.b.region = self.b.add(If(self.still_here(), Region())).regions[0]
        self.b.region, self.nested_exits = home, depth
        return left

    def adopt(self, op: Op, ops: list[Op], rest: int) -> bool:
        """If one arm of `op` always jumps, move the operations from `rest` on into the other."""
        if isinstance(op, If) and self.nested_exits < _MOST_NESTED_EXITS:
            for arm, other in (op.regions, op.regions[::-1]):
                if not self.always_jump.isdisjoint(arm.ops):
                    other.ops += ops[rest:]
                    self.nested_exits += 1
                    return True
        return False

    def still_here(self) -> Value:
        return self.b.apply("not", self.b.load(next(reversed(self.flags.values())), BOOL))

    def statement(self, op: Op) -> set[Label]:
        if isinstance(op, Jump):
            labels = list(self.flags)
            left = labels[labels.index(op.label) :]
            for label in left:
                self.b.store(self.flags[label], TRUE)
            return set(left)
        if isinstance(op, Scope):
            self.flags[op.label] = self.b.cell("", FALSE)
            inner = self.sequence(op.regions[0].ops)
            del self.flags[op.label]
            return inner - {op.label}
        if isinstance(op, While):
            return self.loop(op)
        self.b.add(op)
        return {label for region in op.regions for label in self.rewrite(region)}

    def loop(self, op: While) -> set[Label]:
        test, body = op.regions
        self.rewrite(test)
        left = self.rewrite(body)
        self.b.span = op.span

        def tested() -> list[Value]:
            copy = clone_region(test, {})
            self.b.region.ops += copy.ops
            return copy.yields

        start = tested()[0] if op.test_first else TRUE
        with self.b.inside(Region([Value(I32)])) as region:
            for label, flag in self.flags.items():
                if label in left:
                    self.b.store(flag, FALSE)  # it is false anyway; saying so keeps it from being carried
            region.ops += body.ops
            region.yields = list(self.b.guarded(self.still_here(), tested) if left else tested())
        self.b.add(Loop(const(I32, I32.highest), start, [], region)).unroll = op.unroll
        return left

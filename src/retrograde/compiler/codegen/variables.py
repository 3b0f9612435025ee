"""Lets values share a C++ variable, as a person's would: a value may take one whose holder will not be read again.

    const float sum_2 = sum + x;  const float sum_3 = sum_2 + y;   ->   sum += x;  sum += y;

A value that is printed inside its users' expressions is read where those are.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from retrograde.ir.core import Op, Region, Value
from retrograde.ir.ops import Loop

Point = Op | Region  # a region stands for its end


@dataclass(eq=False)
class CxxVariable:
    name: str
    stem: str  # the name of the value that it was declared for
    declaration: int  # its line
    holder: Value | None = None
    is_merged: bool = False  # it takes a branch's result, or is carried by a loop


class Liveness:
    def __init__(self, body: Region, inlined: Container[Value]) -> None:
        self.inlined = inlined
        self.users: dict[Value, list[Point]] = defaultdict(list)
        self.position: dict[Point, int] = {}
        self.around: dict[Point, tuple[tuple[Op, Region], ...]] = {}
        self._depth: dict[Value, int] = defaultdict(int)  # how many regions lie round its definition
        self._changes: list[tuple[CxxVariable, Value | None]] = []
        self._visit(body, ())

    def _visit(self, region: Region, around: tuple[tuple[Op, Region], ...]) -> None:
        self._depth.update(dict.fromkeys(region.params, len(around)))
        for op in region.ops:
            self.position[op], self.around[op] = len(self.position), around
            self._depth.update(dict.fromkeys(op.results, len(around)))
            for value in op.operands:
                self.users[value].append(op)
            for inner in op.regions:
                self._visit(inner, (*around, (op, inner)))
            if isinstance(op, Loop):
                self.users[op.count].append(op.body)  # read in every iteration
        self.position[region], self.around[region] = len(self.position), around
        for value in region.yields:
            self.users[value].append(region)

    def is_free(self, variable: CxxVariable, after: Point) -> bool:
        if variable.holder is None:
            return True
        depth, waiting = self._depth[variable.holder], [variable.holder]
        while waiting:
            for user in reversed(self.users[waiting.pop()]):
                if isinstance(user, Op) and user.results and user.result in self.inlined:
                    waiting.append(user.result)
                elif self._may_follow(user, after, depth):
                    return False
        return True

    def _may_follow(self, later: Point, earlier: Point, depth: int) -> bool:
        """Without passing the definition, at this `depth`, again."""
        for (op, region), (other, others) in zip(
            self.around[earlier][depth:], self.around[later][depth:], strict=False
        ):
            if op is not other:
                break
            if isinstance(op, Loop) or region is not others:
                return region is others
        return self.position[later] > self.position[earlier]

    def hold(self, variable: CxxVariable, value: Value) -> None:
        self._changes.append((variable, variable.holder))
        variable.holder = value

    @contextmanager
    def arm(self) -> Iterator[None]:
        """The other arm of a branch finds the variables as this one did."""
        count = len(self._changes)
        yield
        while len(self._changes) > count:
            variable, holder = self._changes.pop()
            variable.holder = holder

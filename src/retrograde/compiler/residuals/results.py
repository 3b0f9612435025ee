"""Chooses the few values that a `vjp` keeps so that its gradient need not run the forward's loops again.

They are a minimum cut between the loops and what the backward pass uses. To cut at a value costs its bytes, and to
cut at a loop costs running it again. Of equal cuts, the one nearest to the backward pass recomputes least.

    for (k < n) s += x[k]; r = rsqrtf(warp_sum(s)); d_x[i] = r * ...;   ->   r = kept[thread]; d_x[i] = r * ...;
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator

from retrograde.compiler.analysis.flow import Places, controls, merges, read_by, written_by
from retrograde.compiler.analysis.sampling import GUESSED_ITERATIONS
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.residuals.keeping import KeptLayout
from retrograde.compiler.residuals.reloads import Reloads
from retrograde.ir.core import Const, Op, Region, Value, clone_region, free_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, WARP, Apply, If, Load, Loop
from retrograde.ir.types import BOOL, POINTER

_OPERATION = 0.25  # what one costs, in bytes of memory traffic


def results_worth_keeping(launch: Launch, backward: Region, reloads: Reloads) -> dict[Value, list[Loop]]:
    """Each with the loops around it."""
    if not launch.body.find(Loop):
        return {}
    prune(needed := clone_region(backward, {}), lambda buffer: True)
    graph = _Dependences(launch, reloads)
    cut = _minimum_cut(free_in(needed.ops), graph)
    return {value: graph.places.loops(op) for op in launch.body.walk() for value in op.results if value in cut}


def layouts_of(launch: Launch, results: dict[Value, list[Loop]], bounds: Bounds) -> dict[Value, KeptLayout]:
    """Nothing if the host cannot size them all."""
    uniformity, layouts = Uniformity(launch.blocks), {}
    for value, loops in results.items():
        sized = [(loop.counter, bound) for loop in loops if (bound := bounds.iterations(loop))]
        if len(sized) < len(loops):
            return {}
        layouts[value] = KeptLayout(sized, uniformity.of(value))
    return layouts


class _Dependences:
    """A node is a value, the run of a loop, or `(buffer,)` for what is stored there."""

    def __init__(self, launch: Launch, reloads: Reloads) -> None:
        self.places, uniformity = Places(launch.body), Uniformity(launch.blocks)
        self.needs: dict[Hashable, list[Hashable]] = defaultdict(list)
        self.to_keep: dict[Hashable, float] = {}
        self.to_run: dict[Hashable, float] = {}
        refills = {store for stores in reloads.refills.values() for store in stores}
        later: set[Value] = set()  # than the forward launch
        for op in launch.body.walk():
            loops = self.places.loops(op)
            times, replayed = math.prod(map(_iterations, loops)), op in refills
            run: list[Hashable] = [*loops, *(value for outer, _ in self.places.around[op] for value in controls(outer))]
            for buffer in written_by(op):
                self.needs[buffer,] += op.operands if replayed else [*op.operands, *run]
            self.link(op, run if op in reloads.once_only else [])
            if isinstance(op, Loop) and op.unroll != UNROLL:
                self.to_run[op] = times * _iterations(op) * _work(op.body.ops)
            if isinstance(op, Apply) and (op.function == "elected" or not later.isdisjoint(op.operands)):
                later.add(op.result)
            elif not any(loop.carried() or loop.exits_early for loop in loops):
                for value in op.results[isinstance(op, Loop) :]:
                    if value.type not in (BOOL, POINTER):
                        group = uniformity.of(value)
                        self.to_keep[value] = times * 2 * value.type.size / (WARP * 2 if group >= BLOCK else group)

    def link(self, op: Op, run: list[Hashable]) -> None:
        if isinstance(op, Loop):
            self.needs[op] += controls(op)
            for value in [*op.results[not op.exits_early :], *op.body.params[1:]]:
                self.needs[value].append(op)
        for value, sources in merges(op):
            self.needs[value] += [*sources, op.condition] if isinstance(op, If) else sources
        for value in op.results if not op.regions else ():
            self.needs[value] += [*op.operands, *((buffer,) for buffer in read_by(op)), *run]


def _iterations(loop: Loop) -> int:
    return int(loop.count.value) if isinstance(loop.count, Const) and loop.bounded else GUESSED_ITERATIONS


def _work(ops: Iterable[Op]) -> float:
    """Without the inner loops that may be left out when the loop round them runs again."""
    return sum(
        (_iterations(op) if isinstance(op, Loop) else 1) * sum(_work(region.ops) for region in op.regions)
        + (op.type.size if isinstance(op, Load) else _OPERATION)
        for op in ops
        if not isinstance(op, Loop) or op.unroll == UNROLL
    )


def _minimum_cut(used: list[Value], graph: _Dependences) -> set[Hashable]:
    """By augmenting paths. Flow enters a node at `(node, 0)` and leaves it at `(node, 1)`."""
    start, end = "backward", "loops"
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def edges() -> Iterator[tuple[Hashable, Hashable, float]]:
        yield from ((start, (value, 0), math.inf) for value in used)
        for node, needs in graph.needs.items():
            yield (node, 0), (node, 1), graph.to_keep.get(node, math.inf)
            yield from (((node, 1), (need, 0), math.inf) for need in needs)
        yield from (((loop, 1), end, cost) for loop, cost in graph.to_run.items())

    for tail, head, capacity in edges():
        room[tail][head] = capacity
        room[head].setdefault(tail, 0)
    while True:
        before: dict[Hashable, Hashable] = {start: start}
        queue = deque[Hashable]([start])
        while queue and end not in before:
            tail = queue.popleft()
            reached = [head for head, capacity in room[tail].items() if capacity > 0 and head not in before]
            before |= dict.fromkeys(reached, tail)
            queue += reached
        if end not in before:
            return {node for node in graph.to_keep if (node, 0) in before and (node, 1) not in before}
        path: list[tuple[Hashable, Hashable]] = [(before[end], end)]
        while path[-1][0] != start:
            path.append((before[path[-1][0]], path[-1][0]))
        flow = min(room[tail][head] for tail, head in path)
        for tail, head in path:
            room[tail][head] -= flow
            room[head][tail] += flow

"""Puts a pipelined loop, and the code after it that multiplies its last stages, in one loop that runs once.

for (k) { fetch(k + 1); multiply(k); }  multiply(last);   ->   once { for (k) { ... }  multiply(last); }
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from retrograde.compiler.analysis.flow import merges, reachable, read_by, written_in
from retrograde.ir.core import (
    TRUE,
    Op,
    Region,
    Space,
    Value,
    const,
    defined_in,
    region_of,
    substitute,
    used_in,
)
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Loop, MatrixProduct
from retrograde.ir.types import I32


class _Once(Loop):
    pass


def is_wrapper(loop: Loop) -> bool:
    return isinstance(loop, _Once)


def draining(launch: Launch, loop: Loop, multiplies: Callable[[Op], bool]) -> list[Op]:
    """The operations after `loop`, up to the last loop that multiplies what it has fetched."""
    ops = region_of(loop, launch.body).ops
    following, fetched, length = ops[ops.index(loop) + 1 :], written_in([loop]), 0
    for at, op in enumerate(following):
        if any(buffer.space is Space.GLOBAL for buffer in written_in([op])):
            break
        inside = op.walk()
        if op.regions and any(map(multiplies, inside)) and any(fetched.intersection(read_by(each)) for each in inside):
            length = at + 1
    return following[:length]


@contextmanager
def together(launch: Launch, loop: Loop, after: Sequence[Op]) -> Iterator[Loop]:
    """Gives the loop round them, and takes it away again. It carries what they give to the code that follows."""
    region, ops = region_of(loop, launch.body), [loop, *after]
    first = region.ops.index(loop)
    rest = Region(ops=region.ops[first + len(ops) :], yields=region.yields)
    once = _Once(const(I32, 1), TRUE, [], Region([Value(I32)], ops, [TRUE]))
    once.span, own = loop.span, defined_in(ops)
    sources = {value: merged for op in once.body.walk() for value, merged in merges(op)}
    results = {}
    for value in (value for value in dict.fromkeys([*used_in(rest.ops), *rest.yields]) if value in own):
        summed = reachable([value], lambda each: sources.get(each) or _added_to(each))
        rows = [at for at, row in enumerate(loop.carried()) if row.result in summed and row.result.type is value.type]
        param = value.fresh()
        init: Value = const(value.type, 0)
        if value.type.is_float and len(rows) == 1 and loop.operands[2 + rows[0]] not in once.body.params:
            init, loop.operands[2 + rows[0]] = loop.operands[2 + rows[0]], param
        results[value] = once.carry(init, param, value)
    substitute(rest, results)
    region.ops[first:], region.yields = [once, *rest.ops], rest.yields
    yield once
    region.ops[region.ops.index(once) : region.ops.index(once) + 1] = once.body.ops
    substitute(
        launch.body, {row.param: row.init for row in once.carried()} | {row.result: row.next for row in once.carried()}
    )


def _added_to(value: Value) -> Sequence[Value]:
    op = value.op
    if isinstance(op, MatrixProduct):
        return [op.fragments["c"][op.results.index(value)]]
    if not isinstance(op, Apply):
        return ()
    return op.operands if op.function in ("add", "sub", "cast") else op.operands[2:] if "fma" in op.function else ()

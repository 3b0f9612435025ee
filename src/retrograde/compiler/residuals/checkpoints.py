"""Cuts counted loops that can be replayed into chunks, so that their state is saved once a chunk. No result changes.

The rest follows from how any nest of loops is reversed: the outer loop saves its state, and the inner one is replayed
from there just before it is reversed.

    for (k < n) f(k);   ->   for (c < n / 8) for (k < 8) f(c * 8 + k); for (k < n % 8) f(n / 8 * 8 + k);
"""

from __future__ import annotations

from retrograde.compiler.analysis.flow import controls, cooperates, merges, reachable
from retrograde.compiler.analysis.uniformity import BLOCK, Uniformity
from retrograde.compiler.context import USUAL_SCRATCH, Context
from retrograde.compiler.mapping.axes import strip
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.compiler.residuals.reloads import Reloads
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Value, const, defined_in, free_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import UNROLL, Loop, applied
from retrograde.plan.schedule import Factors

_CHUNK = 8  # iterations that are replayed in registers
_LARGEST_UNROLLED = 120  # operations in an iteration
_WIDE = 16  # carried values, of which a tape of each iteration would take more time than a replay
_WIDE_CUTS = ((4, 4), (8, 8), (16, 16), (128, 4), (1024, 8))  # the first whose tape leaves room for every block
_LIGHT = 32  # operations in an iteration whose chunk fits in the registers of a full processor
_RESIDENT_THREADS = 1024
_SHORT = 64  # iterations that a local array holds anyway
_STRETCHES = ((1 << 10, 1), (1 << 14, 64), (1 << 18, 512))  # up to so many iterations: their root, roughly
_LONGEST_STRETCH = 4096


def checkpoint(launch: Launch, backward: Region, reloads: Reloads, bounds: Bounds, context: Context) -> bool:
    """Chunks the loops whose state `backward`, a trial reverse, needs. Says whether there were any."""
    stateful = {loop.mirror for loop in backward.find(Loop) if loop.mirror and _needs_state(loop, loop.mirror)}

    uniformity = Uniformity(launch.blocks)
    replayable = {  # threads that cooperate must start each chunk together
        loop
        for loop in stateful
        if reloads.can_replay(loop)
        and (not cooperates(loop) or all(uniformity.of(value) >= BLOCK for value in controls(loop)))
    }

    def chunked(b: Builder, op: Op) -> list[Value] | None:
        if not isinstance(op, Loop) or op not in replayable or not op.bounded:
            return None
        results = _chunked(b, op, bounds.limit(op), context.threads(launch), context)
        if results and len(results) <= 3 and not cooperates(op) and len(op.walk()) <= _LIGHT:
            launch.keep_resident(_RESIDENT_THREADS)
        return results

    return rewrite(chunked, launch.body)


def _needs_state(reverse: Loop, forward: Loop) -> bool:
    inside = defined_in(forward.body.ops)
    sources = {value: inputs for op in forward.body.walk() for value, inputs in merges(op)}

    def inputs(value: Value) -> list[Value]:
        operands = (applied(value, "with_slope") or [])[:1] or (value.op.operands if value.op else [])
        return [*sources.get(value, ()), *operands] if value in inside else []

    return not reachable(free_in([reverse]), inputs).isdisjoint(forward.body.params[1:])


def _chunked(b: Builder, loop: Loop, limit: Value | None, threads: Value, context: Context) -> list[Value] | None:
    if context.oracle.inputs is None:
        return None
    ops = loop.body.walk()
    straight = not loop.exits_early and not any(isinstance(op, Loop) for op in ops)
    is_unrolled = straight and not cooperates(loop)
    is_wide = len(loop.carried()) >= _WIDE and not loop.exits_early

    def heuristic() -> Factors | bool:
        if isinstance(limit, Const) and limit.value <= _SHORT:
            return False
        if is_wide and limit:
            state = context.host.apply("mul", limit, sum(row.param.type.size for row in loop.carried()))
            whole = context.host.apply("mul", state, context.host.apply("min", threads, context.target.threads // 8))
            fitting_cuts = (cut for cut in _WIDE_CUTS if context.is_few(whole, cut[0] * USUAL_SCRATCH))
            return dict(zip(("every", "unrolled"), next(fitting_cuts, _WIDE_CUTS[-1]), strict=True))
        unit = _CHUNK if is_unrolled and len(ops) <= _LARGEST_UNROLLED else 1
        fitting = (size for most, size in _STRETCHES if limit is None or context.is_few(limit, most * unit))
        return {"every": unit * next(fitting, _LONGEST_STRETCH), "unrolled": unit}

    step = context.offer("checkpoint", loop, heuristic)
    every, chunk = (int(dict(step.factors)[name]) for name in ("every", "unrolled")) if step else (1, 1)
    if not step or every == 1 or every % chunk or (chunk > 1 and loop.exits_early):
        return None
    context.take(step)
    stretch = every // chunk
    if chunk == 1:
        return _stretched(b, loop, stretch)
    if is_wide or not is_unrolled:  # the chunk's state stays in the caches
        with b.inside() as cut:
            results = _stretched(b, loop, chunk)
        *before, outer = cut.ops
        assert isinstance(outer, Loop)
        b.region.ops += before
        return [results[0], *(_stretched(b, outer, stretch) if stretch > 1 else b.add(outer).results)[1:]]

    chunks = b.apply("div", loop.count, chunk, name="chunks")
    with b.inside(_like(loop, "chunk")) as body:
        first = b.apply("mul", body.params[0], chunk)
        inner = b.add(strip(loop, first, const(first.type, chunk), body.params[1:]))
        inner.unroll = UNROLL
        body.yields = [TRUE, *inner.results[1:]]
    outer = Loop(chunks, TRUE, loop.operands[2:], body)
    outer.span, outer.unroll = loop.span, 1
    state = (_stretched(b, outer, stretch) if stretch > 1 else b.add(outer).results)[1:]
    rest = b.add(strip(loop, b.apply("mul", chunks, chunk), b.apply("rem", loop.count, chunk), state))
    rest.unroll = 1
    return [loop.count, *rest.results[1:]]


def _like(loop: Loop, counter: str) -> Region:
    return Region([Value(loop.count.type, counter), *(param.fresh() for param in loop.body.params[1:])])


def _stretched(b: Builder, loop: Loop, stretch: int) -> list[Value]:
    type = loop.count.type
    with b.inside(_like(loop, "stretch")) as body:
        first = b.apply("mul", body.params[0], stretch)
        count = b.apply("min", b.apply("sub", loop.count, first), stretch)
        inner = b.add(strip(loop, first, count, body.params[1:]))
        body.yields, inner.is_stretch = [TRUE, *inner.results[1:]], True
        if loop.exits_early:
            body.yields[0] = inner.carry(TRUE, Value(TRUE.type), inner.body.yields[0])
    outer = b.add(Loop(b.apply("trips", 0, loop.count, stretch), loop.operands[1], loop.operands[2:], body))
    return [loop.count if not loop.exits_early else const(type, 0), *outer.results[1:]]

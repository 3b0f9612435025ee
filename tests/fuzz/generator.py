"""A seed to a valid kernel, free of races but for stores of one value, and some launches of it."""

import math
import random

from fuzz import (
    attending,
    contests,
    cooperation,
    marching,
    packing,
    pairs,
    products,
    rows,
    running,
    scoring,
    spread_sums,
    summaries,
    ties,
    uneven,
    warp_rows,
    windows,
)
from fuzz.addresses import own_element
from fuzz.case import Case, Launch, holds_reals
from fuzz.draft import FULL_MASK, STEP, Axis, Draft, Scope, evaluate
from fuzz.expressions import real
from fuzz.lists import list_weights
from fuzz.marks import optional
from fuzz.regular import regular_work
from fuzz.statements import add_atomically, sequence, thread_weights

_LAUNCHES = 4
_FAMILIES = {"regular": 3.5, "cells": 1.5, "list": 1.5, "irregular": 2, "cooperative": 3}
_FAMILIES |= {"pairs": 1, "packed": 1.2, "ties": 0.8}
_BY_SEED = {
    "rows": (rows.SEEDS, rows.swept),
    "running": (running.SEEDS, running.running),
    "contests": (contests.SEEDS, contests.contested),
    "windows": (windows.SEEDS, windows.windowed),
    "attending": (attending.SEEDS, attending.attending),
    "scoring": (scoring.SEEDS, scoring.scoring),
    "spread sums": (spread_sums.SEEDS, spread_sums.spread),
    "uneven": (uneven.SEEDS, uneven.swept_unevenly),
    "marching": (marching.SEEDS, marching.marched),
    "warp rows": (warp_rows.SEEDS, warp_rows.swept_by_warps),
    "summaries": (summaries.SEEDS, summaries.summarised),
    "products": (products.SEEDS, products.multiplied),
    "narrow products": (products.NARROW_SEEDS, products.multiplied_in_16_bits),
}
_PAIR = """struct%s Pair {
real u, v;
__device__ Pair turned(real by) const { return {u * cos(by) - v * sin(by), u * sin(by) + v * cos(by)}; }
};"""
_EXTENTS = {
    1: [(1, 5, 31, 32, 64, 70), (3, 17, 40), (2, 7, 8), (100, 256, 257, 300), (256, 288)],
    2: [(1, 2, 4, 5, 8), (3, 8, 16, 17), (6, 19, 33)],
    3: [(1, 2, 3, 4), (2, 4, 5), (3, 8, 9)],
}
_WHOLE_VECTORS = {1: [(64, 260, 1024)], 2: [(16, 32, 36), (12, 40, 64)], 3: [(4, 8, 16), (16, 20)]}
_LIST_BLOCKS = {
    1: [(64, 1, 1), (128, 1, 1), (192, 1, 1), (256, 1, 1)],
    2: [(16, 4, 1), (16, 8, 1), (16, 16, 1), (8, 8, 1), (32, 4, 1)],
    3: [(16, 4, 2), (8, 4, 4)],
}


def generate(seed):
    d = Draft(random.Random(seed))
    d.wild, d.fuel = d.pick(0, 0, 0.1, 0.4, 1, 1), d.pick(2, 4, 6, 10, 14)
    d.rearranged = seed % 4 == 0
    d.fixed = d.chance(0.15)
    d.index_type = d.weighted({"int": 6, "unsigned": 1.5, "long long": 1, "size_t": 1})
    d.custom, d.narrow = d.weighted({0: 4, 1: 1}), d.weighted({"": 12, "float16": 1, "bfloat16": 1})
    d.declared |= {"s": "real", STEP: "int"}
    d.choices[STEP] = (1, 2, 3)
    d.family = d.weighted(_FAMILIES)
    d.wild *= not d.regular
    d.fuel = d.pick(1, 1, 3) if d.family == "list" else d.fuel
    writers = {"cooperative": _cooperative, "pairs": pairs.all_pairs, "packed": packing.packed, "ties": ties.softmax}
    for family, (seeds, writer) in _BY_SEED.items():
        if seed in seeds:
            d.family, writers = family, {family: writer}
    body, grid, unused = writers.get(d.family, _independent)(d)
    launches = tuple(_launch(d, grid, unused if d.repeatable else ()) for _ in range(_LAUNCHES))
    floats = [name for name, type in d.declared.items() if holds_reals(type)]
    seldom_named = [*d.scratch, *["s"] * (d.family == "cells")]
    unnamed = [name for name in floats if d.chance(0.7 if name in seldom_named else 0.12)]
    pair = _PAIR % d.pick("", " alignas(2 * sizeof(real))")
    helpers = "\n".join([optional(pair) * ("Pair" in f"{body}{d.helpers}{d.declared}"), *d.helpers])
    precision = d.precision or d.weighted({"double": 1 if d.narrow else 4, "float": 1})
    case = Case(seed, precision, helpers, body, d.declared, (), launches, d.shared, d.narrow)
    if any(
        type.startswith(("real*", "Pair*", "narrow*", "untyped_")) and name not in unnamed
        for name, type in case.parameters.items()
    ):
        return case._replace(unnamed=tuple(unnamed))
    return case


def _launch(d, extents, unused):
    numbers = {name: d.pick(*values) for name, values in d.choices.items()}
    grid, block = [max(evaluate(d.pick(*options), numbers), 1) for options in extents], list(d.block)
    if unused and d.chance(0.1):
        d.pick(grid, block)[d.pick(*unused)] = 2
    for name in (name for name, type in d.declared.items() if "*" in type):
        length = max(4, *(evaluate(length, numbers) for length in d.lengths.get(name, ["0"])))
        numbers[name] = length + d.weighted({0: 8, 2: 1, 6: 1})
    return Launch(tuple(grid), tuple(block), numbers)


def _work(d, scope, weights):
    """Declares some variables, works on them, and lets them reach an output."""
    lines = []
    for _ in range(d.pick(1, 1, 2, 3)):
        name = d.name("v")
        lines.append(f"real {name} = {real(d, scope, d.pick(0, 1, 2)) if d.chance(0.7) else 0};")
        scope = scope.plus(variables=name)
    while d.fuel > 0:
        text, scope = sequence(d, scope, 1, weights)
        lines.append(text)
    parts = [*scope.variables, *(f"{name}[1]" for name, _ in scope.rows), *(f"{name}.u" for name in scope.pairs)]
    result = "0" + "".join(optional(f" + {part}") for part in parts)
    result = d.pick(result, result, f"({result}) * {real(d, scope, 0)}", f"sin({result})")
    if d.chance(0.12) or not (target := own_element(d, scope)):
        return "\n".join([*lines, optional(add_atomically(d, scope, result)[0])])
    operator = d.weighted({"=": 5, "+=": 1})
    d.repeatable &= operator == "="
    return "\n".join([*lines, optional(f"{target} {operator} {result};")])


def _spread(d, name, extent, low, along):
    """Spreads `range(low, extent)` along one dimension of the launch. Gives an opening, a guard and grid extents."""
    type, threads = d.index_type, d.block["xyz".index(along)]
    index = d.pick(f"blockIdx.{along} * blockDim.{along}", f"blockIdx.{along} * {threads}") + f" + threadIdx.{along}"
    index = f"blockIdx.{along}" if threads == 1 else index
    index += f" + {low}" * bool(low)
    enough = f"({extent} + {threads - 1}) / {threads}"
    if not low and d.oddly(0.04):  # each thread takes a few in a row
        first, few = f"({index}) * {STEP}", f"({extent} + {threads} * {STEP} - 1) / ({threads} * {STEP})"
        opening = f"for (int e{along} = 0; e{along} < {STEP}; e{along}++) {{\n{type} {name} = {first} + e{along};"
        return opening, f"{name} < {extent}", (few,)
    if d.oddly(0.03):
        return f"for ({type} {name} = threadIdx.{along}; {name} < {extent}; {name} += blockDim.{along}) {{", "", ("1",)
    if threads == 1 and not low and d.chance(0.5):
        return f"{type} {name} = {index};", "", (extent,)
    if d.oddly(0.04 if d.regular else 0.2) or (d.family == "cells" and name in ("flat", "i0") and d.chance(0.25)):
        step = f"gridDim.{along} * blockDim.{along}"
        return f"for ({type} {name} = {index}; {name} < {extent}; {name} += {step}) {{", "", ("1", "2", "3", enough)
    grids = (*[enough] * 5, f"{enough} + 1", f"{enough} - 1")
    return f"{type} {name} = {index};", f"{name} < {extent}", grids


def _flat(d, axes, grid):
    """Each of these three fills in `grid`, and gives lines, guards and how many of the launch's dimensions it uses."""
    extents, several = [axis.extent for axis in axes], len(axes) > 1
    d.block = d.pick(*_LIST_BLOCKS[1]) if d.family == "list" else (d.pick(1, 7, 32, 32, 33, 48, 64, 128), 1, 1)
    opening, guard, grid[0] = _spread(d, "flat" if several else "i0", f"({' * '.join(extents)})", 0, "x")
    lines = [opening]
    for at, axis in enumerate(axes if several else ()):
        quotient = " / ".join(["flat", *extents[:at:-1]])
        quotient = d.pick(quotient, f"flat / ({' * '.join(extents[at + 1 :]) or 1})")
        lines.append(f"{d.index_type} {axis.name} = {quotient}{f' % {axis.extent}' * (at > 0 or d.chance(0.3))};")
    return lines, [guard], 1


def _in_planes(d, axes, grid):
    """Two axes share y, as a batch and its channels do."""
    batch, channels, width = (axis.extent for axis in axes)
    d.block = d.pick(4, 8, 32), d.pick(1, 1, 1, 2), 1
    spreads = _spread(d, "i2", width, 0, "x"), _spread(d, "plane", f"({batch} * {channels})", 0, "y")
    lines, guards, grid[:2] = map(list, zip(*spreads, strict=True))
    return [*lines, f"{d.index_type} i0 = plane / {channels}, i1 = plane % {channels};"], guards, 2


def _axis_by_axis(d, axes, grid):
    rank, lines, guards = len(axes), [], []
    shapes = [(8, 4, 1), (4, 8, 1), (16, 2, 1), (5, 3, 1), (32, 1, 1), (8, 8, 1), *[(4, 4, 2), (3, 2, 3)] * (rank - 2)]
    d.block, order = d.pick(*(_LIST_BLOCKS[rank] if d.family == "list" else shapes)), list("xyz"[:rank][::-1])
    if d.oddly(0.25):
        d.random.shuffle(order)
    for axis, along in zip(axes, order, strict=True):
        opening, guard, grid["xyz".index(along)] = _spread(d, axis.name, axis.extent, d.pick(0, axis.low), along)
        lines.append(opening)
        guards.append(guard)
    return lines, guards, rank


def _independent(d):
    """Threads that never meet, over a domain of one to three dimensions."""
    rank = d.weighted({1: 4.5, 2: 4, 3: 2.5})
    sizes = _EXTENTS[rank] + _WHOLE_VECTORS[rank] * 3 * (d.family == "cells")
    extents = [d.size(*d.pick(*sizes), literal=0.1) for _ in range(rank)]
    if rank == 2 and d.chance(0.2):
        extents[1] = extents[0]
    border = d.weighted({0: 4, 1: 1})
    axes = tuple(Axis(f"i{at}", extent, border) for at, extent in enumerate(extents))
    grid = [("1",)] * 3
    if rank == 1 or d.chance(0.3 if d.family in ("cells", "irregular") else 0.12):
        lines, guards, used = _flat(d, axes, grid)
    elif rank == 3 and d.family != "list" and d.chance(0.45):
        lines, guards, used = _in_planes(d, axes, grid)
    else:
        lines, guards, used = _axis_by_axis(d, axes, grid)
    guards += [f"{axis.name} >= 1 && {axis.name} + 1 < {axis.extent}" for axis in axes if border]
    guard, loops = " && ".join(filter(None, guards)), sum(line.startswith("for") for line in lines)
    if guard:
        lines.append(d.pick(f"if ({guard}) {{", f"if (!({guard})) {'continue' if loops else 'return'};"))
    work = math.prod(map(d.most, extents))
    scope = Scope(constants=("s",), axes=axes, owner=axes, jumps=("return",), work=work)
    closing = "}" * sum("{" in line for line in lines)
    weights = {"irregular": thread_weights, "list": list_weights}.get(d.family)
    lines += [_work(d, scope, weights) if weights else regular_work(d, scope), *closing]
    return "\n".join(lines), grid, range(used, 3)


def _cooperative(d):
    """Blocks whose threads share tiles, shuffle and vote."""
    flat = [(threads, 1, 1) for threads in (32, 32, 64, 64, 96, 8, 20, 33, 48)]
    d.block = d.pick(*flat, (16, 4, 1), (2, 16, 1), (8, 8, 1), (4, 4, 1), (8, 4, 1), (6, 6, 1), (4, 4, 2))
    d.returns, d.fuel = d.chance(0.25), d.fuel + 1
    blocks, (width, height, depth) = d.size(1, 2, 3, 5, literal=0), d.block
    rank = "threadIdx.x" + f" + {d.pick(width, 'blockDim.x')} * threadIdx.y" * (height > 1)
    rank += f" + {width * height} * threadIdx.z" * (depth > 1)
    along = d.weighted({0: 6, 1: 1})
    axes = Axis("b", blocks), Axis("t", str(d.threads))
    whole = Axis("i", f"({blocks} * {d.threads})")
    lines = [
        optional("extern __shared__ real dynamic[];"),
        f"const int t = {rank}, lane = t % 32;",
        f"const {d.index_type} b = blockIdx.{'xy'[along]}, i = b * {d.threads} + t;",
    ]
    scope = Scope(constants=("s",), integers=("lane",), axes=(*axes, whole), owner=d.pick(axes, (whole,)))
    if d.chance(0.3):  # addresses that groups of lanes share
        group = d.pick(4, 8, 32)
        scope = scope.plus(axes=Axis(f"(t / {group})", str(-(-d.threads // group))))
        scope = scope.plus(axes=Axis(f"(t % {group})", str(group)))
    scope = scope.but(together=True, mask=FULL_MASK, work=4 * d.threads)
    for _ in range(d.pick(0, 1, 1, 2)):
        text, scope = cooperation.new_tile(d, scope)
        lines.append(optional(text))
    if d.returns:
        scope = scope.plus(jumps="return")
        lines.append(optional(f"if (i >= {d.size(d.threads - 3, 2 * d.threads + 1, 40, 1000)}) return;"))
    lines.append(_work(d, scope, cooperation.weights))
    return "\n".join(lines[not d.shared :]), [(blocks,) if at == along else ("1",) for at in range(3)], ()

"""Statements in which threads work together. `t` is a thread's rank in its block, and `b` the block's in the grid.

Between two statements any thread may read any element of a tile, so each write to one stands between barriers.
"""

from typing import NamedTuple

from fuzz.addresses import own_element, own_pointee
from fuzz.draft import FULL_MASK, Axis, Scope
from fuzz.expressions import condition, integer, local, real
from fuzz.marks import optional
from fuzz.statements import MOST_WORK, block, loop_extent, sequence, thread_weights, update

_SYNC = "__syncthreads();"


class Tile(NamedTuple):
    name: str
    length: int
    start: str = ""
    narrow: bool = False  # it holds 16-bit floats, and is only written when it is filled

    def place(self, index):
        return f"{self.name}[{self.start}{index}]"

    def at(self, index):
        return f"real({self.place(index)})" if self.narrow else self.place(index)


def _writable(scope):
    return [tile for tile in scope.tiles if not tile.narrow]


def weights(d, scope):
    alone = thread_weights(d, scope)
    scale = 5 / sum(alone.values())
    nests = d.fuel > 0 and scope.depth < 3
    loops = nests and scope.work * 8 <= MOST_WORK
    together, tiles, warp = scope.together, scope.together and bool(_writable(scope)), bool(scope.mask)
    fills = together and not d.returns and len(scope.tiles) < 3
    return {writer: weight * scale for writer, weight in alone.items()} | {
        new_tile: fills * 0.8,
        index_tile: fills * 0.4,
        write_tile: tiles * 1.5,
        write_tile_alike: tiles * 0.3,
        reduce_tile: tiles * 0.6,
        add_to_tile: tiles * 0.3,
        sweep_tile: bool(scope.tiles) * loops * (4.0 if d.rearranged else 1.0),
        tiled_loop: fills * loops * 0.8,
        uniform_loop: together * loops * 1.0,
        uniform_branch: together * nests * 0.4,
        row_passes: together * loops * (not scope.looping) * 1.0,
        count_block: together * 0.2,
        lone_thread: together * nests * 1.0,
        exchange_in_warp: together * (not d.returns) * 0.3,
        first_warps: (scope.mask == FULL_MASK) * nests * 0.4,
        shuffle: warp * 1.2,
        reduce_warp: warp * 0.5,
        vote: warp * 0.3,
        branch_lanes: warp * nests * 0.6,
        loop_lanes: warp * loops * 0.8,
        loop_groups: (scope.mask == FULL_MASK) * loops * (d.threads % 32 == 0 and not d.returns) * 0.8,
    }


def _without(scope, tile):
    return scope.but(tiles=tuple(each for each in scope.tiles if each != tile))


def _allocate(d, scope, length, narrow=False):
    """In static or dynamic shared memory, or in the block's part of a global array."""
    kind = d.weighted({"static": 5, "dynamic": 2, "global": 1})
    if kind == "static":
        tile = Tile(d.name("tile"), length, narrow=narrow and d.chance(0.6))
        return f"__shared__ {'narrow' if tile.narrow else 'real'} {tile.name}[{length}];", tile
    if kind == "dynamic":
        d.shared += length
        return "", Tile("dynamic", length, f"{d.shared - length} + " * (d.shared > length))
    name = d.parameter("w", "real*")
    d.scratch.append(name)
    d.reach(name, f"{scope.axes[0].extent} * {length}")
    return "", Tile(name, length, f"b * {length} + ")


def new_tile(d, scope):
    length = d.threads + d.pick(0, 0, 0, 2, d.threads, -(d.threads // 2))
    declaration, tile = _allocate(d, scope, length, bool(d.narrow))
    if length == d.threads:
        fill = f"{tile.place('t')} = {real(d, scope, 1)};"
    else:
        value = real(d, scope.plus(axes=Axis("e", str(length))), 1)
        fill = f"for (int e = t; e < {length}; e += {d.threads}) {tile.place('e')} = {value};"
    return "\n".join([declaration, _SYNC * scope.looping, fill, _SYNC]), scope.plus(tiles=tile)


def index_tile(d, scope):
    """Threads pass each other integers, which may become addresses."""
    threads, declaration, start = d.threads, "", ""
    if d.chance(0.7):
        name = d.name("tile")
        declaration = f"__shared__ int {name}[{threads}];"
    else:
        name, start = d.parameter("indices", "int*"), f"b * {threads} + "
        d.reach(name, f"{scope.axes[0].extent} * {threads}")
    lines = [declaration, _SYNC, f"{name}[{start}t] = {integer(d, scope)} % 7;", _SYNC]
    return "\n".join(lines), scope.plus(integers=f"{name}[{start}{d.pick('0', f'(t + 1) % {threads}')}]")


def write_tile(d, scope):
    tile, name = d.pick(*_writable(scope)), d.name("v")
    place = tile.at(d.pick("t", "t", f"{tile.length - 1} - t", f"(t + 3) % {tile.length}"))
    guards = [f"t < {tile.length}"] * (tile.length < d.threads) + [condition(d, _without(scope, tile))] * d.chance(0.3)
    guard = f"if ({' && '.join(guards)}) " * bool(guards)
    if d.chance(0.5):
        return f"{_SYNC}\n{guard}{update(d, _without(scope, tile), place)}\n{_SYNC}", scope
    write = f"{place} {d.pick('=', '+=', '*=')} {name};"
    return f"real {name} = sin({real(d, scope)});\n{_SYNC}\n{guard}{write}\n{_SYNC}", scope


def write_tile_alike(d, scope):
    """All the threads of a group store one value to one place."""
    tile, group = d.pick(*_writable(scope)), d.pick(4, 32, 1024)
    axes = scope.axes[0], Axis(f"(t / {group})", str(-(-d.threads // group)))
    value = real(d, Scope(constants=("s",), integers=("2",), axes=axes))
    return f"{_SYNC}\n{tile.at(f't / {group}')} = {value};\n{_SYNC}", scope


def reduce_tile(d, scope):
    tile = d.pick(*_writable(scope))
    length = min(tile.length, d.threads)
    own, other = tile.at("t"), tile.at("t + h")
    if d.chance(0.25):
        step = f"real below = t >= h && t < {length} ? {tile.at('t - h')} : real(0);\n{_SYNC}\n"
        step += f"if (t < {length}) {own} = 0.5f * ({own} + below);"
        return f"{_SYNC}\nfor (int h = 1; h < {length}; h *= 2) {{\n{step}\n{_SYNC}\n}}", scope
    step = d.pick(f"{own} += {other};", f"{own} = fmax({own}, {other});", f"{own} = {own} * cos({other});")
    step = f"{own} = 0.5f * ({own} + {other});" if scope.looping else step
    header = f"int h = {1 << (length - 1).bit_length() >> 1}; h > 0; h >>= 1"
    return f"{_SYNC}\nfor ({header}) {{\nif (t < h && t + h < {length}) {step}\n{_SYNC}\n}}", scope


def add_to_tile(d, scope):
    tile = d.pick(*_writable(scope))
    rest = _without(scope, tile)
    place = tile.at(d.pick("0", f"{integer(d, rest)} % {tile.length}"))
    return f"{_SYNC}\natomicAdd(&{place}, 0.125f * sin({real(d, rest)}));\n{_SYNC}", scope


def sweep_tile(d, scope):
    """Each thread passes over a tile, or over its row or column of one."""
    name, tile, (width, height, _) = d.name("k"), d.pick(*scope.tiles), d.block
    passes, places = min(tile.length, d.pick(d.threads, d.threads, d.threads // 2 + 1)), [tile.at(name)]
    if height > 1 and tile.length >= d.threads and d.chance(0.8):
        passes, other = min(width, height), d.pick(*(each for each in scope.tiles if each.length >= d.threads))
        places = [tile.at(f"threadIdx.y * {width} + {name}"), other.at(f"{name} * {width} + threadIdx.x")]
    elif d.rearranged and d.threads % 8 == 0 and tile.length >= d.threads:
        width, other = d.pick(4, 8), d.pick(*(each for each in scope.tiles if each.length >= d.threads))
        row, column = d.pick((f"t / {width}", f"t % {width}"), (f"(t >> {width // 4 + 1})", f"(t & {width - 1})"))
        passes = min(width, d.threads // width)
        places = [tile.at(f"{row} * {width} + {name}"), other.at(f"{name} * {width} + {column}")]
    if scope.work * passes > 3 * MOST_WORK:
        passes = min(passes, 3)
    inner = scope.divergent().repeated(passes).plus(integers=name).but(constants=(*scope.constants, *places))
    factor = real(d, inner.but(tiles=(), owner=(), variables=scope.variables[1:], memory=d.chance(0.2)), 1)
    term = d.pick(" * ".join(places), f"{places[0]} * sin({factor})", f"sin({places[-1]} - {factor})")
    body = optional(f"{scope.variables[0]} += {term};") + "\n" + sequence(d, inner, int(d.chance(0.3)))[0]
    return f"for (int {name} = 0; {name} < {passes}; {name}++) {{\n{body}\n}}", scope


def tiled_loop(d, scope):
    """Tiles that are refilled in each pass, with the barrier at its end."""
    name, extent, threads = d.name("k"), d.size(1, d.threads, d.threads + 5, 3 * d.threads - 1), d.threads
    inner, declarations, fills = scope.inner().repeated(3), [], []
    for _ in range(d.pick(1, 1, 2)):
        declaration, tile = _allocate(d, scope, threads, bool(d.narrow))
        value = real(d, scope.but(axes=(*scope.axes[:1], Axis(f"({name} + t)", extent))), d.pick(0, 0, 1))
        declarations.append(declaration)
        fills.append(f"{tile.place('t')} = {name} + t < {extent} ? {value} : real(0);")
        inner = inner.plus(tiles=tile)
    use = optional(sweep_tile(d, inner)[0]) + "\n" + sequence(d, inner, int(d.chance(0.3)), weights)[0]
    header = f"for (int {name} = 0; {name} < {extent}; {name} += {threads}) {{"
    return "\n".join([*declarations, header, *fills, _SYNC, use, _SYNC, "}"]), scope


def _uniform_condition(d, scope):
    options = [f"b % 2 == {d.pick(0, 1)}", "s > 0.1f", f"__syncthreads_or({condition(d, scope)} && t < 2)"]
    return d.pick(*options, *(f"{tile.at(0)} > 0.1f" for tile in scope.tiles))


def uniform_branch(d, scope):
    text = f"if ({_uniform_condition(d, scope)}) {block(d, scope.inner(), weights)}"
    return text + (optional(f" else {block(d, scope.inner(), weights)}") if d.chance(0.4) else ""), scope


def uniform_loop(d, scope):
    name, extent = d.name("k"), loop_extent(d, scope.but(work=scope.work * 30))
    axis = Axis(name, extent, private=True, role=f"loop to {extent}")
    inner = scope.inner().repeated(max(d.most(extent), 1)).plus(axes=axis).plus(owner=axis)
    leave = optional(f"if ({_uniform_condition(d, inner)}) {d.pick('break', 'continue')};") * d.chance(0.3)
    parts = [block(d, inner, weights), leave]
    d.random.shuffle(parts)
    end = d.pick(extent, extent, f"min({extent}, (int)b + 1)")
    return "\n".join([f"for (int {name} = 0; {name} < {end}; {name}++) {{", *parts, "}"]), scope


def row_passes(d, scope):
    """The block strides along its row several times, as in a softmax."""
    threads, role, lines = d.threads, d.name("row"), []
    extent = d.size(1, max(threads - 3, 1), threads, 2 * threads, 3 * threads + 1, 4 * threads)
    step = d.pick(threads, "blockDim.x") if d.block[0] == threads else threads
    for last in [*[False] * d.pick(1, 2), True]:
        name = d.name("k")
        axes = scope.axes[0], Axis(name, extent, role=role)
        inner = scope.divergent().repeated(4).but(axes=axes, owner=axes)
        d.declared["rows"] = "const real*"
        d.reach("rows", f"{axes[0].extent} * {extent}")
        element = f"rows[b * {extent} + {name}]"
        term = f"sin({element} * {real(d, inner.but(owner=()), 1)})"
        target = own_element(d, inner) if last else None
        body = optional(f"{target} = {term};" if target else f"{local(d, scope)} += 0.25f * {term};")
        body += "\n" + sequence(d, inner.plus(constants=element), int(d.chance(0.3)))[0]
        lines.append(optional(f"for (int {name} = t; {name} < {extent}; {name} += {step}) {{\n{body}\n}}"))
        lines.append("" if last else optional(reduce_warp(d, scope)[0]))
    return "\n".join(lines), scope


def lone_thread(d, scope):
    """One thread works for its block: on elements that the block owns, and perhaps on a tile while the rest wait."""
    rank, blocks = d.pick(0, 0, 5, d.threads - 1), scope.axes[0]
    inner = scope.divergent().but(owner=(blocks._replace(role=f"b of thread {rank}"),), jumps=())
    places, barrier = [own_pointee(d, inner), own_pointee(d, inner)], ""
    if _writable(scope) and d.chance(0.5):
        tile, barrier = d.pick(*_writable(scope)), _SYNC
        places += [tile.at("0"), tile.at(f"{integer(d, _without(scope, tile))} % {tile.length}")]
    inner = inner.but(variables=(*inner.variables, *filter(None, places)))
    return f"{barrier}\nif (t == {rank}) {{\n{sequence(d, inner, d.pick(2, 3, 5))[0]}\n}}\n{barrier}", scope


def count_block(d, scope):
    name, function = d.name("c"), d.pick("count", "or", *["and"] * (not d.returns))
    return (
        f"int {name} = (__syncthreads_{function}({condition(d, scope)}){' != 0' * (function != 'count')});",
        scope.plus(integers=name),
    )


def _exchange(d, scope, mode, value, by, width, use):
    """What comes from a lane that is absent is undefined, and so is not used."""
    arguments = f"{scope.mask}, {value}, {by}{f', {width}' * (width < 32)}"
    call = f"real got = __shfl{mode}_sync({arguments});"
    if scope.mask == FULL_MASK and d.threads % 32 == 0 and not d.returns:
        return f"{{\n{call}\n{use}\n}}"
    source = {
        "": f"lane / {width} * {width} + ({by}) % {width}",
        "_up": f"lane % {width} >= {by} ? lane - ({by}) : lane",
        "_down": f"lane % {width} + ({by}) < {width} ? lane + ({by}) : lane",
        "_xor": f"(lane ^ ({by})) / {width} > lane / {width} ? lane : lane ^ ({by})",
    }[mode]
    present = f"unsigned present = __ballot_sync({scope.mask}, 1);"
    return f"{{\n{present}\n{call}\nif (present >> ({source}) & 1) {use}\n}}"


def shuffle(d, scope):
    mode, width = d.pick("", "_up", "_down", "_xor"), d.pick(32, 32, 32, 16, 8, 4, 2)
    by = d.pick("0", "1", "2", "3", "5", "16", "31", f"{integer(d, scope.but(variables=()))} % {32 if mode else 40}")
    target = local(d, scope)
    use = d.pick(f"{target} = got;", f"{target} += sin(got);", f"{target} *= cos(got);")
    return _exchange(d, scope, mode, f"sin({real(d, scope, 1)})", by, width, use), scope


def reduce_warp(d, scope):
    target, width = d.pick(*scope.variables), d.pick(32, 32, 32, 16, 4)
    use = d.pick(f"{target} += got;", f"{target} += got;", f"{target} = fmax({target}, got);")
    step = _exchange(d, scope, d.pick("_down", "_xor", "_xor", "_up"), target, "h", width, use)
    return f"for (int h = {width // 2}; h > 0; h /= 2) {step}\n{target} *= {1 / width}f;", scope


def vote(d, scope):
    name, arguments = d.name("c"), f"({scope.mask}, {condition(d, scope)})"
    value = d.pick(f"__popc(__ballot_sync{arguments})", f"__any_sync{arguments} != 0", f"__all_sync{arguments} != 0")
    return f"int {name} = {value};", scope.plus(integers=name)


def exchange_in_warp(d, scope):
    """Through shared memory, with no barrier but the warp's."""
    (declaration, tile), target = _allocate(d, scope, d.threads), local(d, scope)
    partner = f"min(t ^ {d.pick(1, 5, 16)}, {d.threads - 1})"
    lines = [f"{tile.at('t')} = {real(d, scope, 1)};", f"{target} += sin({tile.at(partner)});"]
    return "\n".join([declaration, *(f"{line}\n__syncwarp();" for line in lines)]), scope


def first_warps(d, scope):
    """Whole warps take the branch, so the mask stays full."""
    test = d.pick("t < 32", "t / 32 == 1", "t >= 32", "(t >> 5) % 2 == 0", "t <= 63")
    return f"if ({test}) {block(d, scope.inner(together=False), weights)}", scope


def branch_lanes(d, scope):
    test, mask = d.name("taken"), d.name("mask")
    text = f"bool {test} = {condition(d, scope)};\nunsigned {mask} = __ballot_sync({scope.mask}, {test});\n"
    text += f"if ({test}) {block(d, scope.divergent().but(mask=mask), weights)}"
    if d.chance(0.4):
        text += optional(f" else {block(d, scope.divergent().but(mask=f'({scope.mask} & ~{mask})'), weights)}")
    return text, scope


def loop_groups(d, scope):
    """Each group of lanes has a mask and a count of passes of its own."""
    name, width = d.name("j"), d.pick(8, 16)
    mask = f"({hex((1 << width) - 1)}u << lane / {width} * {width})"
    inner = scope.divergent().repeated(4).plus(integers=name).but(mask=mask)
    header = f"int {name} = 0; {name} < (t / {width} + (int)b) % 4; {name}++"
    return f"for ({header}) {{\n{optional(shuffle(d, inner)[0])}\n{block(d, inner, weights)}\n}}", scope


def loop_lanes(d, scope):
    """Lanes drop out one by one, and the rest go on shuffling."""
    name, mask = d.name("j"), d.name("mask")
    inner = scope.divergent().repeated(4).plus(integers=name).but(mask=mask)
    lines = [
        f"unsigned {mask} = {scope.mask};",
        f"for (int {name} = 0; {name} < 4; {name}++) {{",
        f"bool stays = {condition(d, inner)};",
        f"{mask} = __ballot_sync({mask}, stays);",
        "if (!stays) break;",
        optional(shuffle(d, inner)[0]),
        block(d, inner, weights),
        "}",
    ]
    return "\n".join(lines), scope

"""Kernels in which each body meets all bodies, itself among them, through tiles and shuffles.

A steep kernel has a slope of 1e15 where two bodies coincide, which swallows every other term unless the pair of a body
with itself is dropped. In the others, different bodies may tie, and then their terms must all be kept.
"""

from fuzz.draft import FULL_MASK
from fuzz.marks import optional


class _Bodies:
    def __init__(self, d, by_slot):
        self.d, self.steep, self.axes = d, d.chance(0.45), range(d.pick(1, 1, 2, 3))
        # A body that is fetched twice and then compared by its slot is two bodies in one place.
        self.by_slot = by_slot
        self.repeats = not (self.steep and by_slot)
        self.count = d.size(d.threads - 3, d.threads, d.threads + 5, 2 * d.threads + 1)
        stem = "tied" if not self.steep and d.chance(0.7) else "x"
        self.array, self.other = (d.parameter(stem, "const real*") for _ in range(2))
        self.table, self.output = d.parameter("table", "const int*"), d.parameter("y", "real*")
        for array in (self.array, self.other, self.table, self.output):
            d.reach(array, f"{len(self.axes)} * {self.count}")
        self.layout = d.pick(f"{len(self.axes)} * ({{j}}) + {{c}}", f"{{c}} * {self.count} + {{j}}")
        self.formula = d.weighted({"{0}": 4, "{0} * s": 1, "({0} + s * {1})": 1})

    def at(self, j, c, swapped=False):
        arrays = (self.other, self.array) if swapped else (self.array, self.other)
        return self.formula.format(*(f"{array}[{self.layout.format(j=j, c=c)}]" for array in arrays))

    def each(self, statement):
        """`statement` makes the text for one coordinate."""
        if self.d.chance(0.2):
            return f"for (int c = 0; c < {len(self.axes)}; c++) {{\n{statement('c')}\n}}"
        return "\n".join(map(statement, self.axes))

    def fetch(self, target, j, may_skip):
        """Sets `target(c)` to body `j` or to something else. If it `may_skip`, that may keep what it had."""
        d, inside = self.d, f"{j} < {self.count}"
        present = d.pick(inside, inside, f"{inside} && {self.table}[{j}] > 1")
        clamped = f"min({j}, {self.count} - 1)"
        body = d.weighted({j: 3, f"({j} + {self.table}[{j}]) % {self.count}": self.repeats})
        instead = d.weighted({lambda c: "real(0)": 3, lambda c: self.at(clamped, c, swapped=True): self.repeats})
        style = d.weighted({"select": 2, "branch": 2, "clamp": self.repeats, "skip": 3 * may_skip})
        if style == "select":
            return self.each(lambda c: f"{target(c)} = {present} ? {self.at(body, c)} : {instead(c)};")
        if style == "clamp":
            return self.each(lambda c: f"{target(c)} = {self.at(clamped, c)};")
        text = f"if ({present}) {{\n{self.each(lambda c: f'{target(c)} = {self.at(body, c)};')}\n}}"
        return text + f" else {{\n{self.each(lambda c: f'{target(c)} = {instead(c)};')}\n}}" * (style == "branch")

    def meet(self, other, own=lambda c: f"own[{c}]"):
        d = self.d
        spellings = ["d[{c}] = {0} - {1};"] * 3 + ["d[{c}] = -{1} + {0};", "d[{c}] = {0}, d[{c}] -= {1};"]
        spellings += ["d[{c}] = fma(real(-1), {1}, {0});"]
        if not self.steep:  # a fused multiply-add, or a rounded sum, would leave these a little off zero
            spellings += ["d[{c}] = s * {0} - {1} * s;", "d[{c}] = {0} + s - {1};", "d[{c}] = sin({0}) - sin({1});"]
        spelling = d.pick(*spellings)
        force = "sin({0} + 0.5f) * cos({1})" + " + atan({0} * 1e15f)" * self.steep
        lines = [f"real d[{len(self.axes)}];", self.each(lambda c: spelling.format(other(c), own(c), c=c))]
        lines += [optional(f"total += {force.format(f'd[{c}]', f'd[{self.axes[c - 1]}]')};") for c in self.axes]
        return "\n".join(lines)

    def new_tile(self):
        """Gives its declaration, and a function from a slot and a coordinate to its element."""
        d, width = self.d, len(self.axes)
        if d.chance(0.4):
            d.shared = width * d.threads
        name = "dynamic" if d.shared else "tile"
        layout = d.pick(f"{width} * ({{0}}) + {{1}}", f"{{1}} * {d.threads} + {{0}}")
        declaration = "extern __shared__ real dynamic[];" if d.shared else f"__shared__ real tile[{width * d.threads}];"
        return declaration, lambda slot, c: f"{name}[{layout.format(slot, c)}]"

    def passes(self, step):
        return f"for (int start = 0; start < {self.count}; start += {step}) {{"

    def drift(self):
        """After this, the thread's body is no longer the element that it was read from."""
        return optional("own[0] += 0.01f * sin(total + 1);")


def _through_tiles(d, bodies):
    declaration, tile = bodies.new_tile()
    lines = [declaration, bodies.each(lambda c: f"{tile('t', c)} = {d.pick('0', f'own[{c}]')};"), "__syncthreads();"]
    lines.append(bodies.passes(d.threads))
    if d.chance(0.3):
        fill = bodies.fetch(lambda c: tile("q", c), "start + q", may_skip=True)
        lines.append(f"for (int q = t; t < 6 && q < {d.threads}; q += 6) {{\n{fill}\n}}")
    else:
        slot = d.pick("t", "t", f"{d.threads - 1} - t")
        lines.append(bodies.fetch(lambda c: tile(slot, c), "start + t", may_skip=True))
    lines.append("__syncthreads();")
    own = [lambda c: tile("t", c)] * bodies.by_slot
    if bodies.by_slot and d.chance(0.7):
        lines.append(f"real kept[{len(bodies.axes)}];\n{bodies.each(lambda c: f'kept[{c}] = ' + tile('t', c) + ';')}")
        change = f"if (t % 3 == 1) {tile('t', 0)} = sin({tile('t', 0)} + t);"
        lines.append(optional(f"__syncthreads();\n{change}\n__syncthreads();"))
        own = [lambda c: f"kept[{c}]"]
    slots = d.pick(d.threads, f"min({d.threads}, {bodies.count} - start)")
    lines += [f"for (int k = 0; k < {slots}; k++) {{", bodies.meet(lambda c: tile("k", c), *own), "}"]
    return [*lines, bodies.drift() * d.chance(0.25), "__syncthreads();", "}"]


def _through_shuffles(d, bodies):
    lines = [bodies.passes(32), f"real held[{len(bodies.axes)}];"]
    lines += [bodies.fetch(lambda c: f"held[{c}]", "start + t % 32", may_skip=False), "for (int k = 0; k < 32; k++) {"]
    if d.chance(0.5):
        shuffle = d.pick("__shfl_sync", "__shfl_xor_sync")
        return [*lines, bodies.meet(lambda c: f"{shuffle}({FULL_MASK}, held[{c}], k)"), "}", "}"]
    onwards = bodies.each(lambda c: f"held[{c}] = __shfl_sync({FULL_MASK}, held[{c}], (t + 1) % 32);")
    return [*lines, bodies.meet(lambda c: f"held[{c}]"), onwards, "}", "}"]


def _in_steps(d, bodies):
    """The block's bodies move, and are stored again: some of them, or all."""
    declaration, tile = bodies.new_tile()
    store = bodies.each(lambda c: f"{tile('t', c)} = own[{c}];")
    again = f"if ({d.pick('true', 'true', 't % 4 != 1', 'start != 1')}) {{\n{store}\n}}"
    early = d.chance(0.5)
    lines = [declaration, store, "for (int start = 0; start < step; start++) {", again * early, "__syncthreads();"]
    lines += [f"for (int k = 0; k < {d.threads}; k++) {{", bodies.meet(lambda c: tile("k", c)), "}"]
    moves = bodies.each(lambda c: f"own[{c}] += 0.01f * sin(0.01f * total + t);")
    return [*lines, moves, "__syncthreads();", again * (not early), "}"]


def all_pairs(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block, d.narrow = d.pick((32, 1, 1), (32, 1, 1), (64, 1, 1), (20, 1, 1), (8, 4, 1), (4, 3, 1)), ""
    way = d.weighted({_through_tiles: 5, _through_shuffles: 2 * (d.threads % 32 == 0), _in_steps: 1.5})
    bodies = _Bodies(d, by_slot=way is _in_steps or d.chance(0.35))
    lines = [
        f"const int t = threadIdx.x + blockDim.x * threadIdx.y, i = blockIdx.x * {d.threads} + t;",
        f"real total = 0, own[{len(bodies.axes)}] = {{}};",
        bodies.fetch(lambda c: f"own[{c}]", "i", may_skip=True),
        *way(d, bodies),
        f"if (i < {bodies.count}) {bodies.output}[i] = total;",
    ]
    return "\n".join(lines), [(f"({bodies.count} + {d.threads - 1}) / {d.threads}",), ("1",), ("1",)], ()

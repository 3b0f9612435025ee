"""Kernels that move their floats as packets of integers: from untyped pointers, through tiles that hold indices too.

Over dual numbers a `packet` is a few floats and a `word` is one, so the truth never looks at a bit.
"""

from fuzz.draft import FULL_MASK
from fuzz.marks import optional

_TYPES = """#ifdef DUAL_NUMBERS
struct packet {{ item items[{width}]; }};
struct word {{ real held; word() = default; word(real held) : held(held) {{}} }};
word to_word(real x) {{ return x; }}
real from_word(word w) {{ return w.held; }}
word exchange(word w, int by) {{ return __shfl_xor_sync({mask}, w.held, by); }}
void flip(word* w) {{ w->held = -w->held; }}
void borrow(word* w) {{ flip(w); }}
#else
typedef {packet} packet;
typedef {word} word;
__device__ word to_word(real x) {{ union {{ real x; word w; }} both; both.x = x; return both.w; }}
__device__ real from_word(word w) {{ return *(real*)&w; }}
__device__ word exchange(word w, int by) {{ return __shfl_xor_sync({mask}, w, by); }}
__device__ void flip(word* w) {{ *w ^= (word)1 << (8 * sizeof(word) - 1); }}
__device__ void borrow(word* w) {{ *w -= (word)1 << (8 * sizeof(word) - 1); }}
#endif"""
_PACKETS = {16: ["int4", "uint4", "uint4", "float4"], 8: ["int2", "uint2", "unsigned long long", "float2"], 4: ["int"]}


class _Mover:
    """Each step takes the thread's packet `held` somewhere and back."""

    def __init__(self, d):
        self.d, d.precision = d, d.pick("float", "float", "double")
        real_size = 4 if d.precision == "float" else 8
        item_size = 2 if d.narrow else real_size
        # A double's two halves only stay together in a plain copy.
        packets = {size: types for size, types in _PACKETS.items() if item_size < 8} or {16: ["longlong2"], 8: ["long"]}
        size = d.pick(*packets, 16)
        self.width, self.item = size // item_size, "narrow" if d.narrow else "real"
        word = d.pick(*{4: ["int", "unsigned"], 8: ["long long", "unsigned long long"]}[real_size])
        types = _TYPES.format(width=self.width, mask=FULL_MASK, packet=d.pick(*packets[size]), word=word)
        d.helpers += [f"typedef {self.item} item;", f"typedef void untyped_{self.item};", types]
        self.packets = d.size(d.threads - 5, d.threads, 2 * d.threads + 3, 3 * d.threads)
        self.start = []

    def array(self, stem, const=""):
        d = self.d
        name = d.parameter(stem, f"{const}{d.pick(self.item, f'untyped_{self.item}')}*")
        d.reach(name, f"{self.width} * {self.packets}")
        return name

    def packet_at(self, array, index, const=""):
        return self.d.pick(
            f"(({const}packet*){array})[{index}]",
            f"*({const}packet*)(({const}item*){array} + {self.width} * ({index}))",
            f"*({const}packet*)(({const}char*){array} + sizeof(packet) * ({index}))",
        )

    def tile(self):
        """Declares room for a packet for each thread and one more, maybe beside integers. Gives both names."""
        d, count = self.d, self.d.threads + 1
        tile, order = d.name("tile"), d.name("order")
        style = d.weighted({"packets": 2, "items": 1, "dynamic": 2 * (not d.shared)})
        if style == "dynamic":
            d.shared = 4 * count + 2 * d.threads + 8
            slots = d.pick(d.threads, "blockDim.x")
            first = f"packet* {tile} = (packet*)dynamic;\nint* {order} = (int*)({tile} + {slots} + 1);"
            last = f"int* {order} = (int*)dynamic;\npacket* {tile} = (packet*)({order} + {slots});"
            self.start += ["extern __shared__ real dynamic[];", d.pick(first, last)]
        else:
            declared = f"packet {tile}[{count}];" if style == "packets" else f"item {tile}[{count * self.width}];"
            self.start += [f"alignas(16) __shared__ {declared}", f"__shared__ int {order}[{d.threads}];"]
        return f"((packet*){tile})", order

    def through_a_tile(self):
        d, (tile, order) = self.d, self.tile()
        clear = d.pick(f"if (t == 0) {tile}[0] = packet{{}};", f"{tile}[t] = packet{{}};\n__syncthreads();")
        fill = d.pick("", f"if (t % {d.pick(2, 3)}) " * ("[t]" in clear)) + f"{tile}[t + 1] = held;"
        slot = d.pick("t", f"{order}[t]", f"{order}[{d.threads - 1} - t]", "t ^ 1")
        read = d.pick(f"held = {tile}[{slot}];", self.each(f"items[j] = ((item*)&{tile}[{slot}])[j];", loads=False))
        count = optional(f"{order}[t] += 1;\nweight += {order}[t];")
        lines = [f"{order}[t] = (t + step) % {d.threads};", clear, fill]
        return "\n".join([*lines, "__syncthreads();", read, "__syncthreads();", count, "__syncthreads();"])

    def each(self, statement, loads=True):
        pragma = self.d.pick("", "#pragma unroll\n")
        lines = ["{", f"alignas(16) item items[{self.width}];", "*(packet*)items = held;" * loads]
        loop = f"{pragma}for (int j = 0; j < {self.width}; j++) {{\n{statement}\n}}"
        return "\n".join([*lines, loop, "held = *(packet*)items;", "}"])

    def arithmetic(self):
        formula = self.d.pick("sin(v) * s", "v * weight / 64 + s", "v * cos(v + j)")
        return self.each(f"real v = items[j];\nitems[j] = item({formula});")

    def as_words(self):
        d, name = self.d, self.d.name("words")
        self.start.append(f"__shared__ word {name}[{d.threads}];")
        kept = f"{name}[t] = t % 5 ? w : word(0);\n__syncthreads();\nw = {name}[t ^ 3];\n__syncthreads();"
        shuffled = f"for (int k = 0; k < step; k++) w = exchange(w, {d.pick(1, 4, 'k + 1')});"
        chosen = "if (t % 4 == step) w = to_word(v * v);"
        steps = "\n".join(optional(step) for step in d.random.sample([kept, shuffled, chosen], d.pick(1, 2, 3)))
        return self.each(f"real v = items[j];\nword w = to_word(v);\n{steps}\nitems[j] = item(from_word(w));")

    def over_floats(self):
        """Integers are written where floats were: zeros, or now and then a bit trick, which may be refused."""
        d, name = self.d, self.d.name("values")
        self.start.append(f"__shared__ real {name}[{d.threads}];")
        place = f"(word*){name} + " + d.pick("t", f"{d.threads - 1} - t", "(t ^ 1)")
        trick = "borrow" if place.endswith("+ t") else "flip"  # a subtraction is not recognised as a change of sign
        change = d.weighted({f"*({place}) = word(0);": 5, f"{trick}({place});": 1})
        lines = [f"{name}[t] = items[j];", "__syncthreads();", f"if (t % 3 == 0) {change}", "__syncthreads();"]
        return self.each("\n".join([*lines, f"items[j] = item({name}[t]);", "__syncthreads();"]))


def packed(d):
    """Gives the body, the grid's extents, and no spare dimensions."""
    d.block = d.pick(32, 32, 64), 1, 1
    mover, type = _Mover(d), d.pick("int", "unsigned", "size_t")
    source, target = mover.array("x", "const "), mover.array("y")
    ways = {mover.through_a_tile: 3, mover.arithmetic: 2, mover.as_words: 1.5, mover.over_floats: 1}
    steps = [optional(d.weighted(ways)()) for _ in range(d.pick(1, 2, 2, 3))]
    load, store = (mover.packet_at(*each) for each in ((source, "first + t", "const "), (target, "first + t")))
    inside, stride, advance = f"first + t < {mover.packets}", f"gridDim.x * {d.threads}", ""
    if d.chance(0.4):
        mover.start.append(f"const packet* from = &{mover.packet_at(source, f'blockIdx.x * {d.threads}', 'const ')};")
        load, advance = "from[t]", f", from += {stride}"
    lines = [
        "const int t = threadIdx.x;",
        "alignas(16) int weight = 32;",
        *mover.start,
        f"for ({type} first = blockIdx.x * {d.threads}; first < {mover.packets}; first += {stride}{advance}) {{",
        d.pick(f"packet held = {inside} ? {load} : packet{{}};", f"packet held = {{}};\nif ({inside}) held = {load};"),
        *steps,
        f"if ({inside}) {store} = held;",
        "}",
    ]
    return "\n".join(lines), [("1", "2", "3"), ("1",), ("1",)], ()

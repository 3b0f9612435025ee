"""The operations. Those under "As the front end gives them" do not survive normalising."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

from retrograde.ir.core import TRUE, Buffer, Const, Function, Op, Region, Value, const
from retrograde.ir.types import BOOL, F32, I32, I64, POINTER, U32, Scalar

# Scalars

COMPARISONS = ("lt", "le", "eq", "ne")
BIT_TRICKS = ("bitcast", "pack", "part")


class Apply(Op):
    """A pure function of scalars: a primitive, or a function of CUDA's library by its C name (`expf`, `__popc`).

    Primitives take operands of one type, with no implicit conversion:
    `add sub mul div neg`; on integers `rem min max abs shl shr` (a shift's count may be of any integer type);
    on integers and bools `and or xor not`; `lt le eq ne`, on pointers too; `select(condition, a, b)`;
    `cast`, C++'s conversion (a pointer to an integer too); `bitcast`, between types of one size;
    `pack(low, ...)` and `part(value, position)`, which join and split bits; `trips(start, stop, step)`, the count
    of a loop; `alive(adjoint)`, the test for zero that masks what an untaken branch computes.
    `tf32` rounds a float to TF32, with ties away from zero.
    While normalising, `exact_div` is a `div` by a literal that leaves no remainder, and `is_global`, `is_shared` and
    `is_local` say where a pointer points.
    `elected(array, index, value)` is the `value` of the first thread to offer one for that element, with no slope.
    `only_if(condition, value)` is `value`, with a slope only where `condition` holds.
    `with_slope(value, proxy)` is `value`, with the slope of `proxy`, which equals it. 16-bit floats take no arithmetic.
    """

    def __init__(self, function: str, operands: Iterable[Value], type: Scalar) -> None:
        super().__init__(operands, [type])
        self.function = function
        self.pinned = False  # the C++ compiler must not fuse it with another operation


class Opaque(Op):
    """Code that is printed as it is and has no derivative: inline PTX, `printf`, `assert`, `clock`.

    `template` is a CUDA statement for `str.format`: `{0}` is an operand and `{r0}` a declared result.
    `effect` is "none" for a pure function of the operands; "report" for output and traps, which a gradient leaves
    out; "unordered" for a result that may differ on another run; "memory" if it may write through its pointers.
    """

    def __init__(
        self,
        what: str,
        template: str,
        operands: Iterable[Value],
        results: Iterable[Scalar],
        effect: Literal["none", "report", "unordered", "memory"],
        gpu_only: bool = False,
        advice: str = "",
    ) -> None:
        super().__init__(operands, results)
        self.what, self.template, self.effect, self.gpu_only = what, template, effect, gpu_only
        self.advice = advice  # what to write if it is on the derivative's path


class TexelScale(Opaque):
    """How many texels a unit of a texture's coordinate spans, or 0 if it does not interpolate. Only the host knows."""

    def __init__(self, texture: Value, axis: int) -> None:
        super().__init__(f"a texture's scale along {'xyz'[axis]}", "", [texture], [F32], "none")
        self.axis = axis


def applied(value: Value, *functions: str) -> list[Value] | None:
    """The operands, if one of `functions` made `value`."""
    op = value.op
    return op.operands if isinstance(op, Apply) and op.function in functions else None


# Memory


class Wide(NamedTuple):
    """The source made this access as part of an aligned one of `size` bytes, `offset` bytes into it."""

    size: int
    offset: int


class Puns(NamedTuple):
    """The other types that an access's bytes were stored as, or will be loaded as (analysis/punning.py)."""

    surely: frozenset[Scalar] = frozenset()
    possibly: frozenset[Scalar] = frozenset()
    declared: frozenset[Scalar] = frozenset()  # what the caller put there
    likely: frozenset[Scalar] = frozenset()  # of a mere copy: the nearest, if other copies do not count
    overwrites: bool = False  # it may replace part of a value that was stored as one of the sure types


class Alloc(Op):
    """New memory, not initialised. If the buffer has no fixed size, the one operand is its size in bytes."""

    def __init__(self, buffer: Buffer, size: Value | None = None) -> None:
        super().__init__([size] if size else [], [buffer])

    @property
    def buffer(self) -> Buffer:
        assert isinstance(self.result, Buffer)
        return self.result


class Access(Op):
    """Something done to `((type*)base)[index]`. Once normalised, `base` is always a `Buffer`."""

    puns = Puns()

    def __init__(self, base: Value, index: Value, type: Scalar, values: Sequence[Value], result: bool) -> None:
        super().__init__([base, index, *values], [type] if result else [])
        self.type = type
        self.volatile = False
        self.wide: Wide | None = None
        self.hint = ""  # the intrinsic that the source used, such as "__ldg" or "__stcs"

    def like(self, other: Access) -> Self:
        """Take on `other`'s place in the source and its width."""
        self.span, self.wide = other.span, other.wide
        return self

    @property
    def buffer(self) -> Buffer:
        base = self.operands[0]
        assert isinstance(base, Buffer)
        return base

    @property
    def index(self) -> Value:
        return self.operands[1]

    @property
    def value(self) -> Value:
        return self.operands[2]


class Load(Access):
    reads = True

    def __init__(self, base: Value, index: Value, type: Scalar) -> None:
        super().__init__(base, index, type, [], result=True)
        self.original = False  # nothing in the launch can have written here yet
        self.fissioned = False  # the array's other loads read each element once, and data decide this one's address

    @property
    def is_fresh(self) -> bool:
        """Whether it goes to memory each time, so that a loop can wait with it for another thread's write."""
        return self.volatile or self.hint in ("__ldcg", "__ldcv")


class Store(Access):
    writes = True
    blind = False  # it is within a call with a custom derivative, whose source never reads this array

    def __init__(self, base: Value, index: Value, value: Value) -> None:
        super().__init__(base, index, value.type, [value], result=False)


class Atomic(Access):
    """An atomic by its CUDA name (`atomicAdd`, `atomicCAS`, `atomicMax_block`). It gives the old value."""

    reads = writes = True

    def __init__(self, function: str, base: Value, index: Value, values: Sequence[Value]) -> None:
        super().__init__(base, index, values[0].type, values, result=True)
        self.function = function

    @property
    def adds(self) -> bool:
        return self.function.startswith("atomicAdd")


class Accumulate(Access):
    """Add to an adjoint. The scheduler notes in `how` what suffices: a store, a plain add, or an atomic one."""

    writes = True

    def __init__(self, base: Value, index: Value, value: Value) -> None:
        super().__init__(base, index, value.type, [value], result=False)
        self.how: Literal["store", "add", "atomic"] = "atomic"
        self.fissioned = False  # as the load that it reverses
        self.covers = False  # as a store: it and its like write all of their array, which so needs no zero fill
        self.gathered = False  # by an owner, whose element may not exist if its value is zero


class Take(Access):
    """Give an adjoint and leave zero. Of several threads that take it at once, one gets it."""

    reads = writes = True

    def __init__(self, base: Value, index: Value, type: Scalar) -> None:
        super().__init__(base, index, type, [], result=True)


class Vector(Access):
    """One aligned access to consecutive elements: a load of `length`, or a store or atomic add of `values`."""

    def __init__(self, how: Literal["load", "store", "add"], first: Access, length: int, values: Sequence[Value]):
        super().__init__(first.buffer, first.index, first.type, values, result=False)
        self.how, self.length, self.span, self.hint = how, length, first.span, first.hint
        self.reads, self.writes = how == "load", how != "load"


class Clear(Op):
    """On the host: zero the first `size` bytes of a buffer."""

    writes = True

    def __init__(self, buffer: Buffer, size: Value) -> None:
        super().__init__([buffer, size])


class Copy(Op):
    """On the host: copy `size` bytes."""

    writes = True

    def __init__(self, target: Buffer, source: Buffer, size: Value) -> None:
        super().__init__([target, source, size])


class SizeOf(Op):
    """On the host: the bytes of an array that the caller passed."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__([buffer], [I64])


class Resident(Op):
    """On the host: how many blocks of the kernel with this name the device holds at once."""

    def __init__(self, kernel: str, threads: Value, shared: Value) -> None:
        super().__init__([threads, shared], [I64])
        self.kernel = kernel


class Require(Op):
    """On the host: raise an error unless `condition` holds. `message` is formatted with `details`."""

    def __init__(self, condition: Value, message: str, details: Sequence[Value] = ()) -> None:
        super().__init__([condition, *details])
        self.message = message


class Shadow(Op):
    """Within a custom derivative: the pointer to the adjoint of what `pointer` points to."""

    def __init__(self, pointer: Value) -> None:
        super().__init__([pointer], [POINTER])


# Threads that cooperate

WARP = 32
ALL_LANES = const(U32, 0xFFFFFFFF)


class Barrier(Op):
    """`__syncthreads`. With `vote`, its `_and`, `_or` or `_count` form, which takes a bool and gives an int."""

    collective = True

    def __init__(self, vote: Literal["", "and", "or", "count"] = "", predicate: Value | None = None) -> None:
        super().__init__([predicate] if predicate else [], [I32] if vote else [])
        self.vote = vote


class BlockSums(Barrier):
    """The sum of each of `values` over a block of whole warps, which only thread 0 gets. Every thread reaches it."""

    def __init__(self, values: Sequence[Value], scratch: Buffer, rank: Value, threads: Value) -> None:
        """`scratch` is shared memory with room for a warp of each."""
        Op.__init__(self, [scratch, rank, threads, *values], [value.type for value in values])
        self.vote = "count"  # so that no pass takes it for a plain barrier


class WarpOp(Op):
    """Something that the lanes in `mask`, the first operand, do together."""

    collective = True


class WarpBarrier(WarpOp):
    def __init__(self, mask: Value) -> None:
        super().__init__([mask])


class Shuffle(WarpOp):
    """`__shfl_sync` and its kin, for any scalar. `selector` and `width` are ints."""

    def __init__(
        self, mode: Literal["index", "up", "down", "xor"], mask: Value, value: Value, selector: Value, width: Value
    ) -> None:
        super().__init__([mask, value, selector, width], [value.type])
        self.mode = mode


class Ballot(WarpOp):
    """`__ballot_sync` of a bool. `__any_sync` and `__all_sync` are written with it."""

    def __init__(self, mask: Value, predicate: Value) -> None:
        super().__init__([mask, predicate], [U32])


class WarpReduce(WarpOp):
    """`__reduce_add_sync` and its kin on 32-bit integers, or, as "match", `__match_any_sync` on any scalar."""

    def __init__(
        self, how: Literal["add", "min", "max", "and", "or", "xor", "match"], mask: Value, value: Value
    ) -> None:
        super().__init__([mask, value], [U32 if how == "match" else value.type])
        self.how = how


class WarpSum(WarpOp):
    """The sum of `value` over each aligned group of `width` lanes, given to all of them."""

    def __init__(self, value: Value, width: int) -> None:
        super().__init__([ALL_LANES, value], [value.type])
        self.width = width


class WarpAccumulate(WarpOp):
    """Several `Accumulate`s whose addresses are the same within each aligned group of `width` lanes.

    Operands: the mask, whether this lane takes part, then a buffer, an index and a value for each.
    """

    def __init__(self, entries: Sequence[Accumulate], width: int) -> None:
        super().__init__([ALL_LANES, TRUE, *(operand for entry in entries for operand in entry.operands)])
        self.width, self.span = width, entries[0].span
        self.occupied = False  # some lane of the warp takes part
        self.partial = [False] * len(entries)  # whether only the lanes that take part know each index


Fragment = Literal["a", "b", "c"]


class MatrixProduct(WarpOp):
    """`c + a b`, of matrices that a whole warp holds as csrc/retrograde_mma.cuh says: PTX's `mma.sync`.

    On `tensor_cores`, `a` and `b` are 16-bit floats, or floats that are read as TF32, and `c` holds floats.
    Otherwise all are of one type, and it may give `a + c transpose(b)` or `b + transpose(a) c` instead.
    """

    def __init__(
        self,
        a: Sequence[Value],
        b: Sequence[Value],
        c: Sequence[Value],
        *,
        adds_to: Fragment = "c",
        tensor_cores: bool = False,
    ) -> None:
        super().__init__([ALL_LANES, *a, *b, *c], [value.type for value in {"a": a, "b": b, "c": c}[adds_to]])
        self.adds_to, self.tensor_cores = adds_to, tensor_cores

    @property
    def fragments(self) -> dict[Fragment, list[Value]]:
        depth = (len(self.operands) - 5) // 3
        return {"a": self.operands[1 : 1 + 2 * depth], "b": self.operands[1 + 2 * depth : -4], "c": self.operands[-4:]}


class Fence(Op):
    """`__threadfence`, `__threadfence_block` or `__threadfence_system`."""

    def __init__(self, function: str) -> None:
        super().__init__()
        self.function = function


# Control


class If(Op):
    """Its results are what the arm taken yields."""

    def __init__(self, condition: Value, then: Region, otherwise: Region | None = None) -> None:
        super().__init__([condition], [value.type for value in then.yields], [then, otherwise or Region()])
        self.mirror: If | None = None  # in the backward pass: the forward branch that this one reverses

    @property
    def condition(self) -> Value:
        return self.operands[0]


UNROLL = -1  # as a loop's `unroll`: the scheduler unrolls it, so that its iterations share their work


class Loop(Op):
    """Runs `body` at most `count` times, and only while it is told to go on.

    Operands: count, whether to start, then the first carried values.
    The body takes the counter and the carried values; it yields whether to go on, and the next carried values.
    Results: how often the body ran, then the last carried values.
    The counter runs up from 0, or down to 0 if `descending`. A count of `count.type.highest` sets no bound.
    """

    def __init__(self, count: Value, start: Value, inits: Sequence[Value], body: Region) -> None:
        super().__init__([count, start, *inits], [count.type, *(value.type for value in inits)], [body])
        self.descending = False
        self.unroll: int | None = None  # as for `While`
        self.is_stretch = False  # between two checkpoints, and so to be replayed even if its threads cooperate
        self.mirror: Loop | None = None  # in the backward pass: the forward loop that this one reverses
        self.usual_count: int | None = None  # where the data decide, and more is known than the cost model would guess

    @property
    def body(self) -> Region:
        return self.regions[0]

    @property
    def count(self) -> Value:
        return self.operands[0]

    @property
    def counter(self) -> Value:
        return self.body.params[0]

    @property
    def bounded(self) -> bool:
        return not (isinstance(self.count, Const) and self.count.value == self.count.type.highest)

    @property
    def exits_early(self) -> bool:
        return self.operands[1] is not TRUE or self.body.yields[0] is not TRUE

    @property
    def range(self) -> list[Value] | None:
        """The start, stop and step that its count came from, if it did."""
        return applied((applied(self.count, "cast") or [self.count])[0], "trips")

    def carried(self) -> list[Carried]:
        columns = self.operands[2:], self.body.params[1:], self.body.yields[1:], self.results[1:]
        return [Carried(*row) for row in zip(*columns, strict=True)]

    def carry(self, init: Value, param: Value, following: Value) -> Value:
        """Carry one more value, and give its result."""
        self.operands.append(init)
        self.body.params.append(param)
        self.body.yields.append(following)
        return self.add_result(param.type, param.name)

    def keep(self, rows: Sequence[Carried]) -> None:
        """Carry these values only."""
        self.operands[2:] = [row.init for row in rows]
        self.body.params[1:] = [row.param for row in rows]
        self.body.yields[1:] = [row.next for row in rows]
        self.results[1:] = [row.result for row in rows]


class Break(Op):
    """Leaves the innermost loop at once, with these as its last carried values. It comes in just before printing."""


class Carried(NamedTuple):
    init: Value
    param: Value
    next: Value
    result: Value


class Parallel(Op):
    """Runs `body` for each point of three extents, in any order: over blocks, and within that over threads."""

    def __init__(self, level: Literal["blocks", "threads"], extents: Sequence[Value], body: Region) -> None:
        super().__init__(extents, [], [body])
        self.level = level
        self.name = ""  # over blocks: the kernel's
        self.most_threads = self.least_resident = 0  # over blocks: its `__launch_bounds__`, if any

    @property
    def body(self) -> Region:
        return self.regions[0]


class Custom(Op):
    """An inlined call of a function with a custom derivative. The operands are its floating-point arguments.

    `forward` yields the results. `backward` takes an adjoint for each floating-point result that the function
    returns, which come first among the results, and yields an adjoint for each operand. If it `pushes`, the second
    region is the function's pushforward instead.
    """

    def __init__(self, name: str, operands: Iterable[Value], forward: Region, backward: Region) -> None:
        super().__init__(operands, [value.type for value in forward.yields], [forward, backward])
        self.name, self.pushes = name, False


# As the front end gives them


class Offset(Op):
    """`(char*)pointer + index * stride`, where `index` is of any integer type and `stride` may be negative."""

    def __init__(self, pointer: Value, index: Value, stride: int) -> None:
        super().__init__([pointer, index], [POINTER])
        self.stride = stride


class Distance(Op):
    """`((char*)a - (char*)b) / stride`."""

    def __init__(self, a: Value, b: Value, stride: int, type: Scalar) -> None:
        super().__init__([a, b], [type])
        self.stride = stride


class LaunchValue(Op):
    """`threadIdx`, `blockIdx`, `blockDim` or `gridDim` along axis 0, 1 or 2."""

    def __init__(self, what: Literal["threadIdx", "blockIdx", "blockDim", "gridDim"], axis: int) -> None:
        super().__init__([], [U32])
        self.what, self.axis = what, axis


class Call(Op):
    """A call. The callee may be unfinished when this is made, so the result types are given."""

    def __init__(self, callee: Function, arguments: Iterable[Value], results: Iterable[Scalar]) -> None:
        super().__init__(arguments, results)
        self.callee = callee


class Label:
    """Names a `Scope`."""


class Scope(Op):
    """Runs `body` until a `Jump` to `label`. `break`, `continue`, `return` and `switch` are made of these.

    Values cross a statement that may jump only through memory. The results of `Alloc` are the exception.
    """

    def __init__(self, label: Label, body: Region) -> None:
        super().__init__([], [], [body])
        self.label = label


class Jump(Op):
    """Leaves the `Scope` with this label, which lies around it in the same function."""

    def __init__(self, label: Label) -> None:
        super().__init__()
        self.label = label


class While(Op):
    """Runs `body` while `test`, which does not jump, yields true. A `do` loop has `test_first` false.

    `unroll` is None, 0 for a bare `#pragma unroll`, or its count.
    """

    def __init__(self, test: Region, body: Region, test_first: bool = True, unroll: int | None = None) -> None:
        assert test.yields[0].type is BOOL
        super().__init__([], [], [test, body])
        self.test_first, self.unroll = test_first, unroll

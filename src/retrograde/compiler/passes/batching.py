"""Gives a normalised launch a batch axis: one of the grid's counts items, and each has its own part of some arrays.

The launch takes one more argument for each such array, its stride, and last the item's own extent along that axis.

    y[blockIdx.x] = s * x[blockIdx.x];   ->   y[blockIdx.y * y_stride + blockIdx.x] = s[blockIdx.y] * x[blockIdx.x];
"""

from __future__ import annotations

from collections.abc import Mapping

from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import AdjointOf, Buffer, Op, Space, Value, const, substitute
from retrograde.ir.launch import UNIT, Launch
from retrograde.ir.ops import Access, Apply
from retrograde.ir.types import I64, U32, U64, Scalar


def _primal(value: Value) -> Value:
    return value.primal if isinstance(value, AdjointOf) else value


def item_alignments(launch: Launch) -> dict[int, int]:
    """By position, the arrays that can be cut into items, and the bytes on a multiple of which each item must start."""
    needed: dict[Value, int] = {argument: 1 for argument in launch.arguments if isinstance(argument, Buffer)}
    refused: set[Value] = set()
    for op in launch.body.walk():
        operands = [*map(_primal, op.operands)]
        if isinstance(op, Access):
            if operands[0] in needed:
                needed[operands[0]] = max(needed[operands[0]], op.type.size, op.wide.size if op.wide else 1)
        elif not (isinstance(op, Apply) and op.function in ("eq", "cast")):
            refused.update(operands)
    arguments = enumerate(launch.arguments)
    return {at: needed[one] for at, one in arguments if isinstance(one, Buffer) and one not in refused}


def add_batch_axis(
    launch: Launch, axis: int, folds: bool, units: Mapping[int, int], scalars: Mapping[int, Scalar], variables: int
) -> None:
    """An item has one block along `axis`, unless it `folds`. The new arguments go before the last `variables`.

    `units` has the arrays by position, with the bytes in which their strides count. `scalars` become arrays of these.
    """
    arguments, b = launch.arguments, Builder(span=launch.function.span)
    block, extent = launch.block_index[axis], Value(U32, "item_blocks")
    own = {launch.grid[axis]: extent, block: b.apply("rem", block, extent)} if folds else {}
    own = own or {launch.grid[axis]: UNIT, block: const(U32, 0)}
    item = b.apply("cast", b.apply("div", block, extent) if folds else block, type=I64, name="item")
    for at, scalar in scalars.items():
        array = Buffer(arguments[at].name, Space.GLOBAL, scalar)
        own[arguments[at]] = b.cast(b.load(array, scalar, item), arguments[at].type)
        launch.params[launch.params.index(arguments[at])] = array
    substitute(launch.body, own)

    strides = {arguments[at]: (Value(I64, f"{arguments[at].name}_stride"), unit) for at, unit in units.items()}
    starts: dict[tuple[Value, int], Value] = {}

    def start(array: Value, size: int) -> Value:
        stride, unit = strides[array]
        if (array, size) not in starts:
            offset = b.apply("mul", item, stride)
            starts[array, size] = offset if unit == size else b.apply("mul", offset, unit // size)
        return starts[array, size]

    def shift(here: Builder, op: Op) -> list[Value] | None:
        if not op.operands or (array := _primal(op.operands[0])) not in strides:
            return None
        if isinstance(op, Access):
            op.operands[1] = here.apply("add", start(array, op.type.size), here.cast(op.index, I64))
        elif isinstance(op, Apply) and op.function == "cast":  # its address, as a number
            address = here.apply("add", here.cast(op.operands[0], U64), here.cast(start(array, 1), U64))
            return [here.cast(address, op.result.type)]
        return None

    rewrite(shift, launch.body)
    launch.body.ops[:0] = b.region.ops
    end = len(launch.params) - variables
    launch.params[end:end] = [*(stride for stride, _ in strides.values()), extent]

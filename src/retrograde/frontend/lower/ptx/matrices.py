"""The instructions of tensor cores: a warp's matrix product, and the moves of its fragments."""

from __future__ import annotations

from retrograde.frontend.lower.ptx.registers import Registers
from retrograde.frontend.lower.ptx.syntax import TYPES, Instruction, NotUnderstood, elements
from retrograde.ir.core import Value, const
from retrograde.ir.ops import ALL_LANES, WARP, MatrixProduct, Shuffle, WarpBarrier
from retrograde.ir.types import F16, F32, I32, POINTER, U16, U32, Scalar

# The registers that each lane has of b.
_REGISTERS = {
    **{("m16n8k8", "f16"): 1, ("m16n8k16", "f16"): 2, ("m16n8k8", "bf16"): 1, ("m16n8k16", "bf16"): 2},
    **{("m16n8k4", "tf32"): 1, ("m16n8k8", "tf32"): 2},
}


def multiply(r: Registers, op: Instruction) -> None:
    shape = next((word for word in op.modifiers if word.startswith("m16n8k")), "")
    op.allow("sync", "aligned", "row", "col", shape, operands=4, types=4)
    (to, given, other, start), (targets, left, right, sums) = op.types, map(elements, op.operands)
    count = _REGISTERS.get((shape, given), 0)
    if given != other or (len(left), len(right)) != (2 * count, count) or not {to, start} <= {"f16", "f32"}:
        raise NotUnderstood
    if (len(targets), len(sums)) != (TYPES[to].size, TYPES[start].size):
        raise NotUnderstood
    b, type = r.b, TYPES[given]
    a = _unpacked(r, left[::2] + left[1::2], type)  # its registers hold the two rows by turns
    c = [b.cast(value, F32) for value in _unpacked(r, sums, TYPES[start])]
    results = b.add(MatrixProduct(a, _unpacked(r, right, type), c, tensor_cores=True)).results
    if to == "f16":
        results = [b.apply("pack", *(b.cast(sum, F16) for sum in results[at : at + 2]), type=U32) for at in (0, 2)]
    for target, value in zip(targets, results, strict=True):
        r.write(target, value)


def _unpacked(r: Registers, names: list[str], type: Scalar) -> list[Value]:
    if type is F32:
        return [r.read(name, F32) for name in names]
    return [r.b.apply("part", r.read(name, U32), const(I32, at), type=type) for name in names for at in range(2)]


def load_or_store(r: Registers, op: Instruction) -> None:
    """`ldmatrix` and `stmatrix` move 8 by 8 matrices. Lane `8 * i + row` has the address of that row of matrix `i`."""
    op.allow("sync", "aligned", "m8n8", "x1", "x2", "x4", "trans", "shared", "shared::cta", operands=2)
    registers, place = op.operands if op.name == "ldmatrix" else op.operands[::-1]
    b, names = r.b, elements(registers)
    if op.types != ["b16"] or f"x{len(names)}" not in op.modifiers:
        raise NotUnderstood
    own, lane = b.cast(r.address(place, is_shared=True), U32), b.cast(r.lane(), I32)
    group, pair = b.apply("div", lane, 4), b.apply("mul", b.apply("rem", lane, 4), 2)

    def address(matrix: int, row: Value, column: Value) -> Value:
        start = b.add(Shuffle("index", ALL_LANES, own, b.apply("add", row, 8 * matrix), const(I32, WARP))).result
        return b.element(b.cast(start, POINTER), column, U16.size)

    b.add(WarpBarrier(ALL_LANES))
    for matrix, name in enumerate(names):
        if "trans" in op.modifiers:
            type, places = U16, [address(matrix, b.apply("add", pair, at), group) for at in range(2)]
        else:
            type, places = U32, [address(matrix, group, pair)]
        if op.name == "ldmatrix":
            values = [b.load(each, type) for each in places]
            r.write(name, b.apply("pack", *values, type=U32) if type is U16 else values[0])
            continue
        word = r.read(name, U32)
        for at, each in enumerate(places):
            b.store(each, b.apply("part", word, const(I32, at), type=U16) if type is U16 else word)
    b.add(WarpBarrier(ALL_LANES))


def transpose(r: Registers, op: Instruction) -> None:
    """`movmatrix`."""
    op.allow("sync", "aligned", "m8n8", "trans", operands=2)
    b, word, lane = r.b, r.read(op.operands[1], U32), r.b.cast(r.lane(), I32)
    first = b.apply("add", b.apply("mul", b.apply("rem", lane, 4), 8), b.apply("div", lane, 8))
    is_odd, halves = b.apply("ne", b.apply("and", lane, 4), 0), []
    for row in range(2):
        theirs = b.add(Shuffle("index", ALL_LANES, word, b.apply("add", first, 4 * row), const(I32, WARP))).result
        halves.append(b.apply("select", is_odd, *(b.apply("part", theirs, const(I32, at), type=U16) for at in (1, 0))))
    r.write(op.operands[0], b.apply("pack", *halves, type=U32))

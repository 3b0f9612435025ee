"""The instructions that move data through memory, or between lanes."""

from __future__ import annotations

from typing import Any, cast

from retrograde.frontend.lower.async_copies import SIZES, aligned_array, copy_async
from retrograde.frontend.lower.ptx.registers import Registers
from retrograde.frontend.lower.ptx.syntax import PAIRS, TYPES, Instruction, NotUnderstood, elements
from retrograde.ir.builder import ZERO
from retrograde.ir.core import Const, Value, const
from retrograde.ir.ops import WARP, Atomic, Barrier, Shuffle
from retrograde.ir.types import BOOL, F32, F64, I32, POINTER, U32, U64, Scalar

_SHARED = ("shared", "shared::cta")
_SPACES = ("global", *_SHARED)
_LOAD_HINTS = {"cv": "__ldcv", "cg": "__ldcg", "cs": "__ldcs", "lu": "__ldlu", "ca": "__ldca", "nc": "__ldg"}
_STORE_HINTS = {"wb": "__stwb", "cg": "__stcg", "cs": "__stcs", "wt": "__stwt"}
_VOTES = {"popc": "count", "and": "and", "or": "or"}
_SHUFFLES = {"idx": "index", "up": "up", "down": "down", "bfly": "xor"}


def _cache_advice(op: Instruction) -> list[str]:
    """That which takes no operand."""
    return [word for word in op.modifiers if word.startswith(("L1::", "L2::")) and word != "L2::cache_hint"]


def _address(r: Registers, op: Instruction, operand: str) -> Value:
    return r.address(operand, not op.modifiers.isdisjoint(_SHARED))


def _moved_as(r: Registers, op: Instruction, names: list[str]) -> Scalar:
    """Untyped bits move as the floats that their registers hold."""
    type, held = TYPES[op.types[0]], {r.type_of(name) for name in names if name in r.cells}
    if POINTER in held:
        raise NotUnderstood
    return held.pop() if len(held) == 1 and all(each.is_float and each.size == type.size for each in held) else type


def load_or_store(r: Registers, op: Instruction) -> None:
    hints = _LOAD_HINTS if op.name == "ld" else _STORE_HINTS
    op.allow(*_SPACES, *hints, *_cache_advice(op), "weak", "volatile", "v2", "v4", operands=2)
    registers, place = op.operands if op.name == "ld" else op.operands[::-1]
    names, address = elements(registers), _address(r, op, place)
    type, hint = _moved_as(r, op, names), next((hints[word] for word in hints if word in op.modifiers), "")
    whole, volatile = aligned_array(type, len(names)), "volatile" in op.modifiers
    if op.name == "st":
        r.b.store_leaves(address, whole, [r.read(name, type) for name in names], volatile, hint)
        return
    for name, value in zip(names, r.b.load_leaves(address, whole, volatile, hint), strict=True):
        r.write(name, value)


def add_atomically(r: Registers, op: Instruction) -> None:
    """`red` is `atom` without the result."""
    op.allow(*_SPACES, "add", "relaxed", "gpu", "v2", "v4", operands=3 if op.name == "atom" else 2)
    type = TYPES[op.types[0]]
    if "add" not in op.modifiers or op.types[0] in PAIRS or type not in (F32, F64, I32, U32, U64):
        raise NotUnderstood
    address, sources = _address(r, op, op.operands[-2]), elements(op.operands[-1])
    targets = elements(op.operands[0]) if op.name == "atom" else ["_"] * len(sources)
    for at, (target, value) in enumerate(zip(targets, [r.read(name, type) for name in sources], strict=False)):
        r.write(target, r.b.add(Atomic("atomicAdd", r.b.offset(address, at * type.size), ZERO, [value])).result)


def copy(r: Registers, op: Instruction) -> None:
    if op.modifiers in ({"async", "commit_group"}, {"async", "wait_group"}, {"async", "wait_all"}):
        return
    op.allow("async", "ca", "cg", *_SPACES, *_cache_advice(op), types=0)
    size = r.read(op.operands[2], U32) if len(op.operands) in (3, 4) else None
    if not isinstance(size, Const) or size.value not in SIZES:
        raise NotUnderstood
    target, source, *_, last = op.operands
    if last.lstrip("!") in r.cells and r.type_of(last.lstrip("!")) is BOOL:  # whether to ignore the source
        present = r.b.apply("select", r.read(last, BOOL), const(U32, 0), size)
    else:
        present = r.read(last, U32)
    copy_async(r.b, r.address(target, True), r.address(source, False), int(size.value), present, r.unit_at(source))


def convert_address(r: Registers, op: Instruction) -> None:
    """As `__cvta_generic_to_shared`."""
    op.allow("to", *_SHARED, operands=2)
    if "to" not in op.modifiers:
        raise NotUnderstood
    r.write(op.operands[0], r.read(op.operands[1], TYPES[op.types[0]]))


def barrier(r: Registers, op: Instruction) -> None:
    """With no count of threads, each of the numbered barriers is for the whole block."""
    if op.guard:
        raise NotUnderstood
    if "red" not in op.modifiers:
        op.allow("cta", "sync", "aligned", operands=1, types=0)
        if "sync" not in op.modifiers:
            raise NotUnderstood
        r.b.add(Barrier())
        return
    vote = next((vote for vote in _VOTES if vote in op.modifiers), "and")
    op.allow("cta", "red", "aligned", vote, operands=3)
    result = r.b.add(Barrier(cast(Any, _VOTES[vote]), r.read(op.operands[2], BOOL))).result
    r.write(op.operands[0], r.b.cast(result, TYPES[op.types[0]]))


def shuffle(r: Registers, op: Instruction) -> None:
    op.allow("sync", *_SHUFFLES, operands=5)
    modes = op.modifiers & _SHUFFLES.keys()
    if len(modes) != 1:
        raise NotUnderstood
    b, mode, (target, _, in_range) = r.b, _SHUFFLES[min(modes)], op.operands[0].partition("|")
    value = r.read(op.operands[1], _moved_as(r, op, op.operands[1:2]))
    selector, control = (r.read(operand, I32) for operand in op.operands[2:4])
    selector = b.apply("and", selector, WARP - 1)
    source, is_in_range = _source_lane(r, mode, selector, control)
    width = _width(mode, control)
    if width is None:
        mode, selector, width = "index", source, WARP
    r.write(
        target, b.add(Shuffle(cast(Any, mode), r.read(op.operands[4], U32), value, selector, const(I32, width))).result
    )
    r.write(in_range or "_", is_in_range)


def _width(mode: str, control: Value) -> int | None:
    """That for which CUDA's own shuffle has this operand, if there is one."""
    widths = {(WARP - width) << 8 | (0 if mode == "up" else WARP - 1): width for width in (1, 2, 4, 8, 16, 32)}
    return widths.get(int(control.value)) if isinstance(control, Const) else None


def _source_lane(r: Registers, mode: str, selector: Value, control: Value) -> tuple[Value, Value]:
    """The lane that is read, and whether that is the one asked for."""
    b, lane = r.b, r.b.cast(r.lane(), I32)
    segment = b.apply("and", b.apply("shr", control, 8), WARP - 1)
    first, within = b.apply("and", lane, segment), b.apply("xor", segment, WARP - 1)
    bound = b.apply("or", first, b.apply("and", control, within))
    if mode == "index":
        asked = b.apply("or", first, b.apply("and", selector, within))
    else:
        asked = b.apply({"up": "sub", "down": "add", "xor": "xor"}[mode], lane, selector)
    is_in_range = b.apply("le", bound, asked) if mode == "up" else b.apply("le", asked, bound)
    return b.apply("select", is_in_range, asked, lane), is_in_range

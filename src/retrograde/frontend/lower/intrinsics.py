"""Lowers the functions that our headers declare without a body, and clang's own."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, cast

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import CASTS, Kind
from retrograde.frontend.clang.layout import count_leaves, refusal, scalar_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.async_copies import SIZES, copy_async
from retrograde.frontend.lower.frame import Frame
from retrograde.frontend.lower.memory import alignment_of
from retrograde.frontend.lower.objects import scalars_of_arguments
from retrograde.frontend.lower.textures import read_texture
from retrograde.ir.builder import ZERO
from retrograde.ir.core import Const, Value, const
from retrograde.ir.numbers import from_bytes
from retrograde.ir.ops import (
    Apply,
    Atomic,
    Ballot,
    Barrier,
    Fence,
    MatrixProduct,
    Opaque,
    Shuffle,
    WarpBarrier,
    WarpReduce,
)
from retrograde.ir.types import (
    BOOL,
    I32,
    POINTER,
    U8,
    ArrayType,
    CType,
    Scalar,
    scalars_in,
    size_of,
    sole_scalar,
)

_SHUFFLES = {"__shfl_sync": "index", "__shfl_up_sync": "up", "__shfl_down_sync": "down", "__shfl_xor_sync": "xor"}
_CACHED_LOADS = ("__ldg", "__ldca", "__ldcg", "__ldcs", "__ldlu", "__ldcv")
_CACHED_STORES = ("__stwb", "__stcg", "__stcs", "__stwt")
_UNORDERED = ("__activemask", "clock", "clock64")
_HINTS = ("assume", "unreachable", "prefetch", "__nanosleep")  # they change no result
_PASS_THROUGH = ("expect", "assume_aligned", "launder")
_CONSTANTS = re.compile(r"(inf|huge_val|nans?|is_constant_evaluated|constant_p|LINE)[fl]?")


def covers(f: Frame, function: Node) -> bool:
    """Whether it is lowered here. A pure function of scalars is not, for users may give it a derivative."""
    if function.name.startswith("__builtin_"):
        return True
    return function.definition is None and function.annotation == "intrinsic"


def lower(f: Frame, function: Node, node: Node, into: Value | None) -> Value | None:
    name = function.name.removeprefix("__builtin_")
    if name in _BY_SYNTAX:
        return _BY_SYNTAX[name](f, node)
    if name in _HINTS:
        return None
    if _CONSTANTS.fullmatch(name):
        return const(scalar_of(node.type), name != "is_constant_evaluated" and (node.evaluate() or 0))
    if name in _PASS_THROUGH:
        first, *_ = (f.value(argument) for argument in node.arguments)
        return first
    if name != function.name and name != "trap":
        raise refusal(f"{function.name} is not supported", "Use CUDA's function for it.")
    arguments = [value for scalars in scalars_of_arguments(f, function, node) for value in scalars]
    f.at(node)
    if name in _CACHED_LOADS:
        return _returned(f, f.b.load_leaves(arguments[0], f.layouts.of(node.type), hint=name), node.type, into)
    if name in _CACHED_STORES:
        f.b.store_leaves(arguments[0], f.layouts.of(node.arguments[1].type), arguments[1:], hint=name)
        return None
    if name in _SHUFFLES:
        return _returned(f, _shuffle(f, _SHUFFLES[name], arguments), node.type, into)
    if name == "__rg_mma":
        depth = (len(arguments) - 4) // 3
        product = MatrixProduct(arguments[: 2 * depth], arguments[2 * depth : -4], arguments[-4:], tensor_cores=True)
        return _returned(f, f.b.add(product).results, node.type, into)
    if name.startswith("tex"):
        return _returned(f, read_texture(f, name, arguments, node.type), node.type, into)
    return _of_values(f, name, arguments, node.type)


def _of_values(f: Frame, name: str, arguments: list[Value], result: Type) -> Value | None:
    b = f.b
    if name in ("min", "max", "abs", "__rg_bitcast", "__rg_tf32"):
        return b.apply(name.removeprefix("__rg_"), *arguments, type=scalar_of(result))
    if name in ("__isGlobal", "__isShared", "__isLocal"):
        return b.cast(b.add(Apply(f"is_{name[4:].lower()}", arguments, BOOL)).result, scalar_of(result))
    if name.startswith("atomic"):
        return b.add(Atomic(name, arguments[0], ZERO, arguments[1:])).result
    if name == "__ballot_sync":
        return b.add(Ballot(arguments[0], b.cast(arguments[1], BOOL))).result
    if name.startswith(("__reduce_", "__match_")):
        how = "match" if name == "__match_any_sync" else name.split("_")[3]
        return b.add(WarpReduce(cast(Any, how), arguments[0], arguments[1])).result
    if name in _UNORDERED:
        return b.add(Opaque(name, f"{{r0}} = {name}();", [], [scalar_of(result)], "unordered")).result
    if name.startswith("__syncthreads_"):
        return b.add(Barrier(cast(Any, name.rpartition("_")[2]), b.cast(arguments[0], BOOL))).result
    if name == "__syncthreads":
        b.add(Barrier())
    elif name == "__syncwarp":
        b.add(WarpBarrier(arguments[0]))
    elif name.startswith("__threadfence"):
        b.add(Fence(name))
    else:
        assert name in ("trap", "__trap"), name
        b.add(Opaque("__trap", "rg::trap();", [], [], "report"))
    return None


def _returned(f: Frame, values: list[Value], type: Type, into: Value | None) -> Value:
    if not type.is_aggregate:
        return values[0]
    target = into or f.allocate(type).address
    f.b.store_leaves(target, f.layouts.of(type), values)
    return target


def _shuffle(f: Frame, mode: Any, arguments: list[Value]) -> list[Value]:
    mask, *values, selector, width = arguments
    if any(value.type is POINTER for value in values):
        raise refusal("shuffling a pointer is not supported", "Shuffle an index.")
    selector = f.b.cast(selector, I32)
    return [f.b.add(Shuffle(mode, mask, value, selector, width)).result for value in values]


def format_arguments(f: Frame, arguments: list[Node]) -> tuple[list[str], list[Value]]:
    """Each argument of a `printf` as part of an `Opaque`'s template, and the operands that those name."""
    parts: list[str] = []
    operands: list[Value] = []
    for argument in arguments:
        if argument.bare.kind == Kind.STRING:
            parts.append(argument.bare.name.replace("{", "{{").replace("}", "}}"))
        else:
            parts.append(f"{'(const char*)' if argument.type.is_pointer else ''}{{{len(operands)}}}")
            operands.append(f.value(argument))
    return parts, operands


def _printf(f: Frame, node: Node) -> Value:
    parts, operands = format_arguments(f, node.arguments)
    f.at(node)
    f.b.add(Opaque("printf", f"printf({', '.join(parts)});", operands, [], "report"))
    return const(I32, len(parts) - 1)  # as on the device


def pointee_layout(f: Frame, pointer: Node) -> CType:
    """What a `void*` argument pointed to before it was cast."""
    pointer = pointer.bare
    while pointer.kind in CASTS and pointer.operands[-1].bare.type.scalar is pointer.type.scalar:
        pointer = pointer.operands[-1].bare
    target = pointer.type.pointee.innermost if pointer.type.is_pointer or pointer.type.is_array else pointer.type
    return U8 if target.is_void or target.size < 0 else f.layouts.of(target)


def _unit_of(size: Value, layouts: list[CType]) -> CType:
    """In what pieces to move `size` bytes: as floats, which keep their derivatives, if both ends are aligned for it."""
    alignment = min(map(alignment_of, layouts))
    usable = [ctype for ctype in layouts if all(scalar.size <= alignment for scalar in scalars_in(ctype))]
    for ctype in sorted(usable, key=lambda ctype: not any(scalar.is_float for scalar in scalars_in(ctype))):
        scalar = sole_scalar(ctype)
        if alignment_of(ctype) == alignment and (not isinstance(size, Const) or size.value % size_of(ctype) == 0):
            return ctype
        if scalar and scalar is not POINTER and _is_multiple(size, scalar.size):
            return scalar
    return U8


def _is_multiple(size: Value, of: int) -> bool:
    if isinstance(size, Const):
        return size.value % of == 0
    product = getattr(size.op, "function", "") in ("mul", "cast")
    return of == 1 or (size.op is not None and product and any(_is_multiple(part, of) for part in size.op.operands))


def _each_unit(f: Frame, size: Value, unit: CType, addresses: list[Value], move: Callable[..., None]) -> None:
    if isinstance(size, Const):
        move(*addresses, ArrayType(unit, int(size.value) // size_of(unit)))
        return
    if not _is_multiple(size, size_of(unit)):
        raise refusal("this size is not known to be a whole number of elements", "Write it as `count * sizeof(T)`.")
    with f.b.count(f.b.apply("div", size, size_of(unit))) as index:
        move(*(f.b.element(address, index, size_of(unit)) for address in addresses), unit)


def _memcpy(f: Frame, node: Node) -> Value:
    target, source, size = (f.value(argument) for argument in node.arguments)
    f.at(node)
    unit = _unit_of(size, [pointee_layout(f, argument) for argument in node.arguments[1::-1]])
    _each_unit(f, size, unit, [target, source], f.b.copy)
    return target


def _memset(f: Frame, node: Node) -> Value:
    target, byte, size = (f.value(argument) for argument in node.arguments)
    f.at(node)
    unit = _unit_of(size, [pointee_layout(f, node.arguments[0])])
    if isinstance(byte, Const) and byte.value == 0:
        _each_unit(f, size, unit, [target], f.b.zero)
        return target
    pattern = f.b.cast(byte, U8)
    if isinstance(unit, Scalar) and unit.is_integer and isinstance(pattern, Const):
        pattern = const(unit, from_bytes(bytes([int(pattern.value)]) * unit.size, unit))

    def fill(address: Value, ctype: CType) -> None:
        with f.b.count(const(I32, count_leaves(ctype))) as index:
            f.b.store(f.b.element(address, index, pattern.type.size), pattern)

    _each_unit(f, size, pattern.type, [target], fill)
    return target


def _pipeline_memcpy(f: Frame, node: Node) -> None:
    target, source, size, zeros = (value for (value,) in scalars_of_arguments(f, node.referenced or node, node))
    f.at(node)
    unit, present = sole_scalar(pointee_layout(f, node.arguments[1])), f.b.apply("sub", size, zeros)
    for each in SIZES:
        with f.b.when(f.b.apply("eq", size, each)):
            copy_async(f.b, target, source, each, present, unit)


_BY_SYNTAX: dict[str, Callable[[Frame, Node], Value | None]] = {
    "__pipeline_memcpy_async": _pipeline_memcpy,
    "printf": _printf,
    "memcpy": _memcpy,
    "memset": _memset,
    "addressof": lambda f, node: f.place(node.arguments[0]).address,
}

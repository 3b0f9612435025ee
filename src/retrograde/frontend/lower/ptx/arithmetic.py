"""The instructions that compute. An approximation becomes CUDA's nearest function, and `.ftz` flushes nothing."""

from __future__ import annotations

from retrograde.frontend.lower.ptx.registers import Registers
from retrograde.frontend.lower.ptx.syntax import PAIRS, TYPES, Instruction, NotUnderstood, elements
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value, const
from retrograde.ir.types import BOOL, F32, F64, I32, I64, U32, U64, UNSIGNED, Scalar, computed_as

_ROUNDINGS = ("rn", "rz", "rm", "rp")
_SUFFIXES = dict(zip(_ROUNDINGS, ("rn", "rz", "rd", "ru"), strict=True))
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_APPROXIMATE = {
    "ex2": "exp2f",
    "lg2": "__log2f",
    "sin": "__sinf",
    "cos": "__cosf",
    "tanh": "__tanhf",
    "div": "__fdividef",
}
_LIBRARY = {"abs": "fabs", "min": "fmin", "max": "fmax", "fma": "fma", "mad": "fma", "sqrt": "sqrt", "rsqrt": "rsqrt"}
_ARITY = {
    **dict.fromkeys(("neg", "abs", "not", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "and", "or", "xor", "shl", "shr"), 2),
    **dict.fromkeys(("fma", "mad"), 3),
}
_TESTS = {"eq": ("eq", 1), "ne": ("ne", 1), "lt": ("lt", 1), "le": ("le", 1), "gt": ("lt", -1), "ge": ("le", -1)}


def compute(r: Registers, op: Instruction) -> None:
    if op.name not in _ARITY or len(op.operands) != 1 + _ARITY[op.name] or len(op.types) != 1:
        raise NotUnderstood
    b, (target, *sources), type = r.b, op.operands, TYPES[op.types[0]]
    if half := PAIRS.get(op.types[0]):
        pairs = [r.read(source, U32) for source in sources]
        lanes = [[b.apply("part", pair, const(I32, at), type=half) for pair in pairs] for at in range(2)]
        r.write(target, b.apply("pack", *(_on_floats(b, op, values) for values in lanes), type=U32))
    elif type.is_float:
        r.write(target, _on_floats(b, op, [r.read(source, type) for source in sources]))
    else:
        r.write(target, _on_integers(r, op, type))


def _on_floats(b: Builder, op: Instruction, values: list[Value]) -> Value:
    op.allow(*_ROUNDINGS, "ftz", "sat", "approx", "full")
    name, stored = op.name, values[0].type
    type = computed_as(stored)
    values = [b.cast(value, type) for value in values]
    rounding = next((_SUFFIXES[word] for word in op.modifiers if word in _SUFFIXES), "")
    if name == "rcp":
        name, values = "div", [const(type, 1), *values]
    if rounding and stored is type and name in ("fma", "mad"):
        function = f"__fma{'f' if type is F32 else ''}_{rounding}"
    elif rounding and stored is type:
        function = f"__{'f' if type is F32 else 'd'}{name}_{rounding}"
    elif name in _APPROXIMATE and "approx" in op.modifiers and type is F32:
        function = _APPROXIMATE[name]
    elif name in _LIBRARY:
        function = _LIBRARY[name] + ("f" if type is F32 else "")
    elif name in ("add", "sub", "mul", "div", "neg"):
        function = name
    else:
        raise NotUnderstood
    return b.cast(_saturated(b, op, b.apply(function, *values)), stored)


def _saturated(b: Builder, op: Instruction, value: Value) -> Value:
    if "sat" in op.modifiers and value.type is not F32:
        raise NotUnderstood
    return b.apply("__saturatef", value) if "sat" in op.modifiers else value


def _on_integers(r: Registers, op: Instruction, type: Scalar) -> Value:
    b, name, sources = r.b, op.name, op.operands[1:]
    op.allow("lo", *(["wide"] if type.size == 4 else []))
    if type.size < 4 and type is not BOOL:
        raise NotUnderstood
    if name in ("shl", "shr"):
        return _shifted(b, name, r.read(sources[0], type), r.read(sources[1], U32))
    # PTX wraps round, where C++'s signed arithmetic may not.
    wraps = U64 if "wide" in op.modifiers else UNSIGNED[type.size]
    if name in ("add", "sub", "neg", "mul", "mad"):
        extended = I64 if type.is_signed and wraps is U64 else wraps
        values = [b.cast(b.cast(r.read(source, type), extended), wraps) for source in sources[:2]]
        result = b.apply("mul" if name == "mad" else name, *values)
        return b.apply("add", result, r.read(sources[2], wraps)) if name == "mad" else result
    if name not in ("min", "max", "abs", "and", "or", "xor", "not"):
        raise NotUnderstood
    return b.apply(name, *(r.read(source, type) for source in sources))


def _shifted(b: Builder, name: str, value: Value, count: Value) -> Value:
    """Unlike C++, PTX allows any count."""
    last = 8 * value.type.size - 1
    shifted = b.apply(name, value, b.apply("min", count, last))
    return shifted if value.type.is_signed else b.apply("select", b.apply("le", count, last), shifted, 0)


def move(r: Registers, op: Instruction) -> None:
    op.allow(operands=2)
    b, type, (targets, sources) = r.b, TYPES[op.types[0]], map(elements, op.operands)
    piece = UNSIGNED.get(type.size // max(len(targets), len(sources)))
    if piece is None:
        raise NotUnderstood
    if len(sources) > 1:
        r.write(targets[0], b.apply("pack", *(r.read(source, piece) for source in sources), type=type))
    elif len(targets) > 1:
        whole = r.read(sources[0], type)
        for at, target in enumerate(targets):
            r.write(target, b.apply("part", whole, const(I32, at), type=piece))
    else:
        r.write(targets[0], r.read(sources[0], type))


def convert(r: Registers, op: Instruction) -> None:
    if op.types == ["tf32", "f32"]:
        op.allow("rna", operands=2, types=2)
        r.write(op.operands[0], r.b.apply("tf32", r.read(op.operands[1], F32)))
        return
    op.allow("rn", "ftz", "sat", *_TO_WHOLE, types=2)
    b, (target, *sources), (to, start) = r.b, op.operands, (TYPES[name] for name in op.types)
    half, always_saturates = PAIRS.get(op.types[0]), start.is_float and to.is_integer and to.size >= 4
    if (
        op.types[1] in PAIRS
        or len(sources) != (2 if half else 1)
        or ("sat" in op.modifiers and to is not F32 and not always_saturates)
    ):
        raise NotUnderstood
    values = [r.read(source, start) for source in sources]
    if half:
        r.write(target, b.apply("pack", *(b.cast(value, half) for value in reversed(values)), type=U32))
        return
    (value,), whole = values, next((word for word in op.modifiers if word in _TO_WHOLE), None)
    if whole:
        value = b.cast(value, computed_as(start))
    if whole and to.is_float:
        value = b.apply(_TO_WHOLE[whole] + ("" if start is F64 else "f"), value)
    elif whole:
        if to.size < 4:
            raise NotUnderstood
        integer = ("" if to.is_signed else "u") + ("int" if to.size == 4 else "ll")
        value = b.apply(f"__{value.type.cuda}2{integer}_{_SUFFIXES[whole[:2]]}", value, type=to)
    r.write(target, b.cast(value, to) if always_saturates else _saturated(b, op, b.cast(value, to)))


def compare(r: Registers, op: Instruction) -> None:
    op.allow(*_TESTS, "ftz", operands=3)
    tests, type = op.modifiers & _TESTS.keys(), TYPES[op.types[0]]
    if len(tests) != 1 or op.types[0] in PAIRS:
        raise NotUnderstood
    b, (function, order) = r.b, _TESTS[min(tests)]
    left, right = [b.cast(r.read(source, type), computed_as(type)) for source in op.operands[1:]][::order]
    if function == "ne" and type.is_float:  # it is false of a NaN
        r.write(op.operands[0], b.apply("or", b.apply("lt", left, right), b.apply("lt", right, left)))
    else:
        r.write(op.operands[0], b.apply(function, left, right))


def select(r: Registers, op: Instruction) -> None:
    op.allow(operands=4)
    target, *choices, condition = op.operands
    values = (r.read(choice, TYPES[op.types[0]]) for choice in choices)
    r.write(target, r.b.apply("select", r.read(condition, BOOL), *values))


def permute(r: Registers, op: Instruction) -> None:
    op.allow(operands=4)
    *words, selector = (r.read(source, U32) for source in op.operands[1:])
    if not isinstance(selector, Const) or int(selector.value) & 0x8888:  # these bits spread a byte's sign
        raise NotUnderstood
    r.write(op.operands[0], r.b.apply("__byte_perm", *words, selector))

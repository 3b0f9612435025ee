"""Lowers inline PTX, as operations if it is understood. The rest is printed back as it was written."""

from __future__ import annotations

import json
import re
from typing import Literal

from retrograde.frontend.clang.kinds import CASTS
from retrograde.frontend.clang.layout import refusal, scalar_of
from retrograde.frontend.clang.libclang import clang, text_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.frontend.lower.intrinsics import pointee_layout
from retrograde.frontend.lower.ptx.registers import Registers
from retrograde.frontend.lower.ptx.statements import lower_instructions
from retrograde.frontend.lower.ptx.syntax import NotUnderstood
from retrograde.ir.core import Value, const
from retrograde.ir.ops import Opaque
from retrograde.ir.types import POINTER, sole_scalar

_TOUCHES_MEMORY = re.compile(r"\[")
_COOPERATES = re.compile(r"\b(bar|barrier|mbarrier|shfl|vote|match|redux|exit|ret|bra)\b")
_TENSOR_CORES = re.compile(r"\b(?:w?g?mma|tcgen05|(?:ld|st|mov)matrix)\b[\w.:]*")
_BULK_COPIES = re.compile(r"\b(?:cp\.(?:reduce\.)?async\.bulk|tensormap)\b[\w.:]*")
_READS_STATE = re.compile(r"%%[a-z]|\bactivemask\b|\.cc\b|\b(addc|subc|madc)\b")
_IN_SHARED_MEMORY = re.compile(r"\.shared\b")


def lower_assembly(f: Frame, node: Node) -> None:
    code = _as_written(text_of(clang.Cursor_getGCCAssemblyTemplate(node.cursor)))
    outputs = [(constraint, f.place(operand)) for constraint, operand in node.assembly_operands("Output")]
    inputs = [(constraint, _input(f, operand)) for constraint, operand in node.assembly_operands("Input")]
    f.at(node)
    try:
        with f.b.inside() as region:
            _translate(f, node, code, outputs, inputs)
    except NotUnderstood:
        _print_back(f, code, outputs, inputs)
    else:
        f.b.region.ops += region.ops


def _input(f: Frame, operand: Node) -> Value:
    """A pointer that is cast to an integer here stays a pointer."""
    inner = operand.bare.operands[-1] if operand.bare.kind in CASTS else operand
    return f.value(inner if inner.type.is_pointer and operand.type.size == POINTER.size else operand)


def _translate(
    f: Frame, node: Node, code: str, outputs: list[tuple[str, Lvalue]], inputs: list[tuple[str, Value]]
) -> None:
    registers = Registers(f.b)
    if any(constraint.isdigit() for constraint, _ in inputs):
        raise NotUnderstood
    for at, (constraint, place) in enumerate(outputs):
        registers.declare(f"%{at}", f.load(place) if constraint.startswith("+") else const(scalar_of(place.type), 0))
    for at, ((_, value), (_, operand)) in enumerate(zip(inputs, node.assembly_operands("Input"), strict=True)):
        name = f"%{len(outputs) + at}"
        registers.declare(name, value)
        if value.type is POINTER:
            registers.units[name] = sole_scalar(pointee_layout(f, operand))
    lower_instructions(registers, code)
    for at, (_, place) in enumerate(outputs):
        f.store(place, registers.value(f"%{at}"))


def _print_back(f: Frame, code: str, outputs: list[tuple[str, Lvalue]], inputs: list[tuple[str, Value]]) -> None:
    operands = [value for _, value in inputs]
    effect = _effect(code, operands)
    seeds = ""
    for at, (constraint, place) in enumerate(outputs):
        if constraint.startswith("+"):
            seeds += f"{{r{at}}} = {{{len(operands)}}}; "
            operands.append(f.load(place))
    quoted = json.dumps(code).replace("{", "{{").replace("}", "}}")
    written = ", ".join(f'"{constraint}"({{r{at}}})' for at, (constraint, _) in enumerate(outputs))
    read = ", ".join(f'"{constraint}"({{{at}}})' for at, (constraint, _) in enumerate(inputs))
    clobbers = ' : "memory"' if effect == "memory" else ""
    template = f"{seeds}asm{'' if effect == 'none' else ' volatile'}({quoted} : {written} : {read}{clobbers});"
    types = [scalar_of(place.type) for _, place in outputs]
    op = f.b.add(Opaque("inline PTX", template, operands, types, effect, gpu_only=True, advice=f.advice))
    for (_, place), result in zip(outputs, op.results, strict=True):
        f.store(place, result)


def _as_written(template: str) -> str:
    """libclang gives LLVM's spelling: `$0` for `%0`, `%` for `%%`, and `$$` for `$`."""
    template = template.replace("%", "%%")
    return re.sub(r"\$\$|\$(\{)?(\d+)(?(1)\})", lambda match: f"%{match[2]}" if match[2] else "$", template)


def _effect(code: str, operands: list[Value]) -> Literal["none", "unordered", "memory"]:
    if found := _TENSOR_CORES.search(code):
        raise refusal(
            f"the tensor core instruction {found[0]} is not supported",
            "Use nvcuda::wmma, or mma.sync with 16 rows of f16, bf16 or tf32.",
        )
    if found := _BULK_COPIES.search(code):
        raise refusal(f"the bulk copy engine's instruction {found[0]} is not supported", "Use cp.async.")
    if _COOPERATES.search(code):
        raise refusal(
            "inline PTX that branches or makes threads cooperate is not supported",
            "Use CUDA's function for it, such as __shfl_sync or __syncthreads.",
        )
    if _TOUCHES_MEMORY.search(code):
        # An address in shared memory is not the number that the hardware expects.
        if _IN_SHARED_MEMORY.search(code) or not any(operand.type is POINTER for operand in operands):
            raise refusal(
                "this inline PTX is not understood, and takes its address as an integer or in shared memory",
                'Use a plain load or store, or pass a pointer to global memory with the constraint "l".',
            )
        return "memory"
    return "unordered" if _READS_STATE.search(code) else "none"

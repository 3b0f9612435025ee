"""Lowers inline PTX, which is printed back as it was written."""

from __future__ import annotations

import json
import re
from typing import Literal

from retrograde.frontend.clang.layout import refusal, scalar_of
from retrograde.frontend.clang.libclang import clang, text_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.frame import Frame
from retrograde.ir.core import Value
from retrograde.ir.ops import LaunchValue, Opaque
from retrograde.ir.types import POINTER

_TOUCHES_MEMORY = re.compile(r"\[")
_COOPERATES = re.compile(r"\b(bar|barrier|mbarrier|shfl|vote|match|redux|exit|ret|bra)\b")
_TENSOR_CORES = re.compile(r"\b(w?g?mma|tcgen05|(ld|st|mov)matrix)\b")
_READS_STATE = re.compile(r"%%[a-z]|\bactivemask\b|\.cc\b|\b(addc|subc|madc)\b")
_LANE = re.compile(r"\s*mov\.[usb]32\s+%0\s*,\s*%%laneid\s*;\s*")


def lower_assembly(f: Frame, node: Node) -> None:
    code = _as_written(text_of(clang.Cursor_getGCCAssemblyTemplate(node.cursor)))
    outputs = [(constraint, f.place(operand)) for constraint, operand in node.assembly_operands("Output")]
    inputs = [(constraint, f.value(operand)) for constraint, operand in node.assembly_operands("Input")]
    f.at(node)
    if _LANE.fullmatch(code):
        f.store(outputs[0][1], f.b.cast(_lane(f), scalar_of(outputs[0][1].type)))
        return
    if not code.strip() and not outputs:
        return  # it only restrains the C++ compiler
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
    return re.sub(r"\$\$|\$\{?(\d+)\}?", lambda match: f"%{match[1]}" if match[1] else "$", template)


def _effect(code: str, operands: list[Value]) -> Literal["none", "unordered", "memory"]:
    if _TENSOR_CORES.search(code):
        raise refusal("tensor core instructions are not supported", "Write the product as loops of multiply-adds.")
    if _COOPERATES.search(code):
        raise refusal(
            "inline PTX that branches or makes threads cooperate is not supported",
            "Use CUDA's function for it, such as __shfl_sync or __syncthreads.",
        )
    if _TOUCHES_MEMORY.search(code):
        if not any(operand.type is POINTER for operand in operands):
            raise refusal(
                "this inline PTX takes its address as an integer, so the array that it touches is not known",
                'Pass the pointer itself, with the constraint "l", or use a plain load or store.',
            )
        return "memory"
    return "unordered" if _READS_STATE.search(code) else "none"


def _lane(f: Frame) -> Value:
    rank = f.b.add(LaunchValue("threadIdx", 2)).result
    for axis in (1, 0):
        rank = f.b.apply("mul", rank, f.b.add(LaunchValue("blockDim", axis)).result)
        rank = f.b.apply("add", rank, f.b.add(LaunchValue("threadIdx", axis)).result)
    return f.b.apply("rem", rank, 32)

"""Splits the text of an `asm` statement into instructions."""

from __future__ import annotations

import re
from typing import NamedTuple

from retrograde.ir.types import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64

TYPES = {
    **{"pred": BOOL, "f16": F16, "bf16": BF16, "f32": F32, "tf32": F32, "f64": F64, "f16x2": U32, "bf16x2": U32},
    **{f"s{8 * type.size}": type for type in (I8, I16, I32, I64)},
    **{f"{kind}{8 * type.size}": type for kind in "ub" for type in (U8, U16, U32, U64)},
}
PAIRS = {"f16x2": F16, "bf16x2": BF16}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[%\w]+)\s+)?(\.reg\s*)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*")


class NotUnderstood(Exception):
    """The statement is then printed back as it was written."""


class Instruction(NamedTuple):
    """`@guard name.modifiers.types operands;`. A declaration of registers has the name "reg"."""

    guard: str
    name: str
    modifiers: frozenset[str]
    types: list[str]
    operands: list[str]

    def allow(self, *modifiers: str, operands: int | None = None, types: int = 1) -> None:
        """Nothing that it says may be overlooked."""
        if self.modifiers - {*modifiers} or operands not in (None, len(self.operands)) or len(self.types) != types:
            raise NotUnderstood


def instructions(code: str) -> list[Instruction]:
    """The braces of scopes are dropped, so a name must be declared only once."""
    found = []
    for statement in _COMMENT.sub(" ", code).split(";"):
        if not (text := statement.lstrip("{} \t\r\n")):
            continue
        if not (match := _INSTRUCTION.fullmatch(text)):
            raise NotUnderstood
        guard, declares, opcode, rest = match.groups("")
        name, *words = opcode.split(".")
        types = [word for word in words if word in TYPES]
        operands = ["".join(operand.split()) for operand in _OPERAND.findall(rest)]
        modifiers = frozenset(words) - {*types}
        found.append(Instruction("".join(guard.split()), "reg" if declares else name, modifiers, types, operands))
    return found


def elements(operand: str) -> list[str]:
    """Of a vector in braces, or else the operand alone."""
    return operand.strip("{}").split(",")

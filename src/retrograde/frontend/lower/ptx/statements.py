"""Lowers the instructions of one `asm` statement, if all of them are understood."""

from __future__ import annotations

from collections.abc import Callable

from retrograde.frontend.lower.ptx import arithmetic, matrices, transfers
from retrograde.frontend.lower.ptx.registers import Registers
from retrograde.frontend.lower.ptx.syntax import TYPES, Instruction, instructions
from retrograde.ir.core import const
from retrograde.ir.types import BOOL


def _declare(r: Registers, op: Instruction) -> None:
    op.allow()
    for name in op.operands:
        r.declare(name, const(TYPES[op.types[0]], 0))


_RULES: dict[str, Callable[[Registers, Instruction], None]] = {
    "reg": _declare,
    "mov": arithmetic.move,
    "cvt": arithmetic.convert,
    "setp": arithmetic.compare,
    "selp": arithmetic.select,
    "prmt": arithmetic.permute,
    "ld": transfers.load_or_store,
    "st": transfers.load_or_store,
    "atom": transfers.add_atomically,
    "red": transfers.add_atomically,
    "cp": transfers.copy,
    "cvta": transfers.convert_address,
    "shfl": transfers.shuffle,
    "bar": transfers.barrier,
    "barrier": transfers.barrier,
    "mma": matrices.multiply,
    "ldmatrix": matrices.load_or_store,
    "stmatrix": matrices.load_or_store,
    "movmatrix": matrices.transpose,
    "prefetch": lambda r, op: None,
    "griddepcontrol": lambda r, op: None,
}


def lower_instructions(r: Registers, code: str) -> None:
    """Raises `NotUnderstood`, after which what it has emitted must be dropped."""
    for op in instructions(code):
        rule = _RULES.get(op.name, arithmetic.compute)
        if op.guard:
            with r.b.when(r.read(op.guard, BOOL)):
                rule(r, op)
        else:
            rule(r, op)

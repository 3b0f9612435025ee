"""The operands of PTX instructions: registers, which are local variables, literals and addresses."""

from __future__ import annotations

import re
from typing import Any, cast

from retrograde.frontend.lower.memory import MemoryBuilder
from retrograde.frontend.lower.ptx.syntax import NotUnderstood
from retrograde.ir.core import Buffer, Value, const
from retrograde.ir.numbers import from_bytes
from retrograde.ir.ops import WARP, LaunchValue
from retrograde.ir.types import BOOL, F32, F64, I64, POINTER, UNSIGNED, Scalar

_SPECIAL = {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}
_INTEGER = re.compile(r"(-?(?:0[xX][\da-fA-F]+|[1-9]\d*|0))U?")
_FLOAT_BITS = re.compile(r"0[fF][\da-fA-F]{8}|0[dD][\da-fA-F]{16}")
_DECIMAL = re.compile(r"-?\d+\.\d*(?:[eE][-+]?\d+)?")
_ADDRESS = re.compile(r"\[([%\w]+)(?:\+(.+))?\]")


class Registers:
    def __init__(self, b: MemoryBuilder) -> None:
        self.b = b
        self.cells: dict[str, Buffer] = {}
        self.given: dict[str, Value] = {}  # what a register holds, until an instruction writes to it
        self.units: dict[str, Scalar | None] = {}  # the scalars that a pointer's C++ type points to

    def declare(self, name: str, value: Value) -> None:
        if name in self.cells or not re.fullmatch(r"%*\w+", name):
            raise NotUnderstood
        self.cells[name], self.given[name] = self.b.cell("", value), value

    def type_of(self, name: str) -> Scalar:
        type = self.cells[name].element if name in self.cells else None
        if type is None:
            raise NotUnderstood
        return type

    def value(self, name: str) -> Value:
        return self.given.get(name) or self.b.load(self.cells[name], self.type_of(name))

    def read(self, operand: str, type: Scalar) -> Value:
        if operand.startswith("!") and type is BOOL:
            return self.b.apply("not", self.read(operand[1:], type))
        return self._as(self.value(operand) if operand in self.cells else self._immediate(operand, type), type)

    def write(self, name: str, value: Value) -> None:
        if name != "_":
            value = self._as(value, self.type_of(name))
            self.b.store(self.cells[name], value)
            self.given.pop(name, None)

    def address(self, operand: str, is_shared: bool) -> Value:
        """An integer stands for a pointer only in shared memory, where `passes/addresses.py` finds its array."""
        match = _ADDRESS.fullmatch(operand)
        if not match or not (is_shared or self.type_of(match[1]) is POINTER) or match[1] not in self.cells:
            raise NotUnderstood
        base = self.b.cast(self.value(match[1]), POINTER)
        return self.b.element(base, self.read(match[2], I64), 1) if match[2] else base

    def unit_at(self, address: str) -> Scalar | None:
        match = _ADDRESS.fullmatch(address)
        return self.units.get(match[1]) if match else None

    def lane(self) -> Value:
        b = self.b
        rank = b.add(LaunchValue("threadIdx", 2)).result
        for axis in (1, 0):
            rank = b.apply("mul", rank, b.add(LaunchValue("blockDim", axis)).result)
            rank = b.apply("add", rank, b.add(LaunchValue("threadIdx", axis)).result)
        return b.apply("rem", rank, WARP)

    def _immediate(self, operand: str, type: Scalar) -> Value:
        if operand == "%%laneid":
            return self.lane()
        if special := re.fullmatch(r"%%(n?tid|n?ctaid)\.([xyz])", operand):
            return self.b.add(LaunchValue(cast(Any, _SPECIAL[special[1]]), "xyz".index(special[2]))).result
        if _FLOAT_BITS.fullmatch(operand):
            written = F32 if operand[1] in "fF" else F64
            if type.is_float:
                return const(type, from_bytes(bytes.fromhex(operand[2:])[::-1], written))
            return const(UNSIGNED[written.size], int(operand[2:], 16))
        if type.is_float and _DECIMAL.fullmatch(operand):
            return const(type, float(operand))
        if not type.is_float and (integer := _INTEGER.fullmatch(operand)):
            return const(type, int(integer[1], 0))
        raise NotUnderstood

    def _as(self, value: Value, type: Scalar) -> Value:
        """Integers are cut or extended, as `ld`, `st` and `cvt` do. All else keeps its bits."""
        if value.type is type or (type.is_integer and not value.type.is_float):
            return self.b.cast(value, type)
        if value.type.size != type.size or POINTER in (value.type, type):
            raise NotUnderstood
        return self.b.apply("bitcast", value, type=type)

"""Runs the IR of a static variable's initialiser, to find its bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from retrograde.errors import SourceError
from retrograde.ir.core import Buffer, Const, Op, Region, Space, Value
from retrograde.ir.numbers import evaluate, from_bytes, to_bytes
from retrograde.ir.ops import Alloc, Apply, Call, If, Jump, Label, Load, Offset, Scope, Store, While
from retrograde.ir.types import POINTER

_MAX_STEPS = 2_000_000


class _ConstantBytes:
    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        self.pointers: dict[int, Any] = {}


class _ConstantAddress(NamedTuple):
    target: _ConstantBytes
    offset: int


class Interpreter:
    """`contents` gives the bytes of another table."""

    def __init__(self, contents: Callable[[Buffer], bytes]) -> None:
        self.contents = contents
        self.steps = 0

    def initial_bytes(self, initializer: Region, size: int) -> bytes:
        """`initializer` takes the variable's address."""
        variable = _ConstantBytes(bytes(size))
        self._run(initializer, {initializer.params[0]: _ConstantAddress(variable, 0)})
        if any(variable.pointers.values()):
            raise SourceError(None, "a static variable that holds an address is not supported", "Hold an index.")
        return bytes(variable.data)

    def _get(self, value: Value, known: dict[Value, Any]) -> Any:
        if isinstance(value, Const):
            return value.value
        if value not in known and isinstance(value, Buffer):
            if value.space is not Space.TABLE:
                raise SourceError(None, f"an initial value that depends on '{value.name}' is not supported")
            known[value] = _ConstantAddress(_ConstantBytes(self.contents(value)), 0)
        return known[value]

    def _run(self, region: Region, known: dict[Value, Any]) -> Label | None:
        """Gives the label that it jumped to, if any."""
        for op in region.ops:
            self.steps += 1
            if self.steps > _MAX_STEPS:
                raise SourceError(op.span, "this initial value takes too long to compute", "Set it from Python.")
            operands = [self._get(value, known) for value in op.operands]
            if isinstance(op, Jump | Scope | If | While):
                if label := self._control(op, operands, known):
                    return label
            else:
                known.update(zip(op.results, self._compute(op, operands), strict=True))
        return None

    def _control(self, op: Op, operands: list[Any], known: dict[Value, Any]) -> Label | None:
        if isinstance(op, Jump):
            return op.label
        if isinstance(op, While):
            test, body = op.regions
            label = None if op.test_first else self._run(body, known)
            while not label and not self._run(test, known) and self._get(test.yields[0], known):
                label = self._run(body, known)
            return label
        region = op.regions[0 if isinstance(op, Scope) or operands[0] else 1]
        label = self._run(region, known)
        known.update(zip(op.results, (self._get(value, known) for value in region.yields), strict=True))
        return None if isinstance(op, Scope) and label is op.label else label

    def _compute(self, op: Op, operands: list[Any]) -> list[Any]:
        if isinstance(op, Alloc):
            return [_ConstantAddress(_ConstantBytes(bytes(op.buffer.size or 0)), 0)]
        if isinstance(op, Call):
            body = op.callee.body
            known = dict(zip(body.params, operands, strict=True))
            self._run(body, known)
            return [self._get(value, known) for value in body.yields]
        if isinstance(op, Offset) and operands[0]:
            return [_ConstantAddress(operands[0].target, operands[0].offset + operands[1] * op.stride)]
        if isinstance(op, Load | Store) and operands[0]:
            return _access(op, *operands)
        if isinstance(op, Apply) and op.operands[-1].type is not POINTER:
            result = evaluate(op.function, operands, op.operands[-1].type, op.result.type)
            if result is not None:
                return [result]
        raise SourceError(op.span, "this initial value cannot be computed when compiling", "Set it from Python.")


def _access(op: Load | Store, address: _ConstantAddress, _index: int, value: Any = None) -> list[Any]:
    target, start = address
    end = start + op.type.size
    if start < 0 or end > len(target.data):
        raise SourceError(op.span, "this initial value is computed with an access out of bounds")
    if isinstance(op, Load):
        return [
            target.pointers.get(start, 0) if op.type is POINTER else from_bytes(bytes(target.data[start:end]), op.type)
        ]
    if op.type is POINTER:
        target.pointers[start] = value
    else:
        target.data[start:end] = to_bytes(value, op.type)
    return []

"""A builder that simplifies and shares as it goes, for straight code that is never simplified afterwards."""

from __future__ import annotations

from retrograde.compiler.passes.algebra import simpler
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Value
from retrograde.ir.numbers import Number
from retrograde.ir.ops import Apply
from retrograde.ir.types import Scalar


class FoldingBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.known: dict[object, Value] = {}

    def apply(self, function: str, *operands: Value | Number, type: Scalar | None = None, name: str = "") -> Value:
        result = Builder().apply(function, *operands, type=type)
        op = result.op
        if isinstance(op, Apply):
            key = (function, result.type, *op.operands)
            if key not in self.known:
                self.known[key] = simpler(self.apply, function, op.operands, result.type) or self.add(op).result
            result = self.known[key]
        if not isinstance(result, Const):
            result.name = result.name or name
        return result

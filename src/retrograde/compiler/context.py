"""What the steps that schedule one gradient share."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.ownership import Oracle
from retrograde.compiler.passes.folding import FoldingBuilder
from retrograde.errors import Span
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Const, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.numbers import Number
from retrograde.ir.ops import Alloc, Apply, Require
from retrograde.ir.types import I64
from retrograde.plan.guards import Guard
from retrograde.plan.request import Request


class Context:
    def __init__(self, launch: Launch, request: Request, inputs: Sequence[Number] | None, sizes: Sequence[int]) -> None:
        self.request = request
        self.name = launch.blocks.name
        self.params = list(launch.params)
        self.oracle = Oracle(self.params, inputs, sizes)
        self.host = FoldingBuilder()  # the plan, so far
        self.scratch_limit = Value(I64, "scratch_limit")  # negative for none
        self.limited = self.host.apply("le", 0, self.scratch_limit)
        self.scratch_used: Value = const(I64, 0)
        self.notes: dict[str, None] = {}
        self.coarsened: set[Launch] = set()
        self._on_host: dict[Value, Value] = {}

    def uses(self, optimisation: str) -> bool:
        return optimisation in self.request.optimisations

    def prefers(self, condition: Value) -> bool:
        """As `oracle.holds`, where the plan is right either way and only its speed depends on the answer."""
        if isinstance(condition, Const) or condition not in self.oracle.uniform:
            return self.oracle.holds(condition)
        return self.oracle.ask(Guard("true", symbol=self.oracle.symbol(condition), advisory=True))

    def is_few(self, count: Value, most: int) -> bool:
        return self.prefers(Builder().apply("le", count, most))

    def note(self, subject: str, span: Span | None, text: str) -> None:
        self.notes[f"{subject}{f' (line {span.line})' if span else ''}: {text}"] = None

    def scratch_left(self) -> Value:
        return self.host.apply("sub", self.scratch_limit, self.scratch_used)

    def require_scratch(self, size: Value) -> Value:
        """Checks that `size` more bytes are within the limit, and gives the total."""
        host = self.host
        total = host.apply("add", self.scratch_used, size)
        enough = host.apply("or", host.apply("not", self.limited), host.apply("le", total, self.scratch_limit))
        message = "scratch_limit is {} bytes, and this gradient needs at least {}"
        host.add(Require(enough, message, [self.scratch_limit, total]))
        return total

    def allocate(self, buffer: Buffer, size: Value) -> Buffer:
        self.scratch_used = self.require_scratch(size)
        return self.host.add(Alloc(buffer, size)).buffer

    def on_host(self, symbol: Value) -> Value:
        """The host's copy of a value that is the same for the whole launch."""
        op = symbol.op
        if isinstance(op, Apply) and symbol not in self._on_host:
            operands = map(self.on_host, op.operands)
            self._on_host[symbol] = self.host.apply(op.function, *operands, type=symbol.type, name=symbol.name)
        return self._on_host.get(symbol, symbol)

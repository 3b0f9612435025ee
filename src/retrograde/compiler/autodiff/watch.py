"""Instruments the reverse transform, so that a run can say where a NaN or an infinity starts.

Each term is shown to `rg::drops` (csrc/retrograde_watch.cuh) with the operation that made it, and is zero if that
says so. With every bad term dropped the gradient is finite, so letting them back in shows which one does the harm.

    d_x = 0.5 * d / r;   ->   t = 0.5 * d / r; d_x = rg::drops(watch, block, thread, site, d, t, r, x) ? 0 : t;
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.flow import breadth_first
from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.errors import Span
from retrograde.ir.builder import Builder
from retrograde.ir.core import TRUE, Const, Op, Region, Value, const
from retrograde.ir.launch import Launch, linear_index
from retrograde.ir.ops import Access, Apply, Custom, Load, Opaque
from retrograde.ir.types import BOOL, F64, I32, U64

_MOVES = ("select", "only_if", "with_slope", "detach", "neg")  # they make no new number
_MOST_OPERANDS = 4
_NOTHING: Value = const(F64, 0)


class Operation(NamedTuple):
    """What a site stands for."""

    span: Span | None
    function: str
    rule: str | None
    operands: tuple[str, ...]  # the user's name for each, or ""
    by: int | None = None  # the operand that gets the term
    custom: str = ""  # the function within whose custom derivative it stands


class Watcher:
    def __init__(self, launch: Launch) -> None:
        """Gives the launch one more argument, the address of the `rg::Watch`. No pass takes it for an array."""
        self.launch, self.memory = launch, Value(U64, "watch")
        launch.params.append(self.memory)
        self.sites: list[Operation] = []

    def term(
        self, b: Builder, op: Apply, by: int, alive: Value, d: Value, term: Value, active: Container[object]
    ) -> Value:
        """`op` turned `d` into `term`. The constants that it uses are watched too, as they have no reverse."""

        def constants(made: Apply) -> list[Apply]:
            values = [value for value in made.operands if value.type.is_float and value not in active]
            return [value.op for value in values if isinstance(value.op, Apply)]

        for each in breadth_first([op], constants):
            if each.function not in _MOVES:
                shown = (d, term) if each is op else (_NOTHING, _NOTHING)
                site = _operation(each, by=by if each is op else None)
                term = self.watched(b, site, term, alive, [*shown, each.result, *each.operands])
        return term

    def custom(self, call: Custom, derivative: Region) -> None:
        """In the user's own derivative, each result counts as a term. So does a literal NaN."""

        def checked(b: Builder, value: Value) -> Value:
            if not (isinstance(value, Const) and math.isnan(value.value)):
                return value
            site = Operation(b.span or call.span, "NAN", None, (), custom=call.name)
            return self.watched(b, site, value, TRUE, [_NOTHING, value])

        def is_primal(value: Value) -> bool:
            is_loaded = isinstance(value.op, Load) and not isinstance(value.op.buffer, ShadowBuffer)
            return is_loaded or isinstance(value, Const) or value in call.operands

        def rule(b: Builder, op: Op) -> list[Value] | None:
            op.operands = [checked(b, value) for value in op.operands]
            if not isinstance(op, Apply) or not op.result.type.is_float or op.function in _MOVES:
                return None
            result, site = b.add(op.clone({})).result, _operation(op, custom=call.name)
            earlier = [b.cast(value, F64) for value in op.operands if value.type.is_float and not is_primal(value)]
            d = functools.reduce(functools.partial(b.apply, "add"), earlier, _NOTHING)  # finite if they all are
            return [self.watched(b, site, result, TRUE, [d, result, _NOTHING, *op.operands])]

        rewrite(rule, derivative)
        derivative.yields = [checked(Builder(derivative, call.span), value) for value in derivative.yields]

    def watched(self, b: Builder, site: Operation, term: Value, alive: Value, shown: Sequence[Value]) -> Value:
        launch, padded = self.launch, [*shown, *[_NOTHING] * (3 + _MOST_OPERANDS - len(shown))]
        block = linear_index(b, launch.block_index, launch.grid)
        thread = linear_index(b, launch.thread_index, launch.block)
        operands = [self.memory, block, thread, const(I32, len(self.sites)), alive, *(b.cast(v, F64) for v in padded)]
        self.sites.append(site)
        template = f"{{r0}} = rg::drops({', '.join(f'{{{at}}}' for at in range(len(operands)))});"
        drops = b.add(Opaque("check", template, operands, [BOOL], "unordered")).result
        return b.apply("select", drops, 0, term)


def _operation(op: Apply, by: int | None = None, custom: str = "") -> Operation:
    def name(value: Value) -> str:
        source: Access | None = value.op if isinstance(value.op, Load) else None
        return value.name or (f"{source.buffer.name}[...]" if source else "")

    return Operation(op.span, op.function, rule_name(op.function), tuple(map(name, op.operands)), by, custom)

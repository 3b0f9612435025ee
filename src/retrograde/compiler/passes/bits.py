"""Moves floats as floats, where the source moves them as some other type. Pointers must be resolved. No bit changes.

What then still passes through another type is a bit trick, which is refused if a derivative would have to follow it.

    int w = shuffle(((int*)x)[i]); h = low_half(w);   ->   h = shuffle(x[2 * i]); shuffle(x[2 * i + 1]);
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.moves import Moves, before_casts, passes_on
from retrograde.ir.builder import Builder, rebuild_inside_out
from retrograde.ir.core import Const, Op, Region, Space, Value, const, regions_in, substitute
from retrograde.ir.ops import BIT_TRICKS, Access, Apply, If, Load, Loop, Shuffle, Store, Wide, applied
from retrograde.ir.types import I32, I64, Scalar


def split(b: Builder, value: Value, piece: Scalar) -> list[Value]:
    if value.type.size == piece.size:
        return [join(b, [value], piece)]
    count = value.type.size // piece.size
    if isinstance(value, Const) and value is const(value.type, 0):
        return [const(piece, 0)] * count
    return [b.apply("part", value, const(I32, position), type=piece) for position in range(count)]


def join(b: Builder, pieces: Sequence[Value], type: Scalar) -> Value:
    if len(pieces) > 1:
        return b.apply("pack", *pieces, type=type)
    return pieces[0] if pieces[0].type is type else b.apply("bitcast", pieces[0], type=type)


def move_floats_as_floats(body: Region) -> bool:
    """Says whether it changed anything, which may show more once simplified. If not, each access's `puns` hold."""
    moves = Moves(body)
    moves.learn_from_memory(body)
    retyper = _Retyper(moves)
    retyper.retype(body)
    substitute(body, retyper.replaced)
    return retyper.changed


def is_computed(value: Value) -> bool:
    """As a counter is. Carrying that as floats would only hide its arithmetic."""
    op = value.op
    if any(narrow.type.is_integer and before_casts(narrow).type.is_float for narrow in applied(value, "cast") or ()):
        return False  # a 16-bit float's bits, promoted to an int
    return isinstance(op, Apply) and op.function not in BIT_TRICKS and not passes_on(op)


class _Retyper:
    def __init__(self, moves: Moves) -> None:
        self.moves, self.b, self.polynomials = moves, Builder(), Polynomials()
        self.replaced: dict[Value, Value] = {}
        self.changed = False

    def piece(self, value: Value, sources: Sequence[Value]) -> Scalar | None:
        piece = self.moves.holds(value)
        if not piece or piece.size > value.type.size or any(map(is_computed, sources)):
            return None
        self.changed = True
        return piece

    def retype(self, body: Region) -> None:
        runs = {op: run for region in regions_in(body) for op, run in self.runs(region).items()}
        for b, op in rebuild_inside_out(body):
            self.b = b
            if isinstance(op, Load | Store):
                self.access(op, runs.get(op))
            elif isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Loop):
                self.loop(op)
            elif isinstance(op, Shuffle) or (isinstance(op, Apply) and op.function == "select"):
                self.choice(op)
            else:
                b.add(op)

    def choice(self, op: Op) -> None:
        b, moved = self.b, passes_on(op)
        piece = self.piece(op.result, moved)
        if not piece:
            b.add(op)
            return
        results = []
        for parts in zip(*(split(b, value, piece) for value in moved), strict=True):
            copy = b.add(op.clone({}))
            copy.operands[1 : 1 + len(parts)], copy.result.type = parts, piece
            results.append(copy.result)
        self.replaced[op.result] = join(b, results, op.result.type)

    def branch(self, op: If) -> None:
        b = self.b
        b.add(op)
        for at, result in enumerate(list(op.results)):
            if piece := self.piece(result, [arm.yields[at] for arm in op.regions]):
                for arm in op.regions:
                    with b.inside(arm):
                        arm.yields += split(b, arm.yields[at], piece)
                parts = [op.add_result(piece, result.name) for _ in range(result.type.size // piece.size)]
                self.replaced[result] = join(b, parts, result.type)

    def loop(self, op: Loop) -> None:
        b, start, after = self.b, Builder(span=op.span), Builder(span=op.span)
        for row in op.carried():
            if piece := self.piece(row.param, [row.next]):
                inits = split(b, row.init, piece)
                params = [Value(piece, row.param.name) for _ in inits]
                with b.inside(op.body):
                    results = list(map(op.carry, inits, params, split(b, row.next, piece)))
                self.replaced[row.param] = join(start, params, row.param.type)
                self.replaced[row.result] = join(after, results, row.param.type)
        op.body.ops[:0] = start.region.ops
        b.region.ops += [op, *after.region.ops]

    def runs(self, region: Region) -> dict[Op, list[Access]]:
        """The accesses in a row that together move one float, as two of an `int4`'s do for a double."""
        found: dict[Op, list[Access]] = {}
        ops = [op for op in region.ops if not isinstance(op, Apply)]
        for at, first in enumerate(ops):
            piece = self.moves.holds(first) if isinstance(first, Load | Store) and first not in found else None
            if not piece or not isinstance(first, Access) or piece.size <= first.type.size:
                continue
            count, start = piece.size // first.type.size, self.polynomials.of(first.index)
            run = [
                op
                for step, op in enumerate(ops[at : at + count])
                if isinstance(op, type(first)) and op.buffer is first.buffer and op.type is first.type
                if self.polynomials.of(op.index) == start + step
            ]
            wide, buffer = first.wide, first.buffer
            aligned = piece in first.puns.declared or (
                buffer.space is not Space.GLOBAL and buffer.alignment >= piece.size
            )
            in_wide = wide and wide.size >= piece.size and wide.offset % piece.size == 0
            if len(run) == count and (in_wide or (aligned and all(n % count == 0 for _, n in start))):
                found |= dict.fromkeys(run, run)
        return found

    def access(self, op: Load | Store, run: list[Access] | None) -> None:
        piece = self.moves.holds(run[0] if run else op)
        if piece and run:
            self.merge(op, run, piece)
        elif piece and piece.size <= op.type.size:
            self.divide(op, piece)
        else:
            self.b.add(op)

    def divide(self, op: Access, piece: Scalar) -> None:
        b, count = self.b, op.type.size // piece.size
        first = b.apply("mul", b.cast(op.index, I64), count) if count > 1 else op.index
        values = split(b, op.value, piece) if isinstance(op, Store) else []
        wide, results = op.wide or Wide(op.type.size, 0), []
        for position in range(count):
            part = self.retyped(op, piece, b.apply("add", first, position), values[position : position + 1])
            part.wide = Wide(wide.size, wide.offset + position * piece.size)
            results += part.results
        if results:
            self.replaced[op.result] = join(b, results, op.type)

    def merge(self, op: Access, run: list[Access], piece: Scalar) -> None:
        """Loads are made at the first of them, and stores at the last."""
        b, first = self.b, run[0]
        if op is not run[0 if op.reads else -1]:
            return
        values = [] if op.reads else [join(b, [store.value for store in run], piece)]
        whole = self.retyped(first, piece, b.apply("div", first.index, len(run)), values)
        whole.wide = first.wide if first.wide and first.wide.size > piece.size else None
        if op.reads:
            self.replaced.update(zip((load.result for load in run), split(b, whole.result, op.type), strict=True))

    def retyped(self, op: Access, piece: Scalar, index: Value, values: list[Value]) -> Access:
        self.changed = True
        copy = self.b.add(op.clone({}))
        copy.operands[1:], copy.type = [index, *values], piece
        for result in copy.results:
            result.type = piece
        return copy

"""Resolves pointers, so that each access names a buffer and an index. Calls must have been inlined.

A pointer that may point into several buffers becomes a tag and an offset, and its accesses branch on the tag.

    p = c ? x + 2 : y; v = p[i];   ->   tag = c ? 1 : 2; at = c ? 2 : 0; v = tag == 1 ? x[at + i] : y[at + i];
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from retrograde.compiler.analysis.flow import merges
from retrograde.errors import SourceError
from retrograde.ir.builder import ZERO, Builder
from retrograde.ir.core import FALSE, NULL, TRUE, AdjointOf, Buffer, Const, Op, Region, Space, Value, const
from retrograde.ir.ops import Access, Apply, Custom, Distance, If, Load, Loop, Offset, Opaque, Shadow, Store, applied
from retrograde.ir.types import BOOL, I32, I64, POINTER, U64, Scalar

_SPACES = {"is_global": Space.GLOBAL, "is_shared": Space.SHARED, "is_local": Space.LOCAL}
_TAG_BITS = 16  # a pointer kept in a local array holds its tag below its offset


class _Pointer(NamedTuple):
    """`constant` bytes, and `stride` bytes for each `index`, into the buffer that `tag` picks."""

    tag: Value
    terms: tuple[tuple[Value, int], ...] = ()
    constant: int = 0


class _Targets:
    """For each pointer, the buffers that it may point into, and a number of bytes that divides its offset."""

    def __init__(self, body: Region) -> None:
        self.roots: dict[object, dict[Value, None]] = defaultdict(dict)  # also by (buffer,), for pointers kept in it
        self.units: dict[object, int] = defaultdict(int)
        self.adjoints: dict[Buffer, AdjointOf] = {}
        ops = [op for op in body.walk() if any(value.type is POINTER for value in (*op.operands, *op.results))]
        self.changed = True
        while self.changed:
            self.changed = False
            for op in ops:
                self.visit(op)

    def of(self, key: object) -> list[Value]:
        return [key] if isinstance(key, Buffer | Const) else list(self.roots[key])

    def adjoint(self, root: Value) -> Value:
        return self.adjoints.setdefault(root, AdjointOf(root)) if isinstance(root, Buffer) else root

    def add(self, target: object, roots: Sequence[Value], unit: int) -> None:
        before = len(self.roots[target]), self.units[target]
        self.roots[target].update(dict.fromkeys(roots))
        self.units[target] = math.gcd(self.units[target], unit)
        self.changed |= before != (len(self.roots[target]), self.units[target])

    def flow(self, target: object, source: object, step: int = 0) -> None:
        self.add(target, self.of(source), math.gcd(self.units[source], step))

    def visit(self, op: Op) -> None:
        if isinstance(op, Offset):
            base, index = op.operands
            self.flow(op.result, base, op.stride * (int(index.value) if isinstance(index, Const) else 1))
        elif isinstance(op, Shadow):
            self.add(op.result, [self.adjoint(root) for root in self.of(op.operands[0])], self.units[op.operands[0]])
        elif isinstance(op, Load | Store) and op.type is POINTER:
            for container in self.of(op.operands[0]):
                self.keep_in(container, op)
        elif op.results and op.result.type is POINTER and (choices := applied(op.result, "select")):
            self.flow(op.result, choices[1])
            self.flow(op.result, choices[2])
        for value, sources in merges(op):
            if value.type is POINTER:
                for source in sources:
                    self.flow(value, source)

    def keep_in(self, container: Value, op: Access) -> None:
        if isinstance(container, Buffer) and container.space in (Space.GLOBAL, Space.TABLE):
            raise SourceError(
                op.span,
                f"pointers kept in the array '{container.name}' are not supported",
                "Pass each array as an argument, or pass one array and offsets into it.",
            )
        if isinstance(op, Store):
            self.flow((container,), op.value)
        else:
            self.flow(op.result, (container,))


def resolve_pointers(body: Region) -> None:
    _Resolver(body).rewrite(body)


class _Resolver:
    def __init__(self, body: Region) -> None:
        self.targets = _Targets(body)
        self.b = Builder()
        self.tags: dict[Value, Const] = {NULL: ZERO}
        self.pointers: dict[Value, _Pointer] = {}
        self.replaced: dict[Value, Value] = {}

    def tag(self, root: Value) -> Value:
        root = root.primal if isinstance(root, AdjointOf) else root
        return self.tags.setdefault(root, const(I32, len(self.tags)))

    def pointer(self, value: Value) -> _Pointer:
        return self.pointers.get(value) or _Pointer(self.tag(value))

    def buffers(self, value: Value) -> list[Buffer]:
        return [root for root in self.targets.of(value) if isinstance(root, Buffer)]

    def offset(self, pointer: _Pointer, unit: int, type: Scalar = I64) -> Value:
        """The offset in units of `unit` bytes, of which it must be a multiple."""
        b, (_, terms, constant) = self.b, pointer
        total: Value = const(type, 0)
        if (odd := tuple(term for term in terms if term[1] % unit)) or constant % unit:
            step = math.gcd(unit, constant, *(stride for _, stride in odd))
            total = self.offset(_Pointer(ZERO, odd, constant % unit), step, type)
            total = b.apply("exact_div", total, unit // step)
        for index, stride in (term for term in terms if term not in odd):
            total = b.apply("add", total, b.apply("mul", b.cast(index, type), stride // unit))
        return b.apply("add", total, constant // unit)

    def index(self, pointer: _Pointer, size: int, buffers: list[Buffer]) -> Value:
        """The offset in elements, in the narrowest type that is sure to hold it."""
        _, terms, constant = pointer
        if not constant and len(terms) == 1 and terms[0][1] == size and terms[0][0].type.size >= 4:
            return terms[0][0]
        small = all(buffer.space is not Space.GLOBAL for buffer in buffers)
        return self.offset(pointer, size, I32 if small or (not terms and abs(constant) < I32.highest) else I64)

    def unit(self, key: object) -> int:
        return self.targets.units[key] or 1

    def flatten(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        """`values`, with each pointer as a tag and an offset in the unit of its partner in `like`."""
        flat: list[Value] = []
        for value, partner in zip(values, like, strict=True):
            if partner.type is POINTER:
                flat += [self.pointer(value).tag, self.offset(self.pointer(value), self.unit(partner))]
            else:
                flat.append(self.replaced.get(value, value))
        return flat

    def define(self, value: Value, tag: Value, offset: Value, unit: int) -> None:
        roots = self.targets.of(value)
        self.pointers[value] = _Pointer(self.tag(roots[0]) if len(roots) == 1 else tag, ((offset, unit),))

    def unflatten(self, values: Sequence[Value], op: Op | None) -> list[Value]:
        flat: list[Value] = []
        for value in values:
            pair = [Value(I32, value.name and f"{value.name}_array"), Value(I64, value.name and f"{value.name}_at")]
            if value.type is POINTER:
                self.define(value, pair[0], pair[1], self.unit(value))
                pair[0].op = pair[1].op = op
            flat += pair if value.type is POINTER else [value]
        return flat

    def rewrite(self, region: Region, like: Sequence[Value] | None = None) -> None:
        ops, region.ops = region.ops, []
        with self.b.inside(region):
            for op in ops:
                self.b.span = op.span
                op.operands = [self.replaced.get(value, value) for value in op.operands]
                self.operation(op)
            region.yields = self.flatten(region.yields, region.yields if like is None else like)

    def operation(self, op: Op) -> None:
        b = self.b
        if isinstance(op, Offset):
            (tag, terms, constant), index = self.pointer(op.operands[0]), op.operands[1]
            if isinstance(index, Const):
                signed = const(I64, index.value).value
                self.pointers[op.result] = _Pointer(tag, terms, constant + int(signed) * op.stride)
            else:
                self.pointers[op.result] = _Pointer(tag, (*terms, (index, op.stride)), constant)
        elif isinstance(op, Shadow):
            self.pointers[op.result] = self.pointer(op.operands[0])
        elif isinstance(op, Access):
            self.access(op)
        elif isinstance(op, Distance):
            self.replaced[op.result] = b.cast(self.distance(op.operands, op.stride), op.result.type)
        elif isinstance(op, Apply) and op.operands and op.operands[-1].type is POINTER:
            self.arithmetic(op)
        elif isinstance(op, Loop):
            params = op.body.params
            op.operands[2:] = self.flatten(op.operands[2:], params[1:])
            op.body.params = self.unflatten(params, None)
            self.rewrite(op.body, [TRUE, *params[1:]])
            op.results = self.unflatten(op.results, op)
            b.add(op)
        else:
            for position, region in enumerate(op.regions):
                self.rewrite(region, op.results if isinstance(op, If) or position == 0 else None)
            if isinstance(op, If | Custom):
                op.results = self.unflatten(op.results, op)
            op.operands = [self.raw(value, op) if value.type is POINTER else value for value in op.operands]
            if any(value.type is POINTER and not isinstance(value, Buffer) for value in op.results):
                raise SourceError(op.span, "a pointer that comes from inline PTX is not supported")
            b.add(op)

    def raw(self, value: Value, op: Op) -> Value:
        """A real pointer, for code that is printed as it is."""
        buffers = self.buffers(value)
        if len(buffers) > 1:
            raise SourceError(op.span, "a pointer given to inline PTX must always point into the same array")
        return self.b.add(Offset(buffers[0], self.offset(self.pointer(value), 1), 1)).result if buffers else NULL

    def choose(self, value: Value, roots: Sequence[Value], build: Callable[[Value], list[Value]]) -> list[Value]:
        """What `build` gives for the one of `roots` that `value` points into."""
        if len(roots) == 1:
            return build(roots[0])
        condition = self.b.apply("eq", self.pointer(value).tag, self.tag(roots[0]))
        with self.b.inside() as then:
            then.yields = build(roots[0])
        with self.b.inside() as otherwise:
            otherwise.yields = self.choose(value, roots[1:], build)
        return self.b.add(If(condition, then, otherwise)).results

    def access(self, op: Access) -> None:
        b, base, values = self.b, op.operands[0], op.operands[2:]
        tag, terms, constant = self.pointer(base)
        if op.index is not ZERO:
            terms = (*terms, (op.index, op.type.size))
        if constant % op.type.size and not any(stride % op.type.size for _, stride in terms):
            cause = f"this access to {op.type.size} bytes is not aligned to them, which a GPU does not allow"
            raise SourceError(op.span, cause, "Copy the bytes with memcpy.")
        buffers = self.buffers(base)
        index = self.index(_Pointer(tag, terms, constant), op.type.size, buffers)
        holds_pointer = op.type is POINTER
        if holds_pointer and values:
            stored = self.pointer(values[0])
            values = [b.apply("add", b.apply("mul", self.offset(stored, 1), 1 << _TAG_BITS), b.cast(stored.tag, I64))]
        type = I64 if holds_pointer else op.type

        def build(buffer: Value) -> list[Value]:
            copy = b.add(op.clone({}))
            copy.operands, copy.type = [buffer, index, *values], type
            for result in copy.results:
                result.type = type
            return list(copy.results)

        if buffers:
            results = self.choose(base, buffers, build)
        elif self.targets.of(base):  # it is always null, so it is never followed
            results = [const(type, 0) for _ in op.results]
        else:  # its bytes were never a pointer, as in a union. To read zeros instead would be silently wrong
            what = "a pointer made from a number"
            loads = Opaque(what, "{r0} = {{}}; rg::trap();", [], [type], "none")
            results = b.add(loads if op.results else Opaque(what, "rg::trap();", [], [], "report")).results
        if holds_pointer and results:
            tag = b.cast(b.apply("and", results[0], (1 << _TAG_BITS) - 1), I32)
            self.define(op.result, tag, b.apply("shr", results[0], _TAG_BITS), 1)
        else:
            self.replaced.update(zip(op.results, results, strict=True))

    def address(self, value: Value) -> Value:
        roots = self.targets.of(value) or [NULL]
        start = self.choose(value, roots, lambda root: [self.b.cast(self.b.cast(root, U64), I64)])[0]
        return self.b.apply("add", start, self.offset(self.pointer(value), 1))

    def comparable(self, pair: Sequence[Value]) -> tuple[list[Value], int]:
        """Numbers that stand for two pointers, and the bytes that one step of them means."""
        if len({root for value in pair for root in self.targets.of(value)}) == 1:
            unit = math.gcd(*(self.targets.units[value] for value in pair)) or 1
            return [self.offset(self.pointer(value), unit) for value in pair], unit
        return [self.address(value) for value in pair], 1

    def distance(self, pair: Sequence[Value], stride: int) -> Value:
        numbers, unit = self.comparable(pair)
        return self.offset(_Pointer(ZERO, ((self.b.apply("sub", *numbers), unit),)), stride)

    def is_null(self, root: Value) -> list[Value]:
        if isinstance(root, Buffer) and root.space is Space.GLOBAL:
            return [self.b.apply("eq", root.primal if isinstance(root, AdjointOf) else root, NULL)]
        return [TRUE if root is NULL else FALSE]

    def arithmetic(self, op: Apply) -> None:
        b, operands = self.b, op.operands
        if op.function == "select":
            arms = zip(self.flatten(operands[1:2], op.results), self.flatten(operands[2:], op.results), strict=True)
            tag, offset = (b.apply("select", operands[0], *pair) for pair in arms)
            self.define(op.result, tag, offset, self.unit(op.result))
            return
        others = [value for value in operands if self.targets.of(value) not in ([], [NULL])]
        if (op.function in ("eq", "ne") and len(others) < 2) or (op.function == "cast" and op.result.type is BOOL):
            null = self.choose(others[0], self.targets.of(others[0]), self.is_null)[0] if others else TRUE
            result = null if op.function == "eq" else b.apply("not", null)
        elif space := _SPACES.get(op.function):
            roots = self.targets.of(operands[0]) or [NULL]
            result = self.choose(operands[0], roots, lambda root: [const(BOOL, getattr(root, "space", None) is space)])[
                0
            ]
        elif len(operands) == 1:
            result = b.cast(self.address(operands[0]), op.result.type)
        else:
            result = b.apply(op.function, *self.comparable(operands)[0])
        self.replaced[op.result] = result

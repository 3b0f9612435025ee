"""Makes the divisions that take one index apart into a chain, which the domain can follow. Guards prove each step.

x = i % w;  y = i / w % h;                   ->     x = i % w;  row = i / w;  y = row % h;
image = i / (w * h) % images;                       image = row / h;
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from functools import partial

from retrograde.compiler.analysis.affine import Polynomial
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import computed_from, is_cheap
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.access_maps import divided
from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Const, Op, Value, remove
from retrograde.ir.launch import Launch
from retrograde.ir.ops import WARP, Apply, applied


def chain_divisions(launch: Launch, context: Context) -> bool:
    """One step of it. Says whether it changed the launch, which is then left for `simplify`."""
    found = _divisions(launch, context)
    if len(found) < 2 or context.oracle.inputs is None:
        return False

    def step() -> bool:
        parts = computed_from(op.operands[1] for op in found)
        divisors = [op for op in launch.body.find(Apply) if op.result in parts]
        if not all(map(is_cheap, divisors)):
            return False
        remove(launch.body, set(divisors))  # each division may now use any divisor
        launch.body.ops[:0] = divisors
        chain = _Chain(launch, found, context)
        return rewrite(chain.nested, launch.body) or rewrite(chain.in_range, launch.body)

    return context.attempt("chain divisions", launch, lambda: context.is_large(launch), step)


def divide_by_block(launch: Launch, context: Context) -> bool:
    """`(block * 256 + thread) / n` is the same in all of a block, if 256 divides `n`. Says whether it changed any."""
    found, oracle = _divisions(launch, context), context.oracle
    if not found or oracle.inputs is None:
        return False
    domain, blocks = Domain(launch, oracle), set(launch.block_index)
    starts: dict[Op, Polynomial] = {}

    def find() -> bool:
        dividends = Counter(op.operands[0] for op in found)  # the domain needs the parts of one index to match
        for op in (op for op in found if op.function == "div" and dividends[op.operands[0]] == 1):
            whole, b = domain.polynomials.of(op.operands[0]), Builder()
            start = whole.where(lambda atoms: len(atoms) == 1 and atoms[0] in blocks)
            size, rest = math.gcd(*start.terms.values()), whole - start
            if size < WARP or not rest or min(start.terms.values()) < 0:
                continue
            by = op.operands[1]
            divides = oracle.holds(b.all([b.apply("lt", 0, by), b.apply("eq", b.apply("rem", by, size), 0)]))
            exact = divides and domain.fits(domain.claims(op.operands[0]), domain.places.loops(op))
            if exact and domain.stay_below({op: rest}, Polynomial.of(size)):
                starts[op] = start
        return bool(starts)

    def alike(b: Builder, op: Op) -> list[Value] | None:
        return [b.apply("div", starts[op].build(b, op.result.type), op.operands[1])] if op in starts else None

    wanted = partial(context.is_large, launch)
    return context.attempt("chain divisions", launch, wanted, lambda: find() and rewrite(alike, launch.body))


def _divisions(launch: Launch, context: Context) -> list[Apply]:
    uniform = context.oracle.uniform
    found = [op for op in launch.body.find(Apply) if op.function in ("div", "rem") and op.result.type.is_integer]
    return [op for op in found if op.operands[1] in uniform and op.operands[0] not in uniform]


class _Chain:
    def __init__(self, launch: Launch, divisions: list[Apply], context: Context) -> None:
        self.divisions, self.oracle, self.domain = set[Op](divisions), context.oracle, Domain(launch, context.oracle)
        self.divisors: dict[Value, dict[Value, None]] = defaultdict(dict)
        for op in sorted(divisions, key=lambda op: self.oracle.value_of(op.operands[1])):
            self.divisors[op.operands[0]][op.operands[1]] = None
        self.places = {op: self.domain.polynomials.of(op.operands[0]) for op in divisions}

    def nested(self, b: Builder, op: Op) -> list[Value] | None:
        """By way of the least divisor of the same dividend."""
        if not isinstance(op, Apply) or op not in self.divisions or op.operands[0] not in self.divisors:
            return None
        (whole, by), host = op.operands, Builder()
        least = next(iter(self.divisors[whole]))
        # With literals alone it is a thread's place in a tile, which other passes read as it is written.
        if by is least or by not in self.divisors[whole] or (isinstance(by, Const) and isinstance(least, Const)):
            return None
        positive = host.all(host.apply("lt", 0, each) for each in (least, by))
        if not self.oracle.holds(host.all([positive, host.apply("eq", host.apply("rem", by, least), 0)])):
            return None
        if self.oracle.holds(host.apply("eq", by, least)):
            return [b.apply(op.function, whole, least)]
        outer = b.apply(op.function, b.apply("div", whole, least), self.ratio(b, by, least))
        if op.function == "div":
            return [outer]
        return [b.apply("add", b.apply("mul", outer, least), b.apply("rem", whole, least))]

    def ratio(self, b: Builder, larger: Value, smaller: Value) -> Value:
        """In the kernel's own terms, where it wrote the one as a multiple of the other."""
        product, factor = map(self.domain.polynomials.of, (larger, smaller))
        if len(product.terms) == 1 and (rest := divided(*next(iter(product)), factor)):
            written = rest.build(b, larger.type)
            if self.oracle.holds(Builder().apply("eq", written, Builder().apply("div", larger, smaller))):
                return written
        return b.apply("div", larger, smaller)

    def in_range(self, b: Builder, op: Op) -> list[Value] | None:
        """The last link often takes a remainder that changes nothing."""
        if not isinstance(op, Apply) or op not in self.places or op.function != "rem":
            return None
        whole, by = op.operands
        if not applied(whole, "div") or not self.domain.stay_below(
            {op: self.places[op]}, self.domain.polynomials.of(by)
        ):
            return None
        return [whole]

"""Which bytes of each array a launch may touch, as C++ that bounds each index by interval arithmetic.

The bounds may be loose but are never too narrow. An index need not be affine: it may be clamped, masked, or loaded.

    if (i < n) x[max(i - 1, 0)]    gives    reach = bytes(max(sub(at_most(i, n, 1), 1), 0), 4);
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomials
from retrograde.compiler.analysis.flow import implied, pointed_at
from retrograde.ir.core import AdjointOf, Buffer, Const, Region, Space, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Apply, If, Loop, Opaque, applied

_OPERATIONS = {name: name for name in ("add", "sub", "mul", "div", "rem", "min", "max", "trips")}
_OPERATIONS |= {"and": "mask", "select": "either"}
_MOST_LINES = 2000  # beyond this, what is not yet bounded may be anything
_EVERYTHING = "Range{-FAR, FAR}"


def steps_of(loop: Loop) -> list[tuple[Value, Value]]:
    """Each value that is the `i` of `for (i = start; i < stop; i += step)`, with `stop`."""
    if not (trips := loop.range):
        return []
    of = Polynomials().of
    wanted = of(trips[0]) + of(loop.counter) * of(trips[2])
    sums = [op.result for op in loop.body.ops if isinstance(op, Apply) and op.function in ("add", "cast")]
    return [(value, trips[1]) for value in sums if value.type is trips[1].type and of(value) == wanted]


class _Narrowed:
    """What is known within one region. Values are bounded afresh in each, as its conditions narrow their parts."""

    def __init__(self, limits: dict[Value, list[str]]) -> None:
        self.limits = limits  # for each value, calls with a `{}` for its interval
        self.names: dict[Value, str] = {}


class _ReachPrinter:
    def __init__(self, launch: Launch) -> None:
        self.lines: list[str] = []
        self.made: dict[str, str] = {}
        self.ranges: dict[Buffer, dict[str, None]] = defaultdict(dict)
        self.given = {launch.shared_bytes: "exactly(shape.shared)"}
        for what, extents, index in (
            ("grid", launch.grid, launch.block_index),
            ("block", launch.block, launch.thread_index),
        ):
            for axis in range(3):
                self.given[extents[axis]] = f"exactly(shape.{what}[{axis}])"
                self.given[index[axis]] = f"below(exactly(shape.{what}[{axis}]))"
        for at, value in enumerate(launch.arguments):
            if value.type.is_integer:
                self.given[value] = f"exactly(read<{value.type.cuda}>(&operands[{at}].value))"
        self.region(launch.body, _Narrowed({}))

    def name(self, text: str) -> str:
        if text not in self.made:
            self.made[text] = f"i{len(self.made)}"
            self.lines.append(f"const Interval {self.made[text]} = {text};")
        return self.made[text]

    def of(self, value: Value, scope: _Narrowed) -> str:
        if isinstance(value, Const):
            return f"exactly({value.value:d}.0)"
        if value not in scope.names:
            text = self.given.get(value) or self.computed(value, scope)
            for limit in scope.limits.get(value, ()):
                text = limit.format(text)
            scope.names[value] = self.name(text)
        return scope.names[value]

    def computed(self, value: Value, scope: _Narrowed) -> str:
        op, type = value.op, value.type
        found = self.formula(op, scope) if isinstance(op, Apply) and len(self.lines) < _MOST_LINES else None
        if isinstance(op, If) and len(self.lines) < _MOST_LINES:
            found = "either({}, {})".format(
                *(self.of(arm.yields[op.results.index(value)], scope) for arm in op.regions)
            )
        return f"wrapped({found or 'ANYTHING'}, {type.lowest}.0, {type.highest}.0)"

    def formula(self, op: Apply, scope: _Narrowed) -> str | None:
        function, operands = op.function, op.operands[op.function == "select" :]
        if not all(value.type.is_integer for value in operands):
            return None
        parts = [self.of(value, scope) for value in operands]
        if function in ("shl", "shr") and isinstance(count := operands[1], Const) and 0 <= count.value < 64:
            function, parts[1] = "mul" if function == "shl" else "div", f"exactly({1 << int(count.value)}.0)"
        if function == "cast":
            return parts[0]
        if function == "neg":
            return f"sub(exactly(0), {parts[0]})"
        return f"intervals::{_OPERATIONS[function]}({', '.join(parts)})" if function in _OPERATIONS else None

    def narrowed(self, scope: _Narrowed, facts: list[tuple[Value, Value, int]]) -> _Narrowed:
        """Each fact says that one value is below another by at least a gap."""
        limits = dict(scope.limits)
        for low, high, gap in facts:
            limits[low] = [*limits.get(low, ()), f"at_most({{}}, {self.of(high, scope)}, {gap})"]
            limits[high] = [*limits.get(high, ()), f"at_least({{}}, {self.of(low, scope)}, {gap})"]
        return _Narrowed(limits) if facts else scope

    def region(self, region: Region, scope: _Narrowed) -> None:
        for op in region.ops:
            if isinstance(op, Access):
                buffer = op.buffer.primal if isinstance(op.buffer, AdjointOf) else op.buffer
                if buffer.space is Space.GLOBAL:
                    self.ranges[buffer][f"bytes({self.of(op.index, scope)}, {op.type.size})"] = None
            elif isinstance(op, Opaque):
                for buffer in pointed_at(op):
                    self.ranges[buffer][_EVERYTHING] = None
            elif isinstance(op, If):
                for arm, holds in zip(op.regions, (True, False), strict=True):
                    if any(isinstance(inner, Access | Opaque) for inner in arm.walk()):
                        self.region(arm, self.narrowed(scope, _facts(op.condition, holds)))
            elif isinstance(op, Loop):
                self.given[op.counter] = f"below({self.of(op.count, scope)})"
                below = {value: [f"at_most({{}}, {self.of(stop, scope)}, 1)"] for value, stop in steps_of(op)}
                self.region(op.body, _Narrowed(scope.limits | below))
            else:
                for inner in op.regions:
                    self.region(inner, scope)


def _facts(condition: Value, holds: bool) -> list[tuple[Value, Value, int]]:
    facts = []
    for test, truth in implied(condition, holds).items():
        pair = applied(test, "lt", "le", "eq", "ne")
        if not pair or not pair[0].type.is_integer:
            continue
        (a, b), is_strict = pair, bool(applied(test, "lt"))
        if applied(test, "lt", "le"):
            facts.append((a, b, int(is_strict)) if truth else (b, a, int(not is_strict)))
        elif truth == bool(applied(test, "eq")):
            facts += [(a, b, 0), (b, a, 0)]
    return facts


def reach_function(name: str, launch: Launch) -> str:
    """Sets the `reach` of each operand that is an array."""
    bounds = _ReachPrinter(launch)
    ranges = bounds.ranges
    for op in launch.body.find(Apply):  # inline PTX may follow an address that became an integer
        if op.function == "cast" and any(inner.gpu_only for inner in launch.body.find(Opaque)):
            for buffer in pointed_at(op):
                ranges[buffer][_EVERYTHING] = None
    lines = ["using namespace intervals;", *bounds.lines]
    for at, argument in enumerate(launch.arguments):
        if isinstance(argument, Buffer) and ranges[argument]:
            lines.append(f"operands[{at}].reach = {' | '.join(ranges[argument])};  // {argument.name}")
    body = "".join(f"  {line}\n" for line in lines)
    return f"inline void {name}([[maybe_unused]] const Shape& shape, [[maybe_unused]] Operand* operands) {{\n{body}}}\n"

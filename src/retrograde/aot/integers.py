"""Differentiates integers as if they were real, as Clad does.

Each integer that depends on a named one gets a perturbation: a double whose value is zero, and through which the
derivative flows. The integers themselves stay as they are, so no result, branch or address changes.

    k = 3 * n; y = x * k;    becomes    k = 3 * n; k_real = 3 * n_real; y = x * (float)(k + k_real);
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Op, Region, Value, const, substitute
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Alloc, Apply, Atomic, Custom, If, Load, Loop, Opaque, Shuffle, Store, WarpReduce
from retrograde.ir.types import F64, Scalar

_NONE = const(F64, 0)
_PRODUCTS = ("mul", "__mul24", "__umul24")
_SMOOTH = ("add", "sub", "neg", "div", "rem", "min", "max", "abs", "select", "cast", *_PRODUCTS)

_Contents = tuple[Buffer, Scalar]


def perturb_values(body: Region, named: Sequence[Value]) -> dict[Value, Value]:
    """For host code, where perturbations do not go through memory. Gives that of each integer that has one."""
    ops = [op for op in body.walk() if not isinstance(op, Access)]
    perturbations = _Perturbations(_varied(ops, named))
    for value in named:
        perturbations.declare(value)
    perturbations.rewrite(body)
    return {value: twin for value, twin in perturbations.known.items() if isinstance(value, Value)}


def perturb_integers(launch: Launch, named: Collection[int], given: Mapping[int, int]) -> dict[int, tuple[int, Scalar]]:
    """Adds the perturbations of arguments as last parameters. Gives the argument and type that each stands for.

    `given` has the integers whose perturbations are arguments already.
    """
    arguments = launch.arguments
    seeds = [_node(arguments[position]) for position in (*named, *given)]
    perturbations = _Perturbations(_varied(launch.body.walk(), seeds))
    perturbations.known = {arguments[integer]: arguments[real] for integer, real in given.items()}
    added: dict[int, tuple[int, Scalar]] = {}
    for position, argument in enumerate(arguments):
        for type in Scalar:
            node = (argument, type) if isinstance(argument, Buffer) else argument if argument.type is type else None
            if node is not None and node in perturbations.varied and position not in given:
                added[len(launch.arguments)] = position, type
                launch.params.append(perturbations.declare(node))

    host = Builder()
    for op in [op for op in launch.blocks.body.ops if isinstance(op, Alloc)]:
        launch.blocks.body.ops[-1:-1] = perturbations.allocations(host, op)
    launch.function.body.ops[:0] = host.region.ops
    perturbations.rewrite(launch.body)
    return added


def _node(argument: Value) -> Value | _Contents:
    return (argument, argument.element) if isinstance(argument, Buffer) and argument.element else argument


def _flows(op: Op) -> Iterable[tuple[object, Iterable[object]]]:
    if isinstance(op, Load):
        yield op.result, [(op.buffer, op.type)]
    elif isinstance(op, Store | Atomic):
        yield (op.buffer, op.type), op.operands[2:]
    elif isinstance(op, Shuffle | WarpReduce):
        yield op.result, [op.operands[1]]
    elif isinstance(op, Apply) and op.function in _SMOOTH and op.result.type.is_integer:
        yield op.result, op.operands
    elif isinstance(op, If | Loop):
        yield from merges(op)


def _varied(ops: Iterable[Op], seeds: Iterable[object]) -> set[object]:
    following: dict[object, list[object]] = defaultdict(list)
    for target, sources in (flow for op in ops for flow in _flows(op)):
        for source in sources:
            following[source].append(target)
    return reachable(seeds, following.__getitem__)


class _Perturbations:
    def __init__(self, varied: set[object]) -> None:
        self.varied = varied
        self.known: dict[object, Value] = {}
        self.floats: dict[Value, Value] = {}  # each cast to a float, with its perturbation added

    def of(self, node: object) -> Value:
        return self.known.get(node, _NONE)

    def declare(self, node: Value | _Contents) -> Value:
        if isinstance(node, Value):
            self.known[node] = Value(F64, f"{node.name}_real")
        else:
            buffer, type = node
            size = buffer.size and buffer.size * F64.size // type.size
            self.known[node] = Buffer(f"{buffer.name}_real", buffer.space, F64, size, alignment=F64.size)
        return self.known[node]

    def allocations(self, b: Builder, op: Alloc) -> list[Alloc]:
        found = []
        for type in (type for type in Scalar if (op.buffer, type) in self.varied):
            buffer = self.declare((op.buffer, type))
            assert isinstance(buffer, Buffer)
            found.append(Alloc(buffer, *(b.apply("mul", size, F64.size // type.size) for size in op.operands)))
        return found

    def rewrite(self, body: Region) -> None:
        self.region(body)
        substitute(body, self.floats)

    def region(self, region: Region) -> None:
        ops, region.ops = region.ops, []
        for op in ops:
            b = Builder(region, op.span)
            b.add(op)
            if isinstance(op, Alloc):
                region.ops += self.allocations(b, op)
            elif isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Loop):
                self.loop(op)
            elif isinstance(op, Access) and (op.operands[0], op.type) in self.known:
                self.access(b, op)
            elif not isinstance(op, Custom) and any(value in self.known for value in op.operands):
                self.arithmetic(b, op)

    def branch(self, op: If) -> None:
        for arm in op.regions:
            self.region(arm)
        for position, result in enumerate(list(op.results)):
            if result in self.varied:
                for arm in op.regions:
                    arm.yields.append(self.of(arm.yields[position]))
                self.known[result] = op.add_result(F64)

    def loop(self, op: Loop) -> None:
        rows = [(row, self.declare(row.param)) for row in op.carried() if row.param in self.varied]
        self.region(op.body)
        for row, param in rows:
            self.known[row.result] = op.carry(self.of(row.init), param, self.of(row.next))

    def access(self, b: Builder, op: Access) -> None:
        buffer = self.known[op.buffer, op.type]
        if isinstance(op, Load):
            twin = b.add(Load(buffer, op.index, F64))
            twin.volatile, self.known[op.result] = op.volatile, twin.result
        elif isinstance(op, Store):
            b.store(buffer, self.of(op.value), op.index).volatile = op.volatile
        elif isinstance(op, Atomic) and op.operands[-1] in self.known:
            term = self.of(op.operands[-1])
            if op.adds or op.function.startswith("atomicSub"):
                b.add(Atomic("atomicAdd", buffer, op.index, [term if op.adds else b.apply("neg", term)]))
            else:
                b.add(Opaque(f"{op.function} of a named integer", "", [buffer, term], [], "memory"))

    def arithmetic(self, b: Builder, op: Op) -> None:
        if isinstance(op, Shuffle):
            mask, value, selector, width = op.operands
            self.known[op.result] = b.add(Shuffle(op.mode, mask, self.of(value), selector, width)).result
        elif isinstance(op, WarpReduce) and op.how in ("add", "min", "max"):
            what = f"__reduce_{op.how}_sync of a named integer"
            self.known[op.result] = b.add(Opaque(what, "{r0} = 0;", [self.of(op.operands[1])], [F64], "none")).result
        elif isinstance(op, Apply) and op.function == "cast" and op.result.type.is_float:
            exact = b.apply("add", b.cast(op.operands[0], F64), self.of(op.operands[0]))
            self.floats[op.result] = b.cast(exact, op.result.type)
        elif isinstance(op, Apply) and op.result in self.varied:
            self.known[op.result] = self.slope(b, op)

    def slope(self, b: Builder, op: Apply) -> Value:
        function, changes = op.function, [self.of(value) for value in op.operands]
        if function in ("add", "sub", "neg"):
            return b.apply(function, *changes)
        if function == "cast":
            return changes[0]
        if function == "select":
            return b.apply("select", op.operands[0], *changes[1:])
        if function == "abs":
            return b.apply("select", b.apply("lt", op.operands[0], 0), b.apply("neg", *changes), *changes)
        if function in ("min", "max"):
            return b.apply("select", b.apply("eq", op.result, op.operands[0]), *changes)
        left, right = (b.cast(value, F64) for value in op.operands)
        if function in _PRODUCTS:
            return b.apply("add", b.apply("mul", changes[0], right), b.apply("mul", left, changes[1]))
        if function == "rem":
            times = b.cast(b.apply("div", *op.operands), F64)
            return b.apply("sub", changes[0], b.apply("mul", times, changes[1]))
        return b.apply(
            "div", b.apply("sub", changes[0], b.apply("mul", b.apply("div", left, right), changes[1])), right
        )

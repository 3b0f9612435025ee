"""What one thread does, as CUDA statements."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from retrograde.compiler.analysis.drift import lanes_may_drift
from retrograde.compiler.analysis.flow import accesses_by_buffer, written_in
from retrograde.compiler.codegen.expressions import SUM, UNARY, Expression, call, expression, literal, negation, pack
from retrograde.compiler.codegen.names import Names
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value, regions_in
from retrograde.ir.ops import (
    WARP,
    Access,
    Alloc,
    Apply,
    Atomic,
    Ballot,
    Barrier,
    Break,
    Fence,
    If,
    Load,
    Loop,
    MatrixProduct,
    Offset,
    Opaque,
    Shuffle,
    Store,
    Take,
    Vector,
    WarpBarrier,
    WarpReduce,
    applied,
)
from retrograde.ir.types import BF16, BOOL, F16, F32, U8, Scalar
from retrograde.plan.plan import Site

_LONGEST_INLINE = 64  # characters of an unnamed expression before it gets a line of its own


class Statements:
    """Prints `body`. The caller first binds what it takes from outside."""

    def __init__(self, body: Region, names: Names, *, checked: bool = False, divide: str = "") -> None:
        self.checked, self.divide = checked, divide
        self.counts_threads = bool(body.find(Barrier)) and lanes_may_drift(body)
        self.names = names
        self.bound: dict[Value, Expression] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.loops: list[Loop] = []
        self.sites: list[Site] = []
        self.accesses = accesses_by_buffer(body)
        self.elements: dict[Buffer, Scalar] = {}
        self.written = written_in(body.ops)
        self.uses: Counter[Value] = Counter()
        self.used_in: dict[Value, Region] = {}
        self.inlined: set[Value] = set()
        self.yielded = {value for region in regions_in(body)[1:] for value in region.yields}
        for region in regions_in(body):
            counts = [op.count for op in region.ops if isinstance(op, Loop)]  # read in every iteration
            for value in (*region.yields, *counts, *(value for op in region.ops for value in op.operands)):
                self.uses[value] += 1
                self.used_in[value] = region

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "  " * self.depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        with self.names.scope():
            yield
        self.depth -= 1
        self.line("}")

    def of(self, value: Value) -> Expression:
        return literal(value) if isinstance(value, Const) else self.bound[value]

    def name(self, value: Value, hint: str = "") -> str:
        name = self.names.new(value.name or hint)
        self.bound[value] = Expression(name)
        return name

    def define(self, value: Value, text: object) -> None:
        self.line(
            f"const {value.type.cuda} {self.name(value, _hint(value))} = {text};" if self.uses[value] else f"{text};"
        )

    def compute(self, value: Value, result: Expression, region: Region) -> None:
        """Binds a value that is the same wherever it is printed."""
        once = self.uses[value] == 1 and self.used_in[value] is region and len(result.text) <= _LONGEST_INLINE
        source = applied(value, "cast", "not")
        trivial = source and source[0] not in self.inlined and not value.type.is_float
        assigned = once and value in self.yielded  # the variable that it goes to has its name
        if assigned or (not value.name and (once or trivial)):
            self.bound[value] = result
            self.inlined.add(value)
        elif self.uses[value]:
            self.define(value, result)

    def element(self, buffer: Buffer) -> Scalar:
        """The type that a buffer is declared with."""
        if buffer in self.elements:
            return self.elements[buffer]
        types = {op.type for op in self.accesses.get(buffer, ())}
        uniform = len(types) == 1 and (buffer.size or 0) % next(iter(types)).size == 0
        declared = buffer.element if buffer.space is Space.GLOBAL else None
        return self.elements.setdefault(buffer, types.pop() if uniform else declared or U8)

    def alignment(self, buffer: Buffer) -> str:
        sizes = [op.type.size * getattr(op, "length", 1) for op in self.accesses.get(buffer, ())]
        needed = max([buffer.alignment, *sizes])
        return f"__align__({needed}) " if needed > self.element(buffer).size else ""

    def declare(self, buffer: Buffer, prefix: str = "", contents: str = "") -> None:
        assert buffer.size is not None
        element, name = self.element(buffer), self.name(buffer, "local")
        length = max(1, buffer.size // element.size)
        self.line(f"{prefix}{self.alignment(buffer)}{element.cuda} {name}[{length}]{contents};")
        if self.checked:
            self.line(f"rg::declare({name}, {buffer.size});")

    def region(self, region: Region) -> None:
        for op in region.ops:
            if isinstance(op, Apply):
                self.compute(op.result, expression(op, [*map(self.of, op.operands)], self.divide), region)
            elif isinstance(op, Access):
                self.access(op, region)
            elif isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Loop):
                self.loop(op)
            elif isinstance(op, Alloc):
                self.declare(op.buffer)
            elif isinstance(op, Offset):
                base, offset = map(self.of, op.operands)
                self.bound[op.result] = Expression(f"(void*)((char*){base} + {offset.within(UNARY)})", UNARY)
            elif isinstance(op, Opaque):
                self.opaque(op)
            elif isinstance(op, MatrixProduct):
                self.matrix_product(op)
            elif isinstance(op, Break):
                self.assign(self.loops[-1], op.operands, TRUE)
                self.line("break;")
            elif isinstance(op, Fence):
                self.line(f"{op.function}();")
            else:
                self.collective(op)

    def site(self, what: str, op: Op) -> int:
        self.sites.append(Site(what, op.span))
        return len(self.sites) - 1

    def place(self, op: Access, mode: str) -> str:
        name = base = self.of(op.buffer).text
        if op.volatile or op.type is not self.element(op.buffer):
            qualifier = "volatile " if op.volatile else "" if op.buffer in self.written else "const "
            base = f"(({qualifier}{op.type.cuda}*){name})"
        place = f"{base}[{self.of(op.index)}]"
        if isinstance(op, Vector):
            place = f"*({'const ' if op.how == 'load' else ''}{pack(op.type, op.length)}*)&{place}"
        if self.checked and not op.buffer.takes_any_writer:
            return f"*rg::checked({_address(place)}, {name}, rg::{mode}, {self.site(op.buffer.name, op)})"
        return place

    def access(self, op: Access, region: Region) -> None:
        values = [self.of(value) for value in op.operands[2:]]
        hint = op.hint if op.type not in (F16, BF16, BOOL) and not op.volatile else ""
        if isinstance(op, Load):
            place = self.place(op, "READ")
            result = call(hint, _address(place)) if hint else Expression(place, UNARY if self.checked else 0)
            if op.volatile and op.type in (F16, BF16):
                result = call(f"rg::bit_cast<{op.type.cuda}>", f"(short)*(volatile short*){_address(place)}")
            if op.volatile or self.may_change(op.buffer):
                self.define(op.result, result)
            else:
                self.compute(op.result, result, region)
        elif isinstance(op, Store):
            place = self.place(op, "WRITE")
            self.line(f"{call(hint, _address(place), *values)};" if hint else f"{place} = {values[0]};")
        elif isinstance(op, Atomic):
            address = _address(self.place(op, "ATOMIC"))
            address = f"({op.type.cuda}*){address}" if op.volatile else address
            self.define(op.result, call(op.function, address, *values))
        elif isinstance(op, Take):
            address = _address(self.place(op, "ATOMIC"))
            as_bits = f"__longlong_as_double(atomicExch((unsigned long long*){address}, 0ull))"
            self.define(op.result, f"atomicExch({address}, 0.0f)" if op.type is F32 else as_bits)
        else:
            assert isinstance(op, Vector), op
            self.vector(op, f"{pack(op.type, op.length)}{{{{{', '.join(map(str, values))}}}}}")

    def may_change(self, buffer: Buffer) -> bool:
        return buffer in self.written or (buffer.space is Space.GLOBAL and not buffer.restrict)

    def vector(self, op: Vector, packed: str) -> None:
        if op.how == "load":
            name = self.names.new(f"{op.buffer.name}_pack")
            place = self.place(op, "READ")
            self.line(f"const auto {name} = {call(op.hint, _address(place)) if op.hint else place};")
            for position, result in enumerate(op.results):
                self.bound[result] = Expression(f"{name}.v[{position}]")
        elif op.how == "store":
            place = self.place(op, "WRITE")
            self.line(f"{call(op.hint, _address(place), packed)};" if op.hint else f"{place} = {packed};")
        else:
            self.line(f"{call('rg::atomic_add', _address(self.place(op, 'ATOMIC')), packed)};")

    def opaque(self, op: Opaque) -> None:
        results = {f"r{position}": self.name(result) for position, result in enumerate(op.results)}
        for result in op.results:
            self.line(f"{result.type.cuda} {self.of(result)};")
        self.line(op.template.format(*(self.of(value).within(0) for value in op.operands), **results))

    def matrix_product(self, op: MatrixProduct) -> None:
        on_tensor_cores = op.tensor_cores and op.result.type is F32  # not once it is promoted to double
        function = "rg::mma::multiply_add" if on_tensor_cores else f"rg::mma::add_to_{op.adds_to}"
        if self.checked:
            self.line(f"rg::at({self.site('mma', op)});")
        name = self.names.new("product")
        self.line(f"const auto {name} = {function}(")
        for fragment, values in op.fragments.items():
            elements = ", ".join(self.of(value).text for value in values)
            self.line(f"    {pack(values[0].type, len(values))}{{{{{elements}}}}}{');' if fragment == 'c' else ','}")
        for position, result in enumerate(op.results):
            self.bound[result] = Expression(f"{name}.v[{position}]")

    def collective(self, op: Op) -> None:
        operands = [self.of(value) for value in op.operands]
        if isinstance(op, Barrier):
            function = f"__syncthreads_{op.vote}" if op.vote else "__syncthreads"
        elif isinstance(op, Shuffle):
            function = "__shfl_sync" if op.mode == "index" else f"__shfl_{op.mode}_sync"
            operands = operands[:3] if getattr(op.operands[3], "value", None) == WARP else operands
        elif isinstance(op, WarpReduce):
            function = "__match_any_sync" if op.how == "match" else f"__reduce_{op.how}_sync"
        else:
            assert isinstance(op, Ballot | WarpBarrier), op
            function = "__ballot_sync" if isinstance(op, Ballot) else "__syncwarp"
        if self.checked:
            self.line(f"rg::at({self.site(function, op)});")
        if isinstance(op, Barrier) and self.counts_threads:
            function = f"rg::sync_each_thread_{op.vote}" if op.vote else "__barrier_sync"
            operands = operands or [Expression("0")]
        if op.results:
            self.define(op.result, call(function, *operands))
        else:
            self.line(f"{call(function, *operands)};")

    def branch(self, op: If) -> None:
        condition, (then, otherwise) = self.of(op.condition), op.regions
        if not then.ops:
            condition, then, otherwise = negation(condition), otherwise, then
        for result, default in zip(op.results, otherwise.yields, strict=True):
            start = "" if otherwise.ops else f" = {self.of(default)}"
            self.line(f"{result.type.cuda} {self.name(result)}{start};")
        for arm, opening in ((then, f"if ({condition})"), (otherwise, "} else")):
            if arm is otherwise and not arm.ops:
                break
            if arm is otherwise:
                self.lines.pop()
            with self.block(opening):
                self.region(arm)
                for result, value in zip(op.results, arm.yields, strict=True):
                    self.line(f"{self.of(result)} = {self.of(value)};")

    def loop(self, op: Loop) -> None:
        rows, type = op.carried(), op.count.type
        for row in rows:
            self.line(f"{row.param.type.cuda} {self.name(row.param, row.result.name)} = {self.of(row.init)};")
            self.bound[row.result] = self.of(row.param)
        if self.uses[op.result]:
            self.line(f"{type.cuda} {self.name(op.result, 'n_iter')} = 0;")
        if op.operands[1] is TRUE:
            self.iterations(op)
        else:
            with self.block(f"if ({self.of(op.operands[1])})"):
                self.iterations(op)

    def iterations(self, op: Loop) -> None:
        if op.unroll is not None:
            self.line(f"#pragma unroll {max(op.unroll, 0) or ''}".rstrip())
        with self.names.scope():
            counter, count, type = self.name(op.counter, "iter"), self.of(op.count), op.count.type.cuda
            if op.descending:
                last = int(op.count.value) - 1 if isinstance(op.count, Const) else f"{count.within(SUM)} - 1"
                header = f"for ({type} {counter} = {last}; {counter} >= 0; --{counter})"
            elif op.bounded or self.uses[op.counter]:
                test = f" {counter} < {count.within(SUM)}" if op.bounded else ""
                header = f"for ({type} {counter} = 0;{test}; ++{counter})"
            else:
                header = "while (true)"
            with self.block(header):
                self.loops.append(op)
                self.region(op.body)
                self.assign(self.loops.pop(), op.body.yields[1:], op.body.yields[0])

    def assign(self, op: Loop, following: Sequence[Value], go: Value) -> None:
        """Assigns the carried values, all at once, and leaves the loop unless `go`."""
        changed = [(new, old) for new, old in zip(following, op.body.params[1:], strict=True) if new is not old]
        assigned: set[Value] = set()
        texts = []
        for value, param in [*changed, (go, None)]:
            text = self.of(value)
            if assigned.intersection(self.mentioned(value)):
                name = self.names.new(f"next_{param.name}" if param else "again")
                self.line(f"const {value.type.cuda} {name} = {text};")
                text = Expression(name)
            texts.append(text)
            assigned.add(param or go)
        for (_, param), text in zip(changed, texts, strict=False):
            self.line(f"{self.of(param)} = {text};")
        if self.uses[op.result]:
            self.line(f"++{self.of(op.result)};")
        if go is not TRUE:
            self.line(f"if ({negation(texts[-1])}) break;")

    def mentioned(self, value: Value) -> Sequence[Value]:
        """The variables that a value's expression reads."""
        if value.op and value in self.inlined:
            return [inner for operand in value.op.operands for inner in self.mentioned(operand)]
        return [value]


def _address(place: str) -> str:
    return place[1:] if place.startswith("*") else f"&{place}"


def _hint(value: Value) -> str:
    """A name for a value that the user did not name."""
    op = value.op
    if isinstance(op, Access):
        return f"{op.buffer.name}_value"
    if isinstance(op, Shuffle | Ballot):
        return "other" if isinstance(op, Shuffle) else "lanes"
    return "test" if value.type is BOOL else ""

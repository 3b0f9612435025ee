"""What one thread does, as CUDA statements."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.drift import lanes_may_drift
from retrograde.compiler.analysis.flow import accesses_by_buffer, written_in
from retrograde.compiler.codegen.definitions import Definitions
from retrograde.compiler.codegen.expressions import (
    SUM,
    UNARY,
    Expression,
    call,
    expression,
    negation,
    pack,
)
from retrograde.compiler.codegen.names import Names
from retrograde.compiler.codegen.variables import CxxVariable
from retrograde.compiler.codegen.warp_sums import PrintedCall
from retrograde.errors import SourceError
from retrograde.ir.core import TRUE, Buffer, Const, Op, Region, Space, Value
from retrograde.ir.ops import (
    WARP,
    Access,
    Alloc,
    Apply,
    Atomic,
    Ballot,
    Barrier,
    BlockSums,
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
    TexelScale,
    Vector,
    WarpBarrier,
    WarpReduce,
)
from retrograde.ir.types import BF16, BOOL, F16, F32, U8, Scalar
from retrograde.plan.plan import Site


class Statements(Definitions):
    """Prints `body`. The caller first binds what it takes from outside."""

    def __init__(self, body: Region, names: Names, *, checked: bool = False, divide: str = "", file: str = "") -> None:
        super().__init__(body, names, file)
        self.checked, self.divide = checked, divide
        self.counts_threads = bool(body.find(Barrier)) and lanes_may_drift(body)
        self.loops: list[Loop] = []
        self.sites: list[Site] = []
        self.accesses = accesses_by_buffer(body)
        self.elements: dict[Buffer, Scalar] = {}
        self.written = written_in(body.ops)

    def element(self, buffer: Buffer) -> Scalar:
        """The type that a buffer is declared with."""
        if buffer in self.elements:
            return self.elements[buffer]
        types = {op.type for op in self.accesses.get(buffer, ())}
        types = types or ({buffer.element} if buffer.element and buffer.space is Space.SHARED else types)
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
            self.span = op.span
            if isinstance(op, Apply):
                self.compute(op.result, expression(op, [*map(self.of, op.operands)], self.divide))
            elif isinstance(op, Access):
                self.access(op)
            elif isinstance(op, If):
                self.branch(op)
            elif isinstance(op, Loop):
                self.loop(op)
            elif isinstance(op, Alloc):
                self.declare(op.buffer)
            elif isinstance(op, Offset):
                base, offset = map(self.of, op.operands)
                self.inline(op.result, Expression(f"(void*)((char*){base} + {offset.within(UNARY)})", UNARY))
            elif isinstance(op, Opaque):
                self.opaque(op)
            elif isinstance(op, MatrixProduct):
                self.matrix_product(op)
            elif isinstance(op, Break):
                self.end_iteration(self.loops[-1], op.operands, TRUE)
                self.line("break;")
            elif isinstance(op, Fence):
                self.line(f"{op.function}();")
            elif isinstance(op, BlockSums):
                self.block_sums(op)
            elif isinstance(op, PrintedCall):
                self.compute_in_order(op.result, call(op.function, *map(self.of, op.operands)))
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

    def access(self, op: Access) -> None:
        values = [self.of(value) for value in op.operands[2:]]
        hint = op.hint if op.type not in (F16, BF16, BOOL) and not op.volatile else ""
        if isinstance(op, Load):
            place = self.place(op, "READ")
            result = call(hint, _address(place)) if hint else Expression(place, UNARY if self.checked else 0)
            if op.volatile and op.type in (F16, BF16):
                result = call(f"rg::bit_cast<{op.type.cuda}>", f"(short)*(volatile short*){_address(place)}")
            if op.volatile:
                self.define(op.result, result)
            elif self.may_change(op.buffer):
                self.compute_in_order(op.result, result)
            else:
                self.compute(op.result, result)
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
            self.define(op.result, Expression(f"atomicExch({address}, 0.0f)" if op.type is F32 else as_bits))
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
            is_fragile = op.type.size == 2 and op.length == 8 and op.buffer.space is Space.GLOBAL and self.loops
            place, store = self.place(op, "WRITE"), op.hint or ("rg_store_whole" if is_fragile else "")
            self.line(f"{call(store, _address(place), packed)};" if store else f"{place} = {packed};")
        else:
            self.line(f"{call('rg::atomic_add', _address(self.place(op, 'ATOMIC')), packed)};")

    def opaque(self, op: Opaque) -> None:
        if isinstance(op, TexelScale):
            cause = "the position in a texture has a derivative only if the texture is one of the kernel's parameters"
            raise SourceError(op.span, cause, "Pass it by itself, or interpolate from an array.")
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
            self.compute_in_order(op.result, call(function, *operands))
        else:
            self.line(f"{call(function, *operands)};")

    def block_sums(self, op: BlockSums) -> None:
        (scratch, rank, threads, *values), type = map(self.of, op.operands), op.result.type.cuda
        name = self.names.new("block_sums")
        self.line(f"{type} {name}[] = {{{', '.join(map(str, values))}}};")
        if self.checked:
            self.line(f"rg::at({self.site('__syncthreads', op)});")
        self.line(f"rg_block_sums{'<true>' if self.counts_threads else ''}({name}, {scratch}, {rank}, {threads});")
        for position, result in enumerate(op.results):
            self.bound[result] = Expression(f"{name}[{position}]")

    def branch(self, op: If) -> None:
        condition, (then, otherwise) = self.of(op.condition), op.regions
        if not then.ops:
            condition, then, otherwise = negation(condition), otherwise, then
        variables: list[CxxVariable] = []
        assigned_otherwise = []
        for result, default, other in zip(op.results, otherwise.yields, then.yields, strict=True):
            variable = self.merged_into(result, [default, other], op.regions, variables)
            assigned_otherwise.append(bool(variable or otherwise.ops))
            variables.append(variable or self.declare_variable(result, None if otherwise.ops else self.of(default)))
            if not assigned_otherwise[-1] and isinstance(default, Const):
                self.untouched[variables[-1]] = default
            variables[-1].is_merged = True
            self.make_mutable(variables[-1])
        for arm, opening in ((then, f"if ({condition})"), (otherwise, "} else")):
            moves = zip(variables, arm.yields, assigned_otherwise, strict=True)
            due = [(variable, value) for variable, value, is_due in moves if is_due or arm is then]
            if arm is otherwise:
                if not arm.ops and all(self.variables.get(value) is variable for variable, value in due):
                    break
                self.lines.pop()
            with self.block(opening):
                self.aim(arm, due)
                self.region(arm)
                self.move(due)
        for result, variable in zip(op.results, variables, strict=True):
            self.put(result, variable)

    def loop(self, op: Loop) -> None:
        rows, variables, go = op.carried(), list[CxxVariable](), self.of(op.operands[1])
        read = {self.variables.get(inner) for operand in op.operands for inner in self.mentioned(operand)}
        for row in rows:
            variable = self.merged_into(row.result, [row.init], [op], variables)
            if variable and variable is not self.variables.get(row.init):
                variable = None if variable in read else variable
                self.move([(variable, row.init)] if variable else [])
            hint = row.result.name or row.next.name or self.hints.of(row.result)
            variables.append(variable or self.declare_variable(row.param, self.of(row.init), hint))
            variables[-1].is_merged = True
        for row, variable in zip(rows, variables, strict=True):
            self.put(row.param, variable)
        if self.users[op.result]:
            self.line(f"{op.count.type.cuda} {self.name(op.result, 'iterations')} = 0;")
        self.aim(op.body, [*zip(variables, op.body.yields[1:], strict=True)])
        if op.operands[1] is TRUE:
            self.iterations(op)
        else:
            with self.block(f"if ({go})"):
                self.iterations(op)
        for row, variable in zip(rows, variables, strict=True):
            self.put(row.result, variable)

    def iterations(self, op: Loop) -> None:
        self.untouched.clear()
        if op.unroll is not None:
            self.line(f"#pragma unroll {max(op.unroll, 0) or ''}".rstrip())
        with self.names.scope():
            counter, count, type = self.name(op.counter, "iter"), self.of(op.count), op.count.type.cuda
            if op.descending:
                last = int(op.count.value) - 1 if isinstance(op.count, Const) else f"{count.within(SUM)} - 1"
                header = f"for ({type} {counter} = {last}; {counter} >= 0; --{counter})"
            elif op.bounded or self.users[op.counter]:
                test = f" {counter} < {count.within(SUM)}" if op.bounded else ""
                header = f"for ({type} {counter} = 0;{test}; ++{counter})"
            else:
                header = "while (true)"
            with self.block(header):
                self.loops.append(op)
                self.region(op.body)
                self.end_iteration(self.loops.pop(), op.body.yields[1:], op.body.yields[0])

    def end_iteration(self, op: Loop, following: Sequence[Value], go: Value) -> None:
        """Assigns the carried values, and leaves the loop unless `go`."""
        moves = [(self.variables[param], value) for param, value in zip(op.body.params[1:], following, strict=True)]
        changed = {variable for variable, value in moves if self.variables.get(value) is not variable}
        again = self.of(go)
        if changed.intersection(map(self.variables.get, self.mentioned(go))):
            self.line(f"const bool {(name := self.names.new('again'))} = {again};")
            again = Expression(name)
        self.move(moves)
        if self.users[op.result]:
            self.line(f"++{self.of(op.result)};")
        if go is not TRUE:
            self.line(f"if ({negation(again)}) break;")


def _address(place: str) -> str:
    return place[1:] if place.startswith("*") else f"&{place}"

"""A taped host function as C++ over csrc/host_ad/program.h."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from retrograde.compiler.codegen.expressions import Expression, call
from retrograde.compiler.codegen.names import Names, identifier, names_for
from retrograde.compiler.codegen.statements import Statements
from retrograde.compiler.codegen.variables import CxxVariable
from retrograde.host_ad.code import FailureSite, Linked
from retrograde.host_ad.taping import Leave, Obstruct
from retrograde.ir.core import Op, Region, Value
from retrograde.ir.hosts import External
from retrograde.ir.ops import Opaque

_HEAD = "inline void record(Run& run, [[maybe_unused]] const Operand* arguments, [[maybe_unused]] Operand* results) {"
_PULLBACK = ("void* const* pointers", "const double* seeds", "double* adjoints")


def print_function(body: Region, kernels: Sequence[str]) -> tuple[str, tuple[FailureSite, ...], Linked]:
    """The `text`, `sites` and `linked` of a `HostCode`."""
    out = _FunctionPrinter(body, names_for(lambda names: "\n".join(_FunctionPrinter(body, names).lines)))
    externals = {op.symbol: op for op in reversed(body.find(External))}
    text = "\n".join([*map(_declaration, externals.values()), *kernels, *out.lines, "}\n"])
    linked = tuple((symbol, FailureSite(op.span, op.name, op.advice)) for symbol, op in externals.items())
    return text, tuple(out.failure_sites), linked


class _FunctionPrinter(Statements):
    def __init__(self, body: Region, names: Names) -> None:
        super().__init__(body, names)
        self.failure_sites: dict[FailureSite, int] = {}
        self.lines.append(_HEAD)
        self.region(body)

    def line(self, text: str) -> None:
        """Kernels have no pointers as values, so `Statements` puts the `const` before any type."""
        super().line(re.sub(r"^const void\* ", "void* const ", text))

    def define(self, value: Value, text: Expression) -> None:
        super().define(value, text if self.users[value] else Expression(f"(void)({text})"))

    def make_mutable(self, variable: CxxVariable) -> None:
        super().make_mutable(variable)
        self.lines[variable.declaration] = self.lines[variable.declaration].replace("void* const ", "void* ", 1)

    def set_site(self, op: Op) -> None:
        site = FailureSite(op.span)
        if isinstance(op, Obstruct | Leave) and op.cause:
            site = FailureSite(op.span, op.cause, op.advice or (op.span.advice if op.span else ""))
        self.line(f"run.site = {self.failure_sites.setdefault(site, len(self.failure_sites))};")

    def statement(self, op: Op, text: str) -> None:
        if op.results:
            self.define(op.result, Expression(text.removesuffix(";")))
        else:
            self.line(text.replace("\n", "\n" + "  " * self.depth))

    def opaque(self, op: Opaque) -> None:
        if "run." in op.template and "run.depend" not in op.template:
            self.set_site(op)
        operands = (self.of(value).within(0) for value in op.operands)
        self.statement(op, op.template.removeprefix("{r0} = ").format(*operands))

    def collective(self, op: Op) -> None:
        """What `Statements` does not know."""
        self.set_site(op)
        if isinstance(op, External):
            self.statement(op, f"{call(_linked_name(op), *map(self.of, op.operands))};")
        else:
            assert isinstance(op, Leave), op
            self.leave(op)

    def leave(self, op: Leave) -> None:
        made = self.names.new("result_ids")
        self.line(f"Id {made}[{max(len(op.results), 1)}];")
        self.pullback(op) if op.regions else self.line("run.leave(nullptr")
        self.lines[-1] += f", {made}, {len(op.results)});"
        for at, result in enumerate(op.results):
            self.define(result, Expression(f"{made}[{at}]"))

    def pullback(self, op: Leave) -> None:
        (body,) = op.regions
        pointers = len(body.params) - len(op.results)
        with self.block(f"run.leave(pullback([=, &run]({', '.join(f'[[maybe_unused]] {p}' for p in _PULLBACK)})"):
            for at, param in enumerate(body.params):
                self.define(param, Expression(f"pointers[{at}]" if at < pointers else f"seeds[{at - pointers}]"))
            self.region(body)
            for at, value in enumerate(body.yields):
                self.line(f"adjoints[{at}] = {self.of(value)};")
        self.lines[-1] += ")"


def _linked_name(op: External) -> str:
    return f"linked_{identifier(op.symbol)}"


def _declaration(op: External) -> str:
    result, parameters = (", ".join(value.type.cuda for value in values) for values in (op.results, op.operands))
    return f"{result or 'void'} {_linked_name(op)}({parameters}) asm({json.dumps(op.symbol)});\n"

"""A host function as C++ over csrc/host/program.h."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Iterable, Sequence

from retrograde.compiler.analysis.flow import merges, reachable
from retrograde.compiler.codegen.names import Names, identifier, names_for
from retrograde.compiler.codegen.statements import Statements
from retrograde.compiler.passes.breaks import restore_breaks
from retrograde.compiler.passes.normalise import inlined
from retrograde.errors import SourceError
from retrograde.host_ad.code import FailureSite, HostCode
from retrograde.host_ad.kernels import describe_kernel
from retrograde.host_ad.taping import PASSIVE, Enter, Leave, LeaveUnknown, Obstruct, TapedLaunch, tape
from retrograde.ir.builder import rebuild
from retrograde.ir.core import Buffer, Op, Region, Space, Value, const, free_in, substitute
from retrograde.ir.hosts import External, HostEntry, KernelLaunch, Service
from retrograde.ir.ops import Offset, Opaque, applied
from retrograde.ir.types import F64, POINTER
from retrograde.limits import compilation

_HEAD = "inline void record(Run& run, [[maybe_unused]] const Operand* arguments, [[maybe_unused]] Operand* results) {"


@compilation
def print_host(entry: HostEntry, integers: Sequence[Container[int]] = ()) -> HostCode:
    """`integers` has, for each kernel, the positions of the integer arguments that have adjoints."""
    body = inlined(entry.function, forward_mode=False)
    body.params = [*body.params, *entry.variables]
    if any(value.type is POINTER for value in body.yields):
        raise SourceError(entry.function.span, f"'{entry.signature.name}' returns a pointer, which is not supported")
    on_device = _used_on_device(body)
    allocates = any(op.what == "allocate_on_device" for op in body.find(Service))
    _drop_notes(body)
    ids = tape(body)
    count = len(body.yields)
    body.yields += [ids.get(value, PASSIVE) for value in body.yields]
    restore_breaks(body)

    def printed(names: Names) -> _FunctionPrinter:
        out = _FunctionPrinter(body, names)
        for at, param in enumerate(body.params):
            for value, text in (
                (param, f"read<{param.type.cuda}>(&arguments[{at}].value)"),
                (ids.get(param), f"arguments[{at}].id"),
            ):
                if value and out.uses[value]:
                    out.define(value, text)
        for table in free_in(body.ops):
            if isinstance(table, Buffer) and table.space is Space.TABLE:
                out.table(table)
        out.region(body)
        for at, (value, id) in enumerate(zip(body.yields[:count], body.yields[count:], strict=True)):
            out.line(f"results[{at}] = {{bits<{value.type.cuda}>({out.of(value)}), {out.of(id)}, {{}}}};")
        return out

    out = printed(names_for(lambda names: "\n".join([_HEAD, *printed(names).lines])))
    kernels = [
        describe_kernel(kernel, number, integers[number] if integers else ())
        for number, kernel in enumerate(entry.kernels)
    ]
    positions = frozenset(at for at, param in enumerate(body.params) if param in on_device)
    externals = {op.symbol: op for op in reversed(body.find(External))}
    text = "\n".join([*map(_declaration, externals.values()), *kernels, _HEAD, *out.lines, "}\n"])
    linked = tuple((symbol, FailureSite(op.span, op.name, op.advice)) for symbol, op in externals.items())
    return HostCode(text, tuple(out.places), positions, allocates, linked)


def _used_on_device(body: Region) -> set[Value]:
    """The pointers from which a kernel's, or one that a copy calls the device's, may be made."""
    sources = {value: found for op in body.walk() for value, found in merges(op)}

    def made_from(value: Value) -> Iterable[Value]:
        return (
            value.op.operands[:1]
            if isinstance(value.op, Offset)
            else applied(value, "select") or sources.get(value, ())
        )

    users = [
        op for op in body.walk() if isinstance(op, KernelLaunch) or (isinstance(op, Service) and op.what == "on_device")
    ]
    return reachable((value for op in users for value in op.operands if value.type is POINTER), made_from)


def _drop_notes(body: Region) -> None:
    """An event waits for the device only if its time is asked for."""
    is_timed = any(op.what == "events_are_timed" for op in body.find(Service))
    dropped = ("on_device", "events_are_timed", *["event_time"] * (not is_timed))
    zeros: dict[Value, Value] = {}
    for b, op in rebuild(body):
        if isinstance(op, Service) and op.what in dropped:
            zeros.update(dict.fromkeys(op.results, const(F64, 0)))
        else:
            b.add(op)
    substitute(body, zeros)


class _FunctionPrinter(Statements):
    def __init__(self, body: Region, names: Names) -> None:
        super().__init__(body, names)
        self.places: dict[FailureSite, int] = {}

    def line(self, text: str) -> None:
        """Kernels have no pointers as values, so `Statements` puts the `const` before any type."""
        super().line(re.sub(r"^const void\* ", "void* const ", text))

    def define(self, value: Value, text: object) -> None:
        super().define(value, text if self.uses[value] else f"(void)({text})")

    def table(self, table: Buffer) -> None:
        data = table.contents.ljust(table.size or 0, b"\0")
        text = "".join(chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in data)
        self.define(table, f'run.table("{text}", {len(data)})')

    def at(self, op: Op) -> None:
        site = FailureSite(op.span)
        if isinstance(op, Obstruct | LeaveUnknown):
            site = FailureSite(op.span, op.cause, op.advice or (op.span.advice if op.span else ""))
        self.line(f"run.site = {self.places.setdefault(site, len(self.places))};")

    def opaque(self, op: Opaque) -> None:
        if "run." in op.template and "run.depend" not in op.template:
            self.at(op)
        text = op.template.removeprefix("{r0} = ").format(*(self.of(value).within(0) for value in op.operands))
        self.define(op.result, text.removesuffix(";")) if op.results else self.line(text)

    def collective(self, op: Op) -> None:
        """What `Statements` does not know."""
        self.at(op)
        if isinstance(op, TapedLaunch):
            self.launch(op)
        elif isinstance(op, Enter):
            with self.block(""):
                self.line(f"void* const pointers[] = {{{self.listed(op.operands[: op.pointers], 'nullptr')}}};")
                self.line(f"const Id ids[] = {{{self.listed(op.operands[op.pointers :], '0')}}};")
                self.line(
                    f"run.enter(pointers, {op.pointers}, ids, {len(op.operands) - op.pointers}, {op.has_pullback:d});"
                )
        elif isinstance(op, External):
            text = f"{_linked_name(op)}({self.listed(op.operands)})"
            self.define(op.result, text) if op.results else self.line(f"{text};")
        else:
            assert isinstance(op, Leave | LeaveUnknown), op
            self.leave(op)

    def listed(self, values: Sequence[Value], otherwise: str = "") -> str:
        return ", ".join(self.of(value).text for value in values) or otherwise

    def launch(self, op: TapedLaunch) -> None:
        grid, block, (shared,) = op.operands[:3], op.operands[3:6], op.operands[6:7]
        pairs = zip(op.operands[7 : 7 + op.count], op.operands[7 + op.count :], strict=True)
        operands = [f"{{bits<{value.type.cuda}>({self.of(value)}), {self.of(id)}, {{}}}}" for value, id in pairs]
        with self.block(""):
            self.line(f"const Shape shape = {{{{{self.listed(grid)}}}, {{{self.listed(block)}}}, {self.of(shared)}}};")
            self.line(f"Operand operands[] = {{{', '.join(operands) or '{}'}}};")
            self.line(f"reach_{op.number}(shape, operands);")
            self.line(f"run.launch(kernel_{op.number}, shape, operands);")

    def leave(self, op: Leave | LeaveUnknown) -> None:
        made = self.names.new("result_ids")
        self.line(f"Id {made}[{max(len(op.results), 1)}];")
        self.pullback(op) if isinstance(op, Leave) else self.line("run.leave(nullptr")
        self.lines[-1] += f", {made}, {len(op.results)});"
        for at, result in enumerate(op.results):
            self.define(result, f"{made}[{at}]")

    def pullback(self, op: Leave) -> None:
        (body,), parameters = op.regions, ("void* const* pointers", "const double* seeds", "double* adjoints")
        with self.block(f"run.leave(pullback([=, &run]({', '.join(f'[[maybe_unused]] {p}' for p in parameters)})"):
            for at, param in enumerate(body.params):
                self.define(param, f"pointers[{at}]" if at < op.pointers else f"seeds[{at - op.pointers}]")
            self.region(body)
            for at, value in enumerate(body.yields):
                self.line(f"adjoints[{at}] = {self.of(value)};")
        self.lines[-1] += ")"


def _linked_name(op: External) -> str:
    return f"linked_{identifier(op.symbol)}"


def _declaration(op: External) -> str:
    result, parameters = (", ".join(value.type.cuda for value in values) for values in (op.results, op.operands))
    return f"{result or 'void'} {_linked_name(op)}({parameters}) asm({json.dumps(op.symbol)});\n"

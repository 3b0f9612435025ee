"""The gradient of a host function, which may launch kernels, as C++ over include/export/program.cuh."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from retrograde.compiler import plan_forward
from retrograde.emit.expressions import Expression
from retrograde.errors import ArgumentError, SourceError
from retrograde.export.gradient_text import Piece, gradient_text, private_namespace
from retrograde.export.host_text import PlanText, shape_and, wrapped
from retrograde.export.influence import influenced
from retrograde.export.parameters import arguments_struct
from retrograde.export.plans import Options
from retrograde.export.samples import Hints, samples_for
from retrograde.export.subject import Member, Subject, members_of
from retrograde.hosts.code import Site, floats_among
from retrograde.hosts.printing import print_host
from retrograde.ir.core import Const, Entry, Value
from retrograde.ir.hosts import HostEntry, KernelLaunch
from retrograde.ir.ops import Apply
from retrograde.ir.types import CType, PointerType, leaves, scalars_in
from retrograde.passes.normalise import inlined

_MOST_BLOCKS = 3  # to tune each kernel for
_NO_INTEGERS = "Name the floating-point parameters only."


class ProgramText(NamedTuple):
    """`piece` defines `Arguments` and `execute(Arguments)`, which gives the flattened result."""

    piece: Piece
    before: str  # for outside any namespace
    members: list[Member]


def program_text(lower: Callable[[], Entry], named: Sequence[int], options: Options, name: str) -> ProgramText:
    """`name` is an identifier that no other gradient has."""

    def host() -> HostEntry:
        entry = lower()
        return (
            entry if isinstance(entry, HostEntry) else HostEntry(entry.signature, entry.function, entry.variables, ())
        )

    def kernel(number: int) -> Entry:
        return host().kernels[number]

    entry = host()
    signature, code = entry.signature, print_host(host())
    body = inlined(entry.function, forward_mode=False)
    arguments = [*body.params, *entry.variables]
    types: list[CType | None] = [
        *(leaf.type.pointee if isinstance(leaf.type, PointerType) else leaf.type for leaf in signature.leaves()),
        *(variable.type for variable in signature.variables),
    ]
    named = [at for at in named if at < len(arguments)]
    for leaf in (signature.leaves()[at] for at in named if not types[at]):
        cause = f"what '{leaf.path}' points to has no type, so its adjoint cannot be added to"
        raise SourceError(entry.function.span, cause, "Give it a type, or name only the other parameters.")
    integers = [at for at in named if not floats_among(scalars_in(types[at]))]
    floats = [at for at in named if at not in integers]
    plain = [Subject(partial(kernel, number), ()) for number in range(len(entry.kernels))]
    usages, launches = [subject.usage for subject in plain], body.find(KernelLaunch)

    def reached(number: int, values: set[Value]) -> set[int]:
        own = (op for op in launches if op.number == number)
        return {at for op in own for at, value in enumerate(op.arguments) if value in values}

    varied = influenced(body, [arguments[at] for at in floats], usages, lambda type: type.is_float)
    for at in integers:
        counted = influenced(body, [arguments[at]], usages, lambda type: type.is_integer)
        counted -= {arguments[position] for position in floats}
        matters = any(op.result.type.is_float and not counted.isdisjoint(op.operands) for op in body.find(Apply))
        for number, subject in enumerate(plain):
            positions = sorted(reached(number, counted) | _with_floats(subject))
            matters = matters or bool(Subject(partial(kernel, number), positions).integers)
        if matters or (isinstance(type := signature.leaves()[at].type, PointerType) and not type.const):
            cause = f"the integer '{signature.leaves()[at].path}' cannot be differentiated through a host function"
            raise SourceError(entry.function.span, cause, _NO_INTEGERS)

    kernels = []
    for number, subject in enumerate(plain):
        positions = sorted(reached(number, varied) & _with_floats(subject))
        hints = _hints(subject, [op for op in launches if op.number == number], options.hints)
        kernels.append(_Kernel(Subject(partial(kernel, number), positions), options._replace(hints=hints)))

    uses_device = bool(kernels or code.allocates_on_device or code.device_arguments or signature.variables)
    members = members_of(signature, arguments, floats)
    rows = [f"{{{each.row(f'kernel_{number}')}}}," for number, each in enumerate(kernels)]
    count = len([*leaves(signature.result)]) if signature.result else 0
    parts = [
        *(f"namespace kernel_{n} {{\n\n{each.text}\n}}  // namespace kernel_{n}\n" for n, each in enumerate(kernels)),
        "\n".join(["const rg::program::Kernel kernels[] = {", *map(wrapped, [*rows, "{},"]), "};\n"]),
        "\n".join(["const rg::program::Site sites[] = {", *map(wrapped, [*map(_site, code.sites), "{},"]), "};\n"]),
        arguments_struct(members) + "\n",
        "inline std::vector<rg::host::Operand> execute(Arguments a) {",
        f"  rg::program::Call call({json.dumps(signature.name)}, {'kernels' if uses_device else 'nullptr'}, sites);",
        *(wrapped(_input(member, types[at], at >= len(body.params))) for at, member in enumerate(members)),
        f"  return call.execute(rg::host::{name}::record, {count}, {options.scratch_limit});",
        "}\n",
    ]
    includes = dict.fromkeys(["export/program.cuh", *(header for each in kernels for header in each.includes)])
    readable = "\n".join([*(each.readable for each in kernels), code.text])
    piece = Piece("\n".join(parts), tuple(includes), readable)
    return ProgramText(piece, private_namespace(f"rg::host::{name}", code.text), members)


def _with_floats(subject: Subject) -> set[int]:
    """The arguments that the run may name."""
    signature = subject.signature
    types = [*(leaf.type for leaf in signature.leaves()), *(variable.type for variable in signature.variables)]
    held = [scalars_in(ctype.pointee if isinstance(ctype, PointerType) else ctype) for ctype in types]
    return {at for at, scalars in enumerate(held) if floats_among(scalars)} | subject.usage.floats


def _hints(subject: Subject, launches: Sequence[KernelLaunch], given: Hints) -> Hints:
    """What is constant in the launches, or else what the user has said, as far as it suits this kernel."""

    def constants(values: Sequence[Value]) -> tuple[int, ...]:
        found = tuple(int(value.value) for value in values if isinstance(value, Const))
        return found if len(found) == len(values) else ()

    blocks = tuple(filter(None, dict.fromkeys(constants(op.operands[3:6]) for op in launches)))[:_MOST_BLOCKS]
    values = {member.label: given.values[member.label] for member in subject.members if member.label in given.values}
    for op in launches[:1]:
        pairs = zip(subject.members, op.arguments, strict=True)
        values |= {member.label: value.value for member, value in pairs if isinstance(value, Const)}
    grid = constants(launches[0].operands[:3]) if launches else ()
    hints = Hints(blocks or given.blocks, grid or given.grid, given.shared_mem, values)
    with suppress(ArgumentError):
        samples_for(subject, hints)
        return hints
    return Hints()


def _site(site: Site) -> str:
    parts = f"{site.span}: " if site.span else "", site.cause, f"\n{site.advice}" if site.advice else ""
    return f"{{{', '.join(map(json.dumps, parts))}}},"


def _input(member: Member, ctype: CType | None, is_variable: bool) -> str:
    given = [json.dumps(member.label), f"a.{member.name}"]
    given += [str(floats_among(scalars_in(ctype)))] * member.is_array + [f"a.{member.adjoint}"] * bool(member.adjoint)
    return f"call.{'variable' if is_variable else 'array' if member.is_array else 'scalar'}({', '.join(given)});"


class _Kernel:
    """Defines `launch`, and `pull_back` if the kernel has a gradient."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self.subject, self.refusal, self.readable = subject, "", ""
        self.read: frozenset[int] | None = None
        self.includes: list[str] = []
        parts = [arguments_struct(subject.members) + "\n"]
        try:
            if not subject.usage.written.isdisjoint(subject.named):
                piece = gradient_text(subject, options, trusting=True)
                parts, self.read, self.readable = [piece.text], piece.read, piece.readable
                self.includes += piece.includes
        except SourceError as error:
            self.refusal = str(error)  # it matters only if a named output turns out to depend on this kernel
        parts += [self.unpack(), self.forward()]
        if self.read is not None:
            call = "execute(rg::program::shape_of(given), unpack(given));"
            parts.append(f"inline void pull_back(const rg::host::Launch& given) {{ {call} }}\n")
        self.text = "\n".join(parts)

    def unpack(self) -> str:
        lines = ["Arguments a;"]
        for at, member in enumerate(self.subject.members):
            given = f"given.arguments[{at}]"
            scalar = f"rg::field<{member.type.cuda}>(&{given}.value, 0)"
            lines.append(f"a.{member.name} = {f'rg::program::array_of({given})' if member.is_array else scalar};")
            lines += [f"a.{member.adjoint} = {given}.adjoint;"] * bool(member.adjoint)
        return "\n".join(
            ["inline Arguments unpack(const rg::host::Launch& given) {", *map(wrapped, lines), "  return a;\n}\n"]
        )

    def forward(self) -> str:
        subject = self.subject
        plan = plan_forward(subject.launch())
        inputs: list[Expression] = shape_and(f"a.{member.name}" for member in subject.members)
        text = PlanText(plan, dict(zip(plan.body.params, inputs, strict=True)))
        self.includes += text.includes
        lines = [
            "inline void launch(const rg::host::Launch& given) {",
            "  const rg::Launch launch = rg::program::shape_of(given);",
            "  const Arguments a = unpack(given);",
            "  rg::Use none[1] = {};",
            f"  rg::Run host({json.dumps(subject.signature.name)}, launch, none);",
            *text.statements,
            "}\n",
        ]
        return "\n".join([*text.kernels, *lines])

    def row(self, namespace: str) -> str:
        read = self.read or ()
        needs = "".join("-rnb"[(at in read) + 2 * bool(one.adjoint)] for at, one in enumerate(self.subject.members))
        pull_back = "nullptr" if self.read is None else f"{namespace}::pull_back"
        return f'{namespace}::launch, {pull_back}, "{needs}", {json.dumps(self.refusal)}'

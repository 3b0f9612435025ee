"""The gradient of a host function, which may launch kernels, as C++ over csrc/export/program.cuh."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from retrograde.aot.gradient_text import Piece, gradient_text, private_namespace
from retrograde.aot.host_subject import HostSubject
from retrograde.aot.host_text import PlanText, shape_and, string, wrapped
from retrograde.aot.parameters import arguments_struct
from retrograde.aot.plans import Options
from retrograde.aot.samples import Hints, samples_for
from retrograde.aot.subject import Member, Subject, members_of
from retrograde.compiler.codegen.expressions import Expression
from retrograde.compiler.pipeline import plan_forward
from retrograde.errors import ArgumentError, SourceError
from retrograde.host_ad.code import INTEGERS, FailureSite, floats_among
from retrograde.host_ad.kernels import widened_arguments
from retrograde.host_ad.printing import print_host
from retrograde.ir.core import Const, Entry, Value
from retrograde.ir.hosts import KernelLaunch
from retrograde.ir.types import scalars_in

_MOST_BLOCKS = 3  # to tune each kernel for


class ProgramText(NamedTuple):
    """`piece` defines `Arguments` and `execute(Arguments)`, which gives the flattened result."""

    piece: Piece
    before: str  # for outside any namespace
    members: list[Member]


def program_text(lower: Callable[[], Entry], named: Sequence[int], options: Options, name: str) -> ProgramText:
    """`name` is an identifier that no other gradient has."""
    subject = HostSubject(lower, named)
    signature, kernels = subject.signature, []
    for number, kernel in enumerate(subject.kernels):
        hints = _hints(kernel, [op for op in subject.launches if op.number == number], options.hints)
        widened = widened_arguments(kernel.launch(), kernel.signature)
        kernels.append(_Kernel(kernel, options._replace(hints=hints, widened=widened), subject.integers[number]))
    members, count = members_of(signature, subject.arguments, subject.named), len(subject.body.yields)
    code = print_host(subject.entry, subject.integers)
    on_device = [variable for variable in signature.variables if not variable.on_host]
    uses_device = bool(kernels or code.allocates_on_device or code.device_arguments or on_device)
    rows = [f"{{{each.row(f'kernel_{number}')}}}," for number, each in enumerate(kernels)]
    parts = [
        *(f"namespace kernel_{n} {{\n\n{each.text}\n}}  // namespace kernel_{n}\n" for n, each in enumerate(kernels)),
        "\n".join(["const rg::program::Kernel kernels[] = {", *map(wrapped, [*rows, "{},"]), "};\n"]),
        "\n".join(["const rg::program::Site sites[] = {", *map(wrapped, [*map(_site, code.sites), "{},"]), "};\n"]),
        arguments_struct(members) + "\n",
        "inline std::vector<rg::host::Operand> execute(Arguments a) {",
        f"  rg::program::Call call({string(signature.name)}, {'kernels' if uses_device else 'nullptr'}, sites);",
        *map(wrapped, _inputs(subject, members)),
        f"  return call.execute(rg::host::{name}::record, {count}, {options.scratch_limit});",
        "}\n",
    ]
    includes = dict.fromkeys(["export/program.cuh", *(header for each in kernels for header in each.includes)])
    readable = "\n".join([*(each.readable for each in kernels), code.text])
    piece = Piece("\n".join(parts), tuple(includes), readable)
    return ProgramText(piece, private_namespace(f"rg::host::{name}", code.text), members)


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


def _site(site: FailureSite) -> str:
    parts = f"{site.span}: " if site.span else "", site.cause, f"\n{site.advice}" if site.advice else ""
    return f"{{{', '.join(map(string, parts))}}},"


def _inputs(subject: HostSubject, members: Sequence[Member]) -> list[str]:
    """The statements that give the run its inputs, in its order."""
    count, lines = len(subject.signature.leaves()), []
    on_device = [False] * count + [not variable.on_host for variable in subject.signature.variables]
    for at, member in enumerate(members):
        given, scalars = [string(member.label), f"a.{member.name}"], scalars_in(subject.types[at])
        if member.is_array:
            types = floats_among(scalars) or (sum(INTEGERS[scalar] for scalar in scalars) if member.adjoint else 0)
            given.append(f"{{{types}, {str(not scalars or not all(each.is_float for each in scalars)).lower()}}}")
        given += [f"a.{member.adjoint}"] * bool(member.adjoint and at not in subject.perturbed)
        lines.append(
            f"call.{'variable' if on_device[at] else 'array' if member.is_array else 'scalar'}({', '.join(given)});"
        )
    perturbed = [members[at] for at in subject.perturbed]
    lines[count:count] = [
        f'call.scalar<double, {one.type.cuda}>("{one.label}", 0, a.{one.adjoint});' for one in perturbed
    ]
    return lines


class _Kernel:
    """Defines `launch`, and `pull_back` if the kernel has a gradient."""

    def __init__(self, subject: Subject, options: Options, integers: Collection[int]) -> None:
        self.integers = integers  # the run names these, whether or not the gradient does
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
            f"  rg::Run host({string(subject.signature.name)}, launch, none);",
            *text.statements,
            "}\n",
        ]
        return "\n".join([*text.kernels, *lines])

    def row(self, namespace: str) -> str:
        read = self.read or ()
        needs = "".join(
            "-rnb"[(at in read) + 2 * (bool(one.adjoint) or at in self.integers)]
            for at, one in enumerate(self.subject.members)
        )
        pull_back = "nullptr" if self.read is None else f"{namespace}::pull_back"
        return f'{namespace}::launch, {pull_back}, "{needs}", {string(self.refusal)}'

"""The gradient of a host function, which may launch kernels, as C++ over csrc/export/host_call.cuh."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from retrograde.aot.gradient_text import Piece, gradient_text, namespace, private_namespace
from retrograde.aot.host_subject import HostSubject
from retrograde.aot.host_text import PlanText, function_text, string, wrapped
from retrograde.aot.parameters import arguments_struct
from retrograde.aot.plans import Options
from retrograde.aot.samples import MOST_BLOCK_SHAPES, Hints, if_valid
from retrograde.aot.subject import Subject
from retrograde.compiler.codegen.host import forward_plan
from retrograde.compiler.pipeline import plan_forward
from retrograde.errors import SourceError
from retrograde.host_ad.code import INTEGERS, FailureSite, floats_among
from retrograde.host_ad.kernels import describe_kernel, widened_arguments
from retrograde.host_ad.pipeline import compile_inlined
from retrograde.ir.core import Const, Entry, Value
from retrograde.ir.hosts import KernelLaunch
from retrograde.ir.types import scalars_in


def program_text(entry: Entry, named: Sequence[int], options: Options, name: str) -> Piece:
    """Defines `Arguments`, and `execute(Arguments)`, which gives the flattened result. No other gradient has `name`."""
    subject = HostSubject(entry, named)
    signature, members, count = subject.signature, subject.members, len(subject.body.yields)
    kernels, described = [], []
    for number, (kernel, integers) in enumerate(zip(subject.kernels, subject.integers, strict=True)):
        hints = _hints(kernel, [op for op in subject.launches if op.number == number], options.hints)
        widened = widened_arguments(kernel.launch(), kernel.signature)
        kernels.append(_LaunchedText(kernel, options._replace(hints=hints, widened=widened), integers))
        described.append(describe_kernel(kernel.launch(), kernel.signature, number, integers))
    code = compile_inlined(subject.function, described)
    on_device = [variable for variable in signature.variables if not variable.on_host]
    uses_device = bool(kernels or code.allocates_on_device or code.device_arguments or on_device)
    rows = [f"{{{each.row(f'kernel_{number}')}}}," for number, each in enumerate(kernels)]
    statements = [
        f"rg::host_call::Call call({string(signature.name)}, {'kernels' if uses_device else 'nullptr'}, sites);",
        *_inputs(subject),
        f"return call.execute(rg::host_ad::{name}::record, {count}, {options.scratch_limit});",
    ]
    parts = [
        *(namespace(f"kernel_{number}", each.text) + "\n" for number, each in enumerate(kernels)),
        "\n".join(["const rg::host_call::Kernel kernels[] = {", *map(wrapped, [*rows, "{},"]), "};\n"]),
        "\n".join(["const rg::host_call::Site sites[] = {", *map(wrapped, [*map(_site, code.sites), "{},"]), "};\n"]),
        arguments_struct(members) + "\n",
        function_text("inline std::vector<rg::host_ad::Operand> execute(Arguments a)", statements),
    ]
    readable = "\n".join([*(each.readable for each in kernels), code.text])
    return Piece(
        "\n".join(parts), members, readable, before=private_namespace(f"rg::host_ad::{name}", code.text) + "\n"
    )


def _hints(subject: Subject, launches: Sequence[KernelLaunch], given: Hints) -> Hints:
    """What is constant in the launches, or else what the user has said, as far as it suits this kernel."""

    def constants(values: Sequence[Value]) -> tuple[int, ...]:
        found = tuple(int(value.value) for value in values if isinstance(value, Const))
        return found if len(found) == len(values) else ()

    blocks = tuple(filter(None, dict.fromkeys(constants(op.operands[3:6]) for op in launches)))[:MOST_BLOCK_SHAPES]
    values = {member.label: given.values[member.label] for member in subject.members if member.label in given.values}
    for op in launches[:1]:
        pairs = zip(subject.members, op.arguments, strict=True)
        values |= {member.label: value.value for member, value in pairs if isinstance(value, Const)}
    grid = constants(launches[0].operands[:3]) if launches else ()
    return if_valid(subject, Hints(blocks or given.blocks, grid or given.grid, given.shared_mem, values))


def _site(site: FailureSite) -> str:
    parts = f"{site.span}: " if site.span else "", site.cause, f"\n{site.advice}" if site.advice else ""
    return f"{{{', '.join(map(string, parts))}}},"


def _inputs(subject: HostSubject) -> Iterator[str]:
    """The statements that give the run its inputs, in its order."""
    methods = ["array"] * len(subject.signature.leaves())
    methods += ["array" if variable.on_host else "variable" for variable in subject.signature.variables]
    for at, member in enumerate(subject.members):
        given, scalars = [string(member.label), f"a.{member.name}"], scalars_in(member.holds)
        if member.is_array:
            types = floats_among(scalars) or (sum(INTEGERS[scalar] for scalar in scalars) if member.adjoint else 0)
            given.append(f"{{{types}, {str(not scalars or not all(each.is_float for each in scalars)).lower()}}}")
        if member.adjoint and at not in subject.perturbed:
            given.append(f"a.{member.adjoint}")
        yield f"call.{methods[at] if member.is_array else 'scalar'}({', '.join(given)});"
    for member in (subject.members[at] for at in subject.perturbed):
        yield f'call.scalar<double, {member.type.cuda}>("{member.label}", 0, a.{member.adjoint});'


class _LaunchedText:
    """Defines `launch`, and `pull_back` if the kernel has a gradient."""

    def __init__(self, subject: Subject, options: Options, integers: Collection[int]) -> None:
        self.integers = integers  # the run names these, whether or not the gradient does
        self.subject, self.refusal, self.readable = subject, "", ""
        self.read: frozenset[int] | None = None
        parts = [arguments_struct(subject.members) + "\n"]
        try:
            if not subject.usage.written.isdisjoint(subject.named):
                piece = gradient_text(subject, options, trusting=True)
                parts, self.read, self.readable = [piece.text], piece.read, piece.readable
        except SourceError as error:
            self.refusal = str(error)  # it matters only if a named output turns out to depend on this kernel
        parts += [self.unpack(), self.forward()]
        if self.read is not None:
            call = "execute(rg::host_call::shape_of(given), unpack(given));"
            parts.append(f"inline void pull_back(const rg::host_ad::Launch& given) {{ {call} }}\n")
        self.text = "\n".join(parts)

    def unpack(self) -> str:
        lines = ["Arguments a;"]
        for at, member in enumerate(self.subject.members):
            given = f"given.arguments[{at}]"
            scalar = f"rg::field<{member.type.cuda}>(&{given}.value, 0)"
            lines.append(f"a.{member.name} = {f'rg::host_call::array_of({given})' if member.is_array else scalar};")
            if member.adjoint:
                lines.append(f"a.{member.adjoint} = {given}.adjoint;")
        return function_text("inline Arguments unpack(const rg::host_ad::Launch& given)", [*lines, "return a;"])

    def forward(self) -> str:
        subject = self.subject
        plan = forward_plan(plan_forward(subject.launch()), fast_math=False, checked=False)
        text = PlanText(plan, [f"a.{member.name}" for member in subject.members])
        statements = [
            "const rg::Launch launch = rg::host_call::shape_of(given);",
            "const Arguments a = unpack(given);",
            "rg::Use none[1] = {};",
            f"rg::Run host({string(subject.signature.name)}, launch, none);",
            *text.statements,
        ]
        return "\n".join(
            [*text.kernels, function_text("inline void launch(const rg::host_ad::Launch& given)", statements)]
        )

    def row(self, scope: str) -> str:
        read = self.read or ()
        needs = "".join(
            "-rnb"[(at in read) + 2 * (bool(one.adjoint) or at in self.integers)]
            for at, one in enumerate(self.subject.members)
        )
        pull_back = "nullptr" if self.read is None else f"{scope}::pull_back"
        return f'{scope}::launch, {pull_back}, "{needs}", {string(self.refusal)}'

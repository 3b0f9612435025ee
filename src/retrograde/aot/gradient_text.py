"""One gradient as C++: `Arguments`, a namespace for each variant, and `execute`, which picks one and runs it."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from retrograde.aot.condition_text import condition_lines, size_tests
from retrograde.aot.extents import measuring
from retrograde.aot.host_text import SHAPE, WIDTH, PlanText, function_text, room_tests, string
from retrograde.aot.parameters import arguments_struct
from retrograde.aot.plans import ExportedVariant, Options, forward_variant, variants_of
from retrograde.aot.subject import Member, Subject
from retrograde.compiler.codegen.expressions import Expression
from retrograde.errors import SourceError
from retrograde.ir.launch import AXES

_SLOTS = 128  # `Run::SLOTS`
_PRIVATE = """\
#pragma nv_diagnostic push
#pragma nv_diag_suppress declared_but_not_referenced, set_but_not_used, unsigned_compare_with_zero
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
namespace {name} {{
namespace {{

{text}
}}  // namespace
}}  // namespace {name}
#pragma GCC diagnostic pop
#pragma nv_diagnostic pop
"""


class Piece(NamedTuple):
    """Text for the inside of a namespace."""

    text: str
    members: Sequence[Member]  # of its `Arguments`
    readable: str  # its best variant's kernels
    read: frozenset[int] = frozenset()  # the arrays whose contents it needs
    before: str = ""  # text for outside any namespace


def comment(text: str, indent: str = "") -> list[str]:
    lead = f"// {indent}"
    return textwrap.wrap(text.rstrip("\\"), WIDTH, initial_indent=lead, subsequent_indent=lead + indent)


def namespace(name: str, text: str) -> str:
    return f"namespace {name} {{\n\n{text}\n}}  // namespace {name}"


def private_namespace(name: str, text: str) -> str:
    """Each file that includes the text has a copy of its own, as a kernel cannot be inline."""
    return _PRIVATE.format(name=name, text=text)


def gradient_text(subject: Subject, options: Options, qualifiers: str = "", *, trusting: bool = False) -> Piece:
    """Defines `const char* execute(const rg::Launch&, Arguments)`, which gives the name of the variant that it ran.

    `qualifiers` are for a function that is not a kernel, whose text must lie within `rg::serial`. A `trusting`
    gradient is given exact sizes and adjoints that are apart, and checks no pointer.
    """
    return _GradientPrinter(subject, options.scratch_limit, qualifiers, trusting).piece(variants_of(subject, options))


def forward_text(subject: Subject, qualifiers: str = "") -> Piece:
    """As `gradient_text`, for a subject with no adjoints that is only to be run: one that computes tangents."""
    return _GradientPrinter(subject, -1, qualifiers, False).piece([forward_variant(subject)])


class _GradientPrinter:
    def __init__(self, subject: Subject, limit: int, qualifiers: str, trusting: bool) -> None:
        self.subject, self.limit, self.qualifiers, self.trusting = subject, limit, qualifiers, trusting
        self.inline = f"{qualifiers} inline".strip()
        self.run = "rg::serial::Run" if qualifiers else "rg::Run"
        self.arguments = [f"a.{member.name}" for member in subject.members]
        self.arrays = [member for member in subject.members if member.is_array]

    def piece(self, variants: Sequence[ExportedVariant]) -> Piece:
        kept: list[ExportedVariant] = []
        for variant in reversed(variants):
            if not any(variant.plan.kernels == later.plan.kernels and later.serves(variant) for later in kept):
                kept.insert(0, variant)
        members = self.subject.members
        adjoints = [f"a.{member.adjoint}" for member in members]
        texts = [PlanText(variant.plan, self.arguments, self.qualifiers, adjoints, self.limit) for variant in kept]
        parts = [arguments_struct(members), *map(self.variant, kept, texts)]
        if not self.trusting:
            parts.append(self.measure())
        read = frozenset(at for variant in kept for at in variant.plan.positions("argument"))
        return Piece("\n\n".join([*parts, self.execute(kept)]), members, "\n".join(texts[0].kernels), read)

    def namespace(self, name: str, definitions: Sequence[str], statements: Sequence[str]) -> str:
        head = f"{self.inline} void run({self.run}& host, const rg::Launch& launch, const Arguments& a)"
        return namespace(name, "\n".join([*definitions, function_text(head, statements)]))

    def variant(self, variant: ExportedVariant, plan: PlanText) -> str:
        definitions, what = list(plan.kernels), "For any launch."
        if statements := self.holds(variant):
            head = f"{self.inline} bool holds(const rg::Launch& launch, const Arguments& a)"
            definitions, what = [*definitions, function_text(head, statements)], "For launches that pass `holds`."
        if statements := room_tests(variant.plan, self.arguments):
            head = "inline bool fits(const rg::Run& host, const rg::Launch& launch, const Arguments& a)"
            definitions.append(function_text(head, statements))
        remarks = [f"// {what}", *(line for note in variant.schedule.describe() for line in comment(note, "  "))]
        return "\n".join([*remarks, self.namespace(variant.name, definitions, plan.statements)])

    def holds(self, variant: ExportedVariant) -> list[str]:
        request, arguments = variant.request, list(map(Expression, self.arguments))
        extents = zip((*request.grid, *request.block), SHAPE, strict=False)
        tests = [f"{extent} == {size}" for size, extent in extents if size]
        tested = [(arguments[at], null) for at, null in variant.tested.items() if at < len(arguments)]
        tests += [f"!{array}.data" if null else f"{array}.data" for array, null in tested]
        if variant.is_wide:
            names = [name for member in self.arrays for name in (member.name, member.adjoint) if name]
            tests += [f"a.{name}.aligned()" for name in names]
        tests += size_tests(variant.asked, arguments)
        lines = condition_lines(variant.guards.symbols, variant.asked, [*SHAPE, *arguments])
        if tests and lines:
            return [f"if (!({' && '.join(tests)})) return false;", *lines]
        return [f"return {' && '.join(tests)};"] if tests else lines

    def measure(self) -> str:
        subject = self.subject
        plan, copied = measuring(subject.launch(), 1 if self.qualifiers else _SLOTS)
        if copied and self.qualifiers:
            cause = f"'{subject.signature.name}' branches on, or indexes with, what it has written to an array"
            advice = f"How far it reaches into '{subject.members[copied[0]].label}' cannot be found without running it."
            raise SourceError(subject.span, cause, f"{advice} Work on local variables, or call it from a kernel.")
        copies = [f"host.copy_of({self.arguments[at]})" for at in copied]
        text = PlanText(plan, [*self.arguments, "records", *copies], self.qualifiers)
        if self.qualifiers:
            lines = [
                f"long long storage[{max(2 * len(self.arrays), 1)}] = {{}};",
                "const rg::Memory records = storage;",
            ]
            lines += [*text.statements, "host.learn(records, 1);"]
        else:
            inner = (f"  {statement}" for statement in text.statements)
            lines = [f"host.measure({len(self.arrays)}, [&](rg::Memory records) {{", *inner, "});"]
        remark = "// Finds how far the source reaches into each array, when that matters and is not known."
        return f"{remark}\n{self.namespace('measuring', text.kernels, lines)}"

    def execute(self, variants: Sequence[ExportedVariant]) -> str:
        lines = [
            f'if ({" || ".join(f"!launch.grid.{axis}" for axis in AXES)}) return "none";',
            "rg::Use uses[] = {",
            *(f"  {self.use(at)}," for at, one in enumerate(self.subject.members) if one.is_array or one.adjoint),
            "};",
            f"{self.run} host({string(self.subject.signature.name)}, launch, uses);",
        ]
        if not self.trusting:
            lines += ["host.examine();", "if (host.in_doubt()) measuring::run(host, launch, a);"]
            lines.append("const bool apart = host.apart();" if variants[0].sample else "host.apart();")
        *tuned, general = variants
        for variant in tuned:
            tests = [] if self.trusting or not variant.sample else ["apart"]
            if self.holds(variant):
                tests.append(f"{variant.name}::holds(launch, a)")
            if room_tests(variant.plan, self.arguments):
                tests.append(f"{variant.name}::fits(host, launch, a)")
            lines += [f"if ({' && '.join(tests) or 'true'}) {{", *(f"  {line}" for line in self.running(variant)), "}"]
        if self.holds(general):
            cause = "its blocks read what others write, in an order that is not known: launch one block"
            lines.append(f'if (!{general.name}::holds(launch, a)) rg::fail(host.function, "{cause}");')
        head = f"{self.inline} const char* execute(const rg::Launch& launch, Arguments a)"
        return function_text(head, [*lines, *self.running(general)])

    def use(self, at: int) -> str:
        member = self.subject.members[at]
        having = {"WRITTEN": self.subject.usage.written, "CONVERTED": self.subject.converted}
        roles = " | ".join(f"rg::{role}" for role, positions in having.items() if at in positions) or "rg::READ_ONLY"
        array = f"&a.{member.name}" if member.is_array else "nullptr"
        adjoint = f"&a.{member.adjoint}" if member.adjoint else "nullptr"
        return f'{{"{member.label}", {array}, {adjoint}, {roles}}}'

    def running(self, variant: ExportedVariant) -> Iterator[str]:
        unknown = " || ".join(f"!{self.arguments[at]}.measured()" for at in sorted(variant.plan.positions("size")))
        if unknown and not self.trusting:
            yield f"if ({unknown}) measuring::run(host, launch, a);"
        yield f"{variant.name}::run(host, launch, a);"
        yield f'return "{variant.name}";'

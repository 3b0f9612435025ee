"""One gradient as C++: `Arguments`, a namespace for each variant, and `execute`, which picks one and runs it."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from retrograde.aot.condition_text import condition_lines, size_tests
from retrograde.aot.extents import measuring
from retrograde.aot.host_text import WIDTH, PlanText, shape_and, string, wrapped
from retrograde.aot.parameters import arguments_struct
from retrograde.aot.plans import ExportedVariant, Options, variants_of
from retrograde.aot.subject import Member, Subject
from retrograde.compiler.codegen.expressions import Expression
from retrograde.errors import SourceError
from retrograde.ir.core import Value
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
    return textwrap.wrap(text.rstrip("\\"), WIDTH, initial_indent=lead, subsequent_indent=lead + "  " * bool(indent))


def private_namespace(name: str, text: str) -> str:
    """Each file that includes the text has a copy of its own, as a kernel cannot be inline."""
    return _PRIVATE.format(name=name, text=text)


def gradient_text(subject: Subject, options: Options, qualifiers: str = "", *, trusting: bool = False) -> Piece:
    """Defines `const char* execute(const rg::Launch&, Arguments)`, which gives the name of the variant that it ran.

    `qualifiers` are for a function that is not a kernel, whose text must lie within `rg::serial`. A `trusting`
    gradient is given exact sizes and adjoints that are apart, and checks no pointer.
    """
    return _GradientPrinter(subject, qualifiers, trusting).piece(variants_of(subject, options))


class _GradientPrinter:
    def __init__(self, subject: Subject, qualifiers: str, trusting: bool) -> None:
        self.subject, self.qualifiers, self.trusting = subject, qualifiers, trusting
        self.inline = f"{qualifiers} inline".strip()
        self.run = "rg::serial::Run" if qualifiers else "rg::Run"
        members = subject.members
        self.inputs = shape_and(f"a.{member.name}" for member in members)
        self.adjoints = [Expression(f"a.{members[at].adjoint}") for at in subject.named]
        self.arrays = [member for member in members if member.is_array]

    def piece(self, variants: Sequence[ExportedVariant]) -> Piece:
        plans = [self.plan_text(variant) for variant in variants]
        kept: list[tuple[ExportedVariant, PlanText]] = []
        for variant, plan in reversed(list(zip(variants, plans, strict=True))):
            if not any(plan.kernels == its_plan.kernels and later.serves(variant) for later, its_plan in kept):
                kept.insert(0, (variant, plan))
        parts = [arguments_struct(self.subject.members), *(self.variant(*pair) for pair in kept)]
        if not self.trusting:
            parts.append(self.measure())
        parts.append(self.execute(kept))
        read = frozenset(at for variant, _ in kept for at in variant.read)
        return Piece("\n\n".join(parts) + "\n", self.subject.members, "\n".join(kept[0][1].kernels), read)

    def plan_text(self, variant: ExportedVariant) -> PlanText:
        names = dict(zip(variant.plan.body.params, [*self.inputs, *self.adjoints], strict=True))
        return PlanText(variant.plan, names, self.qualifiers)

    def function(self, head: str, lines: Sequence[str]) -> str:
        return "\n".join([f"{self.inline} {head} {{", *lines, "}\n"])

    def namespace(self, name: str, remarks: Sequence[str], plan: PlanText, functions: Sequence[str]) -> str:
        body = "\n".join([*plan.kernels, *functions])
        return "\n".join([*remarks, f"namespace {name} {{\n", body, f"}}  // namespace {name}"])

    def variant(self, variant: ExportedVariant, plan: PlanText) -> str:
        functions = []
        if lines := self.holds(variant):
            functions.append(self.function("bool holds(const rg::Launch& launch, const Arguments& a)", lines))
        head = f"void run({self.run}& host, const rg::Launch& launch, const Arguments& a)"
        functions.append(self.function(head, plan.statements))
        what = "For launches that pass `holds`." if lines else "For any launch."
        remarks = [f"// {what}", *(line for note in variant.notes for line in comment(note, "  "))]
        return self.namespace(variant.name, remarks, plan, functions)

    def holds(self, variant: ExportedVariant) -> list[str]:
        request, members = variant.request, self.subject.members
        extents = zip((*request.grid, *request.block), self.inputs, strict=False)
        tests = [f"{extent} == {size}" for size, extent in extents if size]
        tests += [f"{'!' * null}a.{members[at].name}.data" for at, null in variant.tested.items() if at < len(members)]
        if variant.is_wide:
            names = [name for member in self.arrays for name in (member.name, member.adjoint) if name]
            tests += [f"a.{name}.aligned()" for name in names]
        tests += size_tests(variant.asked, self.inputs[7:])
        lines = condition_lines(variant.guards.symbols, variant.asked, self.inputs)
        if tests and lines:
            return [wrapped(f"if (!({' && '.join(tests)})) return false;"), *lines]
        return [wrapped(f"return {' && '.join(tests)};")] if tests else lines

    def measure(self) -> str:
        subject, slots = self.subject, 1 if self.qualifiers else _SLOTS
        plan, copies = measuring(subject.launch(), slots)
        if copies and self.qualifiers:
            cause = f"'{subject.signature.name}' branches on, or indexes with, what it has written to an array"
            advice = f"How far it reaches into '{next(iter(copies.values())).name}' cannot be found without running it."
            raise SourceError(subject.span, cause, f"{advice} Work on local variables, or call it from a kernel.")
        names: dict[Value, Expression] = dict(zip(plan.body.params, [*self.inputs, Expression("records")], strict=True))
        names |= {copy: Expression(f"host.copy_of({names[array]})") for copy, array in copies.items()}
        text = PlanText(plan, names, self.qualifiers)
        if self.qualifiers:
            lines = [
                f"  long long storage[{max(2 * len(self.arrays), 1)}] = {{}};",
                "  const rg::Memory records = storage;",
                *text.statements,
                "  host.learn(records, 1);",
            ]
        else:
            inner = textwrap.indent("\n".join(text.statements), "  ")
            lines = [f"  host.measure({len(self.arrays)}, [&](rg::Memory records) {{", inner, "  });"]
        function = self.function(f"void run({self.run}& host, const rg::Launch& launch, const Arguments& a)", lines)
        remarks = ["// Finds how far the source reaches into each array, when that matters and is not known."]
        return self.namespace("measuring", remarks, text, [function])

    def execute(self, kept: Sequence[tuple[ExportedVariant, PlanText]]) -> str:
        subject, uses = self.subject, []
        for at, member in enumerate(subject.members):
            if member.is_array or member.adjoint:
                roles = ["rg::WRITTEN"] * (at in subject.usage.written) + ["rg::CONVERTED"] * (at in subject.converted)
                array = f"&a.{member.name}" if member.is_array else "nullptr"
                adjoint = f"&a.{member.adjoint}" if member.adjoint else "nullptr"
                uses.append(f'    {{"{member.label}", {array}, {adjoint}, {" | ".join(roles) or "rg::READ_ONLY"}}},')
        lines = [
            f'  if ({" || ".join(f"!launch.grid.{axis}" for axis in AXES)}) return "none";',
            "  rg::Use uses[] = {",
            *uses,
            "  };",
            f"  {self.run} host({string(subject.signature.name)}, launch, uses);",
        ]
        if not self.trusting:
            lines += ["  host.examine();", "  if (host.in_doubt()) measuring::run(host, launch, a);"]
            lines.append("  const bool apart = host.apart();" if len(kept) > 1 else "  host.apart();")
        for variant, plan in kept:
            unknown = " || ".join(f"!{array}.measured()" for array in dict.fromkeys(plan.sized))
            steps = [f"if ({unknown}) measuring::run(host, launch, a);"] * bool(unknown and not self.trusting)
            steps += [f"{variant.name}::run(host, launch, a);", f'return "{variant.name}";']
            if variant is not kept[-1][0]:
                tests = ["apart"] * (not self.trusting) + [f"{variant.name}::holds(launch, a)"] * bool(
                    self.holds(variant)
                )
                lines += [f"  if ({' && '.join(tests) or 'true'}) {{", *(wrapped(step, 4) for step in steps), "  }"]
                continue
            if self.holds(variant):
                cause = "its blocks read what others write, in an order that is not known: launch one block"
                lines.append(wrapped(f'if (!general::holds(launch, a)) rg::fail(host.function, "{cause}");'))
            lines += map(wrapped, steps)
        return self.function("const char* execute(const rg::Launch& launch, Arguments a)", lines).rstrip()

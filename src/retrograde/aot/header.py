"""A gradient as one header that needs only CUDA."""

from __future__ import annotations

import os
from collections.abc import Sequence

from retrograde.aot.gradient_text import comment, gradient_text, private_namespace
from retrograde.aot.host_text import wrapped
from retrograde.aot.parameters import adjoint_type, flattening, parameter_type
from retrograde.aot.pasting import pasted, shielded
from retrograde.aot.plans import Options
from retrograde.aot.program_text import program_text
from retrograde.aot.subject import Choice, Member, Subject, choose_floats
from retrograde.aot.targets import RUNNING, built_only_for, refusing
from retrograde.compiler.codegen.names import Names, identifier
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import Error
from retrograde.frontend.architectures import Group, groups_of
from retrograde.ir.types import PointerType, Scalar, Signature
from retrograde.limits import compilation

_ONE_ALONE = """\
template <class... Given, class = std::enable_if_t<sizeof...(Given) == {count}>>
void execute_kernel(dim3, dim3, Given...) {{
  static_assert(sizeof...(Given) == 0, "execute_kernel takes shared_mem and stream both, or neither");
}}
"""
_OF_A_KERNEL = (
    "It takes the kernel's arguments as they were before its launch, and leaves them unchanged. It adds to the "
    "adjoint of what the kernel reads, and zeroes the adjoint of each element that the kernel overwrites. It gives "
    "the name of the variant that it ran, and throws rg::Error if it cannot run."
)
_OF_A_FUNCTION = (
    "It does what the function does. It seeds the result with 1, adds to the adjoint of what the function reads, and "
    "zeroes the adjoint of what it overwrites. It throws rg::Error if it cannot run."
)
_OWN_NAMES = ("a", "grid", "block", "shared_mem", "stream", "execute", "execute_kernel", "Arguments", "dim3")


@compilation
def header(
    function: Instantiation, names: frozenset[str] | None, namespace: str, options: Options, macros: set[str]
) -> str:
    entry, source = function.lower(), function.library.source
    signature, span, choice = entry.signature, entry.function.span, choose_floats(entry, names)
    door = _Door(signature._replace(is_program=signature.kind == "host"), choice)
    groups = groups_of(lambda one: function.at(one).lower(), source.architectures)
    if len(groups) > 1:
        text, includes = _for_each_group(function, names, door, namespace, options, groups)
    else:
        text, includes = _gradient(function, door, namespace, options)
    calls = [f"execute({door.call})"]
    if signature.kind == "kernel":
        calls = [f"execute_kernel(grid, block, {pair}{door.call})" for pair in ("", "shared_mem, stream, ")]

    variables = ", ".join(variable.name for variable in signature.variables)
    meaning = _OF_A_KERNEL if signature.kind == "kernel" else _OF_A_FUNCTION
    place = f" in {os.path.basename(span.file)}" if span else ""
    remarks = [
        *comment(f"The gradient of {signature.name}{place}. Written by `retrograde emit`."),
        "//",
        *(line for call in calls for line in comment(f"{namespace}::{call};", "  ")),
        "//",
        *comment(meaning + f" Include it after the declaration of {variables}." * bool(variables)),
        *comment(f"What all gradients share comes first. This one starts at `namespace {namespace}`."),
    ]
    system, support = pasted(includes)
    code = "\n".join(filter(None, ["\n".join([*system, ""]), support, text]))
    return "\n".join([*remarks, "#pragma once", "", shielded(code, macros)])


def _gradient(function: Instantiation, door: _Door, namespace: str, options: Options) -> tuple[str, Sequence[str]]:
    """Its text, and the headers of ours that must come before it."""
    if function.signature.kind == "kernel":
        subject = Subject(function.lower, door.choice.named)
        piece, before, front = gradient_text(subject, options), "", door.of_kernel(door.passing(subject.members))
    else:
        name = f"{identifier(namespace)}_recorded"
        piece, before, members = program_text(function.lower, door.choice.named, options, name)
        front = door.of_function(door.recording(members))
    return "\n".join(filter(None, [before, private_namespace(namespace, f"{piece.text}\n{front}")])), piece.includes


def _for_each_group(
    function: Instantiation,
    names: frozenset[str] | None,
    door: _Door,
    namespace: str,
    options: Options,
    groups: list[Group],
) -> tuple[str, Sequence[str]]:
    texts, includes, refusals = [], list[str](), []
    statements = ["const int rg_architecture = running_architecture();"]
    is_kernel = function.signature.kind == "kernel"
    call = f"execute_kernel(grid, block, shared_mem, stream, {door.call})" if is_kernel else f"execute({door.call})"
    for group in groups:
        inner = f"sm_{group.architecture // 10}"
        try:
            twin = function.at(group.architecture)
            own = _Door(twin.signature._replace(is_program=not is_kernel), choose_floats(twin.lower(), names))
            if own.declared != door.declared:
                raise Error("the function's parameters depend on __CUDA_ARCH__")
            text, needed = _gradient(twin, own, f"{namespace}::{inner}", options)
        except Error as error:
            refusals.append(error)
            texts.append(refusing(group._replace(refusal=error)))
            continue
        texts.append(built_only_for(group, text))
        includes += needed
        statements.append(f"if ({group.holds('rg_architecture')}) return {inner}::{call};")
    if len(refusals) == len(groups):
        raise refusals[0]
    statements.append('throw rg::Error("there is no gradient for this architecture");')
    running = RUNNING.format(function.library.source.architecture)
    front = door.of_kernel(statements) if is_kernel else door.of_function(statements)
    return "\n".join([*texts, private_namespace(namespace, f"{running}\n{front}")]), includes


class _Door:
    """The functions that a program calls."""

    def __init__(self, signature: Signature, choice: Choice) -> None:
        self.signature, self.choice = signature, choice
        self.result = signature.result.cuda if isinstance(signature.result, Scalar) else "void"
        taken, types = Names(_OWN_NAMES), dict(signature.parameters)
        own = {name: taken.new(name) for name in types}
        adjoints = {name: taken.new(f"d_{name}") for name in choice.parameters}
        self.declared = [f"{parameter_type(types[name])} {own[name]}" for name in own]
        self.declared += [f"{adjoint_type(types[name])} {adjoints[name]}" for name in adjoints]
        self.call = ", ".join([*own.values(), *adjoints.values()])
        self.values = {name: own[name] + ".memory" * isinstance(types[name], PointerType) for name in own}
        self.adjoints = {name: f"{adjoint}.memory" for name, adjoint in adjoints.items()}

    def function(self, head: str, first: Sequence[str], statements: Sequence[str]) -> str:
        opening = wrapped(f"inline {head}({', '.join([*first, *self.declared])}) {{", 0)
        return "\n".join([opening, *map(wrapped, statements), "}\n"])

    def passing(self, members: Sequence[Member]) -> list[str]:
        """The statements that run a kernel's gradient."""
        last = "return execute({grid, block, shared_mem, stream}, a);"
        return [*flattening(self.signature, members, self.values, self.adjoints), last]

    def recording(self, members: Sequence[Member]) -> list[str]:
        """The statements that run a host function's."""
        last = "execute(a);" if self.result == "void" else f"return rg::field<{self.result}>(&execute(a)[0].value, 0);"
        return [*flattening(self.signature, members, self.values, self.adjoints), last]

    def of_kernel(self, statements: Sequence[str]) -> str:
        head, shape = "const char* execute_kernel", ["dim3 grid", "dim3 block"]
        forms = [
            self.function(head, [*shape, "size_t shared_mem", "cudaStream_t stream"], statements),
            self.function(head, shape, [f"return execute_kernel(grid, block, 0, nullptr, {self.call});"]),
            _ONE_ALONE.format(count=len(self.declared) + 1),
        ]
        return "\n".join(forms)

    def of_function(self, statements: Sequence[str]) -> str:
        return self.function(f"{self.result} execute", [], statements)

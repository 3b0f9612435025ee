"""A gradient, or a function's tangents, as one header that needs only CUDA."""

from __future__ import annotations

import os
from collections.abc import Sequence

from retrograde.aot.gradient_text import comment, forward_text, gradient_text, private_namespace
from retrograde.aot.host_text import function_text
from retrograde.aot.parameters import adjoint_type, flattening, parameter_type
from retrograde.aot.pasting import pasted, shielded, support, versioned
from retrograde.aot.plans import Options
from retrograde.aot.program_text import program_text
from retrograde.aot.subject import Choice, Subject, choose_floats
from retrograde.aot.tangents import exported_tangent
from retrograde.aot.targets import RUNNING, built_only_for, refusing
from retrograde.compiler.codegen.names import Names, identifier
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import Error
from retrograde.frontend.architectures import Group, groups_of
from retrograde.ir.types import PointerType, Scalar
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
_OF_TANGENTS = (
    "It does what the source does, writes the tangents of the named outputs too, and gives that of a function's "
    "result. An array's tangent is an array, and a number's is a number. It throws rg::Error if it cannot run."
)
_OWN_NAMES = ("a", "grid", "block", "shared_mem", "stream", "execute", "execute_kernel", "Arguments", "dim3")


@compilation
def header(
    function: Instantiation,
    names: frozenset[str] | None,
    namespace: str,
    options: Options,
    macros: set[str],
    *,
    forward: bool = False,
) -> str:
    if forward:
        function, names = exported_tangent(function, names), frozenset()
    signature, source = function.signature, function.library.source
    interface, groups = (
        _Declaration(function, names),
        groups_of(lambda one: function.at(one).lower(), source.architectures),
    )
    if len(groups) > 1:
        text = _for_each_group(function, names, interface, namespace, options, groups)
    else:
        text = interface.gradient(namespace, options)
    calls = (
        [f"execute_kernel(grid, block, {interface.call})", interface.full_call]
        if interface.is_kernel
        else [interface.full_call]
    )

    variables = ", ".join(variable.name for variable in signature.variables)
    meaning = _OF_TANGENTS if forward else _OF_A_KERNEL if interface.is_kernel else _OF_A_FUNCTION
    if variables:
        meaning += f" Include it after the declaration of {variables}."
    place = f" in {os.path.basename(interface.span.file)}" if interface.span else ""
    remarks = [
        *comment(
            f"The {'tangents' if forward else 'gradient'} of {signature.name}{place}. Written by `retrograde emit`."
        ),
        "//",
        *(line for call in calls for line in comment(f"{namespace}::{call};", "  ")),
        "//",
        *comment(meaning),
        *comment(f"What all gradients share comes first. This one starts at `namespace {namespace}`."),
    ]
    code = f"{pasted(support('kernel' if interface.is_kernel else 'program', options.deterministic))}\n{text}"
    return "\n".join([*remarks, "#pragma once", "", shielded(versioned(code), macros)])


def _for_each_group(
    function: Instantiation,
    names: frozenset[str] | None,
    interface: _Declaration,
    namespace: str,
    options: Options,
    groups: list[Group],
) -> str:
    texts, refusals = [], []
    statements = ["const int rg_architecture = running_architecture();"]
    for group in groups:
        inner = f"sm_{group.architecture // 10}"
        try:
            own = _Declaration(function.at(group.architecture), names)
            if own.declared != interface.declared:
                raise Error("the function's parameters depend on __CUDA_ARCH__")
            texts.append(built_only_for(group, own.gradient(f"{namespace}::{inner}", options)))
            statements.append(f"if ({group.holds('rg_architecture')}) return {inner}::{interface.full_call};")
        except Error as error:
            refusals.append(error)
            texts.append(refusing(group._replace(refusal=error)))
    if len(refusals) == len(groups):
        raise refusals[0]
    statements.append('throw rg::Error("there is no gradient for this architecture");')
    running = RUNNING.format(function.library.source.architecture)
    return "\n".join([*texts, private_namespace(namespace, f"{running}\n{interface.definitions(statements)}")])


class _Declaration:
    """The functions that a program calls. With an empty set of names, they only run `function`."""

    def __init__(self, function: Instantiation, names: frozenset[str] | None) -> None:
        entry, self.lower, self.is_kernel = function.lower(), function.lower, function.signature.kind == "kernel"
        self.signature = signature = entry.signature._replace(is_program=not self.is_kernel)
        self.span = entry.function.span
        self.choice = Choice([], ()) if names == frozenset() else choose_floats(entry, names)
        self.result = signature.result.cuda if isinstance(signature.result, Scalar) else "void"
        taken, types = Names(_OWN_NAMES), dict(signature.parameters)
        own = {name: taken.new(name) for name in types}
        adjoints = {name: taken.new(f"d_{name}") for name in self.choice.parameters}
        self.declared = [f"{parameter_type(types[name])} {own[name]}" for name in own]
        self.declared += [f"{adjoint_type(types[name])} {adjoints[name]}" for name in adjoints]
        self.call = ", ".join([*own.values(), *adjoints.values()])
        start = "execute_kernel(grid, block, shared_mem, stream, " if self.is_kernel else "execute("
        self.full_call = f"{start}{self.call})"
        self.values = own | {name: f"{own[name]}.memory" for name in own if isinstance(types[name], PointerType)}
        self.adjoints = {name: f"{adjoint}.memory" for name, adjoint in adjoints.items()}

    def gradient(self, namespace: str, options: Options) -> str:
        if self.is_kernel:
            subject = Subject.of(self.lower(), self.choice.named)
            piece = gradient_text(subject, options) if self.choice.named else forward_text(subject)
            last = "return execute({grid, block, shared_mem, stream}, a);"
        else:
            piece = program_text(self.lower(), self.choice.named, options, f"{identifier(namespace)}_recorded")
            last = (
                "execute(a);" if self.result == "void" else f"return rg::field<{self.result}>(&execute(a)[0].value, 0);"
            )
        front = self.definitions([*flattening(self.signature, piece.members, self.values, self.adjoints), last])
        return piece.before + private_namespace(namespace, f"{piece.text}\n{front}")

    def definitions(self, statements: Sequence[str]) -> str:
        if not self.is_kernel:
            return function_text(f"inline {self.result} execute({', '.join(self.declared)})", statements)
        head, declared = "inline const char* execute_kernel(dim3 grid, dim3 block", ", ".join(self.declared)
        forms = [
            function_text(f"{head}, size_t shared_mem, cudaStream_t stream, {declared})", statements),
            function_text(f"{head}, {declared})", [f"return execute_kernel(grid, block, 0, nullptr, {self.call});"]),
            _ONE_ALONE.format(count=len(self.declared) + 1),
        ]
        return "\n".join(forms)

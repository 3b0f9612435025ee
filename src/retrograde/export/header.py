"""A gradient as one header that needs only CUDA."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from retrograde.emit.names import Names, identifier
from retrograde.export.gradient_text import comment, gradient_text, private_namespace
from retrograde.export.host_text import wrapped
from retrograde.export.parameters import adjoint_type, flattening, parameter_type
from retrograde.export.pasting import pasted, shielded
from retrograde.export.plans import Options
from retrograde.export.program_text import program_text
from retrograde.export.subject import Choice, Member, Subject, choose_floats
from retrograde.ir.core import Entry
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
    lower: Callable[[], Entry], names: frozenset[str] | None, namespace: str, options: Options, macros: set[str]
) -> str:
    entry = lower()
    signature, span, choice = entry.signature, entry.function.span, choose_floats(entry, names)
    door, before = _Door(signature._replace(is_program=signature.kind == "host"), choice), ""
    if signature.kind == "kernel":
        subject = Subject(lower, choice.named)
        piece, front = gradient_text(subject, options), door.of_kernel(subject.members)
        calls = [f"execute_kernel(grid, block, {pair}{door.call})" for pair in ("", "shared_mem, stream, ")]
    else:
        piece, before, members = program_text(lower, choice.named, options, f"{identifier(namespace)}_recorded")
        front, calls = door.of_function(members), [f"execute({door.call})"]

    variables = ", ".join(variable.name for variable in signature.variables)
    meaning = _OF_A_KERNEL if signature.kind == "kernel" else _OF_A_FUNCTION
    source = f" in {os.path.basename(span.file)}" if span else ""
    remarks = [
        *comment(f"The gradient of {signature.name}{source}. Written by `retrograde emit`."),
        "//",
        *(line for call in calls for line in comment(f"{namespace}::{call};", "  ")),
        "//",
        *comment(meaning + f" Include it after the declaration of {variables}." * bool(variables)),
        *comment(f"What all gradients share comes first. This one starts at `namespace {namespace}`."),
    ]
    system, support = pasted(piece.includes)
    code = "\n".join(
        filter(
            None, ["\n".join([*system, ""]), support, before, private_namespace(namespace, f"{piece.text}\n{front}")]
        )
    )
    return "\n".join([*remarks, "#pragma once", "", shielded(code, macros)])


class _Door:
    """The functions that a program calls."""

    def __init__(self, signature: Signature, choice: Choice) -> None:
        self.signature = signature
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

    def of_kernel(self, members: Sequence[Member]) -> str:
        head, shape = "const char* execute_kernel", ["dim3 grid", "dim3 block"]
        statements = flattening(self.signature, members, self.values, self.adjoints)
        statements.append("return execute({grid, block, shared_mem, stream}, a);")
        forms = [
            self.function(head, [*shape, "size_t shared_mem", "cudaStream_t stream"], statements),
            self.function(head, shape, [f"return execute_kernel(grid, block, 0, nullptr, {self.call});"]),
            _ONE_ALONE.format(count=len(self.declared) + 1),
        ]
        return "\n".join(forms)

    def of_function(self, members: Sequence[Member]) -> str:
        """It returns the function's result, if that is a number."""
        result = self.signature.result
        type = result.cuda if isinstance(result, Scalar) else "void"
        last = "execute(a);" if type == "void" else f"return rg::field<{type}>(&execute(a)[0].value, 0);"
        return self.function(
            f"{type} execute", [], [*flattening(self.signature, members, self.values, self.adjoints), last]
        )

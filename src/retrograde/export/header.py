"""A kernel's gradient as one header that needs only CUDA."""

from __future__ import annotations

import os
from collections.abc import Callable

from retrograde.compiler import as_launch, usage_of
from retrograde.emit.names import Names
from retrograde.export.gradient_text import comment, gradient_text, private_namespace
from retrograde.export.host_text import wrapped
from retrograde.export.parameters import adjoint_type, flattening, parameter_type
from retrograde.export.pasting import pasted, shielded
from retrograde.export.plans import Options
from retrograde.export.subject import Choice, Subject, choose_floats
from retrograde.ir.core import Entry
from retrograde.ir.types import PointerType
from retrograde.limits import compilation

_ONE_ALONE = """\
template <class... Given, class = std::enable_if_t<sizeof...(Given) == {count}>>
void execute_kernel(dim3, dim3, Given...) {{
  static_assert(sizeof...(Given) == 0, "execute_kernel takes shared_mem and stream both, or neither");
}}
"""
_MEANING = (
    "It takes the kernel's arguments as they were before its launch, and leaves them unchanged. It adds to the "
    "adjoint of what the kernel reads, and zeroes the adjoint of each element that the kernel overwrites. It gives "
    "the name of the variant that it ran, and throws rg::Error if it cannot run."
)


@compilation
def kernel_header(
    lower: Callable[[], Entry], names: frozenset[str] | None, namespace: str, options: Options, macros: set[str]
) -> str:
    entry = lower()
    choice = choose_floats(entry.signature, usage_of(as_launch(entry)), names)
    subject = Subject(lower, choice.named)
    piece = gradient_text(subject, options)
    front, call = _front_door(subject, choice)
    system, support = pasted(piece.includes)

    source = f" in {os.path.basename(subject.span.file)}" if subject.span else ""
    variables = ", ".join(variable.name for variable in subject.signature.variables)
    remarks = [
        *comment(f"The gradient of {subject.signature.name}{source}. Written by `retrograde emit`."),
        "//",
        *comment(f"{namespace}::execute_kernel(grid, block, {call});", "  "),
        *comment(f"{namespace}::execute_kernel(grid, block, shared_mem, stream, {call});", "  "),
        "//",
        *comment(_MEANING + f" Include it after the declaration of {variables}." * bool(variables)),
        *comment(f"What all gradients share comes first. This one starts at `namespace {namespace}`."),
    ]
    body = private_namespace(namespace, f"{piece.text}\n{front}")
    return "\n".join([*remarks, "#pragma once", "", *system, "", shielded(f"{support}\n{body}", macros)])


def _front_door(subject: Subject, choice: Choice) -> tuple[str, str]:
    """`execute_kernel` in both forms, and the names of its arguments."""
    taken = Names(["a", "grid", "block", "shared_mem", "stream", "execute", "execute_kernel", "Arguments", "dim3"])
    types = dict(subject.signature.parameters)
    own = {name: taken.new(name) for name in types}
    adjoints = {name: taken.new(f"d_{name}") for name in choice.parameters}
    declared = ", ".join(
        [
            *(f"{parameter_type(types[name])} {own[name]}" for name in own),
            *(f"{adjoint_type(types[name])} {adjoints[name]}" for name in adjoints),
        ]
    )
    call = ", ".join([*own.values(), *adjoints.values()])
    values = {name: own[name] + ".memory" * isinstance(types[name], PointerType) for name in own}
    statements = flattening(subject, values, {name: f"{adjoint}.memory" for name, adjoint in adjoints.items()})
    head = "inline const char* execute_kernel(dim3 grid, dim3 block"
    lines = [
        wrapped(f"{head}, size_t shared_mem, cudaStream_t stream, {declared}) {{", 0),
        *map(wrapped, [*statements, "return execute({grid, block, shared_mem, stream}, a);"]),
        "}\n",
        wrapped(f"{head}, {declared}) {{", 0),
        wrapped(f"return execute_kernel(grid, block, 0, nullptr, {call});"),
        "}\n",
        _ONE_ALONE.format(count=len(own) + len(adjoints) + 1),
    ]
    return "\n".join(lines), call

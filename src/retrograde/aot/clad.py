"""The file that nvcc compiles in place of one written for Clad: that file, and then each gradient that it asks for."""

from __future__ import annotations

import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import compress

from retrograde.aot.gradient_text import Piece, gradient_text, private_namespace
from retrograde.aot.host_text import function_text, string
from retrograde.aot.parameters import element_type, flattening
from retrograde.aot.pasting import included, macros_in, pasted, shielded, support, versioned
from retrograde.aot.plans import Options
from retrograde.aot.program_text import program_text
from retrograde.aot.samples import MOST_BLOCK_SHAPES, Hints, if_valid
from retrograde.aot.subject import Member, Subject, choose_as_clad
from retrograde.aot.targets import RUNNING, built_only_for
from retrograde.dispatch.adjoints import parse_names
from retrograde.errors import ArgumentError, SourceError
from retrograde.frontend.architectures import DEFAULT, Group, groups_of
from retrograde.frontend.clad.calls import NO_THRUST, CladProgram, Wanted
from retrograde.frontend.environment import Environment
from retrograde.frontend.unit import Unit
from retrograde.ir.core import Entry
from retrograde.ir.types import PointerType, Scalar, Signature, size_of, sole_scalar
from retrograde.limits import compilation

_FIND = """\
namespace rg::dispatch {{
namespace {{

__host__ __device__ inline Generated find(const void* function, const char* names, int index) {{
#ifdef __CUDA_ARCH__
{}#else
{}#endif
  return {{}};
}}

}}  // namespace
}}  // namespace rg::dispatch
"""


def including(path: str) -> str:
    if '"' in path or "\n" in path:
        raise ArgumentError(f"{path!r} cannot be included: give it a name with no quote or line break")
    return f'#include "{path}"\n'


@compilation
def with_gradients(
    text: str,
    path: str,
    include_dirs: Sequence[str],
    defines: Mapping[str, str],
    source: str,
    environment: Environment,
    targets: Callable[[], Sequence[int]],
) -> str | None:
    """`text`, at `path`, is what the compiler sees of the file `source`. None if that does not call clad::gradient.

    `targets` gives the architectures that it is being built for.
    """
    program = CladProgram(text, path, include_dirs, defines, environment)
    if not program.uses_clad:
        return None
    unit = cache(partial(Unit, text, path, include_dirs, defines, environment))
    architectures = targets() if program.uses_architecture() else []
    if architectures:
        gradients = _for_each_side(program, unit, architectures)
    else:
        numbered = enumerate(program.wanted(DEFAULT), 1)
        gradients = [_generated(one, number, partial(unit(DEFAULT).lower, one.function)) for number, one in numbered]
    for warning in dict.fromkeys(warning for one in architectures or [DEFAULT] for warning in unit(one).warnings):
        warnings.warn(warning, stacklevel=1)
    on_device = "".join(each.device_test for each in gradients if each.wanted.on_device)
    on_host = "".join(each.test for each in gradients if each.wanted.on_host)
    running = [private_namespace("rg::targets", RUNNING.format(architectures[0]))] if architectures else []
    code = "\n".join([*running, *(each.text for each in gradients), _FIND.format(on_device, on_host)])
    headers = dict.fromkeys(header for one in gradients for header in one.includes)
    return "".join(
        [
            "#define RETROGRADE_GENERATES_GRADIENTS\n",
            included(["clad/Differentiator/Differentiator.h"]),
            shielded(versioned(pasted(headers)), set(defines)),
            including(source),
            "\n",
            shielded(versioned(code), macros_in(program.texts.values()) | defines.keys()),
        ]
    )


def _for_each_side(program: CladProgram, unit: Callable[[int], Unit], targets: Sequence[int]) -> list[_CladGradient]:
    """The host, and each GPU, may ask for other gradients, and mean another function by the same name."""
    gradients: list[_CladGradient] = []

    def add(wanted: Wanted, architectures: Sequence[int]) -> None:
        def lower(architecture: int) -> Entry:
            return unit(architecture).lower(wanted.function, on_host=wanted.on_host and not wanted.is_kernel)

        groups = groups_of(lower, architectures)
        for group in groups:
            gradients.append(gradient := _generated(wanted, len(gradients) + 1, partial(lower, group.architecture)))
            if wanted.on_device:
                gradient.keep_to_devices(f"defined(__CUDA_ARCH__) && ({_any_of(group, architectures)})")
            elif len(groups) > 1:
                gradient.keep_to(group)

    for wanted in program.wanted(None):
        if wanted.on_host:
            add(wanted._replace(on_device=False), targets)
    askers: dict[tuple[str, str | int], tuple[Wanted, list[int]]] = {}
    for architecture in targets:
        for wanted in program.wanted(architecture):
            askers.setdefault((wanted.function, wanted.names), (wanted, []))[1].append(architecture)
    for wanted, architectures in askers.values():
        if wanted.on_device:
            add(wanted._replace(on_host=False), architectures)
    return gradients


def _any_of(group: Group, architectures: Sequence[int]) -> str:
    return " || ".join(f"__CUDA_ARCH__ == {one}" for one in architectures if group.has(one))


def _generated(wanted: Wanted, number: int, lower: Callable[[], Entry]) -> _CladGradient:
    try:
        return _CladGradient(wanted, f"gradient_{number}", lower)
    except ArgumentError as error:
        raise SourceError(wanted.span, str(error)) from None
    except SourceError as error:
        if error.span and "thrust" in error.span.text + error.cause:
            raise SourceError(error.span, *NO_THRUST) from None
        raise


class _CladGradient:
    def __init__(self, wanted: Wanted, name: str, lower: Callable[[], Entry]) -> None:
        self.wanted, self.name, self.lower = wanted, name, lower
        entry = lower()
        self.signature = signature = entry.signature
        self.choice = choose_as_clad(entry, _names(wanted, signature))
        if signature.is_program:
            self.as_program()
        elif signature.kind == "kernel":
            subject = Subject.of(lower(), self.choice.named)
            self.settle("kernel", gradient_text(subject, Options(_hints(wanted, subject))), ["execute(launch, a);"])
        else:
            try:
                self.as_function()
            except SourceError:
                if wanted.on_device:
                    raise
                self.as_program()  # which records each step, and so is slower but can follow more

    def as_program(self) -> None:
        self.signature = self.signature._replace(is_program=True)
        self.settle("program", program_text(self.lower(), self.choice.named, Options(), self.name), ["execute(a);"])

    def as_function(self) -> None:
        signature, subject = self.signature, Subject.of(self.lower(), self.choice.named)
        qualifiers = " ".join(compress(("__host__", "__device__"), (self.wanted.on_host, self.wanted.on_device)))
        lines, rest = [], subject.members[len(signature.leaves()) + len(signature.variables) :]
        if signature.result:
            result, *rest = rest
            scalar, size = sole_scalar(signature.result), size_of(signature.result)
            if scalar is None:
                raise ArgumentError(f"{signature.name} must return numbers of one type, as each is seeded with 1")
            if result.adjoint:
                ones = ", ".join([f"static_cast<{scalar.cuda}>(1.0f)"] * (size // scalar.size))
                lines.append(f"{scalar.cuda} result[] = {{{ones}}}, seed[] = {{{ones}}};")
                lines.append(f"a.{result.name} = {{result, {size}}}, a.{result.adjoint} = {{seed, {size}}};")
        lines += [*(f"a.{member.name} = {member.label};" for member in rest), "execute(launch, a);"]
        self.settle("function", gradient_text(subject, Options(), qualifiers), lines, qualifiers)

    def settle(self, kind: str, piece: Piece, last: Sequence[str], qualifiers: str = "") -> None:
        namespace = f"rg::{'serial' if kind == 'function' else 'generated'}::{self.name}"
        text = f"{piece.text}\n{self.unpacking(piece.members, last, qualifiers)}"
        self.includes, self.text = support(kind), piece.before + private_namespace(namespace, text)
        names, parameters = self.wanted.names, self.choice.parameters
        asked = f"index == {names}" if isinstance(names, int) else f"names && same(names, {string(names)})"
        strings = map(string, (self.signature.name, ", ".join(parameters), piece.readable))
        fields = ", ".join([*strings, str(len(parameters)), kind.upper(), f"{namespace}::unpack"])
        self.test = f"  if (function == (const void*){self.wanted.address} && {asked})\n    return {{{fields}}};\n"
        self.device_test = self.test

    def keep_to(self, group: Group) -> None:
        """The host is to use it only where the kernels run as built for these GPUs."""
        self.text = built_only_for(group, self.text)
        self.test = f"  if ({group.holds('rg::targets::running_architecture()')})\n{textwrap.indent(self.test, '  ')}"

    def keep_to_devices(self, condition: str) -> None:
        self.text, self.device_test = (f"#if {condition}\n{text}#endif\n" for text in (self.text, self.test))

    def unpacking(self, members: Sequence[Member], last: Sequence[str], qualifiers: str) -> str:
        """The function that a `Generated` runs."""
        signature, named, values, adjoints, lines = self.signature, self.choice.parameters, {}, {}, []
        for position, (name, ctype) in enumerate(signature.parameters):
            values[name], target = f"*({element_type(ctype)}*)arguments[{position}]", ctype
            if isinstance(ctype, PointerType):
                values[name], target = f"rg::field<void*>(arguments[{position}], 0)", ctype.pointee or ctype
            if name in named:
                adjoints[name] = f"adjoint_{position}"
                type = element_type(target) if isinstance(target, Scalar) else "void"
                given = f'"{signature.name}", "{name}", adjoints[{named.index(name)}]'
                lines.append(f"const rg::Memory {adjoints[name]} = rg::dispatch::checked<{type}>({given});")
                lines.append(f"(void){adjoints[name]};")
        parameters = "const rg::Launch& launch, void** arguments, const rg::dispatch::GivenAdjoint* adjoints"
        head = f"[[maybe_unused]] {qualifiers} inline void unpack({parameters})"
        return function_text(head, [*lines, *flattening(signature, members, values, adjoints), *last])


def _names(wanted: Wanted, signature: Signature) -> frozenset[str] | None:
    parameters = [parameter.name for parameter in signature.parameters]
    words = [word.strip() for word in str(wanted.names).split(",") if word.strip()]
    for word in words:
        if word.isdecimal() and int(word) >= len(parameters):
            raise ArgumentError(f"{signature.name} has {len(parameters)} parameters, so none has the index {word}")
    names = [parameters[int(word)] if word.isdecimal() else word for word in words]
    chosen = parse_names(names, signature.name, parameters) or None
    return (chosen or frozenset(parameters)) - wanted.passive if wanted.passive else chosen


def _hints(wanted: Wanted, subject: Subject) -> Hints:
    """From the launches that can be read, if they are valid. The first gives the sizes."""
    if not wanted.executions:
        return Hints()
    first, blocks = wanted.executions[0], dict.fromkeys(execution.block for execution in wanted.executions)
    labels = {member.label for member in subject.members if not member.is_array}
    values = {name: value for name, value in first.integers.items() if name in labels}
    return if_valid(subject, Hints(tuple(blocks)[:MOST_BLOCK_SHAPES], first.grid, values=values))

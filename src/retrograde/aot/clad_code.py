"""The code behind one call of Clad's interface, and the test by which csrc/clad/dispatch.h finds it."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Sequence
from itertools import compress

from retrograde.aot.gradient_text import Piece, forward_text, gradient_text, private_namespace
from retrograde.aot.host_text import function_text, string
from retrograde.aot.parameters import array_in, element_type, flattening
from retrograde.aot.pasting import support
from retrograde.aot.plans import Options
from retrograde.aot.program_text import program_text
from retrograde.aot.samples import MOST_BLOCK_SHAPES, Hints, if_valid
from retrograde.aot.subject import Choice, Member, Subject, choose_as_clad
from retrograde.aot.tangents import exported_tangent
from retrograde.aot.targets import built_only_for
from retrograde.dispatch.adjoints import parse_names
from retrograde.dispatch.functions import Instantiation
from retrograde.errors import ArgumentError, SourceError
from retrograde.frontend.architectures import Group
from retrograde.frontend.clad.calls import Wanted
from retrograde.host_ad.tangents import TangentProgram
from retrograde.ir.core import Entry
from retrograde.ir.types import F32, F64, CType, PointerType, Scalar, Signature, is_vector, size_of, sole_scalar

_UNPACK = "const rg::Launch& launch, void** arguments, const rg::dispatch::GivenAdjoint* adjoints"
_RANGE = re.compile(r"(\w+)\s*\[\s*0\s*(?::\s*(\d+)\s*)?\]")
_OUTPUT_PREFIX = "_clad_out_"


class CladCode:
    """A Jacobian's code is a gradient's, and a Hessian's is a tangent's gradient: see csrc/clad/matrices.h."""

    def __init__(
        self, wanted: Wanted, name: str, lower: Callable[[], Entry], primal: Callable[[], Instantiation]
    ) -> None:
        self.wanted, self.name, self.lower = wanted, name, lower
        entry = lower()
        self.given = self.signature = entry.signature  # `signature` may come to have tangents too
        self.lengths: dict[str, int] = {}
        self.tangents: Sequence[str] = ()
        names = self.names()
        if wanted.mode == "hessian" or (wanted.mode == "differentiate" and not _passes_through_memory(self.given)):
            tangent = exported_tangent(primal(), names)
            self.lower, self.signature, self.tangents = tangent.lower, tangent.signature, tangent.named
            entry = tangent.lower()
        self.choice = Choice([], ()) if self.only_runs else choose_as_clad(entry, names)
        if self.signature.is_program:
            self.as_program()
        elif self.signature.kind == "kernel":
            subject = Subject.of(self.lower(), self.choice.named)
            piece = forward_text(subject) if self.tangents else gradient_text(subject, Options(_hints(wanted, subject)))
            self.settle("kernel", piece, ["execute(launch, a);"])
        else:
            try:
                self.as_function()
            except SourceError:
                if wanted.on_device:
                    raise
                if self.tangents:
                    self.lower = TangentProgram(primal(), names).lower
                self.as_program()  # which records each step, and so is slower but can follow more

    @property
    def only_runs(self) -> bool:
        """Whether the code is forward mode's, with no adjoints."""
        return self.wanted.mode == "differentiate" and bool(self.tangents)

    def names(self) -> frozenset[str] | None:
        """The parameters that get a derivative."""
        wanted, signature, types = self.wanted, self.given, dict(self.given.parameters)
        parameters = [name for name in types if name != "this"]
        words = [word.strip() for word in str(wanted.names).split(",") if word.strip()]
        for at, word in enumerate(words):
            if word.isdecimal() and int(word) >= len(parameters):
                raise ArgumentError(f"{signature.name} has {len(parameters)} parameters, so none has the index {word}")
            if wanted.mode == "hessian" and (found := _RANGE.fullmatch(word)):
                words[at], self.lengths[found[1]] = found[1], int(found[2] or 0) + 1
        listed = [parameters[int(word)] if word.isdecimal() else word for word in words]
        names = parse_names(listed, signature.name, parameters) or None
        self.inputs = (names or frozenset(parameters)) - wanted.passive
        if wanted.mode == "gradient":
            if wanted.object and not wanted.object.is_lambda:
                return self.inputs | {"this"}
            return self.inputs if wanted.passive or wanted.object else names
        if signature.kind == "kernel":
            if wanted.mode != "differentiate":
                raise ArgumentError(f"clad::{wanted.mode} takes a function: pass one that launches {signature.name}")
            return names
        self.require_a_result(wanted.mode != "jacobian")
        if wanted.mode == "differentiate":
            if len(self.inputs) != 1 or types[min(self.inputs)] not in (F32, F64):
                raise ArgumentError("clad::differentiate needs the name of one parameter, which is a float or a double")
            return self.inputs
        return self.variables(named=names is not None)

    def require_a_result(self, wanted: bool) -> None:
        if self.given.result not in ((F32, F64) if wanted else (None,)):
            returned = "a float or a double" if wanted else "nothing, and writes to arrays"
            raise ArgumentError(f"clad::{self.wanted.mode} needs a function that returns {returned}")

    def variables(self, named: bool) -> frozenset[str]:
        """Of a Jacobian or a Hessian."""
        mode, types = self.wanted.mode, dict(self.given.parameters)
        arrays = {name for name, type in types.items() if isinstance(type, PointerType) and _number_in(type)}
        for name in sorted(self.inputs):
            if not _number_in(types[name]):
                advice = "" if named else ": name the others"
                raise ArgumentError(f"clad::{mode} takes floats, doubles and arrays of them, unlike '{name}'{advice}")
            if mode == "hessian" and (name in arrays) != (name in self.lengths):
                raise ArgumentError(
                    f"in clad::hessian, an array alone has a range, which covers it, as in '{name}[0:2]'"
                )
        found = self.inputs | arrays if mode == "jacobian" else self.inputs
        self.inputs = frozenset(
            name for name in self.inputs if mode == "hessian" or not name.startswith(_OUTPUT_PREFIX)
        )
        if mode == "jacobian" and not arrays:
            raise ArgumentError("clad::jacobian needs a function that writes to an array of floats or doubles")
        return found

    def as_program(self) -> None:
        wanted, self.signature = self.wanted, self.signature._replace(is_program=True)
        if wanted.object and not wanted.object.is_const:
            raise ArgumentError("this object's operator() must be const, as its gradient is recorded on a copy")
        for name, type in self.given.parameters if wanted.mode in ("hessian", "jacobian") else ():
            if (array := array_in(type)) and not array.const and name not in self.choice.parameters:
                raise ArgumentError(f"'{name}' must be const, or named: each row of the matrix runs the function again")
        last = "execute(a);"
        if self.only_runs:
            last = f"{self.slope()} = rg::field<{element_type(self.given.result)}>(&execute(a)[0].value, 0);"
        self.settle("program", program_text(self.lower(), self.choice.named, Options(), self.name), [last])

    def slope(self) -> str:
        return f"*({element_type(self.given.result)}*)adjoints[0].pointer"

    def as_function(self) -> None:
        signature, subject = self.signature, Subject.of(self.lower(), self.choice.named)
        on_device = self.wanted.on_device and self.wanted.mode in ("gradient", "differentiate")
        qualifiers = " ".join(compress(("__host__", "__device__"), (self.wanted.on_host, on_device)))
        if not qualifiers:
            raise ArgumentError(f"clad::{self.wanted.mode} runs on the host, so it needs a __host__ function")
        self.wanted = self.wanted._replace(on_device=on_device)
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
            elif self.only_runs:
                lines.append(f"a.{result.name} = {{&{self.slope()}, {size}}};")
        lines += [*(f"a.{member.name} = {member.label};" for member in rest), "execute(launch, a);"]
        piece = (
            gradient_text(subject, Options(), qualifiers) if self.choice.named else forward_text(subject, qualifiers)
        )
        self.settle("function", piece, lines, qualifiers)

    def settle(self, kind: str, piece: Piece, last: Sequence[str], qualifiers: str = "") -> None:
        wanted, namespace = self.wanted, f"rg::{'serial' if kind == 'function' else 'generated'}::{self.name}"
        text, run, taken = (
            f"{piece.text}\n{self.unpacking(piece.members, last, qualifiers)}",
            "unpack",
            self.choice.parameters,
        )
        runs = kind.upper()
        if wanted.mode == "differentiate":
            taken = self.tangents if kind == "kernel" else ["the result"]
            runs = "WHOLE_KERNEL" if kind == "kernel" else "PROGRAM" if self.only_runs else runs
        elif wanted.mode != "gradient":
            text, run = f"{text}\n{self.rows(kind == 'program')}", "rows"
            arrays = [name for name, type in self.given.parameters if name in taken and array_in(type)]
            taken = arrays if wanted.mode == "jacobian" else ["the Hessian"]
        self.includes, self.text = support(kind), piece.before + private_namespace(namespace, text)
        strings = map(string, (self.signature.name, ", ".join(taken), piece.readable))
        fields = ", ".join([*strings, str(len(taken)), runs, f"{namespace}::{run}"])
        self.test = self.device_test = f"  if ({' && '.join(_tests(wanted))})\n    return {{{fields}}};\n"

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
            array, source = array_in(ctype), f"arguments[{position}]"
            target = (array.pointee or ctype) if array else ctype
            type = element_type(target) if isinstance(target, Scalar) else "void"
            if is_vector(ctype):
                values[name] = f"(*(rg::Vector<const void>*){source})"
            else:
                values[name] = f"rg::field<void*>({source}, 0)" if array else f"*({element_type(ctype)}*){source}"
            if position >= len(self.given.parameters) and self.only_runs:
                values[name] = self.tangent(position - len(self.given.parameters), ctype, type)
            if name in named and self.wanted.mode == "differentiate":
                adjoints[name], last = "rg::Memory(&slope)", [*last, f"{self.slope()} = slope;"]
                lines.append(f"{type} slope = 0;")
            elif name in named:
                adjoints[name] = f"adjoint_{position}"
                given = f'"{signature.name}", "{name}", adjoints[{named.index(name)}]'
                form = ", rg::dispatch::GivenAdjoint::VECTOR" if is_vector(ctype) else ""
                lines.append(f"const rg::Memory {adjoints[name]} = rg::dispatch::checked<{type}>({given}{form});")
                lines.append(f"(void){adjoints[name]};")
        head = f"[[maybe_unused]] {qualifiers} inline void unpack({_UNPACK})"
        return function_text(head, [*lines, *flattening(signature, members, values, adjoints), *last])

    def tangent(self, number: int, ctype: CType, element: str) -> str:
        """A kernel's tangents are given where adjoints would be."""
        given = f'"{self.signature.name}", "{self.tangents[number]}", adjoints[{number}]'
        if self.signature.kind != "kernel":
            return "1"
        if array_in(ctype):
            return f"rg::dispatch::checked<{element}>({given})"
        if ctype in (F32, F64):
            return f"rg::dispatch::number({given})"
        return f"*({element_type(ctype)}*)rg::dispatch::checked<void>({given}, rg::dispatch::GivenAdjoint::NUMBER)"

    def rows(self, is_program: bool) -> str:
        variables = []
        for position, (name, ctype) in enumerate(self.given.parameters):
            if name in self.choice.parameters:
                array, scalar = array_in(ctype), f"rg::dispatch::scalar_code<{element_type(_number_in(ctype))}>()"
                flags = (str(bool(one)).lower() for one in (array, array and not array.const, name in self.inputs))
                variables.append(f'{{"{name}", {position}, {scalar}, {self.lengths.get(name, 1)}, {", ".join(flags)}}}')
        mode, start = self.wanted.mode, f'"{self.signature.name}", unpack, {str(is_program).lower()}'
        end = "adjoints" if mode == "jacobian" else f"{len(self.given.parameters)}, adjoints[0]"
        call = f"rg::dispatch::{mode}({start}, {{{', '.join(variables)}}}, launch, arguments, {end});"
        return function_text(f"[[maybe_unused]] inline void rows({_UNPACK})", [call])


def _passes_through_memory(signature: Signature) -> bool:
    """Whether it may keep values in the caller's arrays. Their tangents need sizes, and a gradient does not."""
    pointers = [leaf.type for leaf in signature.leaves() if isinstance(leaf.type, PointerType)]
    return signature.kind != "kernel" and not all(pointer.const for pointer in pointers)


def _number_in(ctype: CType) -> CType | None:
    """A float or a double, be it the type or what that points to."""
    number = ctype.pointee if isinstance(ctype, PointerType) else ctype
    return number if number in (F32, F64) else None


def _tests(wanted: Wanted) -> list[str]:
    names, called = wanted.names, wanted.object
    tests = [f"asked.mode == {wanted.mode.upper()}"]
    tests.append(
        f"asked.index == {names}" if isinstance(names, int) else f"asked.names && same(asked.names, {string(names)})"
    )
    if called is None or wanted.span is None:
        return [*tests, f"asked.function == (const void*){wanted.address}"]
    tests += [f"asked.line >= {called.lines[0]}", f"asked.line <= {called.lines[-1]}", f"asked.size == {called.size}"]
    return [*tests, f"ends_with(asked.file, {string(os.path.basename(wanted.span.file))})"]


def _hints(wanted: Wanted, subject: Subject) -> Hints:
    """From the launches that can be read, if they are valid. The first gives the sizes."""
    if not wanted.executions:
        return Hints()
    first, blocks = wanted.executions[0], dict.fromkeys(execution.block for execution in wanted.executions)
    labels = {member.label for member in subject.members if not member.is_array}
    values = {name: value for name, value in first.integers.items() if name in labels}
    return if_valid(subject, Hints(tuple(blocks)[:MOST_BLOCK_SHAPES], first.grid, values=values))

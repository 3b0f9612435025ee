"""Translates a file's host functions and all that they reach, and lowers the kernels that they launch."""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from retrograde.errors import SourceError, Span
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import Declarations, kind_of
from retrograde.frontend.clang.depth import room_to_recurse
from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, RECORDS, Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.soundness import Soundness
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.calls import has_this
from retrograde.frontend.lower.closures import closure_called_by
from retrograde.frontend.lower.translation import Translation
from retrograde.frontend.readings import lower_with_probes
from retrograde.frontend.unit import Unit
from retrograde.frontend.wrappers import objects
from retrograde.frontend.wrappers.frame import Place, WrapperFrame
from retrograde.frontend.wrappers.records import Prototype, Translated
from retrograde.frontend.wrappers.representation import passing
from retrograde.frontend.wrappers.statements import WrapperBody
from retrograde.ir.core import Entry

_EXTERNAL_LINKAGE = 4
_BINDINGS = "bindings "
_UNKNOWN = re.compile(r"use of undeclared identifier|unknown type name|no (member|type|template) named|undefined templ")
_INSTEAD = (
    "A wrapper may use tensors' metadata and operations, plain C++ and launches. Write this step with those, as "
    "at::addmm for a call of cuBLAS, or move it to Python."
)


def translate(unit: Unit, probe: str) -> Translated:
    """With a `probe`, only the instance of a template that it names."""
    with room_to_recurse():
        return FileTranslation(unit.host.declared_with(_probes(probe))).run(bool(probe))


def lower_kernel(unit: Unit, probe: str, symbol: str, name: str) -> Entry:
    def find(probes: dict[str, str]) -> tuple[Translation, Node, str]:
        declarations = unit.device.declared_with(probes)
        kernel = next((one for one in declarations.kernels if one.symbol == symbol), None)
        if kernel is None:
            raise refusal(f"the kernel '{name}' is not there when __CUDA_ARCH__ is defined")
        return Translation(declarations, probes), kernel, name

    return lower_with_probes(find, _probes(probe))


def _probes(probe: str) -> dict[str, str]:
    return {f"void {{name}}() {{ (void){probe}; }}": "__rg_instance"} if probe else {}


def _with_arguments(function: Node) -> str:
    """Its qualified name, and a template's arguments as clang prints them."""
    text = function.printed
    start = text.find(f"{function.name}<") if function.template else -1
    if start < 0:
        return function.qualified_name
    start += len(function.name)
    depths = itertools.accumulate((letter == "<") - (letter == ">") for letter in text[start:])
    return function.qualified_name + text[start : start + 1 + next((at for at, n in enumerate(depths) if not n), -1)]


class FileTranslation:
    def __init__(self, declarations: Declarations) -> None:
        self.declarations, self.parse = declarations, declarations.parse
        self.soundness = Soundness(self.parse)
        self.refusals: list[tuple[Span | None, str, str]] = []
        self._lines: list[tuple[str, Span | None]] = []
        self._exports: dict[str, str] = {}
        self._names: dict[Node | Type, str] = {}
        self._jobs: deque[tuple[str, Node, Callable[[WrapperBody], list[str]]]] = deque()
        self._serial = itertools.count()

    def run(self, only_probes: bool) -> Translated:
        blocks, public, templates = [], {}, set()
        for node in self.declarations.probes.values() if only_probes else self._definitions(self.parse.tree.root):
            if node.kind == Kind.FUNCTION_TEMPLATE:
                templates.add(node.qualified_name)
            elif kind_of(node) == "kernel":  # another file may launch it
                self.kernel(node)
            elif node.annotation.startswith(_BINDINGS):
                blocks.append((self.function(node), node.annotation.removeprefix(_BINDINGS)))
            elif kind_of(node) == "host" or node.child(Kind.HOST):
                takes_tensors = node.kind == Kind.FUNCTION and "'tensor'" in str(_prototype(node.type, node).parameters)
                if takes_tensors and not node.template:
                    public[node.name] = self.function(node), _prototype(node.type, node)
                elif only_probes or self._is_external(node):
                    self.function(node)
        while self._jobs:
            self._define(*self._jobs.popleft())
        text, spans = "\n".join(line for line, _ in self._lines), [span for _, span in self._lines]
        return Translated(text, spans, self.refusals, self._exports, blocks, public, frozenset(templates))

    def _definitions(self, scope: Node) -> Iterator[Node]:
        for node in scope.children:
            if self.parse.is_ours(node):
                continue
            if node.kind in (Kind.NAMESPACE, Kind.LINKAGE, *RECORDS):
                yield from self._definitions(node)
            elif node.kind in (*FUNCTIONS, Kind.FUNCTION_TEMPLATE) and node.ask("isCursorDefinition"):
                yield node

    def fresh(self, name: str) -> str:
        return f"{re.sub(r'[^A-Za-z]+', '_', name).strip('_') or 'it'}_{next(self._serial)}"

    def _is_external(self, function: Node) -> bool:
        return function.ask("getCursorLinkage") == _EXTERNAL_LINKAGE and not self.parse.is_ours(function)

    def _export(self, function: Node, name: str) -> str:
        if self._is_external(function):
            self._exports[function.symbol] = name
        return name

    # What a body refers to

    def _named(self, key: Node | Type, node: Node, write: Callable[[WrapperBody], list[str]]) -> str:
        """`write` emits the body of a Python function, and gives its parameters."""
        if key not in self._names:
            self._names[key] = self.fresh(node.name)
            self._jobs.append((self._names[key], node, write))
        return self._names[key]

    def function(self, function: Node) -> str:
        function = function.definition or function
        pattern = function.template and function.template.definition
        if function.definition or pattern:  # an instance that has an error has no body
            return self._export(function, self._named(function, function, partial(self._write_function, function)))
        if self.parse.is_ours(function.first_declaration):
            raise refusal(f"'{function.qualified_name}' is not supported in a wrapper", _INSTEAD)
        probe = f"static_cast<__rg_type<{function.type}>*>(&{_with_arguments(function)})" if function.template else ""
        return f"linked({function.symbol!r}, {function.qualified_name!r}, {probe!r})"

    def kernel(self, kernel: Node) -> str:
        kernel = kernel.definition or kernel
        if not kernel.definition and not (kernel.template and kernel.template.definition):
            return self.function(kernel)
        if kernel not in self._names:
            name = self._names[kernel] = self.fresh(kernel.name)
            shown = re.sub(r"\(lambda at [^()]*\)", "lambda", _with_arguments(kernel))
            self._lines.append((f"{name} = kernel({kernel.symbol!r}, {shown!r})", None))
        return self._export(kernel, self._names[kernel])

    def default_constructor(self, type: Type) -> str:
        def write(body: WrapperBody) -> list[str]:
            self.soundness.require(type.declaration)
            objects.initialize_members(body, type, {})
            body.emit("return this[0]")
            return []

        objects.require_plain(type)
        return self._named(type.plain, type.declaration, write)

    def static_key(self, variable: Node) -> str:
        if "at::Tensor" in str(variable.type):
            cause = f"'{variable.name}' keeps a tensor from one call to the next, which a wrapper cannot"
            raise refusal(cause, "Make it in each call, or pass it from Python.")
        owner = variable.parent.symbol if variable.parent and variable.parent.kind in FUNCTIONS else ""
        kind = "const" if variable.type.const else "static"
        return f"{kind} {owner} {variable.qualified_name} {variable.type} {variable.position.offset}"

    def static(self, variable: Node) -> str:
        """A static variable's box. One outside any function is made at its first use."""
        key = self.static_key(variable)
        if variable.parent and variable.parent.kind in FUNCTIONS:
            return f"statics[{key!r}]"
        if not variable.definition and not variable.initializer:
            raise refusal(f"'{variable.name}' is a variable of another file", "Pass its value as an argument.")

        def write(body: WrapperBody) -> list[str]:
            with body.suite(f"if {key!r} not in statics"):
                body.emit(f"statics[{key!r}] = {body.contents(variable)}")
            body.emit(f"return statics[{key!r}]")
            return []

        return f"{self._named(variable, variable, write)}()"

    def _call_operator(self, closure: Type) -> Node:
        found = [method for method in closure.methods if method.name == "operator()"]
        if len(found) != 1:
            raise refusal("a lambda with `auto` parameters cannot be used here", "Give its parameters types.")
        return found[0]

    def bound_closure(self, closure: Type, reference: str) -> str:
        return f"partial({self.function(self._call_operator(closure))}, {reference})"

    def callable(self, f: WrapperFrame, node: Node) -> str:
        """A function or a lambda that is being bound, with its prototype."""
        if node.type.is_record:
            method = self._call_operator(node.type)
            function = self.bound_closure(node.type, f.place(node).reference)
            return f"({function}, {_prototype(method.type, method)!r})"
        inner = node.bare
        while inner.kind in (Kind.UNARY, *CASTS):
            inner = inner.operands[-1].bare
        named = inner.referenced if inner.kind == Kind.NAME else None
        signature = node.type.pointee if node.type.is_pointer else node.type
        if not signature.is_function:
            raise refusal(f"'{node.type}' cannot be bound", "Bind a function or a lambda.")
        return f"({f.value(node)}, {_prototype(signature, named if named and named.kind in FUNCTIONS else None)!r})"

    # Definitions

    def _define(self, name: str, node: Node, write: Callable[[WrapperBody], list[str]]) -> None:
        span = self.parse.span(node)
        body = WrapperBody(self, span)
        try:
            lines = [(f"def {name}({', '.join(write(body))}):", span), *body.lines, ("    pass", span)]
            _require_python(lines)
        except SourceError as error:
            if _UNKNOWN.search(error.cause):
                missing = [line for line in error.advice.splitlines() if line.startswith("Headers not found")]
                error = SourceError(error.span, error.cause, "\n".join([_INSTEAD, *missing]))
            lines = [(f"def {name}(*_):", span), (f"    {body.refused(error, node)}", span)]
        self._lines += lines

    def _write_function(self, function: Node, body: WrapperBody) -> list[str]:
        self.soundness.require(function)
        self.soundness.require(function.first_declaration)
        block = function.child(Kind.BLOCK)
        if block is None:
            if self.parse.errors:
                raise self.soundness.explain(self.soundness.nearest_error(function.extent[1]))
            raise refusal(f"the body of '{function.name}' cannot be read", "Write it as a plain function.")
        names = [self.fresh(parameter.name) for parameter in function.arguments]
        for name, parameter in zip(names, function.arguments, strict=True):
            body.variables[parameter] = Place(name)
            if not parameter.type.is_reference:
                body.emit(f"{name} = [{name}]")
        if function.kind == Kind.CONSTRUCTOR and function.parent:
            objects.initialize_members(body, function.parent.type, _initialisers(function))
            body.statement(block)
            body.emit("return this[0]")
            return names
        body.result, body.closure = function.type.result, closure_called_by(function)
        body.statement(block)
        return ["this", *names] if has_this(function) else names


def _require_python(lines: list[tuple[str, Span | None]]) -> None:
    try:
        compile("\n".join(line for line, _ in lines), "", "exec")
    except SyntaxError as error:
        if not error.msg.startswith("too many"):
            raise
        span = lines[(error.lineno or 1) - 1][1]
        raise SourceError(
            span, "this is nested too deeply for a wrapper", "Move its inner part to a function."
        ) from None


def _initialisers(constructor: Node) -> dict[Node | Type, Node]:
    """They follow the parameters: a field's after its name, a base's after its type."""
    written: dict[Node | Type, Node] = {}
    for before, child in itertools.pairwise(constructor.children):
        if child.is_expression and before.kind == Kind.MEMBER_REF and before.referenced:
            written[before.referenced] = child
        elif child.is_expression and child.type.is_record:
            written[child.type.plain] = child
    return written


def _prototype(signature: Type, function: Node | None) -> Prototype:
    written = [one.name for one in (function.definition or function).arguments] if function else []
    names = [name or f"arg{at}" for at, name in enumerate(written or [""] * len(signature.parameters))]
    return Prototype(tuple(names), tuple(map(passing, signature.parameters)), passing(signature.result))

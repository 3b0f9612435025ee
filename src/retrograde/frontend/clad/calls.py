"""Finds what a program written for Clad asks for: each derivative, and the launches that it is given."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from retrograde.errors import SourceError, Span
from retrograde.frontend import names
from retrograde.frontend.clad.markers import Markers
from retrograde.frontend.clang.declarations import Declarations, user_code
from retrograde.frontend.clang.depth import room_to_recurse
from retrograde.frontend.clang.expansion import without_comments
from retrograde.frontend.clang.headers import Sources
from retrograde.frontend.clang.kinds import CASTS, FUNCTIONS, Kind, TypeKind
from retrograde.frontend.clang.parsing import Parse, settled_parse
from retrograde.frontend.clang.tree import Node, Position
from retrograde.frontend.environment import Environment
from retrograde.frontend.lower.calls import has_this, owner_of
from retrograde.frontend.lower.operators import ARITHMETIC, SHIFTS
from retrograde.ir.numbers import evaluate
from retrograde.ir.types import I64

MODES = "gradient", "differentiate", "hessian", "jacobian"
_ANY_MODE = "|".join(MODES)
_LITERAL_CALL = re.compile(
    rf'clad\s*::\s*({_ANY_MODE})\s*(?:<[^<>()]*>\s*)?\(\s*&?\s*(?:::)?([\w:]+)\s*(?:,\s*"([^"\\]*)"\s*)?\)'
)
_TELLTALES = r"\bclad\b", rf"\b(?:{_ANY_MODE})\s*[<(]"
_MOST_STEPS = 16  # from a variable to its initialiser, and on


class KernelCall(NamedTuple):
    """What can be read of one `execute_kernel`. A variable counts as its initialiser, so this only guides tuning."""

    grid: tuple[int, ...] | None
    block: tuple[int, ...]
    integers: dict[str, int]


class CalledObject(NamedTuple):
    """A lambda or a functor. Its type may have no name, so the call that it is passed to stands for it."""

    call: tuple[Position, Position]
    lines: range
    size: int
    is_lambda: bool
    is_const: bool


class Wanted(NamedTuple):
    mode: str  # one of `MODES`
    function: str  # as `Unit.lower` takes it
    address: str  # a C++ expression that is valid at the end of the file
    names: str | int
    span: Span | None
    on_host: bool
    on_device: bool
    is_kernel: bool
    executions: list[KernelCall]
    passive: frozenset[str]  # the `non_differentiable` parameters, which take no adjoint
    object: CalledObject | None = None

    @property
    def key(self) -> Hashable:
        return self.mode, self.function, self.names, self.object and self.object.call


class CladProgram:
    def __init__(
        self, text: str, path: str, include_dirs: Sequence[str], defines: Mapping[str, str], environment: Environment
    ) -> None:
        sources = Sources(text, path, include_dirs, defines, environment)
        self.texts = {path: without_comments(text) for path, text in sources.texts.items()}
        self.uses_clad = all(any(re.search(word, text) for text in self.texts.values()) for word in _TELLTALES)
        self._sources = sources

    def uses_architecture(self) -> bool:
        return bool(self._sources.code_with("__CUDA_ARCH"))

    def wanted(self, architecture: int | None) -> list[Wanted]:
        """As a GPU of this architecture reads the program; None for the host."""
        self._parse = settled_parse(self._sources, architecture)
        self._functions = Declarations(self._parse).functions
        self._found: dict[Hashable, Wanted] = {}
        self._objects: list[tuple[Wanted, Node]] = []  # with the method, as a template's instances spell types alike
        with room_to_recurse():
            nodes = list(user_code(self._parse))
            by_call = {node.extent: self._add_call(node) for node in nodes if _calls(node, *MODES)}
            for node in (node for node in nodes if _calls(node, "execute_kernel")):
                self._add_execution(node, by_call)
        if self._parse.errors:
            self._add_lost_calls()
        return list(self._found.values())

    def _matches(self, pattern: re.Pattern[str]) -> Iterator[tuple[Span, re.Match[str]]]:
        for path, text in self.texts.items():
            for match in pattern.finditer(text):
                line, column = text.count("\n", 0, match.start()), match.start() - text.rfind("\n", 0, match.start())
                yield Span(path, line + 1, column, self._sources.texts[path].split("\n")[line]), match

    def _add_call(self, call: Node) -> Wanted:
        span, (given, *rest) = self._parse.span(call), call.arguments
        function, method = _source_of(given).referenced, method_of(call)
        if not method and (function is None or function.kind not in FUNCTIONS or has_this(function)):
            cause = f"clad::{call.name} needs the name of a kernel, or of a function that takes no object"
            advice = "Name it in the call, or pass a lambda or a functor with one operator() that is no template."
            raise SourceError(span, cause, advice)
        text = _source_of(rest[0]) if rest and rest[0].position.file else None
        if text is None or text.kind == Kind.STRING:
            chosen: object = text.name[1:-1].replace("\\n", "\n").replace("\\t", "\t") if text else ""
        else:
            chosen = None if text.type.is_pointer else text.evaluate()
        if not isinstance(chosen, str | int):
            raise SourceError(span, f"clad::{call.name} needs its names as a string literal, or an index")
        if method:
            return self._add_object(call, method, chosen, span)
        assert function
        return self._add(call.name, function, chosen, span)

    def _add_object(self, call: Node, method: Node, given: str | int, span: Span | None) -> Wanted:
        owner, (first, last) = owner_of(method), map(self._parse.span_at, call.extent)
        is_lambda = "(lambda at " in str(owner).partition("<")[0]
        if is_lambda and len(owner.fields) > 1:
            cause = "this lambda captures several variables, whose order in memory each compiler chooses for itself"
            raise SourceError(span, cause, "Capture one struct, or write a functor.")
        assert first and last
        lines, is_const = range(first.line, last.line + 1), bool(method.ask("CXXMethod_isConst"))
        found = CalledObject(call.extent, lines, owner.size, is_lambda, is_const)
        wanted = Wanted(call.name, str(owner), "", given, span, True, False, False, [], frozenset(), found)
        for other, its_method in self._objects:
            is_near = other.object and not set(lines).isdisjoint(other.object.lines) and _file(other) == _file(wanted)
            if is_near and (other.mode, other.names) == (wanted.mode, given) and its_method != method:
                advice = "Give each a line of its own, outside any template."
                raise SourceError(span, "objects of two types are differentiated here", advice)
        self._objects.append((wanted, method))
        return self._found.setdefault(wanted.key, wanted)

    def _add(self, mode: str, function: Node, given: str | int, span: Span | None) -> Wanted:
        name, template, markers = function.qualified_name, function.template, Markers(self._parse)
        if markers.on(function):
            raise SourceError(span, f"'{function.name}' is non_differentiable, so it has no gradient")
        parameters = (function.definition or function).arguments if markers.any else []
        passive = frozenset(one.name for one in parameters if markers.on(one) or markers.on_class(one.type))
        if template and template.kind == Kind.FUNCTION_TEMPLATE:
            name += f"<{', '.join(self._template_arguments(function, template, span))}>"
        address = f"&::{name}"
        if len(self._functions.get(function.qualified_name, ())) > 1:
            types = ", ".join(map(str, function.type.parameters))
            address = f"static_cast<{function.type.result} (*)({types})>({address})"
            name += names.selector_of(template or function)
        on_device, is_kernel = bool(function.child(Kind.DEVICE)), bool(function.child(Kind.GLOBAL))
        on_host = not on_device or bool(function.child(Kind.HOST))
        address = address.replace("(anonymous namespace)::", "")
        wanted = Wanted(mode, name, address, given, span, on_host, on_device, is_kernel, [], passive)
        return self._found.setdefault(wanted.key, wanted)

    def _template_arguments(self, function: Node, template: Node, span: Span | None) -> Iterator[str]:
        for parameter, text in zip(names.template_parameters(template), function.template_arguments, strict=False):
            if text is None:
                raise SourceError(span, f"the template arguments of '{function.name}' must be types or integers")
            is_enum = parameter.kind == Kind.VALUE_PARAMETER and parameter.type.kind == TypeKind.ENUM
            yield f"({parameter.type}){text}" if is_enum else text

    def _add_execution(self, call: Node, by_call: Mapping[tuple[Position, Position], Wanted]) -> None:
        member = next((node for node in call.walk() if node.kind == Kind.MEMBER), None)
        wanted = by_call.get(_source_of(member.operands[0]).extent) if member and member.operands else None
        grid, block, *arguments = call.arguments
        overloads = self._functions.get(wanted.function.partition("<")[0], []) if wanted else []
        if wanted and (threads := _extents(block)):
            has_stream = any("CUstream_st" in str(argument.type) for argument in arguments[1:2])
            pairs = zip(overloads[0].arguments if overloads else (), arguments[2 * has_stream :], strict=False)
            integers = {one.name: n for one, given in pairs if (n := _integer(given)) and not one.type.is_pointer}
            wanted.executions.append(KernelCall(_extents(grid), threads, integers))

    def _add_lost_calls(self) -> None:
        """Clang drops a statement that uses what it has not seen, as it has not much of the host's library."""
        for span, match in self._matches(_LITERAL_CALL):
            found = [
                function
                for name, overloads in self._functions.items()
                for function in overloads
                if f"::{name}".endswith(f"::{match[2]}") and function.kind == Kind.FUNCTION
            ]
            if len(found) == 1:
                self._add(match[1], found[0], match[3] or "", span)


def method_of(call: Node) -> Node | None:
    """The `operator()` of what is passed to one of `MODES`, which the stand-in's instance names."""
    body = call.referenced and call.referenced.definition
    named = (node.referenced for node in body.walk() if node.kind == Kind.NAME) if body else ()
    return next((node for node in named if node and node.name == "operator()"), None)


def method_at(parse: Parse, call: tuple[Position, Position]) -> Node:
    """That of a call in another parse of the same text."""
    calls = (node for node in user_code(parse) if _calls(node, *MODES))
    return next(filter(None, (method_of(node) for node in calls if node.extent[0][1:] == call[0][1:])))


def _file(wanted: Wanted) -> str:
    return os.path.basename(wanted.span.file) if wanted.span else ""


def _calls(node: Node, *names: str) -> bool:
    callee = node.referenced if node.kind == Kind.CALL and node.name in names else None
    return callee is not None and callee.scopes[:1] == ("clad",) and bool(node.arguments)


def _source_of(node: Node) -> Node:
    """An expression without its casts and copies, and a variable as its initialiser."""
    for _ in range(_MOST_STEPS):
        node = node.bare
        named = node.referenced if node.kind in (Kind.NAME, Kind.CALL) else None
        if node.kind in CASTS or (node.kind == Kind.UNARY and node.operator == "&"):
            node = node.operands[-1] if node.operands else node
        elif named and named.kind == Kind.VARIABLE and named.initializer:
            node = named.initializer
        elif (
            named and named.kind == Kind.CONSTRUCTOR and [one.type.plain for one in node.arguments] == [node.type.plain]
        ):
            node = node.arguments[0]
    return node


def _integer(node: Node, depth: int = 0) -> int | None:
    node = _source_of(node)
    if not node.position.file:  # a default argument, which in a dim3 is 1
        return 1
    function = (ARITHMETIC | SHIFTS).get(node.operator) if node.kind == Kind.BINARY else None
    if function and depth < _MOST_STEPS // 2:
        left, right = (_integer(operand, depth + 1) for operand in node.operands)
        number = None if left is None or right is None else evaluate(function, [left, right], I64, I64)
    else:
        number = node.evaluate() if node.type.scalar else None
    return number if isinstance(number, int) else None


def _extents(node: Node) -> tuple[int, ...] | None:
    node = _source_of(node)
    found = [_integer(part) for part in (node.arguments if node.kind == Kind.CALL else [node])]
    return tuple(filter(None, found)) if found and all(found) and len(found) <= 3 else None

"""Finds the functions and variables that the sources declare."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

from retrograde.frontend.clang.expansion import without_comments
from retrograde.frontend.clang.kinds import FUNCTIONS, RECORDS, Kind
from retrograde.frontend.clang.layout import destructors_of
from retrograde.frontend.clang.parsing import Diagnostic, Parse
from retrograde.frontend.clang.tree import Node

_CUSTOM_NAMESPACES = (("clad", "custom_derivatives"), ("retrograde", "custom_derivatives"))
_KERNEL_OR_UNINDENTED_FUNCTION = re.compile(
    r"(?:__global__|^(?=\S)[^\n;]*?__device__)\b[^;{}=]*?\b(?!__)(\w+)\s*\((?!\s*\*)", re.MULTILINE
)


def kind_of(function: Node) -> Literal["kernel", "device", "host"]:
    return "kernel" if function.child(Kind.GLOBAL) else "device" if function.child(Kind.DEVICE) else "host"


def is_settable(variable: Node) -> bool:
    on_device = variable.child(Kind.CONSTANT) or variable.child(Kind.DEVICE)
    is_table = variable.type.const and variable.initializer is not None
    return bool(on_device) and not is_table and not variable.child(Kind.SHARED)


def is_host_global(variable: Node) -> bool:
    """Whether it is defined here, outside any function or class, and holds no memory of its own."""
    is_outside = variable.parent is not None and variable.parent.kind in (Kind.UNIT, Kind.NAMESPACE, Kind.LINKAGE)
    on_device = any(variable.child(kind) for kind in (Kind.CONSTANT, Kind.DEVICE, Kind.SHARED))
    return is_outside and variable.definition is not None and not on_device and not destructors_of(variable.type)


def _needs_no_object(node: Node) -> bool:
    """Whether it is a function that Python could call."""
    owner = node.parent if node.kind in (Kind.FUNCTION, Kind.FUNCTION_TEMPLATE, Kind.METHOD) else None
    if owner and owner.kind in RECORDS:
        return bool(node.ask("CXXMethod_isStatic"))
    return owner is not None and owner.kind in (Kind.UNIT, Kind.NAMESPACE, Kind.LINKAGE)


class Declarations:
    def __init__(self, parse: Parse) -> None:
        self.parse = parse
        self.functions: dict[str, list[Node]] = {}  # by qualified name; one declaration of each overload
        self.custom: dict[str, list[Node]] = {}  # by their name within `custom_derivatives`
        self.custom_namespaces: list[Node] = []
        self.variables: dict[str, Node] = {}
        self.probes: dict[str, Node] = {}
        self._visit(parse.tree.root)

    def twin(self, function: Node) -> Node:
        """This parse's node for a function of another parse of the same text."""
        return next(one for one in self.functions[function.qualified_name] if one.position[1:] == function.position[1:])

    def same_kernel(self, kernel: Node) -> Node | None:
        """This parse's node for a kernel, or an instance of one, that another parse launches."""
        return next((one for one in self.kernels if one.name == kernel.name and one.symbol == kernel.symbol), None)

    @cached_property
    def kernels(self) -> list[Node]:
        named = (node.referenced if node.kind == Kind.NAME else node for node in user_code(self.parse, with_ours=True))
        return [node for node in named if node and node.kind == Kind.FUNCTION and kind_of(node) == "kernel"]

    def _visit(self, scope: Node) -> None:
        for node in scope.children:
            if self.parse.is_ours(node) and "retrograde" not in (*scope.scopes, scope.name, node.name):
                continue  # of our headers, only the custom derivatives matter here
            if node.kind in (Kind.NAMESPACE, Kind.LINKAGE, *RECORDS):
                if (*node.scopes, node.name) in _CUSTOM_NAMESPACES:
                    self.custom_namespaces.append(node)
                self._visit(node)
            elif self.parse.is_probe(node.position):
                self.probes[node.name] = node
            elif node.kind == Kind.VARIABLE and is_settable(node):
                self.variables[node.qualified_name] = node.definition or node
            elif _needs_no_object(node) and not node.name.startswith("__rg_"):
                self._add(node)

    def _add(self, function: Node) -> None:
        if function.kind != Kind.FUNCTION_TEMPLATE and function.template:
            return  # a specialisation is reached through its template
        if function.scopes[:2] in _CUSTOM_NAMESPACES:
            overloads = self.custom.setdefault("::".join((*function.scopes[2:], function.name)), [])
        else:
            overloads = self.functions.setdefault(function.qualified_name, [])
        overloads[:] = [other for other in overloads if other.first_declaration is not function.first_declaration]
        overloads.append(function.definition or function)


def user_code(parse: Parse, with_ours: bool = False) -> Iterator[Node]:
    """All but templates, and the instances of templates that it calls: the user's, or also those of our headers."""
    pending = [node for node in reversed(parse.tree.root.children) if not parse.is_ours(node)]
    seen: set[Node] = set()
    while pending:
        node = pending.pop()
        if node.kind in (Kind.FUNCTION_TEMPLATE, Kind.CLASS_TEMPLATE, Kind.PARTIAL_SPECIALIZATION):
            continue
        yield node
        pending += reversed(node.children)
        callee = node.referenced if node.kind in (Kind.CALL, Kind.NAME) else None
        if callee and callee.kind in FUNCTIONS and callee.template and callee not in seen:
            seen.add(callee)
            pending += [callee.definition] if callee.definition and (with_ours or not parse.is_ours(callee)) else []


def lost_functions(declarations: Declarations) -> dict[str, Diagnostic]:
    """Functions that are in the text but that an error has kept from the tree, each with the error nearest to it."""
    parse, sources = declarations.parse, declarations.parse.sources
    errors = [(span.line, e) for e in parse.errors if (span := parse.span_at(e.position)) and span.file == sources.path]
    if not errors:
        return {}
    text = without_comments(sources.texts[sources.path], keep_literals=False)
    known = {name.rpartition("::")[2] for name in (*declarations.functions, *declarations.custom)}
    matches = (match for match in _KERNEL_OR_UNINDENTED_FUNCTION.finditer(text) if match[1] not in known)
    lines = [(match[1], text.count("\n", 0, match.start(1)) + 1) for match in matches]
    skipped = Parse(sources, parse.architecture, records_macros=True).skipped_lines() if lines else []
    return {
        name: min(errors, key=lambda pair: abs(pair[0] - line))[1]
        for name, line in lines
        if not any(line in lines_skipped for lines_skipped in skipped)
    }

"""Decides which of clang's errors matter.

Clang recovers from an error by dropping a statement or by making a type `int`, and leaves little trace in the tree. So
a declaration is sound only if no error lies within it, nor within any type or constant that it names.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import filterfalse

from retrograde.errors import SourceError
from retrograde.frontend.clang.expansion import DEFINITION, without_comments
from retrograde.frontend.clang.kinds import FUNCTIONS, RECORDS, Kind
from retrograde.frontend.clang.parsing import MAX_BRACKET_DEPTH, Diagnostic, Parse
from retrograde.frontend.clang.tree import Node, Position, position

_CODE = (*FUNCTIONS, Kind.FUNCTION_TEMPLATE)
_CLASSES = (*RECORDS, Kind.CLASS_TEMPLATE, Kind.PARTIAL_SPECIALIZATION)
_JUDGED_WHEN_USED = (*_CODE, *_CLASSES, Kind.FRIEND, Kind.TYPEDEF, Kind.ALIAS, Kind.ALIAS_TEMPLATE, Kind.VARIABLE)
_REFERENCES = (Kind.TYPE_REF, Kind.TEMPLATE_REF, Kind.NAME, Kind.MEMBER)
_UNKNOWN_NAME = re.compile(r"use of undeclared identifier|unknown type name|no (member|type|template) named")
_WORD = re.compile(r"[A-Za-z_]\w*")
_LIBRARIES = {name.lower(): name for name in ("Thrust", "cuBLAS", "cuDNN", "cuFFT", "cuSPARSE", "cuSOLVER", "NCCL")}
_LIBRARY = re.compile(rf"(?:identifier|type name|template|namespace) '({'|'.join(_LIBRARIES)})", re.IGNORECASE)
_UNSUPPORTED_HEADERS = ("cuda/semaphore", "cuda/latch", "cuda/ptx")


class Soundness:
    def __init__(self, parse: Parse) -> None:
        self.parse = parse
        self._sound: set[Node] = set()

    def require(self, declaration: Node) -> None:
        """Raise for an error that may have changed what `declaration` means. Its callees are not looked at."""
        pending = [declaration] if self.parse.errors else []
        seen: set[Node] = set()
        errors = []
        while pending:
            node = pending.pop()
            if node not in self._sound and node not in seen:
                seen.add(node)
                error = self.error_in(node)
                if error or node.ask("isInvalidDeclaration"):
                    errors.append(error or self.nearest_error(node.extent[1]))
                pending += self._named_by(node)
        if errors:
            raise self.explain(min(errors, key=self.parse.errors.index))  # the later ones often follow from it
        self._sound |= seen

    def _named_by(self, declaration: Node) -> list[Node]:
        if declaration.kind in _CLASSES:
            record = declaration.type
            return [*record.fields, *(base.type.declaration for base, _ in record.bases)]
        named = [node.referenced for node in declaration.walk() if node.kind in _REFERENCES]
        found = [node for node in named if node and node.kind not in (*_CODE, Kind.OVERLOAD_REF)]
        found += [node for node in declaration.walk() if node.kind == Kind.VARIABLE]
        if declaration.kind in _CODE and not self.parse.is_ours(declaration):
            found += [*self._dropped_from(declaration), *self._overlooked_by(declaration)]
        if declaration.kind == Kind.ENUM_CONSTANT and declaration.parent:
            found.append(declaration.parent)  # its value follows from those before it
        return found

    def _dropped_from(self, function: Node) -> list[Node]:
        """What its text names and its tree does not. Clang drops a use of an invalid declaration without a word."""
        words: set[str] = set()
        pending = [without_comments(self.parse.text(function), keep_literals=False)]
        while pending:
            fresh = set(_WORD.findall(pending.pop())) - words
            words |= fresh
            pending += [self._macros[word] for word in fresh if word in self._macros]
        words &= self._at_file_scope.keys()
        if not words:
            return []
        pattern = (function.template and function.template.definition) or function
        for node in (*function.walk(), *pattern.walk()):
            if node.kind < Kind.UNEXPOSED or node.kind in _REFERENCES:
                words -= {node.name, (node.referenced or node).name}
        suspects = [node for word in sorted(words) for node in self._at_file_scope[word]]
        return suspects + [member for node in suspects if node.kind == Kind.CLASS_TEMPLATE for member in node.children]

    def _overlooked_by(self, function: Node) -> list[Node]:
        """The parameters of the overloads that a call passed over, where one might have fitted better if sound."""
        found = []
        for call in (node for node in function.walk() if node.kind == Kind.CALL):
            callee = call.referenced
            converts = any(argument.bare.type.scalar is not argument.type.scalar for argument in call.arguments)
            if callee and converts and not callee.name.startswith("operator"):
                rivals = [node for node in self._at_file_scope.get(callee.name, []) if node.child(Kind.DEVICE)]
                found += [child for rival in rivals for child in rival.children if child.kind == Kind.PARAMETER]
        return found

    @cached_property
    def _macros(self) -> dict[str, str]:
        bodies: dict[str, str] = {}
        for text in self.parse.sources.texts.values():
            for name, _, body in DEFINITION.findall(without_comments(text, keep_literals=False)):
                bodies[name] = f"{bodies.get(name, '')} {body}"
        return bodies

    @cached_property
    def _at_file_scope(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self._users_declarations():
            found.setdefault(node.name, []).append(node)
        return found

    def _users_declarations(self, within: tuple[int, ...] = ()) -> Iterator[Node]:
        """Those in the file, in its namespaces, and in the scopes of these kinds."""
        scopes = [self.parse.tree.root]
        for scope in scopes:
            for node in filterfalse(self.parse.is_ours, scope.children):
                if node.kind in (Kind.NAMESPACE, Kind.LINKAGE, *within):
                    scopes.append(node)
                else:
                    yield node

    @cached_property
    def _errors_by_file(self) -> dict[int, list[tuple[Diagnostic, Position]]]:
        """An error also lies at the brace that it leaves open, and at each `#include` that leads to it."""
        found: dict[int, list[tuple[Diagnostic, Position]]] = {}
        for error in self.parse.errors:
            places = [error.position, *(note.position for note in error.notes if note.message == "to match this '{'")]
            for place in dict.fromkeys([*places, *self.parse.inclusions.get(error.position.file, ())]):
                found.setdefault(place.file, []).append((error, place))
        return found

    def error_in(self, node: Node) -> Diagnostic | None:
        if node.kind == Kind.CLASS_TEMPLATE:
            return None  # each of its instances is judged by itself
        for error, place in self._errors_by_file.get(node.extent[0].file, ()):
            if not self.parse.holds(node, place) or _is_of_another_instance(error, node):
                continue
            if node.kind in FUNCTIONS and self._is_never_run(error, node):
                continue
            if node.kind not in _CLASSES or not self._is_in_a_member(error, node):
                return error
        return self._stray_brace_after(node) if node.kind in FUNCTIONS else None

    def _is_never_run(self, error: Diagnostic, function: Node) -> bool:
        """Whether it is an unknown name in an arm of an `if` that a constant rules out."""
        for node in function.walk():
            if node.kind != Kind.IF or len(self.parse.clauses(node)) != 1 or not node.children[0].is_expression:
                continue
            test, *arms = node.children
            taken = test.evaluate()
            for arm in arms[1:] if taken else arms[:1]:
                is_macro = position(arm.location, spelled=True) != arm.position  # which may hold more than the arm
                if taken is not None and not is_macro and self.parse.holds(arm, error.position):
                    return bool(_UNKNOWN_NAME.match(error.message))
        return False

    def _is_in_a_member(self, error: Diagnostic, record: Node) -> bool:
        members = record.children or (record.template.children if record.template else [])
        return any(member.kind in _JUDGED_WHEN_USED and self.parse.holds(member, error.position) for member in members)

    def _stray_brace_after(self, function: Node) -> Diagnostic | None:
        """One `}` too many ends a function early, and leaves no error within it."""
        end = function.extent[1]
        for error in self.parse.errors:
            stray = error.position
            if "extraneous closing brace" in error.message and stray.file == end.file and stray.offset >= end.offset:
                declared = self._users_declarations(within=_CLASSES)
                starts = (node.extent[0] for node in declared if node.kind in _CODE and node.child(Kind.BLOCK))
                if not any(start.file == end.file and end.offset <= start.offset < stray.offset for start in starts):
                    return error
        return None

    def nearest_error(self, place: Position) -> Diagnostic:
        """The last error before `place`, or else the first of all."""
        before = [e for e in self.parse.errors if e.position.file == place.file and e.position.offset <= place.offset]
        return before[-1] if before else self.parse.errors[0]

    def explain(self, error: Diagnostic) -> SourceError:
        spans = (self.parse.span_at(part.position) for part in (error, *error.notes))
        advice = [f"note: {note.message}" for note in error.notes if note.message.startswith("candidate")][:3]
        if "bracket nesting level" in error.message:
            advice = [f"Brackets may nest {MAX_BRACKET_DEPTH} deep. Give some of the inner parts a name."]
        if library := _LIBRARY.search(error.message):
            advice = [
                f"This part of {_LIBRARIES[library[1].lower()]} can be neither run nor differentiated. Write the step "
                "as a kernel, or wrap it in a host function that is compiled elsewhere, and give that a derivative."
            ]
        missing = [match[1] for e in self.parse.errors if (match := re.match(r"('.*') file not found", e.message))]
        unsupported = [name for name in missing if name.strip("'") in _UNSUPPORTED_HEADERS]
        if unsupported:
            advice.append(f"What these headers declare is not supported: {', '.join(unsupported)}.")
        if missing := [name for name in missing if name not in unsupported]:
            advice.append(f"Headers not found: {', '.join(missing[:5])}. If it needs one, add to include_dirs.")
        if not advice and _UNKNOWN_NAME.match(error.message):
            advice = ["If this name is a library's, it is not among the parts of that library that are supported."]
        return SourceError(next(filter(None, spans), None), error.message, "\n".join(advice))


def _is_of_another_instance(error: Diagnostic, function: Node) -> bool:
    """Whether the error arose in `f<double>`, say, where `function` is `f<float>`."""
    origin = next((note.message for note in error.notes if note.message.startswith("in instantiation of")), "")
    match = re.search(r"function template specialization '(?:\w+::)*(\w+)<([\w: ]+)[,>]", origin)
    if not match or function.kind != Kind.FUNCTION or match[1] != function.name:
        return False
    ours = function.template_arguments
    return bool(ours) and ours[0] is not None and ours[0] != match[2]

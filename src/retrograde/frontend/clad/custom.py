"""Finds a function's custom derivatives, and refuses those that are miswritten."""

from __future__ import annotations

import re

from retrograde.errors import SourceError
from retrograde.frontend.clad.rules import Rule
from retrograde.frontend.clang.declarations import Declarations, kind_of
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.soundness import Soundness
from retrograde.frontend.clang.tree import Node


class RuleFinder:
    """A template must be instantiated by another parse. `probed` and `wanted` map the C++ that does so to its name."""

    def __init__(self, declarations: Declarations, soundness: Soundness, probed: dict[str, str]) -> None:
        self.declarations, self.soundness, self.parse = declarations, soundness, declarations.parse
        self.probed = probed
        self.wanted: dict[str, str] = {}

    def find(self, function: Node, kind: type[Rule]) -> Node | None:
        if not self.declarations.custom_namespaces or function.kind not in (Kind.FUNCTION, Kind.METHOD):
            return None
        rule = kind(function)
        name = "::".join((*rule.scopes, rule.name))
        names = [name, f"std::{name}"] if self.parse.is_ours(function.first_declaration) else [name]
        candidates = [one for name in names for one in self.declarations.custom.get(name, ())]
        self._require_none_lost(rule.name, candidates)
        templates = [one for one in candidates if one.kind == Kind.FUNCTION_TEMPLATE]
        found = next((one for one in candidates if one not in templates and rule.fits(one.type)), None)
        if found is None and templates:
            found = self._instance(rule, templates[0])
        if found is None and not self.wanted:
            self._require_meant_for_others(rule, candidates)
        if found and kind_of(found) == "host" and kind_of(function) == "device":
            raise SourceError(self.parse.span(found), f"'{found.name}' must be __device__", rule.advice())
        return found

    def _require_none_lost(self, name: str, candidates: list[Node]) -> None:
        """An error can spoil a declaration, or make it vanish from the tree."""
        for candidate in candidates:
            if candidate.ask("isInvalidDeclaration"):
                self.soundness.require(candidate)
        if candidates:
            return
        for namespace in self.declarations.custom_namespaces:
            errors = [error for error in self.parse.errors if self.parse.holds(namespace, error.position)]
            if errors and re.search(rf"\b{re.escape(name)}\b", self.parse.text(namespace)):
                raise self.soundness.explain(errors[0])

    def _instance(self, rule: Rule, template: Node) -> Node | None:
        """Clang deduces the template's arguments from a call. Where it cannot, they are the function's."""
        head = ", ".join(f"__rg_type<{type}> {name}" for type, name in rule.parameters())
        given = ", ".join(name for _, name in rule.parameters())
        space = "__device__ " if kind_of(template) == "device" else ""
        explicit = rule.function.template_arguments
        for brackets in ("", *([f"<{', '.join(map(str, explicit))}>"] if explicit and None not in explicit else [])):
            text = f"{space}void {{name}}({head}) {{ ::{template.qualified_name}{brackets}({given}); }}"
            probe = self.declarations.probes.get(self.probed.get(text, ""))
            if text not in self.probed:
                self.wanted.setdefault(text, f"__rg_rule_{len(self.probed) + len(self.wanted)}")
            elif probe and not self.soundness.error_in(probe):
                instance = next((node.referenced for node in probe.walk() if node.kind == Kind.CALL), None)
                if instance and rule.fits(instance.type):
                    return instance
        return None

    def _require_meant_for_others(self, rule: Rule, candidates: list[Node]) -> None:
        """One that does not fit is a mistake, unless it serves another overload or instance."""
        function = rule.function
        overloads = self.declarations.functions.get(function.qualified_name, [])
        others = [type(rule)(other) for other in overloads if other.kind == Kind.FUNCTION]
        is_alone = len(others) == len(overloads) == 1
        for candidate in candidates:
            given = [parameter.type for parameter in candidate.arguments]
            if any(other.fits(candidate.type) for other in others) or (not is_alone and rule.could_fit_another(given)):
                continue
            self.soundness.require(candidate)
            cause = f"'{candidate.name}' does not have the signature of a {rule.kind} of '{function.display_name}'"
            raise SourceError(self.parse.span(candidate), cause, rule.advice())

"""A source as the host or one GPU reads it, from which functions are lowered by name."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import chain

from retrograde.errors import Error, SourceError
from retrograde.frontend import names
from retrograde.frontend.clang.declarations import Declarations, kind_of, lost_functions
from retrograde.frontend.clang.depth import room_to_recurse
from retrograde.frontend.clang.headers import Sources
from retrograde.frontend.clang.kinds import FUNCTIONS, Kind
from retrograde.frontend.clang.parsing import Diagnostic, Parse, settled_parse
from retrograde.frontend.clang.soundness import Soundness
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.deduction import Deduced, Open
from retrograde.frontend.lower.translation import Translation
from retrograde.frontend.names import Name
from retrograde.ir.core import Entry
from retrograde.ir.types import VariableInfo
from retrograde.limits import compilation
from retrograde.suggestions import suggestion


def lower_with_probes(find: Callable[[dict[str, str]], tuple[Translation, Node, str]], probes: dict[str, str]) -> Entry:
    """Each round may find templates of custom derivatives that another parse must instantiate."""
    with room_to_recurse():
        while True:
            translation, function, name = find(probes)
            try:
                entry = translation.entry(function, name)
            except SourceError:
                if not translation.finder.wanted:
                    raise
            if not translation.finder.wanted:
                return entry
            probes = probes | translation.finder.wanted


class Reading:
    def __init__(self, sources: Sources, architecture: int | None, device: Reading | None = None) -> None:
        """The host's reading has no `architecture`, and takes the kernels that it launches from `device`."""
        self._sources, self._device = sources, device
        self.parse = settled_parse(sources, architecture)
        self._declarations = Declarations(self.parse)

    def require_usable(self) -> None:
        errors = self.parse.errors
        in_options = [error for error in errors if not error.position.file]
        if in_options or (errors and not self._declarations.functions):
            raise Soundness(self.parse).explain((in_options or errors)[0])

    def kinds(self, name: str | None = None) -> set[str]:
        """Of the functions that `name` may mean, or of all. None are known of a class template's member."""
        try:
            found = self._overloads(names.parse_name(name)) if name else chain(*self._declarations.functions.values())
        except Error:
            return set()
        return set(map(kind_of, found))

    def names(self) -> list[str]:
        """The qualified names of the user's functions, kernels and templates, and of those that an error has hidden."""
        return [*self._declarations.functions, *self._lost]

    @cached_property
    def _lost(self) -> dict[str, Diagnostic]:
        return lost_functions(self._declarations)

    @compilation
    def variables(self) -> list[VariableInfo]:
        """Those that Python can set. One that cannot be read is refused only in a function that uses it."""
        found = []
        for variable in self._declarations.variables.values():
            with room_to_recurse(), suppress(SourceError):
                found.append(Translation(self._declarations, {}).describe_variable(variable))
        return found

    def open_parameters(self, name: str) -> Open | None:
        """What a call's arguments must still decide; None if `name` picks one function."""
        parsed = names.parse_name(name)
        overloads = self._overloads(parsed)
        if not overloads:
            return None
        candidates = [names.candidate(function, parsed, len(overloads) > 1) for function in overloads]
        usable = tuple(filter(None, candidates))
        if not usable:
            parameters = ", ".join(node.name or "_" for node in names.template_parameters(overloads[0]))
            raise Error(
                f"{parsed.base} is a template whose arguments a call cannot all decide: give them, as in "
                f'module["{parsed.base}<{parameters}>"]. `auto` stands for a type that the arrays decide.'
            )
        deduces = any(isinstance(item, Deduced) for item in usable[0].template_arguments or ())
        return Open(usable, kind_of(overloads[0])) if deduces or len(usable) > 1 else None

    def _overloads(self, name: Name) -> list[Node]:
        """None are known of a class template's member, which only clang can find."""
        functions = self._declarations.functions
        if "<" in name.base:
            return []
        within = [known for known in functions if known.endswith(f"::{name.base}")]
        found = functions.get(within[0] if name.base not in functions and len(within) == 1 else name.base)
        if found is None:
            raise self._unknown(name.base, within)
        found = [function for function in found if function.definition] or found
        fitting = [function for function in found if not name.selector or names.selects(name.selector, function)]
        if name.arguments is not None:
            fitting = [function for function in fitting if function.kind == Kind.FUNCTION_TEMPLATE]
        if not fitting:
            choices = ", ".join(f"{name.base}{names.selector_of(function)}" for function in found)
            problem = f"no overload {name.selector}" if name.selector else "no template arguments"
            raise Error(f"{name.base} has {problem}; there is {choices}")
        return fitting

    def _unknown(self, name: str, within: list[str]) -> Error:
        lost = self._lost.get(name.rpartition("::")[2])
        if lost:
            return Soundness(self.parse).explain(lost)
        hint = f"; did you mean {' or '.join(map(repr, within))}?" if within else suggestion(name, self.names())
        return Error(f"{self._sources.path} has no function '{name}'{hint}")

    @compilation
    def lower(self, name: str) -> Entry:
        parsed = names.parse_name(name)
        overloads = self._overloads(parsed)
        if self.open_parameters(name):
            raise Error(f"{name} names several functions: give its template arguments or its parameters' types")
        overloads = [function for function in overloads if names.candidate(function, parsed, False)]
        is_instance = not overloads or overloads[0].kind == Kind.FUNCTION_TEMPLATE

        def find(declarations: Declarations) -> tuple[Node, str]:
            if is_instance:
                return self._instance(declarations, name, overloads), parsed.without_selector
            return (function := declarations.twin(overloads[0])), function.qualified_name

        return self.lower_found(find, {self._entry_probe(parsed, overloads): "__rg_entry"} if is_instance else {})

    @compilation
    def lower_found(self, find: Callable[[Declarations], tuple[Node, str]], probes: dict[str, str]) -> Entry:
        """`find` gives the function in a parse, and what to call it."""

        def start(probes: dict[str, str]) -> tuple[Translation, Node, str]:
            declarations = self.declared_with(probes)
            device = cache(partial(self._device.declared_with, probes)) if self._device else None
            return Translation(declarations, probes, device=device), *find(declarations)

        return lower_with_probes(start, probes)

    def declared_with(self, probes: dict[str, str]) -> Declarations:
        if not probes:
            return self._declarations
        text = "\n".join(probe.replace("{name}", name, 1) for probe, name in probes.items())
        return Declarations(Parse(self._sources, self.parse.architecture, text))

    def _entry_probe(self, name: Name, overloads: list[Node]) -> str:
        """C++ that takes the function's address, and so has clang instantiate it."""
        if not overloads:
            return f"__host__ __device__ void {{name}}() {{ (void)&{name.without_selector}; }}"
        template = overloads[0]
        given = name.arguments or ()
        address = f"&{template.qualified_name}<{', '.join(given)}>"
        space = "__device__" if kind_of(template) == "device" else "__host__"
        if len(self._declarations.functions[template.qualified_name]) == 1:
            return f"{space} void {{name}}() {{ (void){address}; }}"
        # The parameters' types pick the overload. They are written in terms of the template's own parameters.
        head = ", ".join(node.printed for node in names.template_parameters(template))
        types = ", ".join(node.written_type for node in template.arguments)
        using = "".join(
            f"using namespace {'::'.join(template.scopes[: at + 1])}; " for at in range(len(template.scopes))
        )
        using = using if template.parent and template.parent.kind == Kind.NAMESPACE else ""
        return (
            f"namespace __rg_pick {{ {using}template <{head}> struct Of {{ template <class R> static {space} void "
            f"take(R (*)({types})); }}; }}\n"
            f"{space} void {{name}}() {{ __rg_pick::Of<{', '.join(given)}>::take({address}); }}"
        )

    def _instance(self, declarations: Declarations, name: str, overloads: list[Node]) -> Node:
        parse, soundness = declarations.parse, Soundness(declarations.parse)
        probe = declarations.probes.get("__rg_entry")
        if probe is None:  # the user's text leaves a bracket or a comment open
            raise Soundness(self.parse).explain((self.parse.errors or parse.errors)[-1])
        errors = [error for error in parse.errors if parse.holds(probe, error.position)]
        named = [node.referenced for node in probe.walk() if node.kind == Kind.NAME]
        found = [node for node in named if node and node.kind in FUNCTIONS and not parse.is_probe(node.position)]
        if found and not errors:
            return found[0]
        for template in overloads:
            Soundness(self.parse).require(template)
        reasons = [note.message for error in errors for note in (error, *error.notes[:2])]
        span = self.parse.span(overloads[0]) if overloads else None
        raise (
            SourceError(span, f"cannot instantiate {name}", "\n".join(reasons))
            if reasons
            else soundness.explain(parse.errors[0])
        )

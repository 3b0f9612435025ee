"""A function that takes vectors is reached through one that takes arrays, written in C++ after the user's text.

double f(const std::vector<double>& x)    is entered by    double entry(__rg_elements<const double> x) {
                                                             std::vector<double> own; __rg_lend(own, x);
                                                             return f(own); }
"""

from __future__ import annotations

from itertools import permutations

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import kind_of
from retrograde.frontend.clang.headers import FOLDER
from retrograde.frontend.clang.layout import destructors_of, refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.calls import has_this

_ON_THE_HOST = ("std::vector", "thrust::host_vector")
VECTORS = (*_ON_THE_HOST, "thrust::device_vector")


def _template_of(type: Type) -> str:
    return type.referent.declaration.qualified_name if type.referent.is_record else ""


def entry_taking_arrays(function: Node) -> str | None:
    """A probe, if the function takes any vector."""
    types = function.type.parameters
    vectors = {at: type.referent for at, type in enumerate(types) if _template_of(type) in VECTORS}
    if not vectors or kind_of(function) == "kernel" or has_this(function):
        return None
    names = [node.name or f"arg{at}" for at, node in enumerate(function.arguments)]
    written = [at for at, vector in vectors.items() if types[at].is_reference and not vector.const]
    declared, given, lending = [f"__rg_type<{type}> {name}" for type, name in zip(types, names, strict=True)], [], []
    for at, name in enumerate(names):
        given.append(f"static_cast<__rg_type<{types[at]}>&&>({name})")
        if at in vectors:
            element = vectors[at].template_arguments[0]
            if destructors_of(element) or element.is_pointer:
                raise refusal(f"'{name}' is a vector of '{element}', which no array can stand for", "Take a pointer.")
            declared[at] = f"__rg_elements<{'' if at in written else 'const '}{element}> {name}"
            lending.append(f"{vectors[at].plain} __rg_{at}; __rg_lend(__rg_{at}, {name});")
            given[at] = f"static_cast<{types[at]}>(__rg_{at})"
    for a, b in permutations([at for at in vectors if _template_of(types[at]) in _ON_THE_HOST], 2):
        if a in written:
            cause = f"'{names[a]}' is written, so it must be another vector than '{names[b]}'"
            same = f"{names[a]}.sizes_[0] && (const void*){names[a]}.data_ == {names[b]}.data_"
            lending.append(f'if ({same}) __rg_fail("{cause}");')
    returning = [f"{step}(__rg_{at}, {names[at]});" for step in ("__rg_detach", "__rg_give_back") for at in written]
    call, result = f"{_callee(function)}({', '.join(given)});", function.type.result.referent
    body = [call, *returning] if result.is_void else [f"auto __rg_result = {call}", *returning, "return __rg_result;"]
    head = f"__rg_type<{result}> {{name}}({', '.join(declared)})"
    return f'#include "{FOLDER / "libraries" / "vector_parameters.h"}"\n{head} {{ {" ".join([*lending, *body])} }}'


def _callee(function: Node) -> str:
    arguments = function.template_arguments if function.template else ()
    brackets = f"<{', '.join(map(str, arguments))}>" if arguments and None not in arguments else ""
    return f"::{function.qualified_name}{brackets}".replace("(anonymous namespace)::", "")

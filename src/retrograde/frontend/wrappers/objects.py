"""Makes objects: by brace lists, by constructors, by default, and as a lambda's closure."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import offset_within, own_destructor, refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.closures import closure_of
from retrograde.frontend.lower.objects import default_member, designator_of, is_aggregate
from retrograde.frontend.wrappers.frame import Place, WrapperFrame
from retrograde.frontend.wrappers.representation import (
    category,
    class_name,
    convert,
    element,
    fields_of,
    is_mutable,
    literal,
    number_type,
    passing,
)

_PLACEHOLDER = re.compile(r"\$(?:R|([&*F]?)(\d+))")


def initial(f: WrapperFrame, type: Type, node: Node) -> str:
    """libclang shows no conversions or copies within braces, so they are made here."""
    given = node.type
    if type.is_reference:
        if type.pointee.is_function:
            return f"[{f.value(node)}]"
        is_same = node.kind != Kind.BRACES and (given.is_array or offset_within(given, type.pointee) is not None)
        return f.place(node).reference if is_same else f"[{initial(f, type.pointee, node)}]"
    if node.kind in (Kind.BRACES, Kind.PARENTHESISED_LIST):
        return _from_list(f, type, node.operands)
    kind = category(type)
    if type.is_pointer and given.is_array:
        return f"decay({f.value(node)})"
    if kind in ("number", "pointer") and category(given) in ("number", "pointer"):
        return convert(f.value(node), given, type)
    if offset_within(given, type) is not None or given.is_array or category(given) == kind == "sequence":
        found = f.place(node)
        return f"copy({found.value})" if is_mutable(given) and not found.is_temporary else found.value
    return _from_arguments(f, type, [node])


def default(f: WrapperFrame, type: Type) -> str:
    """As in `T x{};`. What C++ would leave undefined is zero."""
    kind, name = category(type), class_name(type)
    if kind == "number":
        return literal(0, type)
    if kind in ("pointer", "optional"):
        return "None"
    if type.is_array or name == "std::array":
        item = type.pointee if type.is_array else type.template_arguments[0]
        if type.size < 0:
            raise refusal("an array's length must be known when compiling", "Use a std::vector.")
        return f"filled({type.size // item.size}, {default(f, item)})"
    if kind == "sequence":
        parts = type.template_arguments if name in ("std::tuple", "std::pair") else []
        return f"[{', '.join(default(f, part) for part in parts)}]"
    if name.startswith("std::") and kind == "opaque":
        return "None" if name == "std::nullopt_t" else "Text()"
    written = [method for method in type.methods if method.ask("CXXConstructor_isDefaultConstructor")]
    if written and not written[0].ask("CXXMethod_isDefaulted"):
        return construct(f, type, written[0], [])
    return "None" if kind == "opaque" else f"{f.file.default_constructor(type)}()"


def _from_list(f: WrapperFrame, type: Type, items: list[Node]) -> str:
    kind, name = category(type), class_name(type)
    if not items:
        return default(f, type)
    is_whole = items[0].kind != Kind.BRACES and offset_within(items[0].type, type) is not None
    if len(items) == 1 and (is_whole or kind in ("number", "pointer")):
        return initial(f, type, items[0])
    if name == "std::array" and len(items) == 1 and items[0].kind == Kind.BRACES and items[0].type.is_array:
        return _from_list(f, type, items[0].operands)
    if type.is_array or name in ("std::array", "std::vector", "std::initializer_list", "c10::ArrayRef"):
        part = type.pointee if type.is_array else type.template_arguments[0]
        values = f"[{', '.join(initial(f, part, item) for item in items)}]"
        rest = type.size // part.size - len(items) if type.is_array or name == "std::array" else 0
        values = f"({values} + filled({rest}, {default(f, part)}))" if rest > 0 else values
        return f"tuple({values})" if kind == "opaque" else values
    if kind == "struct" and is_aggregate(type):
        return _aggregate(f, type, items)
    return _from_arguments(f, type, items)


def _aggregate(f: WrapperFrame, type: Type, items: list[Node]) -> str:
    fields_of(type)
    pending, given = list(items), []
    for base, _ in type.bases:
        is_given = pending and not designator_of(pending[0])
        given.append(f"**{initial(f, base.type, pending.pop(0)) if is_given else default(f, base.type)}")
    for field in type.fields:
        designator = designator_of(pending[0]) if pending else None
        if pending and (not designator or designator.referenced is field):
            item = pending.pop(0)
            value = initial(f, field.type, item.operands[-1] if designator else item)
        elif member := default_member(field):
            if any(node.kind in (Kind.MEMBER, Kind.THIS) for node in member.walk()):
                raise refusal(f"the default of '{field.name}' uses another member", "Give it within the braces.")
            value = initial(f, field.type, member)
        else:
            value = default(f, field.type)
        given.append(f"{field.name!r}: {value}")
    if pending:
        raise refusal(f"these braces have more items than '{type}' has members", "Put each member in its own braces.")
    return f"{{{', '.join(given)}}}"


def _from_arguments(f: WrapperFrame, type: Type, items: Sequence[Node]) -> str:
    """Where libclang does not say which constructor is called."""
    name = class_name(type)
    if name.startswith("std::") and category(type) != "struct":
        return _standard(f, type, items)
    if name in ("c10::Scalar", "at::indexing::TensorIndex") and len(items) == 1:
        return f.value(items[0])

    def fits(constructor: Node, exactly: bool) -> bool:
        parameters = constructor.arguments
        if len(parameters) < len(items) or any(not one.initializer for one in parameters[len(items) :]):
            return False
        pairs = [(one.type.referent.plain, item.type.plain) for one, item in zip(parameters, items, strict=False)]
        return all(a is b or (not exactly and category(a) == category(b) == "number") for a, b in pairs)

    constructors = [method for method in type.methods if method.kind == Kind.CONSTRUCTOR]
    found = [one for one in constructors if fits(one, True)] or [one for one in constructors if fits(one, False)]
    if len(found) != 1:
        raise refusal(f"cannot tell how these braces make '{type.plain}'", f"Write `{type.plain}(...)`.")
    return construct(f, type, found[0], items)


def _standard(f: WrapperFrame, type: Type, items: Sequence[Node]) -> str:
    """A constructor of the C++ library's."""
    name, parts = class_name(type), type.template_arguments
    items = [item for item in items if not is_default_argument(item)]
    if not items:
        return default(f, type)
    first = items[0]
    if len(items) == 1 and class_name(first.type) == name:
        if [*map(passing, first.type.template_arguments)] != [*map(passing, parts)] and name != "std::tuple":
            raise refusal(f"converting '{first.type}' to '{type}' is not supported in a wrapper", "Convert each part.")
        return f"copy({f.value(first)})"
    if category(type) == "opaque":
        return f.value(first)
    if name == "std::optional":
        return "None" if class_name(first.type) == "std::nullopt_t" else initial(f, parts[0], first)
    if name in ("std::tuple", "std::pair") and len(items) == len(parts):
        if any(part.is_reference for part in parts):
            raise refusal("a tuple of references is not supported in a wrapper", "Use std::tie.")
        return f"[{', '.join(initial(f, part, item) for part, item in zip(parts, items, strict=True))}]"
    if name == "std::vector" and class_name(first.type) == "std::initializer_list":
        return f"copy({f.value(first)})"
    if name == "std::vector" and first.type.is_pointer:
        return f"between({f.value(first)}, {f.value(items[1])})"
    if name == "std::vector":
        return f"filled({f.value(first)}, {f.value(items[1]) if items[1:] else default(f, parts[0])})"
    raise refusal(f"this constructor of '{type.plain}' is not supported in a wrapper")


def construct(f: WrapperFrame, type: Type, constructor: Node, items: Sequence[Node]) -> str:
    kind = category(type)
    if type.is_array or (constructor.ask("CXXMethod_isDefaulted") and not items):
        return default(f, type)
    if kind == "number":
        if len(items) != 1 or category(items[0].type) != "number":
            raise refusal(f"making '{type}' from its bits is not supported in a wrapper", "Convert a float.")
        return f"rounded({f.value(items[0])}, '{number_type(type).dtype}')"
    if class_name(type).startswith("std::") and kind != "struct":
        return _standard(f, type, items)
    if constructor.ask("CXXMethod_isDefaulted"):
        return f"copy({f.value(items[0])})" if is_mutable(type) else f.value(items[0])
    if constructor.annotation.startswith("="):
        return expand(f, constructor.annotation[1:], None, constructor, items)
    require_plain(type)
    return f"{f.file.function(constructor)}({', '.join(arguments(f, constructor, items))})"


def require_plain(type: Type) -> None:
    fields_of(type)
    if own_destructor(type) or any(method.ask("CXXMethod_isVirtual") for method in type.methods):
        cause = f"'{type.plain}' has a destructor or a virtual method, which a wrapper cannot use"
        raise refusal(cause, "Call a plain method where it is needed.")


def initialize_members(f: WrapperFrame, type: Type, written: dict[Node | Type, Node]) -> None:
    """What a constructor does before its body. `written` has its initialisers, by field or by base."""
    if type.plain in written:
        return f.emit(f"this = [{initial(f, type, written[type.plain])}]")
    f.emit("this = [{}]")
    for base, _ in type.bases:
        given = written.get(base.type)
        f.emit(f"this[0].update({initial(f, base.type, given) if given else default(f, base.type)})")
    for field in type.fields:
        given = written.get(field) or default_member(field)
        f.emit(f"this[0][{field.name!r}] = {initial(f, field.type, given) if given else default(f, field.type)}")


# Arguments


def is_default_argument(node: Node) -> bool:
    return node.kind == Kind.UNEXPOSED and not node.children and not node.position.file


def with_defaults(function: Node, items: Sequence[Node]) -> list[Node]:
    given = [item for item in items if not is_default_argument(item)]
    return given + [one.initializer for one in function.arguments[len(given) :] if one.initializer]


def arguments(f: WrapperFrame, function: Node, items: Sequence[Node]) -> list[str]:
    given, types = with_defaults(function, items), function.type.parameters
    if len(given) != len(types):
        raise refusal(f"'{function.name}' takes a variable number of arguments, which is not supported")
    return [f.initial(type, item) for type, item in zip(types, given, strict=True)]


def expand(f: WrapperFrame, template: str, receiver: Place | None, function: Node, items: Sequence[Node]) -> str:
    """A call of a function that is written in Python. stubs/extension/values.h explains the placeholders."""
    given, skipped = with_defaults(function, items), int(receiver is not None)
    types = function.type.parameters

    def argument(at: int) -> Place:
        if receiver and at == 0:
            return receiver
        item = given[at - skipped]
        is_converted = at - skipped < len(types) and not types[at - skipped].is_reference
        return Place(f.initial(types[at - skipped], item), is_temporary=True) if is_converted else f.place(item)

    def replace(match: re.Match[str]) -> str:
        if match[0] == "$R":
            result = function.type.result
            return str(element(result.pointee if result.is_pointer else result))
        form, at = match[1], int(match[2])
        if form == "*":  # what is left out has the default that Python gives it
            count = sum(not is_default_argument(item) for item in items) + skipped
            return ", ".join(argument(one).value for one in range(at, count))
        if form == "F":
            return f.file.callable(f, given[at - skipped])
        return argument(at).reference if form else argument(at).value

    return _PLACEHOLDER.sub(replace, template)


# Lambdas


def captured(field: Node) -> Place:
    assert field.parent
    return Place("this[0]", repr(f"#{field.parent.type.fields.index(field)}"))


def closure(f: WrapperFrame, node: Node, find: Callable[[Node], Place], this: Callable[[WrapperFrame], Place]) -> str:
    held = {field: variable for variable, field in closure_of(node.type, node).variables.items()}
    values = []
    for at, field in enumerate(node.type.fields):
        variable = held.get(field)
        if variable is None:
            value = this(f).reference if field.type.is_pointer else f"copy({this(f).value})"
        elif variable.location.identity == field.location.identity and variable.initializer:  # `[y = x + 1]`
            value = f.initial(field.type, variable.initializer)
        elif field.type.is_reference:
            value = find(variable).reference
        else:
            value = f"copy({find(variable).value})" if is_mutable(field.type) else find(variable).value
        values.append(f"'#{at}': {value}")
    return f"{{{', '.join(values)}}}"

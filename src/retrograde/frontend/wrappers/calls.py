"""Translates calls: of the user's functions, of kernels, of our stand-ins and of the C++ library."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from retrograde.frontend.clang.categories import callee_of
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import FUNCTIONS, Kind
from retrograde.frontend.clang.layout import refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.calls import has_this
from retrograde.frontend.wrappers import objects
from retrograde.frontend.wrappers.expressions import object_of, unsupported
from retrograde.frontend.wrappers.frame import Place, WrapperFrame, temporary
from retrograde.frontend.wrappers.representation import category, class_name, convert, fields_of, fitted, number_type

_CONFIGURE_A_LAUNCH = ("cudaConfigureCall", "__cudaPushCallConfiguration")

# Python for the C++ library, as in RG_PYTHON. One that starts with `&` gives a reference.
_METHODS = {
    "sequence": {
        "size": "len($0)",
        "empty": "(not $0)",
        "operator[] at": "&Address($0, $1)",
        "front": "&Address($0, 0)",
        "back": "&advance(end($0), -1)",
        "data begin": "Address($0, 0)",
        "end": "end($0)",
        "push_back": "$0.append(copy($1))",
        "pop_back": "$0.pop()",
        "clear": "$0.clear()",
        "reserve": "$1",
    },
    "optional": {
        "has_value": "($0 is not None)",
        "value operator*": "&engaged($&0)",
        "operator->": "address(engaged($&0), 0)",
        "value_or": "value_or($0, $1)",
        "reset": "assign(None, $&0)",
    },
    "opaque": {"c_str": "$0", "size": "len($0)", "operator+=": "&extend($&0, $1)"},
}
_FUNCTIONS = {
    "std::move std::forward": "&$&0",
    "std::make_tuple std::make_pair": "copy([$*0])",
    "std::make_optional": "copy($0)",
    "std::swap": "swap($&0, $&1)",
    "std::to_string": "to_string($0)",
    "printf": "print_formatted(None, $*0)",
    "fprintf": "print_formatted($*0)",
    "exit": "fail(Text('this calls exit'), '')",
    "abort __trap": "fail(Text('an assertion failed, or this calls abort'), '')",
    "__rg_fail": "fail($0, '')",
    "memcpy memmove __rg_copy": "copy_bytes($0, $1, $2)",
    "memset __rg_fill": "fill_bytes($0, $1, $2)",
    "__rg_allocate_on_device": "allocate($0)",
    "cudaFree cudaFuncSetAttribute cudaFuncSetCacheConfig cudaSetDevice __rg_on_device": "0",
    "cudaGetDevice": "(assign(device_index(device_of_type(1, -1)), $0), 0)[1]",
    "__rg_processors": "processors()",
}


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: template for names, template in table.items() for name in names.split()}


_METHOD_TEMPLATES = {kind: _by_name(table) for kind, table in _METHODS.items()}
_FUNCTION_TEMPLATES = _by_name(_FUNCTIONS)


def call(f: WrapperFrame, node: Node) -> Place:
    callee = callee_of(node)
    if callee is None:
        if node.referenced and node.referenced.kind == Kind.CONSTRUCTOR:
            return temporary(objects.construct(f, node.type, node.referenced, node.arguments))
        if len(node.arguments) != 1:
            raise unsupported(node)
        return temporary(f.initial(node.type, node.arguments[0]))
    function = callee.referenced if callee.kind in (Kind.NAME, Kind.MEMBER) else None
    function = function if function and function.kind in FUNCTIONS else None
    if configuration := next((one.bare for one in node.operands if one.bare.name in _CONFIGURE_A_LAUNCH), None):
        return temporary(_launch(f, node, callee, function, configuration))
    if function is None:
        signature = callee.type.pointee if callee.type.is_pointer else callee.type
        values = [f.initial(*pair) for pair in zip(signature.parameters, node.arguments, strict=True)]
        return _result(f"{f.value(callee)}({', '.join(values)})", signature)
    items, receiver, owner = list(node.arguments), None, None
    if has_this(function):
        base = next(iter(callee.operands), None) if callee.kind == Kind.MEMBER else items.pop(0)
        receiver = object_of(f, callee) if callee.kind == Kind.MEMBER or base is None else f.place(base)
        owner = _owner(base, function)
    if found := _built_in(f, node, function, receiver, owner, items):
        return found
    if function.ask("CXXMethod_isVirtual") or function.kind == Kind.DESTRUCTOR:
        raise refusal(f"'{function.name}' is virtual or a destructor, which a wrapper cannot call")
    values = [*([receiver.reference] if receiver else []), *objects.arguments(f, function, items)]
    return _result(f"{f.file.function(function)}({', '.join(values)})", function.type)


def _result(text: str, signature: Type) -> Place:
    return Place(text) if signature.result.is_reference else temporary(text)


def _owner(base: Node | None, method: Node) -> Type:
    """The class that a method is called on. libc++ declares many in bases of its own."""
    assert method.parent
    written = base.bare.type if base else method.parent.type
    written = written.pointee if written.is_pointer else written
    return written if category(written) == "optional" else method.parent.type


def _built_in(
    f: WrapperFrame, node: Node, function: Node, receiver: Place | None, owner: Type | None, items: list[Node]
) -> Place | None:
    """None for a function whose own body is translated."""

    def expanded(template: str) -> Place:
        text = objects.expand(f, template.removeprefix("&"), receiver, function, items)
        return Place(text) if template.startswith("&") else temporary(text)

    name = function.name
    if function.annotation.startswith("="):
        return expanded(function.annotation[1:])
    kind = category(owner) if owner else "struct"
    if receiver and owner and name == "operator=" and (kind != "struct" or function.ask("CXXMethod_isDefaulted")):
        return Place(f"assign({f.initial(_assigned(owner, items[0]), items[0])}, {receiver.reference})")
    if receiver and owner and kind != "struct":
        return _method(f, function, receiver, owner, items) or expanded(_template(kind, owner, name))
    if owner and owner.declaration.is_lambda and function.kind == Kind.CONVERSION and receiver:
        return temporary(f.file.bound_closure(owner, receiver.reference))
    if not f.parse.is_ours(function.first_declaration):
        return None
    qualified = function.qualified_name
    if qualified in _FUNCTION_TEMPLATES:
        return expanded(_FUNCTION_TEMPLATES[qualified])
    if qualified == "std::get" and (index := (function.template_arguments or [""])[0]) and index.isdigit():
        return Place(f.value(items[0]), index)
    if qualified == "std::tie":
        return temporary(f"Tie([{', '.join(f.place(item).reference for item in items)}])")
    kinds = {category(item.type) for item in items}
    if qualified in ("std::operator==", "std::operator!=") and kinds & {"sequence", "optional"}:
        return expanded(f"($0 {name[-2:]} $1)")
    if function.annotation in ("library", "intrinsic") and kinds == {"number"}:
        text, result = expanded(f"mathematics({name!r}, $*0)").value, number_type(node.type)
        return temporary(fitted(text, result) if result.is_float else f"int({text})")
    return None


def _assigned(owner: Type, item: Node) -> Type:
    """The tuple that `std::tie` makes takes the other's values as they are."""
    return item.type if class_name(owner) == class_name(item.type) == "std::tuple" else owner


def _template(kind: str, owner: Type, name: str) -> str:
    if name not in _METHOD_TEMPLATES.get(kind, ()):
        raise refusal(f"'{class_name(owner)}::{name}' is not supported in a wrapper", "Write it as a loop.")
    return _METHOD_TEMPLATES[kind][name]


def _method(f: WrapperFrame, method: Node, receiver: Place, owner: Type, items: Sequence[Node]) -> Place | None:
    """Those of the library's that need their class's types."""
    kind, name = category(owner), method.name
    if method.kind == Kind.CONVERSION and kind == "number" and category(method.type.result) == "number":
        return temporary(convert(receiver.value, owner, method.type.result))
    if method.kind == Kind.CONVERSION and kind == "optional":
        return temporary(f"({receiver.value} is not None)")
    if name == "emplace_back" and len(items) == 1:
        return temporary(f"{receiver.value}.append({f.initial(owner.template_arguments[0], items[0])})")
    if name in ("resize", "assign") and kind == "sequence" and not items[0].type.is_pointer:
        item = f.value(items[1]) if items[1:] else objects.default(f, owner.template_arguments[0])
        return temporary(f"resize({receiver.value}, {f.value(items[0])}, {item}, {name == 'resize'})")
    return None


# Launches


def _launch(f: WrapperFrame, node: Node, callee: Node, kernel: Node | None, configuration: Node) -> str:
    assert configuration.referenced
    grid, block, shared, _ = objects.arguments(f, configuration.referenced, configuration.arguments)
    signature = callee.type.pointee if callee.type.is_pointer else callee.type
    items = objects.with_defaults(kernel, node.arguments) if kernel else node.arguments
    leaves = []
    for type, item in zip(signature.parameters, items, strict=True):
        if type.is_reference:
            raise refusal("a kernel that takes a reference cannot be launched from a wrapper", "Take a pointer.")
        whole, paths = f.file.fresh("argument"), list(_paths(type))
        if paths:
            first = f"({whole} := {f.initial(type, item)})" if len(paths) > 1 else f.initial(type, item)
            leaves += [first + paths[0], *(whole + path for path in paths[1:])]
    return f"{f.value(callee)}.launch({grid}, {block}, {shared}, [{', '.join(leaves)}])"


def _paths(type: Type) -> Iterator[str]:
    """The subscripts that lead to each scalar and pointer of a kernel's argument, in the order of `leaves`."""
    kind = category(type)
    if type.is_reference:
        raise refusal("a lambda that a kernel gets must capture by value", "Write [=].")
    if kind in ("number", "pointer"):
        yield ""
    elif type.is_array or class_name(type) == "std::array":
        item = type.pointee if type.is_array else type.template_arguments[0]
        yield from (f"[{at}]{path}" for at in range(type.size // item.size) for path in _paths(item))
    elif kind == "struct":
        yield from (f"[{key!r}]{path}" for key, field in fields_of(type) for path in _paths(field))
    else:
        raise refusal(f"a kernel cannot take '{type}'", "Pass its pointer, an accessor or its numbers.")

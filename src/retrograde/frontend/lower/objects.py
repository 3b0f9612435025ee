"""Makes objects: by brace lists, by constructors, and by default."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from retrograde.frontend.clang.categories import is_lvalue
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import CASTS, Kind
from retrograde.frontend.clang.layout import is_anonymous, is_union, offset_within, refusal
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower import expressions
from retrograde.frontend.lower.closures import capture
from retrograde.frontend.lower.copying import CopyKind, copy_object
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.frontend.lower.operators import convert
from retrograde.ir.core import Value, const
from retrograde.ir.types import I32, U64, ArrayType

_LISTS = (Kind.BRACES, Kind.PARENTHESISED_LIST)


def initialize(f: Frame, target: Lvalue, node: Node) -> None:
    kind, type = node.kind, target.type
    if type.is_reference:
        f.store(target, bind(f, type, node))
    elif kind in _LISTS:
        _from_list(f, target, node)
    elif kind == Kind.COMPOUND_LITERAL:
        initialize(f, target, node.operands[-1])
    elif kind == Kind.BIT_CAST:
        source = f.place(node.operands[-1])
        f.b.copy(target.address, source.address, f.layouts.of(source.type))
    elif not type.is_aggregate:
        span = f.b.span
        result = _scalar_from(f, type, node)
        f.b.span = span
        f.store(target, result)
    elif is_lvalue(node):
        _from_object(f, target, node)
    elif kind == Kind.CALL:
        f.call(node, target.address)
    elif kind == Kind.LAMBDA:
        capture(f, target, node)
    elif kind == Kind.CONDITIONAL:
        expressions.choose(f, node, lambda arm: initialize(f, target, arm))
    elif kind == Kind.BINARY and node.operator == ",":
        f.discard(node.operands[0])
        initialize(f, target, node.operands[1])
    elif kind == Kind.STATEMENT_EXPRESSION:
        initialize(f, target, expressions.run_all_but_last(f, node))
    elif kind in CASTS or (kind in (Kind.UNEXPOSED, Kind.PARENTHESES) and len(node.operands) == 1):
        _through_cast(f, target, node.operands[-1])
    elif kind == Kind.UNEXPOSED and type.is_array and node.operands:  # an array that is copied whole
        _from_object(f, target, node.operands[0].bare)
    elif kind == Kind.UNEXPOSED and not node.operands:
        value_initialize(f, target)
    else:
        raise expressions.unsupported(f, node)


def bind(f: Frame, reference: Type, node: Node) -> Value:
    """The address that a reference takes. Within braces, clang shows no conversion, so one may be due."""
    wanted = reference.pointee
    if wanted.is_function:
        return f.value(node)
    if node.type.is_void or (wanted.scalar and node.type.scalar is not wanted.scalar):
        temporary = f.allocate(wanted.plain)
        initialize(f, temporary, node)
        return temporary.address
    if node.kind == Kind.BRACES and len(node.operands) == 1 and node.operands[0].type.plain is wanted.plain:
        node = node.operands[0]
    source = f.place(node)
    return f.as_base(source, wanted).address if wanted.is_record else source.address


def pass_argument(f: Frame, type: Type, node: Node, parameter: Node | None = None) -> Value:
    """A scalar goes as it is; an object goes by the address of a copy."""
    if parameter and node.kind == Kind.UNEXPOSED and not node.children and not node.position.file:
        node = parameter.initializer or node
    if type.is_reference:
        return bind(f, type, node)
    if not type.is_aggregate:
        return _scalar_from(f, type, node)
    copy = f.allocate(type.plain, parameter.name if parameter else "")
    initialize(f, copy, node)
    return copy.address


def pass_arguments(f: Frame, function: Node, arguments: Sequence[Node]) -> list[Value]:
    parameters = function.arguments
    given = [*arguments, *(one.initializer for one in parameters[len(arguments) :] if one.initializer)]
    if len(given) != len(parameters):
        raise refusal(f"'{function.name}' takes a variable number of arguments, which is not supported")
    return [pass_argument(f, *triple) for triple in zip(function.type.parameters, given, parameters, strict=True)]


def scalars_of_arguments(f: Frame, function: Node, call: Node) -> list[list[Value]]:
    """For a function that has no body to take an object's address."""
    pairs = zip(function.type.parameters, pass_arguments(f, function, call.arguments), strict=True)
    return [f.b.load_leaves(value, f.layouts.of(type)) if type.is_aggregate else [value] for type, value in pairs]


def _scalar_from(f: Frame, type: Type, node: Node) -> Value:
    if node.kind in _LISTS:
        temporary = f.allocate(type.plain)
        _from_list(f, temporary, node)
        return f.load(temporary)
    if not node.type.is_record:
        return convert(f, f.value(node), node.type, type)
    conversions = [method for method in node.type.methods if method.kind == Kind.CONVERSION]
    conversions = [method for method in conversions if method.type.result.plain is type.plain] or conversions
    if len(conversions) != 1 or conversions[0].type.result.is_reference:
        raise refusal(f"cannot tell how '{node.type}' becomes '{type}' within braces", "Write the cast.")
    result = f.invoke(conversions[0], [f.place(node).address])
    assert result
    return convert(f, result, conversions[0].type.result, type)


def _through_cast(f: Frame, target: Lvalue, operand: Node) -> None:
    if target.type.is_record and operand.type.is_array:  # `std::initializer_list`
        start, length = target.type.fields
        f.store(f.field(target, start), f.place(operand).address)
        f.store(f.field(target, length), const(U64, operand.type.length))
    else:
        initialize(f, target, operand)


def _from_object(f: Frame, target: Lvalue, node: Node) -> None:
    source = f.place(node)
    copy_object(f, target, f.as_base(source, target.type) if target.type.is_record else source)


# Brace lists. libclang shows them as written: with no conversions, no zeros, and no braces put back.


def _from_list(f: Frame, target: Lvalue, node: Node) -> None:
    items, type = deque(node.operands), target.type
    if len(items) == 1 and _makes_whole(type, items[0]):
        initialize(f, target, items[0])
    elif not items:
        value_initialize(f, target)
    elif type.is_record and not is_aggregate(type):
        _construct_from(f, target, list(items))
    else:
        _fill(f, target, items, braced=True)
        if items:
            raise expressions.unsupported(f, items[0])


def _makes_whole(type: Type, item: Node) -> bool:
    if type.is_array:
        return item.bare.kind == Kind.STRING and type.pointee.size == 1
    is_same_class = item.kind not in _LISTS and offset_within(item.type, type) is not None
    return not type.is_record or is_same_class


def _has_constructor_template(record: Type) -> bool:
    members = record.declaration.children or (record.declaration.template or record.declaration).children
    templates = (member for member in members if member.kind == Kind.FUNCTION_TEMPLATE)
    return any(template.ask("getTemplateCursorKind") == Kind.CONSTRUCTOR for template in templates)


def is_aggregate(record: Type) -> bool:
    written = (method for method in record.methods if not method.ask("CXXMethod_isDefaulted"))
    return not any(method.kind == Kind.CONSTRUCTOR for method in written) and not _has_constructor_template(record)


def designator_of(item: Node) -> Node | None:
    return item.child(Kind.MEMBER_REF) if item.kind == Kind.UNEXPOSED and item.type.is_void else None


def _fill(f: Frame, target: Lvalue, items: deque[Node], braced: bool) -> None:
    """Give each part of an aggregate the next of `items`."""
    type = target.type
    if type.is_array:
        done = 0
        while items and done < type.length:
            _take(f, f.element(target, const(I32, done)), items)
            done += 1
        _value_initialize_elements(f, target, done)
        return
    for base, _ in type.bases:
        part = f.as_base(target, base.type)
        _take(f, part, items) if items and not designator_of(items[0]) else value_initialize(f, part)
    for field in type.fields:
        designator = designator_of(items[0]) if items else None
        if items and not designator:
            _take(f, f.field(target, field), items)
        elif designator and designator.referenced is field and braced and len(items[0].children) == 2:
            _take(f, f.field(target, field), deque(items.popleft().operands))
        elif is_union(type):
            continue
        elif not _use_default_member(f, target, field):
            value_initialize(f, f.field(target, field))
        if is_union(type):
            break


def _take(f: Frame, part: Lvalue, items: deque[Node]) -> None:
    item = items[0]
    if item.kind == Kind.UNEXPOSED and item.type.is_void:
        raise expressions.unsupported(f, item)
    if item.kind in _LISTS or _makes_whole(part.type, item):
        initialize(f, part, items.popleft())
    elif part.type.is_array or is_aggregate(part.type):
        _fill(f, part, items, braced=False)
    else:
        _construct_from(f, part, [items.popleft()])


def _construct_from(f: Frame, target: Lvalue, arguments: list[Node]) -> None:
    def mismatches(constructor: Node) -> int | None:
        parameters = constructor.arguments
        if len(parameters) < len(arguments) or any(not p.initializer for p in parameters[len(arguments) :]):
            return None
        pairs = [(p.type.referent.plain, a.type.plain) for p, a in zip(parameters, arguments, strict=False)]
        if any(wanted.is_record != given.is_record and not given.is_void for wanted, given in pairs):
            return None
        return sum(wanted is not given for wanted, given in pairs)

    constructors = [method for method in target.type.methods if method.kind == Kind.CONSTRUCTOR]
    costs = {method: cost for method in constructors if (cost := mismatches(method)) is not None}
    best = [method for method, cost in costs.items() if cost == min(costs.values())]
    f.at(arguments[0])
    is_sure = len(best) == 1 and not any("initializer_list" in str(method.type) for method in constructors)
    if not is_sure or not best[0].definition or (costs[best[0]] and _has_constructor_template(target.type)):
        name = target.type.plain
        raise refusal(f"cannot tell which constructor of '{name}' these braces call", f"Write `{name}(...)`.")
    construct(f, target, best[0], arguments)


def _value_initialize_elements(f: Frame, array: Lvalue, start: int) -> None:
    element = array.type.pointee
    rest = ArrayType(f.layouts.of(element), array.type.length - start)
    f.b.zero(f.b.offset(array.address, start * element.size), rest)
    if rest.length and _has_default_work(element):
        with f.b.count(const(I32, array.type.length), start) as index:
            default_initialize(f, f.element(array, index))


# Constructors


def construct(f: Frame, target: Lvalue, constructor: Node, arguments: Sequence[Node]) -> None:
    if target.type.is_array and constructor.template and not constructor.ask("CXXMethod_isDefaulted"):
        with f.b.count(const(I32, target.type.length)) as index:  # a template is not among its class's methods
            construct(f, f.element(target, index), constructor, [])
    elif target.type.is_array:
        default_initialize(f, target)
    elif constructor.ask("CXXMethod_isDefaulted") and arguments:
        copy_object(f, target, f.place(arguments[0]), CopyKind.by(constructor))
    elif constructor.ask("CXXMethod_isDefaulted"):
        value_initialize(f, target)
    elif inherited := _inherited(constructor, target.type):
        construct(f, f.as_base(target, inherited[0]), inherited[1], arguments)
        initialize_members(f, target, {}, skip=inherited[0])
    else:
        span = f.b.span
        values = pass_arguments(f, constructor, arguments)
        f.b.span = span
        f.invoke(constructor, [target.address, *values])


def _inherited(constructor: Node, record: Type) -> tuple[Type, Node] | None:
    """For a constructor that `using Base::Base` made, that base and its constructor."""
    if constructor.name.partition("<")[0] == record.declaration.name:
        return None
    for base, _ in record.bases:
        for method in base.type.methods:
            if method.kind == Kind.CONSTRUCTOR and method.type.parameters == constructor.type.parameters:
                return base.type, method
    raise refusal(f"this inherited constructor of '{record}' is not supported", "Write it out in the class.")


def default_member(field: Node) -> Node | None:
    """A field's children also hold its bounds and template arguments."""
    last = field.operands[-1] if field.operands else None
    if last is None or not ("=" in field.printed or field.printed.endswith("}")):
        return None
    expected, given = field.type.referent, last.type
    fits = given.plain is expected.plain or (expected.is_array and given.is_array)
    return last if fits or (expected.is_pointer and given.is_pointer) else None


def _use_default_member(f: Frame, record: Lvalue, field: Node) -> bool:
    initializer = default_member(field)
    if initializer:
        outer = f.self_object, f.closure
        f.self_object, f.closure = record, None
        initialize(f, f.field(record, field), initializer)
        f.self_object, f.closure = outer
    return initializer is not None


def _written_default_constructor(record: Type) -> Node | None:
    written = (method for method in record.methods if not method.ask("CXXMethod_isDefaulted"))
    return next((method for method in written if method.ask("CXXConstructor_isDefaultConstructor")), None)


def _starts_as_zero(record: Type) -> bool:
    """The stand-in for a complex number has no constructor to say so, or clang would not let it be `__shared__`."""
    return record.declaration.annotation == "complex"


def _has_default_work(type: Type) -> bool:
    record = type.innermost
    if not record.is_record:
        return False
    if _starts_as_zero(record) or _written_default_constructor(record) or any(map(default_member, record.fields)):
        return True
    if not is_aggregate(record) and not any(m.ask("CXXConstructor_isDefaultConstructor") for m in record.methods):
        raise refusal(f"cannot find the default constructor of '{record}'", "Call a constructor explicitly.")
    return any(map(_has_default_work, record.parts))


def default_initialize(f: Frame, target: Lvalue) -> None:
    """As in `T x;`."""
    if not _has_default_work(target.type):
        return
    if target.type.is_array:
        with f.b.count(const(I32, target.type.length)) as index:
            default_initialize(f, f.element(target, index))
    elif _starts_as_zero(target.type):
        f.b.zero(target.address, f.layouts.of(target.type))
    elif constructor := _written_default_constructor(target.type):
        construct(f, target, constructor, [])
    else:
        initialize_members(f, target, {})


def value_initialize(f: Frame, target: Lvalue) -> None:
    """As in `T x{};`."""
    f.b.zero(target.address, f.layouts.of(target.type))
    default_initialize(f, target)


def initialize_members(f: Frame, target: Lvalue, written: dict[Node | Type, Node], skip: Type | None = None) -> None:
    """What a constructor does before its body. `written` has its initialisers, by field or by base."""
    for base, _ in target.type.bases:
        if base.type is not skip:
            part = f.as_base(target, base.type)
            initialize(f, part, written[base.type]) if base.type in written else default_initialize(f, part)
    chosen = is_union(target.type) and any(field in written for field in target.type.fields)
    for field in target.type.fields:
        if field in written:
            f.at(written[field])
            initialize(f, f.field(target, field), written[field])
        elif is_anonymous(field):
            initialize_members(f, f.field(target, field), written)
        elif not chosen and not _use_default_member(f, target, field) and not is_union(target.type):
            default_initialize(f, f.field(target, field))

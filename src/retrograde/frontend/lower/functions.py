"""Lowers one function's definition."""

from __future__ import annotations

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import refusal, scalar_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower import calls, expressions, objects, statements
from retrograde.frontend.lower.closures import closure_called_by
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.ir.core import Region, Value, const
from retrograde.ir.types import POINTER


def empty_body(signature: Type, has_this: bool) -> Region:
    """The parameters that a function of this type takes, and placeholders for what it yields."""
    result = signature.result
    types = [POINTER for is_passed in (result.is_aggregate, has_this) if is_passed]
    types += [POINTER if type.is_aggregate else scalar_of(type) for type in signature.parameters]
    yields = [] if result.is_void or result.is_aggregate else [const(scalar_of(result), 0)]
    return Region(map(Value, types), yields=yields)


class FunctionBody(Frame):
    is_static = False  # it is a static variable's initialiser, which has no side effects for clang to overlook

    def value(self, node: Node) -> Value:
        if self.is_static and node.type.scalar not in (None, POINTER) and (number := node.evaluate()) is not None:
            return const(scalar_of(node.type), number)
        return expressions.value(self, node)

    def place(self, node: Node) -> Lvalue:
        return expressions.place_to_read(self, node)

    def discard(self, node: Node) -> None:
        expressions.discard(self, node)

    def initialize(self, target: Lvalue, node: Node) -> None:
        objects.initialize(self, target, node)

    def call(self, node: Node, into: Value | None = None) -> Value | None:
        return calls.call(self, node, into)

    def statement(self, node: Node) -> None:
        statements.statement(self, node)

    def initialize_static(self, type: Type, initializer: Node) -> None:
        self.is_static = True
        self.initialize(Lvalue(self.b.region.params[0], type), initializer)

    def define(self, function: Node) -> None:
        self.at(function)
        region, result = self.b.region, function.type.result
        block = function.child(Kind.BLOCK)
        if block is None or (function.name == "__invoke" and function.parent and function.parent.is_lambda):
            raise refusal(f"the body of '{function.name}' cannot be read", "Write it as a plain function.")
        self.program.markers.require_no_escape(function)
        params = list(region.params)
        if result.is_aggregate:
            self.result = Lvalue(params.pop(0), result)
        elif not result.is_void:
            self.result = self.allocate(result)
            self.store(self.result, region.yields[0])
        if calls.has_this(function):
            assert function.parent
            self.self_object = Lvalue(params.pop(0), function.parent.type)
            self.closure = closure_called_by(function)
        for parameter, value in zip(function.arguments, params, strict=True):
            self._receive(parameter, value)
        if function.kind == Kind.CONSTRUCTOR:
            self._initialize_members(function)
        with statements.scope(self, "return"):
            self.statement(block)
        if self.result and not result.is_aggregate:
            region.yields = [self.load(self.result)]

    def _receive(self, parameter: Node, value: Value) -> None:
        type = parameter.type
        value.name = parameter.name
        if type.is_aggregate or (type.is_reference and not type.pointee.is_function):
            self.variables[parameter] = Lvalue(value, type.referent)
        else:
            self.at(parameter)
            self.variables[parameter] = Lvalue(self.b.cell(parameter.name, value), type)

    def _initialize_members(self, constructor: Node) -> None:
        """The written initialisers follow the parameters: a field's after its name, a base's after its type."""
        this = self.this()
        written: dict[Node | Type, Node] = {}
        for before, child in zip(constructor.children, constructor.children[1:], strict=False):
            if child.is_expression and before.kind == Kind.MEMBER_REF and before.referenced:
                written[before.referenced] = child
            elif child.is_expression and child.type.is_record:
                written[child.type.plain] = child
        if this.type in written:
            self.initialize(this, written[this.type])
        else:
            objects.initialize_members(self, this, written)

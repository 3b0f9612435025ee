"""The state of one function while it is lowered, which expressions, statements and calls share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from retrograde.errors import Span
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.layout import count_leaves, destructors_of, offset_within, refusal, scalar_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.memory import MAX_UNROLLED_LEAVES, MemoryBuilder
from retrograde.ir.builder import ZERO
from retrograde.ir.core import Const, Function, Region, Value
from retrograde.ir.hosts import Service
from retrograde.ir.ops import Label, Load, Store
from retrograde.ir.types import POINTER, Scalar

if TYPE_CHECKING:
    from retrograde.frontend.lower.translation import Translation

MAX_NESTING = 256


class Lvalue(NamedTuple):
    address: Value
    type: Type


class Reference(NamedTuple):
    """A local reference: `cell` holds the address."""

    cell: Value
    type: Type


class Closure(NamedTuple):
    """The field in which a lambda keeps each variable, and `this`."""

    variables: dict[Node, Node]
    this: Node | None


class JumpTarget:
    """Where `break`, `continue`, `return` or `goto` leads."""

    def __init__(self, objects: int) -> None:
        self.label = Label()
        self.objects = objects  # how many of `Frame.objects` outlive a jump to it
        self.jumps = 0


class Frame(ABC):
    def __init__(self, program: Translation, region: Region, caller: Span | None) -> None:
        self.program, self.parse, self.layouts = program, program.parse, program.layouts
        self.b = MemoryBuilder(region)
        self.caller = caller
        self.advice = ""  # the custom derivative to write for this function
        self.variables: dict[Node, Lvalue | Reference] = {}
        self.constants: dict[Node, Const] = {}
        self.self_object: Lvalue | None = None  # of a method; of a lambda, its closure
        self.closure: Closure | None = None
        self.result: Lvalue | None = None
        self.targets: dict[str, JumpTarget] = {}  # by keyword, or by a label's name
        self.objects: list[Lvalue] = []  # the local variables in scope that have a destructor
        self.destroys_temporaries = False  # within `lifetimes.full_expression`
        self.depth = 0

    @abstractmethod
    def value(self, node: Node) -> Value:
        """The scalar that an expression gives; of an array, its address."""

    @abstractmethod
    def place(self, node: Node) -> Lvalue:
        """The object that an expression names, or a temporary that holds its value."""

    @abstractmethod
    def discard(self, node: Node) -> None:
        """Run an expression for its effects."""

    @abstractmethod
    def initialize(self, target: Lvalue, node: Node) -> None:
        """Make a new object, or bind a reference, from an expression."""

    @abstractmethod
    def call(self, node: Node, into: Value | None = None) -> Value | None:
        """A scalar result, or the address of any other, made at `into`. `new`, `delete` and `throw` count as calls."""

    @abstractmethod
    def statement(self, node: Node) -> None: ...

    def at(self, node: Node) -> None:
        """What is emitted or refused from now on belongs to `node`."""
        self.b.span = self.parse.span(node) or self.b.span

    @property
    def here(self) -> Span | None:
        return self.b.span._replace(caller=self.caller) if self.b.span else self.caller

    @contextmanager
    def nested(self) -> Iterator[Region]:
        """A branch's or a loop's region."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise refusal(f"branches and loops nest more than {MAX_NESTING} deep here", "Use a switch or a table.")
        span, objects = self.b.span, len(self.objects)
        with self.b.inside() as region:
            yield region
        if len(self.objects) > objects:
            raise refusal("an object with a destructor is not supported here", "Give it a statement within braces.")
        self.b.span = span
        self.depth -= 1

    def allocate(self, type: Type, name: str = "", alignment: int = 1) -> Lvalue:
        """For an object whose destructor will not run. What our own containers hold is freed when the run ends."""
        for destructor in destructors_of(type):
            if not (self.program.on_host and self.parse.is_ours(destructor)) or _runs_users_code(destructor):
                raise refusal(
                    f"'{destructor.parent and destructor.parent.type}' has a destructor that does something, which is "
                    "supported only for a host function's named variables, and for device code's temporaries",
                    "Move that work into a method, and call it.",
                )
        return Lvalue(self.b.allocate(name, self.layouts.of(type), alignment), type)

    def materialize(self, node: Node) -> Lvalue:
        type = node.type.plain
        is_destroyed = self.destroys_temporaries and not self.program.on_host and bool(destructors_of(type))
        temporary = Lvalue(self.b.allocate("", self.layouts.of(type)), type) if is_destroyed else self.allocate(type)
        self.initialize(temporary, node)
        if is_destroyed:
            self.objects.append(temporary)
        return temporary

    def detached(self, value: Value) -> Value:
        return self.b.apply("detach", value) if value.type.is_float else value

    def detached_copy(self, place: Lvalue) -> Lvalue:
        ctype = self.layouts.of(place.type)
        if count_leaves(ctype) > MAX_UNROLLED_LEAVES:
            raise refusal("this object is non_differentiable, and too large to use whole", "Mark its class instead.")
        copy = self.b.allocate("", ctype)
        self.b.store_leaves(copy, ctype, [self.detached(value) for value in self.b.load_leaves(place.address, ctype)])
        return Lvalue(copy, place.type)

    def load(self, place: Lvalue) -> Value:
        if place.type.is_array:
            return place.address
        load = self.b.add(Load(place.address, ZERO, scalar_of(place.type)))
        load.volatile = place.type.volatile
        return load.result

    def store(self, place: Lvalue, value: Value) -> None:
        self.b.add(Store(place.address, ZERO, value)).volatile = place.type.volatile

    def as_base(self, place: Lvalue, base: Type) -> Lvalue:
        offset = offset_within(place.type, base)
        if offset is None:
            raise refusal(f"cannot convert '{place.type}' to '{base}'")
        return Lvalue(self.b.offset(place.address, offset), base)

    def field(self, record: Lvalue, field: Node) -> Lvalue:
        """The field itself, even if it is a reference."""
        assert field.parent
        if field.parent.type.has_bit_fields:
            raise refusal(f"'{field.parent.type}' has bit-fields, which are not supported", "Use shifts and masks.")
        self.layouts.of(record.type)
        owner = self.as_base(record, field.parent.type)
        return Lvalue(self.b.offset(owner.address, field.field_offset), field.type)

    def element(self, array: Lvalue, index: Value) -> Lvalue:
        return Lvalue(self.b.element(array.address, index, array.type.pointee.size), array.type.pointee)

    def dereference(self, place: Lvalue) -> Lvalue:
        return Lvalue(self.load(place), place.type.pointee) if place.type.is_reference else place

    def variable(self, declaration: Node) -> Lvalue | None:
        """A local variable, a parameter or a lambda's capture."""
        local = self.variables.get(declaration)
        if isinstance(local, Reference):
            return Lvalue(self.b.load(local.cell, POINTER), local.type)
        if local is None and self.closure and self.self_object and declaration in self.closure.variables:
            return self.dereference(self.field(self.self_object, self.closure.variables[declaration]))
        return local

    def this(self) -> Lvalue:
        """`*this`."""
        if self.self_object is None or (self.closure and not self.closure.this):
            raise refusal("'this' is not available here")
        if not (self.closure and self.closure.this):
            return self.self_object
        kept = self.field(self.self_object, self.closure.this)
        return Lvalue(self.load(kept), kept.type.pointee) if kept.type.is_pointer else kept

    def serve(self, what: str, template: str, operands: Sequence[Value], result: Scalar | None = None) -> Value | None:
        self.program.is_program = True
        results = self.b.add(Service(what, template, operands, [result] if result else [])).results
        return results[0] if results else None

    def invoke(self, declaration: Node, arguments: Sequence[Value], into: Value | None = None) -> Value | None:
        return self.emit_call(self.program.function(declaration, self.here), declaration.type, arguments, into)

    def emit_call(self, callee: Function, type: Type, arguments: Sequence[Value], into: Value | None) -> Value | None:
        """Gives what `call` gives."""
        made = [into or self.allocate(type.result).address] if type.result.is_aggregate else []
        results = self.b.call(callee, [*made, *arguments]) or made
        return results[0] if results else None


def _runs_users_code(destructor: Node) -> bool:
    """Whether it is that of a smart pointer which does more than free memory."""
    if not destructor.parent or destructor.parent.name not in ("unique_ptr", "shared_ptr"):
        return False
    held, *deleter = destructor.parent.type.template_arguments
    return bool(destructors_of(held)) or any(not str(one).startswith("std::default_delete") for one in deleter)

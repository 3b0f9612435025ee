"""Lowers all that one function reaches: its callees, their custom derivatives, and static variables."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

from retrograde.errors import SourceError, Span
from retrograde.frontend.clad.adapters import Adapter
from retrograde.frontend.clad.custom import RuleFinder
from retrograde.frontend.clad.markers import Markers
from retrograde.frontend.clad.rules import PullbackRule, PushforwardRule
from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import Declarations, is_host_global, is_settable, kind_of
from retrograde.frontend.clang.kinds import Kind, TypeKind
from retrograde.frontend.clang.layout import Layouts, count_leaves, refusal, scalar_of
from retrograde.frontend.clang.soundness import Soundness
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower import host_calls
from retrograde.frontend.lower.calls import has_this, owner_of
from retrograde.frontend.lower.constants import Interpreter
from retrograde.frontend.lower.flattening import Passed, flattened
from retrograde.frontend.lower.functions import FunctionBody, empty_body
from retrograde.frontend.lower.locals import requested_alignment
from retrograde.frontend.lower.memory import MemoryBuilder, held_as, new_buffer
from retrograde.frontend.lower.vector_parameters import VECTORS, entry_taking_arrays
from retrograde.ir.core import Buffer, Const, Entry, Function, Region, Space, Value, const
from retrograde.ir.hosts import HostEntry
from retrograde.ir.ops import Apply
from retrograde.ir.types import POINTER, U64, Leaf, Parameter, PointerType, Signature, VariableInfo, sole_scalar

MAX_PARAMETER_LEAVES = 4096
_DYNAMIC_SHARED_ALIGNMENT = 16


def _parameters_of(function: Node) -> Iterator[tuple[str, Type, bool]]:
    """Each one's name, its type, and whether it is `__restrict__`. A method takes a copy of its object first."""
    if has_this(function):
        yield "this", owner_of(function), False
    for at, (node, type) in enumerate(zip(function.arguments, function.type.parameters, strict=True)):
        repeated = any(other.name == node.name for other in function.arguments if other is not node)
        yield f"{node.name or 'arg'}{at}" if repeated or not node.name else node.name, type, node.type.restrict


class Translation:
    def __init__(
        self, declarations: Declarations, probed: dict[str, str], device: Callable[[], Declarations] | None = None
    ) -> None:
        """`device` reads the source as the device does, where `__CUDA_ARCH__` makes that differ from the host."""
        self._device = device
        self.declarations, self.parse = declarations, declarations.parse
        self.soundness = Soundness(self.parse)
        self.layouts = Layouts(self.soundness)
        self.markers = Markers(self.parse)
        self.finder = RuleFinder(declarations, self.soundness, probed)
        self._jobs: deque[tuple[FunctionBody, Callable[[], None]]] = deque()
        self._functions: dict[Node, Function] = {}
        self._numbers: dict[Node, Const] = {}
        self._dispatchers: dict[Type, Function] = {}
        self._buffers: dict[Node, Buffer] = {}
        self._initializers: dict[Buffer, tuple[Region, Span | None]] = {}
        self._dynamic_shared: Buffer | None = None
        self._kernels: dict[Node, tuple[Entry, list[Node]]] = {}  # and the variables that each uses
        self.on_host = False
        self.is_program = False  # it has needed the run (csrc/host_ad) so far

    def _another(self, declarations: Declarations) -> Translation:
        other = Translation(declarations, self.finder.probed, self._device)
        other.finder.wanted = self.finder.wanted
        return other

    def entry(self, function: Node, name: str) -> Entry:
        function = function.definition or function
        self.on_host, known_to_be_program = kind_of(function) == "host", self.is_program
        try:
            self.soundness.require(function)
            entered = self._entered_by(function)
            signature = self._signature(entered, name)
            inner = self.function(entered, None)
        except SourceError as error:
            raise _placed(error, self.parse.span(function)) from None
        self._drain()
        if self.is_program and not known_to_be_program:  # a program's `memcpy` is lowered differently
            again = self._another(self.declarations)
            again.is_program = True
            return again.entry(function, name)
        result, types = entered.type.result, [type for _, type, _ in _parameters_of(entered)]
        slots = [
            Passed(*parameter, type.is_aggregate) for parameter, type in zip(signature.parameters, types, strict=True)
        ]
        returned = signature.result and Passed("", signature.result, result.is_aggregate or result.is_reference)
        outer = flattened(inner, slots, returned, [_argument(leaf) for leaf in signature.leaves()])
        outer.name, outer.span = function.name, self.parse.span(function)
        settable = self._settable()
        signature = signature._replace(variables=tuple(self.describe_variable(node) for node in settable))
        if self.is_program:
            return HostEntry(signature, outer, list(settable.values()), [entry for entry, _ in self._kernels.values()])
        return Entry(signature, outer, list(settable.values()))

    def _entered_by(self, function: Node) -> Node:
        """Itself, unless it takes vectors. Their entry is a probe, which the next parse has."""
        text, finder = entry_taking_arrays(function), self.finder
        if text is None:
            return function
        if text not in finder.probed:
            finder.wanted[text] = "__rg_entry_with_arrays"
        if (entry := self.declarations.probes.get(finder.probed.get(text, ""))) is None:
            raise refusal(f"the types of the parameters of '{function.name}' cannot be named outside it")
        return entry

    def _settable(self) -> dict[Node, Buffer]:
        return {node: buffer for node, buffer in self._buffers.items() if buffer.space is Space.GLOBAL}

    def launched(self, kernel: Node, caller: Span | None) -> tuple[int, list[Buffer]]:
        """A kernel's number, and the variables to pass it."""
        kernel, self.is_program = kernel.definition or kernel, True
        if kernel not in self._kernels:
            self._kernels[kernel] = self._lower_kernel(kernel)
        return list(self._kernels).index(kernel), [self.buffer(node, caller) for node in self._kernels[kernel][1]]

    def _lower_kernel(self, kernel: Node) -> tuple[Entry, list[Node]]:
        arguments = ", ".join(text or "_" for text in kernel.template_arguments) if kernel.template else ""
        name = f"{kernel.qualified_name}<{arguments}>" if arguments else kernel.qualified_name
        own = self._another(self._device() if self._device else self.declarations)
        on_device = own.declarations.same_kernel(kernel) if self._device else kernel
        if on_device is None:
            raise refusal(
                f"the kernel '{kernel.display_name}' is not there when __CUDA_ARCH__ is defined",
                "Neither a kernel's parameters nor a template's launch may depend on that macro.",
            )
        entry = own.entry(on_device, name)
        variables = [self.declarations.variables.get(node.qualified_name) for node in own._settable()]
        found = [node for node in variables if node]
        seen_here = self._signature(kernel, name).parameters, [self.layouts.describe(node.type) for node in found]
        if seen_here != (entry.signature.parameters, [variable.type for variable in entry.signature.variables]):
            raise refusal(f"the parameters of '{name}', or the variables that it uses, depend on __CUDA_ARCH__")
        return entry, found

    def _signature(self, function: Node, name: str) -> Signature:
        parameters = []
        for own, type, restrict in _parameters_of(function):
            if type.referent.is_record and type.referent.declaration.qualified_name in VECTORS:
                raise refusal(f"'{own}' is a vector, which only a plain host function can take", "Take a pointer.")
            ctype = self.layouts.describe(type)
            parameters.append(
                Parameter(own, ctype._replace(restrict=restrict) if isinstance(ctype, PointerType) else ctype)
            )
        if sum(count_leaves(parameter.type) for parameter in parameters) > MAX_PARAMETER_LEAVES:
            raise refusal(f"the parameters hold more than {MAX_PARAMETER_LEAVES} scalars", "Pass a pointer.")
        result = None if function.type.result.is_void else self.layouts.describe(function.type.result.referent)
        if isinstance(result, PointerType):
            raise refusal(f"'{function.name}' returns a pointer, which Python cannot take")
        return Signature(name, kind_of(function), tuple(parameters), result)

    def describe_variable(self, variable: Node) -> VariableInfo:
        buffer = self.buffer(variable, self.parse.span(variable))
        self._drain()
        ctype = self.layouts.describe(variable.type)
        contents, on_host = self._contents(buffer), not is_settable(variable)
        return VariableInfo(variable.qualified_name, ctype, contents, on_host, buffer.is_constant)

    # Functions

    def function(self, declaration: Node, caller: Span | None) -> Function:
        declaration = declaration.definition or declaration
        if declaration not in self._functions:
            self.soundness.require(declaration)
            self.soundness.require(declaration.first_declaration)  # it has the default arguments
            inner = outer = self._functions[declaration] = self._declare(declaration)
            pullback, pushforward = (self.finder.find(declaration, kind) for kind in (PullbackRule, PushforwardRule))
            if pullback or pushforward or (self.markers.on(declaration) and _gives_a_value(declaration)):
                inner = self._declare(declaration)
                adapter = Adapter(self.layouts, declaration, inner, outer)
                if pullback:
                    adapter.attach_pullback(self.function(pullback, caller), pullback.type)
                if pushforward:
                    adapter.attach_pushforward(self.function(pushforward, caller), pushforward.type)
                if not (pullback or pushforward):
                    adapter.attach_zeros()
            self._define(declaration, inner, caller)
        return self._functions[declaration]

    def _declare(self, declaration: Node) -> Function:
        body = empty_body(declaration.type, has_this(declaration))
        function = Function(declaration.name, body, self.parse.span(declaration))
        function.advice = PullbackRule(declaration).advice() if function.span else ""
        return function

    def _define(self, declaration: Node, function: Function, caller: Span | None) -> None:
        if declaration.definition:
            body = FunctionBody(self, function.body, caller)
            body.advice = function.advice
            self._jobs.append((body, partial(body.define, declaration)))
        elif declaration.annotation == "library":
            apply = Apply(declaration.name, function.body.params, function.body.yields[0].type)
            function.body.ops, function.body.yields = [apply], [apply.result]
        elif declaration.template and declaration.template.definition and self.parse.errors:
            self.soundness.require(declaration.template.definition)
            raise self.soundness.explain(self.soundness.nearest_error(declaration.extent[1]))
        elif self.parse.is_ours(declaration.first_declaration):
            reason = declaration.annotation or "it needs the CUDA runtime or the host's library"
            raise refusal(f"'{declaration.name}' is not supported: {reason}")
        elif self.on_host and (external := host_calls.external(self.layouts, declaration, function.body)):
            external.advice, self.is_program = function.advice, True
            function.body.ops, function.body.yields = [external], list(external.results)
        else:
            raise refusal(
                f"'{declaration.name}' is declared but has no body here",
                f"Define `{declaration.written_result} {declaration.display_name}` in this file, or include the file "
                f"that does. If that body cannot be differentiated, add its derivative too.\n{function.advice}".strip(),
            )

    def _drain(self) -> None:
        while self._jobs:
            body, lower = self._jobs.popleft()
            try:
                lower()
            except SourceError as error:
                raise _placed(error, body.here) from None
        for signature, dispatcher in self._dispatchers.items():
            self._dispatch(signature, dispatcher.body)
        for buffer in list(self._initializers):
            self._contents(buffer)

    # Pointers to functions

    def number_of(self, function: Node, caller: Span | None) -> Const:
        function = function.definition or function
        if kind_of(function) == "kernel":
            raise refusal(f"a pointer to the kernel '{function.name}' is not supported", "Launch it by its name.")
        self.function(function, caller)
        return self._numbers.setdefault(function, const(U64, len(self._numbers) + 1))

    def dispatcher(self, signature: Type) -> Function:
        """Takes a function's arguments and then its number, and calls it."""
        if signature not in self._dispatchers:
            body = empty_body(signature, has_this=False)
            body.params.append(Value(U64))
            self._dispatchers[signature] = Function("call", body)
        return self._dispatchers[signature]

    def _dispatch(self, signature: Type, body: Region) -> None:
        body.ops = []
        b = MemoryBuilder(body)
        *arguments, number = body.params
        cells = [b.cell("", const(value.type, 0)) for value in body.yields]
        for function, its_number in self._numbers.items():
            if (function.type.result, function.type.parameters) == (signature.result, signature.parameters):
                with b.when(b.apply("eq", number, its_number)):
                    for cell, result in zip(cells, b.call(self._functions[function], arguments), strict=True):
                        b.store(cell, result)
        body.yields = [b.load(cell, value.type) for cell, value in zip(cells, body.yields, strict=True)]

    # Static variables

    def constant(self, variable: Node) -> Const | None:
        type = variable.type
        if not type.const or type.volatile or type.scalar is None or type.is_pointer:
            return None
        variable = variable if variable.initializer else variable.definition or variable
        self.soundness.require(variable)
        number = variable.evaluate() if variable.initializer else None
        return None if number is None else const(scalar_of(type), number)

    def buffer(self, variable: Node, user: Span | None) -> Buffer:
        variable = variable if variable.initializer else variable.definition or variable
        if not variable.definition and variable.first_declaration.type is variable.type:
            variable = variable.first_declaration  # to nvcc, `extern __shared__ float a[8]` is one static array
        if variable not in self._buffers:
            self.soundness.require(variable)
            self._buffers[variable] = (
                self._shared(variable) if variable.child(Kind.SHARED) else self._static(variable, user)
            )
        return self._buffers[variable]

    def _shared(self, variable: Node) -> Buffer:
        type = variable.type
        if type.kind != TypeKind.OPEN_ARRAY:
            return new_buffer(variable.name, Space.SHARED, self.layouts.of(type), requested_alignment(variable))
        element = sole_scalar(self.layouts.of(type.pointee))
        if self._dynamic_shared is None:
            self._dynamic_shared = Buffer(variable.name, Space.SHARED, element, alignment=_DYNAMIC_SHARED_ALIGNMENT)
        elif self._dynamic_shared.element is not element:
            self._dynamic_shared.element = None
        return self._dynamic_shared

    def _static(self, variable: Node, user: Span | None) -> Buffer:
        is_table = variable.type.const and variable.initializer is not None
        if not is_table and self.on_host and is_host_global(variable):
            self.is_program = True
        elif not is_table and not (is_settable(variable) and variable.qualified_name in self.declarations.variables):
            raise refusal(
                f"the static variable '{variable.name}' is not supported",
                "Make it const, or define it outside any function: for a kernel, as __device__ or __constant__.",
            )
        ctype = self.layouts.of(variable.type)
        buffer = new_buffer(
            variable.name, Space.TABLE if is_table else Space.GLOBAL, ctype, requested_alignment(variable)
        )
        buffer.is_constant = variable.child(Kind.CONSTANT) is not None
        region = Region([Value(POINTER)])
        self._initializers[buffer] = region, self.parse.span(variable) or user
        if initializer := variable.initializer:
            body = FunctionBody(self, region, None)
            body.at(variable)
            self._jobs.append((body, partial(body.initialize_static, variable.type, initializer)))
        return buffer

    def _contents(self, buffer: Buffer) -> bytes:
        if buffer in self._initializers:
            region, span = self._initializers.pop(buffer)
            try:
                buffer.contents = Interpreter(self._contents).initial_bytes(region, buffer.size or 0)
            except SourceError as error:
                raise _placed(error, span) from None
        return buffer.contents


def _gives_a_value(function: Node) -> bool:
    result = function.type.result
    return function.kind not in (Kind.CONSTRUCTOR, Kind.DESTRUCTOR) and not (result.is_pointer or result.is_reference)


def _placed(error: SourceError, span: Span | None) -> SourceError:
    return error if error.span else SourceError(span, error.cause, error.advice)


def _argument(leaf: Leaf) -> Value:
    if isinstance(leaf.type, PointerType):
        return Buffer(leaf.path, Space.GLOBAL, sole_scalar(leaf.type.pointee), restrict=leaf.type.restrict)
    return Value(held_as(leaf), leaf.path)

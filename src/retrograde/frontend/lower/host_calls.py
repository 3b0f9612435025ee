"""Lowers what only host code does: launches, the heap, and the calls that our headers build CUDA's runtime from."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

from retrograde.frontend.clang.cxx_types import Type
from retrograde.frontend.clang.declarations import kind_of
from retrograde.frontend.clang.kinds import Kind
from retrograde.frontend.clang.layout import Layouts, destructors_of, refusal, scalar_of
from retrograde.frontend.clang.tree import Node
from retrograde.frontend.lower.frame import Frame, Lvalue
from retrograde.frontend.lower.intrinsics import format_arguments
from retrograde.frontend.lower.lifetimes import destroy
from retrograde.frontend.lower.objects import default_initialize, scalars_of_arguments
from retrograde.ir.core import Region, Value, const
from retrograde.ir.hosts import External, KernelLaunch
from retrograde.ir.types import I32, I64, POINTER, U64, PointerType

# By the name that our headers declare: the method of `Run`, and the statement.
_SERVICES = {
    "malloc": ("allocate", "{r0} = run.allocate({0}, Space::host);"),
    "calloc": ("allocate", "{r0} = run.allocate({0} * {1}, Space::host);"),
    "__rg_allocate_on_device": ("allocate_on_device", "{r0} = run.allocate({0}, Space::device);"),
    "__rg_allocate_managed": ("allocate_on_device", "{r0} = run.allocate({0}, Space::both);"),
    "__rg_size_of": ("size_of", "{r0} = run.size_of({0});"),
    "free": ("release", "run.release({0});"),
    "__rg_copy": ("copy", "run.copy({0}, {1}, {2});"),
    "__rg_fill": ("fill", "run.fill({0}, {1}, {2});"),
    "__rg_on_device": ("on_device", "(void){0};"),
    "__rg_milliseconds": ("milliseconds", "{r0} = run.milliseconds();"),
    "__rg_event_time": ("event_time", "{r0} = run.milliseconds();"),
    "__rg_events_are_timed": ("events_are_timed", ""),
    "__rg_processors": ("processors", "{r0} = run.processors;"),
    "__rg_fail": ("fail", "run.fail((const char*){0});"),
    "exit": ("fail", 'run.fail("this calls exit");'),
    "abort": ("fail", 'run.fail("this calls abort");'),
    "time": ("time", "{r0} = run.seconds();"),
    "rand": ("rand", "{r0} = run.random();"),
    "srand": ("srand", "run.seed({0});"),
}
_TAKE_A_KERNEL = ("cudaFuncSetAttribute", "cudaFuncSetCacheConfig")  # hints, which the back ends give themselves
_CONFIGURE_A_LAUNCH = ("cudaConfigureCall", "__cudaPushCallConfiguration")
_BULK = {"memcpy": "__rg_copy", "memmove": "__rg_copy", "memset": "__rg_fill"}
_LIFETIMES = ("__rg_construct", "__rg_destroy")
_LONGEST_OBJECT = 64  # bytes that `memcpy` moves a scalar at a time, so that local variables stay values


def covers(f: Frame, function: Node, node: Node) -> bool:
    if not f.program.on_host or not f.parse.is_ours(function.first_declaration):
        return False
    if function.name in ("memcpy", "memset"):
        size = node.arguments[2].bare
        return f.program.is_program and not (size.kind == Kind.SIZEOF and (size.evaluate() or 0) <= _LONGEST_OBJECT)
    return function.name in (*_SERVICES, *_TAKE_A_KERNEL, *_BULK, *_LIFETIMES, "fprintf")


def lower(f: Frame, function: Node, node: Node) -> Value | None:
    if function.name in _TAKE_A_KERNEL:
        return const(scalar_of(node.type), 0)
    if function.name in _LIFETIMES:
        pointer, *initializer = node.arguments
        element = Lvalue(f.value(pointer), pointer.type.pointee)
        f.initialize(element, initializer[0]) if initializer else destroy(f, element)
        return None
    if function.name == "fprintf":
        parts, operands = format_arguments(f, node.arguments)
        f.at(node)
        return f.serve("print", f"{{r0}} = run.print({', '.join(parts)});", operands, I32)
    arguments = [f.value(argument) for argument in node.arguments]
    f.at(node)
    if function.name in _BULK:
        f.serve(*_SERVICES[_BULK[function.name]], arguments)
        return arguments[0]
    return f.serve(*_SERVICES[function.name], arguments, node.type.scalar)


def launch(f: Frame, kernel: Node, node: Node) -> None:
    if not f.program.on_host:
        raise refusal(f"this launches the kernel '{kernel.name}' from the device", "Launch it from a host function.")
    calls = (operand.bare for operand in node.operands[1:] if operand.bare.kind == Kind.CALL)
    configuration = next(call for call in calls if call.name in _CONFIGURE_A_LAUNCH)
    assert configuration.referenced
    grid, block, (shared,), _ = scalars_of_arguments(f, configuration.referenced, configuration)
    operands = [*grid, *block, f.b.cast(shared, I64), *chain(*scalars_of_arguments(f, kernel, node))]
    f.at(node)
    number, variables = f.program.launched(kernel, f.here)
    f.b.add(KernelLaunch(number, [*operands, *variables]))


def external(layouts: Layouts, function: Node, body: Region) -> External | None:
    """The call of a function that has no body here, if the run can see all that it is given and gives."""
    signature, arrays = function.type, {}
    types = [signature.result, *signature.parameters]
    if function.kind != Kind.FUNCTION or function.template or kind_of(function) != "host":
        return None
    if any(type.is_aggregate or type.referent.is_function or _leads_on(type) for type in types):
        return None
    if signature.result.scalar is POINTER and not _is_handle(signature.result):
        return None
    for at, type in enumerate(signature.parameters):
        if type.scalar is POINTER and not _is_handle(type):
            pointee = None if type.pointee.is_void else layouts.of(type.pointee)
            arrays[at] = PointerType(pointee, type.pointee.innermost.const)
    return External(function.name, function.symbol, body.params, [value.type for value in body.yields], arrays)


def _is_handle(pointer: Type) -> bool:
    return pointer.pointee.is_record and pointer.pointee.size < 0


def _leads_on(type: Type, within: bool = False) -> bool:
    """Whether it reaches memory through a second pointer, or code through any."""
    type = type.innermost
    if type.is_pointer or type.is_reference:
        return not _is_handle(type) and (within or type.pointee.is_function or _leads_on(type.pointee, True))
    return any(_leads_on(part, within) for part in type.parts)


def is_placement_new(node: Node) -> bool:
    """Whether it is `new (address) T`, which allocates nothing. The operand of `new void*(p)` is no such address."""
    if node.kind != Kind.NEW or not node.operands:
        return False
    first = node.operands[0].type
    return first.is_pointer and first.pointee.is_void and (len(node.operands) > 1 or not node.type.pointee.is_pointer)


def _new(f: Frame, node: Node) -> Value:
    """libclang shows the numbers within the type, then an array's length, then the initialiser."""
    element, operands = node.type.pointee, list(node.operands)
    placement = operands.pop(0) if is_placement_new(node) else None
    initializer = operands.pop() if operands and _initializes(f, node, operands[-1]) else None
    is_array = bool(operands) and operands[-1].type.scalar is U64
    if placement:
        if is_array or any(operand.type.is_pointer for operand in operands):
            raise refusal("this placement 'new' is not supported", "Assign to the object.")
        target = Lvalue(f.value(placement), element)
        if initializer:
            f.initialize(target, initializer)
        return target.address
    count = f.value(operands[-1]) if is_array else const(U64, 1)
    f.at(node)
    f.layouts.of(element)
    if is_array and destructors_of(element):
        raise refusal(f"'new[]' of '{element}', which has a destructor, is not supported", "Use a std::vector.")
    address = f.serve(*_SERVICES["malloc"], [f.b.apply("mul", count, element.size)], POINTER)
    assert address
    if initializer and not is_array:
        f.initialize(Lvalue(address, element), initializer)
    elif is_array and element.innermost.is_record:
        with f.b.count(count) as index:
            default_initialize(f, Lvalue(f.b.element(address, index, element.size), element))
    if initializer and is_array and initializer.kind == Kind.BRACES:
        for at, item in enumerate(initializer.operands):
            f.initialize(Lvalue(f.b.offset(address, at * element.size), element), item)
    return address


def _initializes(f: Frame, new: Node, last: Node) -> bool:
    if last.type.scalar is not U64 or last.kind == Kind.BRACES:
        return last.kind == Kind.BRACES or last.type.is_array or last.type.plain is new.type.pointee.plain
    return new.type.pointee.scalar is U64 and not f.parse.text(new).endswith("]")


def _delete(f: Frame, node: Node) -> None:
    operand = node.operands[0]
    address = f.value(operand)
    f.at(node)
    if destructors_of(operand.type.pointee):
        with f.b.when(f.b.apply("ne", address, const(POINTER, 0))):
            destroy(f, Lvalue(address, operand.type.pointee))
    f.serve(*_SERVICES["free"], [address])


def _throw(f: Frame, node: Node) -> None:
    """Nothing can catch it, so it ends the run."""
    texts = [inner.name[1:-1] for inner in node.walk() if inner.kind == Kind.STRING and inner.name.startswith('"')]
    cause = ": ".join(["this throws an exception", *texts[:1]]).replace("{", "{{").replace("}", "}}")
    f.serve("fail", f'run.fail("{cause}");', [])


KEYWORDS: dict[int, Callable[[Frame, Node], Value | None]] = {Kind.NEW: _new, Kind.DELETE: _delete, Kind.THROW: _throw}

"""Values, regions, functions, and what all operations share."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from enum import Enum
from typing import Any, ClassVar, Self, TypeVar
from weakref import WeakValueDictionary

from retrograde.errors import Span
from retrograde.ir.numbers import Number, convert
from retrograde.ir.types import BOOL, POINTER, CType, Scalar, Signature

_serials = itertools.count()


class Value:
    """A scalar or pointer that is defined once: by `op`, or as a parameter of a region."""

    def __init__(self, type: Scalar, name: str = "") -> None:
        self.type = type
        self.name = name  # the user's name for it, if any
        self.op: Op | None = None
        self.serial = next(_serials)  # orders values the same way on every run

    def fresh(self) -> Self:
        """A new value like this one."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.op, twin.serial = None, next(_serials)
        return twin

    def __repr__(self) -> str:
        return f"%{self.name or self.serial}"


class Const(Value):
    """A literal. Make one with `const`, so that equal literals are the same object."""

    def __init__(self, type: Scalar, value: Number) -> None:
        super().__init__(type)
        self.value = value

    def __repr__(self) -> str:
        return f"{self.value}:{self.type!r}"

    def __reduce__(self) -> tuple[object, ...]:
        return const, (self.type, self.value)


_constants: WeakValueDictionary[tuple[Scalar, object], Const] = WeakValueDictionary()


def const(type: Scalar, value: Number) -> Const:
    """`value`, wrapped or rounded to `type`. The null pointer is `const(POINTER, 0)`."""
    return _whole(type, value) if isinstance(value, int) else _literal(type, value)


def _literal(type: Scalar, value: Number) -> Const:
    value = convert(value, type)
    key = (type, (value.hex(), math.copysign(1, value)) if isinstance(value, float) else value)
    return _constants.get(key) or _constants.setdefault(key, Const(type, value))


_whole = functools.lru_cache(maxsize=1024)(_literal)  # not for floats, where 0.0 == -0.0
TRUE, FALSE, NULL = const(BOOL, True), const(BOOL, False), const(POINTER, 0)


class Space(Enum):
    LOCAL = "local"  # one thread's
    SHARED = "shared"  # one block's
    GLOBAL = "global"  # the caller's arrays, the module's settable variables, and scratch
    TABLE = "table"  # a `const` or `constexpr` object whose bytes are known


class Buffer(Value):
    """A pointer to the start of a piece of memory.

    A function's parameter, the result of an `Alloc`, or, as the front end gives it, free-standing like a literal:
    a `__shared__` array, a table, or a module's variable. All `extern __shared__` arrays are one buffer of no size.
    """

    takes_any_writer = False  # of threads that store to one element at once, it does not matter whose value stays
    is_constant = False  # declared `__constant__`
    same_memory_as: Buffer | None = None  # in the source, which uses that only after this one or beside it

    def __init__(
        self,
        name: str,
        space: Space,
        element: Scalar | None,
        size: int | None = None,
        *,
        alignment: int = 1,
        restrict: bool = False,
        contents: bytes = b"",
        labels: dict[int, str] | None = None,
    ) -> None:
        super().__init__(POINTER, name)
        self.space = space
        self.element = element  # the declared type of all its scalars; None if they are mixed or unknown
        self.record: CType | None = None  # of an argument whose scalars are mixed: its elements' type
        self.layout: CType | None = None  # of a local or shared object: its declared type
        self.untyped = False  # of an argument: callers pass it arrays of any type
        self.size = size  # in bytes, where known when compiling
        self.alignment = alignment
        self.restrict = restrict
        self.contents = contents  # of a table
        self.labels = labels or {}  # names for a local struct's scalars, by byte offset


class AdjointOf(Buffer):
    """The adjoint of `primal`, as a custom derivative names it before the reverse transform has chosen one."""

    def __init__(self, primal: Buffer) -> None:
        super().__init__(f"d_{primal.name}", primal.space, primal.element, primal.size)
        self.primal = primal


class Tape(Buffer):
    """Where each thread saves one forward value for the backward pass, by the iteration of the loop that made it."""

    def __init__(self, value: Value, group: int) -> None:
        super().__init__(f"{value.name or 'value'}_saved", Space.LOCAL, value.type, alignment=value.type.size)
        self.group = group  # how many neighbouring threads save the same


class Region:
    """Operations in order. They may use the values of the regions around them."""

    def __init__(self, params: Iterable[Value] = (), ops: Iterable[Op] = (), yields: Iterable[Value] = ()) -> None:
        self.params, self.ops, self.yields = list(params), list(ops), list(yields)

    def walk(self) -> list[Op]:
        """Every operation within, each before those that it contains."""
        return _collect(self.ops, [])

    def find(self, kind: type[AnyOp]) -> list[AnyOp]:
        return [op for op in self.walk() if isinstance(op, kind)]


def _collect(ops: list[Op], found: list[Op]) -> list[Op]:
    for op in ops:
        found.append(op)
        if op.regions:
            for region in op.regions:
                _collect(region.ops, found)
    return found


class Op:
    """An operation. Subclasses name its operands and declare its effects."""

    reads = False  # the memory at operand 0
    writes = False
    collective: ClassVar[bool] = False  # other threads must take part

    def __init__(
        self, operands: Iterable[Value] = (), results: Iterable[Scalar | Value] = (), regions: Iterable[Region] = ()
    ) -> None:
        self.operands = list(operands)
        self.results: list[Value] = []
        self.regions = list(regions)
        self.span: Span | None = None
        for result in results:
            self.add_result(result)

    def add_result(self, result: Scalar | Value, name: str = "") -> Value:
        value = result if isinstance(result, Value) else Value(result, name)
        value.op = self
        self.results.append(value)
        return value

    @property
    def result(self) -> Value:
        return self.results[0]

    def walk(self) -> list[Op]:
        return _collect([self], []) if self.regions else [self]

    def clone(self, mapping: dict[Value, Value]) -> Self:
        """A deep copy that uses `mapping`'s values. What it defines is added to `mapping`."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin.operands = [_mapped(value, mapping) for value in self.operands]
        twin.regions = [clone_region(region, mapping) for region in self.regions]
        twin.results = []
        for result in self.results:
            mapping[result] = twin.add_result(result.fresh())
        return twin


AnyOp = TypeVar("AnyOp", bound=Op)


def _mapped(value: Value, mapping: dict[Value, Value]) -> Value:
    if isinstance(value, AdjointOf) and value not in mapping:
        primal = mapping.get(value.primal)
        if isinstance(primal, Buffer):
            mapping[value] = AdjointOf(primal)
    return mapping.get(value, value)


def clone_region(region: Region, mapping: dict[Value, Value]) -> Region:
    params = [param.fresh() for param in region.params]
    mapping.update(zip(region.params, params, strict=True))
    ops = [op.clone(mapping) for op in region.ops]
    return Region(params, ops, [mapping.get(value, value) for value in region.yields])


def substitute(region: Region, mapping: dict[Value, Value]) -> None:
    """Replace, in place, each use within `region`."""
    for inner in regions_in(region):
        inner.yields = [mapping.get(value, value) for value in inner.yields]
        for op in inner.ops:
            op.operands = [_mapped(value, mapping) for value in op.operands]


def remove(region: Region, ops: Container[Op]) -> None:
    for inner in regions_in(region):
        inner.ops = [op for op in inner.ops if op not in ops]


def replace(within: Region, old: Op, new: Iterable[Op]) -> None:
    ops = region_of(old, within).ops
    ops[ops.index(old) : ops.index(old) + 1] = new


def regions_in(region: Region) -> list[Region]:
    """`region` and all regions within it, outermost first."""
    return [region, *[inner for op in region.walk() if op.regions for inner in op.regions]]


def region_of(op: Op, within: Region) -> Region:
    return next(region for region in regions_in(within) if op in region.ops)


def defined_in(ops: Sequence[Op]) -> set[Value]:
    values: set[Value] = set()
    for op in Region(ops=ops).walk():
        values.update(op.results)
        for region in op.regions:
            values.update(region.params)
    return values


def used_in(ops: Sequence[Op]) -> list[Value]:
    """Each value that `ops` use, once, in order of first use."""
    values: list[Value] = []
    for op in Region(ops=ops).walk():
        values += op.operands
        for region in op.regions:
            values += region.yields
    return list(dict.fromkeys(values))


def free_in(ops: Sequence[Op]) -> list[Value]:
    """What `ops` take from outside, literals apart."""
    defined = defined_in(ops)
    return [value for value in used_in(ops) if value not in defined and not isinstance(value, Const)]


class Function:
    """A function: `body` takes its parameters and yields its results.

    `pullback`, a custom derivative, takes the same parameters and then an adjoint for each floating-point result,
    and yields an adjoint for each floating-point parameter. It reaches pointers' adjoints through `Shadow`.
    `pushforward` takes the same parameters and then a tangent for each floating-point one, does all that the function
    does, and yields its results and then a tangent for each floating-point one. `Shadow` gives pointers' tangents.
    """

    def __init__(self, name: str, body: Region, span: Span | None = None) -> None:
        self.name, self.body, self.span = name, body, span
        self.pullback: Function | None = None
        self.pushforward: Function | None = None
        self.advice = ""  # the custom derivative to write, should something in the body have none


class Entry:
    """What the front end gives for the function that the user chose.

    `function` takes `signature.leaves()`, with a global `Buffer` for each pointer, and yields its result's leaves.
    `variables` has the free-standing buffer of each of `signature.variables`.
    """

    def __init__(self, signature: Signature, function: Function, variables: Sequence[Buffer] = ()) -> None:
        self.signature, self.function, self.variables = signature, function, list(variables)
        self.in_forward_mode = False
        # Applied in turn to the normalised launch, which they give the parameters that only the signature has.
        self.rewrites: list[Callable[[Any], None]] = []
        self.held: dict[int, Scalar] = {}  # the floats that some arguments point to, whatever they are declared as

"""Matches a flattened call with the kernel's parameters: which function it means, and what its results are."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from retrograde.api.gradient import Gradient, checked_options
from retrograde.dispatch.adjoints import data_pointer
from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.instances import Instance
from retrograde.dispatch.untyped import typed_by_arguments
from retrograde.dispatch.variables import lay_out
from retrograde.errors import ArgumentError
from retrograde.frameworks.batched import alignments
from retrograde.frameworks.interface import Flat, Interface
from retrograde.frameworks.parameters import with_variables
from retrograde.host_ad.programs import HostProgram
from retrograde.host_ad.recording import Cost
from retrograde.ir.types import CType, PointerType, Scalar, StructType, leaves, size_of, sole_scalar
from retrograde.plan.request import Request
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import ITEM_SIZES, Array, Shape
from retrograde.runtime.device import CPU
from retrograde.runtime.memo import Memo, unlocked_cached_property

if TYPE_CHECKING:
    from retrograde.frameworks.tangents import Tangent

# A backward pass takes its residuals among its seeds, under these indices.
VARIABLES, TICKET = -1, -2
TICKET_BYTES = 32

Backward = Callable[[Any, dict[str, Any]], Any]


def checked_settings(settings: Mapping[str, Any]) -> tuple[Request, int | None]:
    """An `Execution`'s options and limit, from the keywords that operators share with `rg.gradient`."""
    limit = settings["scratch_limit"]
    return checked_options(settings["deterministic"], limit, settings["tune"]), limit


def output_code(index: int) -> int:
    """The index under which a backward pass takes a result's value."""
    return TICKET - 1 - index


def parameter_at(function: Instantiation, position: int) -> str:
    return [name for name, ctype in function.signature.parameters for _ in leaves(ctype)][position]


def undeclared_output(function: Instantiation, position: int) -> ArgumentError:
    path = function.labels[position]
    name = path.removesuffix(".data") if path.endswith(".data") and f"{path[:-4]}sizes[0]" in function.labels else path
    return ArgumentError(
        f"{function.signature.name} writes to '{name}', which is not among the outputs. Give outputs['{name}'] "
        'a function for its shape, or "inout" to get an updated copy'
    )


def _paths(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The way to each array in an input."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths(item, (*path, key))
    elif isinstance(value, Array):
        yield path


def _output_dtype(name: str, ctype: CType) -> str:
    pointer = data_pointer(ctype)
    if pointer is None or (scalar := sole_scalar(pointer.pointee)) is None:
        raise ArgumentError(f"'{name}' cannot be an output: that must be a pointer to numbers of one type")
    is_complex = isinstance(pointer.pointee, StructType) and pointer.pointee.kind == "complex"
    return f"complex{16 * scalar.size}" if is_complex else scalar.dtype


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


class Outline(NamedTuple):
    """All of a call that decides its `Form`. Plain data, so that a graph can name a derivative of it."""

    layout: str
    integers: int
    floats: int
    shapes: list[list[int]]  # of each array, or of an item of it, with 1 for any extent but 0
    dtypes: list[str]


class Execution:
    """One kernel or host function with its outputs chosen. It makes a `Form` for each kind of call."""

    def __init__(
        self,
        target: Callee,
        interface: Interface,
        options: Request,
        limit: int | None,
        is_tangent: bool = False,
        backward: Backward | None = None,
    ) -> None:
        if backward is not None and not callable(backward):
            raise ArgumentError(f"backward needs a function such as lambda a, seeds: gradients, got {backward!r:.80}")
        self.target, self.interface, self.is_tangent, self.backward = target, interface, is_tangent, backward
        self.options, self.limit = options, limit
        self.cost = Cost(0, 0)  # of a host function's last backward pass
        self._forms: dict[tuple[object, ...], Form] = {}
        self._derived: dict[str, Execution] = {}
        self.programs: dict[tuple[Instantiation, bool], HostProgram] = {}
        self.gradients: dict[tuple[Instantiation, frozenset[str], bool], Gradient] = {}
        self.memory: Memo[Any] = Memo(256)  # for the framework to remember calls in
        if target.fixed:
            self.outputs_of(target.fixed)

    def outputs_of(self, function: Instantiation) -> dict[int, str]:
        """The dtype of each output, by its position among the flattened arguments."""
        dtypes, position, signature = {}, 0, function.signature
        written = frozenset[int]() if signature.is_program else function.usage.written  # only a run shows its writes
        for name, ctype in signature.parameters:
            count = len([*leaves(ctype)])
            if name in self.interface.output_names:
                dtypes[position] = _output_dtype(name, ctype)
            elif others := written.intersection(range(position, position + count)):
                raise undeclared_output(function, min(others))
            position += count
        for at, variable in enumerate(signature.variables, position):
            if at in written:
                raise ArgumentError(f"{signature.name} writes to the variable '{variable.name}': make it an output")
        return dtypes

    def form(self, flat: Flat, dtypes: Sequence[str]) -> Form:
        key = (flat.layout, *dtypes, *[(0 in array.shape, len(array.shape)) for array in flat.arrays])
        if key not in self._forms:
            batched = flat.marks.get("batched", ())
            shapes = [[1 if n else 0 for n in array.shape[at in batched :]] for at, array in enumerate(flat.arrays)]
            self._forms[key] = Form(self, Outline(flat.layout, len(flat.integers), len(flat.floats), shapes, [*dtypes]))
        return self._forms[key]

    def derived(self, description: str) -> Execution:
        """One that takes variables as inputs, "with a,b", or a tangent's, "along" and its call's JSON."""
        if description not in self._derived:
            how, _, details = description.partition(" ")
            if how == "with":
                target = with_variables(self.target, details.split(","))
                interface = self.interface.like(target, self.interface.outputs)
                made = Execution(target, interface, self.options, self.limit, backward=self.backward)
            else:
                from retrograde.frameworks.tangents import tangent_execution

                moving, outline = json.loads(details)
                made = tangent_execution(Form(self, Outline(*outline)), moving)
            self._derived.setdefault(description, made)
        return self._derived[description]


class Form:
    """What calls with one layout and one set of dtypes share. It needs no sizes, which may be symbolic.

    A forward call has a result for each output that is not null. If the function has variables there is one more, a
    copy of their bytes, which a tangent's call takes as its last array. A host function's last result is its ticket.
    """

    def __init__(self, execution: Execution, outline: Outline) -> None:
        self.execution, interface, names = execution, execution.interface, execution.target.parameter_names
        self.outline, dtypes = outline, outline.dtypes
        self._tangents: dict[tuple[int, ...], Tangent] = {}
        self._fresh = [at for at, name in enumerate(names) if name in interface.shapes]
        arrays = [BorrowedArray(shape, dtype, CPU) for shape, dtype in zip(outline.shapes, dtypes, strict=True)]
        self._blank = blank = Flat(outline.layout, arrays, [1] * outline.integers, [1.0] * outline.floats)
        self.batched, self.needed = (tuple(blank.marks.get(mark, ())) for mark in ("batched", "needed"))
        self.function = execution.target.resolve(self.arguments(blank, arrays, lambda *_: None))
        signature, found = self.function.signature, execution.outputs_of(self.function)
        outputs = dict(zip(map(names.index, interface.output_names), found, strict=True))

        def output(at: int, shape: Shape) -> Array:
            return BorrowedArray(shape, found[outputs[at]], CPU)

        arguments, self.is_program = self.arguments(blank, arrays, output), signature.is_program
        if not self.is_program:
            self.function = typed_by_arguments(self.function, arguments)
        self.function.bind(arguments)  # refuses a float that is in the wrong place

        # A float binds as an array of one element does, and that shows its position among the flattened arguments.
        floats = [BorrowedArray((), "float64", CPU) for _ in blank.floats]
        arguments = self.arguments(Flat(blank.layout, arrays, blank.integers, floats), arrays, output)
        bound, flat = self.function.bind(arguments).arrays, signature.leaves()
        self.floats = [bound.index(one) for one in floats]

        # For each array: its position among the flattened arguments, unless it is an integer or complex scalar.
        self.places = [bound.index(array) if array in bound else None for array in arrays]
        types = [None if place is None else flat[place].type for place in self.places]
        self.pointers = [at for at, ctype in enumerate(types) if isinstance(ctype, PointerType) or at in self.batched]
        self.takes_variables = execution.is_tangent and bool(signature.variables)
        self.scalars = [index for index in range(len(arrays) - self.takes_variables) if index not in self.pointers]
        self.gradient_dtypes = [
            ctype.dtype if isinstance(ctype, Scalar) and at in self.scalars else dtypes[at]
            for at, ctype in enumerate(types)
        ]

        # For each output that is not null: its parameter's index, its position, and for "inout" its array's index.
        self.results = [at for at in outputs if arguments[at] is not None]
        self.positions = [outputs[at] for at in self.results]
        self.sources = [None if at in self._fresh else arrays.index(arguments[at]) for at in self.results]
        self.dtypes = [arguments[at].dtype for at in self.results]
        self.float_results = [index for index, dtype in enumerate(self.dtypes) if is_inexact(dtype)]
        offsets, self._variable_bytes = lay_out(signature.variables)
        self.variables = [(at, size_of(one.type)) for at, one in zip(offsets, signature.variables, strict=True)]

        # The results that a backward pass takes, by the indices under which it takes them.
        self.residuals = {output_code(at): at for at in range(len(self.results))} if execution.backward else {}
        for code, is_there in (VARIABLES, signature.variables), (TICKET, self.is_program):
            if is_there:
                self.residuals[code] = len(self.dtypes)
                self.dtypes.append("uint8")
        self.keeps_run = self.is_program and not execution.backward

    @unlocked_cached_property
    def paths(self) -> list[tuple[Any, ...]]:
        """For each array: the input that it belongs to, and the keys that lead to it there."""
        inputs = zip(self.execution.interface.input_names, self._blank.rebuild(self._blank.arrays)[0], strict=True)
        return [path for name, value in inputs for path in _paths(value, (name,))]

    def arguments(self, flat: Flat, arrays: Sequence[Array], output: Callable[[int, Shape], Array | None]) -> list[Any]:
        """The kernel's. `output` makes one from its index and shape."""
        inputs, shapes, _ = flat.rebuild(arrays)
        arguments = list(inputs)
        for at, shape in zip(self._fresh, shapes, strict=True):
            arguments.insert(at, None if shape is None else output(at, shape))
        return arguments

    def shapes(self, flat: Flat) -> list[Any]:
        """Of each result."""
        given = dict(zip(self._fresh, flat.rebuild(flat.arrays)[1], strict=True))
        batch = [flat.arrays[at].shape[0] for at in self.batched[:1]]
        pairs = zip(self.results, self.sources, strict=True)
        shapes = [(*batch, *given[at]) if source is None else flat.arrays[source].shape for at, source in pairs]
        sizes = {VARIABLES: self._variable_bytes, TICKET: TICKET_BYTES}
        return [*shapes, *((sizes[code],) for code in self.residuals if code in sizes)]

    def takes_batch(self, flat: Flat) -> bool:
        """Whether one launch can do this call's batch. Each item must be aligned as the kernel expects of an array."""
        function, dtypes = self.function, self.outline.dtypes
        if function.usage.signals:  # its blocks may count on being all that there are
            return False
        items = [(self.places[at], flat.arrays[at].shape, dtypes[at]) for at in self.batched]
        for position, shape, dtype in [*items, *zip(self.positions, self.shapes(flat), self.dtypes, strict=False)]:
            if position in function.pointers:
                unit, size = alignments(function).get(position), ITEM_SIZES.get(dtype, 1)
                if unit is None or (unit > size and math.prod(shape[1:]) * size % unit):
                    return False
            elif position is None or "float" not in dtype:
                return False
        return True

    def places_of(self, indices: Sequence[int]) -> list[int]:
        places = [place for index in indices if (place := self.places[index]) is not None]
        if len(places) < len(indices):
            raise ArgumentError("a complex or integer scalar has no gradient here: pass its parts as a tuple of floats")
        return places

    def tangent(self, moving: tuple[int, ...]) -> Tangent:
        from retrograde.frameworks.tangents import Tangent

        return self._tangents.get(moving) or self._tangents.setdefault(moving, Tangent(self, moving))

    def gradient(self, function: Instantiation, positions: Sequence[int], deterministic: bool = False) -> Gradient:
        """Of this form's function or of its batch, between the parameters at these positions."""
        execution, names = self.execution, frozenset(parameter_at(function, position) for position in positions)
        if (key := (function, names, deterministic)) not in execution.gradients:
            options = execution.options._replace(deterministic=True) if deterministic else execution.options
            execution.gradients[key] = Gradient(execution.target.fixed_as(function), names, options, execution.limit)
        return execution.gradients[key]

    def instance(
        self, function: Instantiation, seeded: Sequence[int], needed: Sequence[int], deterministic: bool = False
    ) -> Instance | None:
        """The gradient from these results to these arrays; None if the kernel writes none of those results."""
        places, outputs = self.places_of(needed), [self.positions[index] for index in seeded if index >= 0]
        if function.usage.written.isdisjoint(outputs):
            return None
        return self.gradient(function, (*outputs, *places), deterministic)._instance(function)

    def program(self, deterministic: bool) -> HostProgram:
        execution, key = self.execution, (self.function, deterministic)
        if key not in execution.programs:
            options = execution.options._replace(deterministic=True) if deterministic else execution.options
            limit = -1 if execution.limit is None else min(int(execution.limit), 1 << 62)
            execution.programs[key] = HostProgram(self.function, frozenset(), options.within(execution.limit), limit)
        return execution.programs[key]

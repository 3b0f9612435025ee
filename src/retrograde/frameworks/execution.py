"""Matches a flattened call with the kernel's parameters: which function it means, and what its results are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from retrograde.api.gradient import Gradient
from retrograde.dispatch.adjoints import data_pointer
from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.instances import Instance
from retrograde.dispatch.untyped import typed_by_arguments
from retrograde.dispatch.variables import lay_out
from retrograde.errors import ArgumentError
from retrograde.frameworks.interface import Flat, Interface
from retrograde.ir.types import CType, PointerType, Scalar, StructType, leaves, size_of, sole_scalar
from retrograde.plan.request import Request
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.views import Array, Shape
from retrograde.runtime.device import CPU
from retrograde.runtime.memo import Memo


def _output_dtype(name: str, ctype: CType) -> str:
    pointer = data_pointer(ctype)
    if pointer is None or (scalar := sole_scalar(pointer.pointee)) is None:
        raise ArgumentError(f"'{name}' cannot be an output: that must be a pointer to numbers of one type")
    is_complex = isinstance(pointer.pointee, StructType) and pointer.pointee.kind == "complex"
    return f"complex{16 * scalar.size}" if is_complex else scalar.dtype


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


class Execution:
    """One kernel with its outputs chosen. It makes a `Form` for each kind of call."""

    def __init__(
        self, target: Callee, interface: Interface, options: Request, limit: int | None, is_tangent: bool = False
    ) -> None:
        self.target, self.interface, self.is_tangent = target, interface, is_tangent
        self.options, self.limit = options, limit
        self._forms: dict[tuple[object, ...], Form] = {}
        self.memory: Memo[Any] = Memo(256)  # for the framework to remember calls in
        if target.fixed:
            self.outputs_of(target.fixed)

    def outputs_of(self, function: Instantiation) -> dict[int, str]:
        """The dtype of each output, by its position among the flattened arguments."""
        dtypes, position, written = {}, 0, function.usage.written
        signature = function.signature
        for name, ctype in signature.parameters:
            count = len([*leaves(ctype)])
            if name in self.interface.output_names:
                dtypes[position] = _output_dtype(name, ctype)
            elif not written.isdisjoint(range(position, position + count)):
                raise ArgumentError(
                    f"{signature.name} writes to '{name}', which is not among the outputs. Give outputs['{name}'] "
                    'a function for its shape, or "inout" to get an updated copy'
                )
            position += count
        for at, variable in enumerate(signature.variables, position):
            if at in written:
                raise ArgumentError(f"{signature.name} writes to the variable '{variable.name}': make it an output")
        return dtypes

    def form(self, flat: Flat, dtypes: Sequence[str]) -> Form:
        key = (flat.layout, *dtypes, *[0 in array.shape for array in flat.arrays])
        return self._forms.get(key) or self._forms.setdefault(key, Form(self, flat, dtypes))


class Form:
    """What calls with one layout and one set of dtypes share. It needs no sizes, which may be symbolic.

    A forward call has a result for each output that is not null. If the kernel has variables there is one more, a
    copy of their bytes, which the backward pass takes as its last seed, and a tangent's call as its last array.
    """

    def __init__(self, execution: Execution, flat: Flat, dtypes: Sequence[str]) -> None:
        self.execution, interface, names = execution, execution.interface, execution.target.parameter_names
        self.tangents: dict[tuple[int, ...], Any] = {}  # for the framework to remember each `Tangent` in
        self._instances: dict[frozenset[int], Instance] = {}
        self._fresh = [at for at, name in enumerate(names) if name in interface.shapes]
        shapes = [[1 if extent else 0 for extent in array.shape] for array in flat.arrays]
        arrays = [BorrowedArray(shape, dtype, CPU) for shape, dtype in zip(shapes, dtypes, strict=True)]
        blank = Flat(flat.layout, arrays, [1] * len(flat.integers), [1.0] * len(flat.floats))
        self.function = execution.target.resolve(self.arguments(blank, arrays, lambda *_: None))
        signature, found = self.function.signature, execution.outputs_of(self.function)
        outputs = dict(zip(map(names.index, interface.output_names), found, strict=True))

        def output(at: int, shape: Shape) -> Array:
            return BorrowedArray(shape, found[outputs[at]], CPU)

        arguments = self.arguments(blank, arrays, output)
        self.function = typed_by_arguments(self.function, arguments)
        self.function.bind(arguments)  # refuses a float that is in the wrong place

        # A float binds as an array of one element does, and that shows its position among the flattened arguments.
        floats = [BorrowedArray((), "float64", CPU) for _ in flat.floats]
        arguments = self.arguments(Flat(flat.layout, arrays, blank.integers, floats), arrays, output)
        bound, self._leaves = self.function.bind(arguments).arrays, signature.leaves()
        self.floats = [bound.index(one) for one in floats]

        # For each array: its position among the flattened arguments, unless it is an integer or complex scalar.
        self.places = [bound.index(array) if array in bound else None for array in arrays]
        types = [None if place is None else self._leaves[place].type for place in self.places]
        self.pointers = [index for index, ctype in enumerate(types) if isinstance(ctype, PointerType)]
        self.takes_variables = execution.is_tangent and bool(signature.variables)
        self.scalars = [index for index in range(len(arrays) - self.takes_variables) if index not in self.pointers]
        self.gradient_dtypes = [t.dtype if isinstance(t, Scalar) else own for t, own in zip(types, dtypes, strict=True)]

        # For each output that is not null: its parameter's index, its position, and for "inout" its array's index.
        self.results = [at for at in outputs if arguments[at] is not None]
        self.positions = [outputs[at] for at in self.results]
        self.sources = [None if at in self._fresh else arrays.index(arguments[at]) for at in self.results]
        self.dtypes = [arguments[at].dtype for at in self.results]
        if signature.variables:
            self.dtypes.append("uint8")
        offsets, self._variable_bytes = lay_out(signature.variables)
        self.variables = [(at, size_of(one.type)) for at, one in zip(offsets, signature.variables, strict=True)]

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
        pairs = zip(self.results, self.sources, strict=True)
        shapes = [given[at] if source is None else flat.arrays[source].shape for at, source in pairs]
        return [*shapes, (self._variable_bytes,)] if self.variables else shapes

    def places_of(self, indices: Sequence[int]) -> list[int]:
        places = [place for index in indices if (place := self.places[index]) is not None]
        if len(places) < len(indices):
            raise ArgumentError("a complex or integer scalar has no gradient here: pass its parts as a tuple of floats")
        return places

    def parameter_at(self, position: int) -> str:
        return self._leaves[position].path.replace("[", ".").partition(".")[0]

    def instance(self, seeded: Sequence[int], needed: Sequence[int]) -> Instance | None:
        """The gradient from these results to these arrays; None if the kernel writes none of those results."""
        places = self.places_of(needed)
        outputs = [self.positions[index] for index in seeded if index < len(self.results)]
        if self.function.usage.written.isdisjoint(outputs):
            return None
        key = frozenset((*outputs, *places))
        if key not in self._instances:
            execution, names = self.execution, frozenset(map(self.parameter_at, key))
            gradient = Gradient(execution.target, names, execution.options, execution.limit)
            self._instances[key] = gradient._instance(self.function)
        return self._instances[key]

"""A wrapper's launch, as a call of the kernel's differentiable operator.

The operator's kernel takes each tensor once, as an array of its own dtype, and an offset for each pointer into it:

    k(Params{x, x + n, y})   ->   k_flat(float* x, float* y, long offset) { k(Params{x, x + offset, y}); }
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from retrograde.dispatch.functions import Callee, Instantiation
from retrograde.dispatch.saving import FORMAT
from retrograde.errors import SourceError
from retrograde.frameworks.execution import Execution
from retrograde.frameworks.interface import Interface
from retrograde.frameworks.registration import is_tracked
from retrograde.frameworks.torch.autograd import apply
from retrograde.frameworks.torch.extension.devices import running
from retrograde.frameworks.torch.extension.tensors import DevicePointer, Storage, memory_of
from retrograde.frameworks.torch.operators import executions
from retrograde.ir.builder import Builder
from retrograde.ir.core import Buffer, Entry, Function, Region, Space, Value
from retrograde.ir.ops import Call, Offset
from retrograde.ir.types import I64, U8, Parameter, PointerType, Scalar, scalars_in, sole_scalar
from retrograde.runtime.arrays.torch import DTYPES, NAMES
from retrograde.runtime.arrays.views import SCALARS

if TYPE_CHECKING:
    from retrograde.frameworks.torch.extension.files import ExtensionFile


class Pattern(NamedTuple):
    """How a launch's pointers lie in its storages."""

    pointers: tuple[tuple[int, bool] | None, ...]  # for each, its storage and whether it has an offset; None if null
    dtypes: tuple[str, ...]  # of each storage
    variables: tuple[str, ...]  # those that the last storages hold


class _Launched(Instantiation):
    """A kernel by its symbol, as the instance that a wrapper launches may have no name in Python."""

    def __init__(self, file: ExtensionFile, probe: str, symbol: str, name: str) -> None:
        self.probe, self.symbol = probe, symbol
        super().__init__(file.library, name, ("launched", probe, symbol))

    def lower(self) -> Entry:
        from retrograde.frontend.wrappers.translation import lower_kernel

        return self.library.source.ask(lambda unit: lower_kernel(unit, self.probe, self.symbol, self.name))


class _Flattened(Instantiation):
    """Takes the storages, then the null pointers, the floats, the integers and the offsets."""

    def __init__(self, original: Instantiation, pattern: Pattern) -> None:
        self.original, self.pattern = original, pattern
        super().__init__(original.library, original.name, ("flattened", original.digest, pattern))

    def lower(self) -> Entry:
        entry, pattern = self.original.lower(), self.pattern
        inner, leaves, parameters = entry.function, entry.signature.leaves(), dict[Value, Parameter]()
        b = Builder(Region(), inner.span)

        def add(path: str, type: Scalar | PointerType, value: Value | None = None) -> Value:
            name = re.sub(r"\W+", "_", path).strip("_")
            while any(name == other.name for other in parameters.values()):
                name += "_"
            if value is None:
                element = sole_scalar(type.pointee) if isinstance(type, PointerType) else None
                value = Value(type, name) if isinstance(type, Scalar) else Buffer(name, Space.GLOBAL, element)
            parameters[value] = Parameter(name, type)
            return value

        places = dict(zip(self.original.pointers, pattern.pointers, strict=True))
        held = dict(zip((one.name for one in entry.signature.variables), entry.variables, strict=True))
        arrays, first_variable = [], len(pattern.dtypes) - len(pattern.variables)
        for index, dtype in enumerate(pattern.dtypes):
            type = PointerType(SCALARS.get(dtype, U8))
            if index < first_variable:
                arrays.append(add(next(leaves[at].path for at, to in places.items() if to and to[0] == index), type))
            else:
                name = pattern.variables[index - first_variable]
                arrays.append(add(name, type, held.pop(name)))
        arguments = {at: add(leaves[at].path, _null_type(leaves[at].type)) for at, to in places.items() if not to}
        numbers = [at for at in range(len(leaves)) if at not in places]
        for at in sorted(numbers, key=lambda at: at in self.original.integers):
            arguments[at] = add(leaves[at].path, leaves[at].type)
        for at, place in places.items():
            if place:
                arguments[at] = arrays[place[0]]
            if place and place[1]:
                offset, size = add(f"{leaves[at].path}_offset", I64), DTYPES[pattern.dtypes[place[0]]].itemsize
                arguments[at] = b.add(Offset(arguments[at], offset, size)).result
        b.add(Call(inner, [arguments[at] for at in range(len(leaves))], []))
        b.region.params = list(parameters)
        outer = Function(inner.name, b.region, inner.span)
        outer.advice = inner.advice
        variables = tuple(one for one in entry.signature.variables if one.name in held)
        signature = entry.signature._replace(parameters=tuple(parameters.values()), variables=variables)
        return Entry(signature, outer, list(held.values()))


def _null_type(pointer: Any) -> PointerType:
    return PointerType(sole_scalar(pointer.pointee) or U8)


class _FlatCallee(Callee):
    def __init__(self, function: Instantiation) -> None:
        self.library, self.name, self.kind = function.library, function.name, "kernel"
        self.open, self.fixed = None, function
        self.parameter_names = tuple(parameter.name for parameter in function.signature.parameters)


class _PatternOperator:
    """For the launches of one pattern in which the same storages are blank."""

    def __init__(self, kernel: WrapperKernel, pattern: Pattern, blank: tuple[bool, ...]) -> None:
        function = kernel.flattened(pattern)
        target, usage, count = _FlatCallee(function), function.usage, len(pattern.dtypes)
        self.written = [at for at in range(count) if at in usage.written]
        self.fresh = [at for at in self.written if blank[at]]
        self.inputs = [(at, at in usage.written) for at in range(count) if at not in self.fresh]
        self.unread = [at for at in self.fresh if at not in usage.loaded]
        self.nulls = pattern.pointers.count(None)
        names = target.parameter_names
        outputs: dict[str, Any] = {
            names[at]: len if at in self.fresh else "inout" for at in usage.written if at < len(names)
        }
        if not self.written:  # it may still print or assert
            outputs[names[0]] = "inout"
        self.interface = Interface(target, outputs, len, (int, torch.SymInt), (Tensor,))
        file = kernel.file
        self.execution = Execution(target, self.interface, file.options, file.scratch_limit)
        original = kernel.original
        described = {"file": file.identity, "kernel": (original.probe, original.symbol, original.name)}
        self.key = json.dumps({"format": FORMAT, **described, "pattern": pattern, "blank": blank})  # graphs hold it
        executions[self.key] = self.execution
        self.layouts: dict[tuple[Any, ...], str] = {}
        self.lossy = next((names[at] for at in self.written if self._loses_floats(kernel, pattern, at)), None)

    def _loses_floats(self, kernel: WrapperKernel, pattern: Pattern, storage: int) -> bool:
        """Whether it may store floats in a tensor of integers, which autograd does not follow."""
        dtype, leaves = DTYPES[pattern.dtypes[storage]], kernel.original.signature.leaves()
        if dtype.is_floating_point:
            return False
        places = zip(kernel.original.pointers, pattern.pointers, strict=True)
        pointees = [leaves[at].type.pointee for at, to in places if to and to[0] == storage]  # type: ignore[union-attr]
        declared = {scalar for pointee in pointees for scalar in scalars_in(pointee)}
        is_workspace = dtype.itemsize == 1 and any(scalar.is_float for scalar in declared)
        return is_workspace or storage in kernel.flattened(pattern).usage.floats

    def layout(self, arrays: list[Tensor], floats: list[Any], integers: list[Any], shapes: list[Any]) -> str:
        names = self.interface.input_names
        inputs = dict(zip(names, [*arrays, *[None] * self.nulls, *floats, *[0] * len(integers)], strict=True))
        fresh = dict(zip(self.interface.shapes, shapes, strict=True))
        return self.interface.pack(inputs, fresh, ((1, 1, 1), (1, 1, 1), 0)).layout


class WrapperKernel:
    """A kernel as a wrapper sees it. It is compiled at its first launch."""

    def __init__(self, file: ExtensionFile, probe: str, symbol: str, name: str) -> None:
        self.file, self._source = file, (probe, symbol, name)
        self._flattened: dict[Pattern, _Flattened] = {}
        self._operators: dict[tuple[Any, ...], _PatternOperator] = {}

    @functools.cached_property
    def original(self) -> _Launched:
        return _Launched(self.file, *self._source)

    @functools.cached_property
    def _floats(self) -> list[int]:
        original = self.original
        return [at for at in range(original.variables.start) if at not in (*original.pointers, *original.integers)]

    def retyped(self, *_: object) -> WrapperKernel:
        return self

    def flattened(self, pattern: Pattern) -> _Flattened:
        return self._flattened.get(pattern) or self._flattened.setdefault(pattern, _Flattened(self.original, pattern))

    def operator(self, pattern: Pattern, blank: tuple[bool, ...]) -> _PatternOperator:
        key = (*pattern, blank)
        return self._operators.get(key) or self._operators.setdefault(key, _PatternOperator(self, pattern, blank))

    def launch(self, grid: dict[str, Any], block: dict[str, Any], shared: Any, leaves: Sequence[Any]) -> None:
        original, numbered = self.original, dict[Storage, int]()
        pointers: list[tuple[int, bool] | None] = []
        integers = [int(leaf) if type(leaf := leaves[at]) is bool else leaf for at in original.integers]
        for at in original.pointers:
            pointer = leaves[at]
            if pointer is None:
                pointers.append(None)
                continue
            if type(pointer) is not DevicePointer or pointer.storage.is_untyped:
                self._settle(at, pointer)
            has_offset = bool(pointer.offset != 0)
            pointers.append((numbered.setdefault(pointer.storage, len(numbered)), has_offset))
            if has_offset:
                integers.append(self._offset(at, pointer))
        variables = self.file.variables_for(original) if original.variables else {}
        storages = [*numbered, *variables.values()]
        if pointers and not storages:  # every tensor is empty
            return
        if not storages or len(set(storages)) < len(storages):
            cause = "a variable that it also gets a pointer to" if storages else "no tensor"
            raise SourceError(None, f"{original.name} uses {cause}, so it cannot be launched from a wrapper")
        pattern = Pattern(tuple(pointers), tuple([_REAL[one.value.dtype] for one in storages]), tuple(variables))
        operator = self.operator(pattern, tuple([one.is_blank for one in storages]))

        repeat, running.repeat = running.repeat, None  # these reads are part of the record
        slots = [repeat.slot_of(one, at not in operator.fresh) for at, one in enumerate(storages)] if repeat else []
        arrays = [
            storages[at].memory_to_replace() if is_written else memory_of(storages[at].read())
            for at, is_written in operator.inputs
        ]
        running.repeat = repeat
        floats, shapes = (
            [leaves[at] for at in self._floats],
            [memory_of(storages[at].value).shape for at in operator.fresh],
        )
        form = (*map(len, shapes), *map(type, floats))
        layout = operator.layouts.get(form) or operator.layouts.setdefault(
            form, operator.layout(arrays, floats, integers, shapes)
        )
        if not all(type(one) is float for one in floats):
            arrays += [one for one in floats if isinstance(one, Tensor)]
            floats = [one for one in floats if not isinstance(one, Tensor)]
        if operator.lossy and is_tracked(arrays):
            cause = f"{original.name} stores floats in '{operator.lossy}', a tensor of integers, which has no gradient"
            raise SourceError(None, cause, "Give the floats a tensor of their own type.")
        for shape in shapes:
            integers += shape
        integers += grid["x"], grid["y"], grid["z"], block["x"], block["y"], block["z"], shared
        call = operator.key, layout, integers, floats
        if running.observer:
            running.observer(call, arrays)
        for at, result in zip(operator.written, apply(call, arrays), strict=False):
            storages[at].replace(result)
        if repeat:
            inputs, unset = (
                [slots[at] for at, _ in operator.inputs],
                [at for at in operator.unread if storages[at].is_empty],
            )
            repeat.add_launch(call, arrays, inputs, [slots[at] for at in operator.written], [slots[at] for at in unset])
            repeat.follow(storages)

    def _settle(self, at: int, pointer: Any) -> None:
        leaf = self.original.signature.leaves()[at]
        if not isinstance(pointer, DevicePointer):
            cause = f"{self.original.name} gets a pointer to a host variable for '{leaf.path}'"
            raise SourceError(None, cause, "Pass the variable by value, or put it in a tensor.")
        assert isinstance(leaf.type, PointerType)
        scalar = sole_scalar(leaf.type.pointee)
        pointer.adopt(DTYPES[scalar.dtype] if scalar else DTYPES.get(pointer.element[0]))

    def _offset(self, at: int, pointer: DevicePointer) -> Any:
        size = DTYPES[_REAL[pointer.storage.value.dtype]].itemsize
        if pointer.offset % size:
            raise SourceError(None, f"'{self.original.labels[at]}' points into the middle of a tensor's element")
        return pointer.offset // size


_REAL = {dtype: NAMES[dtype.to_real() if dtype.is_complex else dtype] for dtype in NAMES}

"""`cudaMalloc`, `cudaMemcpy`, `cudaMemset` and their kin on the host, and `__constant__` and `__device__` variables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from retrograde.errors import SourceError
from retrograde.frameworks.torch.extension.cxx import Address, assign, copy, elements
from retrograde.frameworks.torch.extension.devices import real, running
from retrograde.frameworks.torch.extension.tensors import DevicePointer, Storage, as_number, tensor_of
from retrograde.frameworks.tracing import is_traced
from retrograde.ir.types import VariableInfo, sole_scalar
from retrograde.runtime.arrays.torch import DTYPES


def allocate(size: Any) -> DevicePointer:
    storage = Storage(torch.empty(size, dtype=torch.uint8, device=real(running.gpu)), running.gpu, is_blank=True)
    storage.is_untyped = True
    return DevicePointer(storage, 0, ("void", 1))


def as_integer(pointer: Any) -> Any:
    """For tests of alignment. A launch copies a tensor that does not start where the widest access can."""
    if pointer is not None and not isinstance(pointer, DevicePointer):
        raise SourceError(None, "the address of a host variable cannot become an integer")
    return 0 if pointer is None else (id(pointer.storage) % (1 << 22) + 1 << 40) + pointer.offset


def _count(pointer: Address, size: int) -> int:
    """Of the host objects in so many bytes."""
    if pointer.element is None or size % pointer.element[1]:
        raise SourceError(None, "this takes a host variable apart, byte by byte", "Assign it whole.")
    return size // pointer.element[1]


def _numbers(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)
    else:
        yield value


def _like(value: Any, numbers: Iterator[Any] | None) -> Any:
    """A host object of the same form, with these numbers or else with zeros."""
    if isinstance(value, dict):
        return {key: _like(item, numbers) for key, item in value.items()}
    if isinstance(value, list):
        return [_like(item, numbers) for item in value]
    if numbers:
        return next(numbers)
    return 0.0 if isinstance(value, float | Tensor) else 0 if isinstance(value, int | torch.SymInt) else None


def _require_alike(numbers: list[Any], tensor: Tensor) -> None:
    kinds = (float, Tensor) if tensor.is_floating_point() else (int, torch.SymInt)
    if len(numbers) != tensor.numel() or not all(isinstance(one, kinds) for one in numbers):
        cause = f"this copies between device memory of {tensor.dtype} and host variables of another type"
        raise SourceError(None, cause, "Convert them first, or pass a struct to the kernel by value.")


def copy_bytes(target: Any, source: Any, size: Any) -> Any:
    if size == 0:
        return target
    if isinstance(source, DevicePointer):
        values = source.span(size).read()
        if isinstance(target, DevicePointer):
            target.adopt(values.dtype)
            if (held := target.storage.value.dtype) != values.dtype:
                raise SourceError(None, f"this copies the bytes of {values.dtype} into {held}", "Use Tensor::to.")
            target.span(size).write(values.clone())
            return target
        objects = elements(target, _count(target, size))
        _require_alike(list(_numbers(objects)), values)
        objects = _like(objects, map(as_number, values.cpu()))
    else:
        objects = elements(source, _count(source, size))
    if isinstance(target, DevicePointer):
        numbers = list(_numbers(objects))
        target.adopt(DTYPES.get(source.element[0]) or (torch.float32 if type(numbers[0]) is float else torch.int32))
        span = target.span(size)
        _require_alike(numbers, span.tensor)
        span.write(tensor_of(numbers, span.tensor.dtype, span.tensor.device))
        return target
    if isinstance(source, Address) and source.element != target.element:
        raise SourceError(None, "this copies bytes between host variables of different types", "Convert the value.")
    for at, value in enumerate(objects):
        assign(copy(value), target.advanced(at))
    return target


def fill_bytes(target: Any, byte: int, size: Any) -> Any:
    if size == 0:
        return target
    if not isinstance(target, DevicePointer):
        if byte:
            raise SourceError(None, "a host variable can only be filled with zero bytes", "Assign to it.")
        for at in range(_count(target, size)):
            assign(_like(target[at], None), target.advanced(at))
    elif not byte and target.storage.is_blank:
        target.storage.is_empty = False
    else:
        span = target.span(size)
        if not byte and span.numel() == target.storage.value.numel() and target.storage.value.is_contiguous():
            target.storage.clear()
        else:
            filled = torch.full((size,), byte & 0xFF, dtype=torch.uint8, device=span.tensor.device)
            span.write(filled.view(span.tensor.dtype))
    return target


class DeviceVariable:
    """One that host code names. It is then a tensor, so that what is copied into it gets a gradient."""

    def __init__(self, info: VariableInfo) -> None:
        scalar = sole_scalar(info.type)
        if scalar is None or scalar.kind == "pointer":
            cause = f"'{info.name}' holds pointers or numbers of several types, so a wrapper cannot set it"
            raise SourceError(None, cause, "Pass it to the kernel by value.")
        self.name, self._initial, self._dtype = info.name, info.initial, DTYPES[scalar.dtype]
        self.kept: Tensor | None = None  # what the last call that wrote it left

    def storage(self, is_launched: bool = False) -> Storage:
        """For the running call. A value from an earlier one passes its gradient on only if this call leaves it."""
        found: Storage | None = running.variables.get(self)
        if found is None:
            if self.kept is not None and not is_traced(torch._C):
                value = self.kept if is_launched else self.kept.detach()
            elif self.kept is not None and is_launched:
                raise self.untraceable()
            elif any(self._initial):
                value = torch.tensor(list(self._initial), dtype=torch.uint8).view(self._dtype)
            else:
                value = torch.zeros(len(self._initial) // self._dtype.itemsize, dtype=self._dtype)
            found = running.variables[self] = Storage(value.to(real(running.gpu)), running.gpu)
        found.is_exposed |= is_launched
        return found

    def keep(self, storage: Storage) -> None:
        if not storage.is_written or storage.value.is_meta:
            return
        if not is_traced(torch._C):
            self.kept = storage.read()
        elif not storage.is_exposed:
            raise self.untraceable()

    def untraceable(self) -> SourceError:
        cause = f"'{self.name}' is set by one call and read by another, which a traced graph cannot record"
        return SourceError(None, cause, "Set it in the function that launches the kernel.")

"""A wrapper's tensors. C++ writes to memory, but autograd needs every value that it has seen to stay as it was.

So a `Storage` holds the present value of one allocation, and a write gives it a new tensor. A view is made again from
that. The caller's own tensors are written once, when the wrapper has returned.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from retrograde.errors import SourceError
from retrograde.frameworks.torch.extension.cxx import Element, FailedCheck
from retrograde.frameworks.torch.extension.devices import (
    DTYPES,
    FORMATS,
    HOST,
    SCALAR_TYPES,
    TensorOptions,
    dtype_text,
    forbid_repeat,
    real,
)
from retrograde.runtime.arrays.torch import DTYPES as NAMED_DTYPES


def _outermost_first(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])


def memory_of(tensor: Tensor) -> Tensor:
    """A contiguous view of real numbers, from the tensor's first element to its last."""
    if not tensor.is_contiguous():
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        permuted = tensor.permute(_outermost_first(tensor))
        tensor = permuted if permuted.is_contiguous() else tensor.as_strided((extent,), (1,))
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def laid_out(memory: Tensor, like: Tensor) -> Tensor:
    """The inverse of `memory_of`."""
    memory = torch.view_as_complex(memory) if like.is_complex() else memory
    if like.is_contiguous():
        return memory
    order = _outermost_first(like)
    if like.permute(order).is_contiguous():
        return memory.permute([order.index(axis) for axis in range(like.dim())])
    return memory.as_strided(like.shape, like.stride())


class Storage:
    argument: Tensor | None = None  # the caller's tensor, if it is one
    is_written = False
    is_exposed = False  # autograd may have kept `argument` itself
    is_untyped = False  # from cudaMalloc, and not yet used
    is_detached = False
    is_empty = False  # blank, but the wrapper does not count on that

    def __init__(self, value: Tensor, device: torch.device, is_blank: bool = False) -> None:
        """A blank one is all zeros, but `value` has yet to be filled. A launch does that as it makes its output."""
        self.value, self.device, self.is_blank = value, device, is_blank

    def read(self) -> Tensor:
        forbid_repeat()
        if self.is_blank:
            self.value, self.is_blank = laid_out(torch.zeros_like(memory_of(self.value)), self.value), False
        elif self.value is self.argument:
            self.is_exposed = True
        return self.value

    def memory_to_replace(self) -> Tensor:
        """For an operation that may keep it, and whose result goes to `replace`."""
        if self.value is self.argument and not self.is_blank:
            return memory_of(self.value).clone() if torch.is_grad_enabled() else memory_of(self.value)
        return memory_of(self.read())

    def replace(self, memory: Tensor) -> None:
        self.require_writable()
        self.value, self.is_blank, self.is_written = laid_out(memory, self.value), False, True

    def clear(self) -> None:
        self.require_writable()
        self.is_blank, self.is_written, self.is_empty = True, True, False

    def require_writable(self) -> None:
        if self.is_detached:
            cause = "this writes to a detached tensor, which would change the original behind autograd's back"
            raise SourceError(None, cause, "Write to the original.")

    def scatter(self, values: Tensor, strides: Sequence[Any], offset: Any) -> None:
        """`strides` and `offset` count elements of the storage's own dtype."""
        memory = memory_of(self.read())
        whole = torch.view_as_complex(memory) if self.value.is_complex() else memory
        whole = whole + values.new_full((), -0.0)  # a copy, which under vmap has a batch if either has
        whole.as_strided(values.shape, strides, offset).copy_(values)  # as_strided_scatter's gradient is wrong
        self.replace(memory_of(whole))


class TensorHandle:
    """An `at::Tensor`. Its copies in C++ are this same object."""

    def __init__(self, storage: Storage, view: Callable[[Tensor], Tensor] | None = None) -> None:
        self.storage, self.view = storage, view
        self._made: tuple[Tensor, Tensor] | None = None  # a value of the storage, and the view of it

    @property
    def tensor(self) -> Tensor:
        """For its shape, strides and dtype. Its elements may not be there yet."""
        if self.view is None:
            return self.storage.value
        if self._made is None or self._made[0] is not self.storage.value:
            self._made = self.storage.value, self.view(self.storage.value)
        return self._made[1]

    def read(self) -> Tensor:
        self.storage.read()
        return self.tensor

    def viewed(self, step: Callable[[Tensor], Tensor]) -> TensorHandle:
        before = self.view
        view = TensorHandle(self.storage, (lambda whole: step(before(whole))) if before else step)
        view.tensor  # noqa: B018  (an error is raised at its own line)
        return view

    def write(self, values: Tensor) -> TensorHandle:
        """`values` must be a tensor that the caller cannot reach."""
        own, whole = self.tensor, self.storage.value
        values = values.to(own.device, own.dtype).expand(own.shape)
        if own.dtype != whole.dtype:
            raise SourceError(None, "this writes through a view of another dtype", "Write to the original.")
        if own.is_contiguous() and whole.is_contiguous() and own.numel() == whole.numel():
            self.storage.replace(memory_of(values.reshape(whole.shape).contiguous()))
        else:
            self.storage.scatter(values, own.stride(), own.storage_offset() - whole.storage_offset())
        return self

    def __str__(self) -> str:
        return str(self.read())

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def scalar_type(self) -> int:
        return SCALAR_TYPES[self.tensor.dtype]

    def numel(self) -> Any:
        return self.tensor.numel()

    def storage_offset(self) -> Any:
        forbid_repeat()
        return self.tensor.storage_offset()

    def options(self) -> TensorOptions:
        return TensorOptions(SCALAR_TYPES[self.tensor.dtype], self.storage.device)

    def is_contiguous(self, format: int) -> bool:
        return self.tensor.is_contiguous(memory_format=FORMATS[format])

    def suggested_format(self) -> int:
        return FORMATS.index(torch._prims_common.suggest_memory_format(self.tensor))

    def pointer(self, element: Element) -> DevicePointer | None:
        own, whole = self.tensor, self.storage.value
        if element[0] != "void" and NAMED_DTYPES.get(element[0]) is not own.dtype:
            wanted = dtype_text(SCALAR_TYPES[NAMED_DTYPES[element[0]]]) if element[0] != "struct" else "of a struct"
            raise FailedCheck(f"expected scalar type {wanted} but found {dtype_text(self.scalar_type)}")
        if own.numel() == 0:
            return None
        if own is whole:
            return DevicePointer(self.storage, 0, element)
        offset = own.storage_offset() * own.element_size() - whole.storage_offset() * whole.element_size()
        return DevicePointer(self.storage, offset, element)

    def accessor(self, data: DevicePointer | None, rank: int) -> dict[str, Any]:
        own = self.tensor
        if own.dim() != rank:
            raise FailedCheck(f"TensorAccessor expected {rank} dims but tensor has {own.dim()}")
        return {"data_": data, "sizes_": list(own.shape), "strides_": list(own.stride())}

    def item(self) -> Any:
        return as_number(self.read())

    def contiguous(self, format: int) -> TensorHandle:
        if self.is_contiguous(format):
            return self
        return holding(self.read().contiguous(memory_format=FORMATS[format]), self.device)

    def to(self, options: TensorOptions, copies: bool) -> TensorHandle:
        dtype, device, format = self.options() | options
        assert dtype is not None and device is not None
        has_format = format in (None, 1) or self.is_contiguous(format or 0)
        if (dtype, device) == (self.scalar_type, self.device) and has_format and not copies:
            return self
        layout = FORMATS[1 if format is None else format]
        return holding(self.read().to(real(device), DTYPES[dtype], copy=True, memory_format=layout), device)

    def copy_from(self, source: TensorHandle) -> TensorHandle:
        return self.write(source.read().clone())

    def zero(self) -> TensorHandle:
        if self.view:
            return self.write(torch.zeros_like(self.tensor))
        self.storage.clear()
        return self

    def resize(self, shape: Sequence[Any]) -> TensorHandle:
        old = self.storage
        if tuple(shape) == tuple(self.tensor.shape):
            return self
        if self.view or not old.value.is_contiguous():
            raise SourceError(None, "resizing a view is not supported in a wrapper", "Make a new tensor.")
        made = old.value.new_empty(shape)
        if not old.is_blank and old.value.numel():
            kept = old.value.flatten()[: made.numel()]
            made = torch.cat([kept, kept.new_zeros(made.numel() - kept.numel())]).view(shape)
        self.storage = Storage(made, old.device, old.is_blank or not old.value.numel())
        self.storage.argument, self.storage.is_exposed, self.storage.is_written = old.argument, old.is_exposed, True
        return self

    def index(self, indices: Sequence[Any]) -> TensorHandle:
        if any(isinstance(one, TensorHandle) for one in indices):
            return holding(self.read()[_unwrapped(indices)], self.device)
        return self.viewed(lambda tensor: tensor[_unwrapped(indices)])

    def index_put(self, indices: Sequence[Any], values: Any) -> TensorHandle:
        changed = self.read().clone()
        changed[_unwrapped(indices)] = values.read() if isinstance(values, TensorHandle) else values
        return self.write(changed)


class _Undefined:
    """`at::Tensor()`."""

    def numel(self) -> int:
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        raise FailedCheck("this tensor is undefined")


UNDEFINED = _Undefined()


def _unwrapped(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(one.read() if isinstance(one, TensorHandle) else ... if one == "..." else one for one in indices)


def as_number(tensor: Tensor) -> Any:
    """A float stays a tensor, so that it keeps its gradient."""
    if tensor.numel() != 1:
        raise FailedCheck(f"a Tensor with {tensor.numel()} elements cannot be converted to Scalar")
    return tensor.reshape(()).to(torch.float64, copy=True) if tensor.is_floating_point() else tensor.item()


def holding(tensor: Tensor, device: torch.device) -> TensorHandle:
    return TensorHandle(Storage(tensor, device))


def blank(shape: Sequence[Any], options: TensorOptions, format: int | None = None) -> TensorHandle:
    device, layout = options.device or HOST, FORMATS[format or options.memory_format or 0]
    made = torch.empty(shape, dtype=DTYPES[options.scalar_type], device=real(device), memory_format=layout)
    return TensorHandle(Storage(made, device, True))


def blank_like(like: TensorHandle, options: TensorOptions, format: int | None) -> TensorHandle:
    if format is None and options == (None, None, None):
        return TensorHandle(Storage(torch.empty_like(like.tensor), like.storage.device, True))
    dtype, device, format = like.options() | options | TensorOptions(memory_format=format)
    assert dtype is not None and device is not None
    layout = FORMATS[1 if format is None else format]
    made = torch.empty_like(like.tensor, dtype=DTYPES[dtype], device=real(device), memory_format=layout)
    return TensorHandle(Storage(made, device, True))


def empty(made: TensorHandle) -> TensorHandle:
    made.storage.is_empty = True
    return made


def tensor_of(numbers: Sequence[Any], dtype: torch.dtype | None, device: torch.device) -> Tensor:
    if any(isinstance(one, Tensor) for one in numbers):
        return torch.stack([torch.as_tensor(one, dtype=dtype or torch.float32, device=device) for one in numbers])
    return torch.tensor(numbers, dtype=dtype, device=device)


def from_values(values: Any, options: TensorOptions) -> TensorHandle:
    device, dtype = options.device or HOST, None if options.dtype is None else DTYPES[options.dtype]
    if isinstance(values, list | tuple):
        return holding(tensor_of(values, dtype, real(device)), device)
    return holding(tensor_of([values], dtype, real(device))[0], device)


class DevicePointer:
    """A place in a storage, in bytes. It reaches all of that storage, whichever view it was taken from."""

    __slots__ = ("element", "offset", "storage")

    def __init__(self, storage: Storage, offset: Any, element: Element) -> None:
        self.storage, self.offset, self.element = storage, offset, element

    def advanced(self, count: Any) -> DevicePointer:
        return DevicePointer(self.storage, self.offset + count * self.element[1], self.element)

    def retyped(self, new: Element, _: Element | None) -> DevicePointer:
        return DevicePointer(self.storage, self.offset, new)

    def __sub__(self, other: DevicePointer) -> Any:
        if other.storage is not self.storage:
            raise SourceError(None, "these pointers lead into different tensors, so they have no distance")
        return (self.offset - other.offset) // self.element[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DevicePointer) and other.storage is self.storage and bool(other.offset == self.offset)

    def __lt__(self, other: DevicePointer) -> Any:
        return self - other < 0

    def __le__(self, other: DevicePointer) -> Any:
        return self - other <= 0

    def adopt(self, dtype: torch.dtype | None) -> None:
        """Memory from cudaMalloc takes the type of its first use."""
        storage = self.storage
        if storage.is_untyped and dtype:
            storage.value = storage.value.new_empty(storage.value.numel() // dtype.itemsize, dtype=dtype)
            storage.is_untyped = False

    def span(self, size: Any) -> TensorHandle:
        """The elements in so many bytes from here."""
        self.adopt(NAMED_DTYPES.get(self.element[0]))
        whole = self.storage.value
        step, extent = whole.element_size(), memory_of(whole).numel() * memory_of(whole).element_size()
        if self.offset % step or size % step or whole.is_complex():
            raise SourceError(None, f"this takes apart the elements of a tensor of {whole.dtype}", "Move them whole.")
        if not 0 <= self.offset <= self.offset + size <= extent:
            raise FailedCheck(f"this reaches bytes {self.offset} to {self.offset + size} of a tensor that has {extent}")
        start, count = self.offset // step, size // step
        return TensorHandle(self.storage, lambda tensor: memory_of(tensor).view(-1).narrow(0, start, count))

    def _item(self, index: Any) -> TensorHandle:
        item = self.advanced(index).span(self.element[1])
        if NAMED_DTYPES.get(self.element[0]) is not item.tensor.dtype:
            raise SourceError(None, f"host code may read a tensor of {item.tensor.dtype} only as that type")
        return item

    def __getitem__(self, index: Any) -> Any:
        return self._item(index).item()

    def __setitem__(self, index: Any, value: Any) -> None:
        item = self._item(index)
        item.write(tensor_of([value], item.tensor.dtype, item.tensor.device))

"""The two operators that all kernels go through, `retrograde::launch` and `retrograde::pullback`.

Both begin with a call: its function's key in `executions`, and its `Flat`'s layout, integers and floats.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from retrograde.errors import Error
from retrograde.frameworks.execution import Execution, Form
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.passes import Passes
from retrograde.runtime.arrays.torch import DTYPES, NAMES, TorchArray

executions: weakref.WeakValueDictionary[str, Execution] = weakref.WeakValueDictionary()


def find_form(call: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Form, Flat, torch.device]:
    key, layout, integers, floats = call
    execution, flat = executions.get(key), Flat(layout, tensors, integers, floats)
    if execution is None:
        raise Error(f"the function for {key.split(' to ')[0]} no longer exists: keep what rg.torch.function returned")
    form = execution.form(flat, [NAMES[tensor.dtype] for tensor in tensors])
    devices = [tensors[index].device for index in form.pointers or form.scalars] or [torch.get_default_device()]
    return form, flat, next((device for device in devices if device.type != "cpu"), devices[0])


class _TorchPasses(Passes):
    def __init__(self, form: Form, flat: Flat, device: torch.device) -> None:
        self.device, self.like = device, TorchArray(torch.empty(0, device=device))
        kinds = [(array.shape, array.dtype, array.device) for array in map(TorchArray, flat.arrays)]
        super().__init__(form, flat, kinds, self.like.device)
        self.results = [(shape, DTYPES[dtype]) for shape, dtype in zip(self.shapes, form.dtypes, strict=True)]


class Prepared(NamedTuple):
    """All of a call but its tensors' addresses. Its methods are its whole cost."""

    passes: _TorchPasses
    floats: Sequence[float]
    scalars: Sequence[Any]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        passes, tensors = self.passes, [*map(_dense, tensors)]
        results = [torch.empty(shape, dtype=dtype, device=passes.device) for shape, dtype in passes.results]
        addresses = [tensor.data_ptr() for tensor in tensors + results]
        passes.run(None, addresses, self.floats, self.scalars, passes.like, passes.like.stream())
        return results

    def backward(
        self, tensors: Sequence[Tensor], seeds: Sequence[Tensor], seeded: Sequence[int], needed: Sequence[int]
    ) -> list[Tensor]:
        passes, form, dense = self.passes, self.passes.form, [*map(_dense, (*tensors, *seeds))]
        gradients = [
            torch.empty(tensors[at].shape, dtype=DTYPES[form.gradient_dtypes[at]], device=passes.device)
            if at in form.scalars
            else torch.empty_like(dense[at])
            for at in needed
        ]
        wanted, addresses = (tuple(seeded), tuple(needed)), [tensor.data_ptr() for tensor in dense + gradients]
        passes.run(wanted, addresses, self.floats, self.scalars, passes.like, passes.like.stream())
        return [g.to(tensors[at]) for at, g in zip(needed, gradients, strict=True)] if form.scalars else gradients


def prepare(call: Sequence[Any], tensors: Sequence[Tensor]) -> Prepared:
    function, layout, integers, floats = call
    key, execution = (layout, *integers, *[(t.shape, t.dtype, t.device) for t in tensors]), executions.get(function)
    passes: _TorchPasses | None = execution.memory.get(key) if execution else None
    if passes is None:
        passes = _TorchPasses(*find_form(call, tensors))
        passes.form.execution.memory.keep(key, passes)
    return Prepared(passes, floats, [TorchArray(tensors[at]).item() for at in passes.form.scalars])


def _dense(tensor: Tensor) -> Tensor:
    """Kernels may assume what a fresh tensor has: no gaps, and an address that suits `float4`."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % 16 or tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _launch(*arguments: Any) -> list[Tensor]:
    return prepare(arguments[:4], arguments[4]).forward(arguments[4])


def _pullback(*arguments: Any) -> list[Tensor]:
    return prepare(arguments[:4], arguments[4]).backward(*arguments[4:])


def _fake_launch(*arguments: Any) -> list[Tensor]:
    form, flat, device = find_form(arguments[:4], arguments[4])
    pairs = zip(form.shapes(flat), form.dtypes, strict=True)
    return [torch.empty(shape, dtype=DTYPES[dtype], device=device) for shape, dtype in pairs]


def _fake_pullback(*arguments: Any) -> list[Tensor]:
    tensors, _, _, needed = arguments[4:]
    return [tensors[at].new_empty(tensors[at].shape) for at in needed]


_CALL = "str function, str layout, SymInt[] integers, float[] floats, Tensor[] tensors"
library: Any = torch.library.Library("retrograde", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _more, _real, _fake in (
    ("launch", "", _launch, _fake_launch),
    ("pullback", ", Tensor[] seeds, int[] seeded, int[] needed", _pullback, _fake_pullback),
):
    library.define(f"{_name}({_CALL}{_more}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(_name, _disable_dynamo(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"retrograde::{_name}", _fake, lib=library)

"""The two operators that all kernels go through, `retrograde::launch` and `retrograde::pullback`.

Both begin with a call: its function's key in `executions`, and its `Flat`'s layout, integers and floats.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from retrograde.errors import Error
from retrograde.frameworks.custom import users_pullback
from retrograde.frameworks.derivatives import Point
from retrograde.frameworks.execution import TICKET, Execution, Form
from retrograde.frameworks.explaining import explain_call
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.passes import Passes, Run
from retrograde.frameworks.programs import ProgramPasses, tickets
from retrograde.runtime.arrays.torch import DTYPES, NAMES, TorchArray

executions: weakref.WeakValueDictionary[str, Execution] = weakref.WeakValueDictionary()
resolvers: list[Callable[[str], Execution | None]] = []  # asked for a key that is missing, as one from a file may be

_native: Any = torch._C


class TorchArrays:
    xp: Any = torch

    def dtype(self, array: Tensor) -> str:
        return NAMES[array.dtype]

    def to_front(self, array: Tensor, axis: int) -> Tensor:
        return array.movedim(axis, 0)  # vmap has no rule for its alias, `moveaxis`


def find_execution(key: str) -> Execution:
    """Each line of a key after the first describes an execution that derives from the one before."""
    execution = executions.get(key)
    if execution is None:
        base, _, description = key.rpartition("\n")
        found = [find_execution(base).derived(description)] if base else (resolve(key) for resolve in resolvers)
        if (execution := next(filter(None, found), None)) is None:
            raise Error(f"this graph calls a function that is not loaded, {key:.120}: load it first, and keep it")
        executions[key] = execution
    return execution


def find_form(call: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Form, Flat, torch.device]:
    key, layout, integers, floats = call
    flat = Flat(layout, tensors, integers, floats)
    form = find_execution(key).form(flat, [NAMES[tensor.dtype] for tensor in tensors])
    devices = [tensors[index].device for index in form.pointers or form.scalars] or [torch.get_default_device()]
    return form, flat, next((device for device in devices if device.type != "cpu"), devices[0])


class _TorchPasses:
    def __init__(self, form: Form, flat: Flat, device: torch.device) -> None:
        self.form, self.device, self.like = form, device, TorchArray(torch.empty(0, device=device))
        kinds = [(array.shape, array.dtype, array.device) for array in map(TorchArray, flat.arrays)]
        self.own: Any = (ProgramPasses if form.is_program else Passes)(form, flat, kinds, self.like.device)
        self.results = [(shape, DTYPES[dtype]) for shape, dtype in zip(self.own.shapes, form.dtypes, strict=True)]
        del self.results[form.residuals.get(TICKET, len(self.results)) :]
        self.call = flat.layout, flat.integers


class Prepared(NamedTuple):
    """All of a call but its tensors' addresses. Its methods are its whole cost."""

    passes: _TorchPasses
    floats: Sequence[float]
    scalars: Sequence[Any]
    own: Any  # `passes.own`, or those that keep something for the backward pass

    def run(self, tensors: list[Tensor], check: bool) -> Run:
        addresses, like = [*map(Tensor.data_ptr, tensors)], self.passes.like
        return Run(
            addresses, self.floats, self.scalars, like, like.stream(), _native._get_deterministic_algorithms(), check
        )

    def keeping(self, tensors: Sequence[Tensor]) -> tuple[Prepared, list[Tensor]]:
        """For a backward pass to those that require gradients. What it keeps goes in a tensor, if it keeps anything."""
        needed, packed = tuple([at for at, one in enumerate(tensors) if one.requires_grad]), list(tensors)
        if self.passes.form.execution.options.tunes:
            packed = [*map(dense, tensors)]
        own = self.own.keeping(self.run(packed, False), needed)
        size = own.kept.nbytes if own.kept else 0
        kept = [torch.empty(size, dtype=torch.uint8, device=self.passes.device)] if size else []
        return Prepared(self.passes, self.floats, self.scalars, own), kept

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        passes, tensors = self.passes, [*map(dense, tensors)]
        results = [torch.empty(shape, dtype=dtype, device=passes.device) for shape, dtype in passes.results]
        ticket = self.own.forward(self.run(tensors + results, False))
        return results if ticket is None else [*results, torch.frombuffer(ticket, dtype=torch.uint8)]  # it owns that

    def backward(
        self, tensors: Sequence[Tensor], seeds: Sequence[Tensor], seeded: Sequence[int], needed: Sequence[int]
    ) -> list[Tensor]:
        """`seeds` has the residuals too, with any ticket last."""
        passes, form, ticket = self.passes, self.passes.form, None
        if form.execution.backward:
            return self._users_backward(tensors, dict(zip(seeded, seeds, strict=True)), needed)
        if seeded[-1] == TICKET:
            ticket, seeds, seeded = tickets.get(bytes(seeds[-1].tolist())), seeds[:-1], seeded[:-1]
        packed = [*map(dense, (*tensors, *seeds))]
        gradients = [
            torch.empty(tensors[at].shape, dtype=DTYPES[form.gradient_dtypes[at]], device=passes.device)
            if at in form.scalars
            else torch.empty_like(packed[at])
            for at in needed
        ]
        check = torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        self.own.backward(self.run(packed + gradients, check), (tuple(seeded), tuple(needed)), ticket)
        return [g.to(tensors[at]) for at, g in zip(needed, gradients, strict=True)] if form.scalars else gradients

    def _users_backward(
        self, tensors: Sequence[Tensor], given: dict[int, Tensor], needed: Sequence[int]
    ) -> list[Tensor]:
        """It may launch kernels on what it is given, and its results may be any of that."""
        (layout, integers), given = self.passes.call, {at: dense(one.detach()) for at, one in given.items()}
        point = Point(
            self.passes.form, Flat(layout, [dense(one.detach()) for one in tensors], integers, self.floats), given
        )
        found = zip(needed, users_pullback(point, given, needed, TorchArrays()), strict=True)
        return [tensors[at].new_empty(tensors[at].shape).copy_(torch.as_tensor(one)) for at, one in found]


def send_counts(passes: Passes, kept: Tensor, stream: int) -> None:
    """After the forward pass that filled `kept`."""
    if passes.kept and passes.kept.counts:
        passes.kept.send_counts(kept.data_ptr(), stream, kept.untyped_storage())


def prepare(call: Sequence[Any], tensors: Sequence[Tensor]) -> Prepared:
    function, layout, integers, floats = call
    key, memory = (layout, *integers, *[(t.shape, t.dtype, t.device) for t in tensors]), find_execution(function).memory
    passes: _TorchPasses = memory.get(key) or memory.keep(key, _TorchPasses(*find_form(call, tensors)))
    return Prepared(passes, floats, [TorchArray(tensors[at]).item() for at in passes.form.scalars], passes.own)


def explain_launch(call: Sequence[Any], tensors: Sequence[Tensor], profile: bool) -> str:
    form, flat, device = find_form(call, tensors)
    needed = [at for at, tensor in enumerate(tensors) if tensor.requires_grad]
    flat.arrays = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]

    def zeros(shape: Sequence[int], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=device)

    return explain_call(form, flat, needed, zeros, torch.are_deterministic_algorithms_enabled(), profile)


def dense(tensor: Tensor) -> Tensor:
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
    kinds, ticket = enumerate(zip(form.shapes(flat), form.dtypes, strict=True)), form.residuals.get(TICKET)
    return [
        torch.empty(shape, dtype=DTYPES[dtype], device="cpu" if at == ticket else device)
        for at, (shape, dtype) in kinds
    ]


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

"""Eager calls that repeat an earlier one in all but their addresses. Every line here is counted in microseconds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from retrograde.frameworks.derivatives import Multilinear
from retrograde.frameworks.execution import Form
from retrograde.frameworks.passes import ResolvedPass
from retrograde.frameworks.torch.autograd import PLAIN, Call, cotangents, is_plain, saved_tensors
from retrograde.frameworks.torch.operators import dense, prepare, send_counts
from retrograde.frameworks.tracing import is_traced
from retrograde.runtime.arrays.torch import stream_getter

_native: Any = torch._C
_address = Tensor.data_ptr
_EXACT = frozenset((int, bool, str, type(None), torch.dtype, torch.device))


class CallSignature(NamedTuple):
    key: list[Any]  # what tells most calls apart. A `layout_test` of the tensors tells the rest
    tensors: list[Tensor]
    floats: list[float]


def signature(args: Sequence[Any]) -> CallSignature | None:
    """None unless the call is eager, and has only aligned tensors and single values."""
    if forward_ad._current_level >= 0 or is_traced(_native):
        return None
    key: list[Any] = [torch.is_grad_enabled(), _native._get_deterministic_algorithms()]
    tensors, floats = [], []
    for arg in args:
        kind = type(arg)
        if kind in PLAIN:
            try:
                key += arg.shape, arg.dtype, arg.requires_grad, arg.get_device()
                if _address(arg) & 15:
                    return None
            except RuntimeError:  # it is nested, or has no memory of its own
                return None
            tensors.append(arg)
        elif kind is float:
            floats.append(arg)
            key.append(kind)
        elif kind in _EXACT:
            key += kind, arg
        else:
            return None
    return CallSignature(key, tensors, floats) if tensors else None


def can_be_warm(form: Form, tensors: Sequence[Tensor]) -> bool:
    is_launch = not (form.is_program or form.execution.backward or form.scalars)
    return is_launch and is_plain(tensors) and all(dense(tensor) is tensor for tensor in tensors)


class WarmLaunch:
    """For tensors like these, in the present mode of autograd."""

    def __init__(self, call: Call, tensors: Sequence[Tensor], unfilled: Collection[int] = ()) -> None:
        """The results in `unfilled` start as their memory is: a fresh one is not zeroed, and an "inout" one is its
        input, written in place. If the backward pass needs what that held, it gets a copy, or this is declined.
        """
        ready = prepare(call, tensors)
        self.call, self.form, self.device = call[:3], ready.passes.form, ready.passes.device
        self.needed = tuple(at for at, one in enumerate(tensors) if one.requires_grad and torch.is_grad_enabled())
        ready, kept = ready.keeping(tensors) if self.needed else (ready, [])
        form, self._passes, self._run = self.form, ready.own, ready.run([], False)
        spoilt = self._passes.overwritten() if self.needed else ()
        self._unfilled = {at for at in unfilled if form.sources[at] is None or form.positions[at] not in spoilt}
        copied = {at for at in set(unfilled) - self._unfilled if form.sources[at] not in self.needed}
        self.in_place = {at: source for at in self._unfilled | copied if (source := form.sources[at]) is not None}
        self.copied = [self.in_place[at] for at in copied]
        self._kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]
        self._kept = [(tensor.shape, tensor.dtype) for tensor in kept]
        self._results = [(*kind, self.in_place.get(at)) for at, kind in enumerate(ready.passes.results)]
        self._stream = stream_getter(self._run.like.device)
        self._forward = self._passes.resolved(self._run, None, self._unfilled | copied)
        self._backward: dict[tuple[int, ...], ResolvedPass] = {}

    def __call__(self, tensors: list[Tensor], floats: Sequence[float]) -> Sequence[Tensor]:
        if self.needed:
            return _apply((self, floats), *tensors)
        if self.in_place:
            _native._increment_version([tensors[at] for at in self.in_place.values()])
        return self.forward(tensors, floats)

    def forward(self, tensors: list[Tensor], floats: Sequence[float]) -> list[Tensor]:
        """What it keeps joins `tensors`."""
        device, stream = self.device, self._stream()
        for shape, dtype in self._kept:
            tensors.append(torch.empty(shape, dtype=dtype, device=device))
        results = [
            torch.empty(shape, dtype=dtype, device=device) if source is None else tensors[source]
            for shape, dtype, source in self._results
        ]
        addresses = [*map(_address, tensors), *map(_address, results)]
        if self.form.variables:
            settings = self._passes.function.settings()  # they own their memory until the copies are under way
            addresses += [setting.address(self._run.like.device, stream) for setting in settings]
        self._forward.run(addresses, floats, stream)
        if self._kept:
            send_counts(self._passes, tensors[-1], stream)
        return results

    def backward(self, saved: Sequence[Any], grads: Sequence[Tensor | None], floats: Sequence[float]) -> list[Any]:
        """`saved` has the inputs, what was kept, and the residuals. None stands for an input that was overwritten."""
        count, residuals = len(self._kinds), self.form.residuals
        seeds = {at: grad for at, grad in enumerate(grads) if grad is not None}
        end = len(saved) - len(residuals)
        is_usual = not (torch.is_grad_enabled() or torch.is_anomaly_enabled()) and is_plain([*seeds.values()])
        if not (seeds and is_usual and _native._get_deterministic_algorithms() == self._run.deterministic):
            return self._general_backward(saved[:count], saved[end:], seeds, floats)
        seeded = (*seeds, *residuals)
        if (resolved := self._backward.get(seeded)) is None:
            resolved = self._backward[seeded] = self._passes.resolved(self._run, (seeded, self.needed), self._unfilled)
        given: list[Any] = [one if one is None else dense(one) for one in (*saved[:end], *seeds.values(), *saved[end:])]
        addresses = [0 if one is None else _address(one) for one in given]
        gradients: list[Any] = [None] * count
        for at in self.needed:
            gradients[at] = self._zeros(at) if given[at] is None else torch.empty_like(given[at])
            addresses.append(_address(gradients[at]))
        resolved.run(addresses, floats, self._stream())
        return gradients

    def _zeros(self, at: int) -> Tensor:
        return torch.zeros(self._kinds[at][0], dtype=self._kinds[at][1], device=self.device)

    def _general_backward(
        self, inputs: Sequence[Any], residuals: Sequence[Tensor], seeds: dict[int, Tensor], floats: Sequence[float]
    ) -> list[Any]:
        """No derivative depends on an input that was overwritten, so zeros stand for it."""
        inputs = [self._zeros(at) if one is None else one for at, one in enumerate(inputs)]
        need = [at in self.needed for at in range(len(inputs))]
        return cotangents((*self.call, floats), Multilinear.value(self.form, inputs, residuals), seeds, need)


class _Warm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[WarmLaunch, Sequence[float]], *tensors: Tensor) -> tuple[Tensor, ...]:
        launch, floats = ctx.warm_call = call
        saved: list[Any] = [*tensors]
        copies = {source: tensors[source].clone() for source in launch.copied}
        results = launch.forward(saved, floats)
        if launch.in_place:
            ctx.mark_dirty(*[results[at] for at in launch.in_place])
            for source in launch.in_place.values():
                saved[source] = copies.get(source)
        ctx.save_for_backward(*saved, *[results[at] for at in launch.form.residuals.values()])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        launch, floats = ctx.warm_call
        return None, *launch.backward(saved_tensors(ctx, launch.form), grads, floats)


# `Function.apply` only looks for transforms first.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Warm).apply

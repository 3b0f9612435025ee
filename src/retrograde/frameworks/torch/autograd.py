"""Derivatives of a launch. Plain eager calls have a quicker way in to them than the operators and torch.func."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from retrograde.errors import Error
from retrograde.frameworks.batching import one_by_one
from retrograde.frameworks.execution import Form
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.registration import register_derivatives
from retrograde.frameworks.tangents import Tangent
from retrograde.frameworks.torch.operators import Prepared, executions, find_form, library, prepare
from retrograde.frameworks.tracing import is_traced

Call = Sequence[Any]
Sparse = dict[int, Tensor]  # by the index of an array or of a result; what is absent is zero

_native: Any = torch._C
_PLAIN = frozenset((Tensor, torch.nn.Parameter))


class ChangedInPlace(Error, RuntimeError):
    """Also a RuntimeError, as PyTorch's own is."""


def _is_plain(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and nothing is tracing or transforming the call."""
    if is_traced(_native):
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta or not _native._has_storage(tensor):
            return False
    return forward_ad._current_level < 0


def apply(call: Call, tensors: Sequence[Tensor]) -> Any:
    """The launch's results. A plain eager call skips the dispatcher, which would double its time."""
    if _is_plain(tensors):
        if torch.is_grad_enabled() and _native._any_requires_grad(*tensors):
            return _Eager.apply(call, *tensors)  # type: ignore[no-untyped-call]
        return prepare(call, tensors).forward(tensors)
    return torch.ops.retrograde.launch(*call, tensors)


def _given(values: Sequence[Tensor | None]) -> Sparse:
    return {at: value for at, value in enumerate(values) if value is not None}


class _Point:
    """A launch at its arguments. `variables` is its last result if the kernel has any, and otherwise empty."""

    def __init__(self, call: Call, form: Form, tensors: Sequence[Tensor], variables: Sequence[Tensor]) -> None:
        self.call, self.form, self.tensors, self.variables = call, form, tensors, variables

    def pullback(self, seeds: Sparse, needed: Sequence[int], ready: Prepared | None = None) -> Sparse:
        if not seeds or not needed:
            return {}
        seeded, given = (*seeds, *[len(self.form.results)] * len(self.variables)), [*seeds.values(), *self.variables]
        if ready and not torch.is_grad_enabled() and _is_plain(given):
            found = ready.backward(self.tensors, given, seeded, needed)
        else:
            found = _Pullback.apply(self.call, seeded, tuple(needed), *self.tensors, *given)  # type: ignore[no-untyped-call]
        return dict(zip(needed, found, strict=True))

    def _along(self, directions: Sparse) -> tuple[_Point, dict[int, int]]:
        """The forward-mode launch, and where it gives each result's tangent."""
        tangents, moving = self.form.tangents, tuple(directions)
        tangent = tangents.get(moving) or tangents.setdefault(moving, Tangent(self.form, moving))
        key = f"{self.call[0]} along {id(tangent)}"
        executions[key] = tangent.execution
        flat = tangent.call(Flat(self.call[1], self.tensors, *self.call[2:]), directions, torch.zeros_like)
        call, tensors = (key, flat.layout, flat.integers, flat.floats), [*flat.arrays, *self.variables]
        return _Point(call, find_form(call, tensors)[0], tensors, self.variables), tangent.results

    def push_forward(self, directions: Sparse) -> Sparse:
        if not directions:
            return {}
        point, places = self._along(directions)
        results = apply(point.call, point.tensors)
        return {index: results[place] for index, place in places.items()}

    def curvature(self, directions: Sparse, seeds: Sparse, needed: Sequence[int]) -> Sparse:
        """The Hessian of the seeded results, times `directions`."""
        if not directions or not needed:
            return {}
        point, places = self._along(directions)
        return point.pullback({places[index]: seed for index, seed in seeds.items()}, needed)


def _saved(ctx: Any, form: Form) -> Sequence[Tensor]:
    try:
        saved: Sequence[Tensor] = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise ChangedInPlace(
            f"an input of {form.function.signature.name} has been modified by an inplace operation since the forward "
            "pass, and its gradient needs the old values: change a clone of it instead"
        ) from error
    return saved


def _save(
    ctx: Any, call: Call, tensors: Sequence[Tensor], results: Sequence[Tensor], ready: Prepared | None = None
) -> Sequence[Tensor]:
    form = ready.passes.form if ready else find_form(call, tensors)[0]
    ctx.saved_call = call, form, ready  # the form keeps the function's key alive
    ctx.save_for_backward(*(saved := (*tensors, *(results[-1:] if form.variables else ()))))
    ctx.set_materialize_grads(False)
    return saved


def _gradients(ctx: Any, need: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    call, form, ready = ctx.saved_call
    saved, count = _saved(ctx, form), len(need)
    needed = [at for at, wanted in enumerate(need) if wanted]
    found = _Point(call, form, saved[:count], saved[count:]).pullback(_given(grads), needed, ready)
    return [*map(found.get, range(count))]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ready = prepare(call, tensors)
        results = ready.forward(tensors)
        _save(ctx, call, tensors, results, ready)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)


class _Transformable(_Eager):
    """The form that torch.func requires, whose calls are slower."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(torch.ops.retrograde.launch(*call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward(*_save(ctx, inputs[0], inputs[1:], output))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, form, _), saved, count = ctx.saved_call, ctx.saved_tensors, len(tangents)
        found = _Point(call, form, saved[:count], saved[count:]).push_forward(_given(tangents))
        return tuple(map(found.get, range(len(form.dtypes))))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], call: Call, *tensors: Tensor) -> tuple[Any, int]:
        return one_by_one(_Transformable.apply, info.batch_size, axes, (call, *tensors))


class _Pullback(torch.autograd.Function):
    """A backward pass that is itself differentiated. It takes the launch's arrays, and then the seeds."""

    @staticmethod
    def forward(call: Call, seeded: Sequence[int], needed: Sequence[int], *both: Tensor) -> tuple[Tensor, ...]:
        tensors, seeds = both[: -len(seeded)], both[-len(seeded) :]
        return tuple(torch.ops.retrograde.pullback(*call, tensors, seeds, seeded, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, seeded, needed, *both = inputs
        ctx.saved_call = call, find_form(call, both[: -len(seeded)])[0], seeded, needed
        ctx.save_for_backward(*both)
        ctx.save_for_forward(*both)
        ctx.set_materialize_grads(False)

    @staticmethod
    def _restore(ctx: Any) -> tuple[_Point, Sparse, Sequence[int]]:
        call, form, seeded, needed = ctx.saved_call
        both = _saved(ctx, form)
        seeds = dict(zip(seeded, both[-len(seeded) :], strict=True))
        variables = [seeds.pop(len(form.results))] if form.variables else []
        return _Point(call, form, both[: -len(seeded)], variables), seeds, needed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        point, seeds, needed = _Pullback._restore(ctx)
        directions = {needed[at]: grad for at, grad in _given(grads).items()}
        need, count = ctx.needs_input_grad[3:], len(point.tensors)
        of_arrays = point.curvature(directions, seeds, [at for at in range(count) if need[at]])
        of_seeds = point.push_forward(directions) if any(need[count:]) else {}
        return None, None, None, *map(of_arrays.get, range(count)), *map(of_seeds.get, ctx.saved_call[2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        point, seeds, needed = _Pullback._restore(ctx)
        moved, count, seeded = tangents[3:], len(point.tensors), list(seeds)
        first = point.pullback({seeded[at]: seed for at, seed in _given(moved[count:]).items()}, needed)
        second = point.curvature(_given(moved[:count]), seeds, needed)
        return tuple(first[at] + second[at] if first and second else (first or second)[at] for at in needed)

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return one_by_one(_Pullback.apply, info.batch_size, axes, arguments)


def _record_launch(*arguments: Any) -> list[Tensor]:
    return list(_Transformable.apply(arguments[:4], *arguments[4]))  # type: ignore[no-untyped-call]


def _record_pullback(*arguments: Any) -> list[Tensor]:
    tensors, seeds, seeded, needed = arguments[4:]
    return list(_Pullback.apply(arguments[:4], tuple(seeded), tuple(needed), *tensors, *seeds))  # type: ignore[no-untyped-call]


register_derivatives(library, "launch", _record_launch)
register_derivatives(library, "pullback", _record_pullback)

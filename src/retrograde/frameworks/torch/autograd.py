"""Derivatives of a launch. Plain eager calls have a quicker way in to them than the operators and torch.func."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from retrograde.errors import Error
from retrograde.frameworks.batching import is_vectorised, one_by_one, vectorised
from retrograde.frameworks.derivatives import Batch, DerivativeTerm, Multilinear, Point, Sparse
from retrograde.frameworks.execution import TICKET, VARIABLES, Form
from retrograde.frameworks.interface import Flat
from retrograde.frameworks.registration import asked_for, register_derivatives
from retrograde.frameworks.torch.operators import Prepared, TorchArrays, find_form, library, prepare, send_counts
from retrograde.frameworks.tracing import is_traced

Call = Sequence[Any]

_native: Any = torch._C
PLAIN = frozenset((Tensor, torch.nn.Parameter))


class ChangedInPlace(Error, RuntimeError):
    """Also a RuntimeError, as PyTorch's own is."""


def is_plain(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and nothing is tracing or transforming the call."""
    if is_traced(_native):
        return False
    for tensor in tensors:
        if type(tensor) not in PLAIN or tensor.is_meta or not _native._has_storage(tensor):
            return False
    return forward_ad._current_level < 0


def apply(call: Call, tensors: Sequence[Tensor]) -> Any:
    """The launch's results. A plain eager call skips the dispatcher, which would double its time."""
    if is_plain(tensors):
        if torch.is_grad_enabled() and _native._any_requires_grad(*tensors):
            return _apply_eagerly(call, *tensors)
        return prepare(call, tensors).forward(tensors)
    return torch.ops.retrograde.launch(*call, tensors)


def _expecting_gradients(call: Call, form: Form, tensors: Sequence[Tensor]) -> Call:
    """The call, marked so that its forward pass keeps what the gradients that are required will need."""
    needed = {*form.needed, *(at for at, tensor in enumerate(tensors) if tensor.requires_grad)}
    return call[0], Flat(call[1], (), (), ()).marked(needed=sorted(needed)).layout, *call[2:]


class _Operators(TorchArrays):
    """Runs the calls that derive from one with this key."""

    def __init__(self, key: str) -> None:
        self.key = key

    def _call(self, point: Point) -> Call:
        return self.key + point.suffix, point.flat.layout, point.flat.integers, point.flat.floats

    def launch(self, point: Point) -> Any:
        return apply(self._call(point), point.flat.arrays)

    def pullback(self, point: Point, seeds: Sparse, needed: Sequence[int]) -> Any:
        given = seeds | {code: tensor for code, tensor in point.residuals.items() if code in point.form.residuals}
        return torch.ops.retrograde.pullback(*self._call(point), point.flat.arrays, [*given.values()], [*given], needed)


def saved_tensors(ctx: Any, form: Form) -> Sequence[Tensor]:
    try:
        saved: Sequence[Tensor] = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        what = "an input" if form.residuals.keys() <= {VARIABLES, TICKET} else "an input or an output"
        raise ChangedInPlace(
            f"{what} of {form.function.signature.name} has been modified by an inplace operation since the forward "
            "pass, and its gradient needs the old values: change a clone of it instead"
        ) from error
    return saved


def _save(
    ctx: Any, call: Call, form: Form, tensors: Sequence[Tensor], results: Sequence[Tensor], ready: Prepared | None
) -> Sequence[Tensor]:
    ctx.saved_call = call, form, ready  # the form keeps the function's key alive
    saved = (*tensors, *[results[at] for at in form.residuals.values()]) if form.residuals else tensors
    ctx.save_for_backward(*saved)
    ctx.set_materialize_grads(False)
    return saved


def _derive(call: Call, derivative: Multilinear) -> Sequence[Tensor]:
    arguments = call, derivative.term, *derivative.operands
    if is_vectorised(arguments):
        return vectorised(_map_derivative, arguments)
    return _MultilinearNode.apply(*arguments)  # type: ignore[no-untyped-call, no-any-return]


def cotangents(call: Call, derivative: Multilinear, given: Sparse, need: Sequence[bool]) -> list[Tensor | None]:
    found: dict[int, Tensor] = {}
    for transposed, positions in derivative.transposed(given, need):
        found.update(zip(positions, _derive(call, transposed), strict=True))
    return [*map(found.get, range(len(need)))]


def _tangents(call: Call, derivative: Multilinear, tangents: Sequence[Tensor | None]) -> list[Tensor]:
    """Of each item of its open slot."""
    terms = [_derive(call, term) for term in derivative.along(tangents)]
    return [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]


def _map(
    function: Any, size: int, axes: Sequence[Any], call: Call, term: DerivativeTerm, operands: Sequence[Tensor]
) -> Any:
    """A batch of calls of `function`, which takes a call and the operands; and the results' batch axes."""
    form, flat, _ = find_form(call, _items(operands, axes)[: len(Multilinear.of(term, operands).arrays)])
    if batch := Batch.of(form, flat, term, operands, axes, size, _Operators(call[0])):
        results, result_axes = batch.results(function((call[0], batch.flat.layout, *call[2:]), *batch.operands))
        return tuple(results), tuple(result_axes)
    return one_by_one(function, size, (None, *axes), (call, *operands))


def _items(operands: Sequence[Tensor], axes: Sequence[int | None]) -> list[Tensor]:
    """Tensors with the shapes and dtypes of one item."""
    shapes = [[n for at, n in enumerate(one.shape) if at != axis] for one, axis in zip(operands, axes, strict=True)]
    return [torch.empty(shape, dtype=one.dtype, device="meta") for one, shape in zip(operands, shapes, strict=True)]


def _map_derivative(size: int, axes: Sequence[Any], call: Call, term: DerivativeTerm, *operands: Tensor) -> Any:
    def derive(call: Call, *operands: Tensor) -> Sequence[Tensor]:
        return _derive(call, Multilinear.of(term, operands))

    return _map(derive, size, axes[2:], call, term, operands)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        ready, kept = prepare(call, tensors), list[Tensor]()
        form = ready.passes.form
        if form.keeps_run:
            ready = prepare(_expecting_gradients(call, form, tensors), tensors)
        elif not form.execution.backward:
            ready, kept = ready.keeping(tensors)
        results = ready.forward([*tensors, *kept])
        if kept:
            send_counts(ready.own, kept[0], ready.passes.like.stream())
        _save(ctx, call, ready.passes.form, [*tensors, *kept], results, ready)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, form, ready), need = ctx.saved_call, ctx.needs_input_grad
        saved, count = saved_tensors(ctx, form), len(need) - 1
        seeds = {at: grad for at, grad in enumerate(grads) if grad is not None}
        end = len(saved) - len(form.residuals)  # of the inputs, and of what the forward pass kept beside them
        given = [*seeds.values(), *saved[end:]]
        if not (seeds and ready and not torch.is_grad_enabled() and is_plain(given)):
            return None, *cotangents(call, Multilinear.value(form, saved[:count], saved[end:]), seeds, need[1:])
        needed = tuple([at for at in range(count) if need[at + 1]])
        gradients: list[Tensor | None] = [None] * len(need)
        for at, gradient in zip(needed, ready.backward(saved[:end], given, (*seeds, *form.residuals), needed)):  # noqa: B905
            gradients[at + 1] = gradient
        return tuple(gradients)


# `Function.apply` only looks for transforms first, and takes a tenth of a small call's time.
_apply_eagerly: Any = super(torch.autograd.Function, _Eager).apply


class _Transformable(_Eager):
    """The form that torch.func requires, whose calls are slower."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(torch.ops.retrograde.launch(*call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, *tensors = inputs
        ctx.save_for_forward(*_save(ctx, call, find_form(call, tensors)[0], tensors, output, None))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (call, form, _), saved, count = ctx.saved_call, ctx.saved_tensors, len(tangents)
        found = _tangents(call, Multilinear.value(form, saved[:count], saved[count:]), tangents)
        return tuple(map(dict(zip(form.float_results, found, strict=False)).get, range(len(form.dtypes))))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], call: Call, *tensors: Tensor) -> Any:
        return _map(_record, info.batch_size, axes[1:], call, DerivativeTerm(), tensors)


class _MultilinearNode(torch.autograd.Function):
    """A `Multilinear` that is itself differentiated or mapped."""

    @staticmethod
    def forward(call: Call, term: DerivativeTerm, *operands: Tensor) -> tuple[Tensor, ...]:
        derivative = Multilinear.of(term, operands)
        form, flat, _ = find_form(call, derivative.arrays)
        return tuple(derivative.evaluate(form, flat, _Operators(call[0])))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, term, *operands = inputs
        ctx.saved_call = call, find_form(call, Multilinear.of(term, operands).arrays)[0], term
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, form, term = ctx.saved_call
        given = {at: grad for at, grad in zip(term.slots[term.open], grads, strict=True) if grad is not None}
        return None, None, *cotangents(call, Multilinear.of(term, saved_tensors(ctx, form)), given, asked_for(ctx))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        call, form, term = ctx.saved_call
        return tuple(_tangents(call, Multilinear.of(term, saved_tensors(ctx, form)), tangents[2:]))

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
        return _map_derivative(info.batch_size, axes, *arguments)


def _record(call: Call, *tensors: Tensor) -> list[Tensor]:
    if torch.is_grad_enabled() and (form := find_form(call, tensors)[0]).keeps_run:
        call = _expecting_gradients(call, form, tensors)
    return list(_Transformable.apply(call, *tensors))  # type: ignore[no-untyped-call]


def _record_pullback(*arguments: Any) -> list[Tensor]:
    tensors, given, seeded, needed = arguments[4:]
    seeds, residuals = ({at: one for at, one in zip(seeded, given, strict=True) if (at < 0) == kept} for kept in (0, 1))
    return list(_derive(arguments[:4], Multilinear(tensors, residuals, [seeds, dict.fromkeys(needed)], 1)))


register_derivatives(library, "launch", lambda *arguments: _record(arguments[:4], *arguments[4]))
register_derivatives(library, "pullback", _record_pullback)

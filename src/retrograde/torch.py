"""A kernel as a PyTorch operator.

All kernels go through two operators, `retrograde::launch` and `retrograde::pullback`, which take flat lists. Plain
eager calls skip the dispatcher, which would double their time.
"""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Sequence
from typing import Any

from retrograde.errors import ArgumentError, Error

try:
    import torch
except ImportError:
    raise Error("rg.torch needs PyTorch, which is not installed: pip install torch") from None
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad

from retrograde.frameworks.execution import Execution, Form
from retrograde.frameworks.interface import Callback, Flat, Interface, Outputs
from retrograde.frameworks.steps import Steps
from retrograde.ir.types import Scalar
from retrograde.module import target_of
from retrograde.runtime.torch_arrays import DTYPES, NAMES, TorchArray

__all__ = ["function"]

_native: Any = torch._C
_executions: weakref.WeakValueDictionary[str, Execution] = weakref.WeakValueDictionary()
_serial = itertools.count()
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_MOST_REMEMBERED = 256  # calls of one function


def function(
    kernel: object,
    *,
    outputs: Outputs,
    launch: Callback,
    cast_inputs: torch.dtype | None = None,
    deterministic: bool = False,
    scratch_limit: int | None = None,
) -> Function:
    """A differentiable function that takes the kernel's other parameters and returns its `outputs`.

    Each of `outputs` has a callback that gives its shape, or is "inout". `launch` gives (grid, block) or (grid, block,
    shared_mem). Callbacks get the inputs by name. Under autocast, floating-point arrays are cast to `cast_inputs`.
    """
    target = target_of(kernel, "rg.torch.function")
    if cast_inputs is not None and not (isinstance(cast_inputs, torch.dtype) and cast_inputs.is_floating_point):
        raise ArgumentError(f"cast_inputs needs a floating-point dtype such as torch.float32, got {cast_inputs!r:.80}")
    interface = Interface(target, outputs, launch, (int, torch.SymInt), (Tensor,))
    return Function(Execution(target, interface, deterministic, scratch_limit), cast_inputs)


class Function(CustomOpDef):
    """What `function` gives. It derives from PyTorch's class only so that `torch.library.opcheck` takes it."""

    def __init__(self, execution: Execution, cast_inputs: torch.dtype | None) -> None:
        self._execution, self._interface, self._cast_inputs = execution, execution.interface, cast_inputs
        # PyTorch keeps compiled graphs on disk under their arguments, so the key must change with the source.
        digest = execution.target.library.source.digest[:16]
        self._key = f"{execution.target.name} to {', '.join(self._interface.output_names)} {digest} {next(_serial)}"
        _executions[self._key] = execution

    def __repr__(self) -> str:
        interface = self._interface
        return f"<PyTorch function {interface.name}({', '.join(interface.input_names)})>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        flat = self._interface.flatten(args, keywords)
        if self._cast_inputs is not None:
            flat.arrays = [_autocast(tensor, self._cast_inputs) for tensor in flat.arrays]
        call = (self._key, flat.layout, flat.integers, flat.floats)
        if torch.compiler.is_compiling():
            return flat.arrange(torch.ops.retrograde.launch(*call, flat.arrays))
        return flat.arrange(_apply(call, flat.arrays))

    def __deepcopy__(self, _: object) -> Function:
        return self  # it holds no state, and a model that has one must be copyable

    @functools.cached_property
    def _opoverload(self) -> Any:  # type: ignore[override]
        """An operator that takes the same arguments as a call does, and is made of that call."""
        target, interface = self._execution.target, self._interface
        types: Sequence[object]
        if target.fixed:
            types = [parameter.type for parameter in target.fixed.signature.parameters]
        else:
            assert target.open
            types = [None if p.is_array else p.scalar or Scalar.F64 for p in target.open.candidates[0].parameters]
        kinds = [
            ("float" if ctype.is_float else "SymInt") if isinstance(ctype, Scalar) else "Tensor?"
            for name, ctype in zip(target.parameter_names, types, strict=True)
            if name in interface.input_names
        ]
        name = re.sub(r"\W+", "_", self._key, flags=re.ASCII)
        parameters = ", ".join(f"{kind} input{at}" for at, kind in enumerate(kinds))
        _library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(interface.output_names))})")
        _library.impl(name, self.__call__, "CompositeImplicitAutograd")
        return getattr(torch.ops.retrograde, name).default


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `torch.amp.custom_fwd`, except that a scalar keeps its precision."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.dim() > 0
    return tensor.to(dtype) if eligible and torch.is_autocast_enabled(tensor.device.type) else tensor


# The two operators.


def _form(call: Sequence[Any], tensors: Sequence[Tensor]) -> tuple[Form, Flat, torch.device]:
    key, layout, integers, floats = call
    execution, flat = _executions.get(key), Flat(layout, tensors, integers, floats)
    if execution is None:
        raise Error(f"the function for {key.split(' to ')[0]} no longer exists: keep what rg.torch.function returned")
    form = execution.form(flat, [NAMES[tensor.dtype] for tensor in tensors])
    devices = [tensors[index].device for index in form.pointers or form.scalars] or [torch.get_default_device()]
    return form, flat, next((device for device in devices if device.type != "cpu"), devices[0])


class _Prepared:
    """All that is decided for calls that differ only in their tensors' contents. Its methods are their whole cost."""

    def __init__(self, form: Form, flat: Flat, device: torch.device, numbers: Sequence[Any]) -> None:
        self.form, self.device, self._like = form, device, TorchArray(torch.empty(0, device=device))
        kinds = [(array.shape, array.dtype, array.device) for array in map(TorchArray, flat.arrays)]
        self._steps = Steps(form, flat, kinds, numbers, self._like.device)
        self._results = [(shape, DTYPES[dtype]) for shape, dtype in zip(self._steps.shapes, form.dtypes, strict=True)]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [*map(_dense, tensors)]
        results = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in self._results]
        self._steps.forward([tensor.data_ptr() for tensor in tensors + results], self._like.stream(), self._like)
        return results

    def backward(
        self, tensors: Sequence[Tensor], seeds: Sequence[Tensor], seeded: Sequence[int], needed: Sequence[int]
    ) -> list[Tensor]:
        form, dense = self.form, [*map(_dense, (*tensors, *seeds))]
        gradients = [
            torch.empty(tensors[at].shape, dtype=DTYPES[form.gradient_dtypes[at]], device=self.device)
            if at in form.scalars
            else torch.empty_like(dense[at])
            for at in needed
        ]
        addresses = [tensor.data_ptr() for tensor in dense + gradients]
        self._steps.backward(seeded, needed).run(addresses, self._like.stream(), self._like)
        return [g.to(tensors[at]) for at, g in zip(needed, gradients, strict=True)] if form.scalars else gradients


def _prepare(call: Sequence[Any], tensors: Sequence[Tensor]) -> _Prepared:
    key = (*call[:2], *call[2], *map(float.hex, call[3]), *[(t.shape, t.dtype, t.device) for t in tensors])
    execution = _executions.get(call[0])
    memory = execution.memory if execution else {}
    prepared: _Prepared | None = memory.get(key)
    if prepared is None:
        form, flat, device = _form(call, tensors)
        numbers = [TorchArray(tensors[at]).item() if tensors[at].numel() else 0 for at in form.scalars]
        exact = (key, repr(numbers)) if numbers else key  # a scalar in a tensor must be read on every call
        if len(memory) > _MOST_REMEMBERED:
            memory.clear()
        prepared = memory.get(exact) or memory.setdefault(exact, _Prepared(form, flat, device, numbers))
    return prepared


def _dense(tensor: Tensor) -> Tensor:
    """Kernels may assume what a fresh tensor has: no gaps, and an address that suits `float4`."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % 16 or tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _launch(*arguments: Any) -> list[Tensor]:
    return _prepare(arguments[:4], arguments[4]).forward(arguments[4])


def _pullback(*arguments: Any) -> list[Tensor]:
    return _prepare(arguments[:4], arguments[4]).backward(*arguments[4:])


def _fake_launch(*arguments: Any) -> list[Tensor]:
    form, flat, device = _form(arguments[:4], arguments[4])
    pairs = zip(form.shapes(flat), form.dtypes, strict=True)
    return [torch.empty(shape, dtype=DTYPES[dtype], device=device) for shape, dtype in pairs]


def _fake_pullback(*arguments: Any) -> list[Tensor]:
    tensors, _, _, needed = arguments[4:]
    return [tensors[at].new_empty(tensors[at].shape) for at in needed]


# Autograd. The operator, plain eager calls and torch.func each need their own way in to the same two steps.


def _save(
    ctx: Any, call: Sequence[Any], tensors: Sequence[Tensor], results: Sequence[Tensor], ready: _Prepared | None = None
) -> None:
    form = ready.form if ready else _form(call, tensors)[0]
    ctx.saved_call = call, form, ready  # the form keeps the function's key alive
    ctx.save_for_backward(*tensors, *(results[-1:] if form.variables else ()))
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, need: Sequence[bool], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    call, form, ready = ctx.saved_call
    try:
        saved = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise ChangedInPlace(
            f"an input of {form.function.signature.name} has been modified by an inplace operation since the forward "
            "pass, and its gradient needs the old values: change a clone of it instead"
        ) from error
    tensors = saved[: len(need)]
    if form.variables:  # the variables' bytes go in place of their result's seed
        grads = [*grads[:-1], saved[-1]]
    seeded = [at for at, grad in enumerate(grads) if grad is not None]
    needed, seeds = [at for at, wanted in enumerate(need) if wanted], [grads[at] for at in seeded]
    if not needed or not seeded:
        return [None] * len(tensors)
    if ready and not torch.is_grad_enabled() and _is_plain(seeds):
        found = ready.backward(tensors, seeds, seeded, needed)
    else:
        found = _Pullback.apply(call, tuple(seeded), tuple(needed), *tensors, *seeds)  # type: ignore[no-untyped-call]
    by_index = dict(zip(needed, found, strict=True))
    return [by_index.get(at) for at in range(len(tensors))]


class ChangedInPlace(Error, RuntimeError):
    """Also a RuntimeError, as PyTorch's own is."""


def _is_plain(tensors: Sequence[Any]) -> bool:
    """Whether these are ordinary tensors, and nothing is tracing or transforming the call."""
    if _native._len_torch_dispatch_stack() or _native._are_functorch_transforms_active() or _native._is_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.is_meta or not _native._has_storage(tensor):
            return False
    return forward_ad._current_level < 0


def _apply(call: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    if _is_plain(tensors):
        if torch.is_grad_enabled() and _native._any_requires_grad(*tensors):
            return _Eager.apply(call, *tensors)  # type: ignore[no-untyped-call]
        return _launch(*call, tensors)
    if _native._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _Transformable.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return torch.ops.retrograde.launch(*call, tensors)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        ready = _prepare(call, tensors)
        results = ready.forward(tensors)
        _save(ctx, call, tensors, results, ready)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], grads)


def _one_by_one(apply: Any, size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> tuple[Any, int]:
    """A kernel has no batch dimension to spare, so under `vmap` it is launched for each item."""
    if not size:
        raise ArgumentError("a kernel cannot be mapped over an empty batch")
    items = [
        apply(
            *(
                value.select(axis, at) if isinstance(axis, int) else value
                for value, axis in zip(arguments, axes, strict=True)
            )
        )
        for at in range(size)
    ]
    return tuple(torch.stack(column) for column in zip(*items, strict=True)), 0


class _Transformable(_Eager):
    """The form that torch.func requires, whose calls are slower."""

    @staticmethod
    def forward(call: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(torch.ops.retrograde.launch(*call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise Error(
            f"{ctx.saved_call[1].function.signature.name} has no forward-mode derivative: use backward, grad or vjp"
        )

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], call: Sequence[Any], *tensors: Tensor) -> tuple[Any, int]:
        return _one_by_one(_Transformable.apply, info.batch_size, axes, (call, *tensors))


class _Pullback(torch.autograd.Function):
    """Stands in the graph of a gradient, so that differentiating it again is an error and not a silent zero."""

    @staticmethod
    def forward(call: Sequence[Any], seeded: Sequence[int], needed: Sequence[int], *both: Tensor) -> tuple[Tensor, ...]:
        tensors, seeds = both[: -len(seeded)], both[-len(seeded) :]
        return tuple(torch.ops.retrograde.pullback(*call, tensors, seeds, seeded, needed))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.name = _executions[inputs[0][0]].target.name

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise Error(f"{ctx.name} has no second derivative: detach its gradient, or leave out create_graph=True")

    jvp = backward

    @staticmethod
    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return _one_by_one(_Pullback.apply, info.batch_size, axes, arguments)


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs[:4], inputs[4], output)


def _operator_gradients(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    *others, need = ctx.needs_input_grad
    return *([] if other == [] else None for other in others), _gradients(ctx, need, grads)  # PyTorch's pytrees


_CALL = "str function, str layout, SymInt[] integers, float[] floats, Tensor[] tensors"
_library: Any = torch.library.Library("retrograde", "FRAGMENT")
for _name, _more, _real, _fake in (
    ("launch", "", _launch, _fake_launch),
    ("pullback", ", Tensor[] seeds, int[] seeded, int[] needed", _pullback, _fake_pullback),
):
    _library.define(f"{_name}({_CALL}{_more}) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _disable_dynamo(_real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"retrograde::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "retrograde::launch", _operator_gradients, setup_context=_save_for_operator, lib=_library
)

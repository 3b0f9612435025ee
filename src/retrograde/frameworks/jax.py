"""A kernel as a JAX function. XLA calls back with its own buffers and stream, so no array is copied."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from retrograde.errors import ArgumentError, Error

try:
    import jax
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:
    raise Error("rg.jax needs JAX 0.8 or later, which is not installed: pip install --upgrade jax") from None

from retrograde.api.gradient import checked_options
from retrograde.api.module import target_of
from retrograde.frameworks.execution import Execution, Form, is_inexact
from retrograde.frameworks.interface import Callback, Flat, Interface, Outputs
from retrograde.frameworks.passes import Passes, Wanted
from retrograde.runtime.arrays.borrowed import BorrowedArray
from retrograde.runtime.arrays.foreign import dlpack_place
from retrograde.runtime.arrays.views import dtype_name
from retrograde.runtime.device import CPU

__all__ = ["function"]

_this_thread = threading.local()


def function(
    kernel: object,
    *,
    outputs: Outputs,
    launch: Callback,
    cast_inputs: Any = None,
    deterministic: bool = False,
    scratch_limit: int | None = None,
) -> Callable[..., Any]:
    """As `rg.torch.function`, for `jit`, `grad`, `vmap` and `shard_map`.

    JAX has no autocast to turn on or off, so with `cast_inputs`, floating-point arrays are always cast to it.
    """
    target = target_of(kernel, "rg.jax.function")
    try:
        dtype = None if cast_inputs is None else numpy.dtype(cast_inputs)
    except TypeError:
        raise ArgumentError(f"cast_inputs needs a dtype such as jnp.float32, got {cast_inputs!r:.80}") from None
    interface = Interface(target, outputs, launch, (int,), (jax.Array, numpy.ndarray))
    execution = Execution(target, interface, checked_options(deterministic, scratch_limit), scratch_limit)

    def call(*args: Any, **keywords: Any) -> Any:
        flat = interface.flatten(args, keywords)
        arrays = [jax.numpy.asarray(array) for array in flat.arrays]
        if dtype is not None:
            arrays = [a.astype(dtype) if a.ndim and "float" in dtype_name(a.dtype) else a for a in arrays]
        form = execution.form(flat, [dtype_name(array.dtype) for array in arrays])
        step = _Step(form, flat.layout, tuple(flat.integers), tuple(map(float.hex, flat.floats)))
        step.passes(arrays)  # a bad argument is refused now, not from inside XLA
        results = _differentiable(step, *_vary_alike(arrays, arrays))
        if form.function.signature.variables:
            _this_thread.has_called = True
            target.library.before_setting.add(_wait_for_calls)
            jax.block_until_ready(results)  # a kernel's launch may change them too
        return flat.arrange(results)

    call.__name__ = call.__qualname__ = target.name
    return call


def _wait_for_calls() -> None:
    """JAX runs calls later, and under a transformation their results are out of our reach, so this waits for all.

    Not in a thread that makes no calls, as that may be running a callback of the very work that it would wait for.
    """
    if not hasattr(_this_thread, "has_called"):
        return
    for array in jax.live_arrays():
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # that is for whoever uses the array
            array.block_until_ready()


class _Step(NamedTuple):
    """All of a call but its arrays. It is hashable, so that JAX compiles it once."""

    form: Form
    layout: str
    integers: tuple[int, ...]
    floats: tuple[str, ...]  # in hexadecimal, which tells -0.0 from 0.0 and lets a NaN equal itself

    def passes(self, arrays: Sequence[Any]) -> Passes:
        flat = Flat(self.layout, arrays, self.integers, [float.fromhex(text) for text in self.floats])
        return Passes(self.form, flat, [(array.shape, dtype_name(array.dtype), CPU) for array in arrays])


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _vary_alike(arrays: Sequence[Any], models: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark `arrays` as differing between devices wherever one of `models` does.

    On an input that all devices share, this is what makes JAX sum its gradient over them.
    """
    axes = frozenset[str]().union(*map(_varying_axes, models))
    lacking = [tuple(sorted(axes - _varying_axes(array))) for array in arrays]
    return [jax.lax.pcast(a, names, to="varying") if names else a for a, names in zip(arrays, lacking, strict=True)]


def _buffer(buffer: Any) -> BorrowedArray:
    return BorrowedArray(buffer.shape, dtype_name(buffer.dtype), *dlpack_place(buffer.__dlpack__()))


def _call_back(
    step: _Step, passes: Passes, wanted: Wanted | None, kinds: Sequence[tuple[Any, str]], arrays: Sequence[Any]
) -> list[Any]:
    """Results of these shapes and dtypes, which one of the `passes` fills from the arrays."""
    floats = [float.fromhex(text) for text in step.floats]

    def callback(context: Any, results: Sequence[Any], *inputs: Any) -> None:
        buffers = [_buffer(buffer) for buffer in (*inputs, *results)]
        like = buffers[len(inputs)]
        stream = 0 if like.device == CPU else context.stream
        scalars = [buffers[index].item(stream) for index in step.form.scalars]
        passes.run(wanted, [buffer.address for buffer in buffers], floats, scalars, like, stream)

    @jax.custom_jvp  # type: ignore[untyped-decorator]
    def opaque(*inputs: Any) -> list[Any]:
        described = [jax.ShapeDtypeStruct(tuple(shape), dtype) for shape, dtype in kinds]
        return _vary_alike(buffer_callback(callback, described, vmap_method="sequential")(*inputs), inputs)

    def refuse(*_: object) -> None:
        raise Error("a kernel has no second or forward-mode derivative: use one level of jax.grad or jax.vjp")

    for _, dtype in kinds:
        if jax.dtypes.canonicalize_dtype(dtype).name != dtype:
            raise ArgumentError(f"the kernel has {dtype} results: call jax.config.update('jax_enable_x64', True)")
    opaque.defjvp(refuse)
    return list(opaque(*arrays)) if kinds else []


@functools.partial(jax.jit, static_argnums=0)
def _forward(step: _Step, *arrays: Any) -> list[Any]:
    passes = step.passes(arrays)
    return _call_back(step, passes, None, list(zip(passes.shapes, step.form.dtypes, strict=True)), arrays)


@functools.partial(jax.jit, static_argnums=0)
def _pullback(step: _Step, arrays: Sequence[Any], seeds: dict[int, Any], needed: dict[int, None]) -> dict[int, Any]:
    wanted = tuple(seeds), tuple(needed)
    step.form.instance(*wanted)  # what cannot be differentiated is refused now, not from inside XLA
    kinds = [(arrays[at].shape, step.form.gradient_dtypes[at]) for at in needed]
    gradients = _call_back(step, step.passes(arrays), wanted, kinds, [*arrays, *seeds.values()])
    return {at: gradient.astype(arrays[at].dtype) for at, gradient in zip(needed, gradients, strict=True)}


def _remember(step: _Step, *primals: Any) -> tuple[list[Any], Any]:
    arrays = [primal.value for primal in primals]
    needed = {at: None for at, p in enumerate(primals) if p.perturbed and is_inexact(dtype_name(p.value.dtype))}
    results = _forward(step, *arrays)
    variables = {len(results) - 1: results[-1]} if step.form.function.signature.variables else {}
    return results, (arrays, needed, variables)


def _backward(step: _Step, saved: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
    arrays, needed, variables = saved
    seeds = {
        at: seed
        for at, seed in enumerate(cotangents)
        if is_inexact(step.form.dtypes[at]) and not isinstance(seed, jax.custom_derivatives.SymbolicZero)
    }
    gradients = _pullback(step, arrays, seeds | variables, needed) if seeds and needed else {}
    return tuple(gradients.get(at) for at in range(len(arrays)))


_differentiable = jax.custom_vjp(lambda step, *arrays: _forward(step, *arrays), nondiff_argnums=(0,))
_differentiable.defvjp(_remember, _backward, symbolic_zeros=True)

"""A kernel or a host function as a JAX function."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from retrograde.errors import ArgumentError, Error

try:
    import jax
    import jax.experimental.buffer_callback
except ImportError:
    raise Error("rg.jax needs JAX 0.8 or later, which is not installed: pip install --upgrade jax") from None

from retrograde.api.module import target_of
from retrograde.frameworks.derivatives import DerivativeTerm
from retrograde.frameworks.execution import Backward, Execution, Form, checked_settings
from retrograde.frameworks.explaining import explain_call
from retrograde.frameworks.interface import Callback, Flat, Interface, Outputs
from retrograde.frameworks.jax.callbacks import passes_of
from retrograde.frameworks.jax.primitive import StaticCall, bind
from retrograde.frameworks.parameters import with_outputs
from retrograde.runtime.arrays.views import dtype_name

__all__ = ["function"]

_this_thread = threading.local()


def function(
    kernel: object,
    *,
    outputs: Outputs,
    launch: Callback | None = None,
    backward: Backward | None = None,
    cast_inputs: Any = None,
    deterministic: bool = False,
    scratch_limit: int | None = None,
    tune: bool = False,
) -> Callable[..., Any]:
    """As `rg.torch.function`, for all of JAX's transformations.

    JAX has no autocast to turn on or off, so with `cast_inputs`, floating-point arrays are always cast to it.
    """
    target, outputs = with_outputs(target_of(kernel, "rg.jax.function"), outputs)
    try:
        dtype = None if cast_inputs is None else numpy.dtype(cast_inputs)
    except TypeError:
        raise ArgumentError(f"cast_inputs needs a dtype such as jnp.float32, got {cast_inputs!r:.80}") from None
    interface = Interface(target, outputs, launch, (int,), (jax.Array, numpy.ndarray))
    settings = checked_settings({"deterministic": deterministic, "scratch_limit": scratch_limit, "tune": tune})
    execution = Execution(target, interface, *settings, backward=backward)

    def flatten(args: Sequence[Any], keywords: dict[str, Any]) -> tuple[Form, Flat]:
        flat = interface.flatten(args, keywords)
        arrays = [jax.numpy.asarray(array) for array in flat.arrays]
        if dtype is not None:
            arrays = [a.astype(dtype) if a.ndim and "float" in dtype_name(a.dtype) else a for a in arrays]
        form, flat.arrays = execution.form(flat, [dtype_name(array.dtype) for array in arrays]), arrays
        passes_of(form, flat)  # a bad argument is refused now, not from inside XLA
        for result in form.dtypes:
            if jax.dtypes.canonicalize_dtype(result).name != result:
                raise ArgumentError(
                    f"{target.name} has {result} results: call jax.config.update('jax_enable_x64', True)"
                )
        return form, flat

    def call(*args: Any, **keywords: Any) -> Any:
        form, flat = flatten(args, keywords)
        floats = tuple(map(float.hex, flat.floats))
        results = bind(StaticCall(execution, flat.layout, tuple(flat.integers), floats), DerivativeTerm(), *flat.arrays)
        if form.function.signature.variables:
            _this_thread.has_called = True
            target.library.before_setting.add(_wait_for_calls)
            jax.block_until_ready(results)  # a kernel's launch may change them too
        return flat.arrange(results)

    def explain(*args: Any, profile: bool = False, **keywords: Any) -> str:
        """What the backward pass of this call does, for all its arrays of floats. It works on the host's copies."""
        form, flat = flatten(args, keywords)
        flat.arrays = [numpy.array(array) for array in flat.arrays]
        return explain_call(form, flat, (), numpy.zeros, profile=profile)

    call.__name__ = call.__qualname__ = target.name
    call.explain = explain  # type: ignore[attr-defined]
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

"""A kernel or a host function as a PyTorch operator."""

from __future__ import annotations

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from retrograde.errors import ArgumentError, Error

try:
    import torch
except ImportError:
    raise Error("rg.torch needs PyTorch, which is not installed: pip install torch") from None
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from retrograde.api.module import target_of
from retrograde.dispatch.learned import version_of
from retrograde.dispatch.saving import FORMAT, require_format
from retrograde.frameworks.execution import Backward, checked_settings
from retrograde.frameworks.interface import Callback, Flat, Inputs, Interface, Outputs
from retrograde.frameworks.parameters import with_outputs
from retrograde.frameworks.pickling import picklable
from retrograde.frameworks.torch import keys
from retrograde.frameworks.torch.autograd import apply
from retrograde.frameworks.torch.operators import explain_launch, find_form, library
from retrograde.frameworks.torch.warm import WarmLaunch, can_be_warm, signature
from retrograde.ir.types import Scalar
from retrograde.runtime.arrays.torch import layout_test
from retrograde.runtime.memo import Memo

__all__ = ["function"]

_serial = itertools.count()


def function(
    kernel: object,
    *,
    outputs: Outputs,
    launch: Callback | None = None,
    backward: Backward | None = None,
    cast_inputs: torch.dtype | None = None,
    deterministic: bool = False,
    scratch_limit: int | None = None,
    tune: bool = False,
) -> Function:
    """A differentiable function that takes a kernel's or host function's other parameters and returns its `outputs`.

    Each of `outputs` has a callback that gives its shape, or is "inout". A kernel's `launch` gives (grid, block) or
    (grid, block, shared_mem). Callbacks get the inputs by name. `backward(a, seeds)` replaces the generated backward
    pass, and gives a dict of gradients. Under autocast, floating-point arrays are cast to `cast_inputs`.
    """
    settings = {"deterministic": deterministic, "scratch_limit": scratch_limit, "tune": tune}
    return Function(kernel, {"outputs": outputs, "launch": launch, "backward": backward}, cast_inputs, settings)


class Function(CustomOpDef):
    """What `function` gives. It derives from PyTorch's class only so that `torch.library.opcheck` takes it."""

    def __init__(
        self, kernel: object, callbacks: dict[str, Any], cast_inputs: torch.dtype | None, settings: dict[str, Any]
    ) -> None:
        if cast_inputs is not None and not (isinstance(cast_inputs, torch.dtype) and cast_inputs.is_floating_point):
            raise ArgumentError(
                f"cast_inputs needs a floating-point dtype such as torch.float32, got {cast_inputs!r:.80}"
            )
        checked_settings(settings)
        self._target, outputs = with_outputs(target_of(kernel, "rg.torch.function"), callbacks["outputs"])
        self._interface = Interface(self._target, outputs, callbacks["launch"], keys.INTEGERS, keys.ARRAYS)
        self._key = keys.register(self._target, outputs, settings, callbacks["backward"])
        self._kernel, self._cast_inputs, self._settings = kernel, cast_inputs, settings
        self._callbacks = callbacks | {"outputs": outputs}
        self._learned, fixed = self._target.library.learned, self._target.fixed
        self._variables = [one.name for one in (fixed.signature if fixed else self._target.library.source).variables]
        self._warm = Memo[tuple[Callable[..., bool], WarmLaunch, Flat]](256)

    def __repr__(self) -> str:
        interface = self._interface
        return f"<PyTorch function {interface.name}({', '.join(interface.asked_names)})>"

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            call, flat = self._flatten(args, keywords)
            return flat.arrange(torch.ops.retrograde.launch(*call, flat.arrays))
        interface, key, answers = self._interface, None, None
        is_simple = not (keywords or self._learned or self._cast_inputs) and len(args) == len(interface.asked_names)
        if is_simple and (given := signature(args)):
            answers = interface.ask(Inputs(dict(zip(interface.asked_names, args))))  # noqa: B905
            try:
                found = self._warm.get(key := (*given.key, *answers))
            except TypeError:  # a callback gave a list
                found = self._warm.get(key := (*given.key, repr(answers)))
            if found and found[0](*given.tensors):
                return found[2].arrange(found[1](given.tensors, given.floats))
        call, flat = self._flatten(args, keywords, answers)
        tensors, flat.arrays = flat.arrays, []
        results = apply(call, tensors)
        if key and key not in self._warm and can_be_warm(find_form(call, tensors)[0], tensors):
            self._warm.keep(key, (layout_test(tensors), WarmLaunch(call, tensors), flat))
        return flat.arrange(results)

    def _flatten(
        self, args: Sequence[Any], keywords: dict[str, Any], answers: Sequence[Any] | None = None
    ) -> tuple[tuple[Any, ...], Flat]:
        names = [name for name in self._variables if name in self._learned] if self._learned else ()
        flat, key = self._interface.flatten(args, keywords, [*map(self._value_of, names)], answers), self._key
        count = len(flat.arrays) - len(names)
        if self._cast_inputs is not None:
            flat.arrays[:count] = [_autocast(tensor, self._cast_inputs) for tensor in flat.arrays[:count]]
        if names:
            devices = [tensor.device for tensor in flat.arrays[:count] if tensor.dim()]
            flat.arrays[count:] = [value.to(devices[0]) if devices else value for value in flat.arrays[count:]]
            key += "\nwith " + ",".join(names)
        return (key, flat.layout, flat.integers, flat.floats), flat

    def _value_of(self, name: str) -> Any:
        learned = self._learned[name]
        if not torch.compiler.is_compiling() and version_of(learned.given) != learned.version:
            advice = f'to use the new values, set module["{name}"] again, as after each step of an optimiser'
            warnings.warn(f"the tensor from which '{name}' was set has changed since: {advice}", stacklevel=4)
        return learned.value

    def explain(self, /, *args: Any, profile: bool = False, **keywords: Any) -> str:
        """What the backward pass of this call does, for the inputs that require gradients, or else for all."""
        call, flat = self._flatten(args, keywords)
        return explain_launch(call, flat.arrays, profile)

    def __deepcopy__(self, _: object) -> Function:
        return self  # it holds no state, and a model that has one must be copyable

    def __getstate__(self) -> dict[str, Any]:
        arguments = self._kernel, picklable(self._callbacks), self._cast_inputs, self._settings
        return {"format": FORMAT, "arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state.get("format"), "this operator")
        Function.__init__(self, *state["arguments"])

    @functools.cached_property
    def _opoverload(self) -> Any:  # type: ignore[override]
        """An operator that takes the same arguments as a call does, and is made of that call."""
        target, interface = self._target, self._interface
        types: Sequence[object]
        if target.fixed:
            names, types = zip(*target.fixed.signature.parameters, strict=True)
        else:
            assert target.open
            names = target.open.parameter_names
            types = [None if p.is_array else p.scalar or Scalar.F64 for p in target.open.candidates[0].parameters]
        kinds = [
            ("float" if ctype.is_float else "SymInt") if isinstance(ctype, Scalar) else "Tensor?"
            for name, ctype in zip(names, types, strict=True)
            if name in interface.asked_names
        ]
        name = re.sub(r"\W+", "_", f"{target.name}_{target.library.source.digest[:16]}_{next(_serial)}", flags=re.ASCII)
        parameters = ", ".join(f"{kind} input{at}" for at, kind in enumerate(kinds))
        library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(interface.output_names))})")
        library.impl(name, self.__call__, "CompositeImplicitAutograd")
        return getattr(torch.ops.retrograde, name).default


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `torch.amp.custom_fwd`, except that a scalar keeps its precision."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.dim() > 0 and not tensor.is_meta
    return tensor.to(dtype) if eligible and torch.is_autocast_enabled(tensor.device.type) else tensor

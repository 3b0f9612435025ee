"""A kernel as a PyTorch operator."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

from retrograde.errors import ArgumentError, Error

try:
    import torch
except ImportError:
    raise Error("rg.torch needs PyTorch, which is not installed: pip install torch") from None
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from retrograde.api.gradient import checked_options
from retrograde.api.module import target_of
from retrograde.frameworks.execution import Execution
from retrograde.frameworks.interface import Callback, Interface, Outputs
from retrograde.frameworks.torch.autograd import apply
from retrograde.frameworks.torch.operators import executions, library
from retrograde.ir.types import Scalar

__all__ = ["function"]

_serial = itertools.count()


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
    options = checked_options(deterministic, scratch_limit)
    return Function(Execution(target, interface, options, scratch_limit), cast_inputs)


class Function(CustomOpDef):
    """What `function` gives. It derives from PyTorch's class only so that `torch.library.opcheck` takes it."""

    def __init__(self, execution: Execution, cast_inputs: torch.dtype | None) -> None:
        self._execution, self._interface, self._cast_inputs = execution, execution.interface, cast_inputs
        # PyTorch keeps compiled graphs on disk under their arguments, so the key must change with the source.
        digest = execution.target.library.source.digest[:16]
        self._key = f"{execution.target.name} to {', '.join(self._interface.output_names)} {digest} {next(_serial)}"
        executions[self._key] = execution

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
        return flat.arrange(apply(call, flat.arrays))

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
        library.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * len(interface.output_names))})")
        library.impl(name, self.__call__, "CompositeImplicitAutograd")
        return getattr(torch.ops.retrograde, name).default


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `torch.amp.custom_fwd`, except that a scalar keeps its precision."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.dim() > 0
    return tensor.to(dtype) if eligible and torch.is_autocast_enabled(tensor.device.type) else tensor

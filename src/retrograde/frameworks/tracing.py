"""Whether PyTorch is watching calls, so that each must be an operator that it can see. This does not import it."""

from __future__ import annotations

import sys
from typing import Any


def is_compiled() -> bool:
    """Whether TorchDynamo is tracing the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def is_traced(native: Any) -> bool:
    """True under a dispatch mode (`make_fx`, fake tensors), `jit.trace` or `torch.func`. `native` is `torch._C`."""
    if native._len_torch_dispatch_stack() or native._is_tracing() or native._are_functorch_transforms_active():
        return True
    if not native._is_torch_function_mode_enabled():  # a tenth of the cost of what follows
        return False
    return bool(native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch))

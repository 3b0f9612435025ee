"""TorchDynamo records a call of an extension whole, and the tracer after it runs the wrapper on fake tensors.

This is imported only while Dynamo traces, as importing Dynamo takes a second.
"""

from __future__ import annotations

from typing import Any

import torch

from retrograde.frameworks.torch.extension.calls import functions


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_in_graph(key: str, /, *args: Any, **keywords: Any) -> Any:
    return functions[key](*args, **keywords)

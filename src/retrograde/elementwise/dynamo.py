"""What TorchDynamo puts in its graph for an operator's call. It imports this as it traces, and does not look inside."""

from __future__ import annotations

from typing import Any

import torch

from retrograde.elementwise.autograd import apply
from retrograde.elementwise.operator import Need, find_operator


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def elementwise(key: str, need: Need, variables: torch.Tensor | None, *values: Any) -> tuple[Any, ...]:
    return apply(find_operator(key), need, variables, values)

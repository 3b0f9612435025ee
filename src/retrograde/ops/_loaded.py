"""The ready operators, for TorchDynamo, which cannot trace the loading of a module but runs any import."""

from __future__ import annotations

from retrograde import ops

OPERATORS = {name: ops._operator(name) for name in ops.__all__}

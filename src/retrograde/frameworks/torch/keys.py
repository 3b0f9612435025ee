"""How a graph names an operator. A key says all that a call needs, so any process that has the source knows it."""

from __future__ import annotations

import json
from typing import Any

import torch

from retrograde.dispatch.functions import Callee, Library
from retrograde.dispatch.saving import FORMAT, find_library, require_format
from retrograde.errors import Error
from retrograde.frameworks.execution import Backward, Execution, checked_settings
from retrograde.frameworks.interface import Interface, Outputs
from retrograde.frameworks.parameters import no_shape, with_outputs
from retrograde.frameworks.torch.operators import executions, resolvers

INTEGERS, ARRAYS = (int, torch.SymInt), (torch.Tensor,)

_found_again: list[Library] = []  # nothing else may hold them


def register(target: Callee, outputs: Outputs, settings: dict[str, Any], backward: Backward | None) -> str:
    """The key of an operator, which lasts as long as its module. `outputs` are by their parameters' names."""
    library = target.library
    kinds = {name: "new" if callable(how) else how for name, how in outputs.items()}
    described = {"format": FORMAT, "function": target.name, "module": library.identity, "outputs": kinds, **settings}
    if backward:  # it is no part of the key, so such operators are told apart as they are made
        described["backward"] = sum(bool(execution.backward) for execution in library.operators.values())
    key = json.dumps(described, default=int)
    executions[key] = _execution(library, key, backward)
    return key


def _execution(library: Library, key: str, backward: Backward | None) -> Execution:
    """It holds none of the callbacks: a call comes with what they gave."""
    described = json.loads(key)
    own = json.dumps(described | {"module": library.identity})
    if own not in library.operators:
        if "backward" in described and not backward:
            raise Error(
                f"{described['function']} was given its own backward: call rg.torch.function for it again first"
            )
        outputs = {name: no_shape if how == "new" else how for name, how in described["outputs"].items()}
        target, outputs = with_outputs(Callee(library, described["function"]), outputs)
        interface = Interface(target, outputs, no_shape if target.kind == "kernel" else None, INTEGERS, ARRAYS)
        made = Execution(target, interface, *checked_settings(described), backward=backward)
        library.operators.setdefault(own, made)
    execution: Execution = library.operators[own]
    return execution


def _resolve(key: str) -> Execution | None:
    if not key.startswith('{"format": ') or "module" not in (described := json.loads(key)):
        return None
    require_format(described["format"], "this graph")
    library = find_library(*described["module"])
    if library is None:
        raise Error(
            f"this graph calls {described['function']}, from a module that is not loaded: load the same source, with "
            "the same options, and keep the module"
        )
    if not library.source.variables:
        _found_again.append(library)
    return _execution(library, key, None)


resolvers.append(_resolve)

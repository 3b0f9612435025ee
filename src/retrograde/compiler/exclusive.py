"""When each element of an argument is reached by one thread only."""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer
from retrograde.compiler.analysis.oracle import Oracle
from retrograde.compiler.passes.normalise import dissolve_custom_calls, normalise
from retrograde.compiler.pipeline import prepare
from retrograde.ir.core import Buffer, Entry
from retrograde.ir.numbers import Number
from retrograde.limits import compilation
from retrograde.plan.guards import Guards
from retrograde.plan.request import Request


@compilation
def exclusive_when(
    entry: Entry, request: Request, position: int, inputs: Sequence[Number], sizes: Sequence[int]
) -> Guards | None:
    """The guards that a launch must answer with yes. None if its addresses cannot be followed."""
    launch = normalise(entry)
    dissolve_custom_calls(launch.body)
    prepare(launch, request)
    oracle, array = Oracle(launch.params, inputs, sizes), launch.arguments[position]
    assert isinstance(array, Buffer)
    accesses = accesses_by_buffer(launch.body).get(array, [])
    if len({op.type for op in accesses}) > 1:
        return None
    holds = Domain(launch, oracle).holds("owned", accesses)
    return oracle.guards if holds or oracle.answers else None

"""Forward mode for a whole launch: it takes more arguments, the tangents, and computes the outputs' tangents too.

k(y, x, n) { y[i] = x[i] * x[i]; }   ->   k(y, x, n, d_y, d_x) { y[i] = x[i] * x[i]; d_y[i] = 2 * x[i] * d_x[i]; }
"""

from __future__ import annotations

from collections.abc import Sequence

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.forward import push_forward
from retrograde.compiler.autodiff.refusals import refuse_obstacles
from retrograde.compiler.autodiff.ties import break_ties
from retrograde.compiler.passes.prune import prune
from retrograde.ir.core import Buffer
from retrograde.ir.launch import Launch


def add_tangents(launch: Launch, given: Sequence[int], differentiated: Sequence[int], variables: int) -> None:
    """The arguments at the positions `given` get tangents, which go before the last `variables` arguments."""
    arguments = launch.arguments
    tangents = {arguments[position]: arguments[position].fresh() for position in given}
    for tangent in tangents.values():
        tangent.name = f"d_{tangent.name}"
    end = len(launch.params) - variables
    launch.params[end:end] = tangents.values()
    break_ties(launch)
    named = [arguments[position] for position in differentiated]
    outputs = [*(argument for argument in named if isinstance(argument, Buffer)), *launch.body.yields]
    activity = Activity(launch.body, named, outputs, differentiable_operands)
    refuse_obstacles(launch, activity)
    push_forward(launch, activity, {a: t for a, t in tangents.items() if a in named or isinstance(a, Buffer)})
    prune(launch.body)

"""Makes several pointer parameters one, so that the passes see that they alias. The signature stays as it is.

f(x, y)   ->   joined(x, y) { f(x, x); }
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from retrograde.ir.core import Entry, Function, Region
from retrograde.ir.ops import Call


def join_parameters(entry: Entry, groups: Iterable[Sequence[int]]) -> Entry:
    """The first of each group is passed for all of it. This wraps the function, whose own recursion stays as it is."""
    function = entry.function
    params = [param.fresh() for param in function.body.params]
    first = {at: group[0] for group in groups for at in group}
    arguments = [params[first.get(at, at)] for at in range(len(params))]
    call = Call(function, arguments, [value.type for value in function.body.yields])
    entry.function = Function(function.name, Region(params, [call], call.results), function.span)
    return entry

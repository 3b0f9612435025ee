"""The compiler's entry points for finding faults in a gradient."""

from __future__ import annotations

from retrograde.compiler.analysis.usage import usage_of
from retrograde.compiler.autodiff.watch import Operation, Watcher
from retrograde.compiler.codegen.host import gradient_plan
from retrograde.compiler.context import Context
from retrograde.compiler.driver import as_launch
from retrograde.compiler.pipeline import plan_gradient
from retrograde.ir.core import Buffer, Entry, defined_in
from retrograde.ir.ops import Access
from retrograde.ir.types import Scalar, leaves, size_of
from retrograde.limits import compilation
from retrograde.plan.plan import Plan
from retrograde.plan.request import Request


@compilation
def compile_watched(entry: Entry, request: Request, *, fast_math: bool) -> tuple[Plan, list[Operation]]:
    """The gradient for any launch, which takes an `rg::Watch` after its arguments, and what each site stands for.

    Each thread does its own work, in the order of the source, so that a fault has a thread and a line.
    """
    launch = as_launch(entry)
    request = request._replace(transforms=frozenset({"checkpoint"}), chooser=None, checked=False, deterministic=False)
    watcher, usage = Watcher(launch), usage_of(launch)
    context = Context(launch, request, None, ())
    context.watcher = watcher
    return gradient_plan(plan_gradient(launch, usage, context), request, fast_math=fast_math), watcher.sites


@compilation
def find_floats(entry: Entry) -> tuple[list[tuple[int, Scalar, int, list[int]]], set[Scalar]]:
    """Where the arguments hold floats, and every type of float that the kernel computes with.

    Each of the former has its argument's position, its type, the size of an element, and its offsets within one.
    """
    launch = as_launch(entry)
    accessed = dict.fromkeys((op.buffer, op.type) for op in launch.body.find(Access))
    found = []
    for position, argument in enumerate(launch.arguments):
        if not isinstance(argument, Buffer):
            types, record = [argument.type], None
        else:
            types, record = [type for buffer, type in accessed if buffer is argument], argument.record
        for type in (type for type in types if type.is_float):
            offsets = [leaf.offset for leaf in leaves(record) if leaf.type is type] if record else []
            found.append((position, type, size_of(record) if record and offsets else type.size, offsets or [0]))
    return found, {value.type for value in (*launch.arguments, *defined_in(launch.body.ops)) if value.type.is_float}

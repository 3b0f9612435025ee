"""Which arguments of a host function's launches its named parameters may reach. Only those need adjoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from retrograde.compiler.analysis.activity import Activity, Left
from retrograde.compiler.analysis.flow import merges, reachable, written_in
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.ir.core import NULL, Region, Value
from retrograde.ir.hosts import External, KernelLaunch, Service
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply, Custom, Load, Offset, Store, applied
from retrograde.ir.types import POINTER, Scalar

Flows = Mapping[int, Iterable[int]]  # for each argument that a kernel writes, those that may reach it


def flows_within(launch: Launch) -> Flows:
    """By their values. An argument that only decides a branch or an address reaches nothing."""
    activity, arguments = Activity(launch.body, (), (), differentiable_operands), launch.arguments
    upstream = {
        arguments.index(array): activity.upstream([Left(array), *activity.nodes([array])])
        for array in written_in(launch.body.ops).intersection(arguments)
    }
    return {
        at: [source for source, each in enumerate(arguments) if {each, *activity.nodes([each])} & nodes]
        for at, nodes in upstream.items()
    }


def influenced(
    body: Region, named: Iterable[Value], kernels: Sequence[Flows], carries: Callable[[Scalar], bool]
) -> set[Value]:
    """Every number of a type that `carries`, and every pointer to memory, that may depend on `named`, at any time."""
    following: dict[object, list[object]] = defaultdict(list)
    stored = object()  # stands for all the pointers that lie in memory

    def flow(sources: Iterable[object], targets: Sequence[object]) -> None:
        for source in sources:
            following[source] += targets

    def join(*pointers: object) -> None:
        flow(pointers, pointers)

    for op in body.walk():
        pairs = [(op.result, op.operands)] if isinstance(op, Apply | Offset) else merges(op)
        for value, sources in pairs:
            if value.type is POINTER:
                join(value, *(source for source in sources if source.type is POINTER and source is not NULL))
            elif carries(value.type):
                flow((source for source in sources if carries(source.type)), [value])
            if applied(value, "cast", "bitcast") and POINTER in (value.type, sources[0].type):
                join(stored, value if value.type is POINTER else sources[0])
        if isinstance(op, Load | Store) and op.type is POINTER:
            join(stored, op.result if op.reads else op.value)
        elif isinstance(op, Load) and carries(op.type):
            flow(op.operands[:1], op.results)
        elif isinstance(op, Store):
            flow([op.value], op.operands[:1])
        elif isinstance(op, Service) and op.what == "copy":
            flow(op.operands[1:2], op.operands[:1])
        elif isinstance(op, KernelLaunch):
            for written, positions in kernels[op.number].items():
                flow((op.arguments[at] for at in positions), [op.arguments[written]])
        elif isinstance(op, Custom | External):
            inner = [value for each in op.walk() for value in (*each.operands, *each.results)]
            join(*(value for value in inner if value.type is POINTER or carries(value.type)))
    starts: list[object] = [*named]
    return {value for value in reachable(starts, following.__getitem__) if isinstance(value, Value)}

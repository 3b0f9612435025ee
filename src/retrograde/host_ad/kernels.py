"""What a run must know of each kernel, as C++."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence
from typing import Any

from retrograde.compiler.analysis.activity import Activity, Node
from retrograde.compiler.analysis.flow import accesses_by_buffer, read_by, written_by, written_in
from retrograde.compiler.analysis.moves import Moves
from retrograde.compiler.analysis.usage import usage_of
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.simplify import simplify
from retrograde.host_ad.code import FLOATS, INTEGERS, declared, floats_among
from retrograde.host_ad.reach import reach_function, steps_of
from retrograde.ir.core import Buffer, Region, Space, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Atomic, Load, Loop, Opaque
from retrograde.ir.types import BF16, F16, CType, Signature, scalars_in


def describe_kernel(launch: Launch, signature: Signature, number: int, integers: Container[int] = ()) -> str:
    """Defines `kernel_N` and `reach_N`. `integers` has the positions of the integer arguments that have adjoints."""
    counted = _with_counted_loops(launch)
    reach, parameters = (
        reach_function(f"reach_{number}", counted),
        describe_parameters(launch, signature, integers, counted),
    )
    rows = [
        f"  {{{', '.join(map(json.dumps, one.values()))}u}},\n" for one in parameters
    ]  # the last is 64 bits, unsigned
    fields = f"{json.dumps(signature.name)}, {number}, {len(rows)}, parameters_{number}, {_is_repeatable(launch):d}"
    return (
        f"constexpr Parameter parameters_{number}[] = {{\n{''.join(rows) or '  {}'}}};\n"
        f"constexpr Kernel kernel_{number} = {{{fields}}};\n\n{reach}"
    )


def describe_parameters(
    launch: Launch, signature: Signature, integers: Container[int] = (), counted: Launch | None = None
) -> list[dict[str, Any]]:
    """The fields of each argument's `Parameter`. Lockstep groups need `counted`, the launch with counted loops."""
    usage, lockstep = usage_of(launch), _lockstep_groups(counted) if counted else {}
    dissolve_custom_calls(launch.body)
    accesses, moves = accesses_by_buffer(launch.body), Moves(launch.body)
    late = [_loaded_after_a_write(launch.body, set(), across_iterations) for across_iterations in (False, True)]
    activity = Activity(launch.body, (), (), differentiable_operands)
    rows = []
    for at, (name, ctype) in enumerate(declared(signature, launch.arguments)):
        argument = launch.arguments[at]
        own = accesses.get(argument, []) if isinstance(argument, Buffer) else []
        as_integers = sum(INTEGERS.get(type, 0) for type in scalars_in(ctype)) if at in integers else 0
        only_copied = bool(own) and all(map(moves.only_copies, own))
        ends = activity.downstream(result for op in own for result in op.results)
        stored = [value for op in own if only_copied or not op.type.is_float for value in op.operands[2:]]
        starts = {node[0] if isinstance(node, tuple) else node for node in activity.upstream(stored)}
        sources = {1 << position % 64 for position, other in enumerate(launch.arguments) if other in starts}
        parameter = {
            "name": name,
            "floats": _float_types(own, ctype) or as_integers,
            "is_pointer": isinstance(argument, Buffer),
            "loaded": at in usage.loaded or any(isinstance(op, Atomic) and not op.adds for op in own),
            "written": at in usage.written,
            "writes_integers": any(op.writes and not op.type.is_float for op in own),
            "loaded_late": argument in late[0],
            "loaded_in_a_later_iteration": argument in late[1],
            "lockstep_group": lockstep.get(argument, 0),
            "only_copied": only_copied,
            "only_indexes": not any(op.type.is_float for op in own) and not any(map(_is_float, ends)),
            "sources": sum(sources),
        }
        rows.append(parameter)
    return rows


def _is_float(node: Node) -> bool:
    return isinstance(node, Value) and node.type.is_float


def widened_arguments(launch: Launch, signature: Signature) -> tuple[int, ...]:
    """Those that hold only one type of 16-bit floats. The run keeps their adjoints as floats."""
    dissolve_custom_calls(launch.body)
    accesses = accesses_by_buffer(launch.body)
    types = [
        _float_types(accesses.get(argument, []) if isinstance(argument, Buffer) else [], ctype)
        for argument, (_, ctype) in zip(launch.arguments, declared(signature, launch.arguments), strict=True)
    ]
    return tuple(at for at, floats in enumerate(types) if floats in (FLOATS[F16], FLOATS[BF16]))


def _float_types(accesses: Sequence[Access], ctype: CType | None) -> int:
    """Those that an argument is accessed as, or else declared as."""
    return floats_among(op.type for op in accesses) or floats_among(scalars_in(ctype))


def _with_counted_loops(launch: Launch) -> Launch:
    counted = launch.clone(launch.blocks.name, {})
    for step in (hoist_invariants, count_loops):
        step(counted.body)
        simplify(counted.body, resolved=True)
    return counted


def _loaded_after_a_write(region: Region, written: set[Buffer], across_iterations: bool) -> set[Buffer]:
    """The arrays that a thread may load once it has written to another. `__restrict__` rules out an overlap."""
    found: set[Buffer] = set()
    for op in region.ops:
        if isinstance(op, Loop) and across_iterations:
            written |= written_in([op])
        for inner in op.regions:
            found |= _loaded_after_a_write(inner, written, across_iterations)
        if isinstance(op, Load | Opaque):
            aliased = {other for other in written if other.space is Space.GLOBAL and not other.restrict}
            found.update(buffer for buffer in read_by(op) if not buffer.restrict and aliased - {buffer})
        written.update(written_by(op))
    return found


def _lockstep_groups(launch: Launch) -> dict[Value, int]:
    """A number for each array that is accessed only at one loop's `i`, the same where loop and element are."""
    nested = {inner for loop in launch.body.find(Loop) for inner in loop.body.find(Loop)}
    steps = {value for loop in launch.body.find(Loop) if loop not in nested for value, _ in steps_of(loop)}
    numbers: dict[tuple[Value, int], int] = {}
    found: dict[Value, int] = {}
    for buffer, accesses in accesses_by_buffer(launch.body).items():
        (place, *others) = {(op.index, op.type.size) for op in accesses}
        if not others and place[0] in steps:
            found[buffer] = numbers.setdefault(place, len(numbers) + 1)
    return found


def _is_repeatable(launch: Launch) -> bool:
    used = set(used_in(launch.body.ops))
    for op in launch.body.walk():
        if isinstance(op, Atomic) and (op.result in used or op.function.startswith(("atomicExch", "atomicCAS"))):
            return False
        if isinstance(op, Opaque) and op.effect in ("unordered", "memory"):
            return False
    return True

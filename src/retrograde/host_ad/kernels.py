"""What a run must know of each kernel, as C++."""

from __future__ import annotations

import json
from collections.abc import Container, Sequence

from retrograde.compiler.analysis.activity import Activity, Node
from retrograde.compiler.analysis.flow import accesses_by_buffer, read_by, written_by, written_in
from retrograde.compiler.analysis.moves import Moves
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.hoist import hoist_invariants
from retrograde.compiler.passes.normalise import dissolve_custom_calls
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.pipeline import as_launch, usage_of
from retrograde.host_ad.code import FLOATS, INTEGERS, floats_among
from retrograde.host_ad.reach import reach_function, steps_of
from retrograde.ir.core import Buffer, Entry, Region, Space, Value, used_in
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Atomic, Load, Loop, Opaque
from retrograde.ir.types import BF16, F16, CType, PointerType, Signature, scalars_in


def describe_kernel(entry: Entry, number: int, integers: Container[int]) -> str:
    """Defines `kernel_N` and `reach_N`."""
    launch, signature = as_launch(entry), entry.signature
    usage, counted = usage_of(launch), _with_counted_loops(launch)
    reach, walkers = reach_function(f"reach_{number}", counted), _walkers(counted)
    dissolve_custom_calls(launch.body)
    accesses, late = accesses_by_buffer(launch.body), _loaded_after_a_write(launch.body, set(), across_passes=False)
    in_a_later_pass = _loaded_after_a_write(launch.body, set(), across_passes=True)
    rows, float_types, bits = [], _float_types(launch, signature), _Bits(launch)
    for at, (argument, (name, ctype)) in enumerate(zip(launch.arguments, _declared(signature), strict=True)):
        own = accesses.get(argument, []) if isinstance(argument, Buffer) else []
        floats = float_types[at] or (sum(INTEGERS.get(type, 0) for type in scalars_in(ctype)) if at in integers else 0)
        is_read = at in usage.loaded or any(isinstance(op, Atomic) and not op.adds for op in own)
        flags = (
            isinstance(argument, Buffer),
            is_read,
            at in usage.written,
            any(op.writes and not op.type.is_float for op in own),
            argument in late,
            argument in in_a_later_pass,
        )
        fields = [json.dumps(name), floats, *(str(flag).lower() for flag in flags), walkers.get(argument, 0)]
        fields += bits.describe(argument, own)
        rows.append(f"  {{{', '.join(map(str, fields))}}},\n")
    fields = [
        json.dumps(signature.name),
        number,
        len(rows),
        f"parameters_{number}",
        str(_is_repeatable(launch)).lower(),
    ]
    return (
        f"constexpr Parameter parameters_{number}[] = {{\n{''.join(rows) or '  {}'}}};\n"
        f"constexpr Kernel kernel_{number} = {{{', '.join(map(str, fields))}}};\n\n{reach}"
    )


class _Bits:
    """Where the bytes of a kernel's arrays go, where it does not compute with them as floats."""

    def __init__(self, launch: Launch) -> None:
        self.arguments, self.moves = launch.arguments, Moves(launch.body)
        self.activity = Activity(launch.body, (), (), differentiable_operands)

    def describe(self, argument: Value, accesses: Sequence[Access]) -> list[object]:
        """The fields `only_copied`, `only_indexes` and `sources` of its `Parameter`."""
        activity = self.activity
        copied = bool(accesses) and all(map(self.moves.only_copies, accesses))
        ends = activity.downstream(result for op in accesses for result in op.results)
        indexes = not any(op.type.is_float for op in accesses) and not any(map(_is_float, ends))
        stored = [value for op in accesses if copied or not op.type.is_float for value in op.operands[2:]]
        starts = activity.upstream(stored)
        reached = {node[0] if isinstance(node, tuple) else node for node in starts}
        sources = {at % 64 for at, other in enumerate(self.arguments) if other in reached}
        return [str(copied).lower(), str(indexes).lower(), f"{sum(1 << at for at in sources):#x}ull"]


def _is_float(node: Node) -> bool:
    return isinstance(node, Value) and node.type.is_float


def widened_arguments(launch: Launch, signature: Signature) -> tuple[int, ...]:
    """Those that hold only one type of 16-bit floats. The run keeps their adjoints as floats."""
    dissolve_custom_calls(launch.body)
    return tuple(
        at for at, floats in enumerate(_float_types(launch, signature)) if floats in (FLOATS[F16], FLOATS[BF16])
    )


def _declared(signature: Signature) -> list[tuple[str, CType | None]]:
    """The name of each argument, and its type or that of its elements."""
    declared: list[tuple[str, CType | None]] = [
        (leaf.path, leaf.type.pointee if isinstance(leaf.type, PointerType) else leaf.type)
        for leaf in signature.leaves()
    ]
    return declared + [(variable.name, variable.type) for variable in signature.variables]


def _float_types(launch: Launch, signature: Signature) -> list[int]:
    """Those that each argument is accessed as, or else declared as."""
    accesses = accesses_by_buffer(launch.body)
    used = [accesses.get(argument, []) if isinstance(argument, Buffer) else [] for argument in launch.arguments]
    return [
        floats_among(op.type for op in own) or floats_among(scalars_in(ctype))
        for own, (_, ctype) in zip(used, _declared(signature), strict=True)
    ]


def _with_counted_loops(launch: Launch) -> Launch:
    counted = launch.clone(launch.blocks.name, {})
    for step in (hoist_invariants, count_loops):
        step(counted.body)
        simplify(counted.body, resolved=True)
    return counted


def _loaded_after_a_write(region: Region, written: set[Buffer], across_passes: bool) -> set[Buffer]:
    """The arrays that a thread may load once it has written to another. `__restrict__` rules out an overlap."""
    found: set[Buffer] = set()
    for op in region.ops:
        if isinstance(op, Loop) and across_passes:
            written |= written_in([op])
        for inner in op.regions:
            found |= _loaded_after_a_write(inner, written, across_passes)
        for buffer in read_by(op) if isinstance(op, Load | Opaque) else ():
            others = (other for other in written if other is not buffer and other.space is Space.GLOBAL)
            if not buffer.restrict and any(not other.restrict for other in others):
                found.add(buffer)
        written.update(written_by(op))
    return found


def _walkers(launch: Launch) -> dict[Value, int]:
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

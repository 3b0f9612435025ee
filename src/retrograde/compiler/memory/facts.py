"""What is known of each array's accesses in the forward kernel, for this launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from typing import NamedTuple

from retrograde.compiler.analysis.activity import Activity, Contents, walk_outside_custom
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import written_by
from retrograde.compiler.context import Context
from retrograde.ir.core import AdjointOf, Buffer, Op, Space, Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Access, Accumulate, Atomic, Custom, Load, Loop, Store


class ArrayFacts(NamedTuple):
    written: bool = False
    read: bool = False  # something is added to its adjoint
    stores_owned: bool = False  # no two threads store to one element
    loads_owned: bool = False
    stored_once: bool = False  # nothing overwrites what a write left, so its seed serves as it is
    loaded_once: bool = False
    covered: bool = False  # and every element is loaded
    unruly: bool = False  # a custom derivative reaches its adjoint too


def array_facts(
    launch: Launch, activity: Activity, context: Context, empty: Container[Value] = ()
) -> dict[Contents, ArrayFacts]:
    """`empty` has the arguments whose adjoints start with nothing in them."""
    domain = Domain(launch, context.oracle)
    mark_original_loads(launch, domain)
    accesses: dict[Contents, list[Access]] = defaultdict(list)
    in_custom: dict[Contents, list[Access]] = defaultdict(list)
    for op in launch.body.find(Access):
        accesses[op.buffer, op.type] += [op] if op.writes else []
    for inner in walk_outside_custom(launch.body):
        if isinstance(inner, Load) and inner.result in activity:
            accesses[inner.buffer, inner.type].append(inner)
        for op in inner.regions[1].find(Access) if isinstance(inner, Custom) else ():
            if isinstance(op.buffer, AdjointOf):
                in_custom[op.buffer.primal, op.type].append(op)

    named = [launch.arguments[position] for position in context.request.named]
    contended = [launch.arguments[position] for position in context.request.contended]
    facts = {}
    for contents in [key for key in accesses | in_custom if not isinstance(key[0], AdjointOf)]:
        buffer, custom = contents[0], in_custom[contents]
        loads = [op for op in accesses[contents] if isinstance(op, Load)]
        stores = [op for op in accesses[contents] if isinstance(op, Store)]
        atomics = any(isinstance(op, Atomic) for op in accesses[contents])
        local = buffer.space is Space.LOCAL
        active = contents in activity and not local and buffer not in contended and context.accepts("ownership", buffer)
        read, written = bool(loads or custom), bool(stores) or atomics
        # Without this one, a custom derivative could not be given the memory that it expects.
        stores_owned = domain.holds("owned", stores) and not (atomics and not local and not active)
        loaded_once = active and buffer in empty and not written and not custom
        regular = [op for op in loads if domain.reach(op) or domain.places.loops(op)] if loaded_once else []
        loaded_once = bool(regular) and domain.holds("once", regular)
        if loaded_once:
            for op in set(loads).difference(regular):
                op.fissioned = True
        facts[contents] = ArrayFacts(
            written=written,
            read=read or any(isinstance(op, Accumulate | Store) for op in custom),
            stores_owned=stores_owned,
            loads_owned=local or (active and not custom and stores_owned and domain.holds("owned", loads)),
            stored_once=active and buffer in named and not (atomics and stores) and domain.holds("once", stores),
            loaded_once=loaded_once,
            unruly=bool(custom),
            covered=loaded_once and buffer.element is contents[1] and domain.holds("covered", regular),
        )
    return facts


def mark_original_loads(launch: Launch, domain: Domain) -> None:
    """A load that no write can precede reads the caller's array, however the kernel goes on to change it."""
    places = domain.places
    writes: dict[Buffer, list[Op]] = defaultdict(list)
    for op in launch.body.walk():
        for buffer in written_by(op):
            writes[buffer].append(op)
    in_loops: dict[tuple[Buffer, Op], list[Op]] = defaultdict(list)
    for buffer, ops in writes.items():
        for op in ops:
            in_loops[buffer, places.outermost(op)].append(op)
    loads = [op for op in launch.body.find(Load) if not isinstance(op.buffer, AdjointOf)]
    looped: dict[tuple[Buffer, Op], list[Load]] = defaultdict(list)
    for load in loads:
        earliest = writes[load.buffer][:1]
        if not earliest:
            load.original = True
        elif load.buffer.space is Space.GLOBAL and places.order[load] < places.order[earliest[0]]:
            loop = places.outermost(load)
            load.original = not in_loops[load.buffer, loop]
            looped[load.buffer, loop] += [] if load.original or not isinstance(loop, Loop) else [load]
    for key, group in looped.items():
        both = [*group, *(op for op in in_loops[key] if isinstance(op, Store))]
        alike = len({(op.type, tuple(places.loops(op))) for op in both}) == 1
        # An update in place: each iteration keeps to elements of its own, and reads them before it writes.
        if alike and len(both) == len(group) + len(in_loops[key]) and domain.holds("in step", both):
            for load in group:
                load.original = True

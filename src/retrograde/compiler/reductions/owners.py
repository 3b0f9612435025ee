"""Where one thread owns an element, its reduction is a plain add, or a store."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from retrograde.compiler.analysis.activity import Contents
from retrograde.compiler.analysis.domain import Domain
from retrograde.compiler.analysis.flow import accesses_by_buffer, reachable
from retrograde.compiler.autodiff.adjoints import ShadowBuffer
from retrograde.compiler.context import Context
from retrograde.compiler.memory.facts import ArrayFacts
from retrograde.compiler.memory.shadows import Arrays
from retrograde.compiler.reductions.reduction import only_added_to
from retrograde.ir.builder import rebuild
from retrograde.ir.core import Buffer, Region, Space, Value, const
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Accumulate, Apply, If, Load, Store, Take, applied

_JOINING = ("add", "sub", "neg", "cast")


def apply_ownership(body: Region, facts: Mapping[Contents, ArrayFacts], seeds: set[Buffer]) -> None:
    """Marks each `Accumulate` with what suffices, and lowers each `Take` that needs no atomic.

    The shadows in `seeds` are only read.
    """
    for b, op in rebuild(body):
        if not isinstance(op, Accumulate | Take) or not isinstance(shadow := op.buffer, ShadowBuffer):
            b.add(op)
            continue
        known = facts.get((shadow.primal, shadow.stored_as), ArrayFacts())
        if isinstance(op, Accumulate):
            op.how = "store" if known.loaded_once and not op.fissioned else "add" if known.loads_owned else "atomic"
            b.add(op).covers = known.covered
        elif shadow in seeds or known.stores_owned:
            load = b.add(Load(shadow, op.index, op.type).like(op))
            load.results = []
            load.add_result(op.result)
            if shadow not in seeds:
                b.add(Store(shadow, op.index, const(op.type, 0)).like(op))
        else:
            b.add(op)


def claim(launch: Launch, launches: Sequence[Launch], arrays: Arrays, context: Context) -> None:
    """Asks again who owns what, now that reductions have moved between `launches`."""
    domain, unordered = Domain(launch, context.oracle), only_added_to(launch.body)
    terms: dict[Buffer, list[Accumulate]] = defaultdict(list)
    for op in launch.body.find(Accumulate):
        terms[op.buffer].append(op)
    contested = {op.buffer for op in launch.body.find(Take)} | arrays.unruly
    users = Counter(buffer for each in launches for buffer in accesses_by_buffer(each.body))
    for buffer, ops in terms.items():
        if buffer in contested or all(op.how != "atomic" for op in ops) or not context.accepts("ownership", buffer):
            continue
        alone = users[buffer] == 1 and arrays.starts_empty(buffer) and buffer in unordered
        if alone and any(op.gathered for op in ops) and domain.holds("once", ops):
            covers = arrays.whole(buffer) and domain.holds("covered", ops)
            for op in ops:
                op.how, op.covers = "store", covers
        elif domain.holds("owned", ops):
            for op in ops:
                op.how = "add"


def skip_empty_owners(body: Region) -> None:
    """An owner that got no term may stand for an element that does not exist."""
    for b, op in rebuild(body):
        if isinstance(op, Accumulate) and op.gathered:
            op.gathered = False
            if not op.covers and not _surely_has_term(op.value):
                op = If(b.apply("ne", op.value, 0), Region(ops=[op]))
        b.add(op)


def _surely_has_term(total: Value) -> bool:
    """What a branch, a loop, a cell or other lanes give may be an empty sum."""
    terms = reachable([total], lambda value: applied(value, *_JOINING) or ())
    computed = any(isinstance(term.op, Apply) and not applied(term, *_JOINING, "select") for term in terms)
    return computed or any(isinstance(term.op, Load) and term.op.buffer.space is Space.GLOBAL for term in terms)

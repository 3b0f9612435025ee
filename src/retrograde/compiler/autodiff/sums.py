"""Finds the sums that are made straight into an output. No two buffers may overlap.

As an atomic add, such a sum reverses to a load of its seed. As a load and a store, it takes the seed and puts it back.
This is done only to an array that nothing else reads, whose writes a gradient therefore never runs.

    y[i] = y[i] + a * b;   ->   atomicAdd(&y[i], a * b);
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from retrograde.compiler.analysis.flow import cooperates, pointed_at, read_by, use_counts, written_in
from retrograde.compiler.autodiff.partials import rule_name
from retrograde.ir.builder import Builder, rebuild
from retrograde.ir.core import Buffer, Op, Region, Space, Value, regions_in, remove, substitute
from retrograde.ir.ops import Access, Apply, Atomic, Custom, Load, Store, applied

_SUMMANDS = {"add": (0, 1), "sub": (0,), "fma": (2,)}  # the operands that are added as they are


class ForwardOnly(Buffer):
    """Takes the writes to `output` as the source made them, for the forward launch of a `vjp`."""

    def __init__(self, output: Buffer) -> None:
        super().__init__(output.name, Space.GLOBAL, output.element)
        self.output = output


def recognise_sums(body: Region, keeps_writes: bool = False) -> None:
    uses = use_counts(body)
    sums = {store: found for region in regions_in(body) for store, found in _sums(region, uses)}
    loads = {load for load, _ in sums.values()}
    readers = [op for op in body.walk() if op not in loads and (not isinstance(op, Atomic) or uses[op.result])]
    observed = {buffer for op in readers for buffer in read_by(op)}
    for custom in body.find(Custom):
        observed.update(getattr(buffer, "primal", buffer) for op in custom.walk() for buffer in pointed_at(op))
    summed = dict.fromkeys(op.buffer for op in sums if op.buffer not in observed and keeps_writes)
    twins: dict[Value, Value] = {buffer: ForwardOnly(buffer) for buffer in summed}
    for b, op in rebuild(body):
        if isinstance(op, Access) and op.buffer in twins:
            if op.writes:
                b.add(op.clone(dict(twins)))
            else:
                op.operands[0] = twins[op.buffer]
        if isinstance(op, Store) and op in sums and op.buffer not in observed:
            *arithmetic, atomic = sums[op][1]
            b.region.ops += arithmetic
            op = atomic
        b.add(op)


def restore_writes(forward: Region) -> None:
    """Leaves only the source's own."""
    buffers = {op.buffer for op in forward.find(Access)}
    twins: dict[Value, Value] = {twin: twin.output for twin in buffers if isinstance(twin, ForwardOnly)}
    remove(forward, {op for op in forward.find(Access) if op.buffer in twins.values()})
    substitute(forward, twins)


def _sums(region: Region, uses: Counter[Value]) -> Iterator[tuple[Store, tuple[Load, list[Op]]]]:
    """Each store that adds to what was there, with the load of that, and the code that would replace them."""
    fresh: dict[Value, Load] = {}  # loads of what is still there
    for op in region.ops:
        if isinstance(op, Store) and not op.volatile and op.buffer.space is Space.GLOBAL and op.type.is_float:
            olds = [load for load in fresh.values() if (load.operands, load.type) == (op.operands[:2], op.type)]
            if olds and (code := _as_atomic(op, olds[-1], uses)):
                yield op, (olds[-1], code)
        if isinstance(op, Load) and not op.is_fresh:
            fresh[op.result] = op
        elif fresh and not isinstance(op, Apply):
            written = written_in([op])
            fresh = {} if cooperates(op) else {old: load for old, load in fresh.items() if load.buffer not in written}


def _as_atomic(store: Store, load: Load, uses: Counter[Value]) -> list[Op]:
    b, total = Builder(span=store.span), before_cast(store.value)
    added = other_terms(b, total, lambda value: before_cast(value) is load.result) if total.type.is_float else None
    if not added or not _only_feeds(load.result, store.value, uses):
        return []
    b.add(Atomic("atomicAdd", store.buffer, store.index, [b.cast(added, store.type)]).like(store))
    return b.region.ops


def _only_feeds(old: Value, value: Value, uses: Counter[Value], depth: int = 10) -> bool:
    """Whether `old`, and all on the way from it to `value`, have no other use."""
    operands = value.op.operands if depth and isinstance(value.op, Apply) else []
    return uses[value] == 1 and (value is old or any(_only_feeds(old, each, uses, depth - 1) for each in operands))


def other_terms(b: Builder, total: Value, is_old: Callable[[Value], bool], depth: int = 8) -> Value | None:
    """The rest of a sum, such as `old + a - b` or `fma(a, b, old)`."""
    op = total.op
    if not depth or not isinstance(op, Apply) or (function := rule_name(op.function) or "") not in _SUMMANDS:
        return None
    for at in _SUMMANDS[function]:
        if is_old(op.operands[at]):
            others = op.operands[:at] + op.operands[at + 1 :]
            return others[0] if function == "add" else b.apply("neg" if function == "sub" else "mul", *others)
        if rest := other_terms(b, op.operands[at], is_old, depth - 1):
            return b.apply(op.function, *op.operands[:at], rest, *op.operands[at + 1 :], type=total.type)
    return None


def before_cast(value: Value) -> Value:
    return (applied(value, "cast") or [value])[0]

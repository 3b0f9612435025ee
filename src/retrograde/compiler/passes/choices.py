"""Turns a load through a choice of addresses, as `std::max` returns, into a choice of loads.

It must come before `promote`, or `a` and `b` would stay in memory, at an index that the data decide.

    p = a < b ? &b : &a; ...; *p   ->   c = a < b; ...; c ? b : a
"""

from __future__ import annotations

from retrograde.compiler.passes.rewriter import rewrite
from retrograde.ir.builder import Builder
from retrograde.ir.core import Op, Region, Value, remove, used_in
from retrograde.ir.ops import If, Load
from retrograde.ir.types import POINTER

_MOST_ADDRESSES = 64  # choices of choices can multiply


def load_before_choosing(body: Region) -> None:
    addresses: dict[Value, int] = {}  # how many each choice is between
    for branch in body.find(If):
        if [value.type for value in branch.results] == [POINTER] and not any(arm.ops for arm in branch.regions):
            count = sum(addresses.get(arm.yields[0], 1) for arm in branch.regions)
            if count <= _MOST_ADDRESSES:
                addresses[branch.result] = count
    if not addresses:
        return

    def load_from(b: Builder, address: Value, load: Op) -> list[Value]:
        if address not in addresses or not address.op:
            return b.add(load.clone({load.operands[0]: address})).results
        arms = [Region(), Region()]
        for arm, choice in zip(arms, address.op.regions, strict=True):
            arm.yields = list(load_from(Builder(arm, b.span), choice.yields[0], load))
        return b.add(If(address.op.operands[0], *arms)).results

    loads = {op for op in body.find(Load) if op.operands[0] in addresses}
    rewrite(lambda b, op: load_from(b, op.operands[0], op) if op in loads else None, body)
    while unused := addresses.keys() - {*used_in(body.ops), *body.yields}:
        remove(body, {address.op for address in unused if address.op})
        addresses = {address: count for address, count in addresses.items() if address not in unused}

"""Gives the neighbouring elements of a thread one bounds test, where this launch's sizes let no edge part them.

Their accesses then stand in one branch, and can be joined.

    if (4 * t < n) a = x[4 * t];  if (4 * t + 1 < n) b = x[4 * t + 1];   ->   if (4 * t < n) { a = ..; b = ..; }
"""

from __future__ import annotations

from collections import defaultdict

from retrograde.compiler.analysis.affine import Polynomial, Polynomials
from retrograde.compiler.context import Context
from retrograde.compiler.memory.widths import divisible
from retrograde.ir.builder import rebuild
from retrograde.ir.core import Value
from retrograde.ir.launch import Launch
from retrograde.ir.ops import Apply

_RUNS = (8, 4, 2)


def align_tests(launch: Launch, context: Context) -> bool:
    """Says whether it joined any. It leaves their branches for `merge_branches`."""
    polynomials = Polynomials()
    alike: dict[tuple[Polynomial, Polynomial], list[Apply]] = defaultdict(list)
    for op in launch.body.find(Apply):
        if op.function == "lt" and op.operands[0].type.is_integer and op.result not in context.oracle.uniform:
            place, end = map(polynomials.of, op.operands)
            alike[place - place.constant, end] += [op] if place.atoms else []

    offsets: dict[object, int] = {}  # of each test, from the start of its run
    for (start, end), tests in alike.items():
        constants = [polynomials.of(op.operands[0]).constant for op in tests]
        runs = (run for run in _RUNS if any({*range(at, at + run)} <= {*constants} for at in constants if not at % run))
        # Both sides keep their remainders by a power of two even if they wrap round.
        fitting = (
            run
            for run in runs
            if end.constant % run == 0 and divisible(start, run, context) and divisible(end, run, context)
        )
        run = next(fitting, None) if _has_neighbours(constants) and context.is_large(launch) else None
        if run and context.accepts("align tests", launch):
            offsets |= {op: at % run for op, at in zip(tests, constants, strict=True) if at % run}

    for b, each in rebuild(launch.body):
        if offset := offsets.get(each):
            tested = each.operands[0]
            first = _equal_part(tested, polynomials.of(tested) - offset, polynomials)
            each.operands[0] = first or b.apply("sub", tested, offset)
        b.add(each)
    return bool(offsets)


def _has_neighbours(constants: list[int]) -> bool:
    return any(at + 1 in constants for at in constants)


def _equal_part(place: Value, wanted: Polynomial, polynomials: Polynomials) -> Value | None:
    operands = place.op.operands if isinstance(place.op, Apply) else []
    return next((each for each in operands if each.type is place.type and polynomials.of(each) == wanted), None)

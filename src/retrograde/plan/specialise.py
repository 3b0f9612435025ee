"""Works a plan out for one call's integers and sizes, which leaves only the steps that the device takes.

Those work on a frame: a list of the call's values, and then of what the plan adds. In them a size or an extent is the
number itself, and an address or a kernel's argument is a place in the frame.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from retrograde.errors import ArgumentError
from retrograde.ir.numbers import Number, evaluate, trips
from retrograde.ir.types import I64
from retrograde.plan.plan import (
    AllocateStep,
    ComputeStep,
    DeviceStep,
    FillStep,
    LaunchShape,
    LaunchStep,
    OccupancyStep,
    Plan,
    ReadBackStep,
    RequireStep,
    Step,
)

Places = tuple[tuple[int, int], ...]  # an argument's position, and where among the values its adjoint or seed is
Occupancy = Callable[[int, int, int], int]  # answers an `OccupancyStep`

# A size that wrapped round could pass for a small one, so these keep all their bits when their type is I64.
_UNBOUNDED: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "select": lambda condition, a, b: a if condition else b,
    "trips": lambda start, stop, step: step and trips(start, stop, step),
}


class Stage(NamedTuple):
    """The steps up to the end, or up to a count that must be read back before the rest can be worked out."""

    steps: tuple[DeviceStep, ...]
    added: tuple[int, ...] = ()  # to the frame: integers for the kernels, and a 0 for each address of scratch
    sizes: tuple[int, ...] = ()  # the bytes behind each place in the frame, for checking mode
    read_back: tuple[ReadBackStep, Callable[[int], Stage]] | None = None  # and the next stage, for each count
    results: tuple[int, ...] = ()


def specialise(
    plan: Plan,
    shape: LaunchShape,
    values: Sequence[Number],
    sizes: Sequence[int],
    adjoints: Places,
    seeds: Places,
    limit: int,
    occupancy: Occupancy,
    held: int = 0,
) -> Stage:
    """`values` start with the flattened arguments, and only those that are the plan's "integer" slots are read.

    `held` bytes of the limit are taken already.
    """
    given: dict[str, Sequence[Number]] = {
        "shape": (*shape[0], *shape[1], shape[2]),
        "scratch limit": (limit if limit < 0 else limit - held,),
        "integer": values,
        "size": sizes,
    }
    companions = {"adjoint": dict(adjoints), "seed": dict(seeds)}
    numbers, places = {}, {}
    for at, (_, role, number) in enumerate(plan.slots):
        if role in given:
            numbers[at] = int(given[role][number])
        elif role == "constant":
            numbers[at] = number
        elif role in ("argument", "output", "scalar"):
            places[at] = number
        elif role in companions and number in companions[role]:
            places[at] = companions[role][number]
        elif role in companions:
            numbers[at] = 0  # a null pointer

    def refusal(step: RequireStep, details: list[int]) -> ArgumentError:
        is_of_scratch = any(plan.slots[slot].role == "scratch limit" for slot in step.details)
        return ArgumentError(step.message.format(*(number + held * is_of_scratch for number in details)))

    stage = _stage(plan.steps, numbers, places, tuple(sizes), occupancy, refusal)
    return stage._replace(results=tuple(numbers[slot] for slot in plan.results))


def _stage(
    steps: Sequence[Step],
    numbers: dict[int, int],
    places: dict[int, int],
    sizes: tuple[int, ...],
    occupancy: Occupancy,
    refusal: Callable[[RequireStep, list[int]], ArgumentError],
) -> Stage:
    """`numbers` and `places` are by slot, and this adds to them."""
    taken: list[DeviceStep] = []
    added: list[int] = []
    frame_sizes, read_back = list(sizes), None

    def add(slot: int, value: int, size: int) -> int:
        places[slot] = len(frame_sizes)
        added.append(value)
        frame_sizes.append(size)
        return places[slot]

    def place(slot: int) -> int:
        return places[slot] if slot in places else add(slot, numbers[slot], 0)

    def resume(count_slot: int, rest: Sequence[Step], count: int) -> Stage:
        return _stage(rest, numbers | {count_slot: count}, dict(places), tuple(frame_sizes), occupancy, refusal)

    for at, step in enumerate(steps):
        match step:
            case ComputeStep():
                numbers[step.target] = _compute(step, [numbers[slot] for slot in step.operands])
            case OccupancyStep(target, kernel, threads, shared):
                numbers[target] = occupancy(kernel, numbers[threads], numbers[shared])
            case RequireStep(condition, _, details):
                if not numbers[condition]:
                    raise refusal(step, [numbers[slot] for slot in details])
            case AllocateStep(target, size):
                taken.append(AllocateStep(add(target, 0, numbers[size]), numbers[size]))
            case FillStep(target, source, size):
                taken.append(FillStep(place(target), None if source is None else place(source), numbers[size]))
            case LaunchStep(kernel, grid, block, parts, arguments):
                x, y, z, i, j, k, *shared_bytes = [numbers[slot] for slot in (*grid, *block, *parts)]
                taken.append(LaunchStep(kernel, (x, y, z), (i, j, k), (*shared_bytes,), (*map(place, arguments),)))
            case ReadBackStep(target, source, element):
                concrete = step._replace(source=place(source), element=numbers[element])
                read_back = concrete, partial(resume, target, steps[at + 1 :])
                break
    return Stage(tuple(taken), tuple(added), tuple(frame_sizes), read_back)


def _compute(step: ComputeStep, operands: list[int]) -> int:
    if step.type is I64 and step.function in _UNBOUNDED:
        return _UNBOUNDED[step.function](*operands)
    # The kernel may guard a division that the host does regardless.
    return int(evaluate(step.function, operands, step.source, step.type) or 0)

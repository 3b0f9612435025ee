"""A plan's steps, as text for people."""

from __future__ import annotations

from retrograde.plan.plan import (
    AllocateStep,
    ComputeStep,
    FillStep,
    LaunchStep,
    OccupancyStep,
    Plan,
    ReadBackStep,
    RequireStep,
    Step,
)


def listing(plan: Plan) -> list[str]:
    return [_line(plan, step) for step in plan.steps]


def _line(plan: Plan, step: Step) -> str:
    def names(*slots: int) -> str:
        return ", ".join(plan.slots[slot].name for slot in slots)

    match step:
        case ComputeStep(target, function, operands, _, type):
            return f"{type.cuda} {names(target)} = {function}({names(*operands)})"
        case OccupancyStep(target, kernel, threads, shared):
            return f"{names(target)} = resident_blocks({plan.kernels[kernel].name}, {names(threads, shared)})"
        case RequireStep(condition, message, details):
            return f'require({names(condition)}, "{message.format(*(f"{{{names(slot)}}}" for slot in details))}")'
        case AllocateStep(target, size):
            return f"{names(target)} = allocate({names(size)})"
        case FillStep(target, source, size):
            return f"clear({names(target, size)})" if source is None else f"copy({names(target, source, size)})"
        case LaunchStep(kernel, grid, block, parts, arguments):
            shape = f"({names(*grid)}), ({names(*block)}), {' + '.join(map(names, parts)) or 0}"
            given = [names(slot) for slot in arguments]
            for at, axis in plan.kernels[kernel].texel_scales:
                given[at] = f"filters({given[at]}) ? texels_per_unit({given[at]}, {axis}) : 0"
            return f"{plan.kernels[kernel].name}<<<{shape}>>>({', '.join(given)})"
        case ReadBackStep(target, source, element, _, kind):
            how = "forecast" if kind == "forecast" else "read_back"
            return f"{names(target)} = {how}({names(source)}[{names(element)}])"

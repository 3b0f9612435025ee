"""What a `pullback` does on an H100, in a few lines: its launches, then its schedule for each array and loop."""

import itertools
import re
from collections import Counter, defaultdict

import torch
from harness import schedule_of
from torch.utils._pytree import tree_flatten_with_path

from retrograde.plan.schedule import TRANSFORMS

from .h100 import h100

# What the kernels really hold, whatever `explain` says.
_INSTRUCTIONS = {
    "atomics": r"atomic(Add|_add|Exch)",
    "shuffles": r"__shfl",
    "barriers": r"__syncthreads|__barrier_sync|sync_each_thread",
    "vectors": r"rg::Pack",
}


def decisions(pullback):
    """`pullback` is a `functools.partial` of a gradient's method."""
    options = {key: value for key, value in pullback.keywords.items() if key != "seeds"}
    with h100() as device:
        gradients = pullback()
        steps = list(device.steps)
        schedule = schedule_of(pullback.func.__self__, *pullback.args, **options)
    names = _names(gradients, "d_") | _names(pullback.keywords["seeds"], "the seed of ")
    return [*_steps(steps, names), *_schedule(schedule)]


def _names(tensors, prefix):
    """By their addresses."""
    return {
        tensor.address: prefix + ".".join(part.key for part in path)
        for path, tensor in tree_flatten_with_path(tensors)[0]
        if torch.is_tensor(tensor)
    }


def _steps(steps, names):
    """Launches and waits keep their order. That of the fills between them is no decision."""
    lines, scratch = [], sum(step.nbytes for step in steps if step.kind == "scratch")
    for ordered, run in itertools.groupby(steps, lambda step: step.kind in ("launch", "wait")):
        if ordered:
            lines += [_launch(step, names) if step.kind == "launch" else "wait for a count" for step in run]
            continue
        fills = defaultdict(list)
        for step in run:
            if step.kind != "scratch":
                fills[step.kind].append(" to ".join(names.get(address, "scratch") for address in step.addresses))
        lines += [f"{kind} {_listed(targets)}" for kind, targets in sorted(fills.items())]
    return [*lines, f"scratch {scratch / 1e6:,.1f} MB"] if scratch else lines


def _launch(step, names):
    grid, block = (re.sub(r"(x1)+$", "", "x".join(map(str, shape))) for shape in (step.grid, step.block))
    gradients = [name for address, name in names.items() if address in step.addresses and name.startswith("d_")]
    traits = [trait for trait, pattern in _INSTRUCTIONS.items() if re.search(pattern, step.text)]
    if step.nbytes:
        traits.append(f"{step.nbytes} bytes of dynamic shared memory")
    if resident := re.search(r"__launch_bounds__\(\d+, (\d+)\)", step.text):
        traits.append(f"{resident[1]} blocks resident")
    return f"launch {grid} of {block} for {_listed(gradients) or 'scratch'}: {', '.join(traits) or 'plain'}"


def _schedule(schedule):
    """An array's steps are taken together. Saved values are counted."""
    terms = defaultdict(list)
    for name, subject, line, _, factors in schedule.steps:
        if name == "no gather" or (name in TRANSFORMS and not TRANSFORMS[name].says):
            continue
        shown = ", ".join(f"{key}={value}" for key, value in factors if key != "value")
        term = f"{name}({shown})" if shown else name
        own = terms[f"{subject} (line {line})" if subject in ("loop", "branch") else subject]
        if term not in own or name.startswith("tape"):
            own.append(term)
    return [f"{subject}: {_listed(found)}" for subject, found in sorted(terms.items())]


def _listed(items):
    return ", ".join(item if count == 1 else f"{item} (x{count})" for item, count in sorted(Counter(items).items()))

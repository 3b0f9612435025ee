"""What a `pullback` does on an H100, in a few lines: its steps, then the decisions for each array and loop."""

import itertools
import re
from collections import Counter, defaultdict

import torch
from torch.utils._pytree import tree_flatten_with_path

from .h100 import h100

# The wording of each decision in `explain`, and its term in the pins. A new wording changes only the first column.
_TERMS = {
    r"a plain store": "store",
    r"a plain add": "add",
    r"^atomic: ": "atomic",
    r"three lanes add each triple": "atomic by triples",
    r"summed in a register": "register sum",
    r"(\d+) lanes share an address": r"warp sum of \1",
    r"find that they share an address": "warp sum if the addresses match",
    r"each real block sums its share": "persistent block sum",
    r"^a gather: ": "gather",
    r"^a gather within the block": "gather in the block",
    r"^no gather": "",
    r"add to (\d+) copies": r"\1 private copies",
    r"moved (\d+) bytes at a time": r"\1-byte access",
    r"part of the row in registers": "row in registers",
    r"affine but at the edges": "edges apart",
    r"refilled on the way back": "refilled",
    r"stores are undone": "stores undone",
    r"its stores are replayed|a zeroed copy in scratch|a copy of the seed|lies in scratch": "in scratch",
    r"saves '.*' in registers": "saved in registers",
    r"saves '.*' in scratch, (\d+) bytes": r"\1 bytes saved in scratch",
    r"saved once in (\d+) passes": r"checkpoint every \1",
    r"only the passes that take it save": "saves only when taken",
    r"the work of (\d+) neighbours along (\w)": r"coarsened by \1 along \2",
    r"the work of (\d+), which share": r"coarsened by \1",
    r"(\d+) neighbouring lanes share them": r"split over \1 lanes",
    r"more blocks share them": "split over blocks",
    r"next free block from a queue": "queue of blocks",
    r"becomes a launch along (.*)": r"delinearised to \1",
}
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
        explanation = pullback.func.__self__.explain(*pullback.args, **options)
    names = _names(gradients, "d_") | _names(pullback.keywords["seeds"], "the seed of ")
    return [*_steps(steps, names), *_notes(explanation)]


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


def _notes(explanation):
    terms = defaultdict(list)
    for note in explanation.partition("\n\n")[0].splitlines()[1:]:
        subject, text = note.strip().split(": ", 1)
        term = _term(text)
        if not subject.startswith(("loop ", "branch ")):  # an array's lines are taken together
            subject = subject.partition(" (line")[0]
        if term and (term not in terms[subject] or "saved in" in term):  # saved values are counted
            terms[subject].append(term)
    return [f"{subject}: {_listed(found)}" for subject, found in sorted(terms.items()) if found]


def _term(text):
    """A decision that has no term yet is given in full, and so shows as a difference."""
    for pattern, term in _TERMS.items():
        if match := re.search(pattern, text):
            return match.expand(term)
    return text


def _listed(items):
    return ", ".join(item if count == 1 else f"{item} (x{count})" for item, count in sorted(Counter(items).items()))

"""Times each workload's gradient beside the expert's backward kernel, on one GPU in one run.

    python benchmarks/gradients.py [--quick] [workload ...]

A time is the median of 30 calls at the full size, by CUDA events, with allocation and zero fills included. An error
is the largest relative 2-norm among the gradients: against the float64 oracle at the small size, and against the
reference kernel at the full size. `--quick` leaves out the slow comparisons.
"""

import argparse
import functools
import re
import statistics
import sys
from pathlib import Path

import torch
import torch._functorch.config

import retrograde as rg
from retrograde.api.gradient import Gradient
from retrograde.api.module import target_of
from retrograde.plan.request import Request

sys.path.insert(0, str(Path(__file__).parent / "workloads"))
import cases
import run_reference as reference
from torch_compiled import compiled


def milliseconds(run):
    """Fewer calls of what is slow. The first also compiles, so it counts only if it takes seconds."""
    first = reference.milliseconds(run, warm_up=0, repeats=1)
    if first > 5000:
        return first
    once = reference.milliseconds(run, warm_up=0, repeats=1)
    return reference.milliseconds(run) if once < 15 else once


def error(found, expected):
    return max(((found[name] - value).norm() / value.norm()).item() for name, value in expected.items())


def scratch_bytes(gradient, call):
    return int(re.search(r"scratch in all: ([\d,]+)", gradient.explain(*call))[1].replace(",", ""))


class Workload:
    def __init__(self, name, size):
        self.case = case = cases.load(name, size, "cuda")
        self.kernel, self.names = rg.compile(case.source)[name], [*case.outputs, *case.wrt]
        outputs = [torch.zeros(shape, device="cuda") for shape in case.outputs.values()]
        self.call, self.seeds = (case.grid, case.block, *outputs, *case.inputs.values()), case.cotangents()

    def pullback(self, gradient):
        return functools.partial(gradient.pullback, *self.call, seeds=self.seeds)

    def execute_kernel(self, gradient):
        inputs = [torch.zeros(torch.as_tensor(self.case.inputs[name]).shape, device="cuda") for name in self.case.wrt]
        seeds = [seed.clone() for seed in self.seeds.values()]

        def refill():
            for copy, seed in zip(seeds, self.seeds.values(), strict=True):
                copy.copy_(seed)

        def both():
            refill()
            gradient.execute_kernel(*self.call, *seeds, *inputs)

        return milliseconds(both) - milliseconds(refill)  # each call zeroes its seeds

    def torch_compile(self):
        case = self.case
        leaves = {name: torch.as_tensor(case.inputs[name], device="cuda").clone().requires_grad_() for name in case.wrt}
        outputs = compiled(case)(*(case.inputs | leaves).values())
        inputs, seeds = list(leaves.values()), list(self.seeds.values())
        return milliseconds(lambda: torch.autograd.grad(outputs, inputs, seeds, retain_graph=True))


def measure(name, quick):
    small, full = Workload(name, "small"), Workload(name, "full")
    gradient = rg.gradient(full.kernel, full.names)
    expert, expected = reference.backward(full.case, full.seeds)
    row = {
        "source": milliseconds(reference.forward(full.case)[0]),
        "launch": milliseconds(lambda: full.kernel.launch(*full.call)),
        "reference": milliseconds(expert),
        "pullback": milliseconds(full.pullback(gradient)),
    }
    row |= {
        "ratio": row["pullback"] / row["reference"],
        "error, small": error(small.pullback(gradient)(), small.case.oracle(small.seeds)[1]),
        "error, full": error(full.pullback(gradient)(), expected),
        "scratch, MB": scratch_bytes(gradient, full.call) / 1e6,
        "execute_kernel": full.execute_kernel(gradient),
    }
    if not quick:
        plain = Gradient(target_of(full.kernel, name), frozenset(full.names), Request((), transforms=frozenset()))
        row["plain"] = milliseconds(full.pullback(plain))
        row["deterministic"] = milliseconds(full.pullback(rg.gradient(full.kernel, full.names, deterministic=True)))
        row["torch.compile"] = full.torch_compile()
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(cases.WORKLOADS))
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    torch._functorch.config.donated_buffer = False  # the backward graph runs many times
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in ms")
    ratios = []
    for name in options.workloads:
        row = measure(name, options.quick)
        if not ratios:
            print("| workload |", " | ".join(row), "|")
        print(
            f"| {name} |",
            " | ".join(f"{v:.0e}" if "error" in key else f"{v:.3f}" for key, v in row.items()),
            "|",
            flush=True,
        )
        ratios.append(row["ratio"])
        torch.cuda.empty_cache()
    print(f"pullback over reference: geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()

"""Times each field kernel's `pullback` with the default schedule, and with the one that `tune=True` finds.

python tuning.py [NAME ...]
"""

import statistics
import sys

import torch
from cases import CASES
from run import Trial, milliseconds

import retrograde as rg


def default_and_tuned(name):
    trial = Trial(name, full=True)
    case, seeds = trial.case, {"y": trial.seed}
    names, seeds = ([case.struct], {case.struct: seeds}) if case.struct else (["y", *case.wrt.split()], seeds)

    def timed(gradient):
        return milliseconds(lambda: gradient.pullback(*trial.call, seeds=seeds, shared_mem=case.shared_mem))

    return timed(trial.gradient), timed(rg.gradient(trial.kernel, names, tune=True))


if __name__ == "__main__":
    torch.set_default_device("cuda")
    ratios = []
    for name in sys.argv[1:] or CASES:
        default, tuned = default_and_tuned(name)
        ratios.append(default / tuned)
        print(f"{name} default={default:.3g} tuned={tuned:.3g} ratio={ratios[-1]:.2f}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")

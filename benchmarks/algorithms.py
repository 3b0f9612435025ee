"""Thrust's algorithms in a host function, and their gradients, beside Thrust's own time. It needs nvcc and PyTorch.

python benchmarks/algorithms.py [names]
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from time_loop import seconds

import retrograde as rg

SOURCE = Path(__file__).with_suffix(".cu")
COUNT = 1 << 24


def compare(name, theirs, ours):
    x, w, y, wanted = (torch.randn(COUNT, device="cuda") for _ in range(4))
    keys = torch.randint(1 << 30, (COUNT,), dtype=torch.int32, device="cuda")
    if name != "sort_by_key":
        keys = (keys % 16 == 0).cumsum(0, dtype=torch.int32)  # runs of 16 on average
    rest, adjoints = (x, w, torch.empty_like(keys), keys), [torch.ones_like(x) for _ in range(3)]
    pointers = [ctypes.c_void_p(array.data_ptr()) for array in (wanted.copy_(y), *rest)]
    theirs.restype, gradient = ctypes.c_float, rg.gradient(ours, "y, x, w")

    expected, result = theirs(*pointers, COUNT), ours(y, *rest, COUNT)
    error = max(float((y - wanted).norm() / wanted.norm()), abs(result - expected) / max(abs(expected), 1))
    calls = (
        lambda: theirs(*pointers, COUNT),
        lambda: ours(y, *rest, COUNT),
        lambda: gradient.execute(y, *rest, COUNT, *adjoints),
    )
    own, forward, both = (1e3 * seconds(call, warm_up=2, repeats=10) for call in calls)
    print(f"| {name} | {own:.3f} | {forward / own:.2f} | {both / forward:.2f} | {error:.0e} |", flush=True)


def main():
    module = rg.load(SOURCE)
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *options, SOURCE, "-o", f"{folder}/thrust.so"], check=True)
        library = ctypes.CDLL(f"{folder}/thrust.so")
    print("| Algorithm | Thrust, ms | Ours / Thrust's | With its gradient / ours | Difference |")
    for name in sys.argv[1:] or re.findall(r"^CASE\((\w+)", SOURCE.read_text(), re.MULTILINE):
        compare(name, library[name], module[name])


if __name__ == "__main__":
    main()

"""Checks each field kernel's gradient against float64 PyTorch at the small size, and on a GPU times the full size.

python run.py [NAME ...] [--untimed] [--json FILE]
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from cases import CASES, Case
from torch import Tensor

import retrograde as rg

GPU = torch.cuda.is_available()
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


class Trial:
    def __init__(self, name: str, full: bool) -> None:
        torch.manual_seed(0)
        self.case = case = CASES[name](full)
        self.kernel = rg.load(Path(__file__).with_name(f"{name}.cu"))[name]
        self.gradient = rg.gradient(self.kernel, [case.struct] if case.struct else ["y", *case.wrt.split()])
        self.call = (case.grid, case.block, *([case.arguments] if case.struct else case.arguments.values()))
        self.seed = torch.randn_like(case.arguments["y"])

    def forward(self) -> None:
        self.kernel.launch(*self.call, shared_mem=self.case.shared_mem)

    def step(self) -> dict[str, Tensor]:
        """The forward launch and its gradient, as a training step would make them."""
        struct, shared_mem = self.case.struct, self.case.shared_mem
        seeds = {struct: {"y": self.seed}} if struct else {"y": self.seed}
        gradients = self.gradient.vjp(*self.call, shared_mem=shared_mem)(seeds)
        return gradients[struct] if struct else gradients


def untouched_forward(name: str, case: Case) -> Callable[[], None]:
    """The source as nvcc compiles it, so that a slow `launch` cannot flatter a ratio."""
    import cupy

    def word(value: Tensor | float) -> np.generic:
        if isinstance(value, Tensor):
            return np.uint64(value.data_ptr())
        return np.float32(value) if isinstance(value, float) else np.int32(value)

    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "k.cu"), Path(folder, "k.cubin")
        source.write_text(
            Path(__file__).with_name(f"{name}.cu").read_text().replace("__global__", 'extern "C" __global__')
        )
        subprocess.run(["nvcc", "-arch=native", "-cubin", source, "-o", cubin], check=True)
        kernel = cupy.RawModule(path=str(cubin)).get_function(name)
    words = tuple(map(word, case.arguments.values()))
    if case.struct:
        words = (np.array([words], np.dtype([("", each.dtype) for each in words], align=True))[0],)
    grid, block = (shape if isinstance(shape, tuple) else (shape,) for shape in (case.grid, case.block))
    return lambda: kernel(grid, block, words, shared_mem=case.shared_mem)


def pytorch_backward(
    case: Case, seed: Tensor, dtype: torch.dtype | None
) -> tuple[Tensor, Callable[[], tuple[Tensor, ...]]]:
    leaves = [case.arguments[name].to(dtype, copy=True).requires_grad_() for name in case.wrt.split()]
    y = case.function(*leaves)
    return y.detach(), lambda: torch.autograd.grad(y, leaves, seed.to(y.dtype), retain_graph=True)


def error_over_tolerance(name: str) -> float:
    trial = Trial(name, full=False)
    y, backward = pytorch_backward(trial.case, trial.seed, torch.float64)
    got, expected = trial.step(), dict(zip(trial.case.wrt.split(), backward(), strict=True))
    pairs = [
        (trial.case.arguments["y"], y),
        *((got.get(key, 0 * value).view_as(value), value) for key, value in expected.items()),
    ]
    errors = torch.stack([(ours - truth).norm() / truth.norm() for ours, truth in pairs])
    return float(errors.max()) / max(TOLERANCE[trial.case.arguments[key].dtype] for key in expected)


def milliseconds(run: Callable[[], object]) -> float:
    """The median of calls made back to back, so that the host's time hides behind the GPU's where it can."""
    for _ in range(2):
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 if time.perf_counter() - start > 0.1 else 21)]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in zip(events, events[1:], strict=False))


def measure(name: str, timed: bool) -> dict[str, float | bool | str]:
    error = error_over_tolerance(name)
    row: dict[str, float | bool | str] = {"right": error <= 1, "error_over_tolerance": error}
    if timed:
        trial = Trial(name, full=True)
        forward = milliseconds(untouched_forward(name, trial.case))
        row["launch_over_nvcc"] = milliseconds(trial.forward) / forward
        cost = milliseconds(trial.step) - forward
        by_peer = trial.case.against == "peer"
        base = milliseconds(pytorch_backward(trial.case, trial.seed, None)[1]) if by_peer else forward
        row |= dict(
            forward=forward, cost=cost, against=trial.case.against, base=base, ratio=cost / base, goal=trial.case.goal
        )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--json", type=Path)
    parser.add_argument("--untimed", action="store_true")
    options, rows = parser.parse_args(), {}
    torch.set_default_device("cuda" if GPU else "cpu")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    for name in options.names:
        try:
            rows[name] = measure(name, GPU and not options.untimed)
        except rg.Error as error:
            rows[name] = {"right": False, "refused": str(error).splitlines()[0]}
        print(
            name, *(f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in rows[name].items()), flush=True
        )
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    raise SystemExit(not all(row["right"] for row in rows.values()))


if __name__ == "__main__":
    main()

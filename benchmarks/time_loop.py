"""Times the gradient of a host function's time loop beside the untouched source, built by nvcc.

    python benchmarks/time_loop.py [SIZE [STEPS]]

A gradient's time includes its forward run. Memory is all that PyTorch holds at the peak, the caller's arrays too.
"""

import ctypes
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import retrograde as rg

SOURCE = Path(__file__).parent / "hosts" / "heat_loop.cu"
DT = 0.2


def seconds(run, warm_up=1, repeats=5):
    times = []
    for _ in range(warm_up + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:])


def built_by_nvcc():
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/solve.so"
        subprocess.run(
            ["nvcc", "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC", SOURCE, "-o", library], check=True
        )
        solve = ctypes.CDLL(library).solve
    solve.argtypes, solve.restype = [ctypes.c_void_p] * 3 + [ctypes.c_float, ctypes.c_int, ctypes.c_int], None
    return lambda *arguments: solve(*(array.data_ptr() for array in arguments[:3]), *arguments[3:])


def slope(start, kappa, seed, direction, steps):
    """Of the seeded result along `direction` in kappa, by forward mode in float64."""
    u, kappa, direction = start.double(), kappa.double()[1:-1, 1:-1], direction.double()[1:-1, 1:-1]
    tangent = torch.zeros_like(u)

    def laplacian(v):
        return v[1:-1, :-2] + v[1:-1, 2:] + v[:-2, 1:-1] + v[2:, 1:-1] - 4 * v[1:-1, 1:-1]

    for _ in range(steps):
        curvature = laplacian(u)
        tangent[1:-1, 1:-1] += DT * (kappa * laplacian(tangent) + direction * curvature)
        u[1:-1, 1:-1] += DT * kappa * curvature
    return (tangent * seed).sum().item()


def main(n=2048, steps=1000):
    torch.manual_seed(0)
    start, kappa, seed = torch.rand(3, n, n, device="cuda")
    result, d_result, d_start, d_kappa = torch.zeros(4, n, n, device="cuda")
    arguments, copy = (result, start, kappa, DT, n, steps), start.nbytes
    solve, untouched = rg.load(SOURCE).solve, built_by_nvcc()
    forward = seconds(lambda: untouched(*arguments))
    print(f"{torch.cuda.get_device_name()}, {steps} steps on {n}²; nvcc's forward takes {1e3 * forward:.1f} ms")
    print(f"retrograde's forward takes {1e3 * seconds(lambda: solve(*arguments)):.1f} ms")
    print("| names | scratch_limit (copies) | ms | over the forward | peak (copies) | repeated steps | error |")
    both = "result, start, kappa"
    for names, limit in ((both, None), (both, 20), (both, 5000), ("result, start", None)):
        gradient = rg.gradient(solve, names, scratch_limit=limit and limit * copy)
        adjoints = (d_start, d_kappa)[: names.count(",")]
        torch.cuda.reset_peak_memory_stats()
        taken = seconds(
            lambda g=gradient, a=adjoints: g.execute(*arguments, d_result.copy_(seed), *map(torch.zero_, a))
        )
        peak, error = torch.cuda.max_memory_allocated() / copy, ""
        if names == both:
            error = f"{abs(d_kappa.double().square().sum().item() / slope(start, kappa, seed, d_kappa, steps) - 1):.0e}"
        print(
            f"| {names} | {limit or 'default'} | {1e3 * taken:.1f} | {taken / forward:.2f} | {peak:.0f} "
            f"| {gradient.cost.repeated_steps} | {error} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

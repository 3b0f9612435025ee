"""Differentiates a Black-Scholes pricing kernel, which gives its Greeks. Runs on a GPU if PyTorch or CuPy sees one."""

import importlib.util
import math
from pathlib import Path

import numpy as np

import retrograde as rg


def placer():
    """The name of a device, and a function that puts a NumPy array there."""
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return torch.cuda.get_device_name(), lambda array: torch.from_numpy(array).cuda()
    if importlib.util.find_spec("cupy"):
        import cupy

        if cupy.is_available():
            return "the GPU", cupy.asarray
    return "the CPU", np.asarray


device, place = placer()
spots, strike, years, rate, sigma = [80.0, 100.0, 120.0], 100.0, 1.0, 0.02, 0.3
call, put, ones = (place(np.full(3, value, np.float32)) for value in (0, 0, 1))
market = [place(np.array(values, np.float32)) for values in (spots, [strike] * 3, [years] * 3)]

kernel = rg.load(Path(__file__).parents[1] / "benchmarks" / "workloads" / "black_scholes.cu").black_scholes
arguments = (call, put, *market, rate, sigma, 3)
kernel.launch(1, 32, *arguments)
greeks = rg.gradient(kernel, "call, spot, sigma").pullback(1, 32, *arguments, seeds={"call": ones})

print(f"On {device}:\n  spot    price    delta   closed form")
for spot, price, delta in zip(spots, call.tolist(), greeks["spot"].tolist(), strict=True):
    d1 = (math.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * math.sqrt(years))
    print(f"{spot:6.0f} {price:8.4f} {delta:8.5f} {math.erfc(-d1 / math.sqrt(2)) / 2:13.5f}")
print(f"vega of all three: {float(greeks['sigma']):.4f}")

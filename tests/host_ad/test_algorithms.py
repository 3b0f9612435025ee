"""Thrust, CUB's device-wide algorithms and cuBLAS in host functions, against float64 PyTorch."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from harness import assert_near, integers, normal

import retrograde as rg

SOURCE = Path(__file__).parents[1] / "kernels/algorithms.cu"
COUNT = 4200  # more than one tile


@pytest.fixture(scope="module")
def module():
    return rg.load(SOURCE)


def check(function, arguments, truth, device, on_host=(), tolerance=1e-9):
    """`truth` takes the arguments by name, and gives each array that is written, and under "" a float result."""
    named = [name for name, value in arguments.items() if torch.as_tensor(value).is_floating_point()]
    leaves = {name: torch.as_tensor(arguments[name], dtype=torch.float64).clone().requires_grad_() for name in named}
    outputs = truth(**arguments | leaves)
    seeds = {name: normal(*value.shape, seed=7).double() if name else 1 for name, value in outputs.items()}
    loss = sum((outputs[name] * seed).sum() for name, seed in seeds.items())
    wanted = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)

    def placed(name, value):
        return value.to("cpu" if name in on_host else device, copy=True) if torch.is_tensor(value) else value

    like = next(value for value in arguments.values() if torch.is_tensor(value))
    values = {name: placed(name, value) for name, value in arguments.items()}
    starts = {name: seeds.get(name, torch.zeros(leaves[name].numel())).to(like) for name in named}
    adjoints = [placed(name, start) for name, start in starts.items()]
    rg.gradient(function, ", ".join(named)).execute(*values.values(), *adjoints)
    for name in filter(None, outputs):
        assert_near(values[name], outputs[name], name, tolerance)
    for name, adjoint, expected in zip(named, adjoints, wanted, strict=True):
        assert_near(adjoint, expected, f"d_{name}", tolerance)


def doubles(seed=0, count=COUNT):
    return normal(count, seed=seed).double()


def test_reductions(module, device):
    def truth(x, w, rate):
        return {"": (rate * x).sin().max() * (x @ w + rate)}

    check(module.reductions, {"x": doubles(), "w": doubles(1), "rate": 0.25}, truth, device)


def test_a_scan_whose_operator_does_not_commute(module, device):
    def truth(y, x, w, rate):
        states = [rate]
        for scale, shift in zip(w[:-1], x[:-1], strict=True):
            states.append(scale * states[-1] + shift)
        return {"y": torch.stack(states)}

    check(module.recurrence, {"y": doubles(2), "x": doubles(), "w": doubles(1) / 3, "rate": 0.5}, truth, device)


def test_a_sort_and_a_reduction_by_key(module, device):
    def truth(y, x, keys):
        sums = x.new_zeros(50).index_add(0, keys, x).flip(0)
        return {"y": torch.cat([sums, y[50:]])}

    check(module.segments, {"y": doubles(2), "x": doubles(), "keys": integers(50, COUNT)}, truth, device)


def test_scans_by_key(module, device):
    def truth(y, x, keys, rate):
        runs = [run.cumsum(0) for run in x.split(keys.unique_consecutive(return_counts=True)[1].tolist())]
        return {"y": torch.cat([rate + run.cumsum(0) - run for run in runs])}

    keys = integers(9, COUNT).sort().values
    check(module.scans_by_key, {"y": doubles(2), "x": doubles(), "keys": keys, "rate": 0.5}, truth, device)


def test_sorts_and_differences(module, device):
    def truth(y, x):
        gaps = x.sort().values.diff(prepend=x.new_zeros(1))
        return {"y": gaps[gaps.abs().argsort(stable=True)]}

    check(module.gaps, {"y": doubles(2, 300), "x": doubles(0, 300)}, truth, device)


def test_vectors_and_iterators(module, device):
    def truth(y, z, x, w, rate):
        made = torch.cat([x[:1] * rate, x[1:]]).flip(0) * rate + 1
        added = z + made * torch.arange(len(z))
        return {"y": added, "z": made, "w": added.cumsum(0), "": made.max() + added.cumsum(0).sum()}

    arguments = {name: doubles(seed, 9) for seed, name in enumerate("yzxw")} | {"rate": 0.5}
    check(module.vectors, arguments, truth, device, on_host="xw")


def test_cub(module, device):
    def truth(y, x, depths, n):
        sums = x[depths.argsort()].cumsum(0)
        return {"y": sums, "": sums.max()}

    arguments = {"y": normal(500, seed=2), "x": normal(500), "depths": normal(500, seed=1), "n": 500}
    check(module.device_wide, arguments, truth, device, on_host=arguments, tolerance=1e-5)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_real_headers_take_the_same_source(tmp_path):
    subprocess.run(["nvcc", "-ptx", "--extended-lambda", SOURCE, "-o", tmp_path / "algorithms.ptx"], check=True)


BLAS = """
#include <cublas_v2.h>
REAL layer(REAL* c, REAL* v, const REAL* a, const REAL* b, REAL alpha, REAL beta, int m, int n, int k, int turned) {
  cublasHandle_t handle;
  cublasCreate(&handle);
  const cublasOperation_t of_a = turned & 1 ? CUBLAS_OP_T : CUBLAS_OP_N, of_b = turned & 2 ? CUBLAS_OP_T : CUBLAS_OP_N;
  cublasXgemm(handle, of_a, of_b, m, n, k, &alpha, a, turned & 1 ? k : m, b, turned & 2 ? n : k, &beta, c, m);
  cublasXgemv(handle, CUBLAS_OP_N, m, n, &alpha, c, m, a, 2, &beta, v, 1);
  cublasXgemv(handle, CUBLAS_OP_T, m, n, &beta, c, m, b, 1, &alpha, v + m, -1);
  cublasXaxpy(handle, m, &alpha, a, 1, v, 1);
  cublasXscal(handle, n, &beta, v + m, 1);
  REAL result;
  cublasXdot(handle, n, v, 1, v + m, 1, &result);
  cublasDestroy(handle);
  return result;
}"""


@pytest.mark.parametrize(("letter", "turned"), [("D", 0), ("D", 3), ("S", 1), ("S", 2)])
def test_cublas(letter, turned, device):
    m, n, k, dtype = 19, 7, 21, torch.float64 if letter == "D" else torch.float32

    def truth(c, v, a, b, alpha, beta, **_):
        left = a.view(m, k) if turned & 1 else a.view(k, m).T
        right = b.view(k, n) if turned & 2 else b.view(n, k).T
        product = alpha * left @ right + beta * c.view(n, m).T
        first = alpha * product @ a[: 2 * n : 2] + beta * v[:m] + alpha * a[:m]
        second = beta * (beta * (product.T @ b[:m]).flip(0) + alpha * v[m:])
        return {"c": product.T.flatten(), "v": torch.cat([first, second]), "": first[:n] @ second}

    source = BLAS.replace("cublasX", f"cublas{letter}").replace("REAL", "double" if letter == "D" else "float")
    sizes = {"c": m * n, "v": m + n, "a": m * k, "b": k * n}
    arguments = {name: normal(size, seed=size).to(dtype) for name, size in sizes.items()}
    arguments |= {"alpha": 0.5, "beta": -1.5, "m": m, "n": n, "k": k, "turned": turned}
    check(rg.compile(source).layer, arguments, truth, device, tolerance=1e-9 if letter == "D" else 1e-5)

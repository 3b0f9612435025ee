"""Plans and exported headers under the limits of other GPUs than the one that they are tuned for."""

import subprocess

import numpy as np
import pytest
import torch

import retrograde as rg
from retrograde.plan.target import Target
from retrograde.runtime.device import CPU, get_device

from .conftest import STAND_IN
from .library import Library, Refused

GPUS = {  # from the table of compute capabilities in CUDA's programming guide
    "T4": ("75", Target(40, 1024, 64 << 10)),
    "A100": ("80", Target(108, 2048, 163 << 10)),
    "RTX 4090": ("89", Target(128, 1536, 99 << 10)),
    "B200": ("100", Target(148, 2048, 227 << 10)),
    "RTX 5090": ("120", Target(170, 1536, 99 << 10)),
}
SIZE, THREADS = 11264, 64  # 44 KiB: the forward runs on every GPU, and its shadow fits beside it only on some
SOURCE = f"""
__global__ void k(float* y, const float* x) {{
  __shared__ float tile[{SIZE}];
  for (int j = threadIdx.x; j < {SIZE}; j += blockDim.x) tile[j] = x[j] * x[j];
  __syncthreads();
  float sum = 0;
  for (int j = 0; j < 8; ++j) sum += sinf(tile[(threadIdx.x * 37 + j * j * 101) % {SIZE}]);
  y[threadIdx.x] = sum;
}}"""
X = np.random.default_rng(0).uniform(-1, 1, SIZE).astype("f")


def expected(threads=THREADS):
    x = torch.tensor(X, dtype=torch.float64, requires_grad=True)
    (x * x)[(torch.arange(threads)[:, None] * 37 + torch.arange(8) ** 2 * 101) % SIZE].sin().sum().backward()
    return x.grad.numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "k.cu").write_text(SOURCE)
    return folder


@pytest.fixture(scope="module")
def library(folder):
    with Library([STAND_IN], folder, {"k": [folder / "k.cu", "k", f"--block={THREADS}"]}) as library:
        yield library


def variant_that_is_right(library, threads=THREADS, put=None):
    arrays = np.zeros(threads, "f"), X, np.ones(threads, "f"), np.zeros_like(X)
    pointers = put(*arrays) if put else [library.put(array)[0] for array in arrays]
    name = library.execute("k", 1, threads, *pointers)
    np.testing.assert_allclose(library.get(pointers[-1]), expected(threads), rtol=1e-5, atol=1e-6)
    return name


@pytest.mark.parametrize("gpu_name", GPUS)
def test_a_header_runs_a_variant_that_fits(library, gpu_name, monkeypatch):
    monkeypatch.setenv("STAND_IN_SHARED", str(GPUS[gpu_name][1].shared_per_block))
    assert variant_that_is_right(library) == ("compact" if gpu_name == "T4" else "tuned")
    assert (variant_that_is_right(library, threads=32) == "spilled") == (gpu_name == "T4")


def test_a_header_needs_no_memory_pool(library, monkeypatch):
    monkeypatch.setenv("STAND_IN_SHARED", str(64 << 10))
    monkeypatch.setenv("STAND_IN_NO_POOLS", "1")
    assert variant_that_is_right(library) == "compact"


def test_the_null_stream_may_be_capturing(library, monkeypatch):
    """As under `--default-stream per-thread`. Arrays in one allocation are measured, which waits for the stream."""
    monkeypatch.setenv("STAND_IN_CAPTURING", "1")
    with pytest.raises(Refused, match="cannot be captured in a graph"):
        variant_that_is_right(library, put=library.put)


def test_a_header_builds_for_each_gpu_with_no_warning(library, folder, real_nvcc):
    targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number, _ in GPUS.values()]
    (folder / "alone.cu").write_text('#include "k.cuh"\nauto run = k::execute;')
    command = [real_nvcc, *targets, "-Werror=all-warnings", "--default-stream=per-thread", "-fatbin", "alone.cu"]
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.parametrize("gpu_name", ["T4", "RTX 4090"])
def test_a_plan_keeps_to_its_target(gpu_name, monkeypatch):
    monkeypatch.setattr(get_device(CPU), "target", GPUS[gpu_name][1])
    gradient, y = rg.gradient(rg.compile(SOURCE).k), np.zeros(THREADS, "f")
    found = gradient.pullback(1, THREADS, y, X, seeds={"y": np.ones_like(y)})["x"]
    np.testing.assert_allclose(found, expected(), rtol=1e-5, atol=1e-6)
    assert ("does not fit in shared" in str(gradient.explain(1, THREADS, y, X))) == (gpu_name == "T4")

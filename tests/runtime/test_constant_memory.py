"""A kernel reads a `__constant__` array from constant memory, and always finds its present values there."""

import shutil
import subprocess

import pytest
import torch
from harness import assert_near, normal

import retrograde as rg
from retrograde.api.module import target_of
from retrograde.runtime.device import CPU, INCLUDE

SOURCE = """
    __constant__ float taps[3] = {1, 2, 3};
    __constant__ double2 line = {2, 0.5};
    __constant__ float large[2000] = {4};
    __global__ void filter(float* y, const float* x, char first) {
      int i = threadIdx.x;
      y[i] = (taps[(first + i) % 3] * x[i] * x[i] + large[0]) * line.x + line.y;
    }
    void refilled(float* y, const float* x, const float* values) {
      cudaMemcpyToSymbol(taps, values, 12, 0, cudaMemcpyDeviceToDevice);
      filter<<<1, 6>>>(y, x, 0);
    }"""


def filtered(x, taps, first=0):
    return (torch.tensor(taps, device=x.device).roll(-first).repeat(2) * x * x + 4) * 2 + 0.5


def test_each_launch_has_the_values_that_were_last_set(device):
    module, x, y = rg.compile(SOURCE), normal(6).to(device), torch.zeros(6, device=device)
    for taps in [1.0, 2.0, 3.0], [5.0, 6.0, 7.0], [0.0, 0.0, 0.0]:
        if taps[0] != 1:
            module["taps"] = taps
        module.filter.launch(1, 6, y, x, 1)
        assert_near(y, filtered(x, taps, 1))
        gradients = rg.gradient(module.filter).pullback(1, 6, y, x, 1, seeds={"y": torch.ones_like(y)})
        assert_near(gradients["x"], 2 * (filtered(x, taps, 1) - 8.5) / x, tolerance=1e-4)


def test_a_launch_has_what_a_host_function_copied_there(device):
    module, x, y = rg.compile(SOURCE), normal(6).to(device), torch.zeros(6, device=device)
    module.filter.launch(1, 6, y, x, 0)
    module.refilled(y, x, torch.tensor([7.0, 8.0, 9.0], device=device))
    module.filter.launch(1, 6, y.zero_(), x, 0)
    assert_near(y, filtered(x, [7.0, 8.0, 9.0]))


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_only_an_array_that_does_not_fit_is_loaded_from_global_memory(tmp_path):
    (code,) = target_of(rg.compile(SOURCE).filter, "").fixed.forward(CPU).plan.kernels
    (tmp_path / "k.cu").write_text(code.by_value.text)
    subprocess.run(["nvcc", "-arch=sm_80", "-ptx", f"-I{INCLUDE}", "k.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "k.ptx").read_text()
    assert ptx.count("ld.global") == 2 and ".local" not in ptx  # x and large

"""The choice of NVRTC. Both real ones are installed; the driver's version and their absence are imposed."""

import pytest

import retrograde as rg
from retrograde.cli import main
from retrograde.runtime.cuda import driver, nvrtc

SOURCE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void k(float* y, const float4* x, const __half* h, const __nv_bfloat16* b, const int* at) {
  const int i = at[threadIdx.x];
  float sum = x[i].x * x[i].y * x[i].z * x[i].w * float(h[i]) * float(b[i]);
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
  atomicAdd(y, sum);
}"""


@pytest.fixture
def machine(monkeypatch):
    def impose(driver_version, installed):
        load = nvrtc._load
        monkeypatch.setattr(driver, "version", lambda: driver_version)
        monkeypatch.setattr(nvrtc, "_load", lambda major: load(major) if major in installed else None)

    return impose


@pytest.mark.parametrize(
    ("driver_version", "architecture", "major"),
    [((13, 0), "sm_90", 13), ((12, 4), "sm_90", 12), ((13, 0), "sm_70", 12), ((14, 0), "sm_90a", 13), (None, "", 13)],
)
def test_the_newest_that_suits_the_driver_and_the_gpu(machine, driver_version, architecture, major):
    machine(driver_version, {12, 13})
    assert nvrtc.chosen(architecture).version[0] == major


@pytest.mark.parametrize(
    ("driver_version", "installed", "architecture", "message"),
    [
        ((12, 4), {13}, 900, 'needs NVIDIA\'s driver 580 or later, but this driver is for CUDA 12.*".\\[cuda12]"'),
        ((13, 0), {13}, 700, 'cannot compile for sm_70.*".\\[cuda12]"'),
        ((12, 4), set(), 900, 'needs NVRTC.*".\\[cuda12]"'),
        ((13, 0), set(), 900, 'needs NVRTC.*".\\[cuda13]"'),
    ],
)
def test_a_mismatch_says_what_to_install(
    machine, driver_version, installed, architecture, message, capsys, monkeypatch
):
    machine(driver_version, installed)
    with pytest.raises(rg.Error, match=message) as raised:
        nvrtc.chosen(f"sm_{architecture // 10}")
    monkeypatch.setattr(driver, "first_architecture", lambda: architecture)
    main(["doctor"])
    assert f"missing  NVRTC    {raised.value}\n" in capsys.readouterr().out


def test_a_gradient_compiles_for_each_gpu():
    """A V100, a T4, an A100, an RTX 4090, a B200 and an RTX 5090."""
    code = nvrtc.KernelCode("k_backward", rg.gradient(rg.compile(SOURCE).k).source, (), True)
    for number in 70, 75, 80, 89, 100, 120:
        assert nvrtc.compile_cubin(code, f"sm_{number}").startswith(b"\x7fELF")

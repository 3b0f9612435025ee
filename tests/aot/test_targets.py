"""Exported gradients hold for the GPUs that they are built for, whatever the source makes of `__CUDA_ARCH__`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import retrograde as rg
from retrograde.cli import main
from retrograde.plan.plan import KernelCode
from retrograde.runtime.cuda.nvrtc import compile_cubin
from retrograde.runtime.device import INCLUDE

STAND_IN = str(Path(__file__).parent / "stand_in/nvcc")
FAT = ["-gencode=arch=compute_75,code=sm_75", "-gencode=arch=compute_80,code=compute_80"]
SOURCE = """
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error too old
#endif
__host__ __device__ inline float scaled(float x) {
#if __CUDA_ARCH__ >= 800
  return 8 * x;
#elif defined(__CUDA_ARCH__)
  return 7 * x;
#else
  return 5 * x;
#endif
}
__global__ void k(float* y, const float* x) {
#if __CUDA_ARCH__ >= 800
  *y = scaled(*x) * __reduce_add_sync(1, 1);
#else
  *y = scaled(*x);
#endif
}
float program(float x) {
  float* d;
  cudaMalloc(&d, 8);
  x = scaled(x);
  cudaMemcpy(d, &x, 4, cudaMemcpyHostToDevice);
  k<<<1, 1>>>(d + 1, d);
  cudaMemcpy(&x, d + 1, 4, cudaMemcpyDeviceToHost);
  cudaFree(d);
  return x;
}
"""
MAIN = """
#include <cstdio>
int main() {
  float *y, *x, *d_y, *d_x, d = 0;
  for (float** p : {&y, &x, &d_y, &d_x}) cudaMallocManaged(p, 4), **p = p != &d_x;
  KERNEL.execute_kernel(dim3(1), dim3(1), y, x, d_y, d_x);
  cudaDeviceSynchronize();
  PROGRAM.execute(1.0f, &d);
  printf("%g %g\\n", *d_x, d);
  MORE
  for (float* p : {y, x, d_y, d_x}) cudaFree(p);
}
"""


@pytest.fixture(scope="module")
def emitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("targets")
    (folder / "source.cu").write_text(SOURCE)
    for name in "k", "program":
        assert main(["emit", str(folder / "source.cu"), name, "-o", str(folder / f"{name}.cuh")]) == 0
    text = MAIN.replace("KERNEL.", "k_grad::").replace("PROGRAM.", "program_grad::").replace("MORE", "")
    (folder / "main.cu").write_text(f'#include "k.cuh"\n#include "program.cuh"\n{text}')
    return folder / "main.cu"


@pytest.fixture
def for_clad(tmp_path):
    on_device = '__global__ void inner(float* d) { clad::gradient(scaled, "x").execute(1.0f, d); }\n'
    text = MAIN.replace("KERNEL", "clad::gradient(k)").replace("PROGRAM", "clad::gradient(program)")
    both = """*d_x = d = 0, inner<<<1, 1>>>(d_x), cudaDeviceSynchronize();
        clad::gradient(scaled, "x").execute(1.0f, &d);
        printf("%g %g\\n", *d_x, d);"""
    path, text = tmp_path / "clad.cu", text.replace("MORE", both)
    path.write_text(f'#include "clad/Differentiator/Differentiator.h"\n{SOURCE}{on_device}{text}')
    return path


def test_a_header_picks_the_gradient_of_the_code_that_runs(emitted, tmp_path):
    subprocess.run([STAND_IN, "-D__CUDA_ARCH_LIST__=750,860", emitted, "-o", tmp_path / "main"], check=True)
    for version, expected in ("75", "7 35\n"), ("86", "8 40\n"):
        assert (
            subprocess.check_output(tmp_path / "main", env=os.environ | {"STAND_IN_PTX": version}, text=True)
            == expected
        )


def test_gpus_that_run_one_program_share_a_gradient(emitted, tmp_path, capsys):
    for name in "k.cuh", "program.cuh":
        assert emitted.with_name(name).read_text().count("return sm_") == 2
    (path := tmp_path / "unused.cu").write_text(
        "#if __CUDA_ARCH__ < 600\n__device__ void old() {}\n#endif\n__global__ void k(float* y) { *y *= *y; }"
    )
    assert main(["emit", str(path), "k"]) == 0
    assert "running_architecture" not in capsys.readouterr().out


def test_a_header_builds_for_several_gpus_and_refuses_the_rest(emitted, real_nvcc, tmp_path):
    emitted = emitted.with_name("k.cuh")
    subprocess.run([real_nvcc, *FAT, "-fatbin", "-x", "cu", emitted, "-o", tmp_path / "k.fatbin"], check=True)
    old = subprocess.run(
        ["c++", "-E", "-D__CUDA_ARCH__=600", f"-I{Path(STAND_IN).parent}", f"-I{INCLUDE}", "-x", "c++", emitted],
        capture_output=True,
        text=True,
        check=False,
    )
    assert "no gradient for this architecture" in old.stderr
    assert "source.cu:3:2: too old" in old.stderr


def test_a_program_for_clad_is_read_for_its_target_and_for_the_host(real_nvcc, build, tmp_path):
    (path := tmp_path / "host.cu").write_text(f"""#include "clad/Differentiator/Differentiator.h"
        {SOURCE}
        __global__ void inner(float* d) {{ clad::gradient(scaled).execute(1.0f, d); }}
        double options(double x) {{ return __CUDA_ARCH_LIST__ * __CUDACC_EXTENDED_LAMBDA__ * x; }}
        int main() {{
          float d = 0;
          double e = 0;
          clad::gradient(k), clad::gradient(scaled).execute(1.0f, &d), clad::gradient(options).execute(1.0, &e);
          printf("%g %g", d, e);
        }}""")
    assert subprocess.check_output(build([real_nvcc, "-arch=sm_75", "--extended-lambda"], path), text=True) == "5 750"


@pytest.mark.parametrize(("options", "slope"), [(["-arch=compute_75"], 7), (FAT, 8)])
def test_on_a_gpu(gpu, real_nvcc, emitted, for_clad, build, options, slope):
    import torch

    slope = slope if torch.cuda.get_device_capability() >= (8, 0) else 7
    expected = f"{slope} {5 * slope}\n"
    assert subprocess.check_output(build([real_nvcc, *options], emitted), text=True) == expected
    assert subprocess.check_output(build([real_nvcc, *options], for_clad), text=True) == f"{expected}{slope} 5\n"


def test_a_gradients_source_holds_for_each_gpu():
    text = rg.gradient(rg.compile(SOURCE).k).source
    for architecture, factor in ("sm_75", "7.0f"), ("sm_90", "8.0f"):
        assert compile_cubin(KernelCode("k", text, (), False), architecture)
        command = ["c++", "-E", "-P", f"-D__CUDA_ARCH_LIST__={architecture[3:]}0", "-x", "c++", "-"]
        kept = subprocess.check_output(command, input=re.sub("#include.*", "", text), text=True)
        assert set(re.findall(r"\b[578]\.0f", kept)) == {factor}

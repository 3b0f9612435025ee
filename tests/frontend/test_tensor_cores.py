"""`nvcuda::wmma` and `mma.sync`, against float64 PyTorch. The inputs are eighths, which each narrow type holds."""

import shutil
import subprocess

import pytest
import torch
from harness import PLAIN, Launch, assert_near, integers, kernels, normal

import retrograde as rg
from retrograde.api.module import target_of
from retrograde.compiler.driver import compile_launch
from retrograde.runtime.device import INCLUDE

ROWS, COLUMNS = "wmma::row_major", "wmma::col_major"
SHAPES = {
    f"fragments<__half, __half, 16, 16, 16, {ROWS}, {ROWS}, float>": (16, 16, 16),
    f"fragments<__nv_bfloat16, __nv_bfloat16, 32, 8, 16, {COLUMNS}, {COLUMNS}, float>": (32, 8, 16),
    f"fragments<__half, __half, 8, 32, 16, {ROWS}, {COLUMNS}, __half>": (8, 32, 16),
    f"fragments<wmma::precision::tf32, float, 16, 16, 8, {COLUMNS}, {ROWS}, float>": (16, 16, 8),
    "shallow_bfloat16": (16, 8, 8),
    "shallow_tf32": (16, 8, 4),
    "deep_tf32": (16, 8, 8),
    "moved_halves": (16, 8, 16),
}


def function(a, b, c):
    return (c + a @ b).tanh()


def launch_of(name):
    m, n, k = SHAPES[name]
    a, b, c = ((integers(9, *shape, seed=at) - 4) / 8 for at, shape in enumerate([(m, k), (k, n), (m, n)]))
    launch = Launch(kernels("tensor_cores")[name], "y, a, b, c", 1, 32, {"y": c * 0, "a": a, "b": b, "c": c})
    return launch.expect(lambda given: {"y": function(given.a, given.b, given.c)})


@pytest.mark.parametrize("name", SHAPES)
def test_the_product_and_its_gradient(name, device):
    launch = launch_of(name)
    values = launch.on(device)
    launch.kernel.launch(1, 32, *values, check=device == "cpu")
    assert_near(values[0], launch.outputs["y"], tolerance=5e-4 if name.endswith("__half>") else 1e-5)
    launch.check_pullback(device)


def test_the_other_convention_without_transforms(device):
    launch_of("moved_halves").check_execute_kernel(device, **PLAIN)


@pytest.mark.parametrize("name", [next(iter(SHAPES)), "deep_tf32"])
def test_forward_mode(name, device):
    launch = launch_of(name)
    y, *inputs = launch.on(device)
    tangents = [(integers(9, *x.shape, seed=7 + at) / 8).to(device) for at, x in enumerate(inputs)]
    d_y = torch.zeros_like(y)
    rg.differentiate(launch.kernel, "y, a, b, c").execute_kernel(1, 32, y, *inputs, d_y, *tangents)
    assert_near(d_y, torch.func.jvp(function, *(tuple(x.double() for x in each) for each in (inputs, tangents)))[1])


def test_finite_differences_see_through_the_rounding(device):
    launch = launch_of("deep_tf32")
    rg.check(rg.gradient(launch.kernel, "y, a, b, c"), 1, 32, *launch.on(device))


def test_tf32_is_rounded_where_the_source_asks_and_cut_elsewhere(device):
    a, b, y = normal(16, 4), normal(4, 8, seed=1), torch.zeros(16, 8, device=device)
    kernels("tensor_cores").shallow_tf32.launch(1, 32, y, a.to(device), b.to(device), torch.zeros_like(y))
    rounded, cut = (
        (bits & -0x2000).view(torch.float32) for bits in (a.view(torch.int32) + 0x1000, b.view(torch.int32))
    )
    assert_near(y, (rounded.double() @ cut.double()).tanh())


def test_a_nan_in_a_column_that_no_seed_reaches_does_not_spread(device):
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(float* y, const __half* a, const __half* b) {
      __shared__ __align__(32) float sums[256];
      fragment<matrix_a, 16, 16, 16, __half, row_major> p;
      fragment<matrix_b, 16, 16, 16, __half, row_major> q;
      fragment<accumulator, 16, 16, 16, float> s;
      fill_fragment(s, 0), load_matrix_sync(p, a, 16), load_matrix_sync(q, b, 16), mma_sync(s, p, q, s);
      store_matrix_sync(sums, s, 16, mem_row_major);
      if (threadIdx.x < 16) y[threadIdx.x] = sums[16 * threadIdx.x];
    }"""
    a, b, seed = normal(16, 16).half().to(device), normal(16, 16, seed=1).half().to(device), normal(16).to(device)
    b[:, 1:] = torch.nan
    found = rg.gradient(rg.compile(source).k, "y, a").pullback(1, 32, seed * 0, a, b, seeds={"y": seed})
    assert_near(found["a"], seed[:, None] * b[:, 0], tolerance=1e-3)


@pytest.mark.parametrize(
    "instruction",
    [
        "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16",
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32",
        "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32",
        "cp.async.bulk.tensor.2d.shared::cluster.global",
    ],
)
def test_other_instructions_are_refused_by_name(instruction):
    with pytest.raises(rg.SourceError, match=f"instruction {instruction} is not supported"):
        source = f'__global__ void k(float* y) {{ asm("{instruction} {{%0}}, {{%0}}, {{%0}}, {{%0}};" : "+f"(*y)); }}'
        rg.gradient(rg.compile(source).k, "y")


def test_fragments_of_integers_are_refused():
    source = """#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(float* y) { fragment<accumulator, 16, 16, 16, int> s; fill_fragment(s, 1); *y *= s.x[0]; }"""
    with pytest.raises(rg.SourceError, match="not for integers or double"):
        rg.gradient(rg.compile(source).k, "y")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "name, architecture, instruction",
    [
        ("moved_halves", "sm_75", "m16n8k8.row.col.f32.f16"),
        ("moved_halves", "sm_90", "m16n8k16.row.col.f32.f16"),
        ("shallow_bfloat16", "sm_90", "m16n8k8.row.col.f32.bf16"),
        ("deep_tf32", "sm_80", "m16n8k8.row.col.f32.tf32"),
        ("deep_tf32", "sm_75", "shfl.sync"),
    ],
)
def test_a_launch_uses_the_tensor_cores_that_there_are(name, architecture, instruction, tmp_path):
    (code,) = compile_launch(target_of(kernels("tensor_cores")[name], "").fixed.lower(), fast_math=False).kernels
    (tmp_path / "k.cu").write_text(code.text)
    subprocess.run(
        ["nvcc", f"-arch={architecture}", f"-I{INCLUDE}", "-cubin", "-keep", "k.cu"], cwd=tmp_path, check=True
    )
    assert instruction in (tmp_path / "k.ptx").read_text()

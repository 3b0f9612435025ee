"""Bytes have a history: a move keeps its derivative whatever type it is written in, and a bit trick is refused."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Launch, assert_near, kernels, normal

import retrograde as rg

FOLLOWED, TRICKS = (
    re.findall(r"^KERNEL\((\w+)\)", part, re.MULTILINE)
    for part in (Path(__file__).parents[2] / "kernels/bytes.cu").read_text().split("// Bit tricks.")
)
PARTNER = torch.arange(32) ^ 1


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed(name, device):
    kernel, x, direction = kernels("bytes")[name], normal(32), normal(32, seed=1)
    arguments = {"y": torch.zeros(32), "x": x, "scratch": torch.zeros(64), "n": 32}
    launch = Launch(kernel, "y, x", 1, 32, arguments, shared_mem=256).expect(lambda a: {"y": a.x * a.x[PARTNER]})
    launch.check_forward(device)
    launch.check_pullback(device)
    tangent = torch.zeros(32, device=device)
    rg.differentiate(kernel, "y, x").execute_kernel(1, 32, 256, None, *launch.on(device), tangent, direction.to(device))
    assert_near(tangent, x * direction[PARTNER] + direction * x[PARTNER])


@pytest.mark.parametrize("mode", [rg.gradient, rg.differentiate])
@pytest.mark.parametrize("name", TRICKS)
def test_bit_trick_is_refused(name, mode):
    with pytest.raises(rg.SourceError, match=r"bytes\.cu:\d+:\d+: .*(another type|order of threads)"):
        mode(kernels("bytes")[name], "y, x")


UNTYPED = """
__global__ void twice(float* y, const void* x) { y[threadIdx.x] = 2 * ((const float*)x)[threadIdx.x]; }
__global__ void as_bytes(char* y, const char* x) { ((float*)y)[threadIdx.x] = 2 * *(float*)(x + 4 * threadIdx.x); }
__global__ void gather(void* y, const void* x, const int* rows) {
  ((int4*)y)[threadIdx.x] = rows[threadIdx.x] < 0 ? int4{} : ((const int4*)x)[rows[threadIdx.x]];
}
__global__ void gather_as_floats(void* y, const void* x, const int* rows) {
  ((float4*)y)[threadIdx.x] = rows[threadIdx.x] < 0 ? float4{} : ((const float4*)x)[rows[threadIdx.x]];
}
__global__ void widen(float* y, const void* x, float s) {
  y[threadIdx.x] = s * __uint_as_float(((const unsigned short*)x)[threadIdx.x] << 16);
}
struct Problem { void *y, *x; float* w; };
__global__ void member(Problem p) {
  alignas(16) float v[4];
  *(uint4*)v = ((const uint4*)p.x)[threadIdx.x];
  for (int i = 0; i < 4; ++i) ((float*)p.y)[4 * threadIdx.x + i] = v[i] * p.w[0];
}
"""


@pytest.fixture(scope="module")
def untyped():
    return rg.compile(UNTYPED)


@pytest.mark.parametrize("name", ["twice", "as_bytes"])
def test_untyped_pointer_needs_no_name(untyped, name, device):
    y, x, seed = torch.zeros(8, device=device), normal(8).to(device), normal(8, seed=1).to(device)
    grad, adjoint, tangent = rg.gradient(untyped[name]), torch.zeros_like(x), torch.zeros_like(x)
    assert_near(grad.pullback(1, 8, y, x, seeds={"y": seed})["x"], 2 * seed)
    grad.execute_kernel(1, 8, y, x, seed.clone(), adjoint)
    rg.differentiate(untyped[name]).execute_kernel(1, 8, y, x, tangent, seed)
    assert_near(adjoint, 2 * seed)
    assert_near(tangent, 2 * seed)


@pytest.mark.parametrize("options", [(), (0, None)])
def test_a_call_may_leave_out_the_adjoint_of_untyped_scratch(options):
    kernel, x, seed = kernels("bytes").through_untyped_scratch, normal(32), normal(32, seed=1)
    arguments, adjoint, tangent = (torch.zeros(32), x, torch.zeros(64), 32), torch.zeros(32), torch.zeros(32)
    rg.gradient(kernel).execute_kernel(1, 32, *options, *arguments, seed.clone(), adjoint)
    rg.differentiate(kernel).execute_kernel(1, 32, *options, *arguments, tangent, seed)
    assert_near(adjoint, (seed + seed[PARTNER]) * x[PARTNER])
    assert_near(tangent, x * seed[PARTNER] + seed * x[PARTNER])


@pytest.mark.parametrize("names", [None, "p"])
def test_untyped_members(untyped, names, device):
    x, w, seed = normal(8).to(device), normal(1).to(device), normal(8, seed=1).to(device)
    found = rg.gradient(untyped.member, names).pullback(1, 2, {"y": x * 0, "x": x, "w": w}, seeds={"p": {"y": seed}})
    assert_near(found["p"]["x"], w * seed)
    assert_near(found["p"]["w"], x @ seed)


@pytest.mark.parametrize("name", ["gather", "gather_as_floats"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("names", [None, "y, x"])
def test_the_arrays_give_the_type_of_what_is_only_moved(untyped, name, dtype, names, device):
    width, rows = 16 // dtype.itemsize, torch.tensor([2, -1, 2, 0], dtype=torch.int32, device=device)
    x, seed = (normal(4, width, seed=at).mul(8).round().to(device, dtype) for at in range(2))
    grad = rg.gradient(untyped[name], names)
    found = grad.pullback(1, 4, x * 0, x, rows, seeds={"y": seed})["x"]
    assert torch.equal(found, torch.stack([seed[3], 0 * seed[0], seed[0] + seed[2], 0 * seed[0]]))
    rg.check(grad, 1, 4, x * 0, x, rows)


def test_integers_that_are_only_moved_have_no_gradient(untyped):
    x = np.zeros(16, np.int32)
    with pytest.raises(rg.ArgumentError, match="holds no floating-point numbers"):
        rg.gradient(untyped.gather, "y, x").pullback(1, 4, x.copy(), x, x[:4].copy(), seeds={"y": x.copy()})


def test_floats_that_are_unpacked_by_a_shift_are_never_just_missing(untyped):
    grad, y, x = rg.gradient(untyped.widen), torch.zeros(8), normal(8).bfloat16()
    assert grad.pullback(1, 8, y, x, 3.0, seeds={"y": y + 1})["x"].tolist() == [3] * 8
    with pytest.raises(rg.SourceError, match="another type"):
        grad.pullback(1, 8, y, x.half(), 1.0, seeds={"y": y + 1})
    as_integers = grad.pullback(1, 8, y, x.view(torch.int16), 1.0, seeds={"y": y + 1})
    assert list(as_integers) == ["s"]
    assert_near(as_integers["s"], x.float().sum())


@pytest.mark.parametrize(
    "statement",
    [
        "*y = ((const int*)x)[threadIdx.x] * 1e-7f;",
        "*y = ((const int*)x)[threadIdx.x] * 1e-7f + ((const float*)x)[threadIdx.x];",
        "for (int at = 0; at < n; ++at) ((char*)y)[at] = ((const char*)x)[at];",
    ],
)
def test_untyped_floats_that_are_taken_for_integers(statement):
    kernel, y = rg.compile(f"__global__ void k(float* y, const void* x, int n) {{ {statement} }}").k, torch.ones(1)
    with pytest.raises(rg.SourceError, match="another type"):
        rg.gradient(kernel).pullback(1, 1, y, normal(1), 4, seeds={"y": y + 1})


def test_untyped_input_of_an_operator(untyped):
    x = normal(2, 4).requires_grad_()
    source = "__global__ void k(float* y, const void* x) { ((int4*)y)[threadIdx.x] = ((const int4*)x)[1]; }"
    operator = rg.torch.function(rg.compile(source).k, outputs={"y": lambda a: (3, 4)}, launch=lambda a: (1, 3))
    operator(x).sum().backward()
    assert x.grad.tolist() == [[0] * 4, [3] * 4]

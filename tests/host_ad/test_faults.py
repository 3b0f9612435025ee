"""What a host function may not do, custom derivatives, and that nothing leaks either way."""

import numpy as np
import pytest
import torch

import retrograde as rg
from retrograde.runtime.device import CPU, get_device

KERNELS = """#include <iostream>
#include <stdexcept>
#include <vector>
__global__ void square(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }
__global__ void largest(float* y, const float* x) { atomicExch(y, x[threadIdx.x]); }
__global__ void again(float* y, const float* x) { y[threadIdx.x] = 2; y[threadIdx.x] += x[threadIdx.x]; }
"""


def program(middle, before=""):
    """`a` holds x on the device, and `b` goes to y."""
    return rg.compile(
        f"""{KERNELS}{before}
void f(float* y, const float* x) {{
  float *a, *b;
  cudaMalloc(&a, 16), cudaMalloc(&b, 16);
  cudaMemcpy(a, x, 16, cudaMemcpyHostToDevice);
  square<<<1, 4>>>(b, a);
  {middle}
  cudaMemcpy(y, b, 16, cudaMemcpyDeviceToHost);
}}"""
    ).f


@pytest.fixture
def allocations(device, monkeypatch):
    """The device's live allocations. There must have been some."""
    back_end, live, seen = get_device(CPU if device == "cpu" else 0), set(), []
    allocate = back_end.allocate

    def counted(nbytes, stream):
        address, free = allocate(nbytes, stream)
        live.add(address), seen.append(address)
        return address, lambda address: (live.remove(address), free(address))

    monkeypatch.setattr(back_end, "allocate", counted)
    yield live
    assert seen and not live


def differentiate(function, device="cpu"):
    x, y, d_y, d_x = np.float32([1, 2, 3, 4]), *np.float32([[0] * 4, [1] * 4, [0] * 4])
    try:
        rg.gradient(function, "y, x").execute(y, x, d_y, d_x, device=device)
    except rg.Error:
        assert (d_y == 1).all() and not d_x.any()
        raise
    return d_x.tolist()


FAULTS = {
    "cudaMemcpy(b, a, 20, cudaMemcpyDeviceToDevice);": "20 bytes at offset 0, past the end of an allocation of 16",
    "cudaFree(a); square<<<1, 4>>>(b, a);": "memory that is freed",
    "cudaFree(a + 1);": "middle of an allocation",
    "y[0] = b[0];": "reads device memory",
    "y[4] = 0;": "past the end of 'y'",
    "float own[4] = {x[0]}; square<<<1, 4>>>(b, own);": "'x' of square is given host memory",
    "square<<<1, 2048>>>(b, a);": "block needs extents",
    "if (x[0] > 0) exit(1);": "calls exit",
    'if (x[0] > 0) throw std::runtime_error("too large");': "throws an exception: too large",
    "assert(x[0] < 0);": "assertion failed",
    "std::vector<int> v(2); v.at(x[2]) = 1;": "past the end of the vector",
    "cudaMalloc(&a, 1ull << 50);": "out of memory",
    "again<<<1, 4>>>(b, b);": "'y' of again is written, and may overlap 'x'",
    "for (int i = 0; i < 16; ++i) ((char*)y)[i] = ((const char*)x)[i];": "as integers or bytes",
    "float z[4]; cudaMemcpy(z, b, 16, cudaMemcpyDeviceToHost); *(int*)z ^= 1;": "as integers or bytes",
    "float z = __int_as_float(__float_as_int(x[0]) + 1); cudaMemcpy(b, &z, 4, cudaMemcpyDefault);": "bits",
}


@pytest.mark.parametrize("line", FAULTS)
def test_a_fault_names_its_line_and_leaks_nothing(device, allocations, line):
    with pytest.raises(rg.SourceError, match=FAULTS[line]) as caught:
        differentiate(program(line), device)
    assert caught.value.span.text.strip() == line


def test_success_leaks_nothing_even_if_the_function_does(device, allocations):
    assert differentiate(program(""), device) == [2, 4, 6, 8]


def test_a_kernel_without_a_gradient_is_refused_only_on_the_path(device, allocations):
    assert differentiate(program("largest<<<1, 4>>>(a, b);"), device) == [2, 4, 6, 8]
    with pytest.raises(rg.SourceError, match="atomicExch") as caught:
        differentiate(program("largest<<<1, 4>>>(b, a);"), device)
    assert "void largest" in caught.value.span.text


def test_an_unknown_call_is_refused_with_the_derivative_to_write():
    with pytest.raises(rg.SourceError, match="'smooth' is declared but has no body") as caught:
        differentiate(program("smooth(b, 4);", "void smooth(float* u, int n);"))
    assert caught.value.span.text.strip() == "smooth(b, 4);"
    assert "void smooth_pullback(float* u, int n, float* d_u, int* d_n);" in caught.value.advice


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("auto k = square; k<<<1, 4>>>(b, a);", "a pointer to the kernel 'square'"),
        ("float* p = new (y) float[2];", "placement"),
        ("__syncthreads();", "__syncthreads|only a kernel"),
        ("struct Own { float* p; ~Own() { cudaFree(p); } }; Own{a};", "named variables"),
    ],
)
def test_refused_when_read(line, cause):
    with pytest.raises(rg.SourceError, match=cause):
        differentiate(program(line))


def test_destructors_run_on_every_way_out(capfd):
    loud = 'struct Loud { int n; ~Loud() { std::cout << n << " "; } };\nstruct Pair { Loud a, b; };'
    helper = """int walk(int stop) {
      Pair outer{{1}, {2}};
      for (int i = 0; i < 5; ++i) {
        Loud inner{10 + i};
        if (i == 0) continue;
        if (i == stop) return i;
        if (i == 2) break;
      }
      Loud last[2] = {{3}, {4}};
      return -1;
    }"""
    assert differentiate(program("walk(x[0]); walk(x[3]);", loud + helper)) == [2, 4, 6, 8]
    assert capfd.readouterr().out == "10 11 2 1 10 11 12 4 3 2 1 "


CUSTOM = """
__global__ void cube_back(const float* u, float* d_u, float s) {
  d_u[threadIdx.x] *= s * 3 * u[threadIdx.x] * u[threadIdx.x];
}
__global__ void cube_forward(float* u, float s) { u[threadIdx.x] *= s * u[threadIdx.x] * u[threadIdx.x]; }
void cube(float* u, float s) { cube_forward<<<1, 4>>>(u, s); }
float peak(const float* v, int n) { return fmaxf(v[0], v[n - 1]); }
namespace clad::custom_derivatives {
void cube_pullback(float* u, float s, float* d_u, float* d_s) { cube_back<<<1, 4>>>(u, d_u, s); *d_s += 100; }
void peak_pullback(const float* v, int n, float d_y, float* d_v, int* d_n) { d_v[1] += v[2] * d_y; }
}"""


def test_custom_derivatives_see_memory_as_it_was(device, allocations):
    function = program("std::vector<float> v(x, x + 4); float s = peak(v.data(), 4); v[2] = 0; cube(b, s);", CUSTOM)
    assert differentiate(function, device) == [24 * x**5 + 300 * (x == 2) for x in (1, 2, 3, 4)]


def test_bad_arguments_are_refused_before_anything_runs():
    function, (y, x, d_y, d_x) = program(""), np.ones((4, 4), np.float32)
    gradient = rg.gradient(function, "y, x")
    for arguments, options, cause in [
        ((y, x, d_y), {}, "2 adjoints"),
        ((y, x, d_y, d_x[:2]), {}, "as long as its own"),
        ((y, x, d_y, d_y), {}, "overlaps the adjoint of"),
        ((y, x, d_y, x), {}, "overlaps 'x'"),
        ((y, x, d_y, d_x), {"device": "gpu"}, 'device needs "cpu"'),
    ]:
        with pytest.raises(rg.ArgumentError, match=cause):
            gradient.execute(*arguments, **options)
    with pytest.raises(rg.ArgumentError, match="must include an output"):
        rg.gradient(function, "x")
    with pytest.raises(rg.ArgumentError, match="2 tangents"):
        rg.differentiate(function, "y, x").execute(y, x, d_y)
    assert (y == 1).all()


def test_one_array_as_input_and_output():
    x, d_x = np.float32([1, 2, 3, 4]), np.ones(4, np.float32)
    rg.gradient(program(""), "y, x").execute(x, x, d_x, d_x, device="cpu")
    assert (x.tolist(), d_x.tolist()) == ([1, 4, 9, 16], [2, 4, 6, 8])


def test_host_and_device_arrays_in_one_call(gpu):
    x, y, d_x = torch.tensor([1.0, 2, 3, 4]), torch.zeros(4, device=gpu), torch.zeros(4)
    gradient = rg.gradient(program(""), "y, x")
    gradient.execute(y, x, torch.ones_like(y), d_x)
    assert (y.tolist(), d_x.tolist()) == ([1, 4, 9, 16], [2, 4, 6, 8])
    with pytest.raises(rg.ArgumentError, match="but its array is on GPU 0"):
        gradient.execute(y, x, torch.ones(4), d_x)


def test_a_global_lasts_from_call_to_call_but_may_not_keep_an_allocation():
    source = "float sum = 1, *kept; float add(float x) { return sum += x; } void keep() { kept = new float; }"
    module = rg.compile(source)
    assert [module.add(2), module.add(3)] == [3, 6]
    with pytest.raises(rg.SourceError, match="'kept' outlives the call"):
        module.keep()

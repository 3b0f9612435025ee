"""`__CUDA_ARCH__` is the GPU's in device code, and absent in host code."""

import numpy as np
import pytest

import retrograde as rg
from retrograde.dispatch import functions, source
from retrograde.runtime.cuda import driver

SIDES = """
    #ifdef __CUDA_ARCH__
    #define SCALE 3
    #define HD __host__ __device__
    #else
    #define SCALE 5
    #define HD
    double only_here(double x) { return SCALE * x; }
    #endif
    template <class T> HD T scaled(T x) { return SCALE * x; }
    HD double either(double x) { return scaled(x); }
    double host(double x) { return either(x); }

    __constant__ double one = 1;
    __global__ void plain(double* x) { *x = one * either(*x); }
    namespace { template <int N, class T> __global__ void generic(T* x) { *x = N * scaled(*x); } }
    template <class F> __global__ void apply(double* x, F f) { *x = f(*x); }
    template <class T> HD T ruled(T x) { return x; }
    namespace clad::custom_derivatives {
    template <class T> HD void ruled_pullback(T x, T d_y, T* d_x) { *d_x += SCALE * d_y; }
    }
    __global__ void custom(double* x) { *x = ruled(*x); }
    struct Shifting {
    #ifdef __CUDA_ARCH__
      double padding;
    #endif
      double by;
    };
    __global__ void shifted(double* x, Shifting s) { *x += s.by; }

    template <class Launch> double through(double x, Launch launch) {
      double* d;
      cudaMalloc(&d, 8);
      cudaMemcpy(d, &x, 8, cudaMemcpyHostToDevice);
      launch(d);
      cudaMemcpy(&x, d, 8, cudaMemcpyDeviceToHost);
      cudaFree(d);
      return x;
    }
    double launches(double x) { return through(either(x), [](double* d) { plain<<<1, 1>>>(d); }); }
    double instances(double x) {
      return through(x, [](auto* d) { generic<1><<<1, 1>>>(d); generic<2><<<1, 1>>>(d); });
    }
    double closure(double x) {
      double by = SCALE;
      auto f = [=] __device__(double v) { return by * SCALE * v; };
      return through(x, [&](double* d) { apply<<<1, 1>>>(d, f); });
    }
    double rules(double x) { return through(ruled(x), [](double* d) { custom<<<1, 1>>>(d); }); }
    double mismatched(double x) { return through(x, [](double* d) { shifted<<<1, 1>>>(d, Shifting{}); }); }
"""
GENERATIONS = """
    __global__ void k(float* y, const float* x) {
    #if __CUDA_ARCH__ >= 700
      *y = __CUDA_ARCH__ * *x;
    #else
      *y = 0;
    #endif
    }
"""


def slope(function):
    adjoint = np.zeros(1)
    rg.gradient(function).execute(1.0, adjoint)
    return adjoint[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("either", 3), ("host", 5), ("only_here", 5)],
        *[("launches", 15), ("instances", 18), ("closure", 15), ("rules", 15)],
    ],
)
def test_each_side_reads_its_own_program(name, expected):
    assert slope(rg.compile(SIDES)[name]) == expected


def test_the_sides_must_agree_on_a_kernels_parameters():
    with pytest.raises(rg.SourceError, match=r"parameters of 'shifted'.* depend on __CUDA_ARCH__"):
        rg.compile(SIDES).mismatched(1.0)


def value_and_slope(kernel, ones):
    y = 0 * ones
    kernel.launch(1, 1, y, ones)
    return float(y[0]), float(rg.gradient(kernel).pullback(1, 1, y, ones, seeds={"y": ones + 0})["x"][0])


def test_it_is_the_gpus(gpu):
    import torch

    major, minor = torch.cuda.get_device_capability()
    assert value_and_slope(rg.compile(GENERATIONS).k, torch.ones(1, device=gpu)) == (100 * major + 10 * minor,) * 2


@pytest.mark.parametrize(
    ("first_gpu", "defines", "expected"), [(None, {}, 900), (750, {}, 750), (750, {"__CUDA_ARCH__": 860}, 860)]
)
def test_the_cpu_runs_what_the_first_gpu_would(first_gpu, defines, expected, monkeypatch):
    monkeypatch.setattr(source, "first_architecture", lambda: first_gpu)
    assert value_and_slope(rg.compile(GENERATIONS, defines=defines).k, np.float32([1])) == (expected, expected)


def test_a_second_gpu_of_another_kind(monkeypatch):
    monkeypatch.setattr(source, "first_architecture", lambda: 900)
    monkeypatch.setattr(functions, "CPU", None)  # so that the CPU plays that GPU
    monkeypatch.setattr(driver, "architecture_of", lambda index: 800)
    assert value_and_slope(rg.compile(GENERATIONS).k, np.float32([1])) == (800, 800)
    y, x = np.float32([0]), np.float32([1])
    rg.differentiate(rg.compile(GENERATIONS).k).execute_kernel(1, 1, y, x, d_y := y.copy(), x.copy())
    assert d_y[0] == 800
    monkeypatch.setattr(driver, "architecture_of", lambda index: 600)
    with pytest.raises(rg.Error, match="'__CUDA_ARCH__': 600"):
        value_and_slope(rg.compile(GENERATIONS).k, np.float32([1]))

"""An atomic maximum or minimum of floats, however it is spelled, credits its winners equally."""

import math

import numpy as np
import pytest
import torch
from harness import DETERMINISTIC, Launch, fresh_memory_holds_nans, integers  # noqa: F401

import retrograde as rg

SPELLINGS = """
    __device__ float by_sign(float* p, float v) {
      return v >= 0 ? __int_as_float(atomicMax((int*)p, __float_as_int(v)))
                    : __uint_as_float(atomicMin((unsigned*)p, __float_as_uint(v)));
    }
    __device__ void usual(float* p, float v) {
      int seen = *(int*)p, was;
      do {
        was = seen;
        seen = atomicCAS((int*)p, was, __float_as_int(fmaxf(v, __int_as_float(was))));
      } while (seen != was);
    }
    __device__ void leaving_early(float* p, float v) {
      if (*p <= v) return;
      int seen = __float_as_int(*p);
      while (v < __int_as_float(seen)) {
        int was = seen;
        if ((seen = atomicCAS((int*)p, was, __float_as_int(v))) == was) break;
      }
    }
    __device__ void spreading_nan(double* p, double v) {
      unsigned long long *q = (unsigned long long*)p, seen = *q, was;
      do {
        double old = __longlong_as_double(was = seen);
        seen = atomicCAS(q, was, __double_as_longlong(isnan(v) || v > old ? v : old));
      } while (seen != was);
    }
    __device__ void by_size(float* p, float v) {
      int seen = *(int*)p, was;
      do {
        float old = __int_as_float(was = seen);
        seen = atomicCAS((int*)p, was, __float_as_int(fabsf(v) > fabsf(old) ? v : old));
      } while (seen != was);
    }
    __device__ void giving_up(float* p, float v) {
      int seen = *(int*)p, was;
      do {
        was = seen;
        seen = atomicCAS((int*)p, was, __float_as_int(fmaxf(v, __int_as_float(was))));
      } while (seen == was && v < __int_as_float(was));
    }
    template <class T, auto keep> __global__ void scatter(T* y, const T* x, const int* bin, int n) {
      for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
        keep(y + bin[i], x[i] * x[i] * x[i] + 1);
    }
    __global__ void normalise(float* y, float* largest, const float* x, int n) {
      __shared__ float top;
      if (threadIdx.x == 0) top = 0.5f * x[blockIdx.x * n];
      if (threadIdx.x == 0) largest[blockIdx.x] = x[0] * 0.25f;
      __syncthreads();
      for (int i = threadIdx.x; i < n; i += blockDim.x) usual(&top, x[blockIdx.x * n + i]);
      __syncthreads();
      for (int i = threadIdx.x; i < n; i += blockDim.x) y[blockIdx.x * n + i] = x[blockIdx.x * n + i] / top;
      if (threadIdx.x < 2) by_sign(largest + blockIdx.x, top);
    }
    __global__ void pool(float* y, const float* x, const int* bin) {
      extern __shared__ int tops[];
      for (int row = 0; row < 2; ++row) {
        if (threadIdx.x < 4) tops[threadIdx.x] = 0;
        __syncthreads();
        atomicMax(tops + bin[threadIdx.x], __float_as_int(x[row * blockDim.x + threadIdx.x]));
        __syncthreads();
        if (threadIdx.x < 4) y[row * 4 + threadIdx.x] = sinf(__int_as_float(tops[threadIdx.x]));
        __syncthreads();
      }
    }
    __global__ void not_named(float* y, const float* x, const float* w) {
      __shared__ float top;
      top = -1;
      __syncthreads();
      usual(&top, w[threadIdx.x]);
      __syncthreads();
      y[threadIdx.x] = x[threadIdx.x] * top;
    }
    __global__ void read_back(float* y, const float* x) {
      usual(y, x[threadIdx.x]);
      __syncthreads();
      y[1 + threadIdx.x] = y[0];
    }
    __global__ void tested_first(float* y, const float* x) {
      __shared__ float top;
      top = 0;
      __syncthreads();
      for (int i = threadIdx.x; i < 99; i += blockDim.x) if (x[i] > top) by_sign(&top, x[i]);
      __syncthreads();
      *y = top;
    }
    __global__ void of_sums(float* y, const float* x) {
      __shared__ float sum;
      sum = 0;
      __syncthreads();
      atomicAdd(&sum, x[threadIdx.x]);
      __syncthreads();
      usual(y, sum);
    }"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SPELLINGS)


@pytest.mark.parametrize(
    ("instance", "reduction", "options"),
    [
        ("float, by_sign", "amax", {}),
        ("float, usual", "amax", DETERMINISTIC),
        ("float, leaving_early", "amin", {}),
        ("double, spreading_nan", "amax", {}),
    ],
)
def test_winners_share_with_the_start(module, instance, reduction, options, device):
    dtype = torch.float64 if "double" in instance else torch.float32
    x, bin = (integers(7, 40) - 4).to(dtype), integers(5, 40, seed=1)
    y = torch.tensor(
        [9, -63, 99, -99, -7, 5], dtype=dtype
    )  # two tie with the extremes of x, and the last is left alone
    launch = Launch(module[f"scatter<{instance}>"], "y, x", 2, 8, {"y": y, "x": x, "bin": bin, "n": 40})
    launch.expect(lambda a: {"y": a.y.scatter_reduce(0, bin.long(), a.x**3 + 1, reduction)}).check_forward(device)
    launch.check_both(device, **options)


@pytest.mark.parametrize(
    ("instance", "wanted"),
    [
        ("float, usual", [2, 1]),
        ("float, leaving_early", [math.nan, 1]),
        ("double, spreading_nan", [math.nan, math.nan]),
    ],
)
def test_the_forward_keeps_its_way_with_nan(module, instance, wanted):
    y, x = np.array([[math.nan, 1], [1, math.nan]], "float64" if "double" in instance else "float32")
    module[f"scatter<{instance}>"].launch(1, 2, y, x, np.int32([0, 1]), 2)
    np.testing.assert_array_equal(y, wanted)


def test_in_shared_memory_and_then_in_an_output_that_it_started(module, device):
    x = torch.tensor([[16.0, 1, 2, 3, 16, 5, 16], [-4, -3, -5, -6, -7, -8, -9], [1, 2, 7, 3, 7, 0, 1]])
    arguments = {"y": torch.zeros(3, 7), "largest": torch.zeros(3), "x": x, "n": 7}

    def truth(a):
        top = torch.cat([a.x, 0.5 * a.x[:, :1]], 1).amax(1)
        return {"y": a.x / top[:, None], "largest": torch.maximum(top, a.x[0, 0] * 0.25)}

    launch = Launch(module.normalise, "y, largest, x", 3, 3, arguments).expect(truth)
    launch.check_both(device)


def test_in_dynamic_shared_memory_that_a_loop_uses_again(module, device):
    x, bin = integers(3, 2, 16) + 1.0, integers(4, 16, seed=1)
    launch = Launch(module.pool, "y, x", 1, 16, {"y": torch.zeros(2, 4), "x": x, "bin": bin}, shared_mem=16)
    launch.expect(lambda a: {"y": (0 * a.y).scatter_reduce(1, bin.long().expand(2, 16), a.x, "amax").sin()})
    launch.check_forward(device)
    launch.check(device)


def test_off_the_path_it_is_a_constant(module, device):
    launch = Launch(module.not_named, "y, x", 1, 4, {"y": torch.zeros(4), "x": torch.ones(4), "w": torch.arange(4.0)})
    launch.expect(lambda a: {"y": a.x * a.w.max()}).check_pullback(device)


def test_finite_differences_agree(module):
    x = np.linspace(-1, 1, 12, dtype=np.float32)
    rg.check(
        rg.gradient(module["scatter<float, by_sign>"]), 1, 4, np.zeros(3, np.float32), x, np.int32([0, 1, 2] * 4), 12
    )


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("scatter<float, by_size>", "order of threads"),
        ("scatter<float, giving_up>", "order of threads"),
        ("read_back", "'y' is used here while threads take its atomicMax"),
        ("tested_first", "Do not test the maximum so far"),
        ("of_sums", "may round differently"),
    ],
)
def test_what_has_no_sure_winner_is_refused(module, name, reason):
    with pytest.raises(rg.SourceError, match=reason):
        rg.gradient(module[name], "y, x")

"""The stand-ins for CUDA's and PyTorch's headers, against PyTorch in float64 and against cuRAND's own draws."""

import itertools
import math

import numpy as np
import pytest
import torch
from harness import Launch, normal

import retrograde as rg


def random(*shape, device, dtype=torch.float32, seed=0):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def agrees(kernel, block, x, truth, tolerance=1e-5):
    """`kernel(y, x)` must give `truth(x)` and its gradient."""
    wide = x.to(torch.complex128 if x.is_complex() else torch.float64).requires_grad_()
    expected = truth(wide)
    y = torch.zeros(expected.shape, dtype=x.dtype, device=x.device)
    seed = random(*y.shape, device=x.device, dtype=x.dtype, seed=1)
    slope = rg.gradient(kernel, "y, x").pullback(1, block, y, x, seeds={"y": seed})["x"]
    kernel.launch(1, block, y, x)
    (true_slope,) = torch.autograd.grad(expected, wide, seed.to(wide.dtype))
    assert (y - expected).norm() <= tolerance * expected.norm()
    assert (slope - true_slope).norm() <= tolerance * true_slope.norm()


def test_vectors_with_the_users_operators_stay_wide(device):
    kernel = rg.compile("""
        __device__ float4 operator*(float4 a, float s) { return make_float4(a.x * s, a.y * s, a.z * s, a.w * s); }
        __global__ void k(float* y, const float* x) {
          float4 v = __ldg(reinterpret_cast<const float4*>(x) + threadIdx.x);
          reinterpret_cast<float4&>(y[4 * threadIdx.x]) = v * v.w;
        }""").k
    agrees(kernel, 8, random(8, 4, device=device), lambda x: x * x[:, 3:])
    assert "Pack<float, 4>" in rg.gradient(kernel).source


def test_floats_that_travel_as_integers_keep_their_derivative(device):
    kernel = rg.compile("""
        #include <cuda_bf16.h>
        struct alignas(16) Eight { __nv_bfloat16 v[8]; };
        __global__ void k(__nv_bfloat16* y, const __nv_bfloat16* x) {
          int4 bits = __ldcs(reinterpret_cast<const int4*>(x) + threadIdx.x);
          Eight eight;
          memcpy(&eight, &bits, sizeof bits);
          for (auto& v : eight.v) v = sinf(v);
          memcpy(&bits, &eight, sizeof bits);
          __stcs(reinterpret_cast<int4*>(y) + threadIdx.x, bits);
        }""").k
    agrees(kernel, 4, random(32, device=device, dtype=torch.bfloat16), torch.sin, 1e-2)


def test_memcpy_assumes_no_alignment(device):
    kernel = rg.compile("""
        __global__ void k(float* y, const float* x) {
          const unsigned char bytes[9] = {0, 0, 0, 0xc0, 0x3f};
          float4 v;
          float factor;
          memcpy(&factor, bytes + 1 + 4 * threadIdx.x, 4);
          memcpy(&v, x + 1, sizeof v);
          v.x *= factor * v.w;
          memcpy(y + 1, &v, sizeof v);
        }""").k
    agrees(kernel, 1, random(5, device=device), lambda x: torch.cat([0 * x[:1], 1.5 * x[1:2] * x[4], x[2:]]))


@pytest.mark.parametrize(
    ("header", "one", "two", "dtype"),
    [("cuda_fp16.h", "half", "half2", torch.half), ("cuda_bf16.h", "nv_bfloat16", "nv_bfloat162", torch.bfloat16)],
)
def test_sixteen_bit_floats_and_their_pairs(header, one, two, dtype, device):
    kernel = rg.compile(f"""
        #include <{header}>
        __global__ void k({two}* y, const {two}* x) {{
          {two} v = x[threadIdx.x], other = __shfl_xor_sync(~0u, v, 1);
          {one} factors[2] = {{2.0f, 0.5}};
          {two} sum = __hfma2(v, other, -v) + h2sin(v);
          sum.x *= factors[0], sum.y = __hmax(sum.y * factors[1], {one}(-9));
          atomicAdd(y + threadIdx.x, sum);
        }}""").k

    def truth(x):
        other = x.view(16, 2, 2).flip(1).view(32, 2)
        return (x * other - x + x.sin()) * x.new_tensor([2, 0.5])

    agrees(kernel, 32, random(32, 2, device=device, dtype=dtype), truth, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("header", "space"), [("cuda/std/complex", "cuda::std"), ("thrust/complex.h", "thrust")])
def test_complex_numbers(header, space, device):
    kernel = rg.compile(f"""
        #include <{header}>
        template <class T> __global__ void k({space}::complex<T>* y, const {space}::complex<T>* x) {{
          auto z = x[threadIdx.x];
          auto w = exp(z) / (conj(z) + T(2)) + sqrt(z) * abs(z) - {space}::log(z) + tanh(z) * sin(z) + T(1) / cos(z);
          w *= pow(z, T(1.5)) + {space}::polar(norm(z), arg(z)) + tan(z);
          y[threadIdx.x] = w;
        }}""").k

    def truth(z):
        w = z.exp() / (z.conj() + 2) + z.sqrt() * z.abs() - z.log() + z.tanh() * z.sin() + 1 / z.cos()
        return w * (z**1.5 + z * z.abs() + z.tan())

    agrees(kernel, 16, random(16, device=device, dtype=torch.complex128), truth, 1e-12)


@pytest.mark.parametrize("scale", [2.0**-80, 2.0**70])
def test_complex_division_never_squares_the_divisor(scale, device):
    kernel = rg.compile("""
        #include <thrust/complex.h>
        __global__ void k(thrust::complex<float>* y, const thrust::complex<float>* x) { *y = x[0] / x[1]; }""").k
    x = torch.tensor([3 + 1j, 1 - 2j], device=device) * scale
    y, seed = torch.zeros_like(x[:1]), torch.ones_like(x[:1])
    slopes = rg.gradient(kernel).pullback(1, 1, y, x, seeds={"y": seed})["x"]
    kernel.launch(1, 1, y, x)
    assert y.item() == pytest.approx(0.2 + 1.4j)
    assert (slopes * scale).tolist() == pytest.approx([1 / (1 + 2j), -(3 - 1j) / (1 + 2j) ** 2])


def test_cooperative_groups(device):
    kernel = rg.compile("""
        #include <cooperative_groups.h>
        #include <cooperative_groups/reduce.h>
        namespace cg = cooperative_groups;
        __device__ float mirrored(cg::thread_group group, float* room, float v) {
          room[group.thread_rank()] = v;
          group.sync();
          return room[group.size() - 1 - group.thread_rank()];
        }
        __global__ void k(float* y, const float* x) {
          __shared__ float room[64];
          cg::thread_block block = cg::this_thread_block();
          cg::thread_block_tile<32> warp = cg::tiled_partition<32>(block);
          auto tile = cg::tiled_partition<8>(warp);
          float v = x[cg::this_grid().thread_rank()], *out = y + block.thread_rank();
          out[0] = cg::reduce(warp, v * v, cg::plus<float>()) * warp.meta_group_rank();
          out[64] = cg::reduce(tile, v, cg::greater<float>()) * tile.meta_group_rank();
          out[128] = cg::inclusive_scan(tile, v) * cg::exclusive_scan(warp, v);
          out[192] = tile.shfl(make_float2(v, 2 * v), 3).y * mirrored(block, room, v);
        }""").k

    def truth(x):
        warps, tiles, rank = x.view(2, 32), x.view(8, 8), torch.arange(64, device=x.device)
        rows = [
            (warps**2).sum(1).repeat_interleave(32) * (rank // 32),
            tiles.amax(1).repeat_interleave(8) * (rank // 8 % 4),
            tiles.cumsum(1).flatten() * (warps.cumsum(1) - warps).flatten(),
            2 * tiles[:, 3].repeat_interleave(8) * x.flip(0),
        ]
        return torch.stack(rows)

    agrees(kernel, (16, 4), random(64, device=device), truth)


def test_cub_on_a_block_that_is_not_whole_warps(device):
    kernel = rg.compile("""
        #include <cub/cub.cuh>
        struct Line { float slope, shift; };
        __global__ void k(float* y, const float* x) {
          using Reduce = cub::BlockReduce<float, 80>;
          using Scan = cub::BlockScan<float, 80>;
          __shared__ typename Reduce::TempStorage first, second;
          __shared__ typename Scan::TempStorage third;
          __shared__ cub::WarpReduce<float, 16>::TempStorage fourth[5];
          int i = threadIdx.x;
          float v = x[i], both[2] = {v, v * v};
          float sum = Reduce(first).Sum(both), largest = Reduce(second).Reduce(v, cub::Max(), 50);
          float part = cub::WarpReduce<float, 16>(fourth[i / 16]).Sum(v);
          Line line = cub::BlockReduce<Line, 80>().Reduce(
              Line{0.9f, v}, [](Line a, Line b) { return Line{a.slope * b.slope, a.shift * b.slope + b.shift}; });
          Scan(third).InclusiveSum(v, y[8 + i]);
          if (i == 0) y[0] = sum, y[1] = largest, y[2] = line.shift;
          if (i % 16 == 0) y[3 + i / 16] = part;
        }""").k

    def truth(x):
        decayed = x * 0.9 ** torch.arange(79, -1, -1, device=x.device)
        return torch.cat(
            [torch.stack([(x + x * x).sum(), x[:50].max(), decayed.sum()]), x.view(5, 16).sum(1), x.cumsum(0)]
        )

    agrees(kernel, 80, random(80, device=device), truth)


@pytest.mark.parametrize("how", ["WARP_TRANSPOSE", "DIRECT"])
def test_cub_scans_a_recurrence_tile_by_tile(how, device):
    kernel = rg.compile(
        """
        #include <cub/cub.cuh>
        struct Then {
          __device__ float2 operator()(float2 a, float2 b) const { return {a.x * b.x, a.y * b.x + b.y}; }
        };
        struct Carry {
          float2 so_far;
          __device__ float2 operator()(float2 tile) { float2 old = so_far; so_far = Then()(old, tile); return old; }
        };
        __global__ void k(float* y, const float* x) {
          using Load = cub::BlockLoad<float, 64, 2, cub::BLOCK_LOAD_HOW>;
          using Store = cub::BlockStore<float, 64, 2, cub::BLOCK_STORE_HOW>;
          using Scan = cub::BlockScan<float2, 64>;
          __shared__ union { Load::TempStorage load; Store::TempStorage store; Scan::TempStorage scan; } work;
          Carry carry{{1, 0}};
          for (int start = 0; start < 201; start += 128) {
            float v[2];
            Load(work.load).Load(x + start, v, 201 - start, 0.f);
            float2 steps[] = {{cosf(v[0] / 4), v[0]}, {cosf(v[1] / 4), v[1]}};
            __syncthreads();
            Scan(work.scan).InclusiveScan(steps, steps, Then(), carry);
            __syncthreads();
            v[0] = steps[0].y, v[1] = steps[1].y;
            Store(work.store).Store(y + start, v, 201 - start);
            __syncthreads();
          }
        }""".replace("HOW", how)
    ).k

    def truth(x):
        return torch.stack(list(itertools.accumulate(x, lambda state, v: state * torch.cos(v / 4) + v)))

    agrees(kernel, 64, random(201, device=device), truth)


def test_cub_scans_striped_items_from_a_starting_value(device):
    kernel = rg.compile("""
        #include <cub/cub.cuh>
        __global__ void k(float* y, const float* x) {
          float v[2], total;
          cub::BlockLoad<float, 40, 2, cub::BLOCK_LOAD_STRIPED>().Load(x, v);
          cub::BlockScan<float, 40>().ExclusiveScan(v, v, x[7], cub::Sum(), total);
          v[0] *= total, v[1] *= total;
          cub::BlockStore<float, 40, 2>().Store(y, v);
        }""").k

    def truth(x):
        blocked = x.view(2, 40).T.flatten()
        return (x[7] + blocked.cumsum(0) - blocked) * x.sum()

    agrees(kernel, 40, random(80, device=device), truth)


def test_an_extern_shared_array_with_a_size_is_one_static_array(device):
    """So nvcc takes it: the PTX has one `.shared` array of each name."""
    kernel = rg.compile("""
        __device__ float turned(int i) { extern __shared__ float tile[4][8]; return tile[i % 4][i / 4]; }
        __global__ void k(float* y, const float* x) {
          extern __shared__ float tile[4][8];
          extern __shared__ float other[32];
          cudaTriggerProgrammaticLaunchCompletion();
          cudaGridDependencySynchronize();
          int i = threadIdx.x;
          tile[i / 8][i % 8] = x[i], other[i] = sinf(x[i]);
          __syncthreads();
          y[i] = turned(i) * other[31 - i];
        }""").k
    agrees(kernel, 32, random(32, device=device), lambda x: x.view(4, 8).T.flatten() * x.sin().flip(0))


def test_what_is_not_supported_may_stand_where_it_is_never_run(device):
    kernel = rg.compile("""
        #include <cooperative_groups.h>
        #include <torch/custom_class.h>
        struct Options : torch::CustomClassHolder { enum Mode { plain, clustered }; };
        template <Options::Mode mode> __device__ float f(float v) {
          if constexpr (mode == Options::clustered) cooperative_groups::this_cluster().sync();
          if constexpr (mode == Options::plain) { v = sinf(v); } else { __cluster_barrier_wait(); }
          return std::hypot(v, 2 * v, 1.f);
        }
        constexpr bool verbose = false;
        __global__ void k(float* y, const float* x) {
          if (verbose) { __brkpt(); }
          y[threadIdx.x] = f<Options::plain>(x[threadIdx.x]);
        }""").k
    agrees(kernel, 4, random(4, device=device), lambda x: (5 * x.sin() ** 2 + 1).sqrt())


def test_products_of_packed_bytes(device):
    kernel = rg.compile("""
        __global__ void k(float* y, const float* x) {
          int a = 0xff020304 + threadIdx.x, b = 0x05060708;
          y[0] = x[0] * __dp4a(a, b, 1), y[1] = x[1] * __dp4a(unsigned(a), unsigned(b), 1u);
        }""").k
    rest = 2 * 6 + 3 * 7 + 4 * 8 + 1
    agrees(kernel, 1, random(2, device=device), lambda x: x * x.new_tensor([rest - 5, rest + 255 * 5]))


def test_algorithms_of_thrust_and_functors_of_the_standard_library(device):
    kernel = rg.compile("""
        #include <functional>
        #include <thrust/scan.h>
        #include <thrust/tuple.h>
        __device__ thrust::tuple<float, float> ends(const float* x) { return thrust::make_tuple(x[0], x[4]); }
        __global__ void k(float* y, const float* x) {
          thrust::inclusive_scan(thrust::device, x, x + 5, y, std::multiplies<float>());
          thrust::exclusive_scan(thrust::seq, x, x + 5, y + 5);
          float first, last;
          thrust::tie(first, last) = ends(x);
          thrust::swap(first, last);
          y[10] = thrust::reduce(thrust::device, x, x + 5) + first / last;
        }""").k
    agrees(
        kernel,
        1,
        random(5, device=device),
        lambda x: torch.cat([x.cumprod(0), x.cumsum(0) - x, x.sum() + x[4:] / x[0]]),
    )


EXTENSION = """
    #include <torch/extension.h>
    #include <ATen/AccumulateType.h>
    #include <vector>
    namespace {
    template <typename scalar_t>
    __global__ void scale(torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> y,
                          const torch::PackedTensorAccessor64<scalar_t, 2> x) {
      CUDA_KERNEL_LOOP(row, x.size(0)) {
        at::acc_type<scalar_t, true> sum = 0;
        for (int j = 0; j < x.size(1); ++j) sum += x[row][j];
        for (int j = 0; j < x.size(1); ++j) y[row][j] = x[row][j] * sum + x[row][j] * 2;
      }
    }
    }
    std::vector<torch::Tensor> forward(torch::Tensor x) {
      TORCH_CHECK(x.is_cuda(), "x must be on a GPU");
      auto y = torch::zeros_like(x);
      AT_DISPATCH_FLOATING_TYPES(x.type(), "scale", ([&] {
        scale<scalar_t><<<1, 4>>>(y.packed_accessor32<scalar_t, 2, torch::RestrictPtrTraits>(),
                                  x.packed_accessor64<scalar_t, 2>());
      }));
      return {y};
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward); }
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [("scale", torch.double), ("scale", torch.half), ("scale<at::Half>", torch.half)]
)
def test_a_pytorch_extension_with_accessors(name, dtype, device):
    x = random(6, 5, device=device, dtype=dtype)
    agrees(rg.compile(EXTENSION)[name], 4, x, lambda x: x * x.sum(1, keepdim=True) + 2 * x, 4 * torch.finfo(dtype).eps)


# What cuRAND's own header gives for `draw`, compiled for the host.
XORWOW_DRAWS = [
    *(3359751357, 3021383253, 3054888480, 0.3574744760990143, 0.64592560223269, 1.6590802669525146),
    *(1.2582969665527344, 2.1717138290405273, -0.9467392605673617, 1.687631689154883, -0.2832314194222069),
    *(-0.17550180852413177, 1.060937523841858, 3896651951),
]
PHILOX_DRAWS = [
    *(455814519, 778798942, 4288184777, 0.286630779504776, 0.5962337520904839, 0.1798863708972931),
    *(-0.42803502082824707, -1.5273609161376953, -0.8489724904806228, 1.8497677585181864, -0.09828621426562893),
    *(0.8422344326972961, 1.4419020414352417, 4256804365),
    *(3715108132, 0.015511778183281422, -1.4740140438079834, 0.627115491174359),
]


def test_random_numbers_are_curands(device):
    kernel = rg.compile("""
        #include <curand_kernel.h>
        template <class State> __device__ void draw(double* out, State* s) {
          curand_init(0x123456789abc, (1ull << 40) + 12345, 4099, s);
          for (int i = 0; i < 3; ++i) *out++ = curand(s);
          *out++ = curand_uniform(s), *out++ = curand_uniform_double(s);
          for (int i = 0; i < 3; ++i) *out++ = curand_normal(s);
          for (int i = 0; i < 3; ++i) *out++ = curand_normal_double(s);
          *out++ = curand_normal2(s).y, *out++ = curand_log_normal(s, 0.5f, 0.25f);
          skipahead(1001, s), skipahead_sequence(3, s);
          *out++ = curand(s);
        }
        __global__ void k(double* out) {
          curandState xorwow;
          curandStatePhilox4_32_10_t philox;
          draw(out, &xorwow), draw(out + 14, &philox);
          out[28] = curand4(&philox).w, out[29] = curand_uniform4(&philox).y;
          out[30] = curand_normal4(&philox).z, out[31] = curand_uniform2_double(&philox).y;
        }""").k
    out = torch.zeros(32, dtype=torch.float64, device=device)
    kernel.launch(1, 1, out)
    np.testing.assert_allclose(out.cpu(), XORWOW_DRAWS + PHILOX_DRAWS, rtol=0, atol=1e-5)


@pytest.mark.parametrize("state", ["curandStatePhilox4_32_10_t", "curandState"])
def test_a_monte_carlo_price_has_its_greeks(state, device):
    kernel = rg.compile(f"""
        #include <curand_kernel.h>
        __global__ void k(double* price, double spot, double volatility, int paths) {{
          {state} state;
          curand_init(7, threadIdx.x, 0, &state);
          double sum = 0;
          for (int path = 0; path < paths; ++path)
            sum += fmax(spot * exp(volatility * (curand_normal(&state) - volatility / 2)) - 100, 0.0);
          atomicAdd(price, sum / paths / blockDim.x);
        }}""").k

    def price(spot, volatility):
        out = torch.zeros(1, dtype=torch.float64, device=device)
        kernel.launch(1, 32, out, spot, volatility, 1000)
        return out.item()

    out = torch.zeros(1, dtype=torch.float64, device=device)
    greeks = rg.gradient(kernel).pullback(1, 32, out, 100.0, 0.2, 1000, seeds={"price": out + 1})
    assert greeks["spot"].item() == pytest.approx((1 + math.erf(0.1 / math.sqrt(2))) / 2, rel=0.03)
    assert greeks["volatility"].item() == pytest.approx(
        (price(100.0, 0.200001) - price(100.0, 0.199999)) / 2e-6, rel=1e-5
    )


def test_functions_with_several_results_or_many_arguments(device):
    kernel = rg.compile("""
        __global__ void k(double* y, const double* x) {
          int quotient;
          sincos(x[0], y, y + 1), sincospi(x[1], y + 2, y + 3);
          y[4] = norm(3, x), y[5] = rnorm(3, x), y[6] = remquo(x[0] - 20, 1.5, &quotient);
          y[7] = quotient * x[2] + scalbln(x[1], 3) + min(x[0], 9.0f) * max(2u, 1) + __double2hiint(1.0) / (1 << 28);
        }""").k

    def truth(x):
        turns, length = math.pi * x[1], x.norm()
        parts = [x[0].sin(), x[0].cos(), turns.sin(), turns.cos(), length, 1 / length, x[0] - 20 + 13 * 1.5]
        return torch.stack([*parts, -(13 % 8) * x[2] + 8 * x[1] + 2 * x[0] + 3])

    agrees(kernel, 1, torch.tensor([0.3, 0.7, -1.1], dtype=torch.float64, device=device), truth, 1e-12)


def test_votes_and_warp_scans(device):
    kernel = rg.compile("""
        #include <cooperative_groups.h>
        #include <cub/warp/warp_scan.cuh>
        __global__ void k(float* y, const float* x) {
          __shared__ cub::WarpScan<float, 8>::TempStorage room[4];
          int i = threadIdx.x, same;
          auto tile = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
          __match_all_sync(~0u, i / 16, &same);
          cub::WarpScan<float, 8>(room[i / 8]).ExclusiveSum(x[i], y[i]);
          y[i] *= tile.ballot(i % 8 == 2) + tile.any(i == 9) + 10 * tile.all(i < 8) + 100 * same + __all_sync(~0u, i);
        }""").k
    votes = torch.tensor([[14], [5], [4], [4]], device=device)
    agrees(kernel, 32, random(4, 8, device=device), lambda x: (x.cumsum(1) - x) * votes)


def test_the_other_spellings_of_complex_and_of_bfloat16(device):
    module = rg.compile("""
        #include <complex>
        #include <cuComplex.h>
        #include <ATen/ATen.h>
        __global__ void complexes(c10::complex<float>* y, const cuComplex* x) {
          cuComplex z = cuCdivf(cuCmulf(x[0], x[1]), cuConjf(x[2]));
          *y = std::sinh(std::complex<float>(cuCrealf(z), cuCimagf(z)));
        }
        __global__ void halves(at::BFloat16* y, const at::BFloat16* x) {
          gpuAtomicAdd(y, std::max(x[threadIdx.x] * x[0], std::numeric_limits<at::BFloat16>::lowest()) / 2);
        }""")
    z = random(3, device=device, dtype=torch.complex64)
    agrees(module.complexes, 1, z, lambda z: (z[:1] * z[1] / z[2].conj()).sinh())
    agrees(module.halves, 2, random(2, device=device, dtype=torch.bfloat16), lambda x: x[:1] * x.sum() / 2, 2e-2)


def test_cxx20_is_read_where_a_file_needs_it():
    module = rg.compile("""
        #include <bit>
        #include <numbers>
        template <class T> concept Small = sizeof(T) <= 4;
        __device__ auto twice(Small auto v) { return 2 * v; }
        __device__ float f(float v) { return twice(v) * std::numbers::pi_v<float> + std::bit_cast<float>(0x3f800000); }
    """)
    assert module.f(1.0) == pytest.approx(2 * math.pi + 1)


@pytest.mark.parametrize(("dtype", "count"), [(torch.half, 8192), (torch.bfloat16, 1024)])
def test_sixteen_bit_floats_accumulate_in_float(dtype, count, device):
    kernel = rg.compile("""
        #include <ATen/AccumulateType.h>
        template <class T> __global__ void k(float* y, const T* x, int n) {
          at::acc_type<T, true> sum = 0;
          for (int i = 0; i < n; ++i) sum += at::acc_type<T, true>(x[i]);
          *y = sum;
        }""").k
    y = torch.zeros(1, device=device)
    kernel.launch(1, 1, y, torch.ones(count, dtype=dtype, device=device), count)
    assert y.item() == count


@pytest.mark.parametrize("using", ["cuda::std::numeric_limits", "namespace cuda::std"])
def test_a_maximum_that_starts_from_the_lowest_half(using, device):
    kernel = rg.compile(f"""
        #include <cuda/std/limits>
        #include <cuda_fp16.h>
        using {using};
        __global__ void k(half* y, const half* x) {{
          half best = numeric_limits<half>::lowest();
          for (int i = 0; i < 5; ++i) best = __hmax(best, x[i]);
          *y = best;
        }}""").k
    agrees(kernel, 1, -random(5, device=device, dtype=torch.half).abs(), lambda x: x.max()[None])


def test_the_body_of_a_kernel_loop_may_change_its_index(device):
    kernel = rg.compile("""
        #include <ATen/cuda/detail/KernelUtils.h>
        __global__ void k(float* y, const float* x) {
          CUDA_KERNEL_LOOP(index, 64) {
            int column = index % 8;
            index /= 8;
            atomicAdd(y + index, x[index * 8 + column] * x[index * 8 + column]);
          }
        }""").k
    agrees(kernel, 62, random(8, 8, device=device), lambda x: (x * x).sum(1))


def test_a_float_to_a_whole_power_is_a_double(device):
    kernel = rg.compile("__global__ void k(float* y, const float* x) { *y = pow(x[1], 12) / std::pow(x[0], 12); }").k
    agrees(kernel, 1, torch.tensor([3.8e-10, 3.4e-10], device=device), lambda x: (x[1:] / x[0]) ** 12)


def test_min_and_max_give_references(device):
    kernel = rg.compile("""
        #include <algorithm>
        __global__ void k(float* y, const float* x) {
          int i = threadIdx.x;
          float a = x[i], low = -0.5f;
          const float& larger = std::max(a, x[i + 16]);
          const float& smaller = std::min(std::min(a, x[i + 16]), low);
          a *= a;
          y[i] = larger, y[i + 16] = smaller;
        }""").k

    def truth(x):
        a, b = x
        return torch.stack([(a * a).where(a >= b, b), (a * a).where(a <= b, b).where(a.minimum(b) <= -0.5, -0.5)])

    agrees(kernel, 16, random(2, 16, device=device), truth)


@pytest.mark.parametrize("type", ["float", "at::Half"])
def test_a_reference_that_is_only_read_needs_no_atomics(type):
    kernel = rg.compile(f"""
        #include <ATen/ATen.h>
        using T = {type};
        __global__ void k(T* y, const T* x, int n) {{
          CUDA_KERNEL_LOOP(i, n) y[i] = std::min(std::max(x[i], T(0)), T(6));
        }}""").k
    x = np.zeros(1024, np.float32 if type == "float" else np.float16)
    plan = str(rg.gradient(kernel, "y, x").explain(2, 256, x.copy(), x, x.size))
    assert "a plain store" in plan and "atomic" not in plan


def test_a_vector_constructs_its_elements_and_does_not_assign_them():
    module = rg.compile("""
        #include <vector>
        struct Mean {
          double value;
          Mean(double value = 0) : value(value) {}
          Mean(const Mean& other) : value(other.value) {}
          Mean& operator=(const Mean& other) { return value = (value + other.value) / 2, *this; }
        };
        double f(double x) {
          std::vector<Mean> all(2, Mean(x));
          for (int i = 0; i < 5; ++i) all.push_back(Mean(x * all.back().value));
          all[0] = all[2];
          return all[0].value + all[6].value;
        }""")
    slope = np.zeros(1)
    rg.gradient(module.f).execute(2.0, slope)
    assert (module.f(2.0), slope[0]) == ((2 + 2**2) / 2 + 2**6, (1 + 2 * 2) / 2 + 6 * 2**5)


def test_doubles_that_pass_through_floats_are_rounded(device):
    kernel = rg.compile("""
        __global__ void k(double* y, double x) { float a = 0.7 * x, b = 2.6 * x; y[0] = a, y[1] = b; }""").k
    y = torch.zeros(2, dtype=torch.float64, device=device)
    kernel.launch(1, 1, y, 1.0)
    assert y.tolist() == np.float32([0.7, 2.6]).tolist()


def test_complex_numbers_start_as_zero(device):
    kernel = rg.compile("""
        #include <cuda/std/complex>
        using Complex = cuda::std::complex<float>;
        struct Sums { Complex of_parity[2]; };
        __global__ void k(Complex* y, const Complex* x) {
          __shared__ Complex tile[4];
          for (int row = 0; row < 3; ++row) {
            Sums sums;
            for (int i = 0; i < 4; ++i) tile[i] = x[4 * row + i], sums.of_parity[i % 2] += tile[i];
            y[row] = sums.of_parity[0] * sums.of_parity[1];
          }
        }""").k
    agrees(kernel, 1, random(3, 2, 2, device=device, dtype=torch.complex64), lambda x: x.sum(1).prod(1))


def test_cub_s_segments_and_exchanges(device):
    kernel = rg.compile("""
        #include <cub/cub.cuh>
        __global__ void k(float* y, const float* x) {
          using Exchange = cub::BlockExchange<float, 64, 2>;
          __shared__ Exchange::TempStorage first, second;
          __shared__ cub::WarpReduce<float>::TempStorage third[2];
          const int i = threadIdx.x;
          float items[] = {x[i], x[64 + i]};
          Exchange(first).StripedToBlocked(items);
          cub::WarpReduce<float> warp(third[i / 32]);
          const float sum = warp.HeadSegmentedSum(items[0] * items[1], i % 32 % 5 == 0);
          Exchange(second).BlockedToWarpStriped(items);
          y[i] = i % 32 % 5 == 0 ? sum : items[0] - 2 * items[1];
        }""").k

    def truth(a):
        lane, products, stripes = torch.arange(32), a.x.view(2, 32, 2).prod(2), a.x.view(2, 2, 32)
        sums = products @ (lane[:, None] // 5 == lane // 5).double()
        return {"y": torch.where(lane % 5 == 0, sums, stripes[:, 0] - 2 * stripes[:, 1]).flatten()}

    launch = Launch(kernel, "y, x", 1, 64, {"y": torch.zeros(64), "x": normal(128)}).expect(truth)
    launch.check_forward(device)
    launch.check_both(device)

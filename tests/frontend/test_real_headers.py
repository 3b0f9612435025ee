"""Libraries that are read from their own headers, and the C++ that they need."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import Launch, normal

import retrograde as rg
from retrograde.frontend.clang import headers

EIGEN = Path("/usr/include/eigen3")


def check(source, truth, device, *, outputs=32, threads=32, include_dirs=(), **others):
    kernel = rg.compile(source, include_dirs=include_dirs).k
    launch = Launch(kernel, "y, x", 1, threads, {"y": torch.zeros(outputs), "x": normal(64), **others})
    launch.expect(lambda a: {"y": truth(a.x)}).check_forward(device)
    launch.check_pullback(device)


def test_pytorch_s_device_helpers(device):
    source = """
        #include <ATen/native/cuda/DeviceSqrt.cuh>
        #include <ATen/native/cuda/block_reduce.cuh>
        __global__ void k(float* y, const float* x) {
          __shared__ float sums[32];
          float v = x[threadIdx.x], total = at::native::cuda_utils::BlockReduceSum(v * v, sums);
          total = WARP_SHFL(total, 0);
          if (threadIdx.x < 32) y[threadIdx.x] = v / at::native::device_sqrt(total);
        }"""
    check(source, lambda x: x[:32] / x.norm(), device, threads=64)


@pytest.mark.parametrize(
    ("preamble", "divide"),
    [
        ("#include <ATen/cuda/CUDAApplyUtils.cuh>", "at::cuda::ATenCeilDiv"),
        (
            "#include <ATen/ATen.h>\ntemplate <class T> __device__ T THCCeilDiv(T a, T b) { return (a + b - 1) / b; }",
            "THCCeilDiv",
        ),
    ],
)
def test_a_helper_that_the_stand_in_has_too(preamble, divide, device):
    source = f"""{preamble}
        __global__ void k(float* y, const float* x) {{ y[threadIdx.x] = x[{divide}(int(threadIdx.x), 3)]; }}"""
    check(source, lambda x: x[(torch.arange(32) + 2) // 3], device)


def test_pytorch_s_helpers_for_halves(device):
    kernel = rg.compile("""
        #include <ATen/cuda/DeviceUtils.cuh>
        #include <ATen/native/cuda/KernelUtils.cuh>
        __global__ void k(at::Half* y, const at::Half* x) {
          at::native::fastAtomicAdd(y, int(threadIdx.x % 4), 4, WARP_SHFL_DOWN(x[threadIdx.x], 1), true);
        }""").k
    lane = torch.arange(32)
    launch = Launch(kernel, "y, x", 1, 32, {"y": torch.zeros(4).half(), "x": lane.half()})
    launch.expect(lambda a: {"y": a.x[(lane + 1).clamp(max=31)].view(8, 4).sum(0)}, {"y": torch.arange(1, 5).half()})
    launch.check_forward(device)
    launch.check_pullback(device)


def test_tensor_info(device):
    kernel = rg.compile("""
        #include <ATen/cuda/detail/TensorInfo.cuh>
        using namespace at::cuda::detail;
        __global__ void k(float* y, TensorInfo<float, int> x) {
          y[threadIdx.x] = x.data[IndexToOffset<float, int, -1>::get(threadIdx.x, x)];
        }""").k
    data, seed = normal(2, 3).to(device), normal(3, 2).to(device)
    x = {"data": data, "sizes": [3, 2] + [0] * 23, "strides": [1, 3] + [0] * 23, "dims": 2}
    assert torch.equal(rg.gradient(kernel).pullback(1, 6, seed * 0, x, seeds={"y": seed})["x"]["data"], seed.T)


def test_philox_state(device):
    kernel = rg.compile("""
        #include <ATen/cuda/CUDAGraphsUtils.cuh>
        __global__ void k(float* y, at::PhiloxCudaState state) {
          auto [seed, offset] = at::cuda::philox::unpack(state);
          y[0] = seed, y[1] = offset;
        }""").k
    y = torch.zeros(2, device=device)
    kernel.launch(1, 1, y, {"seed_": {"val": 7}, "offset_": {"val": 4}, "offset_intragraph_": 0, "captured_": False})
    assert y.tolist() == [7, 4]


def test_a_captured_philox_state_traps_rather_than_reads_zeros():
    kernel = rg.compile("""
        #include <ATen/cuda/CUDAGraphsUtils.cuh>
        __global__ void k(float* y, const float* x, at::PhiloxCudaState state) {
          y[0] = x[0] * std::get<0>(at::cuda::philox::unpack(state));
        }""").k
    y, x = torch.zeros(1), torch.ones(1)
    state = {"seed_": {"val": 7}, "offset_": {"val": 4}, "offset_intragraph_": 0}
    pullback = rg.gradient(kernel, "y, x").pullback
    assert pullback(1, 1, y, x, state | {"captured_": False}, seeds={"y": x})["x"] == 7
    with pytest.raises(rg.Error, match="trap"):
        kernel.launch(1, 1, y, x, state | {"captured_": True})
    with pytest.raises(rg.Error, match="trap"):
        pullback(1, 1, y, x, state | {"captured_": True}, seeds={"y": x})


def test_without_pytorch_the_stand_in_is_enough(device):
    source = """
        #include <ATen/cuda/DeviceUtils.cuh>
        __global__ void k(float* y, const float* x) { y[threadIdx.x] = x[threadIdx.x] * C10_WARP_SIZE; }"""
    with mock.patch.object(headers, "_installed_torch", return_value=[]):
        check(source, lambda x: 32 * x[:32], device)


def test_the_user_s_pytorch_is_not_mixed_with_the_installed_one(tmp_path):
    (tmp_path / "ATen/cuda").mkdir(parents=True)
    (tmp_path / "ATen/ATen.h").touch()
    (tmp_path / "ATen/cuda/DeviceUtils.cuh").write_text("#define MINE 3")
    source = """
        #include <ATen/cuda/DeviceUtils.cuh>
        #include <ATen/native/cuda/DeviceSqrt.cuh>
        __device__ int mine() { return MINE; }
        __device__ float theirs() { return at::native::device_sqrt(4.0f); }"""
    module = rg.compile(source, include_dirs=[tmp_path])
    assert module.mine() == 3
    with pytest.raises(rg.SourceError, match="device_sqrt"):
        module.theirs()


def test_a_header_of_pytorch_s_that_spoils_the_parse_is_left_out(tmp_path):
    (tmp_path / "ATen/cuda").mkdir(parents=True)
    (tmp_path / "ATen/ATen.h").touch()
    (tmp_path / "ATen/cuda/DeviceUtils.cuh").write_text("namespace at { UNKNOWN_MACRO(")
    source = "#include <ATen/cuda/DeviceUtils.cuh>\n__device__ int mine() { return C10_WARP_SIZE; }"
    assert rg.compile(source, include_dirs=[tmp_path]).mine() == 32


@pytest.mark.skipif(not EIGEN.is_dir(), reason="needs Eigen")
def test_eigen(device):
    source = """
        #include <Eigen/Dense>
        __global__ void k(float* y, const float* x) {
          Eigen::Quaternionf q(x[0], x[1], x[2], x[3]);
          q.normalize();
          Eigen::Matrix3f m;
          m << x[4], x[5], x[6], x[7], x[8], x[9], x[10], x[11], x[12];
          Eigen::Map<const Eigen::Vector3f> v(x + 13);
          Eigen::Map<Eigen::Vector3f> out(y);
          out = m * v + q.w() * q.vec().cross(v);
        }"""

    def truth(x):
        q, v = x[:4] / x[:4].norm(), x[13:16]
        return x[4:13].view(3, 3) @ v + q[0] * torch.linalg.cross(q[1:], v)

    check(source, truth, device, outputs=3, threads=1, include_dirs=[EIGEN])


def test_temporaries_end_with_their_statement_in_reverse_order(device):
    source = """
        struct Step {
          float *p, by;
          __device__ float get() const { return *p; }
          __device__ ~Step() { *p = *p * by + 1; }
        };
        __global__ void k(float* y, const float* x) {
          y[0] = x[0];
          float before = (Step{y, x[1]}.get(), Step{y, x[2]}.get());
          y[1] = before * y[0];
          if (x[3] < 9) Step{y + 1, x[3]};
        }"""

    def truth(x):
        after = (x[0] * x[2] + 1) * x[1] + 1
        return torch.stack([after, x[0] * after * x[3] + 1])

    check(source, truth, device, outputs=2, threads=1)


def test_an_optional(device):
    source = """
        #include <cuda/std/optional>
        __global__ void k(float* y, const float* x, cuda::std::optional<float> given) {
          cuda::std::optional<float> scale = given;
          if (threadIdx.x % 2) scale = x[63];
          y[threadIdx.x] = x[threadIdx.x] * scale.value_or(2);
        }"""
    empty = {"held": 5.0, "engaged": False}
    check(source, lambda x: x[:32] * torch.where(torch.arange(32) % 2 == 1, x[63], 2), device, given=empty)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_eight_bit_floats_are_data(name, dtype, device):
    module = rg.compile(f"""
        #include <cuda_fp8.h>
        __global__ void k(float* y, const __nv_fp8_{name}* q, float s) {{ y[threadIdx.x] = s * float(q[threadIdx.x]); }}
        __global__ void rounded(float* y, const float* x) {{
          y[threadIdx.x] = float(__nv_fp8_{name}(x[threadIdx.x]));
        }}""")
    q, y = torch.arange(256, device=device).to(torch.uint8), torch.zeros(256, device=device)
    module.k.launch(1, 256, y, q, 2.0)
    torch.testing.assert_close(y, 2 * q.view(dtype).float(), rtol=0, atol=0, equal_nan=True)
    found = rg.gradient(module.k).pullback(1, 64, y, q, 2.0, seeds={"y": torch.ones_like(y)})
    assert {name: float(value) for name, value in found.items()} == {
        "s": pytest.approx(float(q[:64].view(dtype).float().sum()))
    }
    x = (normal(256) * torch.logspace(-6, 2, 256)).to(device)
    module.rounded.launch(1, 256, y, x)
    assert torch.equal(y, x.to(dtype).float())
    with pytest.raises(rg.SourceError, match="bits"):
        rg.gradient(module.rounded)

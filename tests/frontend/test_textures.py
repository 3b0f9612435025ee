"""A texture is a constant table."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from harness import Launch, normal

import retrograde as rg

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = """
    __global__ void k(float* y, const float* x, cudaTextureObject_t table) {
      float2 pair = tex1Dfetch<float2>(table, 31 - threadIdx.x);
      y[threadIdx.x] = pair.x * x[threadIdx.x] * x[threadIdx.x] + pair.y;
    }
    __global__ void sampled(float* y, const float* x, cudaTextureObject_t image) {
      y[0] = x[1] * tex2D<float>(image, x[0], 0.5f);
    }"""
BINDING = """
    extern "C" cudaTextureObject_t pairs(void* data) {
      cudaResourceDesc resource = {cudaResourceTypeLinear};
      resource.res.linear = {data, cudaCreateChannelDesc<float2>(), 32 * sizeof(float2)};
      cudaTextureDesc how = {};
      cudaTextureObject_t texture = 0;
      cudaCreateTextureObject(&texture, &resource, &how, nullptr);
      return texture;
    }"""


def test_values_and_gradients(gpu, tmp_path):
    (tmp_path / "bind.cu").write_text(BINDING)
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", "bind.cu", "-o", "bind.so"], cwd=tmp_path, check=True)
    bind, table = ctypes.CDLL(str(tmp_path / "bind.so")).pairs, normal(32, 2, seed=1)
    bind.argtypes, bind.restype, on_gpu = [ctypes.c_void_p], ctypes.c_uint64, table.to(gpu)
    arguments = {"y": torch.zeros(32), "x": normal(32), "table": bind(on_gpu.data_ptr())}
    launch, (a, b) = Launch(rg.compile(SOURCE).k, "y, x", 1, 32, arguments), table.flip(0).T
    launch.expect(lambda given: {"y": a * given.x**2 + b}).check_forward(gpu)
    launch.check(gpu)


def test_the_gradient_compiles(tmp_path):
    (tmp_path / "k.cu").write_text(rg.gradient(rg.compile(SOURCE).k).source)
    subprocess.run(["nvcc", "-ptx", "k.cu"], cwd=tmp_path, check=True)
    assert "tex.1d.v4.f32.s32" in (tmp_path / "k.ptx").read_text()


def test_a_position_has_no_slope():
    with pytest.raises(rg.SourceError, match="position of tex2D has no derivative"):
        rg.gradient(rg.compile(SOURCE).sampled)

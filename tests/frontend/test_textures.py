"""A texture is a constant table, with a slope in its position where it interpolates."""

import ctypes
import shutil
import subprocess

import pytest
import torch
from harness import Launch, normal, uniform

import retrograde as rg

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

SOURCE = """
    __global__ void k(float* y, const float* x, cudaTextureObject_t table) {
      float2 pair = tex1Dfetch<float2>(table, 31 - threadIdx.x);
      y[threadIdx.x] = pair.x * x[threadIdx.x] * x[threadIdx.x] + pair.y;
    }
    __global__ void sampled(float* y, const float* x, cudaTextureObject_t image) {
      y[threadIdx.x] = tex2D<float>(image, x[2 * threadIdx.x], x[2 * threadIdx.x + 1]);
    }
    __global__ void listed(float* y, const float* x, const cudaTextureObject_t* images) {
      y[0] = tex1D<float>(images[1], x[0]);
    }
    __global__ void mipmapped(float* y, const float* x, cudaTextureObject_t image) {
      y[0] = tex2DLod<float>(image, x[0], 0.5f, 1.0f);
    }"""
BINDING = """
    extern "C" cudaTextureObject_t pairs(void* data) {
      cudaResourceDesc resource = {cudaResourceTypeLinear};
      resource.res.linear = {data, cudaCreateChannelDesc<float2>(), 32 * sizeof(float2)};
      cudaTextureDesc how = {};
      cudaTextureObject_t texture = 0;
      cudaCreateTextureObject(&texture, &resource, &how, nullptr);
      return texture;
    }
    extern "C" cudaTextureObject_t image(void* data, int linear, int normalised) {
      cudaResourceDesc resource = {cudaResourceTypeArray};
      auto format = cudaCreateChannelDesc<float>();
      cudaMallocArray(&resource.res.array.array, &format, 16, 8);
      cudaMemcpy2DToArray(resource.res.array.array, 0, 0, data, 64, 64, 8, cudaMemcpyDefault);
      cudaTextureDesc how = {{cudaAddressModeClamp, cudaAddressModeClamp}, cudaTextureFilterMode(linear)};
      how.normalizedCoords = normalised;
      cudaTextureObject_t texture = 0;
      cudaCreateTextureObject(&texture, &resource, &how, nullptr);
      return texture;
    }"""


@pytest.fixture(scope="module")
def binding(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binding")
    (folder / "bind.cu").write_text(BINDING)
    subprocess.run(["nvcc", "-shared", "-Xcompiler=-fPIC", "bind.cu", "-o", "bind.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "bind.so"))


@pytest.mark.parametrize("normalised", [0, 1])
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_the_slope_of_a_position(gpu, binding, mode, normalised):
    image, sides = normal(8, 16, seed=1), torch.tensor([1.0, 1.0] if normalised else [16.0, 8.0])
    binding.image.argtypes, binding.image.restype = [ctypes.c_void_p, ctypes.c_int, ctypes.c_int], ctypes.c_uint64
    texture = binding.image(image.data_ptr(), mode == "bilinear", normalised)

    def sampled(given):
        grid = (2 * given.x / sides - 1)[None, None]
        return {"y": torch.grid_sampler(image.double()[None, None], grid, int(mode == "nearest"), 1, False)}

    arguments = {"y": torch.zeros(64), "x": uniform(-0.1, 1.1, 64, 2) * sides, "image": texture}
    Launch(rg.compile(SOURCE).sampled, "y, x", 1, 64, arguments).expect(sampled).check(gpu)


def test_values_and_gradients(gpu, binding):
    bind, table = binding.pairs, normal(32, 2, seed=1)
    bind.argtypes, bind.restype, on_gpu = [ctypes.c_void_p], ctypes.c_uint64, table.to(gpu)
    arguments = {"y": torch.zeros(32), "x": normal(32), "table": bind(on_gpu.data_ptr())}
    launch, (a, b) = Launch(rg.compile(SOURCE).k, "y, x", 1, 32, arguments), table.flip(0).T
    launch.expect(lambda given: {"y": a * given.x**2 + b}).check_forward(gpu)
    launch.check(gpu)


@pytest.mark.parametrize("name, instruction", [("k", "tex.1d.v4.f32.s32"), ("sampled", "tex.2d.v4.f32.f32")])
def test_the_gradient_compiles(tmp_path, name, instruction):
    (tmp_path / "k.cu").write_text(rg.gradient(rg.compile(SOURCE)[name]).source)
    subprocess.run(["nvcc", "-ptx", "k.cu"], cwd=tmp_path, check=True)
    assert instruction in (tmp_path / "k.ptx").read_text()


def test_a_position_among_mipmaps_has_no_slope():
    with pytest.raises(rg.SourceError, match="position of tex2DLod has no derivative"):
        rg.gradient(rg.compile(SOURCE).mipmapped)


def test_a_position_in_a_texture_from_a_list_has_no_slope():
    with pytest.raises(rg.SourceError, match="only if the texture is one of the kernel's parameters"):
        _ = rg.gradient(rg.compile(SOURCE).listed).source

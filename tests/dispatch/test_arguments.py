"""What a launch takes, and what it refuses."""

import ml_dtypes
import numpy as np
import pytest
import torch

import retrograde as rg

SOURCE = """
#include <cuda_bf16.h>
#include <torch/extension.h>
struct Item { char tag; double weight; int count[2]; };
struct Options { float scale; const float* bias; int2 shift; };
__global__ void axpy(float* y, const float* x, float a, short n) {
    if (threadIdx.x < n) y[threadIdx.x] += a * (x ? x[threadIdx.x] : 1);
}
__global__ void mixed(double* y, const Item* items, Options options, const float4* v, const void* raw,
                      __nv_bfloat16 b, bool flag) {
    y[0] = items[1].weight * items[1].count[1];
    y[1] = options.scale * options.bias[0] + options.shift.y;
    y[2] = v[1].y + ((const int*)raw)[1] + __bfloat162float(b) + flag;
}
__global__ void rows(float* y, torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x) {
    y[threadIdx.x] = x[threadIdx.x][1] + 100 * x.size(1);
}
"""
ITEM = [("tag", "i1"), ("weight", "f8"), ("count", "i4", 2)]


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


def ones(count=4, dtype=np.float32):
    return np.ones(count, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def mixed_arguments(**changes):
    items = np.array([(0, 0, (0, 0)), (1, 2.5, (3, 4))], np.dtype(ITEM, align=True))
    options = {"scale": 2, "bias": np.float32([3]), "shift": (0, 10)}
    rest = {"v": np.arange(8, dtype=np.float32), "raw": np.int32([0, 20]), "b": ml_dtypes.bfloat16(0.5), "flag": True}
    return list(({"y": np.zeros(3), "items": items, "options": options} | rest | changes).values())


def test_structs_vectors_and_raw_pointers(module):
    arguments = mixed_arguments()
    module.mixed.launch(1, 1, *arguments)
    assert arguments[0].tolist() == [10, 16, 26.5]


def test_null_pointers_and_scalars_in_arrays(module, device):
    y = torch.zeros(4, device=device)
    module.axpy.launch(1, 4, y, None, torch.tensor(2.0, device=device), np.int64(3))
    module.axpy.launch([1], (np.int32(4), 1), y, np.zeros(0), np.float32([1]), torch.tensor([2]))
    assert y.tolist() == [3, 3, 2, 0]


def test_an_accessor_takes_strides(module, device):
    y = torch.zeros(3, device=device)
    module.rows.launch(1, 3, y, torch.arange(6.0, device=device).view(2, 3).T)
    assert y.tolist() == [203, 204, 205]
    with pytest.raises(rg.ArgumentError, match="'x' needs an array of 2 dimensions"):
        module.rows.launch(1, 3, y, y)


def test_read_only_inputs_lazy_negation_and_an_empty_grid(module):
    y = np.zeros(4, np.float32)
    module.axpy.launch(1, 4, y, read_only(ones()), 1, 4)
    module.axpy.launch(1, 4, y, torch.ones(4, requires_grad=True)._neg_view(), 3, 4)
    module.axpy.launch((3, 0), 4, y, None, 1, 4)
    assert y.tolist() == [-2] * 4


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ((ones(), 1), r"takes 4 arguments \(y, x, a, n\), got 3"),
        ((ones(4, "f8"), 1, 4), "'x' needs an array of float32, got an array of float64"),
        ((ones(4, ">f4"), 1, 4), "'x' needs an array of float32"),
        (([1.0], 1, 4), "'x' needs an array of float32 or None, got a list"),
        ((ones(8)[::2], 1, 4), "'x' needs a contiguous array"),
        ((ones(17, "u1")[1:].view("f4"), 1, 4), "'x' needs an array aligned to 4 bytes"),
        ((torch.ones(4, device="meta"), 1, 4), "'x'.*meta"),
        ((torch.ones(4).to_sparse(), 1, 4), "'x'.*sparse"),
        ((ones(), "1", 4), "'a' needs a real number, got a str"),
        ((ones(), 1j, 4), "'a' needs a real number"),
        ((ones(), ones(), 4), "'a' needs a real number, got an array"),
        ((ones(), 10**400, 4), "'a' needs a number that fits float32"),
        ((ones(), 1, 4.0), "'n' needs an integer, got 4.0"),
        ((ones(), 1, 40000), "'n' needs an integer that fits int16"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(module, rest, message):
    y = ones()
    with pytest.raises(rg.ArgumentError, match=message):
        module.axpy.launch(1, 4, y, *rest)
    assert (y == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": read_only(np.zeros(3))}, "'y' is written, but got a read-only array"),
        ({"items": np.zeros(2, ITEM)}, "laid out as Item, in 24 bytes"),
        ({"items": ones()}, "'items' needs a structured array"),
        ({"options": {"scale": 1}}, "lacks bias, shift"),
        ({"options": {"scal": 1}}, "did you mean 'scale'"),
        ({"options": {"scale": 1, "bias": None, "shift": (1,)}}, "'options.shift' needs a tuple of length 2"),
        ({"v": ones(9)[1:]}, "aligned to 16 bytes"),
        ({"flag": 2}, "'flag' needs a bool"),
    ],
)
def test_a_bad_compound_argument(module, changes, message):
    with pytest.raises(rg.ArgumentError, match=message):
        module.mixed.launch(1, 1, *mixed_arguments(**changes))


@pytest.mark.parametrize(
    ("grid", "block", "options", "message"),
    [
        (-1, 4, {}, "grid needs extents"),
        ((1, 65536), 4, {}, "grid needs extents"),
        (1.0, 4, {}, "grid needs an integer"),
        ((), 4, {}, "grid needs an integer"),
        ((1, 1, 1, 1), 4, {}, "grid needs an integer"),
        (1, 0, {}, "block needs extents"),
        (1, (1, 1, 65), {}, "block needs extents"),
        (1, (64, 32), {}, "at most 1024 threads"),
        (1, 4, {"shared_mem": -1}, "shared_mem needs"),
        (1, 4, {"stream": "default"}, "stream needs"),
        (1, 4, {"stream": 77}, "stream needs"),
    ],
)
def test_an_impossible_launch(module, grid, block, options, message):
    with pytest.raises(rg.ArgumentError, match=message):
        module.axpy.launch(grid, block, ones(), None, 1, 4, **options)


def test_devices_do_not_mix(module, gpu):
    y = torch.zeros(4, device=gpu)
    with pytest.raises(rg.ArgumentError, match="'x' is on the CPU, but 'y' is on GPU 0"):
        module.axpy.launch(1, 4, y, ones(), 1, 4)
    with pytest.raises(rg.ArgumentError, match="check=True runs on the CPU"):
        module.axpy.launch(1, 4, y, None, 1, 4, check=True)

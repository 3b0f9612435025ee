"""What goes wrong in an extension is named, at its line, and leaves the caller's tensors alone."""

import pytest
import torch

import retrograde as rg

WRAPPERS = """
    #include <cublas_v2.h>
    __global__ void fill(float* y) { y[threadIdx.x] += y[threadIdx.x] + 1; }
    void fails_late(torch::Tensor y) {
      fill<<<1, 2>>>(y.data_ptr<float>());
      TORCH_CHECK(y.size(0) == 3, "y has ", y.size(0), " rows");
    }
    torch::Tensor from_a_blob(torch::Tensor x) { return torch::from_blob(x.data_ptr(), {1}); }
    torch::Tensor elsewhere(torch::Tensor x);
    torch::Tensor calls_elsewhere(torch::Tensor x) { return elsewhere(x); }
    torch::Tensor keeps(torch::Tensor x) { static torch::Tensor last = x; return last; }
    torch::Tensor misshapen(torch::Tensor x) { return x.view({5}); }
"""


@pytest.fixture
def bad(load):
    return load(WRAPPERS)


def test_a_failed_check_gives_its_message_and_line_and_nothing_is_written(bad):
    y = torch.zeros(2)
    with pytest.raises(RuntimeError, match=r"own\.cu:6:\d+: (error: )?y has 2 rows") as raised:
        bad.fails_late(y)
    assert isinstance(raised.value, rg.ArgumentError) and not y.any()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("from_a_blob", r"own\.cu:8:.*from_blob"),
        ("calls_elsewhere", r"own\.cu:10:.*'elsewhere' is declared, but none of the loaded files defines it"),
        ("keeps", r"own\.cu:11:.*keeps a tensor from one call to the next"),
        ("misshapen", r"own\.cu:12:.*shape '\[5\]' is invalid"),
    ],
)
def test_what_a_wrapper_cannot_do(bad, name, message):
    with pytest.raises(rg.Error, match=message):
        getattr(bad, name)(torch.zeros(2))


def test_bad_calls(bad):
    with pytest.raises(rg.ArgumentError, match="'y' of fails_late needs a tensor"):
        bad.fails_late(1.0)
    with pytest.raises(rg.ArgumentError, match=r"takes 1 arguments \(y\), got 2"):
        bad.fails_late(torch.zeros(3), 1)
    with pytest.raises(rg.ArgumentError, match="expected scalar type Float but found Double"):
        bad.fails_late(torch.zeros(3).double())
    with pytest.raises(rg.ArgumentError, match="is a leaf and requires a gradient"):
        bad.fails_late(torch.ones(3, requires_grad=True))
    with pytest.raises(rg.Error, match=r"no function 'keep'.*keeps"):
        bad.keep(torch.zeros(3))


def test_bad_loads(load):
    with pytest.raises(rg.ArgumentError, match="takes no 'extra_cuda_cflags': pass -D as defines"):
        load("", extra_cuda_cflags=["-O3"])
    with pytest.raises(rg.ArgumentError, match=r"the path of a \.cu or \.cpp file"):
        rg.torch.load([])
    with pytest.raises(rg.Error, match="no function here is bound or takes tensors"):
        load("\n__global__ void k(float* y) {}")

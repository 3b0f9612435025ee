"""Each write to a tensor bumps its version, so that autograd refuses a saved value that has changed."""

import pytest
import torch

import retrograde as rg

SOURCE = """
template <class T> __device__ T twice(T x) { return 2 * x; }
__global__ void square(float* y, float* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }
__global__ void total(float* y, float* x) { atomicAdd(y, x[threadIdx.x]); }
struct Job { float *y, *x; };
__global__ void work(Job job) { job.y[threadIdx.x] = job.x[threadIdx.x]; }
__device__ float square_one(float* y, float* x) { return *y = *x * *x; }
void program(float* y, float* x, int how) {
  if (how) square<<<1, 4>>>(y, x);
  if (how == 2) cudaMemset(x, 0, 1000);
}"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


def bumped(call, device):
    """Which of y, x, d_y and d_x the call bumps, the same for cold and warm calls."""
    tensors = dict(zip(("y", "x", "d_y", "d_x"), [torch.ones(4, device=device) for _ in range(4)], strict=True))
    found = set()
    for _ in range(5):
        before = {name: tensor._version for name, tensor in tensors.items()}
        call(*tensors.values())
        found.add(" ".join(name for name, tensor in tensors.items() if tensor._version != before[name]))
    (names,) = found
    return names


def test_autograd_refuses_a_value_overwritten_through_a_view(device):
    a, saved = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
    loss = (a * saved).sum()
    rg.ops.tanh_backward(torch.ones(2, device=device), 0.5, out=saved[::2])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_operators(module, device):
    twice = rg.elementwise(module.twice)
    assert bumped(lambda y, x, *_: twice(x, out=y), device) == "y"
    assert bumped(lambda y, x, *_: twice(x, out=x), device) == "x"
    assert bumped(lambda y, x, d_y, _: twice.pullback(d_y, x), device) == ""
    with torch.inference_mode():
        x = torch.ones(4, device=device)
        assert twice(x, out=x).tolist() == [2] * 4


def test_launches_and_calls(module, device):
    assert bumped(lambda y, x, *_: module.square.launch(1, 4, y, x), device) == "y"
    assert bumped(lambda y, x, *_: module.total.launch(1, 4, y, x), device) == "y"
    assert bumped(lambda y, x, *_: module.work.launch(1, 4, {"y": y, "x": x}), device) == "y"
    assert bumped(lambda y, x, *_: module.square_one(y, x), device) == "y"


def test_gradients(module, device):
    gradient = rg.gradient(module.square)
    assert bumped(lambda *all: gradient.execute_kernel(1, 4, *all), device) == "d_y d_x"
    assert bumped(lambda y, x, d_y, _: gradient.execute_kernel(1, 4, x, x, d_y, d_y), device) == "d_y"
    assert bumped(lambda y, x, d_y, _: gradient.pullback(1, 4, y, x, seeds={"y": d_y}), device) == ""
    assert bumped(rg.gradient(module.square_one).execute, device) == "y d_y d_x"


def test_forward_mode(module, device):
    derivative = rg.differentiate(module.square)
    assert bumped(lambda *all: derivative.execute_kernel(1, 4, *all), device) == "y d_y"


def test_host_functions(module, device):
    def fail(y, x, *_):
        with pytest.raises(rg.Error, match="past the end"):
            module.program(y, x, 2)

    gradient = rg.gradient(module.program)
    assert bumped(lambda y, x, *_: module.program(y, x, 0), device) == ""
    assert bumped(lambda y, x, *_: module.program(y, x, 1), device) == "y"
    assert bumped(fail, device) == "y"
    assert bumped(lambda y, x, d_y, d_x: gradient.execute(y, x, 1, d_y, d_x), device) == "y d_y d_x"

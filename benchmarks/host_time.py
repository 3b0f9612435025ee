"""The time that each front door spends on the host, with kernels too small to matter.

python benchmarks/host_time.py
"""

import itertools
import tempfile
import time
from pathlib import Path

import torch

import retrograde as rg
from retrograde.ir.types import F32, I32, POINTER
from retrograde.plan.plan import KernelCode
from retrograde.runtime.device import CPU, get_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE, GRID, BLOCK = 1024, 4, 256
SOURCE = """
extern "C" __global__ void forward(float* y, const float* a, const float* b, float s, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = s * a[i] * b[i];
}
extern "C" __global__ void backward(float* da, float* db,
                                    const float* dy, const float* a, const float* b, float s, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) da[i] = s * dy[i] * b[i], db[i] = s * dy[i] * a[i];
}
"""
WRAPPERS = """
torch::Tensor product(torch::Tensor a, torch::Tensor b, float s, int n) {
    TORCH_CHECK(a.is_cuda() && a.is_contiguous() && b.is_contiguous(), "needs contiguous CUDA tensors");
    auto y = torch::empty_like(a);
    forward<<<(n + 255) / 256, 256>>>(y.data_ptr<float>(), a.data_ptr<float>(), b.data_ptr<float>(), s, n);
    return y;
}
void product_into(torch::Tensor y, torch::Tensor a, torch::Tensor b, float s, int n) {
    forward<<<(n + 255) / 256, 256>>>(y.data_ptr<float>(), a.data_ptr<float>(), b.data_ptr<float>(), s, n);
}
"""


def extension():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "product.cu").write_text(f"#include <torch/extension.h>{SOURCE}{WRAPPERS}")
        return rg.torch.load(Path(folder, "product.cu"))


def by_hand():
    """A torch.library operator round kernels that are launched with no checks at all."""
    device = get_device(0 if DEVICE == "cuda" else CPU)
    kernels = {
        name: device.load(KernelCode(name, f'#include "retrograde.cuh"{SOURCE}', (*[POINTER] * count, F32, I32), False))
        for name, count in (("forward", 3), ("backward", 5))
    }

    def launch(name, tensors, s, n):
        stream = torch._C._cuda_getCurrentRawStream(0) if DEVICE == "cuda" else 0
        kernels[name].launch((GRID, 1, 1), (BLOCK, 1, 1), 0, [*(t.data_ptr() for t in tensors), s, n], stream)

    @torch.library.custom_op("by_hand::forward", mutates_args=())
    def forward(a: torch.Tensor, b: torch.Tensor, s: float, n: int) -> torch.Tensor:
        launch("forward", (y := torch.empty_like(a), a, b), s, n)
        return y

    def remember(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.numbers = inputs[2:]

    def backward(ctx, dy):
        gradients = torch.empty_like(dy), torch.empty_like(dy)
        launch("backward", (*gradients, dy.contiguous(), *ctx.saved_tensors), *ctx.numbers)
        return *gradients, None, None

    forward.register_autograd(backward, setup_context=remember)
    return forward


def microseconds(call, count=500):
    """The median of seven batches."""
    call()
    times = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(count):
            call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / count * 1e6)
    return sorted(times)[3]


def main():
    kernel = rg.compile(SOURCE).forward
    grad = rg.gradient(kernel, "y, a, b")
    y, a, b, dy, da, db = (torch.ones(SIZE, device=DEVICE) for _ in range(6))
    leaves = [torch.ones(SIZE, device=DEVICE, requires_grad=True) for _ in range(2)]
    ours = rg.torch.function(kernel, outputs={"y": lambda a: a.a.shape}, launch=lambda a: (GRID, BLOCK))
    loaded, theirs, floats = extension(), by_hand(), itertools.count(0.5)

    def step(function):
        return lambda: torch.autograd.grad(function(*leaves, 2.0, SIZE), leaves, y)

    def into_argument(*arguments):
        loaded.product_into(result := torch.empty_like(y), *arguments)
        return result

    calls = {
        "launch": lambda: kernel.launch(GRID, BLOCK, y, a, b, 2.0, SIZE),
        "execute_kernel": lambda: grad.execute_kernel(GRID, BLOCK, y, a, b, 2.0, SIZE, dy, da, db),
        "pullback": lambda: grad.pullback(GRID, BLOCK, y, a, b, 2.0, SIZE, seeds={"y": dy}),
        "pullback, a new float each time": lambda: grad.pullback(
            GRID, BLOCK, y, a, b, next(floats), SIZE, seeds={"y": dy}
        ),
        "rg.ops.tanh_backward": lambda: rg.ops.tanh_backward(a, b),
        "rg.ops.div_grad": lambda: rg.ops.div_grad(y, a, b),
        "forward and backward, rg.torch.function": step(ours),
        "forward and backward, rg.torch.load": step(loaded.product),
        "forward and backward, rg.torch.load, into an argument": step(into_argument),
        "forward and backward, by hand": step(theirs),
    }
    for name, call in calls.items():
        print(f"{name}: {microseconds(call):.1f} µs")


if __name__ == "__main__":
    main()

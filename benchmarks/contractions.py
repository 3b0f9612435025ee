"""Gradients of a linear layer, a convolution and attention, each in several spellings, beside PyTorch's backward pass.

python benchmarks/contractions.py [names]
"""

import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from time_loop import seconds

import retrograde as rg

SOURCE = Path(__file__).with_suffix(".cu")


def linear(spelling):
    rows, inputs, outputs = 8192, 1024, 2048
    arrays = {"x": torch.randn(rows, inputs), "w": torch.randn(outputs, inputs) / 32, "b": torch.randn(outputs)}
    shape = {
        "plain": ((outputs // 16, rows // 16), (16, 16)),
        "tuned": ((outputs // 64, rows // 64), 256),
        "lanes": ((outputs // 8, rows), 256),
    }[spelling]
    return shape, arrays, (rows, inputs, outputs), lambda x, w, b: F.linear(x, w, b).relu()


def convolution(spelling):
    N, C, K, H = 32, 64, 128, 64
    arrays = {"x": torch.randn(N, C, H, H), "w": torch.randn(K, C, 3, 3)}
    shape = ((H // 16, H // 16, N * K // 8), (16, 16)) if spelling == "tuned" else (4096, 256)
    return shape, arrays, (N, C, K, H, H), lambda x, w: F.conv2d(x, w, padding=1)


def attention(spelling):
    heads, T, D = 96, 1024, 64
    shape = {"plain": ((T // 128, heads), 128), "tuned": ((T // 8, heads), (32, 8)), "row": ((T, heads), 128)}[spelling]
    return shape, {name: torch.randn(1, heads, T, D) for name in "qkv"}, (T, D), F.scaled_dot_product_attention


LAYERS = {layer.__name__: layer for layer in (linear, convolution, attention)}


def prepare(name):
    """Gives the forward launch, that of a `vjp`, its backward pass, and PyTorch's."""
    layer, spelling = name.split("_")
    shape, arrays, sizes, function = LAYERS[layer](spelling)
    leaves = [array.clone().requires_grad_() for array in arrays.values()]
    y = function(*leaves)
    call, seed = (*shape, torch.empty(y.shape), *arrays.values(), *sizes), torch.randn(y.shape)
    kernel = rg.load(SOURCE)[name]
    gradient = rg.gradient(kernel, ["y", *arrays])
    backward = gradient.vjp(*call)
    return (
        lambda: kernel.launch(*call),
        lambda: gradient.vjp(*call),
        lambda: backward({"y": seed}),
        lambda: dict(zip(arrays, torch.autograd.grad(y, leaves, seed, retain_graph=True), strict=True)),
    )


def main():
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    print("| Kernel | Forward, ms | Cost, ms | PyTorch, ms | Ratio | Difference |")
    for name in sys.argv[1:] or sorted(re.findall(r"__global__ void (\w+)", SOURCE.read_text())):
        *_, ours, peer = calls = prepare(name)
        found = ours()
        error = max(float((found[key] - wanted).norm() / wanted.norm()) for key, wanted in peer().items())
        forward, keeping, backward, theirs = (1e3 * seconds(call, warm_up=2, repeats=10) for call in calls)
        cost = backward + max(keeping - forward, 0)
        print(f"| {name} | {forward:.2f} | {cost:.2f} | {theirs:.2f} | {cost / theirs:.2f} | {error:.0e} |", flush=True)


if __name__ == "__main__":
    main()

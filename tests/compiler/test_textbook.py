"""Cooperative kernels written in the usual ways, against float64 PyTorch."""

import pytest
import torch
from harness import Launch, blocks, kernels, normal, uniform
from torch.nn.functional import conv2d, pad


def launch(name, grid, block, out_shape, inputs, truth, shared_mem=0):
    """Every float is named. `in` is a keyword in Python, so the truth takes the inputs in order."""
    names = ["out", *(key for key, value in inputs.items() if not isinstance(value, int))]
    arguments = {"out": torch.zeros(out_shape), **inputs}
    found = Launch(kernels("textbook")[name], ", ".join(names), grid, block, arguments, shared_mem)
    return found.expect(lambda a: {"out": truth(a.out, *(getattr(a, key) for key in names[1:]))})


def tree_reduction(name="tree_reduction"):
    def truth(_, x):
        return pad(x, (0, 68)).view(3, 256).norm(dim=1)

    return launch(name, 3, 128, 3, {"in": normal(700), "n": 700}, truth, 4 * 128)


def volatile_reduction():
    return tree_reduction("volatile_reduction")


def online_softmax(width=75):
    inputs = {"in": normal(7, width), "rows": 7, "width": width}
    return launch("online_softmax", 2, 128, (7, width), inputs, lambda _, x: x.softmax(1))


def online_softmax_with_idle_lanes():
    return online_softmax(width=20)


def doubling_scan():
    return launch("doubling_scan", 3, 48, (3, 48), {"in": uniform(0.8, 1.25, 3, 48)}, lambda _, x: x.cumprod(1), 8 * 48)


def tree_scan():
    return launch("tree_scan", 2, 64, (2, 128), {"in": normal(2, 128), "n": 128}, lambda _, x: x.cumsum(1) - x, 4 * 128)


def halo_convolution():
    def truth(_, x, weights):
        return conv2d(x[None], weights[None, None], padding=2)

    inputs = {"in": normal(13, 21), "weights": normal(5, 5, seed=1), "width": 21, "height": 13}
    return launch("halo_convolution", (3, 2), (8, 8), (13, 21), inputs, truth)


def tiled_transpose():
    inputs = {"in": normal(37, 70), "width": 70, "height": 37}
    return launch("tiled_transpose", (3, 2), (32, 8), (70, 37), inputs, lambda _, x: x.T)


def tiled_nbody():
    def truth(_, bodies, softening):
        r = bodies[None, :, :3] - bodies[:, None, :3]
        return (r * (bodies[:, 3] * ((r * r).sum(2) + softening) ** -1.5)[..., None]).sum(1)

    inputs = {"bodies": normal(150, 4), "softening": 0.125, "n": 150}
    return launch("tiled_nbody", blocks(150, 64), 64, (150, 3), inputs, truth, 16 * 64)


def weighted_histogram():
    def truth(out, x, weights):
        return out.index_add(0, x.long(), weights * (1 - x.frac())).index_add(0, x.long() + 1, weights * x.frac())

    inputs = {"in": uniform(0, 15, 500), "weights": normal(500, seed=1), "n": 500}
    return launch("weighted_histogram", 3, 64, 16, inputs, truth)


def tiled_attention():
    def truth(_, q, k, v, scale):
        return (scale * q @ k.T).softmax(1) @ v

    inputs = {"q": normal(41, 8), "k": normal(41, 8, seed=1), "v": normal(41, 8, seed=2), "scale": 0.375, "n": 41}
    return launch("tiled_attention", 2, 32, (41, 8), inputs, truth)


@pytest.mark.parametrize(
    "case",
    [
        tree_reduction,
        volatile_reduction,
        online_softmax,
        online_softmax_with_idle_lanes,
        doubling_scan,
        tree_scan,
        halo_convolution,
        tiled_transpose,
        tiled_nbody,
        weighted_histogram,
        tiled_attention,
    ],
)
def test_gradient(case, device):
    case().check(device)

"""Launches of the field kernels, and each one's meaning as a PyTorch function. Tensors go to the default device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, rand, randn, zeros


@dataclass(frozen=True)
class Case:
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    arguments: dict[str, Any]  # in the kernel's order; the output to differentiate is "y"
    wrt: str
    function: Callable[..., Tensor]  # from the arrays of `wrt` to "y"
    goal: float  # the most that the gradient may cost, over `against`
    against: str = "forward"  # or "peer": PyTorch's backward pass of `function`
    shared_mem: int = 0
    struct: str = ""  # the parameter whose members the arguments are, if any


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def ints(values: Tensor) -> Tensor:
    return values.to(torch.int32).contiguous()


def gelu_packed(full: bool) -> Case:
    x = randn(2**27 if full else 2600).bfloat16()
    arguments = dict(y=x * 0, x=x, n=x.numel())
    return Case(blocks(x.numel(), 4096), 512, arguments, "x", lambda x: F.gelu(x, approximate="tanh"), 1.15, "peer")


def masked_softmax(full: bool) -> Case:
    rows, cols = (131072, 1024) if full else (9, 200)
    x, hidden = (4 * randn(rows, cols)).round().half(), rand(cols) < 0.1
    arguments = dict(y=x * 0, x=x, hidden=hidden.byte(), scale=0.5, rows=rows, cols=cols)
    return Case(blocks(rows, 4), (32, 4), arguments, "x", lambda x: (x / 2).masked_fill(hidden, -1e4).softmax(1), 1.75)


def online_softmax(full: bool) -> Case:
    heads, T = (96, 1024) if full else (2, 148)
    x, future = randn(heads, T, T), torch.ones(T, T, dtype=torch.bool).triu(1)
    arguments = dict(y=x * 0, x=x, rows=heads * T, T=T)
    return Case(blocks(heads * T, 8), 256, arguments, "x", lambda x: x.masked_fill(future, -1e30).softmax(2), 2.25)


def welford_norm(full: bool) -> Case:
    rows, cols = (32768, 4096) if full else (5, 600)
    x, w, b = randn(rows, cols).half(), randn(cols).half(), randn(cols).half()
    arguments = dict(y=x * 0, mean=zeros(rows), scale=zeros(rows), x=x, w=w, b=b, rows=rows, cols=cols)
    return Case(rows // 2, (32, 4), arguments, "x w b", lambda x, w, b: F.layer_norm(x, (cols,), w, b), 1, "peer")


def causal_conv(full: bool) -> Case:
    def function(x: Tensor, w: Tensor) -> Tensor:
        return F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=channels))

    batch, channels, length = (8, 4096, 4096) if full else (2, 3, 1304)
    x = randn(batch, channels, length).bfloat16()
    arguments = dict(y=x * 0, x=x, w=randn(channels, 4), channels=channels, length=length)
    return Case((batch, channels), 128, arguments, "x w", function, 2.25, struct="p")


def matrix_state(full: bool) -> Case:
    def function(q: Tensor, k: Tensor, v: Tensor, decay: Tensor) -> Tensor:
        state, results = q.new_zeros(batch, heads, 64, 64), []
        for t in range(T):
            state = state * (-decay[:, t].exp()).exp()[..., None] + k[:, t, :, :, None] * v[:, t, :, None]
            results.append((q[:, t, :, :, None] * state).sum(2))
        return torch.stack(results, 1)

    batch, T, heads = (8, 2048, 32) if full else (1, 37, 2)
    q, k, v, decay = (randn(batch, T, heads, 64) for _ in range(4))
    arguments = dict(y=q * 0, q=q, k=k, v=v, decay=decay - 2, T=T, heads=heads)
    return Case(batch * heads, 64, arguments, "q k v decay", function, 8)


def selective_scan(full: bool) -> Case:
    def function(u: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor) -> Tensor:
        state, results = u.new_zeros(batch, channels, 8), []
        for t in range(L):
            state = state * (dt[..., t, None] * A).exp() + (dt[..., t] * u[..., t])[..., None] * B[:, None, :, t]
            results.append((state * C[:, None, :, t]).sum(2))
        return torch.stack(results, 2)

    batch, channels, L = (8, 1024, 2048) if full else (2, 3, 600)
    u, A, B, C = randn(batch, channels, L), -rand(channels, 8), randn(batch, 8, L), randn(batch, 8, L)
    arguments = dict(y=u * 0, u=u, dt=rand(u.shape) / 10, A=A, B=B, C=C, channels=channels, L=L)
    return Case((batch, channels), 128, arguments, "u dt A B C", function, 4)


def gemm_blocked(full: bool) -> Case:
    M, N, K = (8192, 2048, 1024) if full else (256, 128, 48)
    arguments = dict(y=zeros(M, N), x=randn(M, K), w=randn(N, K) / K**0.5, b=randn(N), N=N, K=K)
    return Case((N // 128, M // 128), 256, arguments, "x w b", lambda x, w, b: F.linear(x, w, b).tanh(), 1.5, "peer")


def conv_strided(full: bool) -> Case:
    def function(x: Tensor, w: Tensor) -> Tensor:
        filters = w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return F.conv2d(x.permute(0, 3, 1, 2), filters, stride=2, padding=1).permute(0, 2, 3, 1)

    N, H, C, K = (64, 56, 64, 128) if full else (2, 9, 5, 32)
    OH = (H + 1) // 2
    sizes = dict(H=H, W=H, C=C, K=K, R=3, stride=2, pad=1, OH=OH, OW=OH)
    arguments = dict(y=zeros(N, OH, OH, K), x=randn(N, H, H, C), w=randn(3, 3, C, K), **sizes)
    return Case((blocks(OH, 2), OH, N), (K, 2), arguments, "x w", function, 2, "peer")


def flash_attention(full: bool) -> Case:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    heads, T = (96, 1024) if full else (2, 96)
    q, k, v = (randn(1, heads, T, 64) for _ in range(3))
    arguments = dict(y=q * 0, q=q, k=k, v=v, T=T, scale=0.125)
    return Case((T // 32, heads), 128, arguments, "q k v", function, 3, "peer", shared_mem=4 * 32 * (3 * 65 + 33))


def wmma_gemm(full: bool) -> Case:
    M, N, K = (8192, 4096, 4096) if full else (128, 64, 96)
    arguments = dict(y=zeros(M, N), x=randn(M, K).half(), w=randn(K, N).half(), N=N, K=K)
    return Case((N // 64, M // 64), 128, arguments, "x w", torch.mm, 2.5)


def ssim_window(full: bool) -> Case:
    def function(a: Tensor, b: Tensor) -> Tensor:
        taps = torch.tensor([1, 8, 36, 109, 213, 266, 213, 109, 36, 8, 1]).div(1000).to(a.dtype)
        window = (taps[:, None] * taps)[None, None]
        ma, mb, aa, bb, ab = (F.conv2d(v[:, None], window, padding=5)[:, 0] for v in (a, b, a * a, b * b, a * b))
        cross, squares = ma * mb, ma * ma + mb * mb
        return (2 * cross + 1e-4) * (2 * (ab - cross) + 9e-4) / ((squares + 1e-4) * (aa + bb - squares + 9e-4))

    planes, H, W = (15, 1080, 1920) if full else (2, 21, 35)
    arguments = dict(y=zeros(planes, H, W), a=rand(planes, H, W), b=rand(planes, H, W), H=H, W=W)
    return Case((blocks(W, 16), blocks(H, 16), planes), (16, 16), arguments, "a b", function, 3)


def correlation(full: bool) -> Case:
    def function(a: Tensor, b: Tensor) -> Tensor:
        padded, image = F.pad(b, (0, 0, 3, 3, 3, 3)), torch.arange(N)[:, None, None]
        patches = (padded[image, rows + tap // 7, columns + tap % 7] for tap in range(49))
        return torch.stack([(a * patch).sum(3).flatten() for patch in patches])

    N, H, W, C = (8, 64, 128, 128) if full else (2, 4, 8, 64)
    rows = (torch.arange(H)[:, None] + torch.randint(-2, 3, (N, H, W))).clamp(0, H - 1)
    columns = (torch.arange(W) + torch.randint(-2, 3, (N, H, W))).clamp(0, W - 1)
    arrays = dict(a=randn(N, H, W, C), b=randn(N, H, W, C), target=ints(torch.stack([columns, rows], 3)))
    arguments = dict(y=zeros(49, N * H * W), **arrays, pixels=N * H * W, H=H, W=W, C=C)
    return Case(N * H * W // 32, 32, arguments, "a b", function, 3)


def chamfer(full: bool) -> Case:
    def function(a: Tensor, b: Tensor) -> Tensor:
        return (a[:, :, None] - b[:, None]).square().sum(3).amin(2)

    batch, n, m = (32, 8192, 8192) if full else (2, 70, 300)
    arrays = dict(y=zeros(batch, n), winner=ints(zeros(batch, n)), a=rand(batch, n, 3), b=rand(batch, m, 3))
    return Case((blocks(n, 256), batch), 256, dict(**arrays, n=n, m=m), "a b", function, 0.15)


def tile_splat(full: bool) -> Case:
    def function(centre: Tensor, shape: Tensor, colour: Tensor) -> Tensor:
        py, px = (each.flatten()[:, None] for each in torch.meshgrid(torch.arange(H), torch.arange(W), indexing="ij"))
        listed = ((px // 16 - home[:, 0]).abs() <= 1) & ((py // 16 - home[:, 1]).abs() <= 1)
        dx, dy, (a, b, c, opacity) = centre[:, 0] - px, centre[:, 1] - py, shape.T
        alpha = (opacity * (-0.5 * (a * dx * dx + c * dy * dy) - b * dx * dy).exp()).clamp(max=0.99)
        alpha = alpha * (listed & (alpha >= 1 / 255))
        left = F.pad((1 - alpha).cumprod(1)[:, :-1], (1, 0), value=1)
        return ((alpha * left * (left >= 1e-4)) @ colour).T.reshape(3, H, W)

    count, H, W = (600000, 1080, 1920) if full else (700, 20, 40)
    across, down = blocks(W, 16), blocks(H, 16)
    centre = rand(count, 2) * torch.tensor([W, H])
    centre[::10] = torch.tensor([W, H]) / 2 + min(H, 64) * (rand(len(centre[::10]), 2) - 0.5)
    home = (centre / 16).long()
    near = home[:, None] + torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
    valid = ((near >= 0) & (near < torch.tensor([across, down]))).all(2)
    tiles, order = (near[..., 1] * across + near[..., 0])[valid].sort(stable=True)
    shape = rand(count, 4) * torch.tensor([0.1, 0.02, 0.1, 0.8]) + torch.tensor([0.04, -0.01, 0.04, 0.1])
    arguments = dict(y=zeros(3, H, W), light=zeros(H, W), used=ints(zeros(H, W)), centre=centre, shape=shape)
    arguments |= dict(colour=rand(count, 3), list=ints(valid.nonzero()[order, 0]))
    arguments |= dict(list_start=ints(torch.searchsorted(tiles, torch.arange(across * down + 1))), H=H, W=W)
    return Case((across, down), (16, 16), arguments, "centre shape colour", function, 3)


def ray_composite(full: bool) -> Case:
    def function(density: Tensor, colour: Tensor) -> Tensor:
        y = density.new_zeros(count, 4)
        for pixel, first, length in rays.tolist():
            part = slice(first, first + length)
            alpha = 1 - (-density[part] * step[part]).exp()
            left = F.pad((1 - alpha).cumprod(0)[:-1], (1, 0), value=1)
            y[pixel] = (alpha * left * (left > 1e-4)) @ F.pad(colour[part], (0, 1), value=1)
        return y

    count = 2**18 if full else 40
    lengths = torch.randint(1, 128, (count,))
    rays, samples = (
        ints(torch.stack([torch.randperm(count), lengths.cumsum(0) - lengths, lengths], 1)),
        int(lengths.sum()),
    )
    step = rand(samples) / 10
    arguments = dict(
        y=zeros(count, 4), density=4 * rand(samples), colour=rand(samples, 3), step=step, rays=rays, count=count
    )
    return Case(blocks(count, 128), 128, arguments, "density colour", function, 1.5)


def frequency(full: bool) -> Case:
    def function(x: Tensor) -> Tensor:
        return torch.cat([x, *(wave(x * 2**octave) for octave in range(6) for wave in (torch.sin, torch.cos))], 1)

    points = 2**21 if full else 50
    arguments = dict(y=zeros(points, 39), x=rand(points, 3), points=points, D=3, width=39)
    return Case(blocks(points * 39, 128), 128, arguments, "x", function, 1.1)


def unsigned_stencil(full: bool) -> Case:
    def function(x: Tensor) -> Tensor:
        p = F.pad(x, (1, 1, 1, 1))
        return x + 0.1 * x * (p[1:-1, :-2] + p[1:-1, 2:] + p[:-2, 1:-1] + p[2:, 1:-1] - 4 * x)

    nx, ny = (6001, 4999) if full else (45, 19)
    arguments = dict(y=zeros(ny, nx), x=rand(ny, nx), nx=nx, ny=ny)
    return Case((blocks(nx, 32), blocks(ny, 8)), (32, 8), arguments, "x", function, 2)


def tiled_nbody(full: bool) -> Case:
    def function(bodies: Tensor) -> Tensor:
        d = bodies[None, :, :3] - bodies[:, None, :3]
        strength = bodies[:, 3] * (d.square().sum(2) + 1e-9) ** -1.5 * (1 - torch.eye(n))
        return (d * strength[..., None]).sum(1)

    n = 65000 if full else 300
    arguments = dict(y=zeros(n, 3), bodies=rand(n, 4) + 0.1, n=n)
    return Case(blocks(n, 256), 256, arguments, "bodies", function, 3, shared_mem=4096)


CASES = {
    case.__name__: case
    for case in (
        gelu_packed, masked_softmax, online_softmax, welford_norm, causal_conv, frequency, unsigned_stencil,
        ssim_window, correlation, tiled_nbody, chamfer, ray_composite, tile_splat, matrix_state, selective_scan,
        gemm_blocked, conv_strided, flash_attention, wmma_gemm,
    )
}  # fmt: skip

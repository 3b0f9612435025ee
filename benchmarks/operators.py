"""Times rg.ops and a user's own operator on a GPU, beside PyTorch eager, torch.compile and JAX.

    python benchmarks/operators.py [--no-peers] [TABLE ...]

It prints the tables of docs/operators.md. Each result is compared with PyTorch in float64 before it is timed.
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

import retrograde as rg

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

Shape = tuple[int, ...]
BATCHES, CALLS = 5, 30
PEERS = ("eager", "compiled", "JAX")

SHAPES: dict[str, tuple[Shape, Shape]] = {
    "same": ((1 << 26,), (1 << 26,)),
    "left scalar": ((), (1 << 26,)),
    "right scalar": ((1 << 26,), ()),
    "channel, batch 1": ((1, 256, 512, 512), (256, 1, 1)),
    "channel, batch N": ((64, 256, 64, 64), (256, 1, 1)),
    "per row": ((16384, 4096), (16384, 1)),
    "per column": ((16384, 4096), (4096,)),
    "3 channels last": ((16, 1024, 1024, 3), (3,)),
    "both broadcast": ((64, 1, 128, 64), (1, 128, 1, 64)),
    "outer": ((8192, 1), (1, 8192)),
}
AWKWARD_SHAPES: dict[str, tuple[Shape, Shape]] = {
    "odd length": (((1 << 26) - 3,), ()),
    "odd rows": ((16383, 4097), (16383, 1)),
    "odd columns": ((16383, 4097), (4097,)),
    "rows of 3": ((1 << 24, 3), (1 << 24, 1)),
    "rows of 64": ((1 << 20, 64), (1 << 20, 1)),
    "rows of 768": ((65536, 768), (65536, 1)),
    "4 rows": ((4, 1 << 24), (1 << 24,)),
    "55 x 55 pixels": ((64, 256, 55, 55), (256, 1, 1)),
    "7 x 7 pixels": ((512, 2048, 7, 7), (2048, 1, 1)),
    "middle axis": ((512, 512, 256), (512, 1, 256)),
    "odd outer": ((8191, 1), (1, 8193)),
}
USER_SOURCE = "template <class T> __device__ T normalise(T x, T mean, T deviation) { return (x - mean) / deviation; }"


class Gradient(NamedTuple):
    """One gradient, three ways. The first two take the seed and then the operands."""

    ours: Callable[..., Any]
    pytorch: Callable[..., Any]
    forward: Callable[..., Any]  # for JAX to differentiate


def pytorch_div_grad(dy: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return (dy / b).sum_to_size(a.shape), (-dy * ((a / b) / b)).sum_to_size(b.shape)


def pytorch_normalise_grad(dy: Any, x: Any, mean: Any, deviation: Any) -> tuple[Any, ...]:
    scaled = dy / deviation
    d_deviation = -scaled * ((x - mean) / deviation)
    return scaled.sum_to_size(x.shape), (-scaled).sum_to_size(mean.shape), d_deviation.sum_to_size(deviation.shape)


def microseconds(call: Callable[[], Any], wait: Callable[[Any], object] = lambda _: torch.cuda.synchronize()) -> float:
    """The median over batches of the wall-clock time of a call, the allocation of its results included."""
    wait(call())
    times = []
    for _ in range(BATCHES):
        start = time.perf_counter()
        for _ in range(CALLS - 1):
            call()
        wait(call())
        times.append((time.perf_counter() - start) / CALLS * 1e6)
    return statistics.median(times)


def copy_bandwidth() -> float:
    """Bytes read and written in a microsecond, by a copy of 1 GiB."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: target.copy_(source))


def uniform(shape: Shape, dtype: torch.dtype, low: float, high: float) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cuda").uniform_(low, high)


def verify(results: Sequence[torch.Tensor], reference: Callable[..., Any], arguments: Sequence[torch.Tensor]) -> None:
    wide = [argument.to(torch.complex128 if argument.is_complex() else torch.float64) for argument in arguments]
    for result, expected in zip(results, reference(*wide), strict=True):
        error = float(torch.linalg.vector_norm(result - expected) / torch.linalg.vector_norm(expected))
        if not error < max(2 * torch.finfo(result.dtype).eps, 1e-5):
            raise SystemExit(f"a result of shape {tuple(result.shape)} is wrong: relative error {error:.2g}")


def time_peers(pytorch: Callable[..., Any], in_jax: Callable[..., Any], arguments: Sequence[Any]) -> list[float]:
    import jax

    torch.compiler.reset()
    compiled, jitted = torch.compile(pytorch, dynamic=False), jax.jit(in_jax)
    arrays = [jax.dlpack.from_dlpack(argument) for argument in arguments]
    return [
        microseconds(lambda: pytorch(*arguments)),
        microseconds(lambda: compiled(*arguments)),
        microseconds(lambda: jitted(*arrays), jax.block_until_ready),
    ]


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |")


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def gradient_table(title: str, gradient: Gradient, cases: dict[str, Sequence[Shape]], peers: bool) -> None:
    def in_jax(seed: Any, *operands: Any) -> Any:
        import jax

        return jax.vjp(gradient.forward, *operands)[1](seed)

    for dtype in (torch.float32, torch.float16):
        bandwidth, ratios = copy_bandwidth(), []
        heading(f"{title}, {name_of(dtype)}", "Floor", "retrograde", "/ floor", *((*PEERS, "/ best peer") * peers))
        for name, shapes in cases.items():
            seed = uniform(torch.broadcast_shapes(*shapes), dtype, -1, 1)
            arguments = [seed, *(uniform(shape, dtype, 1, 2) for shape in shapes)]
            verify(gradient.ours(*arguments), gradient.pytorch, arguments)
            floor = (2 * sum(argument.nbytes for argument in arguments) - seed.nbytes) / bandwidth
            ours = microseconds(lambda arguments=arguments: gradient.ours(*arguments))
            others = time_peers(gradient.pytorch, in_jax, arguments) if peers else []
            ratios.append(ours / floor)
            row(name, floor, ours, f"{ours / floor:.2f}", *others, *([f"{ours / min(others):.2f}"] if peers else []))
        row("geometric mean", "", "", f"**{statistics.geometric_mean(ratios):.3f}**", *[""] * (4 * peers))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def div_grad_table(peers: bool) -> None:
    gradient_table("`div_grad`", Gradient(rg.ops.div_grad, pytorch_div_grad, lambda a, b: a / b), SHAPES, peers)


def awkward_table(peers: bool) -> None:
    gradient_table("`div_grad`", Gradient(rg.ops.div_grad, pytorch_div_grad, lambda a, b: a / b), AWKWARD_SHAPES, peers)


def user_table(peers: bool) -> None:
    operator = rg.elementwise(rg.compile(USER_SOURCE).normalise)
    gradient = Gradient(operator.pullback, pytorch_normalise_grad, lambda x, mean, deviation: (x - mean) / deviation)
    gradient_table("`normalise`", gradient, {name: (a, b, b) for name, (a, b) in SHAPES.items()}, peers)


def activation_cases() -> Iterator[tuple[str, torch.dtype]]:
    for name in ("sigmoid_backward", "tanh_backward", "logit_backward"):
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.complex64):
            if name != "logit_backward" or not dtype.is_complex:
                yield name, dtype


def activation_table(peers: bool) -> None:
    bandwidth = copy_bandwidth()
    heading("8192 x 8192", "Floor", "Contiguous", "/ floor", "eager", "One transposed", "/ floor", "eager")
    for name, dtype in activation_cases():
        ours, theirs = getattr(rg.ops, name), getattr(torch.ops.aten, name)
        g, y = (uniform((8192, 8192), dtype, 0.1, 0.9) for _ in range(2))
        floor, cells = 3 * g.nbytes / bandwidth, []
        for arguments in ((g, y), (g, y.T)):
            verify([ours(*arguments)], lambda *wide, theirs=theirs: [theirs(*wide)], arguments)
            times = [microseconds(lambda f=f, arguments=arguments: f(*arguments)) for f in (ours, theirs)]
            cells += [times[0], f"{times[0] / floor:.3f}", times[1]]
        row(f"`{name}`, {name_of(dtype)}", floor, *cells)


def tiny_table(peers: bool) -> None:
    g, y, column = (uniform(shape, torch.float32, 0.1, 0.9) for shape in ((8, 16), (8, 16), (16,)))
    calls = {
        "`div_grad`, (8, 16) / (8, 16)": (rg.ops.div_grad, pytorch_div_grad, (g, y, y)),
        "`div_grad`, (8, 16) / (16)": (rg.ops.div_grad, pytorch_div_grad, (g, y, column)),
        **{
            f"`{name}`": (getattr(rg.ops, name), getattr(torch.ops.aten, name), (g, y))
            for name in ("sigmoid_backward", "tanh_backward", "logit_backward")
        },
    }
    heading("A tiny call", "retrograde", "eager")
    for name, (*functions, arguments) in calls.items():
        repeats = [[microseconds(lambda f=f, a=arguments: f(*a)) for _ in range(21)] for f in functions]
        row(name, *map(statistics.median, repeats))


TABLES = {
    "div_grad": div_grad_table,
    "activations": activation_table,
    "tiny": tiny_table,
    "user": user_table,
    "awkward": awkward_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--no-peers", action="store_true", help="leave out the peers of the gradient tables")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no table is named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and PyTorch built for it")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, a copy at {copy_bandwidth() / 1e6:.2f} TB/s")
    for name in options.tables or TABLES:
        TABLES[name](not options.no_peers)


if __name__ == "__main__":
    main()

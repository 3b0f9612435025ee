"""Checks that the speed is general: kernels of other kinds, the workloads rewritten, and a very long loop.

    python benchmarks/other_kernels.py

Needs a GPU. Times are taken as in gradients.py. An error is the largest relative 2-norm against float64 PyTorch.
"""

import functools
import itertools
import sys
from pathlib import Path

import torch
from torch.nn import functional

import retrograde as rg
from retrograde.api.module import target_of

KERNELS = Path(__file__).parent / "others"


def wave(device, full):
    n = 384 if full else 11

    def function(now, before, speed, dt, _):
        laplacian = -7.5 * now
        for r, weight in ((1, 4 / 3), (2, -1 / 12)):
            laplacian = laplacian + weight * sum(now.roll(sign * r, axis) for sign in (1, -1) for axis in range(3))
        step = 2 * now - before + (speed * dt) ** 2 * laplacian
        return functional.pad(step[2:-2, 2:-2, 2:-2], [2] * 6)

    now, before, speed = torch.rand(3, n, n, n, device=device).unbind()
    inputs = {"now": now.clone(), "before": before.clone(), "speed": speed.clone(), "dt": 0.3, "n": n}
    return (-(-n // 32), -(-n // 4), -(-n // 2)), (32, 4, 2), ("next", (n, n, n)), inputs, function


def depthwise(device, full):
    batch, channels, height, width = (16, 64, 256, 256) if full else (2, 3, 9, 37)

    def function(image, filters, *_):
        return functional.conv2d(image, filters, padding=1, groups=channels)

    image, filters = torch.randn(batch, channels, height, width, device=device), torch.randn(channels, 1, 3, 3)
    inputs = {"in": image, "filters": filters.to(device), "channels": channels, "height": height, "width": width}
    return (-(-width // 32), -(-height // 8), batch * channels), (32, 8), ("out", image.shape), inputs, function


def cross_entropy(device, full):
    rows, classes = (65536, 1000) if full else (13, 70)

    def function(logits, labels, *_):
        return functional.cross_entropy(logits, labels.long(), reduction="none")

    labels = torch.randint(classes, (rows,), dtype=torch.int32, device=device)
    inputs = {"logits": torch.randn(rows, classes, device=device), "labels": labels, "rows": rows, "classes": classes}
    return -(-rows // 8), 256, ("loss", (rows,)), inputs, function


def particles(device, full):
    side, n = (2048, 1 << 23) if full else (12, 300)

    def function(position, mass, *_):
        base = (position - 0.5).long()
        f = position - base
        weights = 0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2
        grid = mass.new_zeros(side * side)
        for i in range(3):
            for j in range(3):
                cells = (base[:, 0] + i) * side + base[:, 1] + j
                grid = grid.index_add(0, cells, mass * weights[i][:, 0] * weights[j][:, 1])
        return grid

    position = 1 + (side - 3) * torch.rand(n, 2, device=device)
    inputs = {"position": position, "mass": torch.rand(n, device=device), "side": side, "n": n}
    return -(-n // 256), 256, ("grid", (side * side,)), inputs, function


def shallow_water(device, full):
    n = 4096 if full else 37

    def function(now, gravity, ratio, _):
        h, p, q = now
        pressure = 0.5 * gravity * h * h
        across, down = (
            torch.stack([p, p * p / h + pressure, p * q / h]),
            torch.stack([q, p * q / h, q * q / h + pressure]),
        )
        mean = sum(now.roll(shift, axis) for shift in (1, -1) for axis in (1, 2)) / 4
        return mean - ratio * (across.roll(-1, 2) - across.roll(1, 2) + down.roll(-1, 1) - down.roll(1, 1))

    inputs = {"now": 1 + torch.rand(3, n, n, device=device), "gravity": 9.8, "ratio": 0.05, "n": n}
    return (-(-n // 16), -(-n // 16)), (16, 16), ("next", (3, n, n)), inputs, function


def lennard_jones(device, full):
    """Atoms near the points of a periodic lattice. Each lists the 26 around it."""
    side = 128 if full else 6

    def function(position, neighbours, depth, radius, *_):
        sixth = (radius**2 / (position[neighbours.long()] - position).square().sum(2)) ** 3
        return 2 * depth * (sixth * sixth - sixth).sum(0)

    n, line = side**3, torch.arange(side, device=device)
    position = torch.cartesian_prod(line, line, line) + 0.2 * torch.rand(n, 3, device=device)
    numbers = torch.arange(n, dtype=torch.int32, device=device).view(side, side, side)
    shifts = [shift for shift in itertools.product((-1, 0, 1), repeat=3) if any(shift)]
    neighbours = torch.stack([numbers.roll(shift, (0, 1, 2)).flatten() for shift in shifts])
    inputs = {"position": position, "neighbours": neighbours, "depth": 0.5, "radius": 0.9, "count": len(shifts), "n": n}
    return -(-n // 128), 128, ("energy", (n,)), inputs, function


def sparse_product(device, full):
    """Rows of 16 to 111 entries, in random columns."""
    rows = 1 << 20 if full else 45
    lengths = torch.randint(16, 112, (rows,), device=device)
    entries = int(lengths.sum())

    def function(values, x, columns, *_):
        return x.new_zeros(rows).index_add(0, torch.repeat_interleave(lengths), values * x[columns.long()])

    inputs = {
        "values": torch.randn(entries, device=device),
        "x": torch.randn(rows, device=device),
        "columns": torch.randint(rows, (entries,), dtype=torch.int32, device=device),
        "row_start": functional.pad(lengths.cumsum(0), (1, 0)).int(),
        "rows": rows,
    }
    return -(-rows // 8), 256, ("y", (rows,)), inputs, function


def ray_march(device, full):
    steps, rays = (128, 1 << 19) if full else (75, 300)

    def function(density, colour, spacing, *_):
        depth = density * spacing
        return (((depth - depth.cumsum(0)).exp() * (1 - (-depth).exp()))[..., None] * colour).sum(0)

    density, colour = torch.rand(steps, rays, device=device), torch.rand(steps, rays, 3, device=device)
    inputs = {"density": density, "colour": colour, "spacing": 0.05, "steps": steps, "rays": rays}
    return -(-rays // 256), 256, ("pixel", (rays, 3)), inputs, function


def mixture(device, full):
    components, n = (64, 1 << 22) if full else (5, 300)

    def function(points, means, log_widths, log_weights, *_):
        distances = (points[:, None] - means).square().sum(2) * (-2 * log_widths).exp()
        return (log_weights - 2 * log_widths - 0.5 * distances).logsumexp(1)

    log_widths, log_weights = torch.rand(components, device=device), torch.randn(components, device=device)
    inputs = {"points": torch.randn(n, 2, device=device), "means": torch.randn(components, 2, device=device)}
    inputs |= {"log_widths": log_widths, "log_weights": log_weights, "components": components, "n": n}
    return -(-n // 256), 256, ("likelihood", (n,)), inputs, function


def rotary(device, full):
    shape = batch, length, heads, _, pairs = (16, 2048, 32, 2, 64) if full else (2, 7, 3, 2, 20)

    def function(features, frequencies, *_):
        angle, (first, second) = torch.arange(length, device=device)[:, None, None] * frequencies, features.unbind(3)
        return torch.stack([first * angle.cos() - second * angle.sin(), first * angle.sin() + second * angle.cos()], 3)

    frequencies = torch.rand(pairs, device=device) * 8 / length
    inputs = {"in": torch.randn(shape, device=device), "frequencies": frequencies, "heads": heads, "length": length}
    return batch * length, pairs, ("out", shape), inputs, function


TUNED_ON = (wave, depthwise, cross_entropy, particles, shallow_water, lennard_jones)
NOT_TUNED_ON = (sparse_product, ray_march, mixture, rotary)
OTHER_KINDS = {case.__name__: case for case in (*TUNED_ON, *NOT_TUNED_ON)}


def prepare(name, device, full):
    """The forward call, the gradient call, and a function that gives the gradient's error."""
    torch.manual_seed(0)
    grid, block, (output, shape), inputs, function = OTHER_KINDS[name](device, full)
    kernel, seed = rg.load(KERNELS / f"{name}.cu")[name], torch.randn(shape, device=device)
    call = (grid, block, torch.zeros(shape, device=device), *inputs.values())
    pullback = functools.partial(rg.gradient(kernel).pullback, *call, seeds={output: seed})

    def error():
        found = pullback()
        leaves = {key: torch.as_tensor(inputs[key], device=device).double().requires_grad_() for key in found}
        expected = torch.autograd.grad(function(*(inputs | leaves).values()), list(leaves.values()), seed.double())
        return max(((a - b).norm() / b.norm()).item() for a, b in zip(found.values(), expected, strict=True))

    return functools.partial(kernel.launch, *call), pullback, error


def rewritten(name, call, seeds):
    """The gradient call of a workload's twin, whose parameters have other names."""
    kernel = rg.load(KERNELS / f"{name}_refactored.cu")[name]
    renamed = dict(zip(target_of(kernel, name).parameter_names, seeds.values(), strict=False))
    return functools.partial(rg.gradient(kernel).pullback, *call, seeds=renamed)


def long_loop(device):
    """The gradient of a million steps, its launch and its seeds."""
    n, steps = 10**5, 10**6
    x, gradient = torch.rand(n, device=device), rg.gradient(rg.load(KERNELS / "long_loop.cu").long_loop)
    call = (-(-n // 256), 256, torch.empty_like(x), x, steps, n)
    return gradient, call, {"y": torch.ones_like(x)}


def main():
    from gradients import Workload, cases, milliseconds, scratch_bytes

    print(f"{torch.cuda.get_device_name()}; times in ms\n| kernel | forward | pullback | ratio | error |")
    for name in OTHER_KINDS:
        forward, pullback, error = prepare(name, "cuda", full=True)
        there, back = milliseconds(forward), milliseconds(pullback)
        print(f"| {name} | {there:.3f} | {back:.3f} | {back / there:.2f} | {error():.0e} |", flush=True)

    print("| workload | pullback | rewritten | ratio | difference |")
    for name in cases.WORKLOADS:
        workload = Workload(name, "full")
        original = workload.pullback(rg.gradient(workload.kernel, workload.names))
        other = rewritten(name, workload.call, workload.seeds)
        before, after = milliseconds(original), milliseconds(other)
        apart = max(
            ((a - b).norm() / b.norm()).item() for a, b in zip(other().values(), original().values(), strict=True)
        )
        print(f"| {name} | {before:.3f} | {after:.3f} | {after / before:.2f} | {apart:.0e} |", flush=True)

    gradient, call, seeds = long_loop("cuda")
    # Each step is near float32's rounding, so expect 2e-2. In double the gradient is within 1e-5 of the limit.
    found, exact = gradient.pullback(*call, seeds=seeds)["x"], 1 / (1 + call[3]) ** 2
    error = (found - exact).norm() / exact.norm()
    print(
        f"long loop: {scratch_bytes(gradient, call) / 1e6:.0f} MB of scratch; {error:.0e} from the limit 1 / (1 + x)²"
    )


if __name__ == "__main__":
    sys.exit(main())

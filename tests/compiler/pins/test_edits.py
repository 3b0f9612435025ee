"""A natural edit of a benchmark keeps the schedule of its original, and its gradient stays right."""

import pytest
import torch
from harness import gradient, normal, schedule_of
from workloads import cases

import retrograde as rg
from retrograde.plan.target import Target

from .h100 import h100

FIRST = "int i = blockIdx.x * blockDim.x + threadIdx.x;\n  if (i >= n) return;"
STRIDE = "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {"
THREADS = "int tx = threadIdx.x, ty = threadIdx.y;"
CHANNELS = "  for (int c = 0; c < channels; ++c) {"
STORES = "acc[3 * i] = ax;\n  acc[3 * i + 1] = ay;\n  acc[3 * i + 2] = az;"
BODIES = "  for (int j = 0; j < n; ++j) {"

# The workload, its block if that changes, and what is replaced in its source, in pairs.
EDITS = {
    "a 1-D block": ("matmul", 256, THREADS, "int tx = threadIdx.x % TILE, ty = threadIdx.x / TILE;"),
    "a 1-D block, by bits": ("matmul", 256, THREADS, "unsigned tx = threadIdx.x & 15, ty = threadIdx.x >> 4;"),
    "a 1-D block, by columns": ("matmul", 256, THREADS, "int t = threadIdx.x, ty = t % TILE, tx = t / TILE;"),
    "a 1-D block, by a difference": ("matmul", 256, THREADS, "int t = threadIdx.x, ty = t / TILE, tx = t - TILE * ty;"),
    "a loop over the channels before": (
        "bilinear",
        None,
        CHANNELS,
        "  float mean = 0;\n  for (int c = 0; c < channels; ++c) mean += image[top + c] / channels;\n" + CHANNELS,
        "+ lower * fy;",
        "+ lower * fy * mean;",
    ),
    "a loop that changes the output": (
        "bilinear",
        None,
        "lower * fy;\n  }",
        "lower * fy;\n  }\n  for (int c = 0; c < channels; ++c) out[i * channels + c] *= 1 + fx;",
    ),
    "a loop that clears the output": (
        "bilinear",
        None,
        CHANNELS,
        "  for (int c = 0; c < channels; ++c) out[i * channels + c] = 0;\n" + CHANNELS,
        "c] = upper",
        "c] += upper",
    ),
    "a short loop before": (
        "bilinear",
        None,
        "  int x0",
        "  for (int k = 0; k < 3; ++k) x += 0.01f * sinf(y + k);\n  int x0",
    ),
    "a grid-stride loop over points": ("bilinear", None, FIRST, STRIDE, "lower * fy;\n  }", "lower * fy;\n  }}"),
    "blocks of 96": ("nbody", 96),
    "a loop that stores": (
        "nbody",
        None,
        STORES,
        "float a[3] = {ax, ay, az};\n  for (int k = 0; k < 3; ++k) acc[3 * i + k] = a[k];",
    ),
    "a second loop over the bodies": (
        "nbody",
        None,
        STORES,
        "for (int j = 0; j < n; ++j) ax += mass[j] * rsqrtf((pos[3 * j] - x) * (pos[3 * j] - x) + 1);\n" + STORES,
    ),
    "a short loop that damps": (
        "nbody",
        None,
        STORES,
        "for (int k = 1; k < 9; ++k) ax -= x / k, ay *= 0.9f;\n" + STORES,
    ),
    "a loop over coordinates": (
        "nbody",
        None,
        BODIES,
        "  float r = 0;\n  for (int k = 0; k < 3; ++k) r += pos[3 * i + k] * pos[3 * i + k];\n" + BODIES,
        "= az;",
        "= az + r;",
    ),
    "a grid-stride loop over bodies": ("nbody", None, FIRST, STRIDE, "= az;", "= az;\n}"),
}
# What decides the speed of each.
SHAPING = {"gather", "refilled", "split over lanes", "split over blocks", "coarsen", "warp reduction", "checkpoint"}


def edited(name, size, block, *pairs):
    case = cases.load(name, size, "meta" if size == "full" else "cpu")
    source = case.source
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    grid = -(-case.inputs["n"] // block) if name == "nbody" and block else case.grid
    arguments = {key: torch.zeros(shape) for key, shape in case.outputs.items()} | case.inputs
    return source, ", ".join([*case.outputs, *case.wrt]), grid, block or case.block, arguments


def shape_at_full_size(name, *edit):
    with torch.device("meta"):
        source, names, grid, block, arguments = edited(name, "full", *edit)
    with h100():
        schedule = schedule_of(rg.gradient(rg.compile(source)[name], names), grid, block, *arguments.values())
    amounts = ("count", "lanes", "run", "scope")
    steps = [step for step in schedule.steps if step.name in SHAPING]
    gathered = {step.subject for step in steps if step.name == "gather"}
    return gathered, {(step.name, *(value for key, value in step.factors if key in amounts)) for step in steps}


@pytest.mark.parametrize("edit", EDITS)
def test_the_schedule_is_kept(edit):
    name = EDITS[edit][0]
    assert shape_at_full_size(*EDITS[edit]) == shape_at_full_size(name, None)


@pytest.mark.parametrize("edit", EDITS)
def test_the_gradient_is_right(edit, device):
    """Against central differences of the same source in double, along a random direction for each input."""
    name, *rest = EDITS[edit]
    source, names, grid, block, arguments = edited(name, "small", *rest)
    kernel, (output, *inputs) = (
        rg.compile(source.replace("float", "double").replace("f(", "("))[name],
        names.split(", "),
    )
    given = {key: torch.as_tensor(v).double() if key in (output, *inputs) else v for key, v in arguments.items()}
    seed = normal(*given[output].shape).double()

    def loss(key, change):
        values = given | {key: given[key] + change, output: given[output].clone()}
        kernel.launch(grid, block, *values.values())
        return float((values[output] * seed).sum())

    on_device = [value.to(device) if torch.is_tensor(value) else value for value in given.values()]
    for target in Target(1, 1), Target(1, 512), Target():
        grad = gradient(kernel, names, device, target=target)
        found = grad.pullback(grid, block, *on_device, seeds={output: seed.to(device)})
        for key in inputs:
            direction = normal(*given[key].shape, seed=1).double()
            slope = (loss(key, 1e-8 * direction) - loss(key, -1e-8 * direction)) / 2e-8
            assert float((found[key].cpu() * direction).sum()) == pytest.approx(slope, rel=1e-5), (key, target)

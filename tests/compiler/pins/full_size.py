"""The `pullback` call that each benchmark times, with tensors that have its full sizes and no memory."""

from functools import partial
from pathlib import Path

import other_kernels
import torch
from field import cases as field
from workloads import cases as workloads

import retrograde as rg

SIZED_BY_DATA = {"splat", "sparse_product", "tile_splat", "ray_composite"}


class _LargeOnMeta(torch.overrides.TorchFunctionMode):
    """Keeps the small tensors real, whose values give the sizes of the large ones."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.rand, torch.randn, torch.randint, torch.zeros):
            without_memory = function(*args, **(kwargs or {}) | {"device": "meta"})
            if without_memory.numel() > 1 << 22:
                return without_memory
        return function(*args, **kwargs or {})


def _workload(name, device):
    case = workloads.load(name, "full", device)
    outputs, seeds = ({key: torch.empty(shape, device="meta") for key, shape in case.outputs.items()} for _ in "12")
    gradient = rg.gradient(rg.compile(case.source)[name], [*case.outputs, *case.wrt])
    return partial(gradient.pullback, case.grid, case.block, *outputs.values(), *case.inputs.values(), seeds=seeds)


def _refactored(name, device):
    original = _workload(name, device)
    return other_kernels.rewritten(name, original.args, original.keywords["seeds"])


def _other(name, device):
    if name == "long_loop":
        gradient, call, seeds = other_kernels.long_loop(device)
        return partial(gradient.pullback, *call, seeds=seeds)
    return other_kernels.prepare(name, device, full=True)[1]


def _field(name, device):
    case = field.CASES[name](full=True)
    kernel, seeds = rg.load(Path(field.__file__).with_name(f"{name}.cu"))[name], {"y": case.arguments["y"].clone()}
    if case.struct:
        names, arguments, seeds = [case.struct], [case.arguments], {case.struct: seeds}
    else:
        names, arguments = ["y", *case.wrt.split()], case.arguments.values()
    pullback = rg.gradient(kernel, names).pullback
    return partial(pullback, case.grid, case.block, *arguments, seeds=seeds, shared_mem=case.shared_mem)


_SUITES = {
    "workloads": (_workload, workloads.WORKLOADS),
    "refactored": (_refactored, workloads.WORKLOADS),
    "others": (_other, [*other_kernels.OTHER_KINDS, "long_loop"]),
    "field": (_field, field.CASES),
}
BENCHMARKS = [f"{suite}/{name}" for suite, (_, names) in _SUITES.items() for name in names]


def pullback_of(benchmark):
    """A `functools.partial` of a gradient's `pullback`."""
    suite, name = benchmark.split("/")
    prepare = _SUITES[suite][0]
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if name in SIZED_BY_DATA:
            with _LargeOnMeta():
                return prepare(name, "cpu")
        with torch.device("meta"):
            return prepare(name, "meta")

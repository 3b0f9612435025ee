"""The benchmark kernels' headers, against float64 PyTorch."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from workloads import cases

import retrograde as rg
from retrograde.api.gradient import Gradient
from retrograde.cli import main

from .library import Library


def listed(extents):
    return ",".join(map(str, extents))


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_workload(name, nvcc, tmp_path):
    case = cases.load(name, "small")
    common = [Path(cases.__file__).with_name(f"{name}.cu"), name, "--wrt", listed([*case.outputs, *case.wrt])]
    integers = [f"{key}={value}" for key, value in case.inputs.items() if isinstance(value, int)]
    hints = ["--grid", listed(case.grid), "--block", listed(case.block), "--with", *integers]
    seeds = case.cotangents()
    _, expected = case.oracle(seeds)
    gradients = {"told": [*common, *hints], "guessed": common}

    with Library(nvcc, tmp_path, gradients) as library:
        for namespace, together in itertools.product(gradients, (False, True)):
            values = {key: np.zeros(shape, "f") for key, shape in case.outputs.items()}
            values |= {key: value.numpy() for key, value in case.inputs.items() if torch.is_tensor(value)}
            values |= {f"d_{key}": seed.numpy() for key, seed in seeds.items()}
            values |= {f"d_{key}": np.zeros(expected[key].numel(), "f") for key in case.inputs if key in case.wrt}
            pointers = library.put(*values.values()) if together else [library.put(v)[0] for v in values.values()]
            placed = dict(zip(values, pointers, strict=True))
            arguments = [placed.get(key, case.inputs.get(key)) for key in case.arguments]
            adjoints = [pointer for key, pointer in placed.items() if key.startswith("d_")]

            variant = library.execute(namespace, case.grid, case.block, *arguments, *adjoints)
            assert namespace == "guessed" or variant.endswith(("wide", "tuned"))
            for key, gradient in expected.items():
                truth = gradient.numpy().ravel()
                np.testing.assert_allclose(library.get(placed[f"d_{key}"]), truth, atol=1e-4 * abs(truth).max())


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_a_header_that_is_told_the_launch_has_python_s_kernels(name, capsys):
    case = cases.load(name, "small")
    values = {key: torch.zeros(shape) for key, shape in case.outputs.items()} | case.inputs
    names = [*case.outputs, *case.wrt]
    gradient = rg.gradient(rg.compile(case.source)[name], names)
    gradient = Gradient(gradient._target, gradient._names, gradient._options.without("window"))  # a header counts
    adjoints = [torch.zeros(np.shape(value)) for key, value in values.items() if key in names]
    gradient.execute_kernel(case.grid, case.block, *values.values(), *adjoints)
    ((loaded,),) = gradient._fixed.variants.loaded.values()

    numbers = [f"{key}={v.numel() if torch.is_tensor(v) else v}" for key, v in values.items()]
    hints = ["--grid", listed(case.grid), "--block", listed(case.block), "--with", *numbers]
    assert main(["emit", str(Path(cases.__file__).with_name(f"{name}.cu")), name, "--wrt", listed(names), *hints]) == 0
    header = capsys.readouterr().out
    for code in loaded.variant.program.kernels:
        assert code.text.partition('extern "C" ')[2].replace("rg_trips", "rg::trips") in header

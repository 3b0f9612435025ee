"""Each case in programs/ must have the values and slopes that the host's C++ compiler gives its untouched text."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import retrograde as rg

PROGRAMS = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("programs").glob("*.cu"))}
CASES = {program: re.findall(r"^CASE\((\w+)\)", text, re.MULTILINE) for program, text in PROGRAMS.items()}
POINT = np.array([0.73, 1.21])
STEP = 1e-6


def source(program, cases):
    calls = "".join(f"  out[{at}] = {case}(in[{2 * at}], in[{2 * at + 1}]);\n" for at, case in enumerate(cases))
    return (
        "#define CASE(name) __device__ double name(double x, double y)\n"
        f"#include <algorithm>\n{PROGRAMS[program]}\n"
        f'extern "C" __global__ void cases(double* out, const double* in) {{\n{calls}}}'
    )


@functools.cache
def expected(program):
    count = len(CASES[program])
    with tempfile.TemporaryDirectory() as folder:
        command = ["c++", "-std=c++17", "-w", "-D__device__=", "-D__global__=", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run(
            [*command, "-o", f"{folder}/cases.so"], input=source(program, CASES[program]), text=True, check=True
        )
        library = ctypes.CDLL(f"{folder}/cases.so")

    def values(point):
        out, inputs = np.zeros(count), np.tile(point, count)
        library.cases(ctypes.c_void_p(out.ctypes.data), ctypes.c_void_p(inputs.ctypes.data))
        return out

    slopes = [(values(POINT + step) - values(POINT - step)) / (2 * STEP) for step in STEP * np.eye(2)]
    return values(POINT), np.stack(slopes, axis=1)


@functools.cache
def computed(program, cases, device):
    kernel = rg.compile(source(program, cases)).cases
    out = torch.zeros(len(cases), dtype=torch.float64, device=device)
    inputs = torch.tensor(np.tile(POINT, len(cases)), device=device)
    slopes = rg.gradient(kernel).pullback(1, 1, out, inputs, seeds={"out": torch.ones_like(out)})["in"]
    kernel.launch(1, 1, out, inputs)
    return out.cpu().numpy(), slopes.cpu().numpy().reshape(-1, 2)


@pytest.mark.parametrize(("program", "case"), [(program, case) for program in CASES for case in CASES[program]])
def test_case_agrees_with_the_host_compiler(program, case, device):
    at = CASES[program].index(case)
    values, slopes = computed(program, tuple(CASES[program]), device)
    true_values, true_slopes = expected(program)
    assert values[at] == pytest.approx(true_values[at], rel=1e-12)
    assert slopes[at] == pytest.approx(true_slopes[at], rel=1e-6, abs=1e-6)

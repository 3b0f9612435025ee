"""That the emitted text is CUDA, and that nothing is compiled twice."""

import re
import subprocess
import sys

import pytest
import torch
from harness import LARGE, Launch, assert_near, normal, workload
from workloads import cases

import retrograde as rg
from retrograde.compiler import driver
from retrograde.compiler.codegen import host
from retrograde.plan.plan import KernelCode
from retrograde.runtime.cuda import nvrtc


@pytest.fixture
def programs(monkeypatch):
    """Each gradient that the test compiles."""
    compiled, compile_gradient = [], driver.compile_gradient

    def recording(*args, **options):
        variant = compile_gradient(*args, **options)
        compiled.append(variant.program)
        return variant

    monkeypatch.setattr(driver, "compile_gradient", recording)
    return compiled


def fresh_kernel(name, tag):
    """The comment makes it new to the cache."""
    return rg.compile(f"{cases.load(name, 'small').source}// {tag}")[name]


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_nvrtc_compiles_the_source_and_the_tuned_kernels(name, programs):
    pytest.importorskip("cuda.bindings")
    launch = workload(name)
    grad = rg.gradient(fresh_kernel(name, "for NVRTC"), launch.names)
    grad.explain(launch.grid, launch.block, *launch.on("cpu"))
    (tuned,) = programs
    assert "__global__" in grad.source and "#include" not in grad.source
    for architecture in (nvrtc.architectures()[0], "sm_90"):
        for code in (*tuned.kernels, KernelCode(name, grad.source, (), cooperative=False)):
            assert nvrtc.compile_cubin(code, architecture).startswith(b"\x7fELF")


def test_the_source_is_the_gradient_for_any_launch(device):
    """It is loaded back as a kernel of its own, and launched with a dimension that the forward does not use."""
    module = rg.compile("""
        __global__ void squares(float* y, const float* x, int n) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          if (i < n) y[i] = x[i] * x[0];
        }""")
    source = rg.gradient(module.squares).source
    x, seed = normal(2, 50).to(device)
    given = {"x": x, "n": 50, "d_y": seed.clone(), "d_x": torch.zeros_like(x)}
    backward = rg.compile(source).squares_backward
    backward.launch((2, 3), 32, *(given[name] for name in re.findall(r"(\w+)[,)]", repr(backward))))
    assert_near(given["d_x"], seed * x[0] + (torch.arange(50, device=device) == 0) * (seed @ x))
    assert not given["d_y"].any()


def test_the_source_of_a_gradient_that_is_zero_says_why_it_is_empty():
    kernel = rg.compile("__global__ void count(float* y, const float* x) { atomicAdd(y, int(*x)); }").count
    assert rg.gradient(kernel).source.endswith("// It needs no kernel.\n")


@pytest.mark.parametrize("name", ["black_scholes", "heat", "matmul"])
def test_a_new_size_is_no_new_compilation(name, programs, device):
    launch = workload(name)
    grad = rg.gradient(fresh_kernel(name, f"for sizes on {device}"), launch.names)
    for side in (41, 57, 63, 101, 203):
        count = side if name == "black_scholes" else side * side
        replace = {torch.Tensor: torch.ones(count, device=device), int: side}
        values = [replace.get(type(value), value) for value in launch.arguments.values()]
        values[: len(launch.seeds)] = [value.clone() for value in values[: len(launch.seeds)]]
        grid = tuple(cases.blocks(side, threads) for threads in launch.block)
        grad.pullback(grid, launch.block, *values, seeds=dict.fromkeys(launch.seeds, replace[torch.Tensor]))
    assert len(programs) == 1


def test_a_number_that_keeps_changing_stops_being_a_literal(programs, device):
    kernel = rg.compile("""__global__ void cycle(float* y, const float* x, int period) {
        y[threadIdx.x] = x[threadIdx.x % period] * x[threadIdx.x]; }""").cycle
    x, lanes = normal(64), torch.arange(64)
    launch = Launch(kernel, "y, x", 1, 64, {"y": normal(64, seed=1), "x": x, "period": 0})
    for period in range(2, 30):
        launch.arguments["period"] = period
        launch.expect(lambda a, period=period: {"y": a.x[lanes % period] * a.x}).check_pullback(device, **LARGE)
    assert 2 < len(programs) < 12


@pytest.mark.parametrize(
    ("real", "term", "truth", "written_out"),
    [
        ("double", "v * w", torch.mul, True),
        ("double", "sin(v * w) * exp(w) * atan(v + w)", lambda v, w: (v * w).sin() * w.exp() * (v + w).atan(), False),
        ("float", "tanhf(v * w) * tanhf(v + w)", lambda v, w: (v * w).tanh() * (v + w).tanh(), True),
        ("float", "sinf(v * w) * sinf(v + w)", lambda v, w: (v * w).sin() * (v + w).sin(), False),
    ],
)
def test_short_loops_are_written_out_unless_that_is_slow_to_compile(real, term, truth, written_out, programs, device):
    kernel = rg.compile(f"""
        __global__ void window({real}* y, const {real}* x) {{
          {real} v = x[threadIdx.x], sum = 0;
          for (int i = 0; i < 7; i++)
            for (int j = 0; j < 7; j++) {{ {real} w = x[threadIdx.x + 7 * i + j]; sum += {term}; }}
          y[threadIdx.x] = sum;
        }}  // on {device}""").window
    x, seed = (normal(count).to(device, getattr(torch, real)) for count in (80, 32))
    found = rg.gradient(kernel).pullback(1, 32, torch.zeros_like(seed), x, seeds={"y": seed})
    exact = x.double().requires_grad_()
    y = truth(exact[:32, None], exact.unfold(0, 49, 1)).sum(1)
    assert_near(found["x"], torch.autograd.grad(y, exact, seed.double())[0])
    assert any(re.search(r"for \(int i = ", code.text) for code in programs[0].kernels) != written_out


@pytest.mark.parametrize(("rows", "kept"), [(8, True), (128, False)])
def test_a_pragma_does_not_unroll_many_copies_of_a_checkpointed_loop(rows, kept, programs):
    kernel = rg.compile(f"""
        __global__ void iterate(double* y, const double* x, int n) {{
          double v = x[threadIdx.x];
          #pragma unroll
          for (int row = 0; row < {rows}; row++)
            for (int k = 0; k < n; k++) v = v * v + x[row];
          y[threadIdx.x] = v;
        }}""").iterate
    rg.gradient(kernel).explain(1, 32, torch.zeros(32).double(), torch.zeros(rows + 32).double(), 1000)
    text = "".join(code.text for code in programs[0].kernels)
    assert bool(re.search(rf"#pragma unroll\n *for \(int row = {rows - 1}; ", text)) == kept


@pytest.mark.parametrize(("rows", "kept"), [(8, True), (40, False), (255, False)])
def test_a_pragma_does_not_unroll_hundreds_of_sines(rows, kept, monkeypatch, device):
    texts, write = [], host._PlanWriter.plan

    def recording(*args, **options):
        program = write(*args, **options)
        texts.append("".join(code.text for code in program.kernels))
        return program

    monkeypatch.setattr(host._PlanWriter, "plan", recording)
    kernel = rg.compile(f"""
        __global__ void waves(float* y, const float* x) {{
          float v = x[threadIdx.x], sum = 0;
          #pragma unroll
          for (int row = 0; row < {rows}; row++)
            for (int k = 0; k < 5; k++) sum += sinf(v * (5 * row + k) / 1024);
          y[threadIdx.x] = sum;
        }}  // on {device}""").waves
    x, seed = normal(2, 32).to(device)
    y, dy, rates = torch.zeros_like(x), torch.zeros_like(x), torch.arange(5.0 * rows, device=device).double() / 1024
    slope = (rates * (x[:, None] * rates).cos()).sum(1)
    kernel.launch(1, 32, y, x)
    assert_near(y, (x[:, None] * rates).sin().sum(1))
    rg.differentiate(kernel, "y, x").execute_kernel(1, 32, y, x, dy, seed)
    assert_near(dy, slope * seed)
    assert_near(rg.gradient(kernel).pullback(1, 32, y, x, seeds={"y": seed})["x"], slope * seed)
    assert ["#pragma unroll\n" in text for text in texts] == [kept] * 3


def test_a_cache_hit_needs_no_clang_and_sees_a_changed_header(tmp_path):
    (tmp_path / "k.cu").write_text('#include "factor.h"\n__global__ void k(float* y, float* x) { *y = FACTOR * *x; }')
    script = """if True:
        import sys, numpy as np, retrograde as rg
        y, x = np.ones((2, 1), np.float32)
        found = rg.gradient(rg.load("k.cu").k).pullback(1, 1, y, x, seeds={"y": x})
        print(found["x"][0], "clang" in sys.modules or "retrograde.compiler" in sys.modules)"""

    def run():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()

    (tmp_path / "factor.h").write_text("#define FACTOR 2")
    assert [run(), run()] == [["2.0", "True"], ["2.0", "False"]]
    (tmp_path / "factor.h").write_text("#define FACTOR 3")
    assert run() == ["3.0", "True"]

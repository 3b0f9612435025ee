"""No name in the source can break the generated code. The names to try come from that code and from the compilers."""

import keyword
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import retrograde as rg
from retrograde.cli import main
from retrograde.compiler.codegen.names import Names
from retrograde.runtime.cpu.cxx import compiler
from retrograde.runtime.device import INCLUDE

STAND_IN = Path(__file__).parents[1] / "aot/stand_in"
KEYWORDS = "thread_local static_cast co_await char8_t and_eq typeof const_cast static_assert wchar_t register"
OTHERS = f"{KEYWORDS} errno NAN M_PI M_PI_2 EOF linux memcpy expf float4 kernel kernel_0 reach_0 _ 2 λ θ"

# `NAMES` declares the names as parameters, and `SUM` adds them.
KERNEL = """
    __global__ void k(float* y, const float* x, NAMES, float4 last) {
      extern __shared__ float tile[];
      int t = threadIdx.x;
      tile[t] = __expf(x[t * t % 4]);
      __syncthreads();
      for (int i = t; i < 4; i += blockDim.x) atomicAdd(y + i, (SUM) * __logf(tile[i]) * last.x);
    }"""
HOST_FUNCTION = """
    __global__ void scale(float* y, const float* x, float s) { y[threadIdx.x] = s * x[threadIdx.x * threadIdx.x % 4]; }
    void k(float* y, const float* x, NAMES) { scale<<<1, 4>>>(y, x, SUM); }"""


def with_names(source, names):
    return source.replace("NAMES", ", ".join(f"float {name}" for name in names)).replace("SUM", " + ".join(names))


def spellings(text):
    """Valid names that become the words of `text` once their underscores are gone."""
    code = re.sub(r'"(?:\\.|[^"\\\n])*"', "", text)
    return sorted({f"_{word.strip('_')}_" for word in re.findall(r"\w+", f"{code} {OTHERS}")})


def emitted(source, folder):
    (folder / "source.cu").write_text(source)
    options = ["--wrt=y,x", "--grid=1", "--block=4", f"-o{folder}/grad.cuh"]
    assert main(["emit", str(folder / "source.cu"), "k", *options]) == 0
    return (folder / "grad.cuh").read_text()


def test_the_words_of_a_gradient_and_of_its_python(device):
    plain = rg.gradient(rg.compile(with_names(KERNEL, ["s"])).k, "y, x").source
    names = spellings(f"{plain} {' '.join(keyword.kwlist)}")
    kernel = rg.compile(with_names(KERNEL, names)).k
    y, x = torch.zeros(4, device=device), torch.ones(4, device=device)
    arguments = y, x, *[1.0] * len(names), (1, 0, 0, 0)
    found = rg.gradient(kernel, "y, x").pullback(1, 4, *arguments, seeds={"y": x}, shared_mem=16)
    kernel.launch(1, 4, *arguments, shared_mem=16)
    assert y.tolist() == pytest.approx([len(names)] * 4, 1e-5)
    assert found["x"].tolist() == pytest.approx([2 * len(names), 2 * len(names), 0, 0], 1e-5)


def test_the_words_of_a_host_function(tmp_path):
    header = emitted(with_names(HOST_FUNCTION, ["s"]), tmp_path)
    names = spellings(re.search(r"inline void record\(.*?\n}", header, re.DOTALL)[0])
    gradient = rg.gradient(rg.compile(with_names(HOST_FUNCTION, names)).k, "y, x")
    y, x, d_y, d_x = np.array([[0] * 4, [1] * 4, [1] * 4, [0] * 4], np.float32)
    gradient.execute(y, x, *[1.0] * len(names), d_y, d_x)
    assert d_x.tolist() == [2 * len(names), 2 * len(names), 0, 0]


@pytest.mark.parametrize("source", [KERNEL, HOST_FUNCTION], ids=["kernel", "host function"])
def test_the_words_of_an_exported_header(source, tmp_path):
    header = emitted(with_names(source, ["s"]), tmp_path)
    emitted(with_names(source, spellings(header[header.index("\nnamespace k_grad") :])), tmp_path)
    check_syntax(tmp_path / "grad.cuh")


def check_syntax(header):
    """With the CPU's stand-in for CUDA, which is many times quicker than nvcc."""
    text = re.sub(r"<<<.*?>>>", "", header.read_text())
    options = ["-std=c++17", "-w", "-fsyntax-only", f"-I{STAND_IN}", f"-I{INCLUDE}"]
    command = [*compiler(), *options, "-include", "cuda_runtime.h", "-x", "c++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[:3000]


def test_arrays_whose_names_reduce_to_one_get_kernels_of_their_own(tmp_path):
    source = """
        #include <cuda_fp16.h>
        __global__ void k(half* y, const half* x, const half* x_) { y[threadIdx.x] = x[0] * x_[0]; }"""
    (tmp_path / "source.cu").write_text(source)
    assert main(["emit", str(tmp_path / "source.cu"), "k", "--grid=1", "--block=4", f"-o{tmp_path}/grad.cuh"]) == 0
    check_syntax(tmp_path / "grad.cuh")


def test_the_words_of_an_elementwise_operator(device):
    source = "__device__ float f(float even_divide_, float _result, float expf_) { return %s; }"
    operator = rg.elementwise(rg.compile(source % "even_divide_ / _result * __expf(expf_)").f)
    one = torch.ones(1, device=device)
    assert [each.item() for each in operator.pullback(one, 3 * one, one, 0 * one)] == pytest.approx([1, -3, 3])


@pytest.mark.parametrize("header", ["retrograde.cuh", "host_ad/program.h", "export/host_call.cuh"])
def test_no_name_is_a_macro(header, tmp_path):
    (source := tmp_path / "macros.cu").write_text(f'#include "{header}"\n')
    if header.startswith("export"):
        command = [shutil.which("nvcc") or pytest.skip("needs nvcc"), "-Xcompiler=-dM"]
    else:
        command = [*compiler(), "-dM", "-x", "c++"]
    text = subprocess.check_output([*command, "-E", f"-I{INCLUDE}", source], text=True)
    macros = set(re.findall(r"^#define (\w+)\s", text, re.MULTILINE))  # one with parameters needs a bracket to follow
    assert len(macros) > 100
    names = Names()
    assert [name for name in map(names.new, [*macros, *macros]) if name in macros] == []


def test_ordinary_names_stay_as_they_are():
    ordinary = ["x", "N", "Wq", "Input", "delta_t", "exp", "d_out", "near"]
    assert [*map(Names().new, ordinary)] == ordinary

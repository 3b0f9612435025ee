"""The macros that tell of the compiler and the target have the values that nvcc gives them."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import retrograde as rg
from retrograde.frontend.unit import Unit

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

MACROS = """
    __CUDACC_VER_MAJOR__ __CUDACC_VER_MINOR__ __CUDACC_VER_BUILD__ __NVCC__ __CUDACC__ __CUDACC_RTC__ CUDA_VERSION
    CUDART_VERSION __CUDACC_RELAXED_CONSTEXPR__ __GNUC__ __GNUC_MINOR__ __clang__ __clang_major__ __CUDA__ __NVPTX__
    __GLIBCXX__ _LIBCPP_VERSION __cplusplus __cpp_if_constexpr __cpp_lib_clamp __cpp_lib_hypot __cpp_lib_interpolate
    __cpp_lib_math_special_functions __cpp_lib_void_t __STDC_HOSTED__ CUB_VERSION
"""


def reporting(macros):
    lines = "".join(f"#ifdef {m}\ny[{at}] = {m};\n#else\ny[{at}] = -1;\n#endif\n" for at, m in enumerate(macros))
    return f"__global__ void k(long* y) {{\n{lines}}}\n"


def read_by_us(text, count):
    y = np.zeros(count, np.int64)
    rg.compile(text).k.launch(1, 1, y)
    return y.tolist()


@needs_nvcc
@pytest.mark.parametrize("headers", ["", "cuda.h algorithm type_traits limits tuple array cub/version.cuh"])
def test_versions_and_features_are_nvccs(headers):
    macros = MACROS.split()
    text = "".join(f"#include <{name}>\n" for name in headers.split()) + reporting(macros)
    real = subprocess.run(["nvcc", "-E", "-x", "cu", "-"], input=text, capture_output=True, text=True, check=True)
    values = re.findall(r"y\[\d+\] =([^;]*);", re.sub(r"(?m)^#.*", "", real.stdout.rpartition("void k(")[2]))
    expected = [eval(value.strip().rstrip("L")) for value in values]
    assert dict(zip(macros, read_by_us(text, len(macros)), strict=True)) == dict(zip(macros, expected, strict=True))


def test_the_library_still_works_once_clang_is_hidden():
    module = rg.compile("""
        #include <array>
        #include <limits>
        #include <tuple>
        #if defined(__clang__) || defined(_LIBCPP_VERSION) || __GNUC__ < 5
        #error
        #endif
        __device__ int f(int n) {
          auto [a, b] = std::make_tuple(n, std::array<int, 2>{1, std::numeric_limits<char>::digits});
          return a + b[1];
        }""")
    assert module.f(1) == 8


def test_another_nvcc_is_another_program(tmp_path, monkeypatch):
    text, found = reporting(["__CUDACC_VER_MAJOR__", "__clang__"]), []
    for major in 11, 12:
        (nvcc := tmp_path / f"nvcc{major}").write_text(f"#!/bin/sh\necho '#define __CUDACC_VER_MAJOR__ {major}'\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv("NVCC", str(nvcc))
        found.append(read_by_us(text, 2))
    monkeypatch.setenv("NVCC", str(tmp_path / "none"))
    assert [*found, read_by_us(text, 2)] == [[11, -1], [12, -1], [13, -1]]
    monkeypatch.setenv("NVCC", shutil.which("false"))
    with pytest.warns(UserWarning, match="read with the macros of CUDA 13.0"):
        assert read_by_us(text, 2) == [13, -1]


def test_pytorchs_version():
    import torch

    text = "#include <torch/extension.h>\n" + reporting(["TORCH_VERSION_MAJOR", "TORCH_VERSION_MINOR"])
    assert read_by_us(text, 2) == [int(part) for part in torch.__version__.split(".")[:2]]


def test_a_test_of_the_library_s_version_leaves_its_headers_whole():
    """GLM has such a test. The version is in libc++'s tags, and hiding it from the user once made them disagree."""
    source = """
        #include <algorithm>
        #include <array>
        #ifdef _LIBCPP_VERSION
        #endif
        std::array<float, 3> transform;"""
    assert not Unit(source, "k.cu", [], {}).device.parse.errors

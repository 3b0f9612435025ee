"""Calls of functions that are compiled elsewhere."""

import ctypes
import subprocess

import numpy as np
import pytest

import retrograde as rg
from retrograde.runtime.cpu.cxx import compiler

LIBRARY = """
struct Engine { double power; };
extern "C" { int rg_test_calls; }
namespace rg_test {
void open(Engine** made) { static Engine engine{3}; *made = &engine; }
void note(const char*, const double*, double) { ++rg_test_calls; }
void ramp(double* v, int n) { for (int i = 0; i < n; ++i) v[i] = i + 1; }
void scale(Engine* engine, double* v, int n) { for (int i = 0; i < n; ++i) v[i] *= engine->power; }
}"""
DECLARED = """
#include <ctime>
struct Engine;
extern "C" double significand(double);
namespace rg_test {
void open(Engine** made);
void note(const char* what, const double* v, double number);
void ramp(double* v, int n);
void scale(Engine* engine, double* v, int n);
void hidden(double** rows);
}
using namespace rg_test;
__global__ void multiply(double* y, const double* x) { y[threadIdx.x] *= x[threadIdx.x]; }
"""
PROGRAM = """
void f(double* y, const double* x) {
  Engine* engine;
  double* w;
  open(&engine), srand(time(NULL));
  cudaMalloc(&w, 16);
  for (int pass = 0; pass < 2; ++pass) note("start", x, x[0]);
  ramp(w, 2);
  multiply<<<1, 2>>>(w, x);
  multiply<<<1, 2>>>(w, x);
  scale(engine, w, 2);
  cudaMemcpy(y, w, 16, cudaMemcpyDefault);
}"""
RULE = """
namespace clad::custom_derivatives::rg_test {
void scale_pullback(Engine* engine, double* v, int n, Engine*, double* d_v, int*) { ::rg_test::scale(engine, d_v, n); }
}"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "library.so"
    subprocess.run([*compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", path], input=LIBRARY.encode(), check=True)
    return ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


def test_off_the_path_it_runs_and_on_it_a_custom_derivative_serves(library):
    calls, (x, y, d_y, d_x) = (
        ctypes.c_int.in_dll(library, "rg_test_calls"),
        np.array([[5.0, 7], [0, 0], [1, 1], [0, 0]]),
    )
    calls.value = 0
    rg.gradient(rg.compile(DECLARED + RULE + PROGRAM).f).execute(y, x, d_y, d_x)
    assert (y.tolist(), d_x.tolist(), calls.value) == ([75, 294], [30, 84], 2)


def test_on_the_path_it_is_refused_with_the_derivative_to_write(library):
    x, y, d_y, d_x = np.ones((4, 2))
    with pytest.raises(rg.SourceError, match="'scale' has no body here, and a named output depends on it") as caught:
        rg.gradient(rg.compile(DECLARED + PROGRAM).f).execute(y, x, d_y, d_x)
    assert caught.value.span.text.strip() == "scale(engine, w, 2);"
    assert "void scale_pullback(Engine* engine, double* v, int n, Engine* d_engine" in caught.value.advice
    assert d_x.tolist() == d_y.tolist() == [1, 1]


def test_a_function_of_the_c_library():
    source, d_x, d_k = (
        DECLARED + "double f(double x, double k) { return x * significand(k); }",
        np.zeros(1),
        np.zeros(1),
    )
    assert rg.gradient(rg.compile(source).f, "x").execute(2, 6, d_x) == 3 and d_x == 1.5
    with pytest.raises(rg.SourceError, match="significand_pullback"):
        rg.gradient(rg.compile(source).f).execute(2, 6, d_x, d_k)
    rule = """namespace clad::custom_derivatives {
      void significand_pullback(double k, double d_y, double* d_k) { *d_k += d_y * significand(k) / k; }
    }"""
    rg.gradient(rg.compile(source + rule).f, "k").execute(2, 6, d_k)
    assert d_k == 0.5


def test_pointers_that_the_run_cannot_see_are_refused():
    with pytest.raises(rg.SourceError, match="'hidden' is declared but has no body"):
        rg.compile(DECLARED + "void f(double* y) { hidden(&y); }").f(np.ones(1))

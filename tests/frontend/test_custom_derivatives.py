"""Each pullback here differs from the true derivative, so that a test cannot pass without it."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import retrograde as rg


def slopes(source, body, device="cpu"):
    """Of `y[0]` by `x = [2, 3, 5]`."""
    kernel = rg.compile(f"{source}\n__global__ void k(float* y, const float* x) {{ {body} }}").k
    x, y = torch.tensor([2.0, 3.0, 5.0], device=device), torch.zeros(1, device=device)
    return rg.gradient(kernel).pullback(1, 1, y, x, seeds={"y": y + 1})["x"].tolist()


@pytest.mark.parametrize("space", ["clad", "retrograde"])
def test_values_and_integers(space, device):
    source = f"""
        __device__ float f(float a, int n, float b) {{ return a * b * n; }}
        namespace {space}::custom_derivatives {{
        __device__ void f_pullback(float a, int n, float b, float d_y, float* d_a, int* d_n, float* d_b) {{
          *d_a += 10 * b * d_y, *d_b += n * a * d_y;
        }}
        }}"""
    assert slopes(source, "y[0] = 2 * f(x[0], 7, x[1]) + f(x[2], 1, x[2]);", device) == [60, 28, 55]


def test_pointers_and_references_of_a_void_function(device):
    source = """
        __device__ void f(const float* in, float& out, const float& by) { out = in[0] * in[1] * by; }
        namespace clad { namespace custom_derivatives {
        __device__ void f_pullback(const float* in, float& out, const float& by,
                                   float* d_in, float* d_out, float* d_by) {
          d_in[0] += 100 * in[1] * *d_out, d_in[1] -= *d_out, *d_by += by * *d_out, *d_out = 0;
        }
        }}"""
    assert slopes(source, "float r = x[0]; f(x, r, x[2]); y[0] = 2 * r;", device) == [600, -2, 10]


def test_structs_by_value_and_methods(device):
    source = """
        __device__ float2 turn(float2 v) { v.x = -v.x; return {v.y, v.x}; }
        struct Spring { float stiffness; __device__ float force(float x) const { return stiffness * x; } };
        namespace clad::custom_derivatives {
        __device__ void turn_pullback(float2 v, float2 d_y, float2* d_v) { d_v->x += v.x * d_y.y, d_v->y += 7 * d_y.x; }
        namespace class_functions {
        __device__ void force_pullback(const Spring* self, float x, float d_y, Spring* d_self, float* d_x) {
          d_self->stiffness += 11 * d_y, *d_x += self->stiffness * d_y;
        }
        }
        }"""
    body = "float2 t = turn({x[0], x[1]}); y[0] = t.x + Spring{x[2]}.force(t.y);"
    assert slopes(source, body, device) == [10, 7, 11]


def test_an_operator():
    source = """
        __device__ float2 operator*(float s, const float2& v) { return {s * v.x, s * v.y}; }
        namespace clad::custom_derivatives {
        __device__ void operator_star_pullback(float s, const float2& v, float2 d_y, float* d_s, float2* d_v) {
          *d_s += 9 * d_y.y, d_v->x += s * d_y.y;
        }
        }"""
    assert slopes(source, "y[0] = (x[0] * make_float2(x[1], x[2])).y;") == [9, 2, 0]


def test_templates_overloads_and_namespaces(device):
    source = """
        namespace ns {
        template <class T> __device__ T quantise(T v) { return floor(v); }
        template <int N> __device__ float times(float v) { return v; }
        __device__ float g(float v) { return v; }
        __device__ double g(double v) { return 4 * v; }
        }
        namespace clad::custom_derivatives::ns {
        template <class T> __device__ void quantise_pullback(T v, T d_y, T* d_v) { *d_v += sizeof(T) * d_y; }
        template <int N> __device__ void times_pullback(float v, float d_y, float* d_v) { *d_v += N * d_y; }
        __device__ void g_pullback(float v, float d_y, float* d_v) { *d_v += 30 * d_y; }
        }"""
    body = (
        "using namespace ns; y[0] = quantise(x[0]) + quantise(double(x[0])) + times<9>(x[1]) + g(x[2]) + g(x[2] * 1.0);"
    )
    assert slopes(source, body, device) == [12, 9, 34]


def test_it_overrides_a_built_in_rule_and_may_call_the_function(device):
    source = """
        namespace clad::custom_derivatives {
        __device__ void exp2f_pullback(float v, float d_y, float* d_v) { *d_v += exp2f(v) * d_y; }
        namespace std { __device__ void floor_pullback(double v, double d_y, double* d_v) { *d_v += d_y; } }
        }"""
    assert slopes(source, "y[0] = exp2f(x[0]) + std::exp2(x[1]) + floor(x[2] * 2.0);", device) == [4, 8, 2]


RECIPROCAL = """
    __device__ float reciprocal(float v) {
      float r;
      asm("{ .reg .f32 t<1>; rcp.rn.f32 t0, %1; mov.f32 %0, t0; }" : "=f"(r) : "f"(v));
      return r;
    }"""


def test_it_serves_inline_ptx(gpu):
    pullback = """namespace clad::custom_derivatives {
        __device__ void reciprocal_pullback(float v, float d_y, float* d_v) { *d_v -= d_y * reciprocal(v * v); } }"""
    assert slopes(RECIPROCAL + pullback, "y[0] = reciprocal(x[0]);", gpu) == [-0.25, 0, 0]


@pytest.mark.parametrize(
    "source",
    [RECIPROCAL, "__device__ float reciprocal(float v) { return __int_as_float(0x7ef311c7 - __float_as_int(v)); }"],
)
def test_a_body_with_no_derivative_shows_what_to_write(source):
    with pytest.raises(rg.SourceError, match=r"__device__ void reciprocal_pullback\(float v, float d_y, float\* d_v\)"):
        slopes(source, "y[0] = reciprocal(x[0]);")


@pytest.mark.parametrize(
    ("pullback", "cause"),
    [
        ("void f_pullback(float v, float d_y, float* d_v) {}", "must be __device__"),
        ("__device__ void f_pullback(float v, float* d_v) {}", "signature"),
        ("__device__ void f_pullback(float v, float d_y, float& d_v) {}", "signature"),
        ("__device__ void f_pullback(double v, double d_y, double* d_v) {}", "signature"),
        ("__device__ float f_pullback(float v, float d_y, float* d_v) { return 0; }", "signature"),
        ("template <class T> __device__ void f_pullback(T v, T* d_v) {}", "signature"),
        ("template <class T> void f_pullback(T v, T d_y, T* d_v) {}", "must be __device__"),
    ],
)
def test_a_wrong_pullback_shows_the_right_declaration(pullback, cause):
    source = f"__device__ float f(float v) {{ return v; }}\nnamespace clad::custom_derivatives {{\n{pullback}\n}}"
    with pytest.raises(rg.SourceError, match=cause) as caught:
        slopes(source, "y[0] = f(x[0]);")
    assert caught.value.span.line == 3
    assert "__device__ void f_pullback(float v, float d_y, float* d_v);" in str(caught.value)


@pytest.mark.parametrize(
    "pullback",
    [
        "__device__ void f_pullback(float v, float d_y, float* d_v) { *d_v += d_y * slope; }",
        "__device__ void f_pullback(real v, float d_y, float* d_v) {}",
        "__device__ void void f_pullback float v) {}",
    ],
)
def test_a_broken_pullback_is_never_passed_over(pullback):
    source = f"__device__ float f(float v) {{ return v; }}\nnamespace clad::custom_derivatives {{\n{pullback}\n}}"
    with pytest.raises(rg.SourceError) as caught:
        slopes(source, "y[0] = f(x[0]);")
    assert caught.value.span.line == 3


def test_a_host_function_takes_a_host_pullback():
    module = rg.compile("""
        double f(double v) { return v; }
        namespace clad::custom_derivatives {
        void f_pullback(double v, double d_y, double* d_v) { *d_v += 6 * d_y; }
        }""")
    slope = np.zeros(1)
    assert (rg.gradient(module.f).execute(2.0, slope), slope[0]) == (2, 6)


def tangent(source, body, device="cpu"):
    """Of `y[0]` at `x = [2, 3, 5]`, along `[1, 10, 100]`."""
    kernel = rg.compile(f"{source}\n__global__ void k(float* y, const float* x) {{ {body} }}").k
    x, y = torch.tensor([2.0, 3.0, 5.0], device=device), torch.zeros(2, 1, device=device)
    rg.differentiate(kernel, "y, x").execute_kernel(1, 1, y[0], x, y[1], x.new_tensor([1, 10, 100]))
    return y[:, 0].tolist()


@pytest.mark.parametrize(
    "pair",
    ["", "namespace clad { template <class T, class U> struct ValueAndPushforward { T value; U pushforward; }; }"],
)
def test_a_pushforward_of_scalars_serves_both_modes(pair, device):
    source = f"""{pair}
        template <class T> __device__ T f(T a, int n, const T& b) {{ return a * b * n; }}
        namespace clad::custom_derivatives {{
        template <class T>
        __device__ ValueAndPushforward<T, T> f_pushforward(T a, int n, const T& b, T d_a, int d_n, const T& d_b) {{
          return {{f(a, n, b), n * d_a + a * d_b + d_n}};
        }}
        }}"""
    assert tangent(source, "y[0] = f(x[0], 7, x[1]);", device) == [42, 27]
    assert slopes(source, "y[0] = f(x[0], 7, x[1]);", device) == [7, 2, 0]


def test_a_pushforward_with_pointers_and_references(device):
    source = """
        __device__ void f(const float* in, float2 by, float& out) { out = in[1] * by.y; }
        namespace clad::custom_derivatives {
        __device__ void f_pushforward(const float* in, float2 by, float& out,
                                      const float* d_in, float2 d_by, float& d_out) {
          f(in, by, out);
          d_out = 3 * d_in[1] + d_by.y;
        }
        }"""
    assert tangent(source, "f(x, {x[0], x[2]}, y[0]);", device) == [15, 130]


def test_a_wrong_pushforward_shows_the_right_declaration():
    source = """__device__ float f(float v) { return v; }
        namespace clad::custom_derivatives { __device__ float f_pushforward(float v, float d_v) { return d_v; } }"""
    with pytest.raises(rg.SourceError, match=r"ValueAndPushforward<float, float> f_pushforward\(float v, float d_v\)"):
        tangent(source, "y[0] = f(x[0]);")


def test_the_manuals_examples():
    manual = (Path(__file__).parents[2] / "docs" / "custom-derivatives.md").read_text()
    source = "".join(re.findall(r"```cuda\n(.*?)```", manual, re.DOTALL))
    body = "square(x, y[0]); y[0] += fast_rsqrt(x[1] + 1) + quantise(x[2] / 3);"
    assert slopes(source, body) == pytest.approx([4, -1 / 16, 1 / 3], rel=0.04)

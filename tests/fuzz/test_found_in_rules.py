"""Faults that were found in custom derivatives and in forward mode, against closed forms."""

import numpy as np
import pytest

import retrograde as rg
from fuzz.check import gradient_for
from fuzz.verdicts import Trial

X = np.linspace(0.25, 2, 64)


def kernel_of(body, function="", rules=""):
    return rg.compile(f"""
        {function}
        namespace clad::custom_derivatives {{ {rules} }}
        __global__ void kernel(const double* x, double* y) {{
          int i = blockIdx.x * 32 + threadIdx.x;
          {body}
        }}""").kernel


def pulled(kernel, **options):
    gradient = gradient_for(kernel, ["x", "y"], Trial("pullback", **options))
    return gradient.pullback(2, 32, X, np.zeros(64), seeds={"y": np.ones(64)})["x"]


def pushed(kernel):
    rg.differentiate(kernel).execute_kernel(2, 32, X, np.zeros(64), np.ones(64), tangent := np.zeros(64))
    return tangent


@pytest.mark.parametrize(
    ("update", "rule", "slope"), [("a = 3 * a + b", "*d_b += *d_a; *d_a *= 3", 4), ("a += b", "*d_b += *d_a", 2)]
)
@pytest.mark.parametrize("body", ["double own = x[i]; f(own, x[i]); y[i] = own;", "y[i] = x[i]; f(y[i], x[i]);"])
def test_an_update_of_a_value_that_was_just_stored_is_no_overwrite(body, update, rule, slope):
    function = f"__device__ void f(double& a, double b) {{ {update}; }}"
    rules = f"__device__ void f_pullback(double& a, double b, double* d_a, double* d_b) {{ {rule}; }}"
    np.testing.assert_array_equal(pulled(kernel_of(body, function, rules)), slope)


def test_rules_that_leave_a_reference_alone_pass_its_slope_straight_through():
    kernel = kernel_of(
        "double a = 3 * x[i]; int calls = 1; f(a, calls); y[i] = calls * a;",
        "__device__ void f(double& a, int& calls) { a = rint(a), calls++; }",
        """__device__ void f_pullback(double& a, int& calls, double*, int*) {}
        __device__ void f_pushforward(double& a, int& calls, double&, int&) { f(a, calls); }""",
    )
    np.testing.assert_array_equal([pulled(kernel), pushed(kernel)], 6)


@pytest.mark.parametrize("sum", ["*d_p + d * *p + d * *p", "fma(2 * d, *p, *d_p)", "3 * d * *p + (*d_p - d * *p)"])
def test_any_sum_into_an_adjoint_is_safe_among_threads(sum):
    kernel = kernel_of(
        "y[i] = f(x);",
        "__device__ double f(const double* p) { return *p * *p; }",
        f"__device__ void f_pullback(const double* p, double d, double* d_p) {{ *d_p = {sum}; }}",
    )
    assert pulled(kernel, checked=True)[0] == 64 * 2 * X[0]


def test_a_pullback_across_lanes_does_not_serve_forward_mode():
    kernel = kernel_of(
        "y[i] = f(x[i] * x[i]);",
        "__device__ double f(double a) { return __shfl_xor_sync(~0u, a, 1); }",
        "__device__ void f_pullback(double a, double d, double* d_a) { *d_a += f(d); }",
    )
    np.testing.assert_array_equal(pulled(kernel), 2 * X)
    with pytest.raises(rg.SourceError, match="forward mode needs a pushforward"):
        pushed(kernel)


def test_a_call_that_passes_on_another_calls_result():
    kernel = kernel_of(
        "double2 v = f(f(make_double2(x[i], x[i]))); y[i] = v.x * v.y;",
        "__device__ double2 f(double2 v) { return {v.y, v.x * v.x}; }",
        "__device__ void f_pullback(double2 v, double2 d, double2* d_v) { d_v->y += d.x, d_v->x += 2 * v.x * d.y; }",
    )
    np.testing.assert_allclose([pulled(kernel), pushed(kernel)], [4 * X**3] * 2, rtol=1e-14)


@pytest.mark.parametrize(
    ("value", "slope"),
    [
        ("sqrt(fmax(x[i] - 3, 0.0))", 0 * X),
        ("exp(-1 / fmax(x[i] - 3, 0.0))", 0 * X),
        ("1 / (1 + exp(4000 * x[i]))", 0 * X),
        ("power(x[i] - 3, 2)", 2 * (X - 3)),
    ],
)
def test_a_slope_that_is_not_finite_and_not_used_spoils_neither_mode(value, slope):
    kernel = kernel_of(
        f"y[i] = {value};",
        "__device__ double power(double a, double b) { return pow(a, b); }",
        """__device__ void power_pullback(double a, double b, double d, double* d_a, double* d_b) {
          *d_a += d * b * pow(a, b - 1), *d_b += d * pow(a, b) * log(a);
        }""",
    )
    np.testing.assert_allclose([pulled(kernel), pushed(kernel)], [slope] * 2, rtol=1e-14)


def test_a_rule_for_a_store_to_shared_memory():
    kernel = kernel_of(
        "__shared__ double tile[32]; f(tile[i % 32], x[i]); __syncthreads(); y[i] = tile[31 - i % 32];",
        "__device__ void f(double& out, double a) { out = a * a; }",
        "__device__ void f_pullback(double& out, double a, double* d, double* d_a) { *d_a += 2 * a * *d, *d = 0; }",
    )
    np.testing.assert_array_equal(pulled(kernel), 2 * X)


def test_scratch_in_a_variable_is_refused_in_forward_mode():
    kernel = kernel_of("w[i] = x[i] * x[i]; __syncthreads(); y[i] = w[i ^ 1];", "__device__ double w[64];")
    np.testing.assert_array_equal(pulled(kernel), 2 * X)
    with pytest.raises(rg.SourceError, match="the variable 'w', which has no tangent"):
        pushed(kernel)

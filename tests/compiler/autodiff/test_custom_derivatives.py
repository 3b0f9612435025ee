"""Custom derivatives take the place of a body or a built-in rule."""

import pytest
import torch
from harness import Launch, kernels, normal

import retrograde as rg

THREADS = torch.arange(40)


def doubled(value):
    """The same value, with twice the derivative."""
    return 2 * value - value.detach()


def values_in_a_loop(a):
    v = a.x
    for k in range(3):
        v = torch.where(k < THREADS % 4, doubled(v.sin() * a.w[k] + v.sin() * v), v)
    return v


def references_in_a_loop(a):
    v = a.x
    for k in range(3):
        v = torch.where(k < THREADS % 4, doubled(v.sin() * a.w[k]), v)
    return doubled(a.y.sin() * v)


def pointers(a):
    return doubled(doubled((a.x + a.w[0]) ** 2 + (a.x * a.w[1]) ** 2) ** 2)


def pointers_that_threads_share(a):
    return doubled(a.x.view(10, 4) @ a.w).repeat_interleave(4) + doubled(a.w[:3] @ a.w[:3]) * a.x


def built_in(a):
    product = a.x * a.w[0]
    return (product + (product.floor() - product).detach()) * a.w[1]


def arguments():
    return {"y": normal(40, seed=1), "x": normal(40), "w": normal(4, seed=2)}


@pytest.mark.parametrize(
    "truth", [values_in_a_loop, references_in_a_loop, pointers, pointers_that_threads_share, built_in]
)
def test_gradient(truth, device):
    launch = Launch(kernels("custom")[truth.__name__], "y, x, w", 1, 40, arguments())
    launch.expect(lambda a: {"y": truth(a)}).check(device)


def test_a_function_whose_body_is_ptx(device):
    module = rg.compile("""
        __device__ float fast_exp2(float a) {
          float result;
          asm("{ .reg .f32 t<1>; ex2.approx.f32 t0, %1; mov.f32 %0, t0; }" : "=f"(result) : "f"(a));
          return result;
        }
        namespace clad::custom_derivatives {
        __device__ void fast_exp2_pullback(float a, float d_y, float* d_a) { *d_a += exp2f(a) * logf(2) * d_y; }
        }
        __global__ void k(float* y, const float* x, const float* w) { y[threadIdx.x] = fast_exp2(x[threadIdx.x] * *w); }
        """)
    Launch(module.k, "y, x, w", 1, 40, arguments()).expect(lambda a: {"y": (a.x * a.w[0]).exp2()}).check(device)


@pytest.mark.parametrize("names", ["y, x", "y, w"])
def test_it_may_add_to_the_adjoint_of_an_array_that_is_not_named(names, device):
    launch = Launch(kernels("custom").pointers_that_threads_share, names, 1, 40, arguments())
    launch.expect(lambda a: {"y": pointers_that_threads_share(a)}).check_pullback(device)

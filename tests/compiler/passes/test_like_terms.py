"""The product rule's like terms, from IR to IR and in a gradient."""

import torch
from compiler.ir_text import check, cleaned
from harness import Launch, uniform

import retrograde as rg
from retrograde.compiler.passes.like_terms import collect_like_terms


def test_like_terms_become_a_multiple_of_the_first():
    check(
        cleaned(collect_like_terms),
        """
        (%d: f32, %w: f32, %r: f32) {
          %wr: f32 = mul %w, %r
          %first: f32 = mul %d, %wr
          %dr: f32 = mul %d, %r
          %second: f32 = mul %dr, %w
          %sum: f32 = add %first, %second
          yield %sum
        }
        """,
        """
        (%d: f32, %w: f32, %r: f32) {
          %wr: f32 = mul %w, %r
          %first: f32 = mul %d, %wr
          %sum: f32 = mul 2.0, %first
          yield %sum
        }
        """,
    )


def test_a_doubling_joins_a_literal_within_its_product():
    check(
        cleaned(collect_like_terms),
        """
        (%a: f32, %b: f32) {
          %half: f32 = mul 1.5, %b
          %term: f32 = mul %a, %half
          %sum: f32 = add %term, %term
          yield %sum
        }
        """,
        """
        (%a: f32, %b: f32) {
          %0: f32 = mul %a, %b
          %sum: f32 = mul 3.0, %0
          yield %sum
        }
        """,
    )


def test_unlike_terms_and_a_sum_that_decides_stay():
    text = """
        (%d: f32, %w: f32, %r: f32) {
          %wr: f32 = mul %w, %r
          %first: f32 = mul %d, %wr
          %unlike: f32 = add %first, %wr
          %dr: f32 = mul %d, %r
          %second: f32 = mul %dr, %w
          %deciding: f32 = add %first, %second
          %test: bool = lt %deciding, %d
          yield %unlike, %test
        }
        """
    check(collect_like_terms, text, text)


def test_an_inverse_cube_keeps_the_range_of_its_forward(device):
    """`d * r * r` is too small for a float here, and the gradient of `x` is not."""
    source = """__global__ void pull(float* y, const float* x, const float* mass) {
      float r = 1 / x[threadIdx.x];
      y[threadIdx.x] = mass[threadIdx.x] * r * r * r;
    }"""
    arguments = {"y": torch.zeros(32), "x": 1e12 * uniform(1, 2, 32), "mass": 1e38 * uniform(1, 2, 32, seed=1)}
    launch = Launch(rg.compile(source).pull, "y, x", 1, 32, arguments)
    launch.expect(lambda a: {"y": a.mass / a.x**3}, {"y": torch.full((32,), 1e-22)}).check_pullback(device)

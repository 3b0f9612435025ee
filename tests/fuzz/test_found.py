"""One small kernel for each kind of fault that the hunt has found, against its closed form."""

import numpy as np
import pytest
import torch

import retrograde as rg
from fuzz.check import gradient_for
from fuzz.verdicts import Trial


def kernel_of(body):
    return rg.compile(f"""
        __global__ void kernel(const double* x, const double* m, double* y, int n) {{
          int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
          {body}
        }}""").kernel


def gradient_of_x(body, grid, block, x, m, n, *, without=()):
    """With every seed 1."""
    gradient = gradient_for(kernel_of(body), ["x", "y"], Trial("pullback", without))
    return gradient.pullback(grid, block, x, m, np.zeros(256), n, seeds={"y": np.ones(256)})["x"]


def test_a_gather_whose_seed_is_taken_by_one_of_several_threads():
    got = gradient_of_x("if (i < n) y[i] = 3 * x[i];", (4, 1, 2), 64, np.ones(256), None, 256)
    np.testing.assert_array_equal(got, 3)


@pytest.mark.parametrize("without", [(), ("checkpoint",)])
def test_a_branch_on_a_long_sum_sees_all_of_it(without):
    body = "double w = 0; for (int k = 0; k < n; k++) w += m[k]; y[i] = w != 0 ? 2 * x[i] : x[i];"
    got = gradient_of_x(body, 2, 32, np.ones(64), (np.arange(300) >= 200).astype(float), 300, without=without)
    np.testing.assert_array_equal(got, 2)


def test_a_negative_quotient_differs_within_a_warp():
    got = gradient_of_x("y[i] = x[(t + 32 * n) / 32 + 1];", 1, 32, np.ones(2), None, -1)
    np.testing.assert_array_equal(got, [1, 31])


def test_a_gather_within_a_block_does_not_take_its_own_saved_values_for_another_threads():
    body = """
        __shared__ double tile[16];
        int rank = threadIdx.y * 4 + t;
        double sum = 0;
        for (int pass = 0; pass < n; pass++) {
          tile[rank] = x[rank];
          __syncthreads();
          for (int k = 0; k < 4; k++) sum += tile[threadIdx.y * 4 + k] * tile[k * 4 + t];
          __syncthreads();
          tile[(rank + 3) % 16] = 0;
          __syncthreads();
        }
        y[rank] = sum;"""
    x = np.arange(16.0).reshape(4, 4)
    got = gradient_of_x(body, 1, (4, 4), x, None, 3)
    np.testing.assert_array_equal(got, 3 * (x.sum(1) + x.sum(0)[:, None]))


@pytest.mark.parametrize(
    ("type", "header", "limit"),
    [
        ("unsigned", "unsigned i = 0; i < n; i++", 2**32 - 1),
        ("unsigned", "unsigned i = 0; i <= n; i++", 2**32 - 1),
        ("unsigned", "unsigned i = 1; i >= n; i--", 0),
        ("unsigned", "int i = 0; i < n; i += 2", 2**32 - 1),
        ("size_t", "size_t i = 0; i < n; i++", 2**64 - 1),
        ("int", "int i = 0; i < n; i++", 2**31 - 1),
        ("int", "int i = 1; i <= n; i++", 2**31 - 1),
        ("int", "int i = -3; i < n; i++", 2**31 - 1),
        ("int", "int i = n; i >= 0; i--", 2**31 - 1),
        ("int", "int i = 5; i > n; i--", -(2**31)),
        ("int", "int i = 5; i != n; i++", -1),
    ],
)
def test_a_limit_that_stands_for_none(type, header, limit):
    kernel = rg.compile(f"""__global__ void kernel(const double* x, double* y, {type} n) {{
        double v = x[0];
        for ({header}) {{
          v *= x[1];
          if (v > 1e30) break;
        }}
        y[0] = v; }}""").kernel
    got = rg.gradient(kernel).pullback(1, 1, np.array([1.0, 2]), np.zeros(1), limit, seeds={"y": np.ones(1)})
    np.testing.assert_array_equal(got["x"], [2.0**100, 100 * 2.0**99])


@pytest.mark.parametrize(
    ("header", "passes"),
    [
        ("int k = -2; k != n; ++k", 8),
        ("int k = n; k != -4; k -= 2", 5),
        ("unsigned k = -2; k != n; ++k", 8),
        ("size_t k = n - 1; k != size_t(-1); --k", 6),
        ("const double* p = x; p != x + n; ++p", 6),
        ("int k = n; k != 6; ++k", 0),
    ],
)
def test_a_loop_that_tests_with_not_equal_is_counted(header, passes):
    body = f"double v = x[0]; for ({header}) v *= x[0]; y[0] = v;"
    assert gradient_of_x(body, 1, 1, np.full(6, 2.0), None, 6)[0] == (passes + 1) * 2**passes
    text = rg.gradient(kernel_of(body), "x, y").explain(1, 1, np.ones(6), None, np.zeros(1), 6)
    assert "counting launch" not in text


def require_passes(loop, passes):
    """Each of four threads multiplies by `x[1]` in each pass. `m` is -3, and `n` is 100."""
    kernel = rg.compile(f"""__global__ void kernel(const double* x, double* y, int m, int n) {{
        int t = threadIdx.x;
        double v = x[0];
        {loop} v *= x[1];
        y[t] = v; }}""").kernel
    got = rg.gradient(kernel).pullback(1, 4, np.array([1, 1.01]), np.zeros(4), -3, 100, seeds={"y": np.ones(4)})
    counts = np.array([passes(t) for t in range(4)])
    np.testing.assert_allclose(got["x"], [np.sum(1.01**counts), np.sum(counts * 1.01 ** (counts - 1))], rtol=1e-12)


@pytest.mark.parametrize(
    ("loop", "passes"),
    [
        ("for (int k = t + 5; (unsigned)k < (unsigned)n; k += t % 2 ? 1 : -1)", lambda t: 95 - t if t % 2 else t + 6),
        ("for (unsigned k = n; k <= n; k += m)", lambda t: 34),
        ("for (int k = t; k < (size_t)n; k += m)", lambda t: t // 3 + 1),
        ("for (unsigned k = t + 2; k > 0; k -= 2) if (k > 999) { v *= x[1]; break; } else", lambda t: [1, 3, 2, 4][t]),
    ],
)
def test_an_unsigned_test_of_a_variable_that_steps_below_zero(loop, passes):
    require_passes(loop, passes)


@pytest.mark.parametrize(
    ("count", "passes"),
    [
        ("min(threadIdx.x - 9, (unsigned)n)", lambda t: 100),
        ("min(unsigned(t + m), 100u + t)", lambda t: 100 + t if t < 3 else 0),
        ("(int)min(threadIdx.x - 9, 100 + threadIdx.x)", lambda t: 100 + t),
        ("(unsigned char)(t - 100)", lambda t: 156 + t),
        ("(signed char)(t - 156)", lambda t: 100 + t),
    ],
)
def test_a_count_that_wraps_round_gets_a_tape_that_is_long_enough(count, passes):
    require_passes(f"for (int k = 0; k < {count}; k++)", passes)


def cleared_and_used_again(declaration, clear):
    body = f"""
        {declaration}
        for (int k = 0; k < n; k++) own[k] = x[k];
        double kept = own[n - 1];
        {clear}
        own[n - 2] += kept * kept;
        y[0] = own[n - 2] + own[n - 3];"""
    return gradient_of_x(body, 1, 1, np.full(4, 3.0), None, 4)


@pytest.mark.parametrize("space", ["", "__shared__"])
@pytest.mark.parametrize(
    "clear",
    [
        "for (int k = 0; k < n; k++) ((long long*)own)[k] = 0;",
        "for (int k = 0; k < n / 2; k++) ((long2*)own)[k] = {0, 0};",
    ],
)
def test_floats_that_are_zeroed_as_integers_lose_their_slopes(space, clear):
    got = cleared_and_used_again(f"{space} __align__(16) double own[4];", clear)
    np.testing.assert_array_equal(got, [0, 0, 0, 6])


def test_floats_that_are_zeroed_byte_by_byte_are_refused():
    with pytest.raises(rg.SourceError, match="floats in 'own' are written as another type"):
        cleared_and_used_again("double own[4];", "for (int k = 0; k < 8 * n; k++) ((char*)own)[k] = 0;")


@pytest.mark.parametrize(
    "tiles", ["__shared__ double from[4], to[4];", "__shared__ double from[8]; double* to = from + 4;"]
)
def test_floats_that_are_copied_between_tiles_as_integers_keep_their_slopes(tiles):
    body = f"""
        {tiles}
        from[t] = x[t] * x[t], to[t] = 5 * x[t];
        __syncthreads();
        double before = to[3 - t];
        __syncthreads();
        ((long long*)to)[t] = ((long long*)from)[t];
        __syncthreads();
        y[t] = before + to[3 - t];"""
    np.testing.assert_array_equal(gradient_of_x(body, 1, 4, np.arange(4.0), None, 0), [5, 7, 9, 11])


@pytest.mark.parametrize("lane", [0, 5, 31])
@pytest.mark.parametrize("passes", [1, 3])
def test_a_lone_thread_sees_the_sums_that_other_lanes_make_for_it(device, lane, passes):
    body = f"""
        if (t != {lane}) return;
        double spare = 0, *own = y + int(m[blockIdx.x]);
        *own = x[blockIdx.x];
        for (int pass = 0; pass < n; pass++) {{
          double* chosen = m[2] > 0 ? own : &spare;
          *chosen *= sin(*chosen);
        }}"""
    x = np.array([0.7, 1.3])
    value, slope = x, np.ones(2)
    for _ in range(passes):
        value, slope = value * np.sin(value), slope * (np.sin(value) + value * np.cos(value))
    x, m, y = (torch.tensor(values, dtype=torch.float64, device=device) for values in (x, [4, 9, 1], [0] * 16))
    got = rg.gradient(kernel_of(body), "x, y").pullback(2, 32, x, m, y, passes, seeds={"y": y + 1})["x"]
    np.testing.assert_allclose(got.cpu(), slope)


def test_a_gather_spread_over_lanes_leaves_elements_that_do_not_exist_alone():
    """The grid is wider than the guard, which is unsigned, so the owners reach past the end of the array."""
    module = rg.compile("""
        __global__ void kernel(double* y, const double* x, int n, int stride) {
          size_t row = blockIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
          if (row >= n || column >= n) return;
          y[column * n + row] = x[(row + 1) * stride + column + 1] * x[(column + 1) * stride + row];
        }""")
    x = np.random.default_rng(0).uniform(-1, 1, 647)
    gradient = gradient_for(module.kernel, ["x", "y"], Trial("pullback", checked=True))
    got = gradient.pullback((2, 19), 32, np.zeros(361), x, 19, 33, seeds={"y": np.ones(361)})["x"]
    (row, column), expected = np.indices((19, 19)), np.zeros(647)
    first, second = (row + 1) * 33 + column + 1, (column + 1) * 33 + row
    np.add.at(expected, first, x[second])
    np.add.at(expected, second, x[first])
    np.testing.assert_allclose(got, expected)


@pytest.mark.parametrize("limit", ["(long long)n", "(size_t)n", "(unsigned)n"])
def test_a_guard_that_wraps_round_before_it_is_widened(limit):
    body = f"unsigned own = i; if (own - 1 < {limit}) y[i] = 3 * x[i] + 5 * x[i + 1];"
    got = gradient_of_x(body, 2, 32, np.ones(65), None, 62)
    np.testing.assert_array_equal(got, [0, 3, *[8] * 61, 5, 0])

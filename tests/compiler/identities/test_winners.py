"""Running extrema, against the same steps in PyTorch, whose `maximum` also halves the slope at a tie."""

import pytest
import torch
from harness import Launch, integers, normal

import retrograde as rg

ROWS, COLUMNS = 40, 24
KERNEL = """
__global__ void kernel(float* y, const float* x, const float* w, int rows, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= rows) return;
  const float* row = x + i * n;
  float best = w[i], extra = 0;
  int at = 0;
  %s
  y[i] = sinf(best) + extra;
}"""
EACH = "for (int k = 0; k < n; ++k)"
NEST = "for (int a = 0; a < n / 4; ++a) for (int b = 0; b < n / 6; ++b)"


def halves(best, v, k):
    return torch.maximum(best, v)


def first(best, v, k):
    return torch.where(v > best, v, best)


def last(best, v, k):
    return torch.where(v >= best, v, best)


SPELLINGS = {
    "fmaxf": (f"{EACH} best = fmaxf(best, row[k]);", halves),
    "fmax in double": (f"{EACH} best = fmax((double)row[k], (double)best);", halves),
    "fminf": (f"{EACH} best = fminf(best, row[k] * row[k]);", lambda best, v, k: torch.minimum(best, v * v)),
    "if": (f"{EACH} if (row[k] > best) best = row[k], at = k;", first),
    "ternary": (f"{EACH} best = best > row[k] ? best : row[k];", last),
    "or NaN": (f"{EACH} if (row[k] > best || isnan(row[k])) best = row[k];", first),
    "unsigned": ("for (size_t k = 0; k < n; ++k) if (row[k] >= best) best = row[k];", last),
    "pointer": ("for (const float* p = row; p != row + n; ++p) best = fmaxf(best, *p);", halves),
    "nest of fmaxf": (f"{NEST} best = fmaxf(best, row[4 * a + b]);", halves),
    "nest of ifs": (f"{NEST} if (row[4 * a + b] > best) best = row[4 * a + b];", first),
    "three deep": (
        "for (int c = 0; c < n; c += 12) for (int a = c; a < c + n / 2; a += 4) for (int b = 0; b < n / 6; ++b) "
        "if (row[a + b] >= best) best = row[a + b];",
        last,
    ),
    "two fmaxf": ("for (int k = 0; k < n; k += 2) best = fmaxf(fmaxf(best, row[k]), row[k + 1]);", halves),
    "two ifs": (
        "for (int k = 0; k < n; k += 2) { if (row[k] > best) best = row[k]; "
        "if (row[k + 1] >= best) best = row[k + 1]; }",
        lambda best, v, k: (last if k % 2 else first)(best, v, k),
    ),
    "mixed": (
        f"{EACH} if (k % 3) best = fmaxf(best, row[k]); else if (row[k] > best) best = row[k];",
        lambda best, v, k: (halves if k % 3 else first)(best, v, k),
    ),
    "clamped": (
        f"{EACH} best = fminf(fmaxf(best, row[k]), row[k] + 1.5f);",
        lambda best, v, k: torch.minimum(torch.maximum(best, v), v + 1.5),
    ),
    "masked": (
        f"{EACH} {{ if (row[k] > 0.75f) continue; best = fmaxf(best, row[k]); }}",
        lambda best, v, k: torch.where(v > 0.75, best, torch.maximum(best, v)),
    ),
    "break": (
        f"{EACH} {{ if (best >= 1) break; if (row[k] > best) best = row[k]; }}",
        lambda best, v, k: torch.where(best >= 1, best, first(best, v, k)),
    ),
    "never": (
        "for (int k = 0; k < n * (i % 2); ++k) best = fmaxf(best, row[k]);",
        lambda best, v, k: torch.where(torch.arange(ROWS) % 2 == 1, torch.maximum(best, v), best),
    ),
}


def launch_of(code, step):
    """`step` takes and gives `best` and `extra`. Most rows have ties, and in some nothing beats the start."""

    def truth(a):
        best, extra = a.w, 0 * a.w
        for k in range(COLUMNS):
            best, extra = step(best, extra, a.x[:, k], k)
        return {"y": best.sin() + extra}

    x, w = normal(ROWS, COLUMNS).round().clamp(max=2) / 2, integers(5, ROWS) / 2 - 0.5
    arguments = {"y": torch.zeros(ROWS), "x": x, "w": w, "rows": ROWS, "n": COLUMNS}
    return Launch(rg.compile(KERNEL % code).kernel, "y, x, w", 2, 32, arguments).expect(truth)


def assert_needs_no_tape(launch, device):
    names = {step.name for step in launch.schedule(device).steps}
    assert "winners" in names
    assert names.isdisjoint(["tape in scratch", "checkpoint", "counted"])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_winners_are_reversed(spelling, device):
    code, step = SPELLINGS[spelling]
    launch = launch_of(code, lambda best, extra, v, k: (step(best, v, k), extra))
    launch.check_pullback(device)
    assert_needs_no_tape(launch, device)


def test_what_is_chosen_with_the_maximum_has_the_same_winner(device):
    launch = launch_of(
        f"{EACH} if (row[k] > best) best = row[k], extra = expf(row[k]) * k;",
        lambda best, extra, v, k: (first(best, v, k), torch.where(v > best, v.exp() * k, extra)),
    )
    launch.check_both(device)
    assert_needs_no_tape(launch, device)


def test_an_inner_loop_may_go_back_to_the_outer_ones_value(device):
    code = """for (int a = 0; a < n; a += n / 4) { float was = best;
        for (int k = a; k < a + n / 4; ++k) if (row[k] > best) best = row[k] > 0.75f ? was : row[k]; }"""
    starts = {}

    def step(best, extra, v, k):
        was = starts.setdefault(k // 6, best)
        return torch.where(v > best, torch.where(v > 0.75, was, v), best), extra

    launch_of(code, step).check_pullback(device)


def test_two_extrema_may_credit_one_element(device):
    launch = launch_of(
        f"{EACH} best = fmaxf(best, row[k] * 0.25f), extra = fminf(extra, -row[k]);",
        lambda best, extra, v, k: (torch.maximum(best, v / 4), torch.minimum(extra, -v)),
    )
    launch.check_both(device)
    assert_needs_no_tape(launch, device)
    assert not launch.steps("atomic", device)


def test_a_sum_beside_it_is_reversed_as_before(device):
    launch = launch_of(
        f"{EACH} best = fmaxf(best, row[k]), extra += row[k] * row[k];",
        lambda best, extra, v, k: (torch.maximum(best, v), extra + v * v),
    )
    launch.check_pullback(device)
    assert_needs_no_tape(launch, device)


NEAR_MISSES = {
    "each maximum is used": (
        "best = fmaxf(best, row[k]), extra += best;",
        lambda best, extra, v, k: (torch.maximum(best, v), extra + torch.maximum(best, v)),
    ),
    "it decays": ("best = fmaxf(best * 0.5f, row[k]);", lambda best, extra, v, k: (halves(best / 2, v, k), extra)),
    "of a running sum": (
        "extra += row[k], best = fmaxf(best, extra);",
        lambda best, extra, v, k: (torch.maximum(best, extra + v), extra + v),
    ),
    "the runner-up": (
        "extra = fmaxf(extra, fminf(best, row[k])), best = fmaxf(best, row[k]);",
        lambda best, extra, v, k: (torch.maximum(best, v), torch.maximum(extra, torch.minimum(best, v))),
    ),
    "its memory changes": (
        "y[i] = k ? y[i] + row[k] : 0, best = fmaxf(best, y[i]), y[i] = row[k];",
        lambda best, extra, v, k: (torch.maximum(best, (extra + v) * (k > 0)), v * (k < COLUMNS - 1)),
    ),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_is_left_alone(miss, device):
    code, step = NEAR_MISSES[miss]
    launch = launch_of(f"{EACH} {code}", step)
    launch.check_pullback(device)
    assert not launch.steps("winners", device)

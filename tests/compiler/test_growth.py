"""The compiler's work grows about as the source does. Work is counted, not timed."""

import sys

import numpy as np
import pytest
import torch
from harness import Launch, uniform

import retrograde as rg
from retrograde.frontend.unit import Unit

WITH_BARRIERS = "for (int j = 0; j < n; j++) { s[i] = a; __syncthreads(); a *= s[31 - i]; __syncthreads();"


def kernel(body):
    head = "__global__ void k(float* y, const float* x, int n) { int i = threadIdx.x; float a = x[i];"
    return rg.compile(f"{head} {body} y[i] = a; }}").k


def branches(depth, innermost="", closing="a = sinf(a) * a + 0.5f;"):
    return "".join(f"if (i > {j}) {{ a *= x[i + 1];" for j in range(depth)) + innermost + f"{closing} }}" * depth


def calls_to_differentiate(body):
    calls, gradient = 0, rg.gradient(kernel(body), "y, x")

    def count(*_):
        nonlocal calls
        calls += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        assert gradient.source
    finally:
        sys.setprofile(before)
    return calls


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("RETROGRADE_CACHE", str(tmp_path / "cache"))


def test_loops_with_barriers(empty_cache):
    bodies = [f"__shared__ float s[32]; {WITH_BARRIERS * depth} {'}' * depth}" for depth in (6, 12)]
    shallow, deep = (calls_to_differentiate(body) for body in bodies)
    assert deep < 3 * shallow


@pytest.mark.parametrize(
    "parts",
    [{}, {"innermost": "a += __shfl_xor_sync(~0u, a, 1);"}, {"closing": "y[i] += a; a *= a;"}],
    ids=["arithmetic", "a shuffle", "stores"],
)
def test_nested_branches(parts, empty_cache):
    shallow, deep = (calls_to_differentiate(branches(depth, **parts)) for depth in (30, 60))
    assert deep < 2.4 * shallow


def test_the_gradient_of_nested_branches_grows_in_proportion():
    shallow, deep = (rg.gradient(kernel(branches(depth)), "y, x").source.count("sinf(") for depth in (24, 48))
    assert deep < 2.5 * shallow


@pytest.mark.parametrize("around", ["{}", "for (int t = 0; t < n; t++) {{ {} }}"], ids=["alone", "in a loop"])
@pytest.mark.parametrize("shuffles", [False, True])
def test_the_checkpoints_of_nested_branches(around, shuffles, device):
    depth, arguments = 20, {"y": torch.zeros(32), "x": uniform(0.9, 1.0, 33), "n": 2}
    body = branches(depth, "a *= __shfl_xor_sync(~0u << 20, a, 1);" if shuffles else "", "a += 0.1f * sinf(a);")

    def truth(given):
        a, i = given.x[:32], torch.arange(32)
        for _ in range(1 if around == "{}" else given.n):
            for j in range(depth):
                a = torch.where(i > j, a * given.x[1:], a)
            if shuffles:
                a = torch.where(i >= depth, a * a[i ^ 1], a)
            for j in reversed(range(depth)):
                a = torch.where(i > j, a + 0.1 * a.sin(), a)
        return {"y": a}

    Launch(kernel(around.format(body)), "y, x", 1, 32, arguments).expect(truth).check_both(device)


def test_a_host_function_is_not_lowered_again_for_each_kernel(empty_cache, monkeypatch):
    lowered, lower = [], Unit.lower
    monkeypatch.setattr(Unit, "lower", lambda unit, name: lowered.append(name) or lower(unit, name))

    def lowerings(count):
        lowered.clear()
        text = "".join(f"__global__ void k{j}(float* a) {{ *a *= {j + 2}; }}\n" for j in range(count))
        text += f"void h(float* y) {{ {' '.join(f'k{j}<<<1, 1>>>(y);' for j in range(count))} }}"
        adjoint = np.ones(1, np.float32)
        rg.gradient(rg.compile(text).h).execute(np.ones(1, np.float32), adjoint, device="cpu")
        assert adjoint[0] == np.prod(np.arange(count) + 2)
        return len(lowered)

    assert lowerings(4) == lowerings(1)


def doubling(first, step, count):
    return f"#define M0 {first}\n" + "".join(f"#define M{j + 1} {step.replace('@', f'M{j}')}\n" for j in range(count))


@pytest.mark.parametrize(
    ("macros", "statement", "cause"),
    [
        (doubling("a", "(@ + @)", 17), "*y = M17;", "100,000 operators"),
        (doubling("a", "@ + @", 15), "*y = M15 + M15 + M15 + M15;", "100,000 operators"),
        (doubling("a", "@ + @", 17) + "#define JOIN(a, b) a ## b\n", "*y = JOIN(M, 17);", "100,000 operators"),
        ("#define TWICE(x) (x + x)\n", f"*y = {'TWICE(' * 17}a{')' * 17};", "100,000 operators"),
        ("#define TWICE(...) __VA_ARGS__, __VA_ARGS__\n", f"*y = ({'TWICE(' * 17}a{')' * 17});", "100,000 operators"),
        (doubling("a *= a;", "@ @", 60), "M60", "16 MiB"),
        (doubling("a", "@ + @", 15), "*y = M15;", "25,000 operations deep"),
    ],
    ids=["balanced", "several uses", "pasted", "arguments", "variadic", "statements", "chain"],
)
def test_limits_are_counted_after_macros_expand(macros, statement, cause):
    with pytest.raises(rg.SourceError, match=cause):
        rg.gradient(rg.compile(f"{macros}__global__ void k(float* y, float a) {{ {statement} }}").k)


def test_a_macro_that_is_not_expanded_does_not_count():
    source = doubling("a", "(@ + @)", 40) + "#define a (a + 1)\n#define NAME(x) #x\n/* M40\n M40 */ // M40\n#undef a\n"
    y = np.zeros(1, np.float32)
    rg.compile(source + '__global__ void k(float* y, float a) { *y = M2 + sizeof "M40" + sizeof NAME(M40); }').k.launch(
        1, 1, y, 3
    )
    assert y[0] == 12 + 4 + 4

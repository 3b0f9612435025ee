"""Bad input gets an error that names the cause, and nothing is written."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import assert_near, kernels

import retrograde as rg

PARAMETERS = ("grid", "block", "y", "a", "b", "s", "n", "d_y", "d_a", "d_s")


@pytest.fixture
def good(device):
    """The parts of a valid call. Its arrays must come through the test unchanged."""
    memory = torch.ones(6, 8, device=device)
    y, a, b, d_y, d_a, d_s = memory
    grad = rg.gradient(kernels("conventions").product, "y, a, s")
    yield SimpleNamespace(grad=grad, grid=1, block=8, y=y, a=a, b=b, s=2.0, n=8, d_y=d_y, d_a=d_a, d_s=d_s[:1])
    assert (memory == 1).all()


def in_order(good, **changes):
    return [(vars(good) | changes)[name] for name in PARAMETERS]


BAD = {
    "a wrong dtype": ("a", lambda g: g.a.double(), "'a' needs an array of float32, got an array of float64"),
    "an adjoint's wrong dtype": ("d_a", lambda g: g.d_a.half(), "adjoint of 'a' needs an array of float32"),
    "gaps": ("a", lambda g: g.a[::2], "'a' needs a contiguous"),
    "an adjoint with gaps": ("d_a", lambda g: g.d_a[:1].expand(8), "adjoint of 'a' needs a contiguous"),
    "a short adjoint": ("d_a", lambda g: g.d_a[:7], "adjoint of 'a' needs an array as long"),
    "no adjoint": ("d_y", lambda g: None, "adjoint of 'y'"),
    "a number as an adjoint": ("d_s", lambda g: 0.0, "adjoint of 's' needs an array .* one element"),
    "a list as an array": ("b", lambda g: [1.0] * 8, "'b' needs an array"),
    "an array as a scalar": ("s", lambda g: g.b, "'s' needs a real number"),
    "a large integer": ("n", lambda g: 2**31, "'n' needs an integer that fits"),
    "a float as an integer": ("n", lambda g: 8.0, "'n' needs an integer"),
    "a large block": ("block", lambda g: (32, 33), "block"),
    "an empty block": ("block", lambda g: 0, "block"),
    "a negative grid": ("grid", lambda g: -1, "grid"),
    "a tall grid": ("grid", lambda g: (1, 65536), "grid"),
    "four dimensions": ("grid", lambda g: (1, 1, 1, 1), "grid"),
    "an output that is an input": ("y", lambda g: g.a, "overlaps"),
    "an adjoint that is an input": ("d_a", lambda g: g.b, "overlaps"),
    "an adjoint that is its array": ("d_y", lambda g: g.y, "overlaps"),
    "an input's adjoint within an output's": ("d_s", lambda g: g.d_y[7:], "overlaps"),
}


@pytest.mark.parametrize("case", BAD)
def test_argument(case, good):
    name, make, message = BAD[case]
    with pytest.raises(rg.ArgumentError, match=message):
        good.grad.execute_kernel(*in_order(good, **{name: make(good)}))


def test_a_bad_call_after_a_good_one(good):
    """What is remembered of a launch must not let a later one through."""
    good.grad.execute_kernel(*in_order(good, d_y=good.d_y.clone(), d_a=good.d_a.clone(), d_s=good.d_s.clone()))
    for name, make, message in BAD.values():
        with pytest.raises(rg.ArgumentError, match=message):
            good.grad.execute_kernel(*in_order(good, **{name: make(good)}))


def test_count_of_arguments(good):
    grid, block, *rest = in_order(good)
    with pytest.raises(rg.ArgumentError, match=r"5 arguments .* 3 adjoints \(y, a, s\), got 7"):
        good.grad.execute_kernel(grid, block, *rest[:-1])
    with pytest.raises(rg.ArgumentError, match="both or neither"):
        good.grad.execute_kernel(grid, block, 0, *rest)
    with pytest.raises(rg.ArgumentError, match="takes 5 arguments"):
        good.grad.pullback(grid, block, *rest[:4], seeds={})


def test_more_shared_memory_than_there_is(good):
    grid, block, *rest = in_order(good)
    with pytest.raises(rg.Error, match="shared"):
        good.grad.execute_kernel(grid, block, 1 << 20, None, *rest)


def test_seeds(good):
    for seeds, message in [
        ({"yy": good.d_y}, "'yy'.*'y'"),
        ({"a": good.d_y}, "not a named output"),
        ({"y": good.d_y[:3]}, "seed of 'y' needs an array as long"),
        ({"y": good.d_y.double()}, "seed of 'y' needs an array of float32"),
        ([good.d_y], "dict"),
    ]:
        with pytest.raises(rg.ArgumentError, match=message):
            good.grad.pullback(*in_order(good)[:7], seeds=seeds)


def test_the_wrong_way_to_call(good):
    with pytest.raises(rg.ArgumentError, match=r"is a kernel.*execute_kernel"):
        good.grad.execute(*in_order(good)[2:])
    with pytest.raises(rg.ArgumentError, match=r"is a function.*execute"):
        rg.gradient(kernels("conventions").length, "x").execute_kernel(1, 1, good.a, 8, 1.0, good.d_a)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", ["a", "d_a", "d_s"])
def test_mixed_devices(name, good):
    with pytest.raises(rg.ArgumentError, match="one device"):
        good.grad.execute_kernel(*in_order(good, **{name: getattr(good, name).cpu()}))


def test_only_what_is_written_must_be_writable():
    grad = rg.gradient(kernels("conventions").product, "y, a")
    fixed, (d_y, d_a) = np.ones((3, 8), np.float32), np.ones((2, 8), np.float32)
    fixed.flags.writeable = False
    with pytest.raises(rg.ArgumentError, match=r"adjoint of 'a'.*read-only"):
        grad.execute_kernel(1, 8, fixed[0], fixed[1], fixed[1], 2.0, 8, d_y, fixed[2])
    assert (d_y == 1).all()
    grad.execute_kernel(1, 8, fixed[0], fixed[1], fixed[1], 2.0, 8, d_y, d_a)
    assert (d_a == 3).all()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("y, bais", "no parameter 'bais'.*'bias'"),
        ("x, bias", "must include an output.*y, extra"),
        ("", "must include an output"),
        ("y, n", "'n' holds no floating-point"),
        ("y, x, x", "twice"),
    ],
)
def test_names(names, message):
    with pytest.raises(rg.ArgumentError, match=message):
        rg.gradient(kernels("conventions").optional, names)


def test_unknown_kernel():
    with pytest.raises(rg.Error, match=r"'prodcut'.*'product'"):
        rg.gradient(kernels("conventions").prodcut)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("*y = *x +;", "expected expression"),
        ("*y = undeclared(*x);", "undeclared"),
        ("*y = bodiless(*x);", "bodiless"),
        ('asm("max.NaN.f32 %0, %1, %1;" : "=f"(*y) : "f"(*x));', "derivative"),
        ("*y = __int_as_float(0x5f3759df - (__float_as_int(*x) >> 1));", "bits"),
        ("float* p = new float[4]; p[0] = *x; *y = p[0];", "new"),
    ],
)
def test_source(line, cause):
    source = f"__device__ float bodiless(float);\n__global__ void k(float* y, const float* x) {{\n  {line}\n}}"
    with pytest.raises(rg.SourceError, match=rf"(?s)^<source>:3:\d+: .*{cause}") as caught:
        rg.gradient(rg.compile(source).k, "y, x")
    assert line in str(caught.value)


def test_only_what_lies_between_the_names_is_refused(device):
    module = rg.compile("""
        __global__ void k(float* y, float* z, const float* x, const float* w) {
          *y = *x * __int_as_float(__float_as_int(*w) + (1 << 23));
          *z = __int_as_float(__float_as_int(*x) >> 1);
        }""")
    y, z, x, w = torch.full((4, 1), 3.0, device=device)
    assert_near(rg.gradient(module.k, "y, x").pullback(1, 1, y, z, x, w, seeds={"y": x})["x"], [18])
    for names, line in [("y, w", 3), ("z, x", 4)]:
        with pytest.raises(rg.SourceError, match=f":{line}:"):
            rg.gradient(module.k, names)


def test_no_compiler(tmp_path):
    script = """if True:
        import numpy as np, retrograde as rg
        y, x, d_y, d_x = memory = np.ones((4, 1), np.float32)
        grad = rg.gradient(rg.compile("__global__ void k(float* y, float* x) { *y = *x; }").k)
        try:
            grad.execute_kernel(1, 1, y, x, d_y, d_x)
        except rg.Error as error:
            print(memory.sum(), error)"""
    environment = os.environ | {"PATH": str(tmp_path), "CXX": "", "RETROGRADE_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("4.0") and "compiler" in done.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_no_gpu():
    host = np.ones((5, 8), np.float32)
    y, a, b, d_y, d_a = (SimpleNamespace(__cuda_array_interface__=row.__array_interface__) for row in host)
    with pytest.raises(rg.Error, match=r"GPU|driver"):
        rg.gradient(kernels("conventions").product, "y, a").execute_kernel(1, 8, y, a, b, 2.0, 8, d_y, d_a)
    assert (host == 1).all()

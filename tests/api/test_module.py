"""Loading source, finding its functions, and setting its variables."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import retrograde as rg

SOURCE = """
struct Pair { int count; float2 at; };
__constant__ float weights[3] = {1, 2, 3};
namespace inner {
__device__ Pair pair;
template <class T, int N> __global__ void scale(T* y, T by) { y[threadIdx.x] *= N * by; }
}
__device__ float weigh(const float* x) { return x[0] * weights[0] + x[1] * weights[2]; }
__device__ Pair get() { return inner::pair; }
void bump(double& x) { x += STEP; }
__global__ void launch() {}
"""


@pytest.fixture
def module():
    return rg.compile(SOURCE, defines={"STEP": 0.5})


def test_functions_are_the_only_public_attributes(module):
    assert dir(module) == ["bump", "get", "launch", "scale", "weigh"]
    assert module.weigh is module["weigh"]
    assert not hasattr(module, "source")
    for look_up in (lambda: module.wiegh, lambda: module["wiegh"]):
        with pytest.raises(rg.Error, match=r"mean.*weigh"):
            look_up()


def test_kernels_are_launched_and_functions_are_called(module):
    x = np.ones(1)
    assert module.bump(x) is None
    assert x[0] == 1.5
    assert module.launch.launch(1, 1) is None
    with pytest.raises(rg.Error, match="not a kernel"):
        module.bump.launch(1, 1, x)
    with pytest.raises(rg.Error, match="needs a launch shape"):
        module.launch()


def test_a_template_is_deduced_at_each_call(module, device):
    for dtype in torch.float64, torch.int32:
        y = torch.ones(2, dtype=dtype, device=device)
        module["inner::scale<auto, 4>"].launch(1, 2, y, 3)
        assert y.tolist() == [12, 12]


def test_variables(module, device):
    x = torch.tensor([1.0, 10], device=device)
    assert module.weigh(x) == 31
    weights = torch.tensor([4.0, 5, 6], device=device)
    module["weights"] = weights
    weights.zero_()
    assert module.weigh(x) == 64
    module["weights"] = np.float32([7])
    assert module.weigh(x) == 67
    module["pair"] = {"count": 2, "at": (0.5, 3)}
    assert module.get() == {"count": 2, "at": (0.5, 3)}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("weight", 1, "did you mean 'weights'"),
        ("weights", np.ones(3), "needs an array of float32"),
        ("weights", np.ones(4, "f"), "1 to 12 bytes"),
        ("weights", [1, 2], "length 3"),
    ],
)
def test_a_bad_setting(module, name, value, message):
    with pytest.raises(rg.Error, match=message):
        module[name] = value


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda: rg.load("missing.cu"), "cannot read missing.cu"),
        (lambda: rg.load(SOURCE), "use rg.compile"),
        (lambda: rg.load(3), "needs a file's path"),
        (lambda: rg.compile("heat.cu"), "use rg.load"),
        (lambda: rg.compile(b""), "needs source text"),
        (lambda: rg.compile("", include_dirs=["missing"]), "'missing' is not one"),
        (lambda: rg.compile("", defines=["A"]), "needs a dict"),
        (lambda: rg.compile("", defines={"A -o x": 1}), "macros' names"),
        (lambda: rg.compile("", defines={"A": "1\n#error"}), "on one line"),
    ],
)
def test_a_bad_load(load, message):
    with pytest.raises(rg.Error, match=message):
        load()


def test_included_files_are_watched(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "main.cu").write_text('#include "n.h"\nint f() { return N; }\nint g() { return N; }')

    def load():
        return rg.load(tmp_path / "main.cu", include_dirs=[tmp_path / "far"])

    (tmp_path / "far/n.h").write_text("#define N 1")
    assert load().f() == 1
    old = load()
    (tmp_path / "far/n.h").write_text("#define N 2")
    assert (old.f(), load().f()) == (1, 2)
    with pytest.raises(rg.Error, match=r"n\.h has changed"):
        old.g()
    (tmp_path / "n.h").write_text("#define N 3")  # found before the other
    assert load().f() == 3


def test_a_warm_start_imports_no_compiler_and_no_framework():
    script = """
import sys, retrograde as rg
assert "numpy" not in sys.modules
assert rg.compile("template <class T> T f(T x) { return x + 1; }").f(2) == 3
heavy = "retrograde.frontend.unit", "retrograde.compiler", "torch", "jax", "cuda.bindings"
print([name for name in heavy if name in sys.modules])
import retrograde.elementwise
assert callable(rg.elementwise)
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True).strip() for _ in range(2))
    assert (cold, warm) == ("['retrograde.frontend.unit', 'retrograde.compiler']", "[]")

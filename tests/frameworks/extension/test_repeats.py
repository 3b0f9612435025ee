"""From its third like call on, a wrapper's launches are replayed. Each call must still do what the first did."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import retrograde as rg

SOURCE = """
__global__ void cube(double* y, const double* x, double s, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = s * x[threadIdx.x] * x[threadIdx.x] * x[threadIdx.x];
}
__global__ void add_sine(double* y, const double* x) { y[threadIdx.x] += sin(x[threadIdx.x]); }
__global__ void multiply(double* y, const double* x) { y[threadIdx.x] *= x[threadIdx.x]; }
#define P(tensor) tensor.data_ptr<double>()
using torch::Tensor;
void into(Tensor y, Tensor x, double s, int n) { cube<<<1, 8>>>(P(y), P(x), s, n); }
void adding(Tensor y, Tensor x) { add_sine<<<1, 8>>>(P(y), P(x)); }
void multiplying(Tensor y, Tensor x) { multiply<<<1, 8>>>(P(y), P(x)); }
std::vector<Tensor> chain(Tensor x) {
  Tensor a = torch::empty_like(x), b = torch::zeros_like(x);
  cube<<<1, 8>>>(P(a), P(x), 1, 8);
  cube<<<1, 8>>>(P(b), P(a), 1, 5);
  add_sine<<<1, 8>>>(P(a), P(x));
  add_sine<<<1, 8>>>(P(b), P(x));
  return {a.view({2, 4}), b, torch::zeros({3}, x.options())};
}
int calls = 0;
Tensor counted(Tensor x) { Tensor y = torch::empty_like(x); into(y, x, ++calls, 8); return y; }
Tensor by_value(Tensor x, Tensor n) { Tensor y = torch::zeros_like(x); into(y, x, 1, n.item<int>()); return y; }
Tensor printing(Tensor x) { printf("once more\\n"); return x; }
Tensor by_setting(Tensor x) { Tensor y = torch::zeros_like(x); into(y, x, 1, getenv("SHORT") ? 2 : 8); return y; }
Tensor filled(Tensor x) { Tensor y = torch::ones_like(x); adding(y, x); return y; }
"""
CALLS = range(4)


@pytest.fixture(scope="module")
def ext(tmp_path_factory):
    path = tmp_path_factory.mktemp("repeats") / "repeats.cu"
    path.write_text("#include <torch/extension.h>" + SOURCE)
    return rg.torch.load(path)


def leaf(device):
    return torch.randn(8, dtype=torch.float64, device=device).requires_grad_()


def assert_alike(ours, truth, inputs):
    """In value, and in the first two derivatives."""
    found = []
    for result in (ours, truth):
        loss = result.sin().sum()
        first = torch.autograd.grad(loss, inputs, retain_graph=True)
        again = torch.autograd.grad(loss, inputs, create_graph=True)
        found.append((result, first, torch.autograd.grad(sum(one.square().sum() for one in again), inputs)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("name", "more", "truth"),
    [
        ("into", (2.0, 5), lambda y, x: torch.cat([2 * x[:5] ** 3, y[5:]])),
        ("adding", (), lambda y, x: y + x.sin()),
        ("multiplying", (), lambda y, x: y * x),  # its gradient needs what it overwrites
    ],
)
def test_an_argument_that_is_written(ext, device, name, more, truth):
    for _ in CALLS:
        start, x = leaf(device), leaf(device)
        getattr(ext, name)(y := start.cos(), x, *more)
        assert_alike(y, truth(start.cos(), x), [start, x])
        getattr(ext, name)(y := torch.ones_like(x), x, *more)
        assert_alike(y, truth(torch.ones_like(x), x), [x])


def test_it_is_written_in_place_with_no_copy(ext, device):
    x, y = leaf(device), torch.zeros(8, dtype=torch.float64, device=device)
    for _ in CALLS:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ext.into(y.detach(), x, 3.0, 8)
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in profile.events()}


def test_launches_that_read_and_then_change_a_temporary(ext, device):
    for _ in CALLS:
        x = leaf(device)
        a, b, zeros = ext.chain(x)
        assert a.shape == (2, 4) and zeros.tolist() == [0, 0, 0]
        assert_alike(a.flatten() * b, (x**3 + x.sin()) * (x**9 * (torch.arange(8).to(x) < 5) + x.sin()), [x])


def test_what_depends_on_more_than_metadata_runs_each_time(ext, device, capsys, monkeypatch):
    x = leaf(device)
    first = float((ext.counted(x) / x**3).detach().mean())
    for call in CALLS:
        torch.testing.assert_close(ext.counted(x), (first + call + 1) * x**3)
        assert ext.by_value(x, torch.tensor(call, dtype=torch.int32, device=device)).count_nonzero() == call
        assert ext.printing(x) is x and capsys.readouterr().out == "once more\n"
        assert ext.by_setting(x).count_nonzero() == 8
        torch.testing.assert_close(ext.filled(x), 1 + x.sin())
    monkeypatch.setenv("SHORT", "1")
    assert ext.by_setting(x).count_nonzero() == 2


def test_a_repeated_call_is_still_checked(ext, device):
    x = leaf(device)
    for _ in CALLS:
        ext.adding(x * 1, x)
    with pytest.raises(rg.ArgumentError, match="is a leaf"):
        ext.adding(leaf(device), x)
    whole = torch.cat([x, x])
    with pytest.raises(rg.ArgumentError, match="overlaps"):
        ext.adding(whole[:8], whole[4:12])
    ext.adding(same := x * 1, same)
    assert_alike(same, x + x.sin(), [x])
    ext.adding(whole[8:], x)
    assert_alike(whole, torch.cat([x, x + x.sin()]), [x])


def test_autograd_learns_of_a_write_made_without_it(ext, device):
    for _ in CALLS:
        y = (x := leaf(device)).exp()
        with torch.no_grad():
            ext.adding(y, x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_a_tracer_sees_a_repeated_call(ext, device):
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), keywords=None):
            names.append(str(function))
            return function(*args, **(keywords or {}))

    x, names = leaf(device), []
    for _ in CALLS:
        ext.chain(x)
    with Seen():
        ext.chain(x)
    assert names.count("retrograde.launch.default") == 4


def test_explain_has_each_launch_and_writes_nothing(ext, device):
    x, y = leaf(device), torch.zeros(8, dtype=torch.float64, device=device)
    text = ext.chain.explain(x)
    assert "Launch 4 of 4" in text and text.count("Estimated for the GPU") == 4
    assert "Measured" in ext.adding.explain(y, x, profile=True) and not y.any()

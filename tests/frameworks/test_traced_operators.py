"""Array operators under each of PyTorch's tracers and transforms, against the same formulas in its own operations."""

import gc
import io

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import retrograde as rg

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

SOURCE = """
__constant__ double gain = 2;
__device__ double shift[2];
template <class T> __device__ T wave(T x, T rate, int times) { return times * sin(rate * x); }
template <class T> __device__ T cubic(T x) { return gain * x * x * x + shift[1] * x * x; }
__global__ void set_shift(double value) { shift[1] = value; }
__global__ void square(double* y, const double* x) { y[threadIdx.x] = x[threadIdx.x] * x[threadIdx.x]; }"""


@pytest.fixture(scope="module")
def module():
    return rg.compile(SOURCE)


@pytest.fixture(scope="module")
def wave(module):
    return rg.elementwise(module.wave)


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def draw(device, *shapes):
    return [(torch.rand(shape, dtype=torch.float64, device=device) + 1).requires_grad_() for shape in shapes]


def results(function, inputs):
    """Its value, and its gradients."""
    value = function(*inputs)
    return value, *torch.autograd.grad(value, inputs, value.detach().cos())


class Model(torch.nn.Module):
    def __init__(self, wave):
        super().__init__()
        self.wave = wave

    def forward(self, a, b):
        da, db = rg.ops.div_grad(self.wave(a, b, 3), a, b)
        return rg.ops.tanh_backward(da, 0.5) + db


def model(a, b):
    dy = 3 * torch.sin(a * b)
    return dy / b * 0.75 + (-dy * a / b**2).sum(0)


def saved_and_loaded(module, inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, inputs), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "make_fx": lambda f, inputs: make_fx(f)(*inputs),
    "make_fx before dispatch": lambda f, inputs: make_fx(f, pre_dispatch=True)(*inputs),
    "make_fx with symbols": lambda f, inputs: make_fx(f, tracing_mode="symbolic")(*inputs),
    "functionalize": lambda f, inputs: make_fx(torch.func.functionalize(f))(*inputs),
    "export": lambda f, inputs: torch.export.export(f, inputs).module(),
    "strict export": lambda f, inputs: torch.export.export(f, inputs, strict=True).module(),
    "jit.trace": saved_and_loaded,
    "dynamo": lambda f, _: torch.compile(f, fullgraph=True, backend="eager"),
    "aot_autograd": lambda f, _: torch.compile(f, fullgraph=True, backend="aot_eager", dynamic=True),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_gives_values_and_gradients_for_other_inputs(wave, tracer, device):
    graph, inputs = TRACERS[tracer](Model(wave), tuple(draw(device, (3, 4), 4))), draw(device, (3, 4), 4)
    torch.testing.assert_close(results(graph, inputs), results(model, inputs))


def test_inductor_is_told_the_true_strides(wave, device):
    """It asserts them."""
    a, b = draw(device, (4, 3), 4)
    compiled = torch.compile(lambda a, b: wave(a.T, b, a.shape[1]), fullgraph=True)
    torch.testing.assert_close(results(compiled, (a, b)), results(lambda a, b: 3 * torch.sin(a.T * b), (a, b)))


def test_a_traced_backward_pass(wave, device):
    graph = make_fx(lambda *inputs: results(Model(wave), inputs))(*draw(device, (3, 4), 4))
    inputs = draw(device, (3, 4), 4)
    torch.testing.assert_close(graph(*inputs), results(model, inputs))


def test_linearize(wave, device):
    x, v = (tensor.detach() for tensor in draw(device, 4, 4))
    value, along = torch.func.linearize(lambda x: wave(x, 2.0, 3), x)
    torch.testing.assert_close((value, along(v)), (3 * torch.sin(2 * x), 6 * torch.cos(2 * x) * v))


@pytest.mark.parametrize("kind", ["operator", "kernel"])
def test_transforms_of_a_graph(module, wave, kind, device):
    square = rg.torch.function(module.square, outputs={"y": lambda a: 4}, launch=lambda a: (1, 4))
    ours, true = (square, torch.square) if kind == "kernel" else (lambda x: wave(x, 1.0, 1), torch.sin)
    x, v = (tensor.detach() for tensor in draw(device, 4, 4))

    def dual(function):
        with torch.autograd.forward_ad.dual_level():
            return torch.autograd.forward_ad.unpack_dual(function(torch.autograd.forward_ad.make_dual(x, v))).tangent

    for graph in make_fx(lambda x: ours(x))(v), make_fx(lambda x: ours(x), pre_dispatch=True)(v):
        for transform in dual, lambda f: torch.func.jvp(f, (x,), (v,)), lambda f: torch.func.hessian(f)(x):
            torch.testing.assert_close(transform(graph), transform(true))


def test_transforms_within_compile(wave, device):
    def slopes(function):
        return torch.func.vmap(torch.func.grad(function))

    x = draw(device, 3)[0].detach()
    compiled = torch.compile(slopes(lambda x: wave(x, 2.0, 1)), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), 2 * torch.cos(2 * x))


def test_fake_results_are_laid_out_as_real_ones():
    image = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    for dy, a, b in [
        (image, image.half(), torch.ones(3, 1, 1)),
        (torch.ones(4, 2).T.bfloat16(), 2, torch.ones(2, 4).half()),
        (torch.ones(()).expand(2, 3), torch.ones(3, 2).T, 1j),
        (torch.ones(3), torch.ones(3), np.float64(2)),
    ]:
        with FakeTensorMode() as mode:
            fakes = rg.ops.div_grad(*(mode.from_tensor(x) if torch.is_tensor(x) else x for x in (dy, a, b)))
        for fake, real in zip(fakes, rg.ops.div_grad(dy, a, b), strict=True):
            assert (fake.shape, fake.dtype, fake.stride()) == (real.shape, real.dtype, real.stride())
    with FakeTensorMode(), pytest.raises(rg.ArgumentError, match="do not broadcast"):
        rg.ops.tanh_backward(torch.ones(2), torch.ones(3))


@pytest.mark.parametrize("tracer", ["make_fx", "aot_autograd"])
def test_out_and_need(wave, tracer, device):
    def step(x, y):
        rg.ops.tanh_backward(x, 0.5, out=y)
        d_x, d_rate, d_times = wave.pullback(y, x, x, 2, need=[True, False, True])
        assert d_rate is None and d_times is None
        return d_x

    x, y, *examples = (tensor.detach() for tensor in draw(device, 4, 4, 4, 4))
    d_x = TRACERS[tracer](step, examples)(x, y)
    torch.testing.assert_close((y, d_x), (0.75 * x, 1.5 * x * x * torch.cos(x * x)))


def test_a_call_that_cannot_be_recorded_is_refused(module, device):
    gradient, tensors = rg.gradient(module.square), [tensor.detach() for tensor in draw(device, 4, 4, 4, 4)]
    for call in (
        lambda y, x, d_y, d_x: module.square.launch(1, 4, y, x),
        lambda y, x, d_y, d_x: gradient.execute_kernel(1, 4, y, x, d_y, d_x),
        lambda y, x, d_y, d_x: gradient.pullback(1, 4, y, x, seeds={"y": d_y}),
    ):
        call(*tensors)
        with pytest.raises(rg.ArgumentError, match="cannot record"):
            make_fx(call)(*tensors)


def test_a_graph_keeps_its_operator(module):
    graph = make_fx(lambda x: rg.elementwise(module.wave)(x, 1.0, 1))(torch.ones(2))
    gc.collect()
    assert graph(torch.zeros(2)).tolist() == [0, 0]


@pytest.mark.parametrize("tracer", [None, "make_fx", "jit.trace", "aot_autograd"])
def test_the_backward_pass_reads_the_variables_that_the_forward_pass_read(module, tracer, device):
    cubic, (x,) = rg.elementwise(module.cubic), draw(device, 3)
    function = TRACERS[tracer](lambda x: cubic(x), (x,)) if tracer else cubic
    values = []
    for gain, shift in (2.0, 1.0), (5.0, 7.0), (0.0, 0.0):
        module["gain"], module["shift"] = gain, (0.0, shift)
        values.append(function(x))
    torch.testing.assert_close(torch.autograd.grad(sum(values).sum(), x)[0], 21 * x**2 + 16 * x)


def test_higher_orders_read_them_too(module, device):
    cubic, (x,) = rg.elementwise(module.cubic), draw(device, 3)
    module["gain"], module["shift"] = 2.0, (0.0, 3.0)
    value, (slope,) = cubic(x), cubic.pullback(torch.ones_like(x), x)
    _, along = torch.func.linearize(cubic, x.detach())
    _, pull_back = torch.func.vjp(torch.func.vmap(cubic), x)
    module["gain"] = 100.0
    (first,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    module["shift"] = (0.0, 100.0)
    for each in first, pull_back(torch.ones_like(x))[0], along(torch.ones_like(x)):
        torch.testing.assert_close(each, 6 * x**2 + 6 * x)
    for each in first, slope:
        torch.testing.assert_close(torch.autograd.grad(each.sum(), x)[0], 12 * x + 6)


def test_a_kernel_that_changes_a_variable(module):
    cubic, (x,) = rg.elementwise(module.cubic), draw("cpu", 3)
    module["gain"], module["shift"] = 0.0, (0.0, 3.0)
    value = cubic(x)
    module.set_shift.launch(1, 1, 5.0)
    torch.testing.assert_close(torch.autograd.grad((value + cubic(x)).sum(), x)[0], 16 * x)

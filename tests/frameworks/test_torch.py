"""`rg.torch.function` and the operators, against the same computations in plain PyTorch."""

import copy
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import retrograde as rg

WAVE = {"outputs": {"y": lambda a: a.x.shape}, "launch": lambda a: ((a.n + 31) // 32, 32)}


def plain_wave(x, w, scale, n):
    return scale * x.sin() * (1 if w is None else w[torch.arange(n, device=x.device) % 2].view(x.shape))


@pytest.fixture(scope="module")
def wave(module):
    return rg.torch.function(module.wave, **WAVE)


def leaves(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def agree(ours, plain, args, wrt):
    results = []
    for function in ours, plain:
        y = function(*args)
        results.append((y, *torch.autograd.grad(y.cos().sum(), wrt)))
    assert_close(*results)


def test_each_float_reaches_its_own_parameter_on_every_call(device):
    kernel = rg.compile("""
        #include <cuda/std/complex>
        struct Pair { float first; double second; };
        __global__ void k(float* y, const float* x, cuda::std::complex<float> c, Pair p) {
          y[0] = x[0] * c.real() + x[1] * c.imag() + x[2] * p.first + x[3] * p.second;
        }""").k
    function = rg.torch.function(kernel, outputs={"y": lambda a: 1}, launch=lambda a: (1, 1))
    (x,) = leaves(device, 4)
    for c, first, second in (1.0, 2.0, 3.0), (4.0, 5.0, 6.0), (7 + 8j, 9.0, 1.0), (2 + 3j, 4.0, 5.0):
        slopes = torch.tensor([c.real, c.imag, first, second], device=device)
        y = function(x, c, {"second": second, "first": first})
        assert_close((y[0], *torch.autograd.grad(y, x)), (x @ slopes, slopes))


def test_gradients_of_arrays_and_scalars(module, wave, device):
    x, w, scale = leaves(device, (5, 9), 2, ())
    agree(wave, plain_wave, (x.T, w, scale, 45), (x, w, scale))
    agree(wave, plain_wave, (x.detach(), w, 2, 45), w)
    agree(wave, plain_wave, (x[1], None, 0.5, 9), x)
    agree(wave, plain_wave, (x[:0], w, scale, 0), (x, w, scale))
    float_wave = rg.torch.function(module["wave<float>"], **WAVE)
    assert_close(float_wave(x, torch.zeros(0).long(), 2, 45), 2 * x.sin())
    (host_scale,) = leaves("cpu", (), dtype=torch.float64)
    agree(float_wave, plain_wave, (x, w, host_scale, 45), host_scale)
    assert_close(wave(x, n=45, scale=2.0, w=w), plain_wave(x, w, 2, 45))


def test_gradcheck_with_one_tensor_passed_twice(wave, device):
    x, scale = leaves(device, 2, (), dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x, scale: wave(x, x, scale, 2), (x, scale), nondet_tol=1e-12)


@pytest.mark.parametrize("squared", [True, False])
def test_several_outputs(module, device, squared):
    outputs = {"squares": lambda a: a.x.shape if squared else None, "sign": lambda a: len(a.x), "total": lambda a: ()}
    several = rg.torch.function(module.several, outputs=outputs, launch=lambda a: (1, len(a.x), 4 * len(a.x)))
    (x,) = leaves(device, 7)
    total, sign, squares = several(x)
    assert (sign.dtype, sign.tolist(), sign.requires_grad) == (torch.int32, (x > 0).tolist(), False)
    agree(lambda x: several(x)[0], lambda x: (x * x.roll(1)).sum(), [x], x)
    if squared:
        assert_close(torch.autograd.grad(total + squares.sum(), x)[0], x.roll(1) + x.roll(-1) + 2 * x)
    else:
        assert squares is None


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("update", lambda state, x: torch.cat([state[:3] * x[:3], state[3:]])),
        ("overwrite", lambda state, x: torch.cat([3 * x[:3], state[3:]])),
        ("scatter", lambda state, x: torch.cat([state[:1] + x[:3].sum(), state[1:]])),
    ],
)
def test_inout_gives_an_updated_copy(module, device, name, plain):
    step = rg.torch.function(module[name], outputs={"state": "inout"}, launch=lambda a: (1, 3))
    state, x = leaves(device, 4, 4)
    agree(step, plain, (state, x), (state, x))
    agree(step, plain, (state.detach(), x), x)
    agree(step, plain, (x, x), x)


def test_structs_vectors_and_accessors(module, device):
    compound = rg.torch.function(module.compound, outputs={"y": lambda a: (3, 4)}, launch=lambda a: (1, 3))
    x, by, offset = leaves(device, (2, 3), (), 1)

    def plain(x, f):
        return torch.stack([x[:, 0] * 2, x[:, 1] * by, offset.expand(3), -torch.ones(3, device=device)], 1)

    agree(compound, plain, (x.T, {"flip": True, "offset": offset, "by": (2, by)}), (x, by, offset))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_backward_pass_sees_the_constants_of_the_forward(source, device, compiled):
    module = rg.load(source)
    amplify = rg.torch.function(module.amplify, outputs={"y": lambda a: a["in"].shape}, launch=lambda a: (1, 4))
    function = torch.compile(lambda x: amplify(x), backend="aot_eager", fullgraph=True) if compiled else amplify
    (x,), total = leaves(device, 4), 0
    for gain in 2, 5:
        module["gain"] = gain
        total = total + function(x).sum()
    module["gain"] = 100
    assert_close(torch.autograd.grad(total, x)[0], 14 * x)


def test_autocast(module, device):
    wave = rg.torch.function(module["wave<float>"], **WAVE, cast_inputs=torch.float32)
    (x,) = leaves(device, 4, dtype=torch.bfloat16)
    with torch.autocast(device):
        agree(wave, lambda x, *rest: plain_wave(x.float(), *rest), (x, None, 2.0, 4), x)
    with pytest.raises(rg.ArgumentError, match="'x' needs an array of float32"):
        wave(x, None, 2.0, 4)


def test_opcheck(wave, device):
    assert set(torch.library.opcheck(wave, (*leaves(device, (2, 3), 2), 0.5, 6)).values()) == {"SUCCESS"}


def test_torch_compile_with_changing_sizes(wave, device):
    compiled = torch.compile(lambda x, w, scale: 2 * wave(x + 1, w, scale, x.numel()), fullgraph=True)
    for size, scale in (6, 0.5), (50, 1.5), (70, 2.5):
        x, w = leaves(device, size, 2)
        agree(compiled, lambda x, w, scale: 2 * plain_wave(x + 1, w, scale, x.numel()), (x, w, scale), (x, w))


def test_torch_func(wave, device):
    x, w = (leaf.detach() for leaf in leaves(device, (3, 4), 2))
    ours, plain = (
        torch.func.vmap(torch.func.grad(lambda x, w, f=f: f(x, w, 2.0, 4).square().sum(), (0, 1)), (0, None))(x, w)
        for f in (wave, plain_wave)
    )
    assert_close(ours, plain)


def test_an_input_changed_before_the_backward_pass(wave):
    x, w = leaves("cpu", 4, 2)
    y = wave(x, w := w.detach(), 1.0, 4)
    w.zero_()
    with pytest.raises(rg.Error, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outputs": {}}, "outputs needs a dict"),
        ({"outputs": {"yy": "inout"}}, "did you mean 'y'"),
        ({"outputs": {"y": (4,)}}, "needs a function that gives a shape"),
        ({"outputs": {"x": "inout"}}, "writes to 'y', which is not among the outputs"),
        ({"outputs": {"y": lambda a: 4, "n": "inout"}}, "'n' cannot be an output"),
        ({"outputs": {"y": lambda a: a.xx.shape}}, "'xx', which is not an input"),
        ({"outputs": {"y": lambda a: a.x}}, "must give a shape"),
        ({"outputs": {"y": lambda a: (2, -1)}}, "must give a shape"),
        ({"launch": (1, 4)}, "launch needs a function"),
        ({"launch": lambda a: 4}, r"must give \(grid, block\)"),
        ({"launch": lambda a: (a.n / 2, 2)}, r"must give \(grid, block\)"),
        ({"launch": lambda a: (1, 2000)}, "block needs extents"),
        ({"cast_inputs": "half"}, "cast_inputs needs"),
        ({"scratch_limit": -1}, "scratch_limit needs"),
    ],
)
def test_a_bad_definition(module, changes, message):
    with pytest.raises(rg.ArgumentError, match=message):
        rg.torch.function(module["wave<float>"], **WAVE | changes)(torch.ones(4), None, 1.0, 4)


def test_a_bad_call(wave):
    with pytest.raises(rg.ArgumentError, match=r"takes 4 inputs \(x, w, scale, n\), got 1"):
        wave(torch.ones(4))
    with pytest.raises(rg.ArgumentError, match="'w' needs a Tensor"):
        wave(torch.ones(4), torch.ones(2).numpy(), 1.0, 4)
    assert copy.deepcopy([wave]) == [wave]


@pytest.mark.parametrize(("name", "member"), [("torch", "function"), ("jax", "function"), ("onnx", "DivGrad")])
def test_a_framework_that_is_not_installed(name, member):
    script = f"import sys; sys.modules['{name}'] = None; import retrograde; retrograde.{name}.{member}"
    assert (
        f"pip install {'--upgrade ' * (name == 'jax')}{name}"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_streams_and_cuda_graphs(wave, gpu):
    x, w = leaves(gpu, 100, 2)

    def step(function):
        return torch.autograd.grad(function(x, w, 2.0, 100).square().sum(), (x, w))

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x.detach().mul_(2)
        assert_close(step(wave), step(plain_wave))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(wave)
    x.detach().add_(1)
    graph.replay()
    assert_close(captured, step(plain_wave))


TRAINING = """
import sys, torch, retrograde as rg
source, store, device, rank = sys.argv[1:]
wave = rg.torch.function(rg.load(source).wave, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, 2))

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(2, device=device))
    def forward(self, x):
        return wave(x, self.w, 1.0, 2)

torch.distributed.init_process_group("gloo", store=torch.distributed.FileStore(store, 2), rank=int(rank), world_size=2)
model = torch.nn.parallel.DistributedDataParallel(Model())
optimiser = torch.optim.SGD(model.parameters(), 0.3)
for _ in range(30):
    optimiser.zero_grad()
    (model(torch.full((2,), torch.pi / 2, device=device)) - (1 + 4 * int(rank))).square().sum().backward()
    optimiser.step()
print(*model.module.w.tolist())
torch.distributed.destroy_process_group()
"""


def test_training_on_two_processes(source, device, tmp_path):
    command = [sys.executable, "-c", TRAINING, source, tmp_path / "store", device]
    workers = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        for worker in workers:  # alone, one would reach 1 and the other 5
            weights = worker.communicate(timeout=300)[0].split()[-2:]
            assert [float(weight) for weight in weights] == pytest.approx([3, 3])
    finally:
        for worker in workers:
            worker.kill()


def test_elementwise_operators_take_part_in_autograd(module, device):
    softplus = rg.elementwise(module.softplus)
    x, beta = leaves(device, (3, 4), 4, dtype=torch.float64)
    agree(softplus, lambda x, beta: (beta * x).exp().log1p() / beta, (x, beta), (x, beta))
    agree(rg.ops.tanh_backward, lambda g, y: g * (1 - y * y), (x, beta), (x, beta))
    with pytest.raises(rg.ArgumentError, match="autograd cannot follow 'out'"):
        softplus(x, beta, out=torch.empty_like(x))

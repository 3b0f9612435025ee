"""Forward mode and second derivatives through PyTorch, against finite differences and plain PyTorch."""

import re
import sys

import pytest
import torch
from torch.autograd import functional, gradcheck, gradgradcheck
from torch.testing import assert_close
from workloads.cases import WORKLOADS, load

import retrograde as rg


def draw(device, *shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [(0.2 + 0.6 * torch.rand(s, generator=generator, dtype=dtype)).to(device).requires_grad_() for s in shapes]


def in_double(source):
    source = re.sub(r"\b(sqrt|rsqrt|log|exp|erfc|tanh|floor|fmin|fmax|fabs)f\b", r"\1", source)
    return re.sub(r"(?<=[\d.])f\b", "", source).replace("float", "double")


@pytest.mark.parametrize("name", WORKLOADS)
def test_second_derivatives_of_the_workloads(name, device, monkeypatch):
    case = load(name, "small", device)
    function = rg.torch.function(
        rg.compile(in_double(case.source))[name],
        outputs={output: lambda _, shape=shape: shape for output, shape in case.outputs.items()},
        launch=lambda _: (case.grid, case.block),
    )
    parts = [torch.as_tensor(case.inputs[key], dtype=torch.float64, device=device) for key in case.wrt]
    sizes = [part.numel() for part in parts]
    x = torch.cat([part.flatten() for part in parts]).requires_grad_()  # one leaf, so that one tangent kernel serves

    def of_x(function):
        def call(x):
            values = {key: own.view(part.shape) for key, own, part in zip(case.wrt, x.split(sizes), parts, strict=True)}
            return function(*(case.inputs | values).values())

        return call

    def second_derivatives(function):
        outputs = of_x(function)(x)
        loss = sum(output.sin().sum() for output in (outputs if isinstance(outputs, tuple) else [outputs]))
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0].split(sizes)

    for found, true in zip(second_derivatives(function), second_derivatives(case.function), strict=True):
        assert (found - true).norm() < 1e-6 * true.norm()

    # To word a failure, PyTorch would form the whole Jacobian, which takes many minutes.
    monkeypatch.setattr(sys.modules["torch.autograd.gradcheck"], "_run_slow_mode_and_get_error", lambda *_: "")
    torch.manual_seed(0)
    step = 1e-8 if name == "splat" else 1e-6  # the usual step carries some pixel across splat's cut-off
    assert gradgradcheck(of_x(function), [x], eps=step, fast_mode=True, nondet_tol=1e-6)


@pytest.fixture(scope="module")
def wave(module):
    return rg.torch.function(module.wave, outputs={"y": lambda a: a.x.shape}, launch=lambda a: (1, 4))


@pytest.fixture(scope="module")
def softplus(module):
    return rg.elementwise(module.softplus)


def test_every_mode_on_a_kernel(wave, device):
    x, w = draw(device, 4, 2)
    assert gradcheck(wave, (x, w, 2.0, 4), check_forward_ad=True, nondet_tol=1e-12)
    assert gradgradcheck(wave, (x, w, 2.0, 4), check_fwd_over_rev=True, nondet_tol=1e-12)

    functions = lambda x: wave(x, w, 2.0, 4), lambda x: 2 * x.sin() * w.repeat(2)
    assert_close(*(torch.func.jvp(f, (x,), (x * x,)) for f in functions))
    assert_close(*(torch.func.hessian(lambda x, f=f: f(x).prod())(x) for f in functions))
    assert_close(*(torch.func.jacrev(torch.func.hessian(lambda x, f=f: f(x).sum()))(x) for f in functions))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: functional.hvp(lambda x: f(x).prod(), x, x * x),
        lambda f, x: functional.jvp(f, x, x * x),
        lambda f, x: functional.jacobian(f, x, vectorize=True),
        lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
        lambda f, x: functional.hessian(lambda x: f(x).prod(), x, vectorize=True),
        lambda f, x: torch.autograd.grad(functional.jacobian(f, x, vectorize=True, create_graph=True).sum(), x),
        lambda f, x: torch.func.functionalize(lambda x: f(x.clone().mul_(2)))(x),
        lambda f, x: torch.func.grad(lambda x: torch.func.functionalize(f)(x).sum())(x),
    ],
)
@pytest.mark.parametrize("kind", ["kernel", "operator"])
def test_the_older_transforms(wave, softplus, kind, transform, device):
    (x,) = draw(device, 4)
    if kind == "kernel":
        functions = lambda x: wave(x, None, 2.0, 4), lambda x: 2 * x.sin()
    else:
        functions = lambda x: softplus(x, 2.0), lambda x: torch.nn.functional.softplus(x, 2.0)
    assert_close(*(transform(f, x) for f in functions))


def test_tangents_of_inout_and_integer_outputs(module, device):
    outputs = {"total": "inout", "sign": lambda a: 3, "squares": lambda a: None}
    several = rg.torch.function(module.several, outputs=outputs, launch=lambda a: (1, 3, 12))
    x, start = draw(device, 3, (), dtype=torch.float32)
    functions = lambda x: several(x, start)[0], lambda x: start + x @ x.roll(1)
    assert_close(*(torch.func.jvp(f, (x,), (x * x,)) for f in functions))


def test_a_second_derivative_sees_the_constants_of_the_forward(source, device):
    module = rg.load(source)
    amplify = rg.torch.function(module.amplify, outputs={"y": lambda a: 4}, launch=lambda a: (1, 4))
    (x,) = draw(device, 4, dtype=torch.float32)
    module["gain"] = 3
    y = amplify(x)
    module["gain"] = 100
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 108 * x * x)


@pytest.mark.parametrize(
    ("name", "shapes", "dtype"),
    [
        ("div_grad", [(2, 3), (2, 1), 3], torch.float64),
        ("div_grad", [2, 2, 2], torch.complex128),
        ("sigmoid_backward", [2, 2], torch.float64),
        ("tanh_backward", [2, 2], torch.complex128),
        ("logit_backward", [2, 2], torch.float64),
    ],
)
def test_the_ready_operators(name, shapes, dtype, device):
    operands = draw(device, *shapes, dtype=dtype)
    assert gradcheck(getattr(rg.ops, name), operands, check_forward_ad=True)
    assert gradgradcheck(getattr(rg.ops, name), operands)


def test_an_elementwise_operator_under_torch_func(softplus, device):
    (x,) = draw(device, 3)
    functions = lambda x: softplus(x, 2.0).prod(), lambda x: torch.nn.functional.softplus(x, 2.0).prod()
    assert_close(*(torch.func.hessian(f)(x) for f in functions))

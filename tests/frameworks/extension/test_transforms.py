"""An extension under PyTorch's tracers and transforms."""

import pytest
import torch
from torch.testing import assert_close


def loss_of(function):
    return lambda x: function(x).cos().sum()


def sample(device, *shape):
    return torch.linspace(-1, 2, torch.Size(shape).numel(), dtype=torch.float64, device=device).view(shape)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_with_changing_sizes(ext, backend, device):
    compiled = torch.compile(loss_of(lambda x: ext.row_by_row(ext.ripple(x, 2, None))), backend=backend, fullgraph=True)
    plain = loss_of(lambda x: torch.cat([(2 * x[1:]).sin().sin(), torch.full_like(x[:1], 7)]))
    for columns in 4, 40, 50:
        x = sample(device, 3, columns).requires_grad_()
        assert_close(*((value := f(x), torch.autograd.grad(value, x)) for f in (compiled, plain)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.vmap(torch.func.grad(loss_of(f)))(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.hessian(loss_of(f))(x),
        lambda f, x: torch.autograd.functional.hvp(loss_of(f), x, x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.func.functionalize(f)(x),
    ],
)
def test_transforms(ext, transform, device):
    functions = lambda x: ext.ripple(x, 2, None), lambda x: (2 * x).sin()
    assert_close(*(transform(f, sample(device, 2, 4)) for f in functions))


def test_meta_tensors(ext):
    lengths, largest = ext.norms(sample("meta", 3, 4))
    assert (lengths.is_meta, lengths.shape, largest.dtype) == (True, (3,), torch.int32)


def test_a_step_in_a_cuda_graph(ext, gpu):
    x = sample(gpu, 40).requires_grad_()

    def step():
        return torch.autograd.grad(ext.ripple(x, 2, None).sum(), x)[0]

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        gradient = step()
    x.detach().mul_(3)
    graph.replay()
    assert_close(gradient, 2 * (2 * x).cos())

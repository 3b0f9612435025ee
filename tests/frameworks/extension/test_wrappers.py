"""Each wrapper's values and gradients, against the same mathematics in float64 PyTorch."""

import pytest
import torch

import retrograde as rg


def leaves(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(s, generator=generator, dtype=torch.float64).to(device).requires_grad_() for s in shapes]


def agree(ours, truth, inputs):
    results = []
    for function in (ours, truth):
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        floats = [one for one in outputs if one.is_floating_point()]
        loss = sum((one * torch.arange(1, one.numel() + 1).to(one).view(one.shape).cos()).sum() for one in floats)
        results.append((outputs, torch.autograd.grad(loss, inputs)))
    torch.testing.assert_close(*results)


def test_dispatch_on_dtype_and_on_an_optional(ext, device):
    x, shift = leaves(device, (5, 9), (1,))
    agree(lambda x: ext.ripple(x, 3, None), lambda x: (3 * x).sin(), [x])
    agree(lambda x, s: ext.ripple(x, 3, s), lambda x, s: (3 * x).sin() + s, [x, shift])
    half = x.detach().half().requires_grad_()
    agree(lambda x: ext.ripple(x, 1, None), lambda x: x.double().sin().half(), [half])


def test_a_number_passed_as_a_tensor_gets_a_gradient(ext, device):
    agree(lambda x, rate: ext.ripple(x, rate, None), lambda x, rate: (rate * x).sin(), leaves(device, (7,), ()))


def test_an_empty_tensor(ext, device):
    assert ext.ripple(torch.empty(0, 3, dtype=torch.float64, device=device), 1, None).shape == (0, 3)


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1].expand(3, -1)], ids=range(4)
)
def test_an_accessor_takes_any_strides(ext, device, view):
    agree(
        lambda x: ext.norms(view(x)),
        lambda x: (view(x).norm(dim=1), view(x).argmax(1).int()),
        leaves(device, (4, 6)),
    )


def test_tensor_operations_run_in_pytorch(ext, device):
    def truth(x, w, b):
        z = torch.addmm(b, x, w.T)
        y = z.sin()
        top, product = y.max(1).values, y @ w
        y = torch.cat([2 * y[:, :1], y[:, 1:]], 1)
        y = torch.cat([y[:1], 1 - y[:1], y[2:]])
        return y.view(-1).float(), top * 3 + y.sum(1), torch.cat([product[:, 1:], z], 1)

    agree(ext.layer, truth, leaves(device, (3, 4), (5, 4), (5,)))


def test_a_written_argument_keeps_the_rest_and_its_gradient(ext, device):
    def ours(x, start):
        out = start * 2
        assert ext.write_into(x, out, 3) == 3
        return out

    agree(ours, lambda x, start: torch.cat([x[:3].sin(), 2 * start[3:]]), leaves(device, (5,), (5,)))


def test_one_tensor_for_input_and_output(ext, device):
    def ours(x):
        x = x.clone()
        ext.write_into(x, x, 5)
        return x

    agree(ours, torch.sin, leaves(device, (5,)))


def test_buffers_that_swap(ext, device):
    def ours(x):
        u, other = x.clone(), torch.empty_like(x)
        ext.ping_pong(u, other, 3)
        return u, other

    for _ in range(2):  # the first call finds out what it must copy
        agree(ours, lambda x: (x.sin().sin(), x.sin().sin().sin()), leaves(device, (6,)))


def test_pointers_with_offsets(ext, device):
    agree(ext.row_by_row, lambda x: torch.cat([x[1:].sin(), torch.full_like(x[:1], 7)]), leaves(device, (4, 3)))

    def ours(x):
        x = x.clone()
        ext.first_half_to_second(x)
        return x

    agree(ours, lambda x: torch.cat([x[:3], x[:3].sin()]), leaves(device, (6,)))


def test_a_struct_of_untyped_pointers_writes_to_a_column(ext, device):
    def ours(x, table):
        table = table.clone()
        ext.add_squares(x, table[:, 1])
        return table

    column = torch.tensor([0, 1, 0], device=device)
    agree(ours, lambda x, table: table + 0.5 * x[:, None] ** 2 * column, leaves(device, (4,), (4, 3)))


def test_a_lambda_is_passed_to_a_kernel(ext, device):
    agree(ext.by_lambda, lambda x, scale: scale * x.exp(), leaves(device, (9,), ()))


def test_a_number_read_from_a_tensor_keeps_its_gradient(ext, device):
    agree(ext.normalised, lambda x: (x / x.abs().max().sqrt()).sin() * x.abs().max(), leaves(device, (9,)))


def test_the_runtime_allocates_fills_and_copies(ext, device):
    agree(ext.through_scratch, lambda x: torch.cat([x.new_tensor([5]), x[:-1].sin()]), leaves(device, (4,)))


def test_a_constant_set_from_a_tensor_gets_a_gradient(ext, device):
    def in_two_calls(x, taps):
        ext.set_taps(taps)
        return ext.filter(x, None)

    for ours in (ext.filter, in_two_calls):
        agree(ours, lambda x, taps: taps[0] * x[:-1] + taps[1] * x[1:] + taps[2], leaves(device, (6,), (3,)))


def test_launchers_in_another_file(ext, device):
    inputs = leaves(device, (40,))
    agree(lambda x: ext.cube(x, ext.Sign.kept), lambda x: x**3, inputs)
    agree(lambda x: ext.cube(x, ext.Sign.flipped), lambda x: -(x**3), inputs)
    agree(ext.cube, lambda x: x**3, inputs)


def test_pybind_gives_names_keywords_and_defaults(ext):
    (x,) = leaves("cpu", (3,))
    torch.testing.assert_close(ext.wave(x), (2 * x).sin())
    torch.testing.assert_close(ext.wave(rate=5, x=x), (5 * x).sin())
    torch.testing.assert_close(ext.cpu.halve(x), x / 2)  # it checks for a CPU tensor
    assert (ext.version, ext.__doc__) == (3, "An extension of three files")
    with pytest.raises(rg.Error, match="'Settings' is a class"):
        ext.Settings()


def test_torch_library_defines_operators(ext, device):
    inputs = leaves(device, (3,))
    agree(torch.ops.rg_tests.rippled, lambda x: (3 * x).sin(), inputs)
    agree(lambda x: ext.rippled(x, rate=4), lambda x: (4 * x).sin(), inputs)
    agree(torch.ops.rg_tests.halved, lambda x: x / 2, leaves("cpu", (3,)))

"""Shapes, strides and types against PyTorch in float64."""

import random

import pytest
import torch

import retrograde as rg

REAL = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]


def wide(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def uniform(shape, dtype, device):
    return (torch.rand(shape, dtype=torch.complex128 if dtype.is_complex else torch.float64) + 0.5).to(device, dtype)


def random_view(chance, shape, dtype, device):
    """Plain, or any mixture of transposed, sliced, expanded and misaligned."""
    if chance.random() < 0.4:
        return uniform(shape, dtype, device)
    order = chance.sample(range(len(shape)), len(shape)) if chance.random() < 0.5 else range(len(shape) - 1, -1, -1)
    strides, reach = [0] * len(shape), 1
    for axis in order:
        if chance.random() < 0.9:
            strides[axis] = reach * chance.choice([1, 1, 1, 1, 2])
            reach = strides[axis] * (shape[axis] + chance.choice([0, 0, 0, 1]))
    offset = chance.choice([0, 0, 1, 2])
    return uniform(reach + offset, dtype, device).as_strided(shape, strides, offset)


def random_shapes(chance, count):
    shape = [chance.choice([1, 2, 3, 4, 7, 8, 16, 24, 67, 256]) for _ in range(chance.randint(1, 5))]
    while torch.Size(shape).numel() > 20_000:
        shape.pop(0)
    return [[n if chance.random() < 0.7 else 1 for n in shape][chance.choice([0, 0, 1]) :] for _ in range(count)]


def assert_sum_of(result, terms, shape):
    """Within one rounding to the result's type, and a few of each term in the type that it was computed in."""
    assert result.shape == tuple(shape)
    computed = min(torch.finfo(result.dtype).eps, torch.finfo(torch.float32).eps)
    expected, info = terms.sum_to_size(shape), torch.finfo(result.dtype)
    allowed = info.eps / 2 * expected.abs().clamp(min=info.tiny) + 6 * computed * terms.abs().sum_to_size(shape)
    assert ((wide(result) - expected).abs() <= allowed).all()


def check_div_grad(dy, a, b, need=(True, True)):
    da, db = rg.ops.div_grad(dy, a, b, need=need)
    x, y = (wide(operand).expand(dy.shape).clone().requires_grad_() for operand in (a, b))
    terms = torch.autograd.grad(x / y, (x, y), wide(dy))
    for result, term, operand, needed in zip((da, db), terms, (a, b), need, strict=True):
        assert (result is not None) == needed
        if needed:
            assert (result.dtype, result.device) == (dy.dtype, dy.device)
            assert_sum_of(result, term, operand.shape)


@pytest.mark.parametrize("seed", range(24))
def test_div_grad_on_random_layouts(device, seed):
    chance = random.Random(seed)
    dtype, shapes = (REAL + COMPLEX)[seed % 6], random_shapes(chance, 2)
    dy, a, b = (random_view(chance, shape, dtype, device) for shape in (torch.broadcast_shapes(*shapes), *shapes))
    check_div_grad(dy, a, b, chance.choice([(True, True), (True, True), (True, False), (False, True)]))


@pytest.mark.parametrize(
    ("shapes", "dtype"),
    [
        ([((n,), (n,)) for n in (1, 3, 1024, 5003)], torch.float32),
        ([((), (n,)) for n in (2, 9, 70_001)], torch.float16),
        ([((rows, n), (rows, 1)) for rows, n in ((37, 64), (3, 4100), (2, 70_000), (700, 4))], torch.float32),
        ([((rows, n), (n,)) for rows, n in ((370, 64), (2, 4096), (9000, 8), (33, 24))], torch.bfloat16),
        ([((n, 3), (3,)) for n in (30_000, 30_001, 30_003)] + [((301, 257), (257,))], torch.float32),
        ([((n, 40, 7, 7), (40, 1, 1)) for n in (2, 64)] + [((3, 5, 16, 16), (5, 1, 1))], torch.float32),
        ([((5, 1, 40, 16), (1, 33, 1, 16)), ((9, 1, 130, 64), (1, 7, 1, 64))], torch.float16),
        ([((301, 1), (1, 404)), ((301, 1), (1, 403))], torch.float32),
        ([((2, 1) * 6, (1, 2) * 6)], torch.float64),
    ],
    ids=["same", "scalar", "rows", "columns", "odd columns", "channels", "both", "outer", "rank 12"],
)
def test_div_grad_on_each_kind_of_broadcast(device, shapes, dtype):
    for pair in shapes:
        dy, a, b = (uniform(shape, dtype, device) for shape in (torch.broadcast_shapes(*pair), *pair))
        check_div_grad((dy - 1) / 16, a, b)


@pytest.mark.parametrize(
    "masks", [("11", "01"), ("11", "10"), ("10", "01"), ("101", "011"), ("110", "101")], ids="-".join
)
def test_div_grad_on_many_sizes(device, masks):
    """Sizes choose the block's shape and its steps but seldom a new kernel, so many cost little."""
    chance = random.Random(0)
    for _ in range(24):
        shape = [chance.choice([2, 5, 17, 33, 70, 300]) for _ in masks[0][1:]] + [8 * chance.choice([1, 2, 3, 9, 40])]
        if torch.Size(shape).numel() < 100_000:
            shapes = [[n if kept == "1" else 1 for n, kept in zip(shape, mask, strict=True)] for mask in masks]
            dy, a, b = (uniform(own, torch.float16, device) for own in (shape, *shapes))
            check_div_grad(dy / 16, a, b)


ACTIVATIONS = {
    "sigmoid_backward": lambda g, y: g * ((1 - y) * y).conj(),
    "tanh_backward": lambda g, y: g * (1 - y * y).conj(),
}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("seed", range(14))
def test_activations_on_random_layouts(device, seed):
    chance = random.Random(100 + seed)
    dtype, name = [*REAL, *COMPLEX, torch.complex32][seed // 2], list(ACTIVATIONS)[seed % 2]
    g, y = (random_view(chance, shape, dtype, device) for shape in random_shapes(chance, 2))
    result, expected = getattr(rg.ops, name)(g, y), ACTIVATIONS[name](wide(g), wide(y))
    assert result.dtype == dtype
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(wide(result), expected, rtol=eps, atol=16 * min(eps, 2**-23))


@pytest.mark.parametrize("shape", [(136, 264), (35, 67)])
def test_a_transposed_operand(device, shape):
    g, y = uniform(shape, torch.bfloat16, device), uniform(shape[::-1], torch.bfloat16, device).T
    assert torch.equal(rg.ops.tanh_backward(g, y), (wide(g) * (1 - wide(y) ** 2)).float().bfloat16())
    check_div_grad(g, y, uniform(shape[1:], torch.bfloat16, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_results_are_within_one_ulp_for_every_value(device, dtype):
    every = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16, device=device).view(dtype)
    g = uniform(every.shape, dtype, device)
    unit = torch.where(every.abs() <= 1, every, 0.5)
    pairs = [
        (rg.ops.tanh_backward(g, unit), ACTIVATIONS["tanh_backward"](wide(g), wide(unit))),
        (rg.ops.sigmoid_backward(g, unit), ACTIVATIONS["sigmoid_backward"](wide(g), wide(unit))),
        (rg.ops.logit_backward(g, every), torch.ops.aten.logit_backward(wide(g), wide(every))),
        *zip(rg.ops.div_grad(g, g, every), (wide(g) / wide(every), -((wide(g) / wide(every)) ** 2)), strict=True),
    ]
    for result, exact in pairs:
        expected = exact.to(dtype)
        assert torch.equal(result.isnan(), expected.isnan())
        apart = (result.view(torch.int16).int() - expected.view(torch.int16).int()).abs()
        assert apart[~expected.isnan() & (result != expected)].le(1).all()


def test_float32_division_is_correctly_rounded(device):
    special = torch.tensor([0.0, -0.0, 1.0, -3.0, torch.inf, -torch.inf, torch.nan, 1e-45, 1e-39, 1e38, 3.4e38])
    anything = torch.randint(-(1 << 31), 1 << 31, (1 << 18, 2), dtype=torch.int32).view(torch.float32)
    dy, b = torch.cat([torch.cartesian_prod(special, special), anything]).T.contiguous().to(device)
    result, expected = rg.ops.div_grad(dy, b, b, need=(True, False))[0], dy / b
    tiny = (expected != 0) & (expected.abs() < 2**-100)
    torch.testing.assert_close(result, expected, rtol=2**-23, atol=2**-149, equal_nan=True)
    exact = ~tiny & ~expected.isnan() & (expected != 0)
    assert torch.equal(result[exact], expected[exact])
    assert torch.equal(result.signbit()[~expected.isnan()], expected.signbit()[~expected.isnan()])


@pytest.mark.parametrize(("a", "b"), [((1 << 20,), ()), ((1 << 17, 8), (8,)), ((2048, 1), (1, 512))])
def test_sums_are_repeatable_and_lose_no_more_than_a_pairwise_sum(device, a, b):
    """Equal terms are the worst case: a plain running sum of them is off by thousands of ulp."""
    shape = torch.broadcast_shapes(a, b)
    a, b = -torch.ones(a, device=device), torch.ones(b, device=device)
    tenths = torch.full(shape, 0.1, device=device)
    db, expected = rg.ops.div_grad(tenths, a, b)[1], wide(tenths).sum_to_size(b.shape)
    assert ((db - expected).abs() <= 2 * 2**-23 * expected).all()
    noise = torch.randn(shape, device=device)
    first = rg.ops.div_grad(noise, a, b)
    for _ in range(2):
        assert all(map(torch.equal, rg.ops.div_grad(noise, a, b), first))


def test_an_infinite_term_gives_an_infinite_sum(device):
    dy, one = torch.ones(70_000, device=device), torch.ones((), device=device)
    dy[5] = torch.inf
    assert rg.ops.div_grad(dy, torch.ones_like(dy), one)[1] == -torch.inf

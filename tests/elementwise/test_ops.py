"""What rg.ops promises beyond its formulas: edge values, types, memory order, `out`, and errors."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import retrograde as rg
from retrograde.elementwise import source
from retrograde.runtime.device import CPU, get_device


@pytest.mark.parametrize(
    ("dtype", "a", "b", "which", "expected"),
    [
        (torch.float32, 2.0**70, 2.0**70, 1, -(2.0**-70)),
        (torch.float16, 512.0, 512.0, 1, -(2.0**-9)),
        (torch.float16, 1.0, [1.0] * 4096, 0, 4096.0),
        (torch.complex64, 0.0, 2.0**-80, 0, 2.0**80),
    ],
)
def test_div_grad_neither_overflows_nor_saturates(device, dtype, a, b, which, expected):
    a, b = (torch.tensor(value, dtype=dtype, device=device) for value in (a, b))
    assert rg.ops.div_grad(torch.ones_like(b), a, b)[which].item() == expected


def test_empty_arrays(device):
    empty, row = torch.ones(0, 3, device=device), torch.ones(3, device=device)
    da, db = rg.ops.div_grad(empty, empty, row)
    assert (da.shape, db.tolist(), db.device) == ((0, 3), [0, 0, 0], row.device)
    assert rg.ops.tanh_backward(empty, row).shape == (0, 3)
    assert rg.ops.div_grad(empty, empty, 2.0)[1].item() == 0


def test_tanh_backward_of_a_transposed_view_and_of_a_complex_number():
    y = np.array([[0, 0.5], [0, 0]], np.float32).T
    assert rg.ops.tanh_backward(np.ones((2, 2), np.float32), y).tolist() == [[1, 1], [0.75, 1]]
    assert rg.ops.tanh_backward(1, np.array(0.5 + 0.5j, np.complex64)) == 1 + 0.5j


@pytest.mark.parametrize("eps", [None, -1.0, 0.0, 0.1, 0.25, 0.6])
def test_logit_backward_at_its_edges(device, eps):
    x = torch.tensor([-0.5, 0.0, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1.0, 1.5, math.inf] + [math.nan] * 67, device=device)
    low = torch.tensor(max(eps or 0, 0), dtype=x.dtype)
    outside = math.nan if eps is None or eps < 0 else 0.0
    expected = torch.where((x < low) | (x > 1 - low), outside, -2 / (x * (1 - x)))
    torch.testing.assert_close(rg.ops.logit_backward(torch.full_like(x, -2), x, eps), expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_types_promote_as_in_pytorch():
    from retrograde.elementwise.operands import Operand, promoted_type

    types = [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    types += [torch.complex32, torch.complex64, torch.complex128]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in types for shape in ((), (2,))]
    for first in tensors:
        for second in [*tensors, True, 2, 2.5, 2j]:
            expected = torch.result_type(first, second)
            if expected.is_floating_point or expected.is_complex:
                promoted = promoted_type("f", [Operand("f", "x", value) for value in (first, second)])
                assert f"torch.{promoted}" == str(expected).replace("bcomplex32", "complex64"), (first, second)


def test_mixed_types_and_numbers(device):
    dy, a = torch.full((5,), 3, dtype=torch.float16, device=device), torch.arange(5, device=device)
    da, db = rg.ops.div_grad(dy, a, 2)
    assert (da.dtype, da.tolist(), db.dtype, db.shape, db.item()) == (dy.dtype, [1.5] * 5, dy.dtype, (), -7.5)
    assert rg.ops.div_grad(dy, a, 4)[0].tolist() == [0.75] * 5
    result = rg.ops.sigmoid_backward(2j, dy.float())
    assert (result.dtype, result.tolist()) == (torch.complex64, [-12j] * 5)


def test_numbers_alone_give_numpy_results():
    da, db = rg.ops.div_grad(1.0, 1.0, 3.0)
    assert (type(da), da.dtype, da.item(), db.item()) == (np.ndarray, np.float64, 1 / 3, pytest.approx(-1 / 9, 1e-15))


def test_numpy_views_that_pytorch_lacks():
    values = np.linspace(0.1, 0.9, 24).reshape(4, 6)
    record = np.zeros(6, [("tag", "i1"), ("value", "f8")])
    record["value"] = values[0]
    off_by_a_byte = np.frombuffer(b"\0" + values.tobytes(), offset=1).reshape(4, 6)
    da, db = rg.ops.div_grad(values[::-1, ::-1], off_by_a_byte, record["value"])
    np.testing.assert_allclose(da, values[::-1, ::-1] / values[0], rtol=1e-15)
    np.testing.assert_allclose(db, (-da * values / values[0]).sum(0), rtol=1e-14)


def test_bfloat16_in_numpy():
    y = np.array([0.5, 0.25], ml_dtypes.bfloat16)
    result = rg.ops.tanh_backward(np.ones_like(y), y)
    assert (result.dtype, result.tolist()) == (y.dtype, [0.75, 0.9375])


def test_a_lazy_conjugate_is_honoured(device):
    z = torch.tensor([1 + 2j, 3 - 1j], device=device)
    torch.testing.assert_close(rg.ops.tanh_backward(z, z.conj()), z * (1 - z * z))


def test_results_keep_the_memory_order_of_their_inputs(device):
    x = torch.rand(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last) + 1
    assert rg.ops.tanh_backward(x, x).stride() == x.stride()
    spread = torch.ones((), device=device).expand(x.shape)  # what the gradient of a sum is
    da, db = rg.ops.div_grad(spread, x, x[0, :, :1, :1].clone())
    assert da.stride() == x.stride()
    assert db.is_contiguous()
    columns = np.ones((3, 5), np.float32, order="F")
    assert rg.ops.tanh_backward(columns, columns).flags.f_contiguous


def test_out_may_be_exactly_an_input_or_lie_between_its_elements(device):
    g, y = torch.rand(2, 1031, device=device).unbind()
    g, y = g.clone(), y.clone()
    expected = rg.ops.tanh_backward(g, y)
    assert rg.ops.tanh_backward(g, y, out=g) is g
    assert torch.equal(g, expected)
    pairs = torch.full((9, 2), 0.5, device=device)
    rg.ops.tanh_backward(pairs[:, 0], pairs[:, 0], out=pairs[:, 1])
    assert pairs.tolist() == [[0.5, 0.375]] * 9


def test_a_new_size_needs_no_new_kernel(monkeypatch):
    device, texts = get_device(CPU), set()
    load = device.load
    monkeypatch.setattr(device, "load", lambda code: texts.add(code.text) or load(code))
    rg.ops._operator.cache_clear()
    counts = []
    for n in (2, 7, 1000, 100_003):
        x, table = torch.ones(n), torch.ones(n, 8)
        assert rg.ops.div_grad(x, x, x[0])[1] == -n
        assert rg.ops.div_grad(table, table, table[0])[1].tolist() == [-n] * 8
        counts.append(len(texts))
    assert counts[0] == counts[-1] > 0


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(source, "NARROW_LIMIT", 0)
    dy = torch.randint(9, (6, 5, 3, 8), device=device).float()
    da, db = rg.ops.div_grad(dy, torch.ones(6, 1, 3, 8, device=device), torch.ones(5, 1, 8, device=device))
    assert torch.equal(da, dy.sum(1, keepdim=True))
    assert torch.equal(db, -dy.sum((0, 2)).view(5, 1, 8))


ROW, TABLE, INTEGERS = np.ones(3, np.float32), np.ones((2, 3), np.float32), np.ones(3, np.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rg.ops.div_grad(TABLE, TABLE, TABLE.T), r"do not broadcast: 'a' is \(2, 3\), 'b' is \(3, 2\)"),
        (lambda: rg.ops.div_grad(ROW, TABLE, ROW), r"'dy' must have the shape \(2, 3\) .* got \(3,\)"),
        (lambda: rg.ops.div_grad(TABLE, ROW, ROW), r"'dy' must have the shape \(3,\) .* got \(2, 3\)"),
        (lambda: rg.ops.div_grad(INTEGERS, INTEGERS, 2), "all are integers: 'dy' is int32, 'a' is int32, 'b' is int64"),
        (lambda: rg.ops.div_grad(ROW, ROW, ROW, need=(True,)), "need must be 2 booleans"),
        (lambda: rg.ops.div_grad(ROW, ROW, ROW, need=True), "need must be 2 booleans"),
        (lambda: rg.ops.div_grad(ROW, ROW, 1 << 70), "'b' must fit in int64"),
        (lambda: rg.ops.logit_backward(INTEGERS, INTEGERS, 0.1), "all are integers"),
        (lambda: rg.ops.logit_backward(ROW, ROW + 0j), "logit_backward takes no complex .* 'x' is complex64"),
        (lambda: rg.ops.logit_backward(ROW, ROW, "small"), "'eps' must be an array or a number, got str"),
        (lambda: rg.ops.tanh_backward(ROW, [1.0]), "'output' must be an array or a number, got list"),
        (lambda: rg.ops.tanh_backward(ROW, ROW.astype(">f4")), "'output' must hold numbers in native byte order"),
        (lambda: rg.ops.tanh_backward(ROW, ROW, out=1.0), "'out' must be an array"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises(rg.ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("choose_out", "message"),
    [
        (lambda memory: memory[20:28], r"must be float32 of shape \(3, 3\), got float32 of shape \(8,\)"),
        (lambda memory: memory[20:29].reshape(3, 3).view(np.int32), "must be float32 .* got int32"),
        (lambda memory: memory[1:10].reshape(3, 3), "partly overlaps 'grad_output'"),
        (lambda memory: memory[:9].reshape(3, 3).T, "partly overlaps 'grad_output'"),
        (lambda memory: memory[12:21].reshape(3, 3), "partly overlaps 'output'"),
        (lambda memory: np.lib.stride_tricks.as_strided(memory[20:], (3, 3), (4, 4)), "overlap each other"),
        (lambda memory: np.broadcast_to(memory[20:29].reshape(3, 3), (3, 3)), "read-only"),
    ],
)
def test_a_bad_out_is_refused_before_anything_is_written(choose_out, message):
    memory = np.full(32, 0.5, np.float32)
    with pytest.raises(rg.ArgumentError, match=message):
        rg.ops.tanh_backward(memory[:9].reshape(3, 3), memory[12:15], out=choose_out(memory))
    assert (memory == 0.5).all()

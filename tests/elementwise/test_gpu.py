"""What only a GPU can show: huge arrays, CuPy, streams and graphs."""

import numpy as np
import pytest
import torch

import retrograde as rg

pytestmark = pytest.mark.usefixtures("gpu")


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    rows, columns = 32776, 65536
    ones = torch.ones(rows, columns, dtype=torch.bfloat16, device="cuda")
    y = torch.zeros_like(ones)
    y[-1, -3] = 0.5
    for operand, place in ((y, (-1, -3)), (y.view(columns, rows).T, (-3, -1))):
        result = rg.ops.tanh_backward(ones, operand)
        assert (result[place].item(), result.max().item()) == (0.75, 1)
        result[place] = 1
        assert result.min() == 1
        del result
    for shape, place in (((), ()), ((rows, 1), (-1, 0)), ((columns,), -3)):
        da, db = rg.ops.div_grad(ones, y, torch.full(shape, 2.0, dtype=ones.dtype, device="cuda"))
        assert da.min() == da.max() == 0.5
        assert db[place] == db.sum() == -0.125
        del da
    del ones, y, operand
    torch.cuda.empty_cache()


def test_cupy_with_reversed_and_transposed_views():
    cupy = pytest.importorskip("cupy")
    dy, a = np.random.default_rng(0).uniform(1, 2, (2, 700, 300))
    da, db = rg.ops.div_grad(cupy.asarray(dy).T, cupy.asarray(a)[::-1, ::-1].T, cupy.asarray(a)[::-1, 0])
    assert isinstance(da, cupy.ndarray)
    assert da.flags.f_contiguous
    np.testing.assert_allclose(da.get(), dy.T / a[::-1, 0], rtol=1e-15)
    np.testing.assert_allclose(db.get(), (-dy.T * a[::-1, ::-1].T / a[::-1, 0] ** 2).sum(0), rtol=1e-14)


def test_a_call_goes_to_the_current_stream_and_can_be_captured():
    dy, b = torch.ones(4096, 256, device="cuda"), torch.ones(256, device="cuda")
    rg.ops.div_grad(dy, dy, b)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        db = rg.ops.div_grad(dy, dy, b)[1]
    b.fill_(2)
    graph.replay()
    assert db.tolist() == [-1024] * 256


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(rg.ArgumentError, match="'grad_output' is on GPU 0, 'output' is on the CPU"):
        rg.ops.tanh_backward(torch.ones(3, device="cuda"), torch.ones(3))

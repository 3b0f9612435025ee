"""`tune=True`. Without a GPU the CPU stands in for one, and a made-up clock says which schedule is fastest."""

import functools
from unittest import mock

import pytest
import torch
from harness import assert_near, normal, schedule_of

import retrograde as rg
from retrograde.dispatch import tuning
from retrograde.runtime.device import CPU, get_device

SOURCE = "__global__ void scale(float* y, const float* x, float a) { y[threadIdx.x] = a * sinf(x[threadIdx.x]); }"


@functools.cache
def kernel():
    return rg.compile(SOURCE).scale


@pytest.fixture
def timed(request):
    """The kernels that were timed. The one with room for 768 threads is the fastest."""
    texts, really = [], tuning._Tuner.seconds

    def seconds(tuner, replay, hopeless=None):
        if not texts:
            assert really(tuner, replay) > 0
        texts.append(text := replay.executable.plan.kernels[-1].text)
        return 1 if "__launch_bounds__(64, 12)" in text else 2

    with (
        mock.patch.object(get_device(CPU), "model", request.node.name),
        mock.patch.object(tuning._Tuner, "seconds", seconds),
    ):
        yield texts


def test_the_winner_is_used_and_remembered_and_no_array_is_touched_by_the_search(timed):
    x, y, d_y, d_x = (normal(64, seed=n) for n in range(4))
    d_a, wanted, grad = torch.zeros(1), d_x + 2 * d_y * x.cos(), rg.gradient(kernel(), tune=True)
    grad.execute_kernel(1, 64, y, x, 2.0, seed := d_y.clone(), d_x, d_a)
    assert_near(d_x, wanted)
    assert_near(d_a, (d_y * x.sin()).sum())
    assert torch.equal(y, normal(64, seed=1)) and not seed.any()
    assert len(timed) == len(set(timed)) > 3

    assert_near(grad.vjp(1, 64, y, x, 2.0)({"y": d_y})["x"], 2 * d_y * x.cos())
    timed.clear()
    steps = schedule_of(rg.gradient(kernel(), tune=True), 1, 64, y, x, 2.0).steps
    assert [dict(step.factors) for step in steps if step.name == "limit registers"] == [{"threads": 768}]
    assert not timed


@pytest.mark.parametrize(("options", "capturing"), [({"deterministic": True}, False), ({}, True)])
def test_it_is_off_under_deterministic_and_in_a_capture(timed, options, capturing):
    x, seed = normal(64), normal(64, seed=1)
    with mock.patch.object(get_device(CPU), "is_capturing", return_value=capturing):
        found = rg.gradient(kernel(), tune=True, **options).pullback(1, 64, x.clone(), x, 2.0, seeds={"y": seed})
    assert_near(found["x"], 2 * seed * x.cos())
    assert not timed


def test_it_takes_only_a_bool():
    with pytest.raises(rg.ArgumentError, match="tune needs True or False"):
        rg.gradient(kernel(), tune="yes")


def test_a_tuned_gradient_is_right(device):
    x, seed = normal(64).to(device), normal(64, seed=1).to(device)
    found = rg.gradient(kernel(), tune=True).pullback(1, 64, x.clone(), x, 2.0, seeds={"y": seed})
    assert_near(found["x"], 2 * seed * x.cos())


@pytest.mark.parametrize(("hopeless", "batches"), [(0.5, 2), (2, 5)])
def test_a_hopeless_candidate_runs_only_twice(hopeless, batches):
    stopwatch = mock.Mock(**{"batch.return_value": 1.0})
    assert tuning.Stopwatch.seconds(stopwatch, None, hopeless) == 1
    assert stopwatch.batch.call_count == batches

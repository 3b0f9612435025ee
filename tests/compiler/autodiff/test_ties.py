"""Threads that compute one maximum credit the same elements, so that a smooth whole stays right at a tie."""

import pytest
import torch
from harness import Launch, assert_near, gradient, kernels, normal

import retrograde as rg

WAYS = [
    "warp_butterfly",
    "warp_tree",
    "warp_rotation",
    "warp_own_first",
    "warp_from_both_sides",
    "warp_group",
    "two_butterflies",
    "own_warp_first",
    "the_other_warp",
    "broadcast_then_own_first",
    "partials_then_own_first",
    "rotated_scan",
    "shared_butterfly",
    "shared_tree",
    "block_reduce",
    "each_reads_the_row",
]
FIXED = ["warp_butterfly_with_an_index", "warp_greater", "guarded_scan", "shared_butterfly_that_stores_only_gains"]
SPELLINGS = ["SelectLast", "Branch", "Standard", "KeepsNan", "Halves", "NegatedMinimum"]
CASES = [
    *((way, op) for way in WAYS for op in ("Select", "Call")),
    *((way, "Select") for way in FIXED),
    *((way, op) for way in ("warp_butterfly", "own_warp_first") for op in SPELLINGS),
]


def tied():
    x = normal(64).mul(4).round() / 4
    x[[3, 4, 20, 37, 62]] = 8
    return x


@pytest.mark.parametrize(("way", "op"), CASES)
def test_all_threads_credit_the_same_elements(way, op, device):
    kernel, x = kernels("ties")[f"by_{way}<{op}>"], tied().to(device)
    group, grad = 32 if way.startswith("warp") else 64, gradient(kernel, "y, x", device)
    rows = [
        grad.pullback(1, 64, x * 0, x, seeds={"y": seed}, shared_mem=8)["x"] for seed in torch.eye(64, device=device)
    ]
    credit = torch.stack(rows).view(-1, group, 64)
    assert torch.equal(credit, credit[:, :1].expand_as(credit))
    assert credit.sum(2).eq(1).all() and not credit[..., x != 8].any() and credit.ge(0).all()


@pytest.mark.parametrize("way", ["warp_butterfly", "own_warp_first", "guarded_scan", "shared_butterfly"])
def test_forward_mode_agrees(way, device):
    kernel, x, direction = kernels("ties")[f"by_{way}<Select>"], tied().to(device), normal(64, seed=1).to(device)
    y, tangent = torch.zeros_like(x), torch.zeros_like(x)
    rg.differentiate(kernel).execute_kernel(1, 64, 8, None, y, x, tangent, direction)
    assert y.eq(8).all() and tangent.view(2, 32).eq(tangent[::32, None]).all()
    assert torch.isin(tangent, direction[x == 8]).all()


def test_a_sum_that_is_rescaled_with_its_maximum(device):
    launch = Launch(kernels("ties").online_softmax, "y, x", 1, 64, {"y": torch.zeros(64), "x": tied()})
    launch.expect(lambda a: {"y": a.x.view(2, 32).softmax(1)}).check_pullback(device)


def test_a_sort_credits_each_element_once(device):
    x = tied().to(device)
    found = gradient(kernels("ties").bitonic_sort, "y, x", device).pullback(1, 64, x * 0, x, seeds={"y": x * 0 + 1})
    assert found["x"].eq(1).all()


def test_a_window_of_a_tile_still_credits_the_first(device):
    x, seed = torch.ones(64, device=device), normal(64).to(device)
    assert_near(gradient(kernels("ties").pool, "y, x", device).pullback(1, 64, x * 0, x, seeds={"y": seed})["x"], seed)


def test_a_butterfly_of_fmax_still_shares_the_credit(device):
    x = tied().to(device)
    found = gradient(kernels("ties")["by_warp_butterfly<Call>"], "y, x", device).pullback(
        1, 64, x * 0, x, seeds={"y": x * 0 + 1}
    )
    assert found["x"][[37, 62]].tolist() == [16, 16]

"""A body paired with itself gives two huge terms that cancel. They must be dropped, and no others with them."""

import pytest
import torch

from .harness import LARGE, Launch, blocks, kernels, uniform

N = 45


def line(n=N):
    """Bodies well apart, at places that a half holds."""
    x = (torch.arange(n) + uniform(0, 0.3, n)).half().float()
    order = torch.randperm(n, generator=torch.Generator().manual_seed(0)).int()
    return {"y": torch.zeros(n), "x": x, "order": order, "one": 1.0, "n": n}


def pulls(x):
    d = (x - x[:, None]) * (1 - torch.eye(len(x)))
    return (d * (d * d + 1e-9) ** -1.5).sum(1)


def on_a_line(name, grid=2, block=32):
    return Launch(kernels("self_pairs")[name], "y, x", grid, block, line()).expect(lambda a: {"y": pulls(a.x)})


SPELLINGS = """
    negated times_minus_one rounded scaled divided shifted in_double nearest_image
    ring relative stepped_pointer prefetched local_arrays broadcast_by_shuffle passed_round_a_warp
    filled_by_branch partly_filled filled_by_a_few filled_from_a_list filled_scaled filled_by_turns
    own_from_the_tile two_tiles double_buffered tile_of_halves
"""


@pytest.mark.parametrize("name", SPELLINGS.split())
def test_each_spelling_drops_the_pair(name, device):
    on_a_line(name).check_pullback(device)


@pytest.mark.parametrize(
    ("name", "grid", "block"), [("flat_pairs", blocks(N * N, 32), 32), ("square_of_pairs", (6, 12), (8, 4))]
)
def test_one_thread_a_pair(name, grid, block, device):
    on_a_line(name, grid, block).check_pullback(device, **LARGE)


def in_space(name, shared_mem=32 * 16):
    def truth(a):
        d = (a.bodies[:, None, :, :3] - a.bodies[:, :, None, :3]) * (1 - torch.eye(N))[..., None]
        strength = a.bodies[:, None, :, 3] * (d.square().sum(3) + 1e-9) ** -1.5
        return {"y": (d * strength[..., None]).sum(2)}

    arguments = {"y": torch.zeros(2, N, 3), "bodies": uniform(0.1, 2, 2, N, 4), "n": N}
    return Launch(kernels("self_pairs")[name], "y, bodies", (2, 2), 32, arguments, shared_mem).expect(truth)


@pytest.mark.parametrize("name", ["tile_of_vectors", "tile_of_planes", "tile_copied_flat"])
def test_bodies_in_space(name, device):
    in_space(name).check_pullback(device)


@pytest.mark.parametrize(
    "name", ["stored_before_a_step", "stored_after_a_step", "stored_in_the_output", "shuffled_each_step"]
)
def test_bodies_that_move_within_the_launch(name, device):
    def truth(a):
        x = a.x + pulls(a.x) / 16
        return {"y": x + pulls(x) / 16}

    Launch(kernels("self_pairs")[name], "y, x", 1, 32, line(27)).expect(truth).check_pullback(device)

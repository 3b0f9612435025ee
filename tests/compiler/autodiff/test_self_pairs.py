"""A body paired with itself gives two huge terms that cancel. They must be dropped, and no others with them."""

import pytest
import torch
from harness import LARGE, PLAIN, Launch, assert_near, blocks, kernels, normal, uniform

import retrograde as rg
from retrograde.runtime.device import CPU, get_device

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
    launch = Launch(kernels("self_pairs")[name], "y, x", grid, block, line(), shared_mem=160)
    return launch.expect(lambda a: {"y": pulls(a.x)})


SPELLINGS = """
    negated times_minus_one rounded scaled divided shifted in_double nearest_image
    ring relative listed stepped_pointer prefetched local_arrays broadcast_by_shuffle passed_round_a_warp
    filled_by_branch partly_filled filled_by_a_few filled_from_a_list filled_scaled filled_negated filled_by_turns
    own_from_the_tile two_tiles double_buffered tile_of_halves tile_used_again tile_with_flags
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


def test_a_bodys_coordinates_share_one_tag(device):
    text = in_space("tile_of_vectors").explain(device)
    assert f"{32 * (16 + 16 + 4)}>>>" in text  # the tile, its adjoint and its tags
    assert "scratch in all: 0 bytes" in text


def test_tags_that_do_not_fit_in_shared_memory_lie_in_scratch(device):
    launch = in_space(
        "tile_of_planes", shared_mem=get_device(CPU if device == "cpu" else 0).target.shared_per_block * 3 // 4
    )
    launch.check_pullback(device)
    assert "planes_tags: lies in scratch" in launch.explain(device)


@pytest.mark.parametrize("options", [PLAIN, {"deterministic": True}], ids=["plain", "deterministic"])
def test_other_schedules_drop_the_pair(options, device):
    in_space("tile_of_vectors").check_execute_kernel(device, **options)


def test_forward_mode_cancels_the_pair(device):
    arguments, tangent = line(), normal(N)
    values = [value.to(device) if torch.is_tensor(value) else value for value in arguments.values()]
    found = torch.zeros(N, device=device)
    derivative = rg.differentiate(kernels("self_pairs").filled_by_branch, "y, x")
    derivative.execute_kernel(2, 32, *values, found, tangent.to(device))
    assert_near(found, torch.autograd.functional.jvp(pulls, arguments["x"].double(), tangent.double())[1])


@pytest.mark.parametrize("name", ["masked", "partly_refilled", "partly_doubled", "added_to", "own_doubled"])
def test_values_that_merely_tie_keep_their_terms(name, device):
    def truth(a):
        x, on = (torch.nn.functional.pad(each, (0, 64 - N)).view(2, 32) for each in (a.x, a.order % 3 > 0))
        tiles = {"masked": x * on, "added_to": x * (1 + on), "own_doubled": x}.get(name)
        if name == "partly_refilled":
            tiles = torch.stack([x[0] * on[0], torch.where(on[1], x[1], x[0] * on[0])])
        elif name == "partly_doubled":
            first, second = x * (1 + on)
            tiles = torch.stack([first, torch.where(torch.arange(32, 64) < N, second, first)])
        return {"y": tiles.sum() - (96 if name == "own_doubled" else 64) * a.x}

    launch = Launch(kernels("self_pairs")[name], "y, x", 2, 32, line() | {"x": torch.zeros(N)})
    launch.expect(truth).check_pullback(device)


@pytest.mark.parametrize("name", ["stencil_in_a_tile", "less_the_largest"])
def test_stencils_and_reductions_get_no_tags(name):
    assert "_tag" not in Launch(kernels("self_pairs")[name], "y, x", 2, 32, line()).explain("cpu")


@pytest.mark.parametrize(
    "name", ["stored_before_a_step", "stored_after_a_step", "stored_in_the_output", "shuffled_each_step"]
)
def test_bodies_that_move_within_the_launch(name, device):
    def truth(a):
        x = a.x + pulls(a.x) / 16
        return {"y": x + pulls(x) / 16}

    Launch(kernels("self_pairs")[name], "y, x", 1, 32, line(27)).expect(truth).check_pullback(device)

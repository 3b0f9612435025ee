"""Where each optimisation must fire and where it must not, by the schedule. The gradient is right either way."""

import pytest
import torch
from harness import LARGE, PLAIN, Launch, assert_near, gradient, kernels, normal, schedule_of

import retrograde as rg
from retrograde.plan.schedule import TRANSFORMS

# The steps that each name below stands for, and the start of their subject.
STEPS = {
    "ownership": ({"store", "add"}, "d_x"),
    "registers": ({"register reduction"}, ("d_w", "d_x")),
    "lanes": ({"warp reduction", "matched warp reduction", "block reduction"}, ("d_w", "d_x")),
    "blocks": ({"block reduction"}, "d_w"),
    "gather": ({"gather"}, ("d_x", "d_tile")),
    "rotation": ({"rotate"}, ""),
    "split": ({"split over lanes", "split over blocks"}, ""),
    "rows": ({"unroll row"}, ""),
    "tiles": ({"refilled"}, ""),
    "wide": ({"vectorise"}, ("x", "d_x")),
    "checkpoints": ({"checkpoint"}, ""),
    "coarsening": ({"coarsen"}, ""),
    "copies": ({"privatise"}, "d_w"),
}
SWITCHES = {"ownership": {"ownership"}, "tiles": {"keep tiles"}}


def without(name):
    return {"transforms": frozenset(TRANSFORMS) - SWITCHES.get(name, STEPS[name][0])}


# Each kernel's truth: which elements of y it writes, and with what. `threads` is the launch's extent along x and y.
def pointwise(a, threads):
    i = torch.arange(min(a.n, threads[0]))
    return i, a.x[i] ** 2 * a.w[0]


def plane(width, height, threads):
    return torch.cartesian_prod(torch.arange(min(width, threads[0])), torch.arange(min(height, threads[1]))).T


def rows(a, threads):
    column, row = plane(a.n, a.m, threads)
    return row * a.n + column, a.x[row * a.stride + column] * a.w[row * a.n + column]


def stencil(a, threads):
    column, row = plane(a.n - 1, a.m - 1, threads)
    at, own = row * a.stride + column, row * a.n + column
    return own, a.x[at] * a.x[at + 1] + a.x[at + a.stride] * a.w[own]


def scattered(a, _):
    i = torch.arange(a.n)
    return i, a.x[i * i % a.n] * a.x[(i * i + 1) % a.n] * a.w[i % a.m]


def all_pairs(a, threads):
    i = torch.arange(min(a.n, threads[0]))
    return i, (a.w[i, None] * a.x[: a.m]).sin().sum(1)


def chain(a, _):
    v = a.w[: a.n]
    for x in a.x[: a.m]:
        v = v + v.sin() * x / 64
    return torch.arange(a.n), v


def fading(a, _):
    light, total = torch.ones(a.n), 0
    for x in a.x[: a.m]:
        cover = a.w[: a.n] * x
        cover = cover * ((cover >= 0.25) & (light >= 0.01))
        light, total = light / (1 + cover), total + light * cover
    return torch.arange(a.n), total


def swaying(a, _):
    v = a.w[: a.n]
    for x in a.x[: a.m]:
        v = v + (v.sin() * x if x > 0 else v.cos()) / 8
    return torch.arange(a.n), v


def gated(a, _):
    return torch.arange(a.n), (a.x * a.w.relu())[: a.n]


def runs(a, _):
    i = torch.arange(a.n)[a.x[: a.n] > -1]
    return i, a.x[i] * a.w[i // a.m % a.stride]


def neighbours(a, _):
    return torch.arange(a.n), torch.cat([torch.ones(1), a.x[:-1]]) * a.x * a.w


def points(a, _):
    i, total = torch.arange(a.n), 0
    for k in range(a.m + 2):
        at = a.stride * (a.w[(i + k) % a.n].abs() * 8).long()
        total = total + (a.x[at] * a.x[at + 1] + a.x[at + 2].sin()) * ((a.w[i] > -1) & (k < a.m + i % 3))
    return i, total


def planes(a, _):
    i = torch.arange(1, a.n)
    return i, a.x[i] * a.x[a.stride + i - 1] + a.x[i - 1] * a.x[a.stride + i] * a.w[i]


def channels(a, threads):
    c, i = plane(a.m, a.n, (a.m, threads[0]))
    return i * a.m + c, a.x[i * i % a.n * a.stride + c] * a.w[i]


def quads(a, _):
    x = a.x.as_strided((4, a.n), (1, a.stride))
    return torch.arange(a.n), (x[0] * x[1] + x[2] * x[3]) * a.w[: a.n]


def normalise_rows(a, _):
    x = a.x.as_strided((a.n, a.m), (a.stride, 1))
    return torch.arange(a.n * a.m), (x / x.norm(dim=1, keepdim=True) * a.w[: a.m]).flatten()


tiles = all_pairs


def tiles_that_linger(a, _):
    x = a.x[: a.m].view(-1, 32)
    return torch.arange(a.n), (
        a.w[: a.n, None] * torch.cat([x[:, :16], x[:1, 16:].expand(len(x), 16)]).flatten()
    ).sin().sum(1)


def case(name, grid, block, length, n, m=1, stride=0, *, fires="", stays="", note):
    """All three arrays have `length` elements."""
    sizes = {"n": n, "m": m, "stride": stride}
    return pytest.param(name, grid, block, length, sizes, fires, stays, id=f"{name}, {note}")


CASES = [
    case("pointwise", 4, 64, 250, 250, fires="ownership, registers, lanes, blocks", stays="gather", note="whole"),
    case("pointwise", 2, 64, 250, 250, fires="ownership", note="the grid covers a part"),
    case("pointwise", 4, 50, 250, 170, fires="ownership, blocks", note="the arrays are longer"),
    case("pointwise", (4, 3), 64, 250, 250, stays="ownership", note="an unused dimension of the grid"),
    case("pointwise", 4, (64, 2), 250, 250, stays="ownership", note="an unused dimension of the block"),
    case("rows", (2, 3), (16, 4), 270, 27, 10, 27, fires="ownership", note="dense"),
    case("rows", (2, 3), (16, 4), 300, 27, 10, 30, fires="ownership", note="padded"),
    case("rows", (2, 3), (16, 4), 270, 27, 10, 26, stays="ownership", note="a stride below the extent"),
    case("rows", (2, 3), (16, 4), 270, 27, 10, 0, stays="ownership", note="a stride of zero"),
    case("stencil", (2, 3), (16, 4), 270, 27, 10, 27, fires="gather", stays="blocks", note="dense"),
    case("stencil", (1, 2), (16, 4), 270, 27, 10, 27, fires="gather", note="the grid covers a part"),
    case("stencil", (2, 3), (16, 4), 270, 27, 10, 11, stays="ownership", note="a stride below the extent"),
    case("stencil", (2, 3, 2), (16, 4), 270, 27, 10, 27, stays="gather", note="an unused dimension"),
    case("scattered", 4, 64, 250, 250, 7, stays="ownership, gather, lanes, blocks", note="not affine"),
    case("runs", 4, 64, 250, 250, 50, 3, fires="lanes", stays="copies", note="longer than a warp"),
    case("runs", 5, 50, 250, 250, 7, 30, fires="lanes", note="shorter than a warp"),
    case("neighbours", 4, 64, 250, 250, fires="gather", note="an unsigned index"),
    case("all_pairs", 3, 32, 300, 70, 300, fires="gather, split", stays="checkpoints", note="long"),
    case("all_pairs", 3, 32, 300, 100, 300, fires="gather, split", note="the grid covers a part"),
    case("all_pairs", (3, 2), 32, 300, 70, 300, stays="gather, split", note="an unused dimension"),
    case("all_pairs", 3, 32, 70, 70, 9, fires="lanes", stays="gather, split, rotation", note="short"),
    case("chain", 3, 32, 301, 70, 301, fires="checkpoints, lanes", stays="gather, split", note="long"),
    case("channels", 2, 32, 800, 50, 16, 16, fires="split, wide", note="dense"),
    case("channels", 2, 32, 800, 50, 16, 7, fires="split", stays="wide", note="a stride below the extent"),
    case("quads", 2, 32, 200, 50, 1, 4, fires="wide, ownership", stays="registers", note="dense"),
    case("quads", 2, 32, 250, 50, 1, 5, fires="ownership", stays="wide", note="an odd stride"),
    case("normalise_rows", 5, 32, 500, 5, 100, 100, fires="rows, ownership", note="short"),
    case("normalise_rows", 5, 32, 500, 5, 100, 60, fires="rows", stays="ownership", note="rows that overlap"),
    case("normalise_rows", 2, 32, 4200, 2, 2100, 2100, stays="rows", note="long"),
    case("tiles", 2, 32, 96, 64, 96, fires="tiles, rotation", note="filled afresh"),
    case("tiles_that_linger", 2, 32, 96, 64, 96, fires="rotation", stays="tiles", note="filled in part"),
]


def launch_of(name, grid, block, length, sizes):
    pairs = [(*extents, 1) if isinstance(extents, tuple) else (extents, 1) for extents in (grid, block)]

    def truth(a):
        index, values = globals()[name](a, [pairs[0][axis] * pairs[1][axis] for axis in (0, 1)])
        return {"y": a.y.index_put([index], values)}

    arrays = {array: normal(length, seed=seed) for seed, array in enumerate("yxw")}
    return Launch(kernels("optimisations")[name], "y, x, w", grid, block, arrays | sizes).expect(truth)


def fired(launch, device, **options):
    return kinds(launch.schedule(device, **options))


def kinds(schedule):
    found = {
        name
        for name, (steps, subjects) in STEPS.items()
        if any(step.name in steps and step.subject.startswith(subjects) for step in schedule.steps)
    }
    return found - {"ownership"} if "gather" in found else found  # a gather's owners are not the forward's threads


def listed(names):
    return set(filter(None, names.split(", ")))


@pytest.mark.parametrize(("name", "grid", "block", "length", "sizes", "fires", "stays"), CASES)
def test_case(name, grid, block, length, sizes, fires, stays, device):
    launch = launch_of(name, grid, block, length, sizes)
    launch.check_both(device)
    launch.check_pullback(device, **PLAIN)
    assert fired(launch, device) & (listed(fires) | listed(stays)) == listed(fires)
    assert not fired(launch, device, **PLAIN)


@pytest.mark.parametrize(
    ("name", "grid", "block", "length", "n", "m", "stride", "wanted"),
    [
        pytest.param("pointwise", 16, 64, 1001, 1001, 1, 0, (4, "x"), id="a ragged end"),
        pytest.param("pointwise", 15, 64, 1001, 1001, 1, 0, (4, "x"), id="the grid covers a part"),
        pytest.param("pointwise", (16, 2), 64, 1001, 1001, 1, 0, None, id="an unused dimension"),
        pytest.param("pointwise", 21, 50, 1001, 1001, 1, 0, None, id="a block that does not divide"),
        pytest.param("stencil", (4, 6), (16, 4), 1380, 60, 23, 60, (4, "x"), id="aligned rows"),
        pytest.param("stencil", (4, 6), (16, 4), 1403, 61, 23, 61, (4, "y"), id="odd rows"),
        pytest.param("stencil", (2, 10), (32, 8), 4800, 60, 80, 60, (4, "x"), id="many rows"),
        pytest.param("stencil", (8, 8), (16, 4), 4096, 124, 32, 128, (4, "x"), id="padded, in part"),
        pytest.param("planes", 8, 64, 1024, 512, 1, 512, (4, "x"), id="two planes"),
        pytest.param("planes", 8, 64, 1024, 512, 1, 4, None, id="planes that overlap"),
        pytest.param("rows", (4, 6), (16, 4), 1380, 60, 23, 32, (4, "x"), id="a stride below the extent"),
        pytest.param("scattered", 16, 64, 1001, 1001, 7, 0, None, id="not affine"),
        pytest.param("gated", 16, 64, 1001, 1001, 1, 0, None, id="data decide who reads"),
        pytest.param("all_pairs", 3, 256, 700, 700, 300, 0, (8, "warps"), id="all pairs"),
        pytest.param("all_pairs", 3, 64, 300, 150, 263, 0, (8, "blocks"), id="all pairs, two warps"),
        pytest.param("all_pairs", 3, 32, 300, 70, 300, 0, (8, "blocks"), id="all pairs, one warp"),
        pytest.param("chain", 3, 128, 333, 333, 301, 0, None, id="a local array"),
        pytest.param("fading", 3, 128, 333, 333, 300, 0, (4, "warps"), id="threads that leave"),
        pytest.param("channels", 2, 64, 1600, 100, 16, 16, None, id="no common sums"),
        pytest.param("tiles", 2, 32, 96, 64, 96, 0, None, id="threads that cooperate"),
    ],
)
def test_coarsening(name, grid, block, length, n, m, stride, wanted, device):
    launch = launch_of(name, grid, block, length, {"n": n, "m": m, "stride": stride})
    launch.check_both(device, **LARGE)
    launch.check_pullback(device, **LARGE, **without("coarsening"))
    found = launch.steps("coarsen", device, **LARGE)
    assert ((found[0]["count"], found[0]["along"]) if found else None) == wanted
    if wanted:
        assert "coarsening" not in fired(launch, device), "the launch is small"
        assert "coarsening" not in fired(launch, device, **LARGE, **without("coarsening"))


@pytest.mark.parametrize(
    ("name", "length", "options", "fires"),
    [
        pytest.param("runs", 5000, {}, True, id="small"),
        pytest.param("scattered", 5000, {}, True, id="not affine"),
        pytest.param("runs", 20000, {}, False, id="large"),
        pytest.param("pointwise", 5000, {}, False, id="one atomic a block"),
        pytest.param("runs", 5000, {"scratch_limit": 0}, False, id="no room"),
        pytest.param("runs", 5000, {"deterministic": True}, False, id="deterministic"),
        pytest.param("runs", 5000, without("copies"), False, id="switched off"),
    ],
)
def test_copies_of_a_crowded_array(name, length, options, fires, device):
    launch = launch_of(name, 79, 64, length, {"n": 5000, "m": 50, "stride": 7})
    launch.check_both(device, **LARGE, **options)
    assert ("copies" in fired(launch, device, **LARGE, **options)) == fires


@pytest.mark.parametrize(("block", "stride"), [(64, 3), (50, 3), (64, 1)])
def test_three_lanes_add_a_triple_in_a_large_launch(block, stride, device):
    launch = launch_of("points", 4, block, 190, {"n": 190, "m": 2, "stride": stride})
    launch.check_both(device, **LARGE)
    launch.check_pullback(device, **LARGE, deterministic=True)
    launch.check_pullback(device, **PLAIN)
    assert launch.steps("triples", device, **LARGE)
    assert not launch.steps("triples", device)


@pytest.mark.parametrize(("name", "fires"), [("fading", True), ("swaying", False)])
def test_state_is_saved_only_in_the_iterations_that_need_it(name, fires, device):
    launch = launch_of(name, 3, 32, 90, {"n": 90, "m": 60, "stride": 0})
    launch.check_both(device)
    launch.check_pullback(device, **PLAIN)
    assert bool(launch.steps("saved when taken", device)) == fires


@pytest.mark.parametrize(
    ("name", "deterministic", "queued"), [("fading", False, True), ("fading", True, False), ("chain", False, False)]
)
def test_blocks_whose_length_data_decide_come_from_a_queue(name, deterministic, queued, device):
    launch = launch_of(name, 40, 32, 1250, {"n": 1250, "m": 90, "stride": 0})
    launch.check_both(device, deterministic=deterministic, scratch_limit=100_000)
    assert bool(launch.steps("queue", device, deterministic=deterministic)) == queued


@pytest.mark.parametrize("optimisation", sorted(STEPS.keys() - {"coarsening", "copies"}))
def test_each_can_be_switched_off_alone(optimisation, device):
    assert any(optimisation in listed(each.values[-1]) for each in CASES), "it needs a case where it must not fire"
    launch = launch_of(*next(each.values[:5] for each in CASES if optimisation in listed(each.values[-2])))
    launch.check_pullback(device, **without(optimisation))
    assert optimisation not in fired(launch, device, **without(optimisation))


def test_one_gradient_serves_launches_of_each_kind_in_turn(device):
    """What was proved for one launch must not be taken for the next."""
    grad = gradient(kernels("optimisations").stencil, "y, x, w", device)
    for grid, n, m, stride in [
        ((2, 3), 27, 10, 27),
        ((2, 3), 27, 10, 11),
        ((1, 2), 27, 10, 27),
        ((2, 3), 9, 5, 30),
    ] * 2:
        launch = launch_of("stencil", grid, (16, 4), 270, {"n": n, "m": m, "stride": stride})
        found = grad.pullback(grid, (16, 4), *launch.on(device), seeds={"y": launch.seeds["y"].to(device)})
        assert_near(torch.cat([found["x"], found["w"]]), torch.cat([launch.truth["x"], launch.truth["w"]]))


@pytest.mark.parametrize(("name", "n", "m", "stride"), [("stencil", 27, 10, 27), ("quads", 50, 1, 4)])
@pytest.mark.parametrize("shift", [3, 1000], ids=["overlapping", "unaligned"])
def test_adjoints_in_one_allocation(name, n, m, stride, shift, device):
    """Neither ownership nor wide accesses hold for these."""
    grid, block = ((2, 3), (16, 4)) if name == "stencil" else (2, 32)
    launch = launch_of(name, grid, block, 270, {"n": n, "m": m, "stride": stride})
    memory, wanted = torch.zeros(1300, device=device), torch.zeros(1300, dtype=torch.float64)
    x_part, w_part = slice(1, 271), slice(shift, shift + 270)
    adjoints = launch.seeds["y"].to(device, copy=True), memory[x_part], memory[w_part]
    gradient(launch.kernel, launch.names, device).execute_kernel(grid, block, *launch.on(device), *adjoints)
    wanted[x_part] += launch.truth["x"]
    wanted[w_part] += launch.truth["w"]
    assert_near(memory, wanted)


def test_an_unaligned_argument_is_not_loaded_wide(device):
    y, x, w = normal(3, 201).to(device)
    grad = gradient(kernels("optimisations").quads, "y, w", device)
    assert "wide" in kinds(schedule_of(grad, 2, 32, y.clone(), x.clone(), w.clone(), 50, 1, 4))
    assert "wide" not in kinds(schedule_of(grad, 2, 32, y.clone(), x, w.clone(), 50, 1, 4))
    found = grad.pullback(2, 32, y.clone(), x, w.clone(), 50, 1, 4, seeds={"y": torch.ones_like(y)})
    assert_near(found["w"][:50], x[:200].view(50, 2, 2).prod(2).sum(1))


def test_a_large_launch_still_masks_the_pair_of_a_body_with_itself(device):
    kernel = rg.compile("""
        __global__ void pull(float* y, const float* p, int n) {
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          float sum = 0;
          for (int j = 0; j < n; ++j) {
            float d = p[j] - p[i], r = rsqrtf(d * d + 1e-9f);
            sum += d * r * r * r;
          }
          y[i] = sum;
        }""").pull

    def truth(a):
        d = (a.p - a.p[:, None]) * (1 - torch.eye(512))
        return {"y": (d * (d * d + 1e-9) ** -1.5).sum(1)}

    launch = Launch(kernel, "y, p", 8, 64, {"y": normal(512), "p": torch.arange(512.0), "n": 512}).expect(truth)
    launch.check_both(device, **LARGE)
    assert "coarsening" in fired(launch, device, **LARGE)

"""What `execute_kernel`, `pullback` and `execute` promise about arguments, adjoints and seeds."""

import re

import numpy as np
import pytest
import torch
from harness import PLAIN, Launch, assert_near, gradient, integers, kernels, normal, uniform

import retrograde as rg

N = 50


@pytest.fixture
def module():
    return kernels("conventions")


def vectors(count, device="cpu"):
    return [normal(N, seed=seed).to(device) for seed in range(count)]


def test_adjoints_follow_the_order_of_parameters(module, device):
    y, a, b, seed = vectors(4, device)
    for names in ("s, b, y, a", ["a", "y", "s", "b"], None):
        d_y, d_a, d_b, d_s = seed.clone(), torch.zeros_like(a), torch.zeros_like(b), torch.zeros(1, device=device)
        rg.gradient(module.product, names).execute_kernel(2, 32, y, a, b, 3.0, N, d_y, d_a, d_b, d_s)
        assert_near(torch.cat([d_y, d_a, d_b]), torch.cat([0 * seed, 3 * b * seed, 3 * a * seed]))
        assert_near(d_s, (a * b * seed).sum())


def test_pullback_gives_named_scalars_and_named_arrays_that_are_loaded(module, device):
    y, a, b, seed = (each.view(5, 10) for each in vectors(4, device))
    s = torch.tensor([3.0], device=device)
    found = gradient(module.product, "y, a, s", device).pullback(2, 32, y, a, b, s, N, seeds={"y": seed})
    assert [*found] == ["a", "s"]
    assert all((found[name].shape, found[name].device) == (v.shape, v.device) for name, v in {"a": a, "s": s}.items())
    assert_near(found["a"], 3 * b * seed)


def test_update_in_place(module, device):
    y, x = vectors(2)
    launch = Launch(module.in_place, "y, x", 2, 32, {"y": y, "x": x, "n": 40})
    launch.expect(lambda a: {"y": torch.where(torch.arange(N) < 40, a.y * a.y + a.x, a.y)})
    assert [*launch.check_pullback(device)] == ["y", "x"]
    launch.check_execute_kernel(device)


def test_only_what_is_overwritten_loses_its_adjoint_even_to_a_constant(module, device):
    y, x = vectors(2)
    kind = torch.arange(N) % 3
    launch = Launch(module.fill_some, "y, x", 2, 32, {"y": y, "x": x, "n": N})
    launch.expect(lambda a: {"y": torch.where(kind == 0, 7, torch.where(kind == 1, a.x, a.y))}).check_both(device)


def test_a_value_keeps_its_derivative_through_an_unnamed_array(module, device):
    def truth(a):
        passed = a.x.sin() * a.scratch
        return {"y": passed * passed[torch.arange(N) ^ 1]}

    y, scratch, x = vectors(3)
    launch = Launch(module.through_scratch, "y, x", 2, 32, {"y": y, "scratch": scratch, "x": x, "n": N})
    launch.expect(truth).check_both(device)


def test_launches_compose_in_reverse(module, device):
    a, b, seed = vectors(3, device)
    y, z = torch.zeros(2, N, device=device)
    steps = [
        (module.product, "y, a, b", (y, a, b, 0.5, N)),
        (module.in_place, "y, x", (y, a, N)),
        (module.product, "y, a, b", (z, y, b, 2.0, N)),
        (module.product, "y, a, b", (y, z, a, 1.0, N)),
    ]
    adjoint = {id(array): torch.zeros_like(array) for array in (a, b, z)} | {id(y): seed.clone()}
    before = []
    for kernel, _, arguments in steps:
        before.append([value.clone() if torch.is_tensor(value) else value for value in arguments])
        kernel.launch(2, 32, *arguments)
    for (kernel, names, arguments), saved in zip(reversed(steps), reversed(before), strict=True):
        adjoints = [adjoint[id(value)] for value in arguments if torch.is_tensor(value)]
        gradient(kernel, names, device).execute_kernel(2, 32, *saved, *adjoints)

    leaves = p, q = a.double().requires_grad_(), b.double().requires_grad_()
    wanted = torch.autograd.grad(2 * ((0.5 * p * q) ** 2 + p) * q * p, leaves, seed.double())
    assert_near(torch.cat([adjoint[id(a)], adjoint[id(b)]]), torch.cat(wanted))
    assert not adjoint[id(y)].any() and not adjoint[id(z)].any()


def test_threads_past_the_end_that_store_again_count_once(module, device):
    y, x = vectors(2)
    launch = Launch(module.clamped_store, "y, x", 3, 32, {"y": y, "x": x, "n": N})
    launch.expect(lambda a: {"y": a.x * a.x}).check_both(device)


def test_stores_that_a_table_repeats_count_once(module, device):
    (y, x), table = vectors(2), integers(N, 200)
    stored = torch.zeros(N, dtype=torch.bool).index_fill(0, table.long(), True)
    launch = Launch(module.store_by_table, "y, x", 7, 32, {"y": y, "x": x, "table": table, "n": 200})
    launch.expect(lambda a: {"y": torch.where(stored, a.x * a.x[0], a.y)}).check_both(device)
    launch.check_pullback(device, deterministic=True)


def test_a_sum_that_every_lane_stores_counts_once(module, device):
    launch = Launch(module.every_lane_stores_the_sum, "y, x", 3, 32, {"y": torch.zeros(3), "x": normal(3, 32)})
    launch.expect(lambda a: {"y": a.x.sum(1) ** 2}).check_both(device)


@pytest.mark.parametrize("null", [None, torch.empty(0), np.empty(0, np.float32)], ids=["None", "tensor", "ndarray"])
def test_null_pointers(null, module, device):
    y, x, bias, seed = vectors(4, device)
    grad = gradient(module.optional, "y, extra, x, bias", device)
    found = grad.pullback(2, 32, y, null, x, null, N, seeds={"y": seed})
    assert_near(found["x"], 2 * seed)
    assert found["bias"] is None if null is None else found["bias"].shape == (0,)

    d_x, d_bias = torch.zeros(2, N, device=device)
    grad.execute_kernel(2, 32, y, null, x, bias, N, seed.clone(), null, d_x, d_bias)
    assert_near(torch.cat([d_x, d_bias]), torch.cat([2 * bias * seed, 2 * x * seed]))


def test_a_missing_seed_is_zero(module, device):
    y, z, x, seed = vectors(4, device)
    grad = gradient(module.two_outputs, "y, z, x", device)
    cases = [({"y": seed}, 2 * x), ({"z": seed}, 3 * x * x), ({"y": seed, "z": seed}, 2 * x + 3 * x * x), ({}, 0)]
    for seeds, slope in cases:
        assert_near(grad.pullback(2, 32, y, z, x, N, seeds=seeds)["x"], slope * seed)


@pytest.mark.parametrize("grid", [0, (2, 0)])
def test_an_empty_grid_does_nothing(grid, module, device):
    y, x, d_y, d_x = arrays = vectors(4, device)
    grad = rg.gradient(module.in_place)
    module.in_place.launch(grid, 32, y, x, N)
    grad.execute_kernel(grid, 32, y, x, N, d_y, d_x)
    found = grad.pullback(grid, 32, y, x, N, seeds={"y": d_y})
    assert torch.equal(torch.stack(arrays), torch.stack(vectors(4, device)))
    assert torch.equal(found["y"], d_y) and not found["x"].any()


def test_a_launch_in_which_no_thread_works_gives_zeros(module, device):
    y, a, b, seed = vectors(4, device)
    found = gradient(module.product, "y, a, s", device).pullback(2, 32, y, a, b, 3.0, 0, seeds={"y": seed})
    assert not found["a"].any() and not found["s"].any()


def test_inputs_seeds_and_the_adjoints_of_inputs_may_overlap(module, device):
    (y, seed), x = vectors(2, device), normal(N + 1).to(device)
    grad, d_x = gradient(module.product, "y, a, b", device), torch.zeros(N + 1, device=device)
    grad.execute_kernel(2, 32, y, x[:-1], x[1:], 1.0, N, seed.clone(), d_x[:-1], d_x[1:])
    assert_near(d_x, torch.nn.functional.pad(seed * x[1:], (0, 1)) + torch.nn.functional.pad(seed * x[:-1], (1, 0)))
    found = grad.pullback(2, 32, y, seed, seed, 1.0, N, seeds={"y": seed})
    assert_near(torch.cat([found["a"], found["b"]]), (seed * seed).repeat(2))


def test_a_seed_may_be_the_array_that_is_updated(module, device):
    y, x = vectors(2, device)
    found = gradient(module.in_place, "y, x", device).pullback(2, 32, y, x, N, seeds={"y": y})
    assert_near(torch.cat([found["y"], found["x"]]), torch.cat([2 * y * y, y]))
    assert torch.equal(y, vectors(1, device)[0])


@pytest.mark.parametrize("options", [{}, PLAIN, {"deterministic": True}], ids=["tuned", "plain", "deterministic"])
@pytest.mark.parametrize(("name", "dtype"), [("__half", torch.float16), ("__nv_bfloat16", torch.bfloat16)])
def test_16_bit_gradients_are_summed_in_float(name, dtype, options, module, device):
    """A sum of ones would stop at 2,048 in half, and at 256 in bfloat16."""
    n = 8192
    y, x, d_y, d_x = torch.ones(4, n, dtype=dtype, device=device)
    w, table = torch.ones(2, dtype=dtype, device=device), torch.arange(n, dtype=torch.int32, device=device) % 2
    grad = gradient(module[f"narrow<{name}>"], "y, x, w, s", device, **options)
    found = grad.pullback(n // 256, 256, y, x, w, table, 1.0, n, seeds={"y": d_y})
    assert all(value.dtype == dtype for value in found.values())
    assert (found["w"].tolist(), found["s"].item(), found["x"].unique().tolist()) == ([4096, 4096], 8192, [1])

    d_w, d_s = 4096 * w, 8192 * w[:1]
    grad.execute_kernel(n // 256, 256, y, x, w, table, 1.0, n, d_y, d_x, d_w, d_s)
    assert (d_w.tolist(), d_s.item(), d_x.unique().tolist(), d_y.any()) == ([8192, 8192], 16384, [2], False)


def test_a_template_is_deduced_at_each_call(module, device):
    grad, table = rg.gradient(module["narrow<auto>"], "y, w"), torch.zeros(3, dtype=torch.int32, device=device)
    for dtype in (torch.float32, torch.float64):
        x = torch.tensor([1, 2, 3], dtype=dtype, device=device)
        found = grad.pullback(1, 3, x.clone(), x, x[:1], table, 2.0, 3, seeds={"y": x})["w"]
        assert (found.dtype, found.item()) == (dtype, 28)


def test_structs_and_vectors(module, device):
    (y, seed), points = vectors(2, device), normal(N, 2).to(device)
    spring, weights = {"stiffness": 1.5, "power": 2, "anchor": (0.25, -0.5)}, (2.0, 3.0, 4.0)
    leaves = [torch.tensor(v, dtype=torch.float64) for v in (points.tolist(), 1.5, spring["anchor"], weights)]
    p, k, anchor, w = (leaf.requires_grad_() for leaf in leaves)
    wanted = torch.autograd.grad(2 * k * ((p - anchor) ** 2 @ w[:2] + w[2]), leaves, seed.cpu().double())

    grad = gradient(module.springs, "y, points, spring, weights", device)
    found = grad.pullback(2, 32, y, points, spring, weights, N, seeds={"y": seed})
    assert [*found["spring"]] == ["stiffness", "anchor"]
    d_points, d_k, d_anchor, d_weights = adjoints = [torch.zeros(each.shape or 1, device=device) for each in wanted]
    d_spring = {"stiffness": d_k, "anchor": d_anchor}
    grad.execute_kernel(2, 32, y, points, spring, weights, N, seed, d_points, d_spring, d_weights)
    fresh = [found["points"], *found["spring"].values(), found["weights"]]
    for got, right in zip([*fresh, *adjoints], 2 * wanted, strict=True):
        assert_near(got, right)


def test_pointers_within_structs(module, device):
    y, x, seed = vectors(3, device)
    spans = ({"data": array, "length": N} for array in (y, x))
    found = gradient(module.spans, "y, x", device).pullback(1, 64, *spans, seeds={"y": {"data": seed}})
    wanted = seed * x[-1]
    wanted[-1] += seed @ x
    assert_near(found["x"]["data"], wanted)


def test_a_structured_array(module):
    layout = np.dtype([("position", "f4"), ("kind", "i4"), ("mass", "f8")], align=True)
    particles = np.array([(1, 2, 3), (4, 5, 6)], layout)
    found = gradient(module.particles, "y, all", "cpu").pullback(
        1, 2, np.zeros(2), particles, 2, seeds={"y": np.ones(2)}
    )
    assert found["all"].tolist() == [(6, 0, 2), (30, 0, 20)]


def test_execute_gives_the_value_and_adds_its_gradient(module, device):
    x, d_x, d_scale = (torch.tensor(values, device=device) for values in ([3.0, 4.0], [1.0, 1.0], [1.0]))
    assert gradient(module.length, "x, scale", device).execute(x, 2, 10.0, d_x, d_scale) == 50
    assert_near(torch.cat([x, d_x, d_scale]), [3, 4, 7, 9, 6])


def test_execute_leaves_the_arguments_as_the_plain_call_would(module, device):
    x, d_x = torch.tensor([[3.0, 5.0], [1.0, 0.0]], device=device)
    assert gradient(module.square_in_place, "x", device).execute(x, d_x) == 9
    assert (x.tolist(), d_x.tolist()) == ([15, 5], [11, 3])


def test_execute_of_a_host_function(module):
    d_a, d_b = np.zeros((2, 1))
    assert rg.gradient(module.on_the_host).execute(3, 5.0, d_a, d_b) == module.on_the_host(3, 5.0) == 45
    assert (d_a[0], d_b[0]) == (30, 9)


def test_results_are_of_the_caller_s_array_type(module, device):
    library = np if device == "cpu" else pytest.importorskip("cupy")
    x = library.arange(4, dtype="float32")
    found = rg.gradient(module.product, "y, a, s").pullback(1, 4, x.copy(), x, x, 2.0, 4, seeds={"y": x})
    assert all(type(value) is library.ndarray for value in found.values())
    assert (found["a"].tolist(), found["s"].item()) == ([0, 2, 8, 18], 36)


@pytest.mark.parametrize("given", [False, True], ids=["current", "given"])
def test_work_is_ordered_on_the_stream(given, module, gpu):
    """The seed is written only after a long wait on the stream, which work on another would not see."""
    grad, stream = rg.gradient(module.product, "y, a"), torch.cuda.Stream()
    y, a, b, seed, d_a = torch.ones(5, N, device=gpu)
    grad.pullback(2, 32, y, a, b, 1.0, N, seeds={"y": seed})
    grad.execute_kernel(2, 32, y, a, b, 1.0, N, seed, d_a)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        seed.fill_(5)
    with torch.cuda.stream(None if given else stream):
        found = grad.pullback(2, 32, y, a, b, 1.0, N, seeds={"y": seed}, stream=stream if given else None)
        grad.execute_kernel(2, 32, *((0, stream) if given else ()), y, a, b, 1.0, N, seed, d_a)
    stream.synchronize()
    assert (found["a"] == 5).all() and (d_a == 7).all()


def test_execute_kernel_can_be_captured_in_a_graph(module, gpu):
    grad, graph = rg.gradient(module.long_loop, "y, x"), torch.cuda.CUDAGraph()
    y, x, d_y, d_x = torch.ones(4, N, device=gpu)
    grad.execute_kernel(2, 32, y, x, 300, N, d_y, d_x)
    wanted = d_x.clone()
    with torch.cuda.graph(graph):
        grad.execute_kernel(2, 32, y, x, 300, N, d_y, d_x)
    d_y.fill_(1)
    d_x.fill_(1)
    graph.replay()
    assert torch.equal(d_x, wanted)


def long_loop(module, n=2000, steps=400):
    def truth(a):
        v = a.x
        for _ in range(steps):
            v = v + 0.002 * v.sin()
        return {"y": v}

    arguments = {"y": torch.zeros(n), "x": uniform(-2, 2, n), "steps": steps, "n": n}
    return Launch(module.long_loop, "y, x", n // 32 + 1, 32, arguments).expect(truth)


def scratch_bytes(explanation):
    return int(re.search(r"scratch in all: ([\d,]+)", explanation)[1].replace(",", ""))


def test_scratch_stays_under_its_limit(module, device):
    launch = long_loop(module)
    limit = scratch_bytes(launch.explain(device)) // 2
    assert 0 < scratch_bytes(launch.explain(device, scratch_limit=limit)) <= limit
    launch.check_both(device, scratch_limit=limit)


def test_a_limit_that_cannot_be_met_is_refused(module, device):
    y, x, d_y, d_x = arrays = vectors(4, device)
    with pytest.raises(rg.Error, match="scratch_limit"):
        rg.gradient(module.long_loop, scratch_limit=16).execute_kernel(2, 32, y, x, 100_000, N, d_y, d_x)
    assert torch.equal(torch.stack(arrays), torch.stack(vectors(4, device)))


def test_the_limit_covers_copies_of_arrays_too(module, device):
    y, scratch, x, seed = vectors(4, device)
    with pytest.raises(rg.Error, match="scratch_limit"):
        rg.gradient(module.through_scratch, "y, x", scratch_limit=0).pullback(
            2, 32, y, scratch, x, N, seeds={"y": seed}
        )


def test_scratch_grows_as_the_root_of_a_loop_s_length(module, device):
    y, x = vectors(2, device)
    grad = rg.gradient(module.long_loop)
    short, long = (scratch_bytes(grad.explain(1, 32, y, x, steps, 32)) for steps in (1000, 100_000))
    assert long <= 20 * short and long <= 32 * 4 * 100_000 / 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scratch_limit", [None, 1000], ids=["a bin for every place", "the highest places"])
def test_deterministic_sums_span_the_whole_range(scratch_limit, dtype, module, device):
    large, small, inf, nan = torch.finfo(dtype).max / 4, torch.finfo(dtype).tiny * 4, torch.inf, torch.nan
    pairs = [(inf, 1), (inf, -inf), (nan, 1), (small, small / 64), (large, large), (3 * large, 3 * large), (1, -0.25)]
    seed, table = torch.tensor(pairs, dtype=dtype, device=device), torch.arange(14, device=device).int() // 2
    grad = rg.gradient(module["look_up<auto>"], deterministic=True, scratch_limit=scratch_limit)
    y, x = torch.ones(2, 14, dtype=dtype, device=device)
    found = grad.pullback(1, 14, y, x[:7], table, seeds={"y": seed})
    torch.testing.assert_close(found["x"], seed.sum(1), rtol=0, atol=0, equal_nan=True)


def test_the_gradient_does_not_print(capfd, device):
    module = rg.compile('__global__ void k(float* y, const float* x) { printf("%f\\n", *x); *y = *x * *x; }')
    y, x = torch.ones(2, 1, device=device)
    assert rg.gradient(module.k).pullback(1, 1, y, x, seeds={"y": x})["x"].item() == 2
    assert not capfd.readouterr().out

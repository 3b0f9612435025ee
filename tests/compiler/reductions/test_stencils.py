"""However a large stencil numbers its cells and treats its edges, its gradient is a gather."""

import pytest
import torch
from harness import LARGE, PLAIN, Launch, blocks, normal

import retrograde as rg
from retrograde.plan.target import Target

SOURCE = """
__device__ int fold(int i, int n) {{ return {fold}; }}
__global__ void k(float* out, const float* u, int nx, int ny, int nz) {{
  {cells} {{
    auto at = [&](int p, int q) {{ return u[(z * ny + fold(q, ny)) * nx + fold(p, nx)]; }};
    float sum = at(x, y - 1);
    for (int d = -1; d <= 1; ++d) sum += (d + 2) * at(x + d, y + 1);
    out[(z * ny + y) * nx + x] {store} sum * u[(z * ny + y) * nx + x];
  }}
}}"""
FIRST = "blockIdx.x * blockDim.x + threadIdx.x"
CELLS = {
    "axes": f"int x = {FIRST}, y = blockIdx.y * blockDim.y + threadIdx.y, z = blockIdx.z; if (x < nx && y < ny)",
    "flat": f"int i = {FIRST}, x = i % nx, y = i / nx % ny, z = i / (nx * ny); if (i < nx * ny * nz)",
    "subtracted": f"long i = {FIRST}; int z = i / (nx * ny), r = i - z * nx * ny, y = r / nx, x = r % nx;"
    " if (i < nx * ny * nz)",
    "strided": f"for (int i = {FIRST}; i < nx * ny * nz; i += gridDim.x * blockDim.x)"
    " if (int x = i % nx, y = i / nx % ny, z = i / nx / ny; true)",
}
FOLDS = {
    "clamped": ("min(max(i, 0), n - 1)", lambda i, n: i.clamp(0, n - 1)),
    "wrapped": ("(i + n) % n", lambda i, n: i % n),
    "masked": ("i & (n - 1)", lambda i, n: i & (n - 1)),
    "tested": ("i == -1 ? n - 1 : i >= n ? 0 : i", lambda i, n: i % n),
    "mirrored": ("n - 1 - abs(n - 1 - abs(i))", lambda i, n: n - 1 - (n - 1 - i.abs()).abs()),
    "shuffled": ("(i + n) * 7 % n", lambda i, n: i * 7 % n),
}


def stencil(cells, fold, nx, ny, nz, threads=None, store="="):
    """With `threads`, only so many cells are reached."""
    text, function = FOLDS[fold]
    kernel, count = rg.compile(SOURCE.format(cells=CELLS[cells], fold=text, store=store)).k, nx * ny * nz
    grid, block = {"axes": ((blocks(nx, 16), blocks(ny, 4), nz), (16, 4)), "strided": (3, 64)}.get(
        cells, (blocks(threads or count, 64), 64)
    )

    def truth(a):
        def at(right, down):
            return a.u[:, function(torch.arange(ny) + down, ny)][:, :, function(torch.arange(nx) + right, nx)]

        result = ((at(0, -1) + at(-1, 1) + 2 * at(0, 1) + 3 * at(1, 1)) * a.u + a.out * (store == "+=")).flatten()
        return {"out": torch.where(torch.arange(count) < (threads or count), result, a.out.flatten())}

    arguments = {"out": normal(nz, ny, nx), "u": normal(nz, ny, nx, seed=1), "nx": nx, "ny": ny, "nz": nz}
    return Launch(kernel, "out, u", grid, block, arguments).expect(truth)


@pytest.mark.parametrize(
    ("cells", "fold", "sizes", "relaunched", "separated"),
    [
        ("axes", "clamped", (61, 31, 2), False, True),
        ("axes", "wrapped", (64, 32, 1), False, True),
        ("axes", "masked", (64, 32, 2), False, True),
        ("axes", "masked", (62, 30, 2), False, False),
        ("axes", "tested", (60, 32, 2), False, True),
        ("axes", "mirrored", (60, 31, 2), False, True),
        ("axes", "shuffled", (60, 31, 2), False, False),
        ("flat", "clamped", (60, 31, 3), True, True),
        ("flat", "wrapped", (60, 32, 3, 3840), True, True),
        ("flat", "wrapped", (61, 31, 3, 3840), False, False),
        ("flat", "clamped", (7, 31, 9), False, False),
        ("subtracted", "wrapped", (63, 32, 2), True, True),
        ("strided", "wrapped", (60, 31, 3), True, True),
        ("strided", "clamped", (60, 31, 3, None, "+="), True, True),
    ],
)
def test_stencil(cells, fold, sizes, relaunched, separated, device):
    launch = stencil(cells, fold, *sizes)
    launch.check_both(device, **LARGE)
    launch.check_pullback(device, **PLAIN)
    steps = {step.name for step in launch.schedule(device, **LARGE).steps}
    assert ("delinearise" in steps, "peel edges" in steps, "gather" in steps) == (relaunched, separated, separated)


def test_a_block_is_deep_where_cells_have_neighbours_along_z(device):
    kernel = rg.compile(f"""
        __global__ void k(float* out, const float* u, int nx, int ny, int nz) {{
          {CELLS["axes"]} if (int at = (z * ny + y) * nx + x; z > 0) out[at] = u[at] * u[at - nx * ny];
        }}""").k
    arguments = {"out": normal(10, 64, 32), "u": normal(10, 64, 32, seed=1), "nx": 32, "ny": 64, "nz": 10}
    launch = Launch(kernel, "out, u", (1, 8, 10), (32, 8), arguments)
    launch.expect(lambda a: {"out": torch.cat([a.out[:1], a.u[1:] * a.u[:-1]])}).check_both(device, **LARGE)
    assert launch.steps("coarsen", device, **LARGE) == [{"count": 4, "along": "x", "wider": "z"}]


def test_terms_that_shun_an_edge_are_gathered_apart_from_those_that_do_not(device):
    kernel = rg.compile(f"""
        __global__ void k(float* out, const float* u, int n) {{
          int i = {FIRST};
          float sum = 0;
          for (int j = 0; j < n; ++j) {{
            sum += u[2 * j] * (i + 1);
            if (i != 0) sum += u[2 * j + 1];
          }}
          out[i] = sum;
        }}""").k
    launch, i = Launch(kernel, "out, u", 2, 64, {"out": normal(128), "u": normal(300, 2), "n": 300}), torch.arange(128)
    launch.expect(lambda a: {"out": a.u[:, 0].sum() * (i + 1) + a.u[:, 1].sum() * (i != 0)}).check_both(
        device, target=Target(1, 1024)
    )
    assert launch.steps("gather", device, target=Target(1, 1024))


@pytest.mark.parametrize(("planes", "gathered"), [(6, True), (5, False)], ids=["whole images", "part of an image"])
def test_a_convolution_that_takes_its_channel_from_the_grid(planes, gathered, device):
    kernel = rg.compile("""
        __global__ void k(float* out, const float* u, const float* w, int inputs, int outputs, int n) {
          int x = blockIdx.x * blockDim.x + threadIdx.x, o = blockIdx.y % outputs, image = blockIdx.y / outputs;
          if (x >= n - 2) return;
          float sum = 0;
          for (int c = 0; c < inputs; ++c)
            for (int t = 0; t < 3; ++t) sum += u[(image * inputs + c) * n + x + t] * w[(o * inputs + c) * 3 + t];
          out[blockIdx.y * (n - 2) + x] = sum;
        }""").k
    arrays = {"out": normal(planes, 198), "u": normal(2, 4, 200, seed=1), "w": normal(3, 4, 3, seed=2)}
    launch = Launch(kernel, "out, u, w", (4, planes), 64, arrays | {"inputs": 4, "outputs": 3, "n": 200})
    launch.expect(lambda a: {"out": torch.conv1d(a.u, a.w).flatten(0, 1)[:planes]}).check_both(device, **LARGE)
    assert bool(launch.steps("gather", device, **LARGE)) == gathered


def test_a_small_launch_is_left_as_it_is(device):
    schedule = stencil("flat", "clamped", 60, 31, 3).schedule(device)
    assert not {"delinearise", "peel edges"} & {step.name for step in schedule.steps}


def test_iterations_of_a_grid_stride_loop_that_meet_stay_in_their_thread(device):
    kernel = rg.compile(f"""
        __global__ void k(float* out, const float* u, int n) {{
          int first = {FIRST};
          for (int i = first; i < n; i += gridDim.x * blockDim.x) out[first] = u[i] * u[i + 1];
        }}""").k
    launch = Launch(kernel, "out, u", 2, 64, {"out": normal(128), "u": normal(513), "n": 512})
    launch.expect(lambda a: {"out": a.u[384:-1] * a.u[385:]}).check_both(device, **LARGE)
    assert not launch.steps("delinearise", device, **LARGE)

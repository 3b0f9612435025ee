"""Recover a plate's hidden conductivity from its temperature after many steps of a heat kernel."""

import torch
from common import DEVICE, options, save_row
from tqdm import trange

import retrograde as rg

TIME_STEPS, DT = 60, 0.2

module = rg.compile("""
// One explicit step of diffusion. The edge of the plate stays at zero.
__global__ void heat(float* next, const float* u, const float* kappa, float dt, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= n - 1 || y >= n - 1) return;
    int cell = y * n + x, c = blockIdx.z * n * n + cell;
    next[c] = u[c] + dt * kappa[cell] * (u[c - 1] + u[c + 1] + u[c - n] + u[c + n] - 4.0f * u[c]);
}
""")
heat = rg.torch.function(
    module.heat,
    outputs={"next": lambda a: a.u.shape},
    launch=lambda a: (((a.n + 15) // 16, (a.n + 15) // 16, len(a.u)), (16, 16)),
)


def diffuse(u, kappa):
    for _ in range(TIME_STEPS):
        u = heat(u, kappa, DT, len(kappa))
    return u


def main():
    arguments = options(__doc__, "conductivity.png", size=64, steps=80).parse_args()
    line = torch.linspace(-1, 1, arguments.size, device=DEVICE)
    y, x = torch.meshgrid(line, line, indexing="ij")
    ring, bar = ((x + 0.2).hypot(y + 0.1) - 0.4).abs() < 0.12, ((x - 0.6).abs() < 0.12) & (y.abs() < 0.6)
    truth = 0.5 + 0.4 * ring - 0.3 * bar

    # Four experiments, each of which starts from stripes and measures only the end.
    starts = torch.stack([wave(0.3 * arguments.size / 2 * axis) for axis in (x, y) for wave in (torch.sin, torch.cos)])
    measured = diffuse(starts, truth)

    logit = torch.zeros_like(truth, requires_grad=True)  # kappa stays below 1, where the step is stable
    optimiser = torch.optim.Adam([logit], 0.1)
    for _ in trange(arguments.steps):
        optimiser.zero_grad()
        (diffuse(starts, logit.sigmoid()) - measured).square().sum().backward()
        optimiser.step()

    kappa = logit.detach().sigmoid()
    before, after = ((guess - truth).square().mean().sqrt() for guess in (0.5, kappa))
    print(f"error of the conductivity, root mean square: {before:.4f} -> {after:.4f}")
    panels = {"One measured temperature": 0.5 + measured[0] / 2, "Recovered conductivity": kappa, "Truth": truth}
    save_row(arguments.output, panels, cmap="inferno", vmin=0, vmax=1)


if __name__ == "__main__":
    main()

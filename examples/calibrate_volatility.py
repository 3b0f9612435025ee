"""Calibrate a volatility surface to noisy option prices, through a Black-Scholes kernel."""

import torch
from common import DEVICE, options
from matplotlib.figure import Figure
from tqdm import trange

import retrograde as rg

SPOT, RATE, MATURITIES = 100.0, 0.02, (0.25, 0.5, 1.0, 2.0)

module = rg.compile("""
// A smile in the strike whose wings flatten with time.
__device__ float volatility(const float* p, float moneyness, float years) {
    float k = moneyness / sqrtf(years);
    return p[0] + p[1] * years + p[2] * k + p[3] * (sqrtf(k * k + 0.04f) - 0.2f);
}

__global__ void price(float* call, float* sigma, const float* surface, const float* strike, const float* years,
                      float spot, float rate, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    float moneyness = logf(strike[i] / spot);
    sigma[i] = fmaxf(0.01f, volatility(surface, moneyness, years[i]));
    float spread = sigma[i] * sqrtf(years[i]);
    float d1 = (rate * years[i] - moneyness) / spread + 0.5f * spread;
    call[i] = spot * normcdff(d1) - strike[i] * expf(-rate * years[i]) * normcdff(d1 - spread);
}
""")
price = rg.torch.function(
    module.price,
    outputs={"call": lambda a: a.strike.shape, "sigma": lambda a: a.strike.shape},
    launch=lambda a: ((a.n + 255) // 256, 256),
)


def plot(path, strike, quotes, calls, truth, fitted):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    columns = (values.detach().cpu() for values in (strike, quotes, calls, truth, fitted))
    for index, (strikes, quoted, call, true, found) in enumerate(zip(*columns, strict=True)):
        left.plot(strikes, quoted, f"C{index}.", strikes, call, f"C{index}", markersize=3, linewidth=1)
        right.plot(strikes, found, label=f"{12 * MATURITIES[index]:.0f} months")
        right.plot(strikes, true, "k:", linewidth=1)
    left.set(title="Quotes, and fitted prices", xlabel="strike")
    right.set(title="Fitted volatility (truth dotted)", xlabel="strike")
    right.legend()
    figure.savefig(path, dpi=100)
    print(f"saved {path}")


def main():
    arguments = options(__doc__, "volatility.png", size=60, steps=500).parse_args()
    axes = torch.tensor(MATURITIES, device=DEVICE), torch.linspace(70, 130, arguments.size, device=DEVICE)
    years, strike = torch.meshgrid(*axes, indexing="ij")
    market = strike, years, SPOT, RATE, strike.numel()

    torch.manual_seed(0)
    calls, truth = price(torch.tensor([0.2, 0.015, -0.1, 0.25], device=DEVICE), *market)
    quotes = calls + 0.1 * torch.randn_like(calls)

    surface = torch.tensor([0.4, 0, 0, 0], device=DEVICE, requires_grad=True)
    start = price(surface, *market)[1]
    optimiser = torch.optim.Adam([surface], 0.01)
    for _ in trange(arguments.steps):
        optimiser.zero_grad()
        (price(surface, *market)[0] - quotes).square().mean().backward()
        optimiser.step()

    calls, fitted = price(surface, *market)
    before, after = ((sigma - truth).square().mean().sqrt() for sigma in (start, fitted))
    print(f"error of the volatility, root mean square: {before:.4f} -> {after:.4f}")
    plot(arguments.output, strike, quotes, calls, truth, fitted)


if __name__ == "__main__":
    main()

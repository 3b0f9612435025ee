"""Fit a photograph with round Gaussians, by gradient descent through the kernel that draws them."""

import torch
from common import DEVICE, options, save_row
from skimage import data, io, transform
from tqdm import trange

import retrograde as rg

TILE = 8

module = rg.compile("""
// Front-to-back compositing, one thread a pixel. Each tile of the image has its own list of Gaussians.
__global__ void splat(float3* image, const float2* centre, const float* sharpness, const float* opacity,
                      const float3* colour, const int* list, const int* list_start, int width) {
    int px = blockIdx.x * blockDim.x + threadIdx.x, py = blockIdx.y * blockDim.y + threadIdx.y;
    int tile = blockIdx.y * gridDim.x + blockIdx.x;
    float light = 1.0f;
    float3 pixel = {0.0f, 0.0f, 0.0f};
    for (int k = list_start[tile]; k < list_start[tile + 1] && light > 1e-4f; ++k) {
        int s = list[k];
        float dx = centre[s].x - px, dy = centre[s].y - py;
        float exponent = sharpness[s] * (dx * dx + dy * dy);
        if (exponent > 4.5f) continue;  // beyond three standard deviations
        float alpha = fminf(0.99f, opacity[s] * expf(-exponent));
        pixel.x += colour[s].x * alpha * light;
        pixel.y += colour[s].y * alpha * light;
        pixel.z += colour[s].z * alpha * light;
        light *= 1.0f - alpha;
    }
    image[py * width + px] = pixel;
}
""")
splat = rg.torch.function(
    module.splat,
    outputs={"image": lambda a: (a.width, a.width, 3)},
    launch=lambda a: ((a.width // TILE, a.width // TILE), (TILE, TILE)),
)


def tile_lists(centre, radius, size):
    """The Gaussians that touch each tile, one tile after another, and where each tile's start."""
    middles = torch.arange(0, size, TILE, device=DEVICE)[:, None] + TILE / 2
    columns, rows = ((axis - middles).abs() < radius + TILE / 2 for axis in centre.unbind(1))
    touches = (rows[:, None] & columns).flatten(0, 1)
    return touches.nonzero()[:, 1].int(), torch.nn.functional.pad(touches.sum(1).cumsum(0), (1, 0)).int()


def main():
    parser = options(__doc__, "photograph.png", size=96, steps=100)
    parser.add_argument("--photograph", help="an image file, in place of NASA's portrait of Eileen Collins")
    arguments = parser.parse_args()
    size = max(1, arguments.size // TILE) * TILE
    pixels = io.imread(arguments.photograph) if arguments.photograph else data.astronaut()
    photograph = torch.tensor(transform.resize(pixels, (size, size)), dtype=torch.float32, device=DEVICE)
    photograph = torch.atleast_3d(photograph)[..., :3].expand(size, size, 3)

    torch.manual_seed(0)
    count = size * size // 10
    centre = (size * torch.rand(count, 2, device=DEVICE)).requires_grad_()
    log_width = torch.full((count,), 0.8, device=DEVICE, requires_grad=True)
    logit_opacity = torch.zeros(count, device=DEVICE, requires_grad=True)
    colour = torch.rand(count, 3, device=DEVICE, requires_grad=True)

    def draw():
        width = log_width.exp()
        lists = tile_lists(centre, 3 * width, size)
        return splat(centre, 0.5 / width**2, logit_opacity.sigmoid(), colour, *lists, size)

    start = draw().detach()
    optimiser = torch.optim.Adam([{"params": centre, "lr": 0.3}, {"params": [log_width, logit_opacity, colour]}], 0.04)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, arguments.steps)
    for _ in trange(arguments.steps):
        optimiser.zero_grad()
        (draw() - photograph).square().sum().backward()
        optimiser.step()
        schedule.step()

    end = draw().detach()
    before, after = ((image - photograph).square().mean().sqrt() for image in (start, end))
    print(f"error of a pixel, root mean square: {before:.4f} -> {after:.4f}")
    panels = {f"{count:,} random Gaussians": start, f"After {arguments.steps} steps": end, "Photograph": photograph}
    save_row(arguments.output, {title: image.clamp(0, 1) for title, image in panels.items()})


if __name__ == "__main__":
    main()

"""Train a PyTorch extension's filter to remove noise, before and after its hand-written backward is deleted."""

from pathlib import Path

import torch
from common import DEVICE, options, save_row
from skimage import color, data, transform
from tqdm import trange

import retrograde as rg

ext = rg.torch.load(Path(__file__).with_name("bilateral.cu"))  # was torch.utils.cpp_extension.load


class Before(torch.autograd.Function):
    """With the backward kernel, this is what the extension's author had to write. It gives the image no gradient."""

    @staticmethod
    def forward(ctx, image, weights, sharpness):
        out = ext.forward(image, weights, sharpness)
        ctx.save_for_backward(out, image, weights, sharpness)
        return out

    @staticmethod
    def backward(ctx, d_out):
        return None, *ext.backward(d_out, *ctx.saved_tensors)


after = ext.forward


def train(bilateral, noisy, clean, steps):
    logits = torch.full((5, 5), -5.0, device=DEVICE)
    logits[2, 2] = 0  # it starts by changing little
    log_sharpness = torch.full((1,), 3.0, device=DEVICE)
    optimiser = torch.optim.Adam([logits.requires_grad_(), log_sharpness.requires_grad_()], 0.1)
    for _ in trange(steps):
        optimiser.zero_grad()
        filtered = bilateral(noisy, logits.exp(), log_sharpness.exp())
        (filtered - clean).square().sum().backward()
        optimiser.step()
    return filtered.detach()


def main():
    arguments = options(__doc__, "extension.png", size=256, steps=80).parse_args()
    photograph = transform.resize(color.rgb2gray(data.astronaut()), (arguments.size,) * 2)
    clean = torch.tensor(photograph, dtype=torch.float32, device=DEVICE)
    noisy = clean + 0.2 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    by_hand, generated = (train(bilateral, noisy, clean, arguments.steps) for bilateral in (Before.apply, after))

    errors = [(image - clean).square().mean().sqrt() for image in (noisy, generated)]
    print(f"error of the image, root mean square: {errors[0]:.4f} -> {errors[1]:.4f}")
    print(f"the two filters differ by at most {(by_hand - generated).abs().max():.1e}")
    panels = {"Noisy": noisy, "With the hand-written backward": by_hand, "With none": generated}
    save_row(arguments.output, panels, cmap="gray", vmin=0, vmax=1)


if __name__ == "__main__":
    main()

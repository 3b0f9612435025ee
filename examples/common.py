"""What the examples share: their command line, and how they save a row of pictures."""

import argparse

import torch
from matplotlib.figure import Figure

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def options(description, output, size, steps):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--size", type=int, default=size, help="points along each side")
    parser.add_argument("--steps", type=int, default=steps, help="steps of the optimiser")
    parser.add_argument("--output", default=output, help="where to save the picture")
    return parser


def save_row(path, panels, **style):
    """`panels` has a tensor for each title, and `style` is for `imshow`."""
    figure = Figure(figsize=(3 * len(panels), 3.3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.imshow(image.detach().cpu(), **style)
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)
    print(f"saved {path}")

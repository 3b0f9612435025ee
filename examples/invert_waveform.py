"""Recover the speed of sound in a body from pulses sent through it. Two processes share the shots."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as distributed
from common import DEVICE, options, save_row
from tqdm import trange

import retrograde as rg

PROCESSES, SHOTS, RECEIVERS, WATER = 2, 8, 32, 0.5

solver = rg.load(Path(__file__).with_name("waves.cu"))
shot = rg.torch.function(solver.shot, outputs={"traces": lambda a: (a.steps, a.count)})


def invert(rank, store, arguments):
    distributed.init_process_group("gloo", f"file://{store}", world_size=PROCESSES, rank=rank)
    n = arguments.size
    line = torch.linspace(-1, 1, n, device=DEVICE)
    y, x = torch.meshgrid(line, line, indexing="ij")
    fast, slow = (x + 0.15).hypot(y + 0.15) < 0.25, (x - 0.22).hypot(y - 0.22) < 0.17
    truth = WATER + 0.04 * fast - 0.04 * slow

    angles = torch.arange(RECEIVERS, device=DEVICE) * 2 * torch.pi / RECEIVERS
    rows, columns = (((n - 1) / 2 + (n / 2 - 8) * wave(angles)).round().int() for wave in (torch.sin, torch.cos))
    receivers = rows * n + columns
    sources = receivers[:: RECEIVERS // SHOTS][rank::PROCESSES].tolist()

    def traces(speed, source):
        return shot(speed, receivers, RECEIVERS, source, n, 3 * n)

    heard = {source: traces(truth, source) for source in sources}
    change, body = torch.zeros_like(truth, requires_grad=True), x.hypot(y) < 0.55
    optimiser = torch.optim.Adam([change], 0.004)
    for _ in trange(arguments.steps, disable=rank > 0):
        optimiser.zero_grad()
        for source in sources:  # each backward pass frees its shot's checkpoints
            (traces(WATER + body * change, source) - heard[source]).square().sum().backward()
        distributed.all_reduce(change.grad)
        optimiser.step()
    distributed.destroy_process_group()

    if rank == 0:
        speed = WATER + body * change.detach()
        before, after = ((guess - truth).square().mean().sqrt() for guess in (WATER, speed))
        print(f"error of the speed, root mean square: {before:.4f} -> {after:.4f}")
        first = heard[sources[0]].repeat_interleave(3 * n // RECEIVERS, 1)
        panels = {"What one shot records": WATER + first / 3, "Recovered speed": speed, "Truth": truth}
        save_row(arguments.output, panels, cmap="RdBu_r", vmin=WATER - 0.05, vmax=WATER + 0.05)


def main():
    arguments = options(__doc__, "waveform.png", size=80, steps=30).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(invert, (f"{folder}/store", arguments), PROCESSES)


if __name__ == "__main__":
    main()

"""Each workload's PyTorch function under `torch.compile`.

Two of them loop in Python, over a thousand steps or four thousand tiles, which `torch.compile` would unroll in full.
They are restated here as someone who wanted to compile them would.
"""

import torch
from torch.nn import functional


def recurrence(compile):
    @compile
    def step(h, x, gate, w):
        keep = gate.sigmoid()
        return keep * h + (1 - keep) * torch.tanh(x + w * h)

    def function(x, gate, w, *_):
        states = [torch.zeros_like(x[:, 0], requires_grad=True)]
        for x_t, gate_t in zip(x.unbind(1), gate.unbind(1), strict=True):
            states.append(step(states[-1], x_t, gate_t, w))
        return (torch.stack(states[1:], 1),)

    return function


def splat(compile):
    @compile
    def tiles(centre, sharpness, opacity, colour, listed, px, py):
        dx, dy = centre[:, None, :, 0] - px[..., None], centre[:, None, :, 1] - py[..., None]
        alpha = (opacity[:, None] * torch.exp(-sharpness[:, None] * (dx * dx + dy * dy))).clamp(max=0.99)
        alpha = alpha * ((alpha >= 1 / 255) & listed[:, None])
        fade = torch.log1p(-alpha)
        light = (fade.cumsum(2) - fade).exp()
        return (alpha * light * (light >= 1e-4)) @ colour

    def function(centre, sharpness, opacity, colour, lists, start, width):
        """All tiles at once, with each list padded to the longest."""
        at = start[:-1, None] + torch.arange(int(start.diff().max()), device=start.device)
        s = at.clamp(max=len(lists) - 1)
        tile, pixel = torch.arange(len(at), device=at.device)[:, None], torch.arange(256, device=at.device)
        px, py = tile % (width // 16) * 16 + pixel % 16, tile // (width // 16) * 16 + pixel // 16
        fields = (
            functional.embedding(lists[s], f.view(len(f), -1)).squeeze(2) for f in (centre, sharpness, opacity, colour)
        )
        image = tiles(*fields, at < start[1:, None], px, py)
        return (image.view(-1, width // 16, 16, 16, 3).transpose(1, 2).reshape(-1, width, 3),)

    return function


def compiled(case, compile=torch.compile):
    restated = {"recurrence": recurrence, "splat": splat}.get(case.name)
    return restated(compile) if restated else compile(case.function)

"""Seeded lists of launches, copies and host arithmetic, under seeded memory limits, against float64 PyTorch."""

import random
from pathlib import Path

import pytest
import torch

import retrograde as rg

N = 48
MIX, TWICE, GATHER, COPY, CLEAR, SWAP, RENEW, READ, WRITE, DOWN, UP = range(11)
WEIGHTS = (6, 3, 1, 2, 0.3, 2, 1, 1, 1, 1, 1)


def instruction(choices):
    """What is written is apart from what is read, or for an elementwise kernel exactly the same."""
    while True:
        (kind,), length = choices.choices(range(11), WEIGHTS), choices.choice([N, N, 16, 7])
        places = [(choices.randrange(4), choices.choice([0, (N - length) // 2, N - length])) for _ in range(3)]
        (buffer, start), may_alias = places[0], kind == MIX
        if all(b != buffer or abs(at - start) >= length or (may_alias and at == start) for b, at in places[1:]):
            return [kind, *(number for place in places for number in place), length]


def twin(state, s, code):
    buffers, host = list(state), torch.zeros_like(state[0])

    def put(array, at, values):
        return torch.cat([array[:at], values, array[at + len(values) :]])

    for kind, to, to_at, first, first_at, second, second_at, length in code:
        old, a, b = (buffers[i][at : at + length] for i, at in ((to, to_at), (first, first_at), (second, second_at)))
        written = {
            MIX: a.sin() + s * b,
            TWICE: (old.tanh() * a.cos() + 0.5).tanh() * a.cos() + 0.5,
            GATHER: old[:1] + a.sum() / 8,
            COPY: a,
            CLEAR: torch.zeros_like(a),
            UP: host[first_at : first_at + length],
        }
        if kind in written:
            buffers[to] = put(buffers[to], to_at, written[kind])
        elif kind == SWAP:
            buffers[to], buffers[first] = buffers[first], buffers[to]
        elif kind == READ:
            s = 0.9 * (s + host[to_at]).cos()
        elif kind != RENEW:
            host = put(host, to_at, a if kind == DOWN else s * host[first_at : first_at + 1])
    return torch.stack(buffers), s


@pytest.fixture(scope="module")
def machine():
    return rg.load(Path(__file__).with_name("machine.cu")).machine


def check(machine, device, seed):
    choices = random.Random(seed)
    code = [instruction(choices) for _ in range(choices.choice([3, 12, 40, 120]))]
    state, weights = torch.rand(2, 4, N, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    s, copies = torch.tensor(0.6, dtype=torch.float64), choices.choice([None, 18, 24, 40])
    values, expected = torch.autograd.functional.vjp(lambda *x: twin(*x, code), (state, s), (weights, s / s))
    gradient, d_s = rg.gradient(machine, scratch_limit=copies and copies * 8 * N), torch.zeros_like(s)
    result = gradient.execute(state, 0.6, torch.tensor(code).int(), len(code), N, weights, d_s, device=device)
    torch.testing.assert_close((state, s.new_tensor(result), weights, d_s), (*values, *expected), msg=f"seed {seed}")
    return gradient.cost.repeated_steps


def test_random_programs(machine, device):
    assert sum(check(machine, device, seed) for seed in range(60)) > 100

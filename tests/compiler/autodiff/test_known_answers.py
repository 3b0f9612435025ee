"""Small gradients with exact answers, of kinds that are easy to get wrong. Every seed is 1."""

import pytest
import torch
from harness import gradient, kernels

ROW = [2.0, 0.0, 3.0, -1.0]

# The kernel, its threads, the length of y, the other arguments, and their gradients.
ANSWERS = [
    ("scale", 1024, 1024, {"x": [1.0] * 1024, "s": 0.5}, {"s": [1024]}),
    ("neighbours", 1, 1, {"x": [1.0, 2.0, 3.0], "n": 3}, {"x": [2, 4, 2]}),
    ("break_at_once", 1, 1, {"x": 1.5, "n": 9}, {"x": [2]}),
    ("running_maximum", 1, 1, {"c": ROW, "x": 1.0, "n": 4}, {"x": [3]}),
    ("running_maximum", 1, 1, {"c": ROW, "x": -1.0, "n": 4}, {"x": [-1]}),
    ("square_of_sum", 1, 1, {"x": [1.0, 2.0], "n": 2}, {"x": [6, 6]}),
    ("repeated_product", 1, 1, {"c": 1.0, "n": 1000}, {"c": [1000]}),
    ("repeated_product", 1, 1, {"c": 0.0, "n": 1}, {"c": [1]}),
    ("guarded_inverse", 2, 2, {"x": [0.0, 2.0]}, {"x": [0, -0.25]}),
    ("inverse_then_guard", 2, 2, {"x": [0.0, 2.0]}, {"x": [0, -0.25]}),
    ("times_first", 3, 3, {"x": [2.0, 3.0, 4.0]}, {"x": [11, 2, 2]}),
    ("same_store", 64, 1, {"x": [5.0]}, {"x": [3]}),
    ("power", 1, 1, {"a": 0.0, "b": 2.0}, {"a": [0], "b": [0]}),
    ("maximum", 1, 1, {"a": 1.5, "b": 1.5}, {"a": [0.5], "b": [0.5]}),
    ("dot", 2, 1, {"a": [1.0, 2.0], "b": [3.0, 4.0]}, {"a": [3, 4], "b": [1, 2]}),
    ("broadcast", 32, 32, {"x": [1.0] * 32}, {"x": [32] + [0] * 31}),
    ("sum_of_squares", 3, 1, {"x": [1.0, 2.0, 3.0]}, {"x": [2, 4, 6]}),
]


@pytest.mark.parametrize(("name", "threads", "length", "inputs", "answer"), ANSWERS, ids=[row[0] for row in ANSWERS])
def test_answer(name, threads, length, inputs, answer, device):
    grad = gradient(kernels("answers")[name], ", ".join(["y", *answer]), device)
    values = [torch.tensor(value, device=device) if isinstance(value, list) else value for value in inputs.values()]
    y, seed = torch.zeros(length, device=device), torch.ones(length, device=device)

    found = grad.pullback(1, threads, y, *values, seeds={"y": seed})
    assert {name: value.flatten().tolist() for name, value in found.items()} == answer

    adjoints = {name: torch.zeros(len(value), device=device) for name, value in answer.items()}
    grad.execute_kernel(1, threads, y, *values, seed, *adjoints.values())
    assert {name: value.tolist() for name, value in adjoints.items()} == answer
    assert seed.tolist() == [1 if name == "sum_of_squares" else 0] * length  # an atomic sum overwrites nothing
    assert not y.any()

"""The scheduler's decisions for each benchmark, at the size at which it is timed, on an H100. Nothing runs.

To take a change as meant, time it on a GPU, run `pytest tests/compiler/pins/test_pins.py --accept`, and read the diff.
"""

import difflib
import re
from functools import partial
from pathlib import Path

import pytest
import torch

import retrograde as rg
from retrograde.api.gradient import Gradient
from retrograde.plan.request import OPTIMISATIONS

from .decisions import decisions
from .full_size import BENCHMARKS, pullback_of

PINS = Path(__file__).with_name("pins.txt")
DEPENDS_ON = {
    "ownership": "workloads/black_scholes",
    "registers": "others/rotary",
    "warp sums": "others/mixture",
    "walking": "workloads/black_scholes",
    "gather": "workloads/heat",
    "split": "workloads/bilinear",
    "short loops": "workloads/layernorm",
    "tiles": "workloads/matmul",
    "wide": "workloads/bilinear",
    "checkpoints": "others/long_loop",
    "copies": "others/mixture",
    "coarsening": "workloads/splat",
}


@pytest.fixture(autouse=True)
def one_thread():
    """The cases that sort real data make thousands of small calls, which crawl if threads wait for busy cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def read_pins():
    sections = re.findall(r"^\[(.*)\]\n((?:.+\n)*)", PINS.read_text(), re.MULTILINE)
    return {benchmark: lines.splitlines() for benchmark, lines in sections}


def write_pins(pins):
    PINS.write_text("\n".join("\n".join([f"[{name}]", *pins[name], ""]) for name in BENCHMARKS if name in pins))


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
def test_decisions_are_as_pinned(benchmark_name, request):
    try:
        found = decisions(pullback_of(benchmark_name))
    except rg.SourceError:
        if read_pins().get(benchmark_name, ["refused"]) != ["refused"]:
            raise
        found = ["refused"]
    if request.config.getoption("accept", False):
        assert not hasattr(request.config, "workerinput"), "the pins are one file, so accept them with -n0"
        write_pins(read_pins() | {benchmark_name: found})
    pinned = read_pins().get(benchmark_name, [])
    if found != pinned:
        difference = difflib.unified_diff(pinned, found, "pinned", "now", n=len(found), lineterm="")
        advice = "If this is meant: pytest tests/compiler/pins/test_pins.py --accept"
        pytest.fail("\n".join([*difference, advice]), pytrace=False)


def test_each_pin_has_its_benchmark():
    assert list(read_pins()) == BENCHMARKS


@pytest.mark.parametrize("optimisation", sorted(OPTIMISATIONS))
def test_a_pin_breaks_without(optimisation):
    pullback = pullback_of(DEPENDS_ON[optimisation])
    whole = pullback.func.__self__
    options = whole._options._replace(optimisations=OPTIMISATIONS - {optimisation})
    without = Gradient(whole._target, whole._names, options)
    found = decisions(partial(without.pullback, *pullback.args, **pullback.keywords))
    assert found != read_pins()[DEPENDS_ON[optimisation]]

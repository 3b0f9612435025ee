"""The scheduler's decisions for each benchmark, at the size at which it is timed, on an H100. Nothing runs.

To take a change as meant, time it on a GPU, run `pytest tests/compiler/pins/test_pins.py --accept`, and read the diff.
"""

import difflib
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from harness import schedule_of

import retrograde as rg
from retrograde.api.gradient import Gradient
from retrograde.plan.schedule import Overrides

from .decisions import decisions
from .full_size import BENCHMARKS, pullback_of
from .h100 import h100

PINS = Path(__file__).with_name("pins.txt")
DEPENDS_ON = {
    "ownership": "workloads/black_scholes",
    "register reduction": "others/rotary",
    "cross lanes": "others/mixture",
    "persistent blocks": "workloads/black_scholes",
    "gather": "workloads/heat",
    "split over lanes": "workloads/bilinear",
    "split over blocks": "workloads/nbody",
    "unroll row": "workloads/layernorm",
    "keep tiles": "field/tiled_nbody",
    "vectorise": "workloads/bilinear",
    "checkpoint": "others/long_loop",
    "privatise": "others/mixture",
    "coarsen": "workloads/splat",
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


def test_the_cost_model_coarsens_a_launch_of_many_small_blocks_that_the_heuristics_leave():
    pullback = pullback_of("field/frequency")
    heuristic = with_request(pullback, lambda request: request._replace(chooser=Overrides()))
    with h100():
        chosen, proposed = (schedule_of(each.func.__self__, *each.args).steps for each in (pullback, heuristic))
    assert [any(step.name == "coarsen" for step in steps) for steps in (chosen, proposed)] == [True, False]


def with_request(pullback, change):
    whole = pullback.func.__self__
    changed = Gradient(whole._target, whole._names, change(whole._options))
    return partial(changed.pullback, *pullback.args, **pullback.keywords)


@pytest.mark.parametrize("transform", DEPENDS_ON)
def test_a_pin_breaks_without(transform):
    found = decisions(with_request(pullback_of(DEPENDS_ON[transform]), lambda request: request.without(transform)))
    assert found != read_pins()[DEPENDS_ON[transform]]


@pytest.mark.parametrize("benchmark_name", [name for name in BENCHMARKS if name.startswith(("workloads", "others"))])
def test_a_schedule_gives_its_kernels_again_without_the_heuristics(benchmark_name):
    def launches(pullback):
        with h100() as device:
            pullback()
            return [(step.grid, step.block, step.text) for step in device.steps if step.kind == "launch"]

    pullback = pullback_of(benchmark_name)
    with h100():
        schedule = schedule_of(pullback.func.__self__, *pullback.args)
    assert launches(with_request(pullback, lambda request: request._replace(chooser=schedule))) == launches(pullback)

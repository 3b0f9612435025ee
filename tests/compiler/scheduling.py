"""Runs one of the scheduler's rewrites from IR to IR, for a launch with given numbers."""

import re

from compiler.ir_text import parse_launch, thread_code

from retrograde.compiler.context import Context
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.core import Const
from retrograde.ir.launch import Launch
from retrograde.ir.printer import show
from retrograde.plan.request import Request


class Take:
    """A `Chooser` that takes one transform wherever it is offered, and no other."""

    def __init__(self, transform, **factors):
        self.transform, self.factors = transform, factors

    def choose(self, offer, proposal):
        return offer.with_factors(self.factors) if offer.name == self.transform else None


def shown(run, text, chooser=None, grid=(1, 1, 1), block=(1, 1, 1), **numbers):
    """The launch's shape and its simplified code, once `run(launch, context)` has changed it or given another."""
    launch = parse_launch(text, grid, block)
    inputs = [*grid, *block, 0, *(numbers.get(argument.name, 1) for argument in launch.arguments)]
    context = Context(launch, Request((), aligned=True, chooser=chooser), inputs, [0] * len(inputs))
    other = context.stages(launch)(run, launch, context)
    launch = other if isinstance(other, Launch) else launch
    context.stages(launch)(simplify, launch.body, distinct_buffers=True)
    prune(launch.body, lambda buffer: True)
    sizes = [int(extent.value) if isinstance(extent, Const) else "?" for extent in (*launch.grid, *launch.block)]
    return "# grid {} {} {}, block {} {} {}\n".format(*sizes) + show(thread_code(launch))


def _words(text):
    return re.findall(r"\S+", text)


def assert_scheduled(run, before, after, *args, **options):
    found = shown(run, before, *args, **options)
    assert _words(found) == _words(after), found


def assert_refused(run, text, *args, **options):
    assert shown(run, text, *args, **options) == shown(lambda launch, context: None, text, *args, **options)

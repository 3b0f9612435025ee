"""`rg.check`: a gradient against finite differences of its function, or against the user's own backward."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from retrograde.api.checking.against import Backward, compare
from retrograde.api.checking.differences import Differences
from retrograde.api.checking.kernel_probe import KernelProbe
from retrograde.api.checking.probe import Probe
from retrograde.api.checking.program_probe import ProgramProbe
from retrograde.api.gradient import Gradient
from retrograde.dispatch.aliasing import InPlace
from retrograde.dispatch.arguments import mismatch
from retrograde.dispatch.launching import launch_shape
from retrograde.errors import ArgumentError, Error
from retrograde.notices import warn


def check(
    gradient: object, /, *args: Any, shared_mem: int = 0, against: Backward | None = None, device: Any = None
) -> None:
    """Raise `rg.Error` if the gradient at these arguments differs from finite differences. Changes nothing.

    A kernel's arguments follow its grid and block. With `against`, it is compared with that instead: a function from a
    dict of seeds to a dict of gradients. A warning counts the elements that could not be judged, as at a kink.
    """
    if not isinstance(gradient, Gradient):
        raise mismatch("rg.check", "what rg.gradient gives", gradient)
    if against is not None and not callable(against):
        raise mismatch("against", "a function from a dict of seeds to a dict of gradients", against)
    with ExitStack() as stack, np.errstate(all="ignore"):
        if program := gradient._program_for("rg.check", args, device):
            skipped = _judge(ProgramProbe(program, args, device, stack), against)
        else:
            skipped = _check_kernel(gradient, args, shared_mem, against, stack)
    if skipped:
        warn(f"rg.check of {gradient._target.name} skipped {skipped}")


def _check_kernel(
    gradient: Gradient, given: tuple[Any, ...], shared_mem: int, against: Backward | None, stack: ExitStack
) -> str:
    grid, block, *args = given
    shape, instance = launch_shape(grid, block, shared_mem), gradient._resolve(args)
    call = instance.function.bind(args)
    if 0 in shape[0]:
        return ""
    if isinstance(serving := gradient._serving(instance, call), InPlace):
        serving.require_no_race(shape, call)
        instance, call = serving.joined, serving.without_repeats(call)
    probe = KernelProbe(instance, shape, call, stack)
    try:
        return _judge(probe, against)
    except ArgumentError:
        raise
    except Error:
        probe.look_for_races()  # a kernel with one has no gradient, so that is the better answer
        raise


def _judge(probe: Probe, against: Backward | None) -> str:
    """Gives what it skipped."""
    name, random = probe.function.signature.name, np.random.default_rng(0)
    seeds = probe.random_seeds(random)
    claimed = probe.gradient(seeds)
    for floats, slopes in claimed.items():
        for at in np.flatnonzero(~np.isfinite(slopes))[:1]:
            cause = f"the gradient of {name} is {slopes[at]} at {probe.label(floats, at)}"
            why = ", as the arguments hold a NaN or an infinity"  # or else the gradient itself would have raised
            raise Error(cause + (why if isinstance(probe, KernelProbe) else ". Try check=True on each of its kernels"))
    if against:
        missing = compare(probe, seeds, claimed, against, random)
        return f"{', '.join(missing)}, for which against gave no gradient" if missing else ""

    differences = Differences(probe, seeds, claimed, random)
    # An output that stays as it was, such as the padding of a fresh array, may hold anything.
    before = np.concatenate([*(probe.values[floats] for floats in seeds), probe.fixed_seeds])
    bad = ~np.isfinite(differences.centre)
    if bad.any():
        ends = np.cumsum([len(seed) for seed in seeds.values()])
        seeds = dict(zip(seeds, np.split(np.where(bad, 0, differences.weights), ends), strict=False))
        differences = Differences(probe, seeds, probe.gradient(seeds), random)
    for floats in claimed:
        differences.check(floats)

    parts = []
    if skipped := +differences.skipped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        parts.append(f"{skipped.total():,} of {sum(map(len, claimed.values())):,} elements ({reasons})")
    if spoilt := int((bad & (np.isfinite(before) | (not differences.compared))).sum()):
        parts.append(f"{spoilt:,} of {len(bad):,} outputs, which are not finite")
    if parts and not differences.compared:
        raise Error(f"rg.check of {name} compared nothing, as it skipped {' and '.join(parts)}. Try other arguments")
    return " and ".join(parts)

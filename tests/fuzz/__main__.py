"""The hunt as a command. Its exit status is 1 if it found a fault."""

import argparse
import math
import os
import queue
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from fuzz.check import drawn_trials, trials_of
from fuzz.generator import generate
from fuzz.quick_compiler import quick_compiler
from fuzz.reproducer import reproducer
from fuzz.shrinker import shrink
from fuzz.worker import PATIENCE, Worker, seed_range


def _options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seeds", default="0:100", type=seed_range, metavar="A:B", help="from A up to B, or one seed")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--brief", action="store_true", help="one launch of each kernel, and no further trial")
    parser.add_argument("--schedules", default=0, type=int, help="no trials but so many random schedules of each")
    parser.add_argument("--jobs", default=1, type=int)
    parser.add_argument("--seconds", default=math.inf, type=float, help="start no kernel after this long")
    parser.add_argument("--patience", default=PATIENCE, type=float, help="seconds after which a kernel has hung")
    parser.add_argument("--with", dest="word", default="", help="only kernels whose source has this, such as pullback")
    parser.add_argument("--out", type=Path, help="a folder for a script that reproduces each fault or refusal")
    parser.add_argument("--shrink", action="store_true", help="make each such kernel small first")
    return parser.parse_args()


def _examine(case, worker, options):
    seed = case.seed
    trials = drawn_trials(seed, options.schedules, options.device) or trials_of(seed, options.device, options.brief)
    verdict = worker.check(case, trials, options.device)
    if verdict.kind != "right":
        print(f"seed {seed}: {verdict.kind}: {verdict.trial or ''} {verdict.detail.strip()[-400:]}", flush=True)
    if verdict.kind in ("right", "unjudged"):
        return verdict.kind
    trials = verdict.trial and [verdict.trial]
    if options.shrink:
        case = shrink(case, lambda candidate: worker.check(candidate, trials, options.device).kind == verdict.kind)
        print(case.source, *case.launches, f"names: {case.names}", sep="\n", flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"seed_{seed}.py").write_text(reproducer(case, trials, options.device))
    return verdict.kind


def _report(kinds):
    print(f"{kinds.total()} kernels:", ", ".join(f"{n} {kind}" for kind, n in kinds.most_common()), flush=True)


def main():
    options, idle, start = _options(), queue.SimpleQueue(), time.monotonic()
    for _ in range(options.jobs):
        idle.put(Worker(patience=options.patience))

    def examine(seed):
        if time.monotonic() - start > options.seconds or options.word not in (case := generate(seed)).source:
            return None
        worker = idle.get()
        try:
            return _examine(case, worker, options)
        finally:
            idle.put(worker)

    kinds = Counter()
    with tempfile.TemporaryDirectory(prefix="retrograde-fuzz-") as cache, ThreadPoolExecutor(options.jobs) as pool:
        os.environ["RETROGRADE_CACHE"] = cache
        os.environ.setdefault("CXX", quick_compiler(cache))
        for done in as_completed([pool.submit(examine, seed) for seed in options.seeds]):
            if kind := done.result():
                kinds[kind] += 1
                if kinds.total() % 50 == 0:
                    _report(kinds)
    if kinds.total() % 50:
        _report(kinds)
    return int(bool(kinds.keys() - {"right", "unjudged", "refused"}))


if __name__ == "__main__":
    sys.exit(main())

"""Damaged source must end in an `rg.Error` or in a gradient: `python -m fuzz.mangling --seeds 0:1000`."""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter

import retrograde as rg
from fuzz.check import escaped
from fuzz.generator import generate
from fuzz.verdicts import Verdict
from fuzz.worker import Worker, seed_range

_TOKEN = re.compile(r"\d+\.\d+f|\w+|[-+*/<>=!&|]=|&&|\|\||\+\+|--|>>|\n|\S")
_KINDS = (
    r"[\d.]+f?",
    r"real|int|unsigned|bool|Pair|size_t",
    r"[-+*/%^<>]|[<>=!]=|&&|\|\||>>",
    r"[-+*]?=",
    r"break|continue|return",
    r"[a-z]+\d+|[sabcmti]",
)


def mangled(seed):
    """Most damage only breaks the syntax, so half the time a token gives way to one of its own kind."""
    choose, tokens = random.Random(seed), _TOKEN.findall(generate(seed).source)
    at, other = choose.randrange(len(tokens)), choose.randrange(len(tokens))
    match choose.choice(["truncate", "drop", "drop", "swap", "repeat", *["alike"] * 5]):
        case "truncate":
            del tokens[at:]
        case "drop":
            del tokens[at : at + choose.choice([1, 1, 2, 5])]
        case "swap":
            tokens[at], tokens[other] = tokens[other], tokens[at]
        case "repeat":
            tokens.insert(at, tokens[other])
        case "alike":
            for kind in choose.sample(_KINDS, 2):
                places = [at for at, token in enumerate(tokens) if re.fullmatch(kind, token)] or [0]
                tokens[choose.choice(places)] = tokens[choose.choice(places)]
    return " ".join(tokens)


def check(source):
    """The kernel is not run, as it may now leave its arrays or loop for ever."""
    try:
        text = rg.gradient(rg.compile(source)["kernel"]).source
    except rg.Error as error:
        return Verdict("refused", str(error))
    except Exception as error:  # noqa: BLE001 - any other exception is a finding
        return Verdict(*escaped(error))
    return Verdict("right" if re.search("retrograde.cuh|__global__|needs no kernel", text) else "empty source")


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.mangling", description=__doc__)
    parser.add_argument("--seeds", default="0:100", type=seed_range, metavar="A:B")
    kinds = Counter()
    with (
        tempfile.TemporaryDirectory(prefix="retrograde-fuzz-") as cache,
        Worker("fuzz.mangling", {"RETROGRADE_CACHE": cache}) as worker,
    ):
        for seed in parser.parse_args().seeds:
            verdict = worker.check(source := mangled(seed))
            kinds[verdict.kind] += 1
            if verdict.is_fault:
                print(f"seed {seed}: {verdict.kind}", source, verdict.detail, sep="\n", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    return int(bool(kinds.keys() - {"right", "refused"}))


if __name__ == "__main__":
    sys.exit(main())

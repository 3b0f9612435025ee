"""Shows that the hunt can fail: `python -m fuzz.planted` spoils one pass at a time, and hunts until it notices."""

import argparse
import functools
import importlib
import importlib.machinery
import sys
import tempfile
from typing import NamedTuple

from fuzz.generator import generate
from fuzz.quick_compiler import quick_compiler
from fuzz.worker import Worker


class Fault(NamedTuple):
    what: str
    module: str
    right: str
    wrong: str


_FAULTS = [
    Fault("a wrong partial", "compiler.autodiff.partials", '"sub": "d, -d"', '"sub": "d, d"'),
    Fault(
        "a lane with no source is forgotten",
        "compiler.autodiff.shuffles",
        'b.apply("not", has_source(op.mode)), adjoint)',
        "has_source(op.mode), adjoint)",
    ),
    Fault(
        "loops are reversed in forward order",
        "compiler.autodiff.reverse",
        "loop.descending, loop.mirror, loop.unroll = True",
        "loop.descending, loop.mirror, loop.unroll = False",
    ),
    Fault("a count misses the last pass of <=", "compiler.passes.counting", 'b.apply("add", high, 1)', "high"),
    Fault(
        "idle threads change what a loop carries",
        "compiler.passes.converge",
        'self.b.apply("select", alive, row.next, row.param)',
        "row.next",
    ),
    Fault(
        "overwritten memory is reloaded",
        "compiler.residuals.reloads",
        "return last and not looped and op.buffer not in self.restored",
        "return True",
    ),
    Fault(
        "every array counts as covered",
        "plan.guards",
        'if guard.kind == "covered":\n',
        'if guard.kind == "covered":\n        return True\n',
    ),
    Fault(
        "a gather shifts the wrong way",
        "compiler.reductions.gather",
        'b.apply("sub", owner[digit.pivot], self.integer',
        'b.apply("add", owner[digit.pivot], self.integer',
    ),
    Fault(
        "checkpoints drop the last passes",
        "compiler.residuals.checkpoints",
        'b.apply("rem", loop.count, CHUNK)',
        "const(loop.count.type, 0)",
    ),
    Fault(
        "negative sums in registers are lost",
        "compiler.reductions.accumulation",
        'b.apply("ne", total, 0)',
        'b.apply("lt", 0, total)',
    ),
    Fault("a custom update counts as an overwrite", "compiler.passes.normalise", "store.buffer not in read", "True"),
    Fault("a dead adjoint is not masked", "compiler.autodiff.adjoints", "self.masked or self.alive is TRUE", "True"),
    Fault(
        "a 16-bit gradient starts from zero, not from its adjoint",
        "compiler.memory.shadows",
        "None if fresh else named.adjoint",
        "None",
    ),
    Fault(
        "threads abreast go on after a break",
        "compiler.mapping.unroll_and_jam",
        'b.apply("select", leaves, done, limit)',
        "limit",
    ),
    Fault("lanes count as uniform", "compiler.analysis.uniformity", "math.gcd(run, WARP)", "WARP"),
    Fault(
        "equal values count as one body",
        "compiler.autodiff.pairs",
        "[distinct, value]",
        '[b.apply("ne", value, 0), value]',
    ),
    Fault("a tile loses its tags, so a body meets itself", "compiler.autodiff.tags", "stored = tag", "stored = NONE"),
    Fault(
        "a tile is taken to hold what it was first given",
        "compiler.analysis.provenance",
        "return not any(order[first] < order[op] <= end",
        "return not any(False",
    ),
    Fault(
        "a bit trick counts as a constant",
        "compiler.analysis.activity",
        "if op.function in BIT_TRICKS:\n        return [], op.operands",
        "if op.function in BIT_TRICKS:\n        return [], []",
    ),
    Fault(
        "memory is only read as it was stored",
        "compiler.analysis.punning",
        "if buffer.record or (len",
        "if False and (len",
    ),
    Fault("an untyped pointer holds no floats", "dispatch.untyped", "if held else function", "if False else function"),
    Fault("each thread breaks a tie by itself", "compiler.autodiff.ties", "if not wanted:", "if True:"),
    Fault("a maximum written as a test is missed", "compiler.analysis.extrema", 'in ("lt", "le") and', "in () and"),
    Fault(
        "a plan is reused at any size",
        "dispatch.variants",
        "variant.guards.answer(inputs, sizes) == variant.answers",
        "True",
    ),
]
FAULTS = {fault.module: fault for fault in _FAULTS}


def plant(fault):
    """Changes the module's text as it is imported, so this must come first in a process."""
    loader, name = importlib.machinery.SourceFileLoader, f"retrograde.{fault.module}"
    get_code = loader.get_code

    def spoilt(self, fullname):
        if fullname != name:
            return get_code(self, fullname)
        return compile(self.get_source(name).replace(fault.right, fault.wrong), self.path, "exec")

    assert name not in sys.modules
    loader.get_code = spoilt
    assert fault.right in importlib.import_module(name).__loader__.get_source(name), f"{name} has changed"


def hunt(fault, seeds, environment, word=""):
    """The first seed that goes wrong with the fault, and is right or refused without it, and how."""
    spoilt = Worker(environment=environment, prepare=functools.partial(plant, fault))
    with spoilt, Worker(environment=environment) as sound:
        for case in (case for case in map(generate, seeds) if word in case.source):
            # The comment keeps what the two compile apart in the cache.
            verdict = spoilt.check(case._replace(helpers=f"// {fault.module} is spoilt\n{case.helpers}"))
            if verdict.is_fault and sound.check(case, verdict.trial and [verdict.trial]).kind in ("right", "refused"):
                return case.seed, verdict.kind
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.planted", description=__doc__)
    parser.add_argument("modules", nargs="*", default=list(FAULTS), help=f"some of {', '.join(FAULTS)}")
    parser.add_argument("--most", default=300, type=int, help="kernels to try for each fault")
    parser.add_argument("--with", dest="word", default="", help="only kernels whose source has this, such as packet")
    options, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory(prefix="retrograde-fuzz-") as folder:
        environment = {"RETROGRADE_CACHE": folder, "CXX": quick_compiler(folder)}
        for fault in map(FAULTS.get, options.modules):
            found = hunt(fault, range(options.most), environment, options.word)
            print(f"{fault.module}: {fault.what}:", "seed {}, {}".format(*found) if found else "MISSED", flush=True)
            missed += not found
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

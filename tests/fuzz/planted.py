"""Shows that the hunt can fail: `python -m fuzz.planted` spoils one pass at a time, and hunts until it notices."""

import argparse
import functools
import importlib
import importlib.machinery
import sys
import tempfile
from typing import NamedTuple

from fuzz import attending, contests, products, rows, scoring, spread_sums, uneven, windows
from fuzz.generator import generate
from fuzz.quick_compiler import quick_compiler
from fuzz.worker import Worker


class Fault(NamedTuple):
    what: str
    module: str
    right: str
    wrong: str
    first: int = 0  # where the hunt starts: a seed that once showed it


FAULTS = [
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
        first=5,
    ),
    Fault(
        "every array counts as covered",
        "plan.guards",
        'if guard.kind == "covered":\n',
        'if guard.kind == "covered":\n        return True\n',
    ),
    Fault(
        "a gather shifts the wrong way",
        "compiler.reductions.grid_gather",
        'b.apply("sub", owner[pivot], self.integer',
        'b.apply("add", owner[pivot], self.integer',
        first=8,
    ),
    Fault(
        "checkpoints drop the last passes",
        "compiler.residuals.checkpoints",
        'b.apply("rem", loop.count, chunk)',
        "const(loop.count.type, 0)",
        first=34,
    ),
    Fault(
        "negative sums in registers are lost",
        "compiler.reductions.levels",
        'b.apply("ne", total, 0)',
        'b.apply("lt", 0, total)',
        first=2,
    ),
    Fault("a custom update counts as an overwrite", "compiler.passes.normalise", "store.buffer not in read", "True"),
    Fault("a dead adjoint is not masked", "compiler.autodiff.adjoints", "self.masked or self.alive is TRUE", "True"),
    Fault(
        "a 16-bit gradient starts from zero, not from its adjoint",
        "compiler.memory.shadows",
        "None if fresh else named.adjoint",
        "None",
        first=20,
    ),
    Fault(
        "jammed threads take the first one's term",
        "compiler.mapping.unroll_and_jam",
        "copy.get(op.value, op.value))",
        "self.each(op.value)[0])",
        first=8,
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
    Fault("a flipped sign is taken as kept", "compiler.passes.bit_idioms", "negated, value)", "value, value)", 238),
    Fault("an untyped pointer holds no floats", "dispatch.untyped", "if held else function", "if False else function"),
    Fault("each thread breaks a tie by itself", "compiler.autodiff.ties", "if not wanted:", "if True:"),
    Fault("a maximum written as a test is missed", "compiler.analysis.extrema", 'in ("lt", "le") and', "in () and"),
    Fault(
        "a plan is reused at any size",
        "dispatch.variants",
        "variant.guards.answer(inputs, sizes) == variant.answers",
        "True",
    ),
    Fault(
        "a subscript starts one late",
        "compiler.mapping.access_maps",
        "test[None] * -1))",
        "test[None] * -1 + 1))",
        first=8,
    ),
    Fault("padding is taken to exist", "compiler.mapping.axes", "b.all(inside))", "TRUE)"),
    Fault(
        "an edge is taken for the interior",
        "compiler.mapping.boundaries",
        "b.add(If(inside,",
        'b.add(If(b.apply("or", inside, True),',
        first=2,
    ),
    Fault(
        "a tape is a slot short",
        "compiler.mapping.bounds",
        'return host.apply("max", self.exactly(value), 0)',
        'return host.apply("max", host.apply("sub", self.exactly(value), 1), 0)',
        first=24,
    ),
    Fault("coarsened threads share their tape", "compiler.mapping.coarsen", "b.cast(number, I64))", "0)", first=486),
    Fault(
        "threads that cooperate are coarsened",
        "compiler.mapping.coarsening_heuristics",
        "not (private or launch.shared or cooperates(launch.threads))",
        "not private",
        first=3,
    ),
    Fault(
        "a quotient is taken for a remainder",
        "compiler.mapping.delinearise",
        "row if rest else rows",
        "rows if rest else row",
        first=35,
    ),
    Fault(
        "loops are fused across a dependence",
        "compiler.mapping.fusion",
        'not domain.holds("in step", accesses)',
        "False",
        first=712,
    ),
    Fault(
        "the loosest bound is tested",
        "compiler.mapping.interior",
        "slack < least[key][0]",
        "slack > least[key][0]",
        first=8,
    ),
    Fault(
        "a persistent block stops early",
        "compiler.mapping.persistent",
        'b.apply("sub", total, first), each)',
        'b.apply("sub", total, first), 1)',
        first=3,
    ),
    Fault(
        "every part adds what stands outside a loop", "compiler.mapping.split", "if op in once:", "if False:", first=3
    ),
    Fault(
        "an unroll factor is taken for a count",
        "compiler.mapping.unrolling",
        "loop.unroll = 4",
        "loop.operands[0] = Const(loop.count.type, 4)",
    ),
    Fault(
        "an owner in a block reads its own value",
        "compiler.reductions.block_gather",
        "moved = [index if",
        "moved = [each if",
        first=25,
    ),
    Fault(
        "the losers of an atomic maximum are credited",
        "compiler.reductions.atomic_winners",
        'b.apply("eq", x, y), both_nan',
        'b.apply("ne", x, y), both_nan',
        first=contests.SEEDS.start,
    ),
    Fault(
        "bins are subtracted",
        "compiler.reductions.exact_bins",
        'b.apply("add", value, binned)',
        'b.apply("sub", value, binned)',
        first=22,
    ),
    Fault(
        "fissioned atomics are made twice",
        "compiler.reductions.fission",
        "remove(launch.body, late)",
        "pass",
        first=107,
    ),
    Fault(
        "a certain test is taken as false",
        "compiler.reductions.gather",
        "const(BOOL, truth)",
        "const(BOOL, False)",
        first=3,
    ),
    Fault(
        "the last writer never takes",
        "compiler.reductions.last_writer",
        "b.guarded(wins,",
        'b.guarded(b.apply("not", wins),',
        first=96,
    ),
    Fault(
        "an owner stores where others add",
        "compiler.reductions.owners",
        'elif domain.holds("owned", ops):\n            for op in ops:\n                op.how = "add"',
        'else:\n            for op in ops:\n                op.how = "store"',
        first=3,
    ),
    Fault(
        "the last private copy is lost",
        "compiler.reductions.privatisation",
        "const(I32, many)",
        "const(I32, 1)",
        first=2,
    ),
    Fault(
        "a register keeps only its last term",
        "compiler.reductions.reduction",
        'b.apply("add", self.total(b), term)',
        "term",
    ),
    Fault(
        "a butterfly stops early", "compiler.reductions.shuffles", "while width > period:", "while width > 2 * period:"
    ),
    Fault("a sum goes to the wrong lane", "compiler.reductions.rotation", "step, 1)), WARP - 1)", "step, 1)), 15)", 27),
    Fault("a mask hides the wrong arm", "compiler.passes.masks", "*arms)", "*arms[::-1])"),
    Fault("an approximate quotient is a product", "compiler.passes.quotients", '= "rg_quotient"', '= "mul"', 5),
    Fault(
        "a note is lost if nothing wins",
        "compiler.identities.marks",
        "known.get(value, value), row.init)",
        "known.get(value, value), none)",
        63_000_053,
    ),
    Fault(
        "both operands are packed in one order",
        "compiler.contractions.tensor_cores",
        "for lower, later in _word_order(side):",
        "for lower, later in _word_order(0):",
        products.NARROW_SEEDS.start,
    ),
    Fault(
        "a row is taken to hold what its sweep stored",
        "compiler.analysis.sweeps",
        "return write is not store and",
        "return False and",
        scoring.SEEDS.start + 1,
    ),
    Fault(
        "each store starts a web",
        "compiler.contractions.webs",
        "if written and written <= surely:",
        "if written:",
        scoring.SEEDS.start + 19,
    ),
    Fault(
        "a held sum is overwritten",
        "compiler.memory.held_rows",
        'b.apply("add", b.load(held, op.type, place), op.value)',
        "op.value",
        spread_sums.SEEDS.start + 3,
    ),
    Fault(
        "any parts make a total",
        "compiler.contractions.partial_sums",
        "*left) if left else self.whole",
        "*left) if not left else self.whole",
        spread_sums.SEEDS.start + 1,
    ),
    Fault("a triple is turned round", "compiler.reductions.triples", "x, y, z = (", "z, y, x = (", first=32),
    Fault(
        "every load counts as the only one",
        "compiler.memory.facts",
        'bool(regular) and domain.holds("once", regular)',
        "bool(regular)",
        first=3,
    ),
    Fault(
        "a staged row loses its end",
        "compiler.memory.staging",
        "row.length.build(b, I32), step)",
        "(row.length - run).build(b, I32), step)",
        rows.SEEDS.start,
    ),
    Fault(
        "a loop over a small array is cut short",
        "compiler.memory.registers",
        "loops.add(counters[value])",
        "counters[value].operands[0] = Const(value.type, 1)",
        rows.SEEDS.start + 1,
    ),
    Fault(
        "a loop of two iterations counts as a branch",
        "compiler.mapping.specialisation",
        "self.oracle.at_most(limit, 1)",
        "self.oracle.at_most(limit, 2)",
        windows.SEEDS.start,
    ),
    Fault(
        "a chain of divisions skips a link",
        "compiler.mapping.divisions",
        'b.apply("div", whole, least), self.ratio',
        "whole, self.ratio",
        windows.SEEDS.start,
    ),
    Fault(
        "a strided loop with barriers loses its last iteration",
        "compiler.memory.staggering",
        "run_exactly(loop, int(limit.value))",
        "run_exactly(loop, int(limit.value) - 1)",
        windows.SEEDS.start,
    ),
    Fault(
        "a product's blocks leave a gap in its sum",
        "compiler.contractions.tiling",
        'b.apply("add", self.start, share), self.depth',
        'b.apply("add", self.start, share), b.apply("sub", self.depth, 1)',
        products.SEEDS.start,
    ),
    Fault(
        "a product's last stage reads past its sum",
        "compiler.contractions.generator",
        'b.apply("lt", place, self.stop)',
        'b.apply("le", place, self.stop)',
        products.SEEDS.start,
    ),
    Fault(
        "a pipeline is drained from one iteration too early",
        "compiler.contractions.tracing",
        "formulas.literal(period + phase, count.type)",
        "formulas.literal(period + phase + 1, count.type)",
        products.SEEDS.start,
    ),
    Fault(
        "a thread's sums share one place in scratch",
        "compiler.contractions.scratch",
        "axis.places[at % len(axis.places)]",
        "axis.places[0]",
        59_000_008,
    ),
    Fault(
        "any tile of scores counts as hidden",
        "compiler.contractions.attention.generator",
        'formulas.apply("and", BOOL, self.is_constant(each.weight), is_zero)',
        "formulas.true",
        attending.SEEDS.start,
    ),
    Fault(
        "a sum is taken to end under the shift that is carried",
        "compiler.contractions.attention.tracing",
        "equal(last.shift, following) and ",
        "",
        65_000_022,
    ),
    Fault(
        "what Welford's update started from is forgotten",
        "compiler.identities.moments",
        'b.apply("mul", before, offset)',
        "const(offset.type, 0)",
        67_000_103,
    ),
    Fault(
        "lanes with different shifts may add up their totals",
        "compiler.identities.shifts",
        "self.symmetry.crossed_by(op) & ~self.symmetry.of(self.shift)",
        "False",
        67_000_199,
    ),
    Fault(
        "any end counts as aligned",
        "compiler.mapping.alignment",
        " and divisible(end, run, context)",
        "",
        67_000_010,
    ),
    Fault(
        "any other index counts as another element",
        "compiler.memory.elements",
        "elif not (gap := polynomials.of(inner.index) - polynomials.of(element.index)).constant or gap.atoms:",
        "elif False:",
        67_000_009,
    ),
    Fault("any phase counts as owned", "compiler.memory.phases", "if owned(linked):", "if True:", rows.SEEDS.start),
    Fault("a difference counts as a sum", "compiler.autodiff.sums", '"sub": (0,)', '"sub": (0, 1)', rows.SEEDS.start),
    Fault(
        "unrolled copies go on after a break", "compiler.passes.unroll", "If(state[1],", "If(TRUE,", rows.SEEDS.start
    ),
    Fault(
        "a row is taken to be full",
        "compiler.memory.rows",
        "if _all_threads_take(launch, loop, length, context):",
        "if True:",
        first=19,
    ),
    Fault(
        "shared seeds are never zeroed",
        "compiler.memory.seeds",
        "return [*launches, zeroing]",
        "return [*launches]",
        first=14,
    ),
    Fault(
        "spilled arrays overlap",
        "compiler.memory.shared",
        "op.type.size if isinstance(op, Access) else 1)",
        "1 << 20)",
        first=70,
    ),
    Fault(
        "any address counts as aligned",
        "compiler.memory.widths",
        "whole and divisible(polynomials.of(ops[0].index), length, context)",
        "whole",
        first=10,
    ),
    Fault(
        "a test says more than it does", "compiler.analysis.domain", 'gap -= op.function == "lt"', "gap -= 1", first=8
    ),
    Fault(
        "tapes are not interleaved",
        "compiler.residuals.tapes",
        'b.apply("mul", b.cast(op.index, I64), savers[op.buffer])',
        "b.cast(op.index, I64)",
        first=5,
    ),
    Fault(
        "only the first of the tied winners is repeated",
        "compiler.identities.winners",
        'within.apply("or", replaced, credit.gains)',
        "replaced",
        63_000_034,
    ),
    Fault(
        "arms that differ count as alike",
        "compiler.identities.rescaling",
        "if self.shape(first) != self.shape(second):",
        "if False:",
        63_000_101,
    ),
    Fault(
        "a tile is taken to be filled whatever its tests say",
        "compiler.identities.tiles",
        "return all(known.holds(condition, truth, meaning) for condition, truth in tests)",
        "return True",
        63_000_024,
    ),
    Fault(
        "all blocks keep their results in one place",
        "compiler.residuals.keeping",
        "b.cast(place, I64))",
        "0)",
        63_000_000,
    ),
    Fault(
        "a warp keeps one result for all its lanes",
        "compiler.residuals.results",
        "KeptLayout(sized, uniformity.of(value))",
        "KeptLayout(sized, WARP)",
        63_000_000,
    ),
    Fault(
        "all lanes agree on a value that is newer than the analysis",
        "compiler.analysis.uniformity",
        "isinstance(value, Const) else 1)",
        "isinstance(value, Const) else GRID)",
        uneven.SEEDS.start + 3,
    ),
    Fault("a scalar's adjoint is dropped", "compiler.backward", "ZERO, adjoint))", "ZERO, const(adjoint.type, 0)))"),
    Fault(
        "every iteration recalls the first slot",
        "compiler.residuals.replay",
        "self.of(track.slot) if track else ZERO",
        "ZERO",
    ),
]


def faults_in(module):
    found = [fault for fault in FAULTS if fault.module == module]
    assert found, f"no fault is planted in {module}"
    return found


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
    from fuzz.check import drawn_trials, trials_of  # not before a worker has planted its fault

    spoilt = Worker(environment=environment, prepare=functools.partial(plant, fault))
    with spoilt, Worker(environment=environment) as sound:
        for case in (case for case in map(generate, seeds) if word in case.source):
            trials = [*drawn_trials(case.seed, 3), *trials_of(case.seed, brief=True)]
            # The comment keeps what the two compile apart in the cache.
            verdict = spoilt.check(case._replace(helpers=f"// spoilt: {fault.what}\n{case.helpers}"), trials)
            if verdict.is_fault and sound.check(case, verdict.trial and [verdict.trial]).kind in ("right", "refused"):
                return case.seed, verdict.kind
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz.planted", description=__doc__)
    modules = [*dict.fromkeys(fault.module for fault in FAULTS)]
    parser.add_argument("modules", nargs="*", default=modules, help=f"some of {', '.join(modules)}")
    parser.add_argument("--most", default=300, type=int, help="kernels to try for each fault")
    parser.add_argument("--with", dest="word", default="", help="only kernels whose source has this, such as packet")
    options, missed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory(prefix="retrograde-fuzz-") as folder:
        environment = {"RETROGRADE_CACHE": folder, "CXX": quick_compiler(folder)}
        for fault in (fault for module in options.modules for fault in faults_in(module)):
            found = hunt(fault, range(fault.first, fault.first + options.most), environment, options.word)
            print(f"{fault.module}: {fault.what}:", "seed {}, {}".format(*found) if found else "MISSED", flush=True)
            missed += not found
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

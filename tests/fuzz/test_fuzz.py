"""A short hunt. `python -m fuzz` makes a long one."""

import os
from pathlib import Path

import pytest

import retrograde as rg
from fuzz import (
    attending,
    contests,
    mangling,
    marching,
    marks,
    planted,
    products,
    rows,
    running,
    scoring,
    spread_sums,
    summaries,
    uneven,
    warp_rows,
    windows,
)
from fuzz.check import drawn_trials, trials_of
from fuzz.faults import FAULTS, faults_in
from fuzz.generator import generate
from fuzz.quick_compiler import quick_compiler
from fuzz.shrinker import shrink
from fuzz.worker import Worker

_BATCH = 10
_PACKAGE = Path(rg.__file__).parent
_SCHEDULING = [
    f"compiler.{folder}.{path.stem}"
    for folder in ("mapping", "reductions", "memory", "residuals")
    for path in sorted((_PACKAGE / "compiler" / folder).glob("[a-z]*.py"))
] + [
    *(
        f"compiler.contractions.{name}"
        for name in ("generator", "tiling", "scratch", "tensor_cores", "webs", "partial_sums")
    ),
    *(f"compiler.contractions.attention.{name}" for name in ("generator", "tracing")),
    *(f"compiler.identities.{name}" for name in ("marks", "moments", "shifts")),
    *(f"compiler.passes.{name}" for name in ("leading_tests", "like_terms", "masks", "quotients")),
    *(f"compiler.analysis.{name}" for name in ("sweeps", "uniformity")),
]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return {"CXX": os.environ.get("CXX") or quick_compiler(tmp_path_factory.mktemp("fuzz"))}


@pytest.fixture(scope="module")
def worker(environment):
    with Worker(environment=environment) as worker:
        yield worker


@pytest.mark.parametrize("first", range(0, 200, _BATCH))
def test_random_kernels_match_dual_numbers(worker, first):
    require_right(worker, first, "cpu", brief=first >= 20)


def test_swept_rows_match_dual_numbers(worker):
    require_right(worker, rows.SEEDS.start, "cpu", brief=True)


def test_sliding_windows_match_dual_numbers(worker):
    require_right(worker, windows.SEEDS.start, "cpu", brief=True)


def test_products_match_dual_numbers(worker):
    require_right(worker, products.SEEDS.start, "cpu", brief=True)


def test_attention_matches_dual_numbers(worker):
    require_right(worker, attending.SEEDS.start, "cpu", brief=True, count=4)


def test_rows_of_scores_match_dual_numbers(worker):
    require_right(worker, scoring.SEEDS.start, "cpu", brief=True, count=4)


def test_sums_in_outputs_and_among_lanes_match_dual_numbers(worker):
    require_right(worker, spread_sums.SEEDS.start, "cpu", brief=True, count=6)


def test_uneven_sweeps_of_a_tile_match_dual_numbers(worker):
    require_right(worker, uneven.SEEDS.start, "cpu", brief=True, count=6)


def test_loops_that_outrun_their_windows_match_dual_numbers(worker):
    require_right(worker, marching.SEEDS.start, "cpu", brief=True, count=6)


def test_rows_of_warps_match_dual_numbers(worker):
    require_right(worker, warp_rows.SEEDS.start, "cpu", brief=True, count=4)


def test_statistics_of_rows_match_dual_numbers(worker):
    require_right(worker, summaries.SEEDS.start, "cpu", brief=True)


def test_atomic_extrema_match_dual_numbers(worker):
    require_right(worker, contests.SEEDS.start, "cpu", brief=True)


def test_running_extrema_match_dual_numbers(worker):
    require_right(worker, running.SEEDS.start, "cpu", brief=True)


@pytest.mark.parametrize("first", range(0, 40, _BATCH))
def test_random_kernels_match_dual_numbers_on_the_gpu(worker, gpu, first):
    require_right(worker, first, gpu)


@pytest.mark.parametrize("seed", [31000570, 32000521, 32001707, 32002533, 4588])
def test_seeds_that_once_went_wrong(worker, seed):
    """A tie, a body whose store is skipped, racing tags, a shuffle that only a helper makes, and a body held twice."""
    assert worker.check(generate(seed), trials_of(seed, brief=True)).kind == "right"


def test_a_limit_that_is_too_tight_for_a_vjp_is_named_with_what_was_kept(worker):
    assert worker.check(generate(71000057), trials_of(71000057)).kind == "right"


def test_a_vjp_counts_a_loop_that_its_forward_does_not_run(worker):
    """The loop that repeats a winning iteration once got a tape of no length."""
    assert worker.check(generate(193), trials_of(193)).kind == "right"


def test_a_gather_keeps_the_rank_of_a_last_writer(worker):
    """It once left the indices of the launch's unused axes undefined."""
    assert worker.check(generate(3438), drawn_trials(3438, 2)).kind == "right"


def test_a_tiled_sum_of_large_terms_that_is_no_product_does_not_hang(worker):
    assert worker.check(generate(7006), trials_of(7006)).kind == "right"


def require_right(worker, first, device, brief=False, count=_BATCH):
    seeds = range(first, first + count)
    verdicts = {seed: worker.check(generate(seed), trials_of(seed, device, brief), device) for seed in seeds}
    assert {seed: verdict for seed, verdict in verdicts.items() if verdict.is_fault} == {}
    assert sum(verdict.kind == "right" for verdict in verdicts.values()) >= count - 2


def test_mangled_source_is_refused_or_compiled():
    with Worker("fuzz.mangling") as worker:
        kinds = {seed: worker.check(mangling.mangled(seed)).kind for seed in range(60)}
    assert set(kinds.values()) == {"right", "refused"}, kinds


@pytest.mark.parametrize("module", _SCHEDULING)
def test_a_fault_planted_in_a_scheduling_module_is_caught(module, environment):
    for fault in faults_in(module):
        assert planted.hunt(fault, range(fault.first, fault.first + 30), environment), fault.what


def test_each_planted_fault_still_has_its_place():
    for fault in FAULTS:
        assert fault.right in (_PACKAGE / f"{fault.module.replace('.', '/')}.py").read_text(), fault.what


def test_shrinking_keeps_only_what_fails():
    case = generate(0)._replace(
        helpers="",
        body=marks.optional("first();")
        + marks.optional(f"y = {marks.value('sin(' + marks.value('culprit') + ')')} + {marks.value('other')};"),
    )
    small = shrink(case, lambda candidate: "culprit" in candidate.text)
    assert marks.unmarked(small.body) == "y = culprit + real(0.5f);"
    assert len(small.launches) == 1

"""The identities, from IR to IR."""

from compiler.ir_text import check, cleaned
from compiler.scheduling import Take, assert_refused, assert_scheduled

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.identities.loops import rewrite_reductions
from retrograde.compiler.identities.marks import derive_from_winners


def identities(launch, context):
    x, y = launch.arguments[:2]
    rewrite_reductions(launch, {}, lambda: Activity(launch.body, [x], [y], differentiable_operands), context)


SMALLEST = """
(%x: global[f32], %y: global[f32], %n: i32) {
  %0: i32, %low: f32 = Loop %n, true, 9.0 (%k: i32, %so_far: f32) {
    %v: f32 = Load %x, %k
    %less: bool = lt %v, %so_far
    %next: f32 = select %less, %v, %so_far
    yield true, %next
  }
  Store %y, 0, %low
}
"""


def test_the_winner_is_noted_and_repeated():
    after = """
    # grid 1 1 1, block 1 1 1
    (%x: global[f32], %y: global[f32], %n: i32) {
      %0: i32, %low: f32, %winner: i32 = Loop %n, true, 9.0, -1 (%k: i32, %so_far: f32, %winner.1: i32) {
        %v: f32 = Load %x, %k
        %less: bool = lt %v, %so_far
        %next: f32 = select %less, %v, %so_far
        %1: i32 = select %less, %k, %winner.1
        yield true, %next, %1
      }
      %2: bool = ne %winner, -1
      %3: f32 = If %2 {
        %v.1: f32 = Load %x, %winner
        yield %v.1
      } {
        yield 9.0
      }
      %low.1: f32 = with_slope %low, %3
      Store %y, 0, %low.1
    }
    """
    assert_scheduled(identities, SMALLEST, after, Take("winners"))


def test_a_winner_that_is_overwritten_cannot_be_repeated():
    assert_refused(identities, SMALLEST.replace("yield true", "Store %x, %k, 0.0\nyield true"), Take("winners"))


RESCALED = """
(%x: global[f32], %y: global[f32], %n: i32) {
  %0: i32, %s: f32, %m: f32 = Loop %n, true, 0.0, -9.0 (%k: i32, %s.1: f32, %m.1: f32) {
    %v: f32 = Load %x, %k
    %top: f32 = fmaxf %m.1, %v
    %1: f32 = sub %m.1, %top
    %2: f32 = expf %1
    %3: f32 = sub %v, %top
    %4: f32 = expf %3
    %5: f32 = fmaf %s.1, %2, %4
    yield true, %5, %top
  }
  Store %y, 0, %s
}
"""


def test_a_rescaled_sum_takes_its_slope_from_a_plain_one():
    plain = """
      %6: i32, %s.2: f32 = Loop %n, true, 0.0 (%k.1: i32, %s.3: f32) {
        %v.1: f32 = Load %x, %k.1
        %7: bool = eq %m, -inf
        %8: bool = eq %m, inf
        %9: bool = or %7, %8
        %10: bool = eq %v.1, %m
        %11: bool = and %9, %10
        %12: f32 = sub %v.1, %m
        %13: f32 = select %11, 0.0, %12
        %14: f32 = expf %13
        %15: f32 = add %s.3, %14
        yield true, %15
      }
      %s.4: f32 = with_slope %s, %s.2
      Store %y, 0, %s.4
    """
    after = "# grid 1 1 1, block 1 1 1" + RESCALED.replace("Store %y, 0, %s", plain)
    assert_scheduled(identities, RESCALED, after, Take("telescope"))


def test_a_term_under_the_old_maximum_does_not_telescope():
    assert_refused(identities, RESCALED.replace("sub %v, %top", "sub %v, %m.1"), Take("telescope"))


NOTED = """
(%x: global[f32], %n: i32, %start: i32, %before: i32) {{
  %0: i32, %at: i32, %winner: i32 = Loop %n, true, %before, -1 (%k: i32, %at.1: i32, %winner.1: i32) {{
    %v: f32 = Load %x, {index}
    %wins: bool = lt %v, 1.0
    %here: i32 = add %start, %k
    %1: i32 = select %wins, %here, %at.1
    %2: i32 = select %wins, %k, %winner.1
    yield true, %1, %2
  }}
  yield %at, %winner
}}
"""


def test_what_follows_from_the_winner_is_computed_after_the_loop():
    after = """
    (%x: global[f32], %n: i32, %start: i32, %before: i32) {
      %0: i32, %winner: i32 = Loop %n, true, -1 (%k: i32, %winner.1: i32) {
        %v: f32 = Load %x, %k
        %wins: bool = lt %v, 1.0
        %2: i32 = select %wins, %k, %winner.1
        yield true, %2
      }
      %here: i32 = add %start, %winner
      %has_won: bool = ne %winner, -1
      %at: i32 = select %has_won, %here, %before
      yield %at, %winner
    }
    """
    check(cleaned(derive_from_winners), NOTED.format(index="%k"), after)


def test_a_note_that_the_loop_reads_stays_in_it():
    check(derive_from_winners, NOTED.format(index="%at.1"))

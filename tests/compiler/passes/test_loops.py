"""The passes over loops, from IR to IR."""

from functools import partial

import pytest
from compiler.ir_text import check, cleaned

from retrograde.compiler.passes.breaks import restore_breaks
from retrograde.compiler.passes.counting import count_loops
from retrograde.compiler.passes.hoist import hoist_divisions, hoist_invariants
from retrograde.compiler.passes.unroll import keep_bulky_loops_rolled, keep_costly_loops_rolled, unroll


def test_a_strided_loop_is_counted():
    check(
        cleaned(count_loops),
        """
        (%y: global[f32], %n: i32) {
          %start: bool = lt 3, %n
          %count: i32, %last: i32 = Loop 2147483647, %start, 3 (%k: i32, %i: i32) {
            Store %y, %i, 1.0
            %next: i32 = add %i, 4
            %go: bool = lt %next, %n
            yield %go, %next
          }
        }
        """,
        """
        (%y: global[f32], %n: i32) {
          %count: i32 = trips 3, %n, 4
          %count.1: i32 = Loop %count, true (%k: i32) {
            %0: i32 = mul %k, 4
            %i: i32 = add %0, 3
            Store %y, %i, 1.0
            yield true
          }
        }
        """,
    )


def test_a_loop_whose_step_varies_is_not_counted():
    check(
        count_loops,
        """
        (%y: global[f32], %n: i32) {
          %start: bool = lt 3, %n
          %count: i32, %last: i32 = Loop 2147483647, %start, 3 (%k: i32, %i: i32) {
            Store %y, %i, 1.0
            %next: i32 = add %i, %i
            %go: bool = lt %next, %n
            yield %go, %next
          }
        }
        """,
    )


def test_an_invariant_load_is_hoisted_under_the_loops_test():
    check(
        hoist_invariants,
        """
        (%y: global[f32], %x: global[f32], %a: f32, %n: i32) {
          %count: i32 = Loop %n, true (%k: i32) {
            %v: f32 = Load %x, 0
            %w: f32 = mul %a, %v
            Store %y, %k, %w
            yield true
          }
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %a: f32, %n: i32) {
          %0: bool = lt 0, %n
          %1: bool = and true, %0
          %v: f32 = If %1 {
            %v.1: f32 = Load %x, 0
            yield %v.1
          } {
            yield 0.0
          }
          %w: f32 = mul %a, %v
          %count: i32 = Loop %n, true (%k: i32) {
            Store %y, %k, %w
            yield true
          }
        }
        """,
    )


def test_a_load_of_what_is_written_is_not_hoisted():
    check(
        hoist_invariants,
        """
        (%y: global[f32], %x: global[f32], %a: f32, %n: i32) {
          %count: i32 = Loop %n, true (%k: i32) {
            %v: f32 = Load %y, 0
            %w: f32 = mul %a, %v
            Store %y, %k, %w
            yield true
          }
        }
        """,
    )


def test_a_guarded_division_is_hoisted_under_a_test_for_zero():
    check(
        hoist_divisions,
        """
        (%y: global[i32], %a: i32, %n: i32, %c: bool) {
          %count: i32 = Loop %n, true (%k: i32) {
            If %c {
              %q: i32 = div %a, %n
              Store %y, %k, %q
            }
            yield true
          }
        }
        """,
        """
        (%y: global[i32], %a: i32, %n: i32, %c: bool) {
          %0: bool = ne %n, 0
          %q: i32 = If %0 {
            %q.1: i32 = div %a, %n
            yield %q.1
          } {
            yield 0
          }
          %count: i32 = Loop %n, true (%k: i32) {
            If %c {
              Store %y, %k, %q
            } {}
            yield true
          }
        }
        """,
    )


def test_a_division_of_the_counter_is_not_hoisted():
    check(
        hoist_divisions,
        """
        (%y: global[i32], %a: i32, %n: i32, %c: bool) {
          %count: i32 = Loop %n, true (%k: i32) {
            If %c {
              %q: i32 = div %k, %n
              Store %y, %k, %q
            }
            yield true
          }
        }
        """,
    )


def test_a_loop_that_literals_end_is_unrolled():
    check(
        cleaned(partial(unroll, wanted=lambda loop: True)),
        """
        (%y: global[f32], %n: i32) {
          %count: i32, %last: i32 = Loop 2147483647, true, 4 (%k: i32, %d: i32) {
            Store %y, %d, 1.0
            %half: i32 = div %d, 2
            %go: bool = lt 0, %half
            yield %go, %half
          }
          yield %count
        }
        """,
        """
        (%y: global[f32], %n: i32) {
          Store %y, 4, 1.0
          Store %y, 2, 1.0
          Store %y, 1, 1.0
          yield 3
        }
        """,
    )


def test_a_loop_that_an_argument_ends_is_not_unrolled():
    check(
        partial(unroll, wanted=lambda loop: True),
        """
        (%y: global[f32], %n: i32) {
          %count: i32, %last: i32 = Loop 2147483647, true, %n (%k: i32, %d: i32) {
            Store %y, %d, 1.0
            %half: i32 = div %d, 2
            %go: bool = lt 0, %half
            yield %go, %half
          }
          yield %count
        }
        """,
    )


@pytest.mark.parametrize(("count", "pragma"), [(256, "[unroll=0]"), (257, "")])
def test_a_pragma_that_would_unroll_too_many_sines_is_dropped(count, pragma):
    text = """
        (%a: f32) {{
          %count: i32, %r: f32 = Loop{} {}, true, %a (%k: i32, %v: f32) {{
            %s: f32 = sinf %v
            yield true, %s
          }}
        }}
    """
    check(partial(keep_costly_loops_rolled, counted=True), text.format("[unroll=0]", count), text.format(pragma, count))


@pytest.mark.parametrize(("inner", "pragma"), [("2", "[unroll=0]"), ("%n", "")])
def test_a_pragma_round_an_open_ended_loop_is_dropped(inner, pragma):
    text = """
        (%n: i32) {{
          %outer: i32 = Loop{} 4000, true (%j: i32) {{
            %inner: i32 = Loop {}, true (%k: i32) {{
              yield true
            }}
            yield true
          }}
        }}
    """
    check(keep_bulky_loops_rolled, text.format("[unroll=0]", inner), text.format(pragma, inner))


def test_a_break_goes_back_into_its_branch():
    check(
        restore_breaks,
        """
        (%y: global[f32], %n: i32, %c: bool, %d: bool) {
          %count: i32 = Loop %n, true (%k: i32) {
            %left: bool = If %c {
              Store %y, %k, 1.0
              yield %d
            } {
              yield false
            }
            %go: bool = not %left
            yield %go
          }
        }
        """,
        """
        (%y: global[f32], %n: i32, %c: bool, %d: bool) {
          %count: i32 = Loop %n, true (%k: i32) {
            %left: bool = If %c {
              Store %y, %k, 1.0
              If %d {
                %go: bool = not true
                Break
              } {}
              yield %d
            } {
              yield false
            }
            %go.1: bool = not %left
            yield %go.1
          }
        }
        """,
    )


def test_a_loop_whose_count_is_used_gets_no_break():
    check(
        restore_breaks,
        """
        (%y: global[f32], %n: i32, %c: bool, %d: bool) {
          %count: i32 = Loop %n, true (%k: i32) {
            %left: bool = If %c {
              Store %y, %k, 1.0
              yield %d
            } {
              yield false
            }
            %go: bool = not %left
            yield %go
          }
          yield %count
        }
        """,
    )

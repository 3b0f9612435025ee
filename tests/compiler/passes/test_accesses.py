"""The passes that reorder, widen and retype accesses, from IR to IR."""

from functools import partial

from compiler.ir_text import check, check_launch

from retrograde.compiler.autodiff.partials import in_double
from retrograde.compiler.passes.ahead import issue_loads_early
from retrograde.compiler.passes.precision import promote_to_double
from retrograde.compiler.passes.vectorise import vectorise


def to_double(launch):
    promote_to_double(launch, lambda op: in_double(op.function))


def test_loads_go_ahead_of_a_division():
    check(
        partial(issue_loads_early, most=8, read_first=set()),
        """
        (%y: global[f32], %x: global[f32], %s: f32) {
          %u: f32 = Load %x, 0
          %a: f32 = div %u, %s
          Store %y, 1, %a
          %v: f32 = Load %x, 1
          yield %v
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %s: f32) {
          %u: f32 = Load %x, 0
          %v: f32 = Load %x, 1
          %a: f32 = div %u, %s
          Store %y, 1, %a
          yield %v
        }
        """,
    )


def test_loads_of_what_is_written_stay():
    check(
        partial(issue_loads_early, most=8, read_first=set()),
        """
        (%y: global[f32], %x: global[f32], %s: f32) {
          %u: f32 = Load %y, 0
          %a: f32 = div %u, %s
          Store %y, 1, %a
          %v: f32 = Load %y, 1
          yield %v
        }
        """,
    )


def test_the_parts_of_a_wide_load_are_joined():
    check(
        partial(vectorise, distinct_buffers=True),
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32 = Load[wide=(8, 0)] %x, 2
          Store %y, 0, 1.0
          %b: f32 = Load[wide=(8, 4)] %x, 3
          yield %a, %b
        }
        """,
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32, %b: f32 = Vector[how=load, length=2] %x, 2
          Store %y, 0, 1.0
          yield %a, %b
        }
        """,
    )


def test_a_store_that_may_alias_keeps_them_apart():
    check(
        partial(vectorise, distinct_buffers=False),
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32 = Load[wide=(8, 0)] %x, 2
          Store %y, 0, 1.0
          %b: f32 = Load[wide=(8, 4)] %x, 3
          yield %a, %b
        }
        """,
    )


def test_the_parts_of_a_wide_store_are_joined_in_the_order_of_their_addresses():
    check(
        partial(vectorise, distinct_buffers=True),
        """
        (%y: global[f32], %a: f32, %b: f32) {
          Store[wide=(8, 4)] %y, 3, %b
          Store[wide=(8, 0)] %y, 2, %a
        }
        """,
        """
        (%y: global[f32], %a: f32, %b: f32) {
          Vector[how=store, length=2] %y, 2, %a, %b
        }
        """,
    )


def test_floats_become_doubles_in_an_array_of_their_own():
    check_launch(
        to_double,
        """
        (%y: global[f32]) {
          %a: f32 = Load %y, %thread_x
          %b: f32 = expf %a
          %c: f32 = __saturatef %b
          Store %y, %thread_x, %c
        }
        """,
        """
        (%y: global[f32], %y.1: global[f64]) {
          %a: f64 = Load %y.1, %thread_x: u32
          %b: f64 = exp %a
          %0: f32 = cast %b
          %1: f32 = __saturatef %0
          %c: f64 = cast %1
          Store %y.1, %thread_x, %c
        }
        """,
    )


def test_integers_are_not_promoted():
    check_launch(
        to_double,
        """
        (%y: global[i32], %n: i32) {
          %m: i32 = add %n, 1
          Store %y, %thread_x, %m
        }
        """,
    )

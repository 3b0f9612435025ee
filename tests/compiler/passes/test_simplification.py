"""Folding, sharing and pruning, from IR to IR."""

from functools import partial

from compiler.ir_text import check, cleaned

from retrograde.compiler.passes.masks import predicate_sums
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify


def test_equal_computations_are_shared_and_their_test_is_decided():
    check(
        simplify,
        """
        (%y: global[f32], %i: i32, %j: i32) {
          %once: i32 = mul %i, 1
          %a: i32 = add %once, %j
          %b: i32 = add %j, %i
          %same: bool = eq %a, %b
          If %same {
            Store %y, %b, 1.0
          }
        }
        """,
        """
        (%y: global[f32], %i: i32, %j: i32) {
          %a: i32 = add %i, %j
          Store %y, %a, 1.0
        }
        """,
    )


def test_no_rounding_changes():
    check(
        simplify,
        """
        (%x: f32) {
          %a: f32 = add %x, 0.0
          %b: f32 = mul %a, 3.0
          %c: f32 = mul %b, 5.0
          %d: f32 = sub %c, %c
          yield %d
        }
        """,
    )


def test_a_load_is_shared_past_a_store_to_a_distinct_buffer():
    check(
        partial(simplify, distinct_buffers=True),
        """
        (%y: global[f32], %x: global[f32], %c: bool, %d: bool) {
          %first: f32 = Load %x, 0
          If %c {
            If %d {
              Store %y, 0, 1.0
            }
          }
          %second: f32 = Load %x, 0
          yield %first, %second
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %c: bool, %d: bool) {
          %first: f32 = Load %x, 0
          If %c {
            If %d {
              Store %y, 0, 1.0
            } {}
          } {}
          yield %first, %first
        }
        """,
    )


def test_a_load_is_not_shared_past_a_store_that_may_alias():
    check(
        partial(simplify, resolved=True),
        """
        (%y: global[f32], %x: global[f32], %c: bool, %d: bool) {
          %first: f32 = Load %x, 0
          If %c {
            If %d {
              Store %y, 0, 1.0
            }
          }
          %second: f32 = Load %x, 0
          yield %first, %second
        }
        """,
    )


def test_a_load_is_not_shared_past_a_store_to_its_buffer():
    check(
        partial(simplify, distinct_buffers=True),
        """
        (%y: global[f32], %x: global[f32], %c: bool, %d: bool) {
          %first: f32 = Load %x, 0
          If %c {
            If %d {
              Store %x, 0, 1.0
            }
          }
          %second: f32 = Load %x, 0
          yield %first, %second
        }
        """,
    )


def test_a_load_is_not_shared_past_a_barrier():
    check(
        partial(simplify, resolved=True),
        """
        (%y: global[f32], %x: global[f32], %c: bool, %d: bool) {
          %first: f32 = Load %x, 0
          If %c {
            If %d {
              Barrier
            }
          }
          %second: f32 = Load %x, 0
          yield %first, %second
        }
        """,
    )


def test_what_nothing_reads_is_pruned():
    check(
        prune,
        """
        (%y: global[f32], %a: f32) {
          %unread: local[f32, size=4] = Alloc
          %s: f32 = sinf %a
          Store %unread, 0, %s
          %b: f32 = mul %a, %a
          Store %y, 0, %b
        }
        """,
        """
        (%y: global[f32], %a: f32) {
          %b: f32 = mul %a, %a
          Store %y, 0, %b
        }
        """,
    )


def test_a_barrier_and_what_is_read_stay():
    check(
        prune,
        """
        (%a: f32, %i: i32) {
          Store %tile: shared[f32, size=128], 0, %a
          Barrier
          %b: f32 = Load %tile, %i
          yield %b
        }
        """,
    )


def test_a_mask_moves_from_a_term_to_its_sum():
    check(
        cleaned(predicate_sums),
        """
        (%sum: f32, %d: f32, %on: bool) {
          %term: f32 = select %on, 0.0, %d
          %next: f32 = sub %sum, %term
          yield %next
        }
        """,
        """
        (%sum: f32, %d: f32, %on: bool) {
          %less: f32 = sub %sum, %d
          %next: f32 = select %on, %sum, %less
          yield %next
        }
        """,
    )


def test_a_mask_stays_on_what_is_subtracted_from_and_on_a_term_of_two_sums():
    check(
        predicate_sums,
        """
        (%sum: f32, %d: f32, %on: bool) {
          %first: f32 = select %on, %d, 0.0
          %a: f32 = sub %first, %sum
          %shared: f32 = select %on, %a, 0.0
          %b: f32 = add %sum, %shared
          %c: f32 = add %b, %shared
          yield %c
        }
        """,
    )

"""The passes that join, move and flatten branches, from IR to IR."""

from compiler.ir_text import check, cleaned

from retrograde.compiler.passes.branches import (
    flatten_branches,
    join_stores,
    merge_branches,
    pair_warp_operations,
    sink_into_branches,
    sink_tests,
)
from retrograde.compiler.passes.unroll import is_costly


def sink_costly_ends(body):
    sink_into_branches(body, lambda region: any(map(is_costly, region.walk())))


def test_branches_on_one_condition_merge_past_arithmetic():
    check(
        merge_branches,
        """
        (%y: global[f32], %c: bool, %i: i32) {
          If %c {
            Store %y, 0, 1.0
          }
          %j: i32 = add %i, 1
          If %c {
            Store %y, %j, 2.0
          }
        }
        """,
        """
        (%y: global[f32], %c: bool, %i: i32) {
          %j: i32 = add %i, 1
          If %c {
            Store %y, 0, 1.0
            Store %y, %j, 2.0
          } {}
        }
        """,
    )


def test_branches_do_not_merge_past_a_load():
    check(
        merge_branches,
        """
        (%y: global[f32], %c: bool, %i: i32) {
          If %c {
            Store %y, 0, 1.0
          }
          %j: i32 = Load %y, 0
          If %c {
            Store %y, %j, 2.0
          }
        }
        """,
    )


def test_branches_that_cooperate_do_not_merge():
    check(
        merge_branches,
        """
        (%c: bool, %d: bool) {
          If %c {
            If %d {
              Barrier
            }
          }
          If %c {
            Barrier
          }
        }
        """,
    )


def test_like_shuffles_in_two_arms_become_one():
    check(
        cleaned(pair_warp_operations),
        """
        (%a: f32, %b: f32, %c: bool, %mask: u32) {
          %v: f32 = If %c {
            %p: f32 = Shuffle[mode=xor] %mask, %a, 1, 32
            yield %p
          } {
            %q: f32 = Shuffle[mode=xor] %mask, %b, 1, 32
            yield %q
          }
          yield %v
        }
        """,
        """
        (%a: f32, %b: f32, %c: bool, %mask: u32) {
          %0: f32 = select %c, %a, %b
          %p: f32 = Shuffle[mode=xor] %mask, %0, 1, 32
          yield %p
        }
        """,
    )


def test_unlike_shuffles_stay_apart():
    check(
        pair_warp_operations,
        """
        (%a: f32, %b: f32, %c: bool, %mask: u32) {
          %v: f32 = If %c {
            %p: f32 = Shuffle[mode=xor] %mask, %a, 1, 32
            yield %p
          } {
            %q: f32 = Shuffle[mode=up] %mask, %b, 1, 32
            yield %q
          }
          yield %v
        }
        """,
    )


def test_an_end_that_folds_in_the_empty_arm_sinks():
    check(
        sink_costly_ends,
        """
        (%x: global[f32], %a: f32, %c: bool) {
          %d: f32 = If %c {
            %seed: f32 = Load %x, 0
            yield %seed
          } {
            yield 0.0
          }
          %r: f32 = div %d, 3.0
          yield %r
        }
        """,
        """
        (%x: global[f32], %a: f32, %c: bool) {
          %r: f32 = If %c {
            %seed: f32 = Load %x, 0
            %r.1: f32 = div %seed, 3.0
            yield %r.1
          } {
            %r.2: f32 = div 0.0, 3.0
            yield %r.2
          }
          yield %r
        }
        """,
    )


def test_an_end_that_both_arms_need_stays():
    check(
        sink_costly_ends,
        """
        (%x: global[f32], %a: f32, %c: bool) {
          %d: f32 = If %c {
            %seed: f32 = Load %x, 0
            yield %seed
          } {
            yield %a
          }
          %r: f32 = div %d, 3.0
          yield %r
        }
        """,
    )


def test_stores_to_one_place_are_joined():
    check(
        join_stores,
        """
        (%y: global[f32], %c: bool) {
          If %c {
            Store %y, 0, 1.0
          } {
            Store %y, 0, 2.0
          }
        }
        """,
        """
        (%y: global[f32], %c: bool) {
          %0: f32 = If %c {
            yield 1.0
          } {
            yield 2.0
          }
          Store %y, 0, %0
        }
        """,
    )


def test_stores_to_two_places_stay():
    check(
        join_stores,
        """
        (%y: global[f32], %c: bool) {
          If %c {
            Store %y, 0, 1.0
          } {
            Store %y, 1, 2.0
          }
        }
        """,
    )


def test_only_accesses_stay_in_branches():
    check(
        cleaned(flatten_branches),
        """
        (%y: global[f32], %x: global[f32], %c: bool) {
          If %c {
            %a: f32 = Load %x, 0
            %v: f32 = mul %a, %a
            Store %y, 0, %v
          }
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %c: bool) {
          %0: f32 = If %c {
            %a: f32 = Load %x, 0
            yield %a
          } {
            yield 0.0
          }
          %v: f32 = mul %0, %0
          If %c {
            Store %y, 0, %v
          } {}
        }
        """,
    )


def test_straight_code_is_flat():
    check(
        flatten_branches,
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32 = Load %x, 0
          Store %y, 0, %a
        }
        """,
    )


def test_a_test_that_one_arm_uses_sinks():
    check(
        sink_tests,
        """
        (%y: global[bool], %d: f32, %c: bool) {
          %t: bool = alive %d
          If %c {
            Store %y, 0, %t
          }
        }
        """,
        """
        (%y: global[bool], %d: f32, %c: bool) {
          If %c {
            %t: bool = alive %d
            Store %y, 0, %t
          } {}
        }
        """,
    )


def test_a_test_that_is_used_later_stays():
    check(
        sink_tests,
        """
        (%y: global[bool], %d: f32, %c: bool) {
          %t: bool = alive %d
          If %c {
            Store %y, 0, %t
          }
          yield %t
        }
        """,
    )

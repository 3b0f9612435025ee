"""The passes that take the front end's IR to SSA form, from IR to IR."""

from compiler.ir_text import check, cleaned

from retrograde.compiler.passes.addresses import recover_pointers
from retrograde.compiler.passes.bits import move_floats_as_floats
from retrograde.compiler.passes.choices import load_before_choosing
from retrograde.compiler.passes.jumps import remove_jumps
from retrograde.compiler.passes.pointers import resolve_pointers
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.rounding import pin_rounding


def jumps_to_values(body):
    remove_jumps(body)
    promote(body)


def test_a_return_becomes_an_else():
    check(
        remove_jumps,
        """
        (%y: global[f32], %c: bool) {
          Scope[^0] {
            If %c {
              Jump[^0]
            }
            Store %y, 0, 1.0
          }
        }
        """,
        """
        (%y: global[f32], %c: bool) {
          %0: local[bool, size=1] = Alloc
          Store %0, 0, false
          If %c {
            Store %0, 0, true
          } {
            Store %y, 0, 1.0
          }
        }
        """,
    )


def test_a_while_with_a_break_becomes_a_loop():
    check(
        cleaned(jumps_to_values),
        """
        (%y: global[f32], %c: bool, %d: bool) {
          Scope[^0] {
            While[test_first] {
              yield %c
            } {
              If %d {
                Jump[^0]
              }
              Store %y, 0, 1.0
            }
          }
        }
        """,
        """
        (%y: global[f32], %c: bool, %d: bool) {
          %0: i32 = Loop 2147483647, %c (%1: i32) {
            If %d {} {
              Store %y, 0, 1.0
            }
            %2: bool = not %d
            %3: bool = and %2, %c
            yield %3
          }
        }
        """,
    )


def test_a_branch_with_no_jump_stays():
    check(
        remove_jumps,
        """
        (%y: global[f32], %c: bool) {
          If %c {
            Store %y, 0, 1.0
          }
          Store %y, 1, 2.0
        }
        """,
    )


def test_a_variable_becomes_a_value():
    check(
        promote,
        """
        (%x: f32, %y: f32, %c: bool) {
          %a: local[f32, size=4] = Alloc
          Store %a, 0, %x
          If %c {
            Store %a, 0, %y
          }
          %r: f32 = Load %a, 0
          yield %r
        }
        """,
        """
        (%x: f32, %y: f32, %c: bool) {
          %a: f32 = If %c {
            yield %y
          } {
            yield %x
          }
          yield %a
        }
        """,
    )


def test_a_loop_carries_what_it_stores():
    check(
        promote,
        """
        (%x: f32, %n: i32) {
          %a: local[f32, size=4] = Alloc
          Store %a, 0, 1.0
          %count: i32 = Loop %n, true (%k: i32) {
            %old: f32 = Load %a, 0
            %new: f32 = mul %old, %x
            Store %a, 0, %new
            yield true
          }
          %r: f32 = Load %a, 0
          yield %r
        }
        """,
        """
        (%x: f32, %n: i32) {
          %count: i32, %a: f32 = Loop %n, true, 1.0 (%k: i32, %a.1: f32) {
            %new: f32 = mul %a.1, %x
            yield true, %new
          }
          yield %a
        }
        """,
    )


def test_an_array_with_a_variable_index_stays_in_memory():
    check(
        promote,
        """
        (%x: f32, %i: i32) {
          %a: local[f32, size=16] = Alloc
          Store %a, 0, %x
          %r: f32 = Load %a, %i
          yield %r
        }
        """,
    )


def test_a_choice_of_addresses_becomes_a_choice_of_loads():
    check(
        load_before_choosing,
        """
        (%x: global[f32], %y: global[f32], %c: bool) {
          %p: pointer = If %c {
            yield %x
          } {
            yield %y
          }
          %v: f32 = Load %p, 0
          yield %v
        }
        """,
        """
        (%x: global[f32], %y: global[f32], %c: bool) {
          %0: f32 = If %c {
            %v: f32 = Load %x, 0
            yield %v
          } {
            %v.1: f32 = Load %y, 0
            yield %v.1
          }
          yield %0
        }
        """,
    )


def test_a_store_through_a_choice_stays():
    check(
        load_before_choosing,
        """
        (%x: global[f32], %y: global[f32], %c: bool) {
          %p: pointer = If %c {
            yield %x
          } {
            yield %y
          }
          Store %p, 0, 1.0
        }
        """,
    )


def test_an_offset_pointer_becomes_an_index():
    check(
        resolve_pointers,
        """
        (%x: global[f32], %i: i32) {
          %p: pointer = Offset[stride=4] %x, %i
          %v: f32 = Load %p, 0
          yield %v
        }
        """,
        """
        (%x: global[f32], %i: i32) {
          %v: f32 = Load %x, %i
          yield %v
        }
        """,
    )


def test_a_pointer_into_two_arrays_becomes_a_tag():
    check(
        cleaned(resolve_pointers),
        """
        (%x: global[f32], %y: global[f32], %c: bool) {
          %q: pointer = Offset[stride=4] %x, 2
          %p: pointer = select %c, %q, %y
          %v: f32 = Load %p, 0
          yield %v
        }
        """,
        """
        (%x: global[f32], %y: global[f32], %c: bool) {
          %0: i64 = select %c, 1:i64, 0:i64
          %1: i64 = mul %0, 2:i64
          %2: f32 = If %c {
            %v: f32 = Load %x, %1
            yield %v
          } {
            %v.1: f32 = Load %y, %1
            yield %v.1
          }
          yield %2
        }
        """,
    )


def test_an_access_to_a_buffer_stays():
    check(
        resolve_pointers,
        """
        (%x: global[f32], %i: i32) {
          %v: f32 = Load %x, %i
          yield %v
        }
        """,
    )


def test_floats_that_move_as_integers_move_as_floats():
    check(
        cleaned(move_floats_as_floats),
        """
        (%y: global[f32], %x: global[f32], %i: i32) {
          %bits: i32 = Load %x, %i
          %other: i32 = Shuffle[mode=xor] 4294967295:u32, %bits, 1, 32
          Store %y, %i, %other
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %i: i32) {
          %bits: f32 = Load[wide=(4, 0)] %x, %i
          %other: f32 = Shuffle[mode=xor] 4294967295:u32, %bits, 1, 32
          Store[wide=(4, 0)] %y, %i, %other
        }
        """,
    )


def test_integers_move_as_integers():
    check(
        move_floats_as_floats,
        """
        (%y: global[i32], %x: global[i32], %i: i32) {
          %v: i32 = Load %x, %i
          Store %y, %i, %v
        }
        """,
    )


def test_what_decides_a_branch_is_fused_and_pinned():
    check(
        pin_rounding,
        """
        (%a: f32, %b: f32, %c: f32) {
          %product: f32 = mul %a, %b
          %left: f32 = add %product, %c
          %right: f32 = sub %a, %c
          %test: bool = lt %left, %right
          yield %test
        }
        """,
        """
        (%a: f32, %b: f32, %c: f32) {
          %product: f32 = mul[pinned] %a, %b
          %left: f32 = fmaf %a, %b, %c
          %right: f32 = sub[pinned] %a, %c
          %test: bool = lt %left, %right
          yield %test
        }
        """,
    )


def test_what_decides_nothing_is_not_pinned():
    check(
        pin_rounding,
        """
        (%a: f32, %b: f32, %c: f32) {
          %product: f32 = mul %a, %b
          %sum: f32 = add %product, %c
          yield %sum
        }
        """,
    )


def test_an_address_in_shared_memory_is_a_pointer_again():
    check(
        cleaned(recover_pointers),
        """
        (%y: global[f32], %i: u32) {
          %tile: shared[f32, size=512] = Alloc
          %start: u32 = cast %tile
          %bytes: u32 = mul %i, 4:u32
          %at: u32 = add %start, %bytes
          %p: pointer = cast %at
          %v: f32 = Load %p, 0
          Store %y, 0, %v
        }
        """,
        """
        (%y: global[f32], %i: u32) {
          %tile: shared[f32, size=512] = Alloc
          %index: i32 = cast %i
          %p: pointer = Offset[stride=4] %tile, %index
          %v: f32 = Load %p, 0
          Store %y, 0, %v
        }
        """,
    )

"""The reverse and forward transforms, and the passes that prepare for them, from IR to IR."""

from compiler.ir_text import check, check_launch, cleaned

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.custom import recognise_accumulations
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.forward import push_forward
from retrograde.compiler.autodiff.pairs import mask_self_differences, unmask
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.autodiff.ties import break_ties
from retrograde.ir.core import Region


def activity_of(launch):
    """Only the arrays `x` and `y` are named."""
    named = [argument for argument in launch.arguments if argument.name in ("x", "y")]
    return Activity(launch.body, named, named, differentiable_operands)


def append_reverse(launch):
    """In straight code, every forward value is in scope."""
    directions = Directions(activity_of(launch), lane=launch.thread_index[0], warp_uniform=lambda value: True)
    launch.body.ops += reverse(launch.body, directions, [], []).ops


def unmask_forward(body):
    unmask(body, Region())


def add_tangents(launch):
    y, x, d_y, d_x = launch.arguments[:4]
    push_forward(launch, activity_of(launch), {y: d_y, x: d_x})


def test_a_store_reverses_to_a_take_and_a_load_to_an_accumulation():
    check_launch(
        append_reverse,
        """
        (%y: global[f32], %x: global[f32], %z: global[f32]) {
          %a: f32 = Load %x, %thread_x
          %b: f32 = sinf %a
          Store %y, %thread_x, %b
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %z: global[f32]) {
          %a: f32 = Load %x, %thread_x: u32
          %b: f32 = sinf %a
          Store %y, %thread_x, %b
          %d_b: f32 = Take %d_y: ShadowBuffer[%y], %thread_x
          %0: bool = alive %d_b
          %1: f32 = cosf %a
          %d_a: f32 = mul %d_b, %1
          %2: f32 = select %0, %d_a, 0.0
          Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %2
        }
        """,
    )


def test_what_reaches_no_named_output_has_no_reverse():
    check_launch(
        append_reverse,
        """
        (%y: global[f32], %x: global[f32], %z: global[f32]) {
          %a: f32 = Load %x, %thread_x
          %b: f32 = sinf %a
          Store %z, %thread_x, %b
        }
        """,
    )


def test_a_barrier_and_a_butterfly_are_their_own_reverse():
    check_launch(
        cleaned(append_reverse),
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32 = Load %x, %thread_x
          Barrier
          %b: f32 = Shuffle[mode=xor] 4294967295:u32, %a, 1, 32
          Store %y, %thread_x, %b
        }
        """,
        """
        (%y: global[f32], %x: global[f32]) {
          %a: f32 = Load %x, %thread_x: u32
          Barrier
          %b: f32 = Shuffle[mode=xor] 4294967295:u32, %a, 1, 32
          Store %y, %thread_x, %b
          %d_b: f32 = Take %d_y: ShadowBuffer[%y], %thread_x
          %d_a: f32 = Shuffle[mode=xor] 4294967295:u32, %d_b, 1, 32
          Barrier
          Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %d_a
        }
        """,
    )


def test_a_tangent_goes_beside_each_active_value():
    check_launch(
        add_tangents,
        """
        (%y: global[f32], %x: global[f32], %d_y: global[f32], %d_x: global[f32], %z: global[f32]) {
          %a: f32 = Load %x, %thread_x
          %b: f32 = sinf %a
          Store %y, %thread_x, %b
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %d_y: global[f32], %d_x: global[f32], %z: global[f32]) {
          %a: f32 = Load %x, %thread_x: u32
          %a.1: f32 = Load %d_x, %thread_x
          %b: f32 = sinf %a
          %0: f32 = cosf %a
          %d_b: f32 = mul %a.1, %0
          Store %y, %thread_x, %b
          Store %d_y, %thread_x, %d_b
        }
        """,
    )


def test_what_no_named_input_reaches_has_no_tangent():
    check_launch(
        add_tangents,
        """
        (%y: global[f32], %x: global[f32], %d_y: global[f32], %d_x: global[f32], %z: global[f32]) {
          %a: f32 = Load %z, %thread_x
          %b: f32 = sinf %a
          Store %z, %thread_x, %b
        }
        """,
    )


def test_an_addition_to_an_adjoint_is_an_accumulation():
    check(
        recognise_accumulations,
        """
        (%x: global[f32], %v: f32) {
          Custom[name=f] {} {
            %old: f32 = Load %d_x: AdjointOf[%x], 0
            %new: f32 = add %old, %v
            Store %d_x, 0, %new
          }
        }
        """,
        """
        (%x: global[f32], %v: f32) {
          Custom[name=f] {} {
            %old: f32 = Load %d_x: AdjointOf[%x], 0
            %new: f32 = add %old, %v
            Accumulate[how=atomic] %d_x, 0, %v
          }
        }
        """,
    )


def test_a_sum_that_goes_elsewhere_is_no_accumulation():
    check(
        recognise_accumulations,
        """
        (%x: global[f32], %v: f32) {
          Custom[name=f] {} {
            %old: f32 = Load %d_x: AdjointOf[%x], 1
            %new: f32 = add %old, %v
            Store %d_x, 0, %new
          }
        }
        """,
    )


def test_a_difference_has_no_slope_where_its_ends_are_one():
    check_launch(
        cleaned(mask_self_differences),
        """
        (%y: global[f32], %x: global[f32], %j: u32) {
          %own: f32 = Load %x, %thread_x
          %other: f32 = Load %x, %j
          %gap: f32 = sub %other, %own
          Store %y, %thread_x, %gap
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %j: u32) {
          %own: f32 = Load %x, %thread_x: u32
          %other: f32 = Load %x, %j
          %gap: f32 = sub %other, %own
          %0: i32 = cast %j
          %1: i32 = cast %thread_x
          %2: bool = ne %0, %1
          %gap.1: f32 = only_if %2, %gap
          Store %y, %thread_x, %gap.1
        }
        """,
    )


def test_the_ends_of_a_stencil_are_never_one():
    check_launch(
        mask_self_differences,
        """
        (%y: global[f32], %x: global[f32]) {
          %j: u32 = add %thread_x, 1:u32
          %own: f32 = Load %x, %thread_x
          %other: f32 = Load %x, %j
          %gap: f32 = sub %other, %own
          Store %y, %thread_x, %gap
        }
        """,
    )


def test_a_float_that_was_shuffled_is_known_by_its_tag():
    check_launch(
        cleaned(mask_self_differences),
        """
        (%y: global[f32], %x: global[f32], %j: i32) {
          %own: f32 = Load %x, %thread_x
          %other: f32 = Shuffle[mode=index] 4294967295:u32, %own, %j, 32
          %gap: f32 = sub %other, %own
          Store %y, %thread_x, %gap
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %j: i32) {
          %own: f32 = Load %x, %thread_x: u32
          %0: i32 = cast %thread_x
          %other: f32 = Shuffle[mode=index] 4294967295:u32, %own, %j, 32
          %1: i32 = Shuffle[mode=index] 4294967295:u32, %0, %j, 32
          %gap: f32 = sub %other, %own
          %2: bool = ne %1, %0
          %3: bool = eq %0, -2147483648
          %4: bool = or %2, %3
          %gap.1: f32 = only_if %4, %gap
          Store %y, %thread_x, %gap.1
        }
        """,
    )


def test_code_with_no_mask_stays():
    check(
        unmask_forward,
        """
        (%a: f32) {
          %r: f32 = mul %a, %a
          yield %r
        }
        """,
    )


def test_masks_are_removed_once_used():
    check(
        unmask_forward,
        """
        (%a: f32, %c: bool) {
          %b: f32 = only_if %c, %a
          %r: f32 = mul %b, %b
          yield %r
        }
        """,
        """
        (%a: f32, %c: bool) {
          %r: f32 = mul %a, %a
          yield %r
        }
        """,
    )


def test_a_tie_in_a_butterfly_goes_to_the_lower_lane():
    check_launch(
        cleaned(break_ties),
        """
        (%y: global[f32], %x: global[f32]) {
          %top: f32 = Load %x, %thread_x
          %other: f32 = Shuffle[mode=xor] 4294967295:u32, %top, 1, 32
          %less: bool = lt %top, %other
          %max: f32 = select %less, %other, %top
          Store %y, %thread_x, %max
        }
        """,
        """
        (%y: global[f32], %x: global[f32]) {
          %top: f32 = Load %x, %thread_x: u32
          %other: f32 = Shuffle[mode=xor] 4294967295:u32, %top, 1, 32
          %0: u32 = rem %thread_x, 32:u32
          %lane: i32 = cast %0
          %1: i32 = xor %lane, 1
          %2: bool = lt %1, %lane
          %3: bool = eq %top, %other
          %less: bool = lt %top, %other
          %less.1: bool = select %3, %2, %less
          %max: f32 = select %less.1, %other, %top
          Store %y, %thread_x, %max
        }
        """,
        block=(32, 1, 1),
    )


def test_a_butterfly_of_fmaxf_agrees_already():
    check_launch(
        break_ties,
        """
        (%y: global[f32], %x: global[f32]) {
          %top: f32 = Load %x, %thread_x
          %other: f32 = Shuffle[mode=xor] 4294967295:u32, %top, 1, 32
          %max: f32 = fmaxf %top, %other
          Store %y, %thread_x, %max
        }
        """,
        block=(32, 1, 1),
    )

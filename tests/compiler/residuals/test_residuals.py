"""How the backward pass gets the forward's values, from IR to IR."""

from functools import partial

from compiler.ir_text import check, check_launch, cleaned

from retrograde.compiler.analysis.activity import Activity
from retrograde.compiler.autodiff.formulas import differentiable_operands
from retrograde.compiler.autodiff.reverse import Directions, reverse
from retrograde.compiler.context import Context
from retrograde.compiler.mapping.bounds import Bounds
from retrograde.compiler.memory.facts import array_facts
from retrograde.compiler.passes.prune import prune
from retrograde.compiler.passes.simplify import simplify
from retrograde.compiler.residuals.checkpoints import checkpoint
from retrograde.compiler.residuals.reloads import Reloads, privatise
from retrograde.compiler.residuals.replay import Replay
from retrograde.compiler.residuals.tapes import Tapes, interleave
from retrograde.ir.ops import Access
from retrograde.plan.request import Request


def activity_of(launch):
    """Only the arrays `x` and `y` are named."""
    named = [argument for argument in launch.arguments if argument.name in ("x", "y")]
    return Activity(launch.body, named, named, differentiable_operands)


def context_of(launch):
    """For one block of 32 threads, in which each argument is 1,000."""
    arguments = [1000] * len(launch.arguments)
    return Context(launch, Request(named=()), [1, 1, 1, 32, 1, 1, 0, *arguments], [4000] * len(launch.params))


def reloads_of(launch, context):
    return Reloads(launch, array_facts(launch, activity_of(launch), context), activity_of(launch), True)


def backward_of(launch):
    return reverse(launch.body, Directions(activity_of(launch), seeded=activity_of(launch)), [], [])


def append_backward(launch, allocate=False):
    """Only the writes to adjoints are kept."""
    context = context_of(launch)
    replay = Replay(launch, reloads_of(launch, context), Bounds(launch, context))
    replay.materialise(backward := backward_of(launch))
    launch.body.ops += backward.ops
    simplify(launch.body)
    prune(launch.body, kept=lambda buffer: buffer.name == "d_x")
    if allocate:
        Tapes(launch.body, replay, context)


def cut_into_chunks(launch):
    context = context_of(launch)
    checkpoint(launch, backward_of(launch), Reloads(launch, {}, (), keep_tiles=False), Bounds(launch, context), context)


def save_overwritten(launch):
    reloads_of(launch, context_of(launch)).remember_overwritten()


def lay_out(launch):
    start, threads = launch.arguments
    tapes = [op.buffer for op in launch.body.find(Access)]
    interleave(launch.body, dict.fromkeys(tapes, start), dict.fromkeys(tapes, threads))


def test_a_branch_is_replayed():
    check_launch(
        append_backward,
        """
        (%y: global[f32], %x: global[f32], %c: bool) {
          If %c {
            %a: f32 = Load %x, %thread_x
            %b: f32 = sinf %a
            Store %y, %thread_x, %b
          }
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %c: bool) {
          If[mirror] %c {
            %a: f32 = Load[original] %x, %thread_x: u32
            %d_b: f32 = Take %d_y: ShadowBuffer[%y], %thread_x
            %0: f32 = cosf %a
            %d_a: f32 = mul %d_b, %0
            Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %d_a
          } {}
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_the_state_of_a_long_loop_goes_to_a_tape_in_scratch():
    check_launch(
        partial(append_backward, allocate=True),
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x
          %count: i32, %last: f32 = Loop %n, true, %first (%k: i32, %a: f32) {
            %next: f32 = sinf %a
            yield true, %next
          }
          Store %y, %thread_x, %last
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load[original] %x, %thread_x: u32
          %count: i32, %last: f32 = Loop %n, true, %first (%k: i32, %a: f32) {
            Store %a_saved: global.Tape[f32, group=1], %k, %a
            %next: f32 = sinf %a
            yield true, %next
          }
          %d_last: f32 = Take %d_y: ShadowBuffer[%y], %thread_x
          %0: i32, %d_first: f32 = Loop[descending, mirror] %n, true, %d_last (%k.1: i32, %d_a: f32) {
            %a.1: f32 = Load %a_saved, %k.1
            %1: f32 = cosf %a.1
            %d_a.1: f32 = mul %d_a, %1
            yield true, %d_a.1
          }
          Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %d_first
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_the_state_of_a_short_loop_goes_to_registers():
    check_launch(
        partial(append_backward, allocate=True),
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x
          %count: i32, %last: f32 = Loop 8, true, %first (%k: i32, %a: f32) {
            %next: f32 = sinf %a
            yield true, %next
          }
          Store %y, %thread_x, %last
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %a_saved: local.Tape[f32, size=32, group=1] = Alloc
          %first: f32 = Load[original] %x, %thread_x: u32
          %count: i32, %last: f32 = Loop[unroll=0] 8, true, %first (%k: i32, %a: f32) {
            Store %a_saved, %k, %a
            %next: f32 = sinf %a
            yield true, %next
          }
          %d_last: f32 = Take %d_y: ShadowBuffer[%y], %thread_x
          %0: i32, %d_first: f32 = Loop[descending, mirror, unroll=0] 8, true, %d_last (%k.1: i32, %d_a: f32) {
            %a.1: f32 = Load %a_saved, %k.1
            %1: f32 = cosf %a.1
            %d_a.1: f32 = mul %d_a, %1
            yield true, %d_a.1
          }
          Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %d_first
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_a_linear_loop_needs_no_tape():
    check_launch(
        partial(append_backward, allocate=True),
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x
          %count: i32, %last: f32 = Loop %n, true, %first (%k: i32, %a: f32) {
            %next: f32 = mul %a, 0.5
            yield true, %next
          }
          Store %y, %thread_x, %last
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %d_last: f32 = Take %d_y: ShadowBuffer[%y], %thread_x: u32
          %0: i32, %d_first: f32 = Loop[descending, mirror] %n, true, %d_last (%k: i32, %d_a: f32) {
            %d_a.1: f32 = mul %d_a, 0.5
            yield true, %d_a.1
          }
          Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %thread_x, %d_first
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_a_loop_whose_state_is_needed_is_cut_into_chunks():
    check_launch(
        cleaned(cut_into_chunks),
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x
          %count: i32, %last: f32 = Loop %n, true, %first (%k: i32, %a: f32) {
            %t: f32 = cast %k
            %next: f32 = powf %a, %t
            yield true, %next
          }
          Store %y, %thread_x, %last
        }
        """,
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x: u32
          %chunks: i32 = div %n, 8
          %0: i32, %1: f32 = Loop[unroll=1] %chunks, true, %first (%chunk: i32, %a: f32) {
            %2: i32 = mul %chunk, 8
            %3: i32, %4: f32 = Loop[unroll=-1] 8, true, %a (%step: i32, %a.1: f32) {
              %k: i32 = add %2, %step
              %t: f32 = cast %k
              %next: f32 = powf %a.1, %t
              yield true, %next
            }
            yield true, %4
          }
          %5: i32 = mul %chunks, 8
          %6: i32 = rem %n, 8
          %7: i32, %8: f32 = Loop[unroll=1] %6, true, %1 (%step.1: i32, %a.2: f32) {
            %k.1: i32 = add %5, %step.1
            %t.1: f32 = cast %k.1
            %next.1: f32 = powf %a.2, %t.1
            yield true, %next.1
          }
          Store %y, %thread_x, %8
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_a_linear_loop_is_not_cut():
    check_launch(
        cut_into_chunks,
        """
        (%y: global[f32], %x: global[f32], %n: i32) {
          %first: f32 = Load %x, %thread_x
          %count: i32, %last: f32 = Loop %n, true, %first (%k: i32, %a: f32) {
            %next: f32 = mul %a, 0.5
            yield true, %next
          }
          Store %y, %thread_x, %last
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_a_store_to_a_tile_that_a_loop_has_read_saves_what_it_overwrites():
    check_launch(
        save_overwritten,
        """
        (%y: global[f32], %x: global[f32]) {
          %own: f32 = Load[original] %x, %thread_x
          Store %tile: shared[f32, size=128], %thread_x, %own
          Barrier
          %count: i32, %product: f32 = Loop 32, true, 1.0 (%k: i32, %p: f32) {
            %v: f32 = Load %tile, %k
            %next: f32 = mul %p, %v
            yield true, %next
          }
          Barrier
          Store %tile, %thread_x, %product
          Store %y, %thread_x, %product
        }
        """,
        """
        (%y: global[f32], %x: global[f32]) {
          %own: f32 = Load[original] %x, %thread_x: u32
          Store %tile: shared[f32, size=128], %thread_x, %own
          Barrier
          %count: i32, %product: f32 = Loop 32, true, 1.0 (%k: i32, %p: f32) {
            %v: f32 = Load %tile, %k
            %next: f32 = mul %p, %v
            yield true, %next
          }
          Barrier
          %tile_before: f32 = Load %tile, %thread_x
          Store %tile, %thread_x, %product
          Store %y, %thread_x, %product
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_a_tile_that_is_not_overwritten_saves_nothing():
    check_launch(
        save_overwritten,
        """
        (%y: global[f32], %x: global[f32]) {
          %own: f32 = Load[original] %x, %thread_x
          Store %tile: shared[f32, size=128], %thread_x, %own
          Barrier
          %count: i32, %product: f32 = Loop 32, true, 1.0 (%k: i32, %p: f32) {
            %v: f32 = Load %tile, %k
            %next: f32 = mul %p, %v
            yield true, %next
          }
          Barrier
          Store %y, %thread_x, %product
        }
        """,
        grid=(1, 1, 1),
        block=(32, 1, 1),
    )


def test_writes_to_an_argument_go_to_a_copy():
    check(
        lambda body: privatise([body], body.params),
        """
        (%y: global[f32]) {
          %before: f32 = Load[original] %y, 0
          Store %y, 0, 1.0
          %after: f32 = Load %y, 1
        }
        """,
        """
        (%y: global[f32]) {
          %before: f32 = Load[original] %y, 0
          Store %y_replayed: global[f32], 0, 1.0
          %after: f32 = Load %y_replayed, 1
        }
        """,
    )


def test_an_argument_that_is_only_read_has_no_copy():
    check(
        lambda body: privatise([body], body.params),
        """
        (%x: global[f32]) {
          %a: f32 = Load %x, 0
        }
        """,
    )


def test_a_tape_in_scratch_is_interleaved():
    check_launch(
        lay_out,
        """
        (%start: i64, %threads: i64) {
          Store %tape: global.Tape[f32], 3, 1.0
        }
        """,
        """
        (%start: i64, %threads: i64) {
          %0: i64 = mul 3:i64, %threads
          %1: i64 = add %0, %start
          Store %tape: global.Tape[f32], %1, 1.0
        }
        """,
    )


def test_a_tape_in_registers_is_not_interleaved():
    check_launch(
        lay_out,
        """
        (%start: i64, %threads: i64) {
          Store %tape: local.Tape[f32], 3, 1.0
        }
        """,
    )

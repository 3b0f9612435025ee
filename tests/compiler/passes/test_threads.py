"""The passes that make threads meet, from IR to IR."""

from compiler.ir_text import check, check_launch, cleaned

from retrograde.compiler.passes.converge import converge
from retrograde.compiler.passes.lockstep import synchronise_volatile


def converged(launch):
    converge(launch.blocks)


def test_all_threads_come_to_a_barrier_in_a_branch():
    check_launch(
        cleaned(converged),
        """
        (%y: global[f32], %n: u32) {
          %c: bool = lt %thread_x, %n
          If %c {
            Store %y, %thread_x, 1.0
            Barrier
            Store %y, %thread_x, 2.0
          }
        }
        """,
        """
        (%y: global[f32], %n: u32) {
          %c: bool = lt %thread_x: u32, %n
          If %c {
            Store %y, %thread_x, 1.0
          } {}
          Barrier
          If %c {
            Store %y, %thread_x, 2.0
          } {}
        }
        """,
    )


def test_a_branch_that_the_block_agrees_on_stays():
    check_launch(
        cleaned(converged),
        """
        (%y: global[f32], %n: u32) {
          %c: bool = lt %block_x, %n
          If %c {
            Store %y, %thread_x, 1.0
            Barrier
            Store %y, %thread_x, 2.0
          }
        }
        """,
    )


def test_a_loop_with_a_shuffle_runs_while_any_lane_does():
    check_launch(
        cleaned(converged),
        """
        (%a: f32, %c: global[bool]) {
          %count: i32, %r: f32 = Loop 2147483647, true, %a (%k: i32, %v: f32) {
            %w: f32 = Shuffle[mode=xor] 4294967295:u32, %v, 1, 32
            %go: bool = Load %c, %thread_x
            yield %go, %w
          }
          yield %r
        }
        """,
        """
        (%a: f32, %c: global[bool]) {
          %0: u32 = Ballot 4294967295:u32, true
          %1: bool = ne %0, 0:u32
          %count: i32, %r: f32, %alive: bool = Loop 2147483647, %1, %a, true (%k: i32, %v: f32, %alive.1: bool) {
            %2: f32 = select %alive.1, %v, 0.0
            %w: f32 = Shuffle[mode=xor] 4294967295:u32, %2, 1, 32
            %go: bool = If %alive.1 {
              %go.1: bool = Load %c, %thread_x: u32
              yield %go.1
            } {
              yield false
            }
            %3: f32 = select %alive.1, %w, %v
            %4: i32 = add %k, 1
            %5: bool = lt %4, 2147483647
            %6: bool = and %go, %5
            %7: bool = and %alive.1, %6
            %8: u32 = Ballot 4294967295:u32, %7
            %9: bool = ne %8, 0:u32
            yield %9, %3, %7
          }
          yield %r
        }
        """,
    )


def test_a_volatile_store_to_shared_memory_is_fenced():
    check(
        synchronise_volatile,
        """
        (%t: i32) {
          Store[volatile] %tile: shared[f32, size=128], %t, 1.0
          Store[volatile] %tile, %t, 2.0
        }
        """,
        """
        (%t: i32) {
          WarpBarrier 4294967295:u32
          Store[volatile] %tile: shared[f32, size=128], %t, 1.0
          WarpBarrier 4294967295:u32
          Store[volatile] %tile, %t, 2.0
          WarpBarrier 4294967295:u32
        }
        """,
    )


def test_other_stores_are_not_fenced():
    check(
        synchronise_volatile,
        """
        (%y: global[f32], %t: i32) {
          Store %tile: shared[f32, size=128], %t, 1.0
          Store[volatile] %y, %t, 2.0
        }
        """,
    )

"""The rewrites that spare atomics and tapes, from IR to IR."""

from compiler.ir_text import check, cleaned, parse
from compiler.scheduling import Take, shown

from retrograde.compiler.autodiff.sums import recognise_sums
from retrograde.compiler.memory.phases import phases_of
from retrograde.compiler.memory.registers import unroll_for_registers
from retrograde.compiler.passes.breaks import restore_breaks
from retrograde.compiler.passes.exact import forget_exactness
from retrograde.compiler.passes.promote import promote
from retrograde.compiler.passes.simplify import simplify
from retrograde.ir.ops import Access

SCALED = "(%i: i64) {{ %a: i64 = {} %i, 2:i64 \n %b: i64 = add %a, 1:i64 \n %c: i64 = mul %b, 2:i64 \n yield %c }}"


def test_a_multiplication_cancels_only_an_exact_division():
    check(cleaned(simplify), SCALED.format("exact_div"), "(%i: i64) { %c: i64 = add %i, 2:i64 \n yield %c }")
    check(cleaned(simplify), SCALED.format("div"))
    check(forget_exactness, SCALED.format("exact_div"), SCALED.format("div"))


def test_what_a_quotient_leaves_is_a_remainder():
    check(
        cleaned(simplify),
        "(%i: u32, %n: u32) { %q: u32 = div %i, %n \n %m: u32 = mul %n, %q \n %r: u32 = sub %i, %m \n yield %r }",
        "(%i: u32, %n: u32) { %r: u32 = rem %i, %n \n yield %r }",
    )


def test_a_sum_into_an_array_is_an_atomic_unless_something_sees_it():
    before = """
    (%y: global[f32], %v: f32) {{
      %old: f32 = Load %y, 0
      {}
      %new: f32 = add %old, %v
      Store %y, 0, %new
      {}
    }}
    """
    after = "(%y: global[f32], %v: f32) { %0: f32 = Atomic[function=atomicAdd] %y, 0, %v }"
    check(cleaned(recognise_sums), before.format("", ""), after)
    check(recognise_sums, before.format("Barrier", ""))
    check(recognise_sums, before.format("", "yield %new"))
    check(recognise_sums, before.format("", "%other: f32 = Load %y, 1"))


def test_an_array_becomes_values_once_its_loops_are_unrolled():
    def run(launch, context):
        active = {(op.buffer, op.type) for op in launch.body.find(Access)}
        unroll_for_registers(launch.body, active, context)
        simplify(launch.body)
        promote(launch.body)

    before = """
    (%x: global[f32], %n: i32) {{
      %v: local[f32, size=8] = Alloc
      %0: i32 = Loop {}, true (%j: i32) {{
        %a: f32 = Load %x, %j
        Store %v, %j, %a
        yield true
      }}
      %b: f32 = Load %v, 1
      Store %x, 0, %b
    }}
    """
    after = "(%x: global[f32], %n: i32) { %a: f32 = Load %x, 1 \n Store %x, 0, %a }"
    assert shown(run, before.format(2), Take("registers")) == shown(run, after)
    assert "Loop" in shown(run, before.format("%n"), Take("registers"))


def test_phases_join_the_ends_of_a_loop_and_the_sides_of_a_barrier_that_may_be_skipped():
    body = parse("""
    (%s: shared[f32], %n: i32, %c: bool) {
      Store %s, 0, 0.0
      Barrier
      %0: i32 = Loop %n, true (%k: i32) {
        Store %s, 1, 0.0
        Barrier
        Store %s, 2, 0.0
        If %c { Barrier }
        Store %s, 3, 0.0
        Barrier
        Store %s, 4, 0.0
        yield true
      }
    }
    """).body
    phases = phases_of(body, body.find(Access))
    assert sorted([op.index.value for op in phase] for phase in phases) == [[0], [1, 4], [2, 3]]


def test_a_loop_that_is_to_be_unrolled_breaks_in_the_arm_that_ends_it():
    text = """
    (%y: global[f32], %c: bool) {{
      %0: i32 = Loop[unroll=0] 8, true (%k: i32) {{
        If %c {{ Store %y, %k, 1.0 }} {{ {} }}
        yield %c
      }}
    }}
    """
    check(restore_breaks, text.format(""), text.format("Break"))

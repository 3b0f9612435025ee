"""The printer's text reads back as the IR that it came from, and the comparison of two texts sees what it should."""

from pathlib import Path

import pytest
from compiler.ir_text import assert_same, check, check_launch, parse
from workloads import cases

from retrograde.compiler.passes.normalise import normalise
from retrograde.frontend.unit import Unit
from retrograde.ir import printer
from retrograde.ir.ops import Call
from retrograde.ir.printer import show
from retrograde.ir.verify import verify

EVERYTHING = """\
(%x: global[f32, restrict], %p.x[0]: f64, %n: i32) {
  %a: local[f16, size=8] = Alloc
  %0: u32 = LaunchValue[axis=1, what=threadIdx]
  %1: f32 = Load[hint=__ldg, wide=(16, 4)] %t: table[f32, size=4, contents=b'\\x00#,]'], 0
  Scope[^0] {
    If true {
      Jump[^0]
    } {}
  }
  %2: i32, %s: f32 = Loop[descending, mirror, unroll=0] %n, true, -inf (%i: i32, %s.1: f32) {
    Accumulate[how=atomic] %d_x: ShadowBuffer[%x], %i, %s.1
    Store %v_saved: local.Tape[f32, group=32], %i, 1.52587890625e-05
    yield false, -0.0
  }
  %3: f32, %4: f32 = Vector[how=load, length=2] %x, 4:i64
  Opaque[effect=report, template='printf("%f", {0});', what=printf] %s, null
  %5: f64 = mul[pinned] %p.x[0], 2.0:f64
  yield %5
}"""


def assert_round_trip(function):
    text = show(function)
    again = parse(text, callees=[call.callee for call in function.body.find(Call)])
    assert show(again) == text
    return again


def test_each_form_reads_back():
    function = parse(EVERYTHING)
    verify(function)
    assert show(function) == EVERYTHING


def test_the_example_of_the_printer():
    verify(parse(printer.__doc__.split("\n\n")[1]))


@pytest.mark.parametrize("name", cases.WORKLOADS)
def test_workloads_read_back(name):
    path = Path(cases.__file__).with_name(f"{name}.cu")
    entry = Unit(path.read_text(), str(path), [], {}).lower(name)
    assert_round_trip(entry.function)
    verify(assert_round_trip(normalise(entry).function))


def test_names_do_not_count():
    assert_same(parse("(%a: f32) { %b: f32 = neg %a }").body, parse("(%x: f32) {\n %0: f32 = neg %x # why\n }").body)


@pytest.mark.parametrize("other", ["sub %b, %a", "add %a, %b", "sub[pinned] %a, %b", "sub %a, 1.0"])
def test_operands_and_attributes_count(other):
    with pytest.raises(pytest.fail.Exception, match="expected"):
        check(lambda body: None, *(f"(%a: f32, %b: f32) {{ %c: f32 = {op} }}" for op in ("sub %a, %b", other)))


def test_the_indices_of_a_launch_count():
    with pytest.raises(pytest.fail.Exception, match="expected"):
        check_launch(lambda launch: None, *(f"(%y: global[f32]) {{ Store %y, %thread_{a}, 1.0 }}" for a in "xy"))


def test_invalid_results_are_caught():
    with pytest.raises(AssertionError, match="not visible"):
        check(lambda body: body.ops.pop(0), "(%a: f32) {\n %b: f32 = neg %a\n yield %b\n}")

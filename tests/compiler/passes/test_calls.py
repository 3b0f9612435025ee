"""Inlining, custom derivatives, and a whole function made a launch, from IR to IR."""

import pytest
from compiler.ir_text import assert_is, assert_launch_is, check, parse

from retrograde.compiler.passes.counterparts import counterpart
from retrograde.compiler.passes.inline import Inliner
from retrograde.compiler.passes.join import join_parameters
from retrograde.compiler.passes.normalise import dissolve_custom_calls, normalise
from retrograde.ir.core import Entry
from retrograde.ir.types import F32, Parameter, PointerType, Signature

SQUARE = "(%x: f32) {\n %r: f32 = mul %x, %x\n yield %r\n}"
CALLER = "(%a: f32) {\n %b: f32 = Call[callee=square] %a\n yield %b\n}"
CUSTOM = """
    (%a: f32) {
      %b: f32 = Custom[name=square] %a {
        %r: f32 = mul %a, %a
        yield %r
      } (%d: f32) {
        yield %d
      }
      yield %b
    }
"""


def test_a_call_becomes_its_body():
    caller = parse(CALLER, callees=[parse(SQUARE, "square")])
    Inliner(forward_mode=False).inline(caller.body)
    assert_is(caller, SQUARE)


def test_a_call_with_a_pullback_keeps_both_bodies():
    square = parse(SQUARE, "square")
    square.pullback = parse("(%x: f32, %d: f32) { yield %d }", "square_pullback")
    caller = parse(CALLER, callees=[square])
    Inliner(forward_mode=False).inline(caller.body)
    assert_is(caller, CUSTOM)


def test_a_recursive_call_stays():
    square = parse(CALLER, "square")
    Inliner(forward_mode=False).inline(square.body, active=(square,))
    assert_is(square, CALLER)


def test_a_custom_call_dissolves_into_its_forward_part():
    check(dissolve_custom_calls, CUSTOM, SQUARE)
    check(dissolve_custom_calls, SQUARE)


def test_a_pushforward_gives_a_pullback():
    square = parse(SQUARE, "square")
    square.pushforward = parse("(%x: f32, %d_x: f32) { yield %x, %d_x }", "pushforward")
    pullback = counterpart(square)
    assert_is(
        pullback,
        """
        (%x: f32, %d: f32) {
          %r: f32, %slope: f32 = Call[callee=pushforward] %x, 1.0
          %term: f32 = mul %d, %slope
          %dead: bool = eq %d, 0.0
          %nan: bool = ne %term, %term
          %spoilt: bool = and %dead, %nan
          %mended: f32 = select %spoilt, 0.0, %term
          %d_x: f32 = add 0.0, %mended
          yield %d_x
        }
        """,
    )


def test_a_function_of_an_array_has_no_counterpart():
    function = parse("(%x: pointer) {}")
    function.pushforward = parse("(%x: pointer) {}")
    assert counterpart(function) is None


def entry_of(text):
    function = parse(text)
    parameters = tuple(Parameter(param.name, PointerType(F32)) for param in function.body.params)
    return Entry(Signature("f", "kernel", parameters), function)


@pytest.mark.parametrize(("groups", "arguments"), [([(0, 1)], "%x, %x"), ([], "%x, %y")])
def test_only_the_parameters_of_one_group_are_joined(groups, arguments):
    entry = join_parameters(entry_of("(%x: global[f32], %y: global[f32]) {}"), groups)
    assert_is(entry.function, f"(%x: global[f32], %y: global[f32]) {{ Call[callee=f] {arguments} }}")


def test_a_kernel_becomes_a_launch():
    entry = entry_of("""
        (%y: global[f32]) {
          %p: local[pointer, size=8] = Alloc
          %t: u32 = LaunchValue[what=threadIdx]
          %address: pointer = Offset[stride=4] %y, %t
          Store %p, 0, %address
          %again: pointer = Load %p, 0
          Store %again, 0, 1.0
        }
    """)
    assert_launch_is(normalise(entry), "(%y: global[f32]) { Store %y, %thread_x, 1.0 }")


def test_a_normalised_kernel_stays():
    text = "(%y: global[f32]) { Store %y, 0, 1.0 }"
    assert_launch_is(normalise(entry_of(text)), text)

"""A host function's stages, from IR to IR."""

from compiler.ir_text import parse

from retrograde.host_ad.taping import drop_annotations, tape
from retrograde.ir.core import Function, Region, const
from retrograde.ir.hosts import Service
from retrograde.ir.printer import show
from retrograde.ir.types import F64
from retrograde.ir.verify import verify

TAPED = """{
  %y: global[f32] = '{r0} = read<void*>(&arguments[0].value);'
  %a: f32 = '{r0} = read<float>(&arguments[1].value);'
  %a_id: u32 = '{r0} = arguments[1].id;'
  %0: f32 = mul %a, 3.0
  %1: bool = ne %a_id, 0:u32
  %2: u32 = If %1 {
    %3: u32 = '{r0} = run.depend({0}, {1}, {2});' 0:u32, %a_id, 3.0:f64
    yield %3
  } {
    yield 0:u32
  }
  'run.store({0}, 4, F32, {1});' %y, %2
  'write<float>({0}, {1});' %y, %0
  'results[0] = {{bits<float>({}), {}, {{}}}};' %a, %a_id
}"""


def test_a_taped_function_takes_and_gives_all_through_the_run():
    function = parse("""(%y: global[f32], %a: f32) {
      %0: f32 = mul %a, 3.0
      Store %y, 0, %0
      yield %a
    }""")
    tape(function.body)
    verify(function)
    assert show(function).replace("Service[effect=memory, template=", "").replace("']", "'") == TAPED


def test_an_event_waits_only_if_some_time_is_asked_for():
    def without_annotations(*others):
        event = Service("event_time", "", [], [F64])
        function = Function("f", Region([], [event, *(Service(what, "", []) for what in others)], event.results))
        drop_annotations(function.body)
        verify(function)
        return [op.what for op in function.body.ops], function.body.yields == [const(F64, 0)]

    assert without_annotations("on_device", "fill") == (["fill"], True)
    assert without_annotations("events_are_timed") == (["event_time"], False)

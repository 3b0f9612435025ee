"""A plan is a record, which can be read and worked out with no device."""

import pickle

import pytest

import retrograde as rg
from retrograde.plan.listing import listing
from retrograde.plan.plan import AllocateStep, FillStep, LaunchStep
from retrograde.plan.specialise import specialise

SOURCE = """
__global__ void fixed(float* y, const float* x, float a, long long n) {
  float v = x[threadIdx.x];
  for (long long i = 0; i < n; ++i) v = sinf(a * v);
  y[threadIdx.x] = v;
}
__global__ void open_ended(float* y, const float* x, float a, long long n) {
  float v = x[threadIdx.x];
  while (v > a) v = sinf(v);
  y[threadIdx.x] = v;
}"""
SHAPE = (1, 1, 1), (32, 1, 1), 0
D_Y, D_X = 5, 4  # their places, which need not be in the parameters' order


def plan_of(name):
    variants = rg.gradient(rg.compile(SOURCE)[name], "y, x")._fixed.variants
    return variants.general(variants.options._replace(named=(0, 1))).program


def stage_of(plan, n, limit=-1):
    values = [None, None, None, n, None, None]  # no address and no float may be looked at
    return specialise(plan, SHAPE, values, [128, 128, 0, 0, 128, 128], ((0, D_Y), (1, D_X)), (), limit, lambda *_: 4)


def scratch(stage):
    return sum(step.size for step in stage.steps if isinstance(step, AllocateStep))


def test_its_slots_have_names_and_roles():
    plan = plan_of("fixed")
    assert pickle.loads(pickle.dumps(plan)) == plan
    slots = {slot.name: (slot.role, slot.number) for slot in plan.slots}
    wanted = {"x": ("argument", 1), "a": ("scalar", 2), "n": ("integer", 3), "d_y": ("adjoint", 0)}
    assert wanted.items() <= slots.items() and "y" not in slots
    assert "residual" in dict(slots.values())
    assert listing(plan)[-1].startswith("fixed_backward<<<")


def test_a_launch_finds_each_value_by_its_role():
    plan = plan_of("fixed")
    names = [plan.slots[slot].name for slot in plan.steps[-1].arguments]
    places = dict(zip(names, stage_of(plan, 100).steps[-1].arguments, strict=True))
    assert {"x": 1, "a": 2, "d_y": D_Y, "d_x": D_X}.items() <= places.items()


def test_a_size_neither_wraps_round_nor_passes_the_limit():
    plan = plan_of("fixed")
    assert scratch(stage_of(plan, 1 << 62)) > 1 << 63
    with pytest.raises(rg.ArgumentError, match="scratch_limit is 64 bytes"):
        stage_of(plan, 1000, limit=64)


def test_what_follows_a_count_is_worked_out_for_that_count():
    first = stage_of(plan_of("open_ended"), 0)
    assert [type(step) for step in first.steps] == [AllocateStep, FillStep, LaunchStep]
    _, resume = first.read_back
    few, many = resume(100), resume(1000)
    assert 0 < scratch(few) < scratch(many) and few == resume(100) and few.read_back is None

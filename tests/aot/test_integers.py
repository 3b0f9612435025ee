"""Integers as if they were real, from IR to IR."""

from compiler.ir_text import check

from retrograde.aot.integers import perturb_values


def test_a_perturbation_follows_an_integer_into_a_float():
    def perturb(body):
        body.params.append(perturb_values(body, body.params[:1])[body.params[0]])

    before = """(%n: i32, %m: i32) {
      %k: i32 = sub %n, %m
      %y: f32 = cast %k
      yield %y
    }"""
    after = """(%n: i32, %m: i32, %n_real: f64) {
      %k: i32 = sub %n, %m
      %k_real: f64 = sub %n_real, 0.0:f64
      %unused: f32 = cast %k
      %whole: f64 = cast %k
      %exact: f64 = add %whole, %k_real
      %y: f32 = cast %exact
      yield %y
    }"""
    check(perturb, before, after)

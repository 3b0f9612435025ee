"""What Clad's `non_differentiable` marks is a constant. Each function is x * x, of which one factor is marked."""

import numpy as np
import pytest

import retrograde as rg

PRELUDE = """
    #include "clad/Differentiator/Differentiator.h"
    #define ND __attribute__((annotate("another"), annotate("non_differentiable")))
    #define HD __host__ __device__
    struct Pair { double a, b; HD double first() const { return a; } HD void clear() { a = 0; } };
    struct Mixed { double x; ND double y; ND const double* p; ND Pair pair; ND double row[2];
                   ND HD double stopped() const { return x; } HD double own() const { return y; } };
    struct ND Opaque { double v[1]; HD Opaque(double x) : v{x} {} HD double times(double x) { return x; }
                       HD double& operator[](int i) { return v[i]; } };
    struct Foreign { double v; };
    CLAD_NONDIFFERENTIABLE_TYPE(Foreign);
    template <class T> struct Boxed { T v; };
    namespace clad { template <class T> class CLAD_NONDIFFERENTIABLE Tag<Boxed<T>> {}; }
    ND HD double declared(double x);
    HD double declared(double x) { return x; }
    template <class T> ND HD T generic(T x) { return x; }
    ND HD Pair both(double x) { return {x, x}; }
    ND HD void put(double* to, double x) { *to = x; }
    ND HD double punned(double x) { long n; memcpy(&n, &x, 8); n ^= 1; n ^= 1; memcpy(&x, &n, 8); return x; }
    HD double takes(ND double a, double b) { return a * b; }
    HD double points(ND const double* a) { return a[0]; }
    HD double refers(const double& a) { return a; }
    HD double reads(const double* a) { return *a; }
    HD void writes(double& a) { a += 0; }
"""
MIXED = "Mixed m{x, x, &x, {x, x}, {x, x}};"
CONSTANT = {
    "declaration": "return x * declared(x);",
    "template": "return x * generic(x);",
    "pointer_to_function": "auto g = declared; return x * g(x);",
    "object_returned": "Pair p = both(x); return x * p.b;",
    "written": "double k = 0; put(&k, x); return x * k;",
    "bit_tricks": "return x * punned(x);",
    "variable": "ND double k = x; return x * k;",
    "assigned": "ND double k = 0; k += x; return x * k;",
    "singular": "ND double k = x + sqrt(x - 3); return x * k;",
    "aliased": "ND double k = 0; const double& r = k; k = x; return x * r;",
    "captured": "ND double k = x; return x * [=] { return k; }();",
    "chosen": "ND double k = x; double j = 0; return x * (x > 0 ? k : j);",
    "in_braces": "ND double k = x; Pair p{k, x}; return p.a * p.b;",
    "parameter": "return takes(x, x);",
    "pointer_parameter": "return x * points(&x);",
    "field": MIXED + "return m.x * m.y;",
    "field_of_this": MIXED + "return m.x * m.own();",
    "pointer_field": MIXED + "return m.p ? m.x * *(m.p + 0) : 0;",
    "to_marked_pointer": MIXED + "return x * points(m.row);",
    "array_field": MIXED + "return x * (&m)->row[1];",
    "const_reference": MIXED + "return x * refers(m.y);",
    "copied": MIXED + "Pair p = m.pair; return x * p.a;",
    "copy_assigned": MIXED + "Pair p; p = m.pair; return x * p.a;",
    "const_method": MIXED + "return x * m.pair.first();",
    "method": MIXED + "return x * m.stopped();",
    "class_field": "Opaque o(x), copy = o; return x * copy.v[0];",
    "class_method": "Opaque o(x); return x * o.times(x);",
    "class_element": "Opaque o(x); return x * o[0];",
    "tag": "Foreign o{x}; return x * o.v;",
    "tag_of_template": "Boxed<double> o{x}; return x * o.v;",
}
ESCAPING = {
    "address": "ND double k = x; return x * reads(&k);",
    "pointer": MIXED + "const double* q = m.p; return x * *q;",
    "reference": "ND double k = x; writes(k); return x * k;",
    "either": "ND double k = x; double j = 0; return x * refers(x > 0 ? k : j);",
    "changing_method": MIXED + "m.pair.clear(); return x;",
    "range": MIXED + "double s = 0; for (double v : m.row) s += v; return x * s;",
}


@pytest.fixture(scope="module")
def module():
    functions = [f"HD double {name}_(double x) {{ {body} }}" for name, body in (CONSTANT | ESCAPING).items()]
    everything = " + ".join(f"{name}_(x)" for name in CONSTANT if name != "pointer_to_function")
    host = f"double on_host(double x) {{ double* p = new double(x); x = *p; delete p; return {everything}; }}"
    return rg.compile("\n".join([PRELUDE, *functions, host]))


def value_and_slope(function):
    adjoint = np.zeros(1)
    return rg.gradient(function).execute(3.0, adjoint), adjoint[0]


@pytest.mark.parametrize("name", CONSTANT)
def test_a_marked_factor_is_constant(module, name):
    assert value_and_slope(module[f"{name}_"]) == (9, 3)


def test_in_a_host_function(module):
    count = len(CONSTANT) - 1
    assert value_and_slope(module.on_host) == (9 * count, 3 * count)


@pytest.mark.parametrize("name", ["declaration", "variable", "object_returned", "written"])
def test_in_forward_mode(module, name):
    assert rg.differentiate(module[f"{name}_"], "x").execute(3.0, 1.0) == 3


@pytest.mark.parametrize("name", ESCAPING)
def test_a_mark_is_not_lost_through_a_pointer(module, name):
    with pytest.raises(rg.SourceError, match="hands on a pointer or a reference"):
        module[f"{name}_"]

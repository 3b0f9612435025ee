#include <algorithm>
#include <cmath>
// Probes
// @three: (f,f2,f3), (f,i,d), (i,i,i2)
std::hypot@three
// @in: ::, std::
// @x: f, d, i
@in pow(f, 12)
@in pow(f * 1e-9f, 12)
@in pow(i, i2)
@in pow(f, d)
@in pow(f, true)
@in atan2(f, i)
@in fmod(f2, 2)
@in fma(f, i, f2)
@in sqrt(i)
@in ldexp(@x, i)
@in scalbn(@x, i)
@in scalbln(@x, l)
@in scalbln(f, -(1l << 40))
@in abs(short(i2))
@in abs(l - 5)
@in isnan(@x)
@in isinf(@x / 0.0f)
@in isfinite(@x)
@in signbit(-@x)
@in nan("")
@in nanf("")
jn(i, @x)
yn(i, @x)
type @in frexp(@x, &i)
type @in modf(f, &f2)
type @in modf(i, &d2)
type @in remquo(@x, f2, &i)
// @y: d2, -d2, 0.0, -d / 0
{ int e; double m = frexp(@y, &e); return make_double2(m, e); }
{ int e; float m = frexpf(@y, &e); return make_float2(m, e); }
{ double whole, rest = modf(@y, &whole); return make_double3(whole, rest, signbit(rest)); }
{ float whole, rest = modff(@y, &whole); return make_float3(whole, rest, signbit(rest)); }
{ double whole, rest = modf(-3 * one, &whole); return signbit(rest); }
{ int q; double r = remquo(-4 * d4, d2, &q); return make_double2(r, q % 8); }
{ int q; float r = remquof(f2, -f, &q); return make_float2(r, q % 8); }
// @sincos: sincos, sincospi
{ double s, c; @sincos(d, &s, &c); return make_int2(1e6 * s, 1e6 * c); }
{ float s, c; @sincos(f, &s, &c); return make_int2(1e3 * s, 1e3 * c); }
{ float s, c; @sincos@f(f, &s, &c); return make_int2(1e3 * s, 1e3 * c); }
{ float s, c; __sincosf(f, &s, &c); return make_int2(1e3 * s, 1e3 * c); }
// @norm: norm, rnorm
{ double p[] = {d, 0, d2}; return int(1e6 * @norm(3, p)); }
{ float p[] = {f, 0, f2}; return int(1e3 * @norm@f(3, p)); }
// @pick: min, max
@pick(f, NAN)
@pick(i2, u)
@pick(short(i), char(i2))
std::@pick(f, f2)
std::@pick(f, NAN)
std::@pick(NAN, f)
std::@pick<double>(i, f)
std::@pick({f, f2, f3})
{ return std::@pick(f, f2, [](float a, float b) { return a > b; }); }
{ float same = f; return &std::@pick(f, same) == &f; }
{ float a = f, b = f2; const float& picked = std::@pick(a, b); a *= 3, b *= 5; return picked; }
std::clamp(f3, f, f2)
std::clamp(NAN, f, f2)
{ float same = f; return &std::clamp(f, same, same) == &f; }
{ float low = f3; const float& clamped = std::clamp(f, low, f2); low = 2; return clamped; }

// Complex numbers: one template under the names of libcu++, Thrust, PyTorch and the C++ library, and <cuComplex.h>.
#pragma once
#pragma clang system_header

namespace __rg_complex {

template <class T> struct RG_LAYOUT(complex) __align__(2 * sizeof(T)) complex {
  using value_type = T;
  T re, im;
  complex() = default;
  RG_FUNCTION constexpr complex(T re, T im = T()) : re(re), im(im) {}
  template <class U> RG_FUNCTION constexpr complex(const complex<U>& z) : re(z.re), im(z.im) {}
  RG_FUNCTION constexpr T real() const { return re; }
  RG_FUNCTION constexpr T imag() const { return im; }
  RG_FUNCTION void real(T x) { re = x; }
  RG_FUNCTION void imag(T x) { im = x; }
  template <class U> RG_FUNCTION complex& operator+=(U other) { return *this = *this + other; }
  template <class U> RG_FUNCTION complex& operator-=(U other) { return *this = *this - other; }
  template <class U> RG_FUNCTION complex& operator*=(U other) { return *this = *this * other; }
  template <class U> RG_FUNCTION complex& operator/=(U other) { return *this = *this / other; }
};

#define RG_C complex<T>
#define RG_REAL typename complex<T>::value_type
#define RG_GIVES(R) template <class T> RG_FUNCTION R

RG_GIVES(T) real(RG_C z) { return z.re; }
RG_GIVES(T) imag(RG_C z) { return z.im; }
RG_GIVES(RG_C) conj(RG_C z) { return RG_C(z.re, -z.im); }
RG_GIVES(RG_C) operator+(RG_C z) { return z; }
RG_GIVES(RG_C) operator-(RG_C z) { return RG_C(-z.re, -z.im); }
RG_GIVES(RG_C) operator+(RG_C a, RG_C b) { return RG_C(a.re + b.re, a.im + b.im); }
RG_GIVES(RG_C) operator+(RG_C a, RG_REAL b) { return RG_C(a.re + b, a.im); }
RG_GIVES(RG_C) operator+(RG_REAL a, RG_C b) { return RG_C(a + b.re, b.im); }
RG_GIVES(RG_C) operator-(RG_C a, RG_C b) { return RG_C(a.re - b.re, a.im - b.im); }
RG_GIVES(RG_C) operator-(RG_C a, RG_REAL b) { return RG_C(a.re - b, a.im); }
RG_GIVES(RG_C) operator-(RG_REAL a, RG_C b) { return RG_C(a - b.re, -b.im); }
RG_GIVES(RG_C) operator*(RG_C a, RG_C b) { return RG_C(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }
RG_GIVES(RG_C) operator*(RG_C a, RG_REAL b) { return RG_C(a.re * b, a.im * b); }
RG_GIVES(RG_C) operator*(RG_REAL a, RG_C b) { return RG_C(a * b.re, a * b.im); }
RG_GIVES(bool) operator==(RG_C a, RG_C b) { return a.re == b.re && a.im == b.im; }
RG_GIVES(bool) operator==(RG_C a, RG_REAL b) { return a.re == b && a.im == 0; }
RG_GIVES(bool) operator!=(RG_C a, RG_C b) { return !(a == b); }
RG_GIVES(bool) operator!=(RG_C a, RG_REAL b) { return !(a == b); }

// Smith's method, which never forms |b|^2.
RG_GIVES(RG_C) quotient(RG_C a, RG_C b) {
  bool wide = ::fabs(b.re) >= ::fabs(b.im);
  T large = wide ? b.re : b.im, small = wide ? b.im : b.re;
  T along = wide ? a.re : a.im, across = wide ? a.im : a.re;
  T ratio = large == 0 ? T(0) : small / large, scale = large + small * ratio;
  T im = (across - along * ratio) / scale;
  return RG_C((along + across * ratio) / scale, wide ? im : -im);
}
RG_FUNCTION complex<float> divide(complex<float> a, complex<float> b) { return quotient(a, b); }
RG_FUNCTION complex<double> divide(complex<double> a, complex<double> b) { return quotient(a, b); }
RG_GIVES(RG_C) operator/(RG_C a, RG_C b) { return divide(a, b); }
RG_GIVES(RG_C) operator/(RG_C a, RG_REAL b) { return RG_C(a.re / b, a.im / b); }
RG_GIVES(RG_C) operator/(RG_REAL a, RG_C b) { return divide(RG_C(a), b); }
RG_GIVES(void) reverse_divide(RG_C a, RG_C b, RG_C d_y, RG_C* d_a, RG_C* d_b) {
  RG_C share = quotient(d_y, conj(b));
  *d_a += share;
  *d_b -= share * conj(quotient(a, b));
}

RG_GIVES(T) abs(RG_C z) { return ::hypot(z.re, z.im); }
RG_GIVES(T) arg(RG_C z) { return ::atan2(z.im, z.re); }
RG_GIVES(T) norm(RG_C z) { return z.re * z.re + z.im * z.im; }
RG_GIVES(RG_C) polar(T length, T angle = T()) { return RG_C(length * ::cos(angle), length * ::sin(angle)); }
RG_GIVES(RG_C) times_i(RG_C z) { return RG_C(-z.im, z.re); }
RG_GIVES(RG_C) exp(RG_C z) { return polar(::exp(z.re), z.im); }
RG_GIVES(RG_C) log(RG_C z) { return RG_C(::log(abs(z)), arg(z)); }
RG_GIVES(RG_C) log10(RG_C z) { return log(z) * T(M_LOG10E); }
// Zero has no logarithm. These have the power's first two derivatives there, infinite ones included.
RG_GIVES(RG_C) power_of_zero(RG_C z, RG_C w) {
  if (w == T(1)) return z;
  if (w == T(2)) return z * z;
  T size = ::pow(z.re + z.im, w.re);
  return RG_C(size, w.re > 0 ? size : T(0));
}
RG_GIVES(RG_C) pow(RG_C z, RG_C w) { return z == T(0) ? power_of_zero(z, w) : exp(w * log(z)); }
RG_GIVES(RG_C) pow(RG_C z, RG_REAL w) { return z == T(0) ? power_of_zero(z, RG_C(w)) : exp(w * log(z)); }
RG_GIVES(RG_C) pow(RG_REAL z, RG_C w) { return pow(RG_C(z), w); }
RG_GIVES(RG_C) sqrt(RG_C z) {
  if (z == T(0)) return RG_C(::sqrt(z.re), z.im);
  T large = ::sqrt(abs(z) / 2 + (z.re < 0 ? -z.re : z.re) / 2), small = z.im / (2 * large);
  return z.re >= 0 ? RG_C(large, small) : ::signbit(z.im) ? RG_C(-small, -large) : RG_C(small, large);
}
RG_GIVES(RG_C) sinh(RG_C z) { return RG_C(::sinh(z.re) * ::cos(z.im), ::cosh(z.re) * ::sin(z.im)); }
RG_GIVES(RG_C) cosh(RG_C z) { return RG_C(::cosh(z.re) * ::cos(z.im), ::sinh(z.re) * ::sin(z.im)); }
// Not through tan(z.im), at whose poles this is smooth.
RG_GIVES(RG_C) tanh(RG_C z) {
  T real = ::tanh(z.re), sech = 1 / ::cosh(z.re), cosine = sech * ::cos(z.im);
  return RG_C(real, sech * ::sin(z.im) * cosine) / (real * real + cosine * cosine);
}
RG_GIVES(RG_C) sin(RG_C z) { return -times_i(sinh(times_i(z))); }
RG_GIVES(RG_C) cos(RG_C z) { return cosh(times_i(z)); }
RG_GIVES(RG_C) tan(RG_C z) { return -times_i(tanh(times_i(z))); }

// Mixed precisions compute in double, as in Thrust.
#define RG_WIDE template <class D, typename __rg_if<__is_same(D, double), int>::type = 0> RG_FUNCTION complex<D>
#define RG_MIXED(name)                                                            \
  RG_WIDE name(complex<float> a, D b) { return name(complex<D>(a), b); }          \
  RG_WIDE name(D a, complex<float> b) { return name(a, complex<D>(b)); }          \
  RG_WIDE name(complex<float> a, complex<D> b) { return name(complex<D>(a), b); } \
  RG_WIDE name(complex<D> a, complex<float> b) { return name(a, complex<D>(b)); }
RG_MIXED(operator+) RG_MIXED(operator-) RG_MIXED(operator*) RG_MIXED(operator/) RG_MIXED(pow)

#undef RG_WIDE
#undef RG_MIXED
#undef RG_C
#undef RG_REAL
#undef RG_GIVES
}

namespace retrograde::custom_derivatives::__rg_complex {
#define RG_PULLBACK(C) \
  RG_FUNCTION void divide_pullback(C a, C b, C d_y, C* d_a, C* d_b) { reverse_divide(a, b, d_y, d_a, d_b); }
RG_PULLBACK(::__rg_complex::complex<float>)
RG_PULLBACK(::__rg_complex::complex<double>)
#undef RG_PULLBACK
}

#define RG_EXPORT(name) using __rg_complex::name;
#define RG_EXPORTS                                                                                              \
  RG_EXPORT(complex) RG_EXPORT(real) RG_EXPORT(imag) RG_EXPORT(conj) RG_EXPORT(abs) RG_EXPORT(arg) RG_EXPORT(norm) \
  RG_EXPORT(polar) RG_EXPORT(exp) RG_EXPORT(log) RG_EXPORT(log10) RG_EXPORT(pow) RG_EXPORT(sqrt) RG_EXPORT(sinh)   \
  RG_EXPORT(cosh) RG_EXPORT(tanh) RG_EXPORT(sin) RG_EXPORT(cos) RG_EXPORT(tan)
namespace std { RG_EXPORTS }
namespace thrust { RG_EXPORTS }
namespace c10 { RG_EXPORT(complex) RG_EXPORT(polar) }
namespace cuda::std { using namespace ::std; }
#undef RG_EXPORT
#undef RG_EXPORTS

#define RG_C_INTERFACE(Z, T, f)                                                                       \
  typedef T##2 Z;                                                                                     \
  RG_FUNCTION Z make_##Z(T re, T im) { return {re, im}; }                                             \
  RG_FUNCTION T cuCreal##f(Z z) { return z.x; }                                                       \
  RG_FUNCTION T cuCimag##f(Z z) { return z.y; }                                                       \
  RG_FUNCTION T cuCabs##f(Z z) { return hypot(z.x, z.y); }                                            \
  RG_FUNCTION Z cuConj##f(Z z) { return {z.x, -z.y}; }                                                \
  RG_FUNCTION Z cuCadd##f(Z a, Z b) { return {a.x + b.x, a.y + b.y}; }                                \
  RG_FUNCTION Z cuCsub##f(Z a, Z b) { return {a.x - b.x, a.y - b.y}; }                                \
  RG_FUNCTION Z cuCmul##f(Z a, Z b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }        \
  RG_FUNCTION Z cuCfma##f(Z a, Z b, Z c) { return cuCadd##f(cuCmul##f(a, b), c); }                    \
  RG_FUNCTION Z cuCdiv##f(Z a, Z b) {                                                                 \
    auto q = __rg_complex::complex<T>(a.x, a.y) / __rg_complex::complex<T>(b.x, b.y);                 \
    return {q.re, q.im};                                                                              \
  }
RG_C_INTERFACE(cuFloatComplex, float, f)
RG_C_INTERFACE(cuDoubleComplex, double, )
#undef RG_C_INTERFACE
typedef cuFloatComplex cuComplex;
RG_FUNCTION cuComplex make_cuComplex(float re, float im) { return {re, im}; }

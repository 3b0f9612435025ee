// Complex numbers: one template under the names of libcu++, Thrust, PyTorch and the C++ library, and <cuComplex.h>.
#pragma once
#pragma clang system_header

namespace __rg_complex {

template <class T> struct RG_LAYOUT(complex) __align__(2 * sizeof(T)) complex {
  using value_type = T;
  T real_, imag_;
  complex() = default;
  RG_FUNCTION constexpr complex(T real_, T imag_ = T()) : real_(real_), imag_(imag_) {}
  template <class U> RG_FUNCTION constexpr complex(const complex<U>& z) : real_(z.real_), imag_(z.imag_) {}
  RG_FUNCTION constexpr T real() const { return real_; }
  RG_FUNCTION constexpr T imag() const { return imag_; }
  RG_FUNCTION void real(T x) { real_ = x; }
  RG_FUNCTION void imag(T x) { imag_ = x; }
  template <class U> RG_FUNCTION complex& operator+=(U other) { return *this = *this + other; }
  template <class U> RG_FUNCTION complex& operator-=(U other) { return *this = *this - other; }
  template <class U> RG_FUNCTION complex& operator*=(U other) { return *this = *this * other; }
  template <class U> RG_FUNCTION complex& operator/=(U other) { return *this = *this / other; }
};

#define RG_C complex<T>
#define RG_REAL typename complex<T>::value_type
#define RG_GIVES(R) template <class T> RG_FUNCTION R

RG_GIVES(T) real(RG_C z) { return z.real_; }
RG_GIVES(T) imag(RG_C z) { return z.imag_; }
RG_GIVES(RG_C) conj(RG_C z) { return RG_C(z.real_, -z.imag_); }
RG_GIVES(RG_C) operator+(RG_C z) { return z; }
RG_GIVES(RG_C) operator-(RG_C z) { return RG_C(-z.real_, -z.imag_); }
RG_GIVES(RG_C) operator+(RG_C a, RG_C b) { return RG_C(a.real_ + b.real_, a.imag_ + b.imag_); }
RG_GIVES(RG_C) operator+(RG_C a, RG_REAL b) { return RG_C(a.real_ + b, a.imag_); }
RG_GIVES(RG_C) operator+(RG_REAL a, RG_C b) { return RG_C(a + b.real_, b.imag_); }
RG_GIVES(RG_C) operator-(RG_C a, RG_C b) { return RG_C(a.real_ - b.real_, a.imag_ - b.imag_); }
RG_GIVES(RG_C) operator-(RG_C a, RG_REAL b) { return RG_C(a.real_ - b, a.imag_); }
RG_GIVES(RG_C) operator-(RG_REAL a, RG_C b) { return RG_C(a - b.real_, -b.imag_); }
RG_GIVES(RG_C) operator*(RG_C a, RG_C b) { return RG_C(a.real_ * b.real_ - a.imag_ * b.imag_, a.real_ * b.imag_ + a.imag_ * b.real_); }
RG_GIVES(RG_C) operator*(RG_C a, RG_REAL b) { return RG_C(a.real_ * b, a.imag_ * b); }
RG_GIVES(RG_C) operator*(RG_REAL a, RG_C b) { return RG_C(a * b.real_, a * b.imag_); }
RG_GIVES(bool) operator==(RG_C a, RG_C b) { return a.real_ == b.real_ && a.imag_ == b.imag_; }
RG_GIVES(bool) operator==(RG_C a, RG_REAL b) { return a.real_ == b && a.imag_ == 0; }
RG_GIVES(bool) operator!=(RG_C a, RG_C b) { return !(a == b); }
RG_GIVES(bool) operator!=(RG_C a, RG_REAL b) { return !(a == b); }

// Smith's method, which never forms |b|^2.
RG_GIVES(RG_C) quotient(RG_C a, RG_C b) {
  bool wide = ::fabs(b.real_) >= ::fabs(b.imag_);
  T large = wide ? b.real_ : b.imag_, small = wide ? b.imag_ : b.real_;
  T along = wide ? a.real_ : a.imag_, across = wide ? a.imag_ : a.real_;
  T ratio = large == 0 ? T(0) : small / large, scale = large + small * ratio;
  T imag_ = (across - along * ratio) / scale;
  return RG_C((along + across * ratio) / scale, wide ? imag_ : -imag_);
}
RG_FUNCTION complex<float> divide(complex<float> a, complex<float> b) { return quotient(a, b); }
RG_FUNCTION complex<double> divide(complex<double> a, complex<double> b) { return quotient(a, b); }
RG_GIVES(RG_C) operator/(RG_C a, RG_C b) { return divide(a, b); }
RG_GIVES(RG_C) operator/(RG_C a, RG_REAL b) { return RG_C(a.real_ / b, a.imag_ / b); }
RG_GIVES(RG_C) operator/(RG_REAL a, RG_C b) { return divide(RG_C(a), b); }
RG_GIVES(void) reverse_divide(RG_C a, RG_C b, RG_C d_y, RG_C* d_a, RG_C* d_b) {
  RG_C share = quotient(d_y, conj(b));
  *d_a += share;
  *d_b -= share * conj(quotient(a, b));
}

RG_GIVES(T) abs(RG_C z) { return ::hypot(z.real_, z.imag_); }
RG_GIVES(T) arg(RG_C z) { return ::atan2(z.imag_, z.real_); }
RG_GIVES(T) norm(RG_C z) { return z.real_ * z.real_ + z.imag_ * z.imag_; }
RG_GIVES(RG_C) polar(T length, T angle = T()) { return RG_C(length * ::cos(angle), length * ::sin(angle)); }
RG_GIVES(RG_C) times_i(RG_C z) { return RG_C(-z.imag_, z.real_); }
RG_GIVES(RG_C) exp(RG_C z) { return polar(::exp(z.real_), z.imag_); }
RG_GIVES(RG_C) log(RG_C z) { return RG_C(::log(abs(z)), arg(z)); }
RG_GIVES(RG_C) log10(RG_C z) { return log(z) * T(M_LOG10E); }
// Zero has no logarithm. These have the power's first two derivatives there, infinite ones included.
RG_GIVES(RG_C) power_of_zero(RG_C z, RG_C w) {
  if (w == T(1)) return z;
  if (w == T(2)) return z * z;
  T size = ::pow(z.real_ + z.imag_, w.real_);
  return RG_C(size, w.real_ > 0 ? size : T(0));
}
RG_GIVES(RG_C) pow(RG_C z, RG_C w) { return z == T(0) ? power_of_zero(z, w) : exp(w * log(z)); }
RG_GIVES(RG_C) pow(RG_C z, RG_REAL w) { return z == T(0) ? power_of_zero(z, RG_C(w)) : exp(w * log(z)); }
RG_GIVES(RG_C) pow(RG_REAL z, RG_C w) { return pow(RG_C(z), w); }
RG_GIVES(RG_C) sqrt(RG_C z) {
  if (z == T(0)) return RG_C(::sqrt(z.real_), z.imag_);
  T large = ::sqrt(abs(z) / 2 + (z.real_ < 0 ? -z.real_ : z.real_) / 2), small = z.imag_ / (2 * large);
  return z.real_ >= 0 ? RG_C(large, small) : ::signbit(z.imag_) ? RG_C(-small, -large) : RG_C(small, large);
}
RG_GIVES(RG_C) sinh(RG_C z) { return RG_C(::sinh(z.real_) * ::cos(z.imag_), ::cosh(z.real_) * ::sin(z.imag_)); }
RG_GIVES(RG_C) cosh(RG_C z) { return RG_C(::cosh(z.real_) * ::cos(z.imag_), ::sinh(z.real_) * ::sin(z.imag_)); }
// Not through tan(z.imag_), at whose poles this is smooth.
RG_GIVES(RG_C) tanh(RG_C z) {
  T real = ::tanh(z.real_), sech = 1 / ::cosh(z.real_), cosine = sech * ::cos(z.imag_);
  return RG_C(real, sech * ::sin(z.imag_) * cosine) / (real * real + cosine * cosine);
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
  RG_FUNCTION Z make_##Z(T real_, T imag_) { return {real_, imag_}; }                                             \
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
    return {q.real_, q.imag_};                                                                              \
  }
RG_C_INTERFACE(cuFloatComplex, float, f)
RG_C_INTERFACE(cuDoubleComplex, double, )
#undef RG_C_INTERFACE
typedef cuFloatComplex cuComplex;
RG_FUNCTION cuComplex make_cuComplex(float real_, float imag_) { return {real_, imag_}; }

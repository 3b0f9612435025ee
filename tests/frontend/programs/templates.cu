// Each CASE is a function of two doubles, which test_language.py compares with the C++ compiler's own reading.
#include <array>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>

template <int N, class T> __device__ T power(T v) {
  if constexpr (N == 0) return T(1);
  else return v * power<N - 1>(v);
}
template <bool Negate> __device__ double maybe(double v) { return Negate ? -v : v; }
template <class T> __device__ double describe(T v) { return v; }
template <> __device__ double describe<int>(int v) { return 100 * v; }
CASE(function_templates) { return power<3>(x) * maybe<true>(y) + maybe<false>(x) + describe(2) * describe(y); }

template <class T, int N> struct Vector {
  static constexpr int size = N;
  T v[N] = {};
  T bias = T(N);
  template <class U> __device__ auto dot(const Vector<U, N>& other) const {
    decltype(T() * U()) sum = bias;
    for (int i = 0; i < size; ++i) sum += v[i] * other.v[i];
    return sum;
  }
};
template <class T> struct Traits { static constexpr double factor = 1; };
template <class T> struct Traits<T*> { static constexpr double factor = 7; };
template <class T> constexpr T pi = T(3.14159);
CASE(class_templates) {
  Vector<double, 2> a{{x, y}}, b;
  Vector<int, 2> c{{2, 3}, 0};
  b.v[1] = x;
  return a.dot(b) * a.dot(c) + Traits<int*>::factor * pi<double> * x;
}
template <class... T> __device__ double product(T... v) { return (v * ...) + sizeof...(v); }
template <class F, class... T> __device__ double forwarded(F&& f, T&&... v) { return f(std::forward<T>(v)...); }
CASE(packs) { return product(x, y, 2) + forwarded([](double a, double b) { return a / b; }, x, y * y); }

namespace outer::inner { __device__ double twice(double v) { return 2 * v; } }
namespace { __device__ double twice(int v) { return 20 * v; } }
CASE(namespaces_and_overloads) {
  namespace alias = outer::inner;
  using alias::twice;
  return twice(x) * ::twice(1) * y;
}
CASE(captures) {
  double v[2] = {x, y};
  const int three = 3;
  auto by_value = [=](double t) { return t * x * v[1] * three; };
  auto by_reference = [&] { x *= y; };
  auto mixed = [&, y, square = x * x](auto t) mutable { return y += t, y * square + x; };
  by_reference(), v[1] = 0;
  double first = mixed(1);
  return by_value(y) + first * mixed(0.5) + y;
}
__device__ auto multiplier(double by) { return [by](double v) { return by * v; }; }
__device__ auto indirectly(double by) { return multiplier(by * by); }
CASE(nested_and_returned_lambdas) {
  auto outer = [&](double a) { return [&](double b) { return a * b * x; }(y); };
  return outer(y) + indirectly(x)(y);
}
struct Affine {
  double slope, shift;
  __device__ double operator()(double v) const { return [this, v] { return slope * v; }() + [*this] { return shift; }(); }
};
template <class F> __device__ double repeated(F f, double v) { return f(f(v)); }
CASE(functors) { return repeated(Affine{x, y}, y); }

__device__ double square(double v) { return v * v; }
__device__ double halve(double v) { return v / 2; }
template <double (*F)(double)> __device__ double through(double v) { return F(v); }
CASE(pointers_to_functions) {
  double (*chosen)(double) = x > y ? square : &halve;
  return repeated(square, x) + (*chosen)(y) * through<square>(y);
}
template <class T> __device__ std::enable_if_t<std::is_floating_point_v<T>, T> tiny() { return std::numeric_limits<T>::epsilon(); }
CASE(type_traits) {
  double lowest = -std::numeric_limits<double>::infinity();
  return x * tiny<float>() * 1e7 + (y > lowest) * y + std::is_same<decltype(x), double>::value;
}
CASE(standard_containers) {
  std::array<double, 3> v = {x, y, x * y};
  std::pair<double, int> pair(x, 2);
  auto [a, b] = std::make_tuple(y, x * x);
  double sum = 0;
  for (double item : v) sum += item * item;
  return sum * v[2] + pair.first * pair.second + a * b + v.size();
}
struct Halved {
  double value;
  template <class T = double> __device__ Halved(T whole = 3) : value(whole / 2) {}
};
CASE(arrays_made_by_a_constructor_template) {
  std::tuple<double, double> pairs[2];
  Halved halves[2][2];
  std::get<1>(pairs[1]) += x * y;
  return std::get<0>(pairs[0]) + std::get<1>(pairs[1]) * halves[1][1].value;
}
template <int... I> __device__ double weighted(const double* v, std::integer_sequence<int, I...>) { return ((v[I] * (I + 1)) + ...); }
CASE(index_sequences) {
  double v[3] = {x, y, x * y};
  return weighted(v, std::make_integer_sequence<int, 3>{});
}
template <int N> struct Base { double v; template <int M> __device__ double times() const { return v * N * M; } };
constexpr int two() { return 2; }
template <int N> struct Derived : Base<N> {
  __device__ Derived(double v) : Base<N>{v} {}
  template <int M> __device__ double plus() const { return this->v + M; }
  __device__ double both() const { return plus<3>() * Base<N>::template times<5>(); }
};
CASE(template_arguments_are_not_operands) {
  return Derived<two()>(x).both() + Derived<1>(y).Base<1>::times<4>() + decltype(y)() + __is_same(decltype(x), int);
}

// A lambda's captures are found wherever it was written.
constexpr auto tripled = [factor = 3.0](double x) { return factor * x; };
template <class... T> __device__ double squares(T... terms) { return ([terms] { return terms * terms; }() + ...); }
template <class T> struct Eager {
  T x;
  T square = [this] { return x * x; }();
  T cube;
  __device__ Eager(T x) : x(x), cube([x, y = square] { return x * y; }()) {}
};
CASE(lambdas_in_other_places) {
  auto outer = [x](auto a) { return [a, inner = [x] { return x; }](auto b) { return a * b * inner(); }; };
  return tripled(x) * squares(x, y) + Eager<double>(y).cube + outer(y)(2) + outer(3)(y);
}

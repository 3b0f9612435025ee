// Turns the type and the value of an expression into numbers, the same way under nvcc and under the stand-ins.
#pragma once
#include <cstddef>
#include <type_traits>

#define BOTH __host__ __device__ inline

namespace probe {

template <class T, class... Listed> struct Position { static constexpr int value = 1; };
template <class T, class First, class... Rest> struct Position<T, First, Rest...> {
  static constexpr int value = std::is_same_v<T, First> ? 0 : 1 + Position<T, Rest...>::value;
};

// The digits are: a class's size, its alignment (3), const and & (1), * (1), and the place in SCALARS (2).
template <class T, class = void> struct Code { static constexpr long value = Position<T, SCALARS>::value; };
template <class T> struct Code<T, std::enable_if_t<std::is_class_v<T>>> {
#ifdef CLASSES_ARE_OPAQUE
  static constexpr long value = 1001 * 10000;
#else
  static constexpr long value = (sizeof(T) * 1000 + alignof(T)) * 10000;
#endif
};
template <class T> struct Code<T*> { static constexpr long value = 100 + Position<std::remove_cv_t<T>, SCALARS>::value; };
template <class T> struct Type { static constexpr long value = Code<std::remove_cv_t<T>>::value; };
template <class T> struct Type<T&> { static constexpr long value = (std::is_const_v<T> ? 2000 : 1000) + Type<T>::value; };

template <int N> struct Rank : Rank<N - 1> {};
template <> struct Rank<0> {};

// Up to four numbers. A double does not hold all of a 64-bit integer, so an integer gives its low bits too.
template <class T> BOTH void put(double* out, const T& v, Rank<0>) { out[0] = float(v); }
template <class T> BOTH auto put(double* out, const T& v, Rank<1>) -> decltype(void(v.y)) { out[0] = v.x, out[1] = v.y; }
template <class T> BOTH auto put(double* out, const T& v, Rank<2>) -> decltype(void(v.z)) { put(out, v, Rank<1>()), out[2] = v.z; }
template <class T> BOTH auto put(double* out, const T& v, Rank<3>) -> decltype(void(v.w)) { put(out, v, Rank<2>()), out[3] = v.w; }
template <class T> BOTH auto put(double* out, const T& v, Rank<4>) -> decltype(void(v.imag())) { out[0] = v.real(), out[1] = v.imag(); }
template <class T> BOTH std::enable_if_t<std::is_floating_point_v<T>> put(double* out, T v, Rank<5>) { out[0] = v; }
template <class T> BOTH std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>> put(double* out, T v, Rank<5>) {
  out[0] = v, out[1] = unsigned(v);
}
template <class T> BOTH void record(double* out, const T& v) { put(out, v, Rank<5>()); }

template <class T> __host__ __device__ T any();

// An argument of type `T`, made from `x`.
template <class T> BOTH T make(double x, Rank<0>) { return T(std::is_integral_v<T> ? 10 * x : x); }
template <class T, class Part = decltype(T::y)> BOTH T make(double x, Rank<1>) { return T{Part(x), Part(1 - 2 * x)}; }
template <class T> BOTH T sample(double x) { return make<T>(x, Rank<1>()); }

}

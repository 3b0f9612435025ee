// `cuda::std::optional`. An empty one holds a default value, which nothing reads.
#pragma once
#pragma clang system_header
#include "rg_std.h"

namespace cuda::std {
struct nullopt_t { RG_FUNCTION constexpr explicit nullopt_t(int) {} };
constexpr nullopt_t nullopt{0};

template <class T> class optional {
 public:
  RG_FUNCTION constexpr optional() {}
  RG_FUNCTION constexpr optional(nullopt_t) {}
  template <class U = T, class = enable_if_t<is_convertible_v<U, T>>>
  RG_FUNCTION constexpr optional(U value) : held(value), engaged(true) {}

  RG_FUNCTION constexpr bool has_value() const { return engaged; }
  RG_FUNCTION constexpr explicit operator bool() const { return engaged; }
  RG_FUNCTION constexpr T& operator*() { return held; }
  RG_FUNCTION constexpr const T& operator*() const { return held; }
  RG_FUNCTION constexpr T* operator->() { return &held; }
  RG_FUNCTION constexpr const T* operator->() const { return &held; }
  RG_FUNCTION T& value() { return engaged ? held : (__trap(), held); }
  RG_FUNCTION const T& value() const { return engaged ? held : (__trap(), held); }
  template <class U> RG_FUNCTION constexpr T value_or(U other) const { return engaged ? held : static_cast<T>(other); }
  RG_FUNCTION void reset() { engaged = false; }

 private:
  T held{};
  bool engaged = false;
};
}

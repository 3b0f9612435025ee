// `cuda::std::span`.
#pragma once
#pragma clang system_header
#include "rg_std.h"

namespace cuda::std {
constexpr size_t dynamic_extent = size_t(-1);

template <class T, size_t N> struct __rg_span {
  T* data_ = nullptr;
  static constexpr size_t size_ = N;
};
template <class T> struct __rg_span<T, dynamic_extent> {
  T* data_ = nullptr;
  size_t size_ = 0;
};

template <class T, size_t N = dynamic_extent> class span : __rg_span<T, N> {
 public:
  using element_type = T;
  using value_type = remove_cv_t<T>;
  using size_type = size_t;
  static constexpr size_t extent = N;

  span() = default;
  template <class Count, class = enable_if_t<is_integral_v<Count>>> RG_FUNCTION constexpr span(T* first, Count count) {
    this->data_ = first;
    if constexpr (N == dynamic_extent) this->size_ = count;
  }
  RG_FUNCTION constexpr span(T* first, T* last) : span(first, last - first) {}
  template <size_t count> RG_FUNCTION constexpr span(T (&items)[count]) : span(+items, count) {}
  template <class Range, class Item = remove_pointer_t<decltype(declval<Range&>().data())>,
            class = enable_if_t<is_convertible_v<Item (*)[], T (*)[]> && !is_same_v<decay_t<Range>, span>>>
  RG_FUNCTION constexpr span(Range&& range) : span(range.data(), range.size()) {}

  RG_FUNCTION constexpr T* data() const { return this->data_; }
  RG_FUNCTION constexpr size_t size() const { return this->size_; }
  RG_FUNCTION constexpr size_t size_bytes() const { return size() * sizeof(T); }
  RG_FUNCTION constexpr bool empty() const { return !size(); }
  RG_FUNCTION constexpr T* begin() const { return data(); }
  RG_FUNCTION constexpr T* end() const { return data() + size(); }
  RG_FUNCTION constexpr T& operator[](size_t at) const { return data()[at]; }
  RG_FUNCTION constexpr T& front() const { return *data(); }
  RG_FUNCTION constexpr T& back() const { return data()[size() - 1]; }

  RG_FUNCTION constexpr span<T> first(size_t count) const { return {data(), count}; }
  RG_FUNCTION constexpr span<T> last(size_t count) const { return {end() - count, count}; }
  RG_FUNCTION constexpr span<T> subspan(size_t start, size_t count = dynamic_extent) const {
    return {data() + start, count == dynamic_extent ? size() - start : count};
  }
};

template <class T, size_t N> RG_FUNCTION span(T (&)[N]) -> span<T, N>;
template <class T, class Count> RG_FUNCTION span(T*, Count) -> span<T>;
}

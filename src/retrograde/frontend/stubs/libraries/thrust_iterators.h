// Thrust's iterators. Algorithms index them, after `raw` has made each device_ptr a plain pointer.
#pragma once
#pragma clang system_header
#include "../rg_containers.h"
#include "parallel.h"

namespace thrust {

template <class T> class device_ptr;

// The host reaches an element by a copy, and a kernel directly.
template <class T> class device_reference {
  using Value = std::remove_cv_t<T>;
  T* place_;

 public:
  RG_FUNCTION explicit device_reference(device_ptr<T> place) : place_(place.get()) {}
  device_reference(const device_reference&) = default;
  RG_FUNCTION device_ptr<T> operator&() const { return device_ptr<T>(place_); }
  __host__ operator Value() const { return __rg_parallel::fetch(place_); }
  __device__ operator Value() const { return *place_; }
  __host__ const device_reference& operator=(Value value) const { return __rg_copy(place_, &value, sizeof(T)), *this; }
  __device__ const device_reference& operator=(Value value) const { return *place_ = value, *this; }
#define RG_ON(side)                                                                                                   \
  side const device_reference& operator=(const device_reference& other) const { return *this = Value(other); }        \
  side const device_reference& operator+=(Value other) const { return *this = Value(Value(*this) + other); }          \
  side const device_reference& operator-=(Value other) const { return *this = Value(Value(*this) - other); }          \
  side const device_reference& operator*=(Value other) const { return *this = Value(Value(*this) * other); }          \
  side const device_reference& operator/=(Value other) const { return *this = Value(Value(*this) / other); }
  RG_ON(__host__) RG_ON(__device__)
#undef RG_ON
};

namespace detail {

// `Self` has `position`, which takes `+=` and `-`, and `operator[]`.
template <class Self> struct Stepping {
  using difference_type = ptrdiff_t;
  RG_FUNCTION Self& operator+=(ptrdiff_t n) { return static_cast<Self*>(this)->position += n, *static_cast<Self*>(this); }
  RG_FUNCTION Self& operator-=(ptrdiff_t n) { return *this += -n; }
  RG_FUNCTION Self& operator++() { return *this += 1; }
  RG_FUNCTION Self& operator--() { return *this += -1; }
  RG_FUNCTION Self operator++(int) { return (*this += 1) - 1; }
  RG_FUNCTION Self operator--(int) { return (*this += -1) + 1; }
  RG_FUNCTION decltype(auto) operator*() const { return (*static_cast<const Self*>(this))[0]; }
  friend RG_FUNCTION Self operator+(Self it, ptrdiff_t n) { return it += n; }
  friend RG_FUNCTION Self operator+(ptrdiff_t n, Self it) { return it += n; }
  friend RG_FUNCTION Self operator-(Self it, ptrdiff_t n) { return it += -n; }
  friend RG_FUNCTION ptrdiff_t operator-(const Self& a, const Self& b) { return a.position - b.position; }
#define RG_COMPARE(op) friend RG_FUNCTION bool operator op(const Self& a, const Self& b) { return a - b op 0; }
  RG_COMPARE(==) RG_COMPARE(!=) RG_COMPARE(<) RG_COMPARE(>) RG_COMPARE(<=) RG_COMPARE(>=)
#undef RG_COMPARE
};

// Where an argument's elements lie, as bits. One that computes them, or is no iterator, has neither.
constexpr int HOST = 1, DEVICE = 2;
template <class It, class = void> constexpr int place_of = std::is_pointer_v<It> && !std::is_function_v<std::remove_pointer_t<It>>;
template <class It> constexpr int place_of<It, std::void_t<decltype(It::__rg_place)>> = It::__rg_place;

template <class It> struct ValueOf { using type = typename It::value_type; };
template <class T> struct ValueOf<T*> { using type = std::remove_cv_t<T>; };
template <class It> using Value = typename ValueOf<It>::type;

template <class It> RG_FUNCTION It raw(It it) { return it; }
template <class T> RG_FUNCTION T* raw(device_ptr<T> it) { return it.get(); }
template <class It> using Raw = decltype(detail::raw(std::declval<It>()));

}

template <class T> class device_ptr : public detail::Stepping<device_ptr<T>> {
 public:
  using value_type = std::remove_cv_t<T>;
  static constexpr int __rg_place = detail::DEVICE;
  T* position = nullptr;

  device_ptr() = default;
  RG_FUNCTION device_ptr(decltype(nullptr)) {}
  RG_FUNCTION explicit device_ptr(T* pointer) : position(pointer) {}
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  RG_FUNCTION device_ptr(device_ptr<U> other) : position(other.get()) {}
  RG_FUNCTION T* get() const { return position; }
  RG_FUNCTION device_ptr base() const { return *this; }
  RG_FUNCTION device_reference<T> operator[](ptrdiff_t i) const { return device_reference<T>(device_ptr(position + i)); }
};

template <class T> RG_FUNCTION device_ptr<T> device_pointer_cast(T* pointer) { return device_ptr<T>(pointer); }
template <class T> RG_FUNCTION device_ptr<T> device_pointer_cast(device_ptr<T> pointer) { return pointer; }
template <class It> RG_FUNCTION auto raw_pointer_cast(It pointer) { return detail::raw(pointer); }
template <class It> RG_FUNCTION ptrdiff_t distance(It first, It last) { return last - first; }

#define RG_ITERATOR(place, ...)             \
  using value_type = __VA_ARGS__;           \
  static constexpr int __rg_place = place;  \
  ptrdiff_t position = 0;

template <class T> struct counting_iterator : detail::Stepping<counting_iterator<T>> {
  static_assert(std::is_integral_v<T>, "a counting_iterator must count in integers");
  RG_ITERATOR(0, T)
  RG_FUNCTION explicit counting_iterator(T start = 0) : position(start) {}
  RG_FUNCTION T operator[](ptrdiff_t i) const { return T(position + i); }
};

template <class T> struct constant_iterator : detail::Stepping<constant_iterator<T>> {
  RG_ITERATOR(0, T)
  T value;
  RG_FUNCTION constant_iterator(T value, ptrdiff_t position = 0) : position(position), value(value) {}
  RG_FUNCTION T operator[](ptrdiff_t) const { return value; }
};

template <class = void> struct discard_iterator : detail::Stepping<discard_iterator<>> {
  struct Ignored { template <class T> RG_FUNCTION void operator=(const T&) const {} };
  RG_ITERATOR(0, Ignored)
  RG_FUNCTION Ignored operator[](ptrdiff_t) const { return {}; }
};

#undef RG_ITERATOR

// Those that adapt another iterator have it as their position.

template <class F, class It> struct transform_iterator : detail::Stepping<transform_iterator<F, It>> {
  using value_type = std::decay_t<decltype(std::declval<F&>()(std::declval<detail::Value<It>&>()))>;
  static constexpr int __rg_place = detail::place_of<It>;
  detail::Raw<It> position;
  mutable F function;
  RG_FUNCTION transform_iterator(It source, F function) : position(detail::raw(source)), function(function) {}
  RG_FUNCTION value_type operator[](ptrdiff_t i) const { return function(position[i]); }
};

template <class It, class Map> struct permutation_iterator : detail::Stepping<permutation_iterator<It, Map>> {
  using value_type = detail::Value<It>;
  static constexpr int __rg_place = detail::place_of<It> | detail::place_of<Map>;
  detail::Raw<Map> position;
  detail::Raw<It> elements;
  RG_FUNCTION permutation_iterator(It elements, Map map) : position(detail::raw(map)), elements(detail::raw(elements)) {}
  RG_FUNCTION decltype(auto) operator[](ptrdiff_t i) const { return elements[position[i]]; }
};

namespace detail {

template <class It> struct Backwards {
  It end;
  RG_FUNCTION void operator+=(ptrdiff_t n) { end += -n; }
  RG_FUNCTION ptrdiff_t operator-(const Backwards& other) const { return other.end - end; }
};

template <class... Its> struct Abreast {
  tuple<Its...> all;
  template <size_t... at> RG_FUNCTION void step(ptrdiff_t n, std::index_sequence<at...>) { ((get<at>(all) += n), ...); }
  template <size_t... at> RG_FUNCTION auto elements(ptrdiff_t i, std::index_sequence<at...>) const {
    return tuple<decltype(get<at>(all)[i])...>(get<at>(all)[i]...);
  }
  RG_FUNCTION void operator+=(ptrdiff_t n) { step(n, std::index_sequence_for<Its...>()); }
  RG_FUNCTION ptrdiff_t operator-(const Abreast& other) const { return get<0>(all) - get<0>(other.all); }
};

template <class... Its, size_t... at> RG_FUNCTION Abreast<Raw<Its>...> abreast(tuple<Its...> all, std::index_sequence<at...>) {
  return {tuple<Raw<Its>...>(detail::raw(get<at>(all))...)};
}

}

template <class It> struct reverse_iterator : detail::Stepping<reverse_iterator<It>> {
  using value_type = detail::Value<It>;
  static constexpr int __rg_place = detail::place_of<It>;
  detail::Backwards<detail::Raw<It>> position;
  RG_FUNCTION explicit reverse_iterator(It end) : position{detail::raw(end)} {}
  RG_FUNCTION decltype(auto) operator[](ptrdiff_t i) const { return position.end[-1 - i]; }
};

template <class Tuple> struct zip_iterator;
template <class... Its> struct zip_iterator<tuple<Its...>> : detail::Stepping<zip_iterator<tuple<Its...>>> {
  using value_type = tuple<detail::Value<Its>...>;
  static constexpr int __rg_place = (detail::place_of<Its> | ...);
  detail::Abreast<detail::Raw<Its>...> position;
  RG_FUNCTION zip_iterator(tuple<Its...> all) : position(detail::abreast(all, std::index_sequence_for<Its...>())) {}
  RG_FUNCTION auto operator[](ptrdiff_t i) const { return position.elements(i, std::index_sequence_for<Its...>()); }
};

template <class T> RG_FUNCTION auto make_counting_iterator(T start) { return counting_iterator<T>(start); }
template <class T> RG_FUNCTION auto make_constant_iterator(T value, ptrdiff_t at = 0) { return constant_iterator<T>(value, at); }
RG_FUNCTION auto make_discard_iterator() { return discard_iterator<>(); }
template <class It, class F> RG_FUNCTION auto make_transform_iterator(It it, F f) { return transform_iterator<F, It>(it, f); }
template <class It, class Map> RG_FUNCTION auto make_permutation_iterator(It it, Map map) { return permutation_iterator<It, Map>(it, map); }
template <class It> RG_FUNCTION auto make_reverse_iterator(It end) { return reverse_iterator<It>(end); }
template <class... Its> RG_FUNCTION auto make_zip_iterator(tuple<Its...> all) { return zip_iterator<tuple<Its...>>(all); }
template <class... Its> RG_FUNCTION auto make_zip_iterator(Its... all) { return zip_iterator<tuple<Its...>>(tuple<Its...>(all...)); }

}

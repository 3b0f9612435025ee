// What host code most often takes from the C++ library. The rest is only named, so that clang finds its way past it.
#pragma once
#pragma clang system_header

#pragma clang force_cuda_host_device begin
#include <initializer_list>
#ifdef RG_NAMES_ALGORITHMS  // these would double the time to parse any other file
#include <__algorithm/max_element.h>
#include <__algorithm/min_element.h>
#include <__algorithm/transform.h>
#include <__memory/unique_ptr.h>
#include <__numeric/accumulate.h>
#include <__numeric/inner_product.h>
#include <__numeric/iota.h>
#endif
#pragma clang force_cuda_host_device end
#include "rg_messages.h"

namespace std {
template <class Key, class T> class map;
template <class Key, class T> class unordered_map;
template <class Signature> class function;

// libc++'s <array> expects these of the headers that this one hides.
[[noreturn]] inline void __throw_out_of_range(const char*) { __rg_fail("this index is out of range"); }
int __constexpr_wmemcmp(const wchar_t*, const wchar_t*, size_t);

// The front end lowers these: the first makes `value` at `place`, with no copy, and the second runs a destructor.
template <class T> void __rg_construct(T* place, __remove_cv(T) value);
template <class T> void __rg_destroy(T* place);
template <class T> T&& __rg_move(T& item) { return static_cast<T&&>(item); }

template <class T> RG_FUNCTION constexpr T min(initializer_list<T> items) {
  T least = *items.begin();
  for (size_t i = 1; i < items.size(); ++i) least = std::min(least, items.begin()[i]);
  return least;
}
template <class T> RG_FUNCTION constexpr T max(initializer_list<T> items) {
  T greatest = *items.begin();
  for (size_t i = 1; i < items.size(); ++i) greatest = std::max(greatest, items.begin()[i]);
  return greatest;
}

// It constructs, assigns, moves and destroys its elements, and grows, as that of GCC's library does.
template <class T, class Allocator = void> class vector {
 public:
  struct allocator_type {};
  using value_type = T;
  using size_type = size_t;
  using iterator = T*;
  using const_iterator = const T*;

  vector() {}
  explicit vector(size_t count) { resize(count); }
  vector(size_t count, const T& value) { reserve(count), append_copies(count, value); }
  template <class U> vector(U* first, U* last) { reserve(last - first), append(first, last); }
  vector(initializer_list<T> items) { reserve(items.size()), append(items.begin(), items.end()); }
  vector(const vector& other) { reserve(other.size_), append(other.begin(), other.end()); }
  vector(vector&& other) noexcept { swap(other); }
  ~vector() { clear(), free(items_); }

  vector& operator=(const vector& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }
  vector& operator=(vector&& other) noexcept { return clear(), shrink_to_fit(), swap(other), *this; }
  template <class U> void assign(U* first, U* last) {
    const size_t count = last - first;
    if (count > capacity_ || is_bytes) clear(), reserve(count);
    truncate(count);
    for (size_t i = 0; i < size_; ++i) items_[i] = first[i];
    append(first + size_, last);
  }
  void assign(size_t count, const T& value) {
    if (count > capacity_) {
      vector fresh(count, value);
      return swap(fresh);
    }
    for (size_t i = 0; i < size_ && i < count; ++i) items_[i] = value;
    append_copies(count, value), truncate(count);
  }

  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  bool empty() const { return !size_; }
#define RG_BOTH(result, signature, ...) result signature { return __VA_ARGS__; } const result signature const { return __VA_ARGS__; }
  RG_BOTH(T*, data(), items_) RG_BOTH(T*, begin(), items_) RG_BOTH(T*, end(), items_ + size_)
  RG_BOTH(T&, operator[](size_t i), items_[i]) RG_BOTH(T&, at(size_t i), items_[checked(i)])
  RG_BOTH(T&, front(), items_[0]) RG_BOTH(T&, back(), items_[size_ - 1])
#undef RG_BOTH

  void reserve(size_t count) {
    if (count > capacity_) move_to((T*)malloc(count * sizeof(T)), count);
  }
  void resize(size_t count) {
    if (count > capacity_) reserve(std::max(count, 2 * size_));
    if constexpr (__is_trivial(T)) {
      if (count > size_) __rg_fill(items_ + size_, 0, (count - size_) * sizeof(T)), size_ = count;
    } else {
      for (; size_ < count; ++size_) __rg_construct(items_ + size_, T());
    }
    truncate(count);
  }
  void resize(size_t count, const T& value) {
    if (count <= size_) return truncate(count);
    if (count <= capacity_) {
      const T kept = value;
      return append_copies(count, kept);
    }
    const size_t capacity = std::max(count, 2 * size_);
    T* const larger = (T*)malloc(capacity * sizeof(T));
    for (size_t i = size_; i < count; ++i) __rg_construct(larger + i, value);
    move_to(larger, capacity), size_ = count;
  }
  // The new element comes first, as its arguments may lie in the memory that is given up.
  template <class... Arguments> T& emplace_back(Arguments&&... arguments) {
    const size_t capacity = size_ < capacity_ ? +capacity_ : size_ ? 2 * size_ : 1;
    T* const items = size_ < capacity_ ? +items_ : (T*)malloc(capacity * sizeof(T));
    __rg_construct(items + size_, T(static_cast<Arguments&&>(arguments)...));
    if (size_ == capacity_) move_to(items, capacity);
    return items_[size_++];
  }
  void push_back(const T& value) { emplace_back(value); }
  void push_back(T&& value) { emplace_back(__rg_move(value)); }
  void pop_back() { truncate(size_ - 1); }
  void clear() { truncate(0); }
  void shrink_to_fit() {
    if (size_ < capacity_) move_to(size_ ? (T*)malloc(size_ * sizeof(T)) : nullptr, size_);
  }
  void swap(vector& other) {
    T* const items = items_;
    const size_t size = size_, capacity = capacity_;
    items_ = other.items_, size_ = other.size_, capacity_ = other.capacity_;
    other.items_ = items, other.size_ = size, other.capacity_ = capacity;
  }

 private:
  static constexpr bool is_bytes = __is_trivially_copyable(T);

  template <class U> void append(U* first, U* last) {
    if constexpr (is_bytes && __is_same(const U, const T)) {
      __rg_copy(items_ + size_, first, (last - first) * sizeof(T)), size_ += last - first;
    } else {
      for (; first != last; ++first) __rg_construct(items_ + size_++, T(*first));
    }
  }
  void append_copies(size_t size, const T& value) {
    for (; size_ < size; ++size_) __rg_construct(items_ + size_, value);
  }
  void truncate(size_t size) {
    if constexpr (!__is_trivially_destructible(T)) for (size_t i = size; i < size_; ++i) __rg_destroy(items_ + i);
    if (size < size_) size_ = size;
  }
  void move_to(T* items, size_t capacity) {
    if constexpr (is_bytes) {
      __rg_copy(items, items_, size_ * sizeof(T));
    } else {
      for (size_t i = 0; i < size_; ++i) {
        if constexpr (__is_nothrow_constructible(T, T&&) || !__is_constructible(T, const T&)) __rg_construct(items + i, __rg_move(items_[i]));
        else __rg_construct(items + i, static_cast<const T&>(items_[i]));
        __rg_destroy(items_ + i);
      }
    }
    free(items_), items_ = items, capacity_ = capacity;
  }
  size_t checked(size_t i) const {
    if (i >= size_) __rg_fail("this index is past the end of the vector");
    return i;
  }

  T* items_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

// It has no `use_count`, as a temporary one keeps its share until the run ends.
inline namespace _LIBCPP_ABI_NAMESPACE {  // where libc++ declares it
template <class T> class shared_ptr {
 public:
  shared_ptr(nullptr_t = nullptr) {}
  explicit shared_ptr(T* object) : object_(object), owners_(new long(1)) {}
  shared_ptr(const shared_ptr& other) : object_(other.object_), owners_(other.owners_) { if (owners_) ++*owners_; }
  shared_ptr(shared_ptr&& other) noexcept { swap(other); }
  ~shared_ptr() { if (owners_ && !--*owners_) delete object_, delete owners_; }
  shared_ptr& operator=(const shared_ptr& other) {
    shared_ptr old(other);
    return swap(old), *this;
  }
  shared_ptr& operator=(shared_ptr&& other) noexcept {
    shared_ptr old(__rg_move(other));
    return swap(old), *this;
  }

  T* get() const { return object_; }
  T& operator*() const { return *object_; }
  T* operator->() const { return object_; }
  explicit operator bool() const { return object_; }
  void reset() {
    shared_ptr old;
    swap(old);
  }
  void swap(shared_ptr& other) {
    T* const object = object_;
    long* const owners = owners_;
    object_ = other.object_, owners_ = other.owners_, other.object_ = object, other.owners_ = owners;
  }

 private:
  T* object_ = nullptr;
  long* owners_ = nullptr;
};
}
template <class T, class... Arguments> shared_ptr<T> make_shared(Arguments&&... arguments) {
  return shared_ptr<T>(new T(static_cast<Arguments&&>(arguments)...));
}

template <class T, class U> void fill(T* first, T* last, const U& value) { for (; first != last; ++first) *first = value; }
template <class T, class N, class U> T* fill_n(T* first, N count, const U& value) { return fill(first, first + count, value), first + count; }
template <class T, class U> U* copy(T* first, T* last, U* out) {
  for (; first != last; ++first) *out++ = *first;
  return out;
}
template <class T, class N, class U> U* copy_n(T* first, N count, U* out) { return copy(first, first + count, out); }
template <class T> void reverse(T* first, T* last) {
  for (; last - first > 1; ++first) {
    T kept = __rg_move(*first);
    *first = __rg_move(*--last), *last = __rg_move(kept);
  }
}
}

// What host code most often takes from the C++ library. The rest is only named, so that clang finds its way past it.
#pragma once
#pragma clang system_header

#pragma clang force_cuda_host_device begin
#include <initializer_list>
#pragma clang force_cuda_host_device end
#include "rg_messages.h"

namespace std {
template <class Key, class T> class map;
template <class Key, class T> class unordered_map;
template <class Signature> class function;
template <class T> class shared_ptr;

// libc++'s <array> expects these of the headers that this one hides.
[[noreturn]] void __throw_out_of_range(const char*);
int __constexpr_wmemcmp(const wchar_t*, const wchar_t*, size_t);

// The elements are made by assignment to zeroed memory, and are not destroyed: a run frees what is left when it ends.
template <class T, class Allocator = void> class vector {
 public:
  using value_type = T;
  using size_type = size_t;
  using iterator = T*;
  using const_iterator = const T*;

  vector() {}
  explicit vector(size_t count) { resize(count); }
  vector(size_t count, const T& value) { resize(count, value); }
  template <class U> vector(U* first, U* last) { assign(first, last); }
  vector(initializer_list<T> items) { assign(items.begin(), items.end()); }
  vector(const vector& other) { assign(other.begin(), other.end()); }
  vector(vector&& other) { swap(other); }
  ~vector() { free(items_); }

  vector& operator=(const vector& other) { return assign(other.begin(), other.end()), *this; }
  vector& operator=(vector&& other) { return clear(), shrink_to_fit(), swap(other), *this; }
  template <class U> void assign(U* first, U* last) {
    reserve(last - first), size_ = last - first;
    if constexpr (__is_same(const U, const T) && __is_trivially_copyable(T)) __rg_copy(items_, first, size_ * sizeof(T));
    else for (size_t i = 0; i < size_; ++i) items_[i] = first[i];
  }
  void assign(size_t count, const T& value) { clear(), resize(count, value); }

  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  bool empty() const { return !size_; }
#define RG_BOTH(result, signature, ...) result signature { return __VA_ARGS__; } const result signature const { return __VA_ARGS__; }
  RG_BOTH(T*, data(), items_) RG_BOTH(T*, begin(), items_) RG_BOTH(T*, end(), items_ + size_)
  RG_BOTH(T&, operator[](size_t i), items_[i]) RG_BOTH(T&, at(size_t i), items_[checked(i)])
  RG_BOTH(T&, front(), items_[0]) RG_BOTH(T&, back(), items_[size_ - 1])
#undef RG_BOTH

  void reserve(size_t count) {
    if (count <= capacity_) return;
    T* larger = (T*)malloc(count * sizeof(T));
    __rg_copy(larger, items_, size_ * sizeof(T)), free(items_);
    items_ = larger, capacity_ = count;
  }
  void resize(size_t count) {
    if constexpr (!__is_trivial(T)) return resize(count, T());
    reserve(count);
    if (count > size_) __rg_fill(items_ + size_, 0, (count - size_) * sizeof(T));
    size_ = count;
  }
  void resize(size_t count, const T& value) {
    const T kept = value;  // it may lie in the memory that is given up
    for (reserve(count); size_ < count; ++size_) items_[size_] = kept;
    size_ = count;
  }
  void push_back(const T& value) {
    const T kept = value;
    if (size_ == capacity_) reserve(2 * size_ + 4);
    items_[size_++] = kept;
  }
  template <class... Arguments> void emplace_back(Arguments... arguments) { push_back(T(arguments...)); }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }
  void shrink_to_fit() {
    if (!size_) free(items_), items_ = nullptr, capacity_ = 0;
  }
  void swap(vector& other) {
    T* const items = items_;
    const size_t size = size_, capacity = capacity_;
    items_ = other.items_, size_ = other.size_, capacity_ = other.capacity_;
    other.items_ = items, other.size_ = size, other.capacity_ = capacity;
  }

 private:
  size_t checked(size_t i) const {
    if (i >= size_) __rg_fail("this index is past the end of the vector");
    return i;
  }

  T* items_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
};

template <class T> class unique_ptr;
template <class T> class unique_ptr<T[]> {
 public:
  explicit unique_ptr(T* items = nullptr) : items_(items) {}
  unique_ptr(unique_ptr&& other) : items_(other.release()) {}
  ~unique_ptr() { free(items_); }
  unique_ptr& operator=(unique_ptr&& other) { return reset(other.release()), *this; }
  T* get() const { return items_; }
  T& operator[](size_t i) const { return items_[i]; }
  void reset(T* items = nullptr) { free(items_), items_ = items; }
  T* release() {
    T* const items = items_;
    return items_ = nullptr, items;
  }

 private:
  T* items_;
};
template <class Array> unique_ptr<Array> make_unique(size_t count) { return unique_ptr<Array>(new __remove_extent(Array)[count]()); }

template <class T, class U> void fill(T* first, T* last, const U& value) { for (; first != last; ++first) *first = value; }
template <class T, class N, class U> T* fill_n(T* first, N count, const U& value) { return fill(first, first + count, value), first + count; }
template <class T, class U> void iota(T* first, T* last, U value) { for (; first != last; ++first) *first = value++; }
template <class T, class U, class Op> U* transform(T* first, T* last, U* out, Op op) {
  for (; first != last; ++first) *out++ = op(*first);
  return out;
}
template <class T, class U> U* copy(T* first, T* last, U* out) { return transform(first, last, out, [](const T& item) { return item; }); }
template <class T, class N, class U> U* copy_n(T* first, N count, U* out) { return copy(first, first + count, out); }
template <class T, class Sum, class Op> Sum accumulate(T* first, T* last, Sum sum, Op op) {
  for (; first != last; ++first) sum = op(sum, *first);
  return sum;
}
template <class T, class Sum> Sum accumulate(T* first, T* last, Sum sum) {
  return accumulate(first, last, sum, [](const Sum& a, const T& b) { return a + b; });
}
template <class T, class U, class Sum> Sum inner_product(T* first, T* last, U* other, Sum sum) {
  for (; first != last; ++first) sum = sum + *first * *other++;
  return sum;
}
template <class T> void reverse(T* first, T* last) {
  for (; last - first > 1; ++first) {
    const T kept = *--last;
    *last = *first, *first = kept;
  }
}
template <class T> T* max_element(T* first, T* last) {
  T* best = first;
  for (; first != last; ++first) best = *best < *first ? first : best;
  return best;
}
template <class T> T* min_element(T* first, T* last) {
  T* best = first;
  for (; first != last; ++first) best = *first < *best ? first : best;
  return best;
}
}

// Thrust's two vectors, and with them the rest of it.
#pragma once
#pragma clang system_header
#include "../rg_host.h"
#include "thrust_algorithms.h"

namespace thrust {

template <class T, class Allocator = void> class device_vector {
  static_assert(__is_trivially_destructible(T), "the elements of a device_vector may not have a destructor");
  template <class It> using IsIterator = std::enable_if_t<!std::is_arithmetic_v<It>>;

 public:
  using value_type = T;
  using size_type = size_t;
  using iterator = device_ptr<T>;
  using const_iterator = device_ptr<const T>;
  using pointer = iterator;
  using reference = device_reference<T>;

  device_vector() {}
  explicit device_vector(size_t count) { resize(count); }
  device_vector(size_t count, const T& value) { assign(count, value); }
  template <class It, class = IsIterator<It>> device_vector(It first, It last) { assign(first, last); }
  device_vector(std::initializer_list<T> items) { assign(items.begin(), items.end()); }
  device_vector(const device_vector& other) { *this = other; }
  device_vector(device_vector&& other) noexcept { swap(other); }
  template <class U> device_vector(const device_vector<U>& other) { assign(other.begin(), other.end()); }
  template <class U> device_vector(const std::vector<U>& other) { assign(other.begin(), other.end()); }
  ~device_vector() { release(); }

  device_vector& operator=(const device_vector& other) {
    if (this != &other) assign(other.begin(), other.end());
    return *this;
  }
  device_vector& operator=(device_vector&& other) noexcept { return release(), swap(other), *this; }
  template <class U> device_vector& operator=(const std::vector<U>& other) { return assign(other.begin(), other.end()), *this; }
  template <class It, class = IsIterator<It>> void assign(It first, It last) {
    clear(), reserve(last - first), size_ = last - first;
    detail::copy<true>(first, last, begin());
  }
  void assign(size_t count, const T& value) { clear(), resize(count, value); }

  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }
  bool empty() const { return !size_; }
#define RG_BOTH(signature, Result, ...)                        \
  Result<T> signature { return Result<T>(__VA_ARGS__); }       \
  Result<const T> signature const { return Result<const T>(__VA_ARGS__); }
  RG_BOTH(data(), device_ptr, items_) RG_BOTH(begin(), device_ptr, items_) RG_BOTH(end(), device_ptr, items_ + size_)
  RG_BOTH(operator[](size_t i), device_reference, begin() + i)
  RG_BOTH(front(), device_reference, begin()) RG_BOTH(back(), device_reference, end() - 1)
#undef RG_BOTH
  const_iterator cbegin() const { return begin(); }
  const_iterator cend() const { return end(); }
  auto rbegin() { return make_reverse_iterator(end()); }
  auto rend() { return make_reverse_iterator(begin()); }
  auto rbegin() const { return make_reverse_iterator(end()); }
  auto rend() const { return make_reverse_iterator(begin()); }

  void reserve(size_t count) {
    if (count <= capacity_) return;
    T* const larger = (T*)__rg_allocate_on_device(count * sizeof(T));
    const size_t size = size_;
    if (size) __rg_copy(larger, items_, size * sizeof(T));
    release(), items_ = larger, size_ = size, capacity_ = count;
  }
  void resize(size_t count) {
    if constexpr (__is_trivially_constructible(T)) {
      if (const size_t size = grow(count); count > size) __rg_fill(items_ + size, 0, (count - size) * sizeof(T));
    } else {
      resize(count, T());
    }
  }
  void resize(size_t count, const T& value) {
    if (const size_t size = grow(count); count > size) detail::fill<true>(begin() + size, end(), value);
  }
  void push_back(const T& value) { grow(size_ + 1), back() = value; }
  void pop_back() { --size_; }
  void clear() { size_ = 0; }
  void shrink_to_fit() {}
  void swap(device_vector& other) {
    const size_t size = size_, capacity = capacity_;
    const bool is_borrowed = is_borrowed_;
    size_ = other.size_, capacity_ = other.capacity_, is_borrowed_ = other.is_borrowed_;
    other.size_ = size, other.capacity_ = capacity, other.is_borrowed_ = is_borrowed;
    __rg_parallel::exchange(items_, other.items_);
  }
  friend void swap(device_vector& a, device_vector& b) { a.swap(b); }

  // For vector_parameters.h: it works in the caller's own memory, and never frees that.
  friend void __rg_borrow(device_vector& vector, const T* items, size_t count) {
    __rg_on_device(items);
    vector.items_ = const_cast<T*>(items), vector.size_ = vector.capacity_ = count, vector.is_borrowed_ = true;
  }
  friend const T* __rg_items(const device_vector& vector) { return vector.items_; }

 private:
  // Gives the size before.
  size_t grow(size_t count) {
    const size_t size = size_;
    if (count > capacity_) reserve(std::max(count, 2 * size));
    return size_ = count, size;
  }
  void release() {
    if (!is_borrowed_) free(items_);
    items_ = nullptr, size_ = capacity_ = 0, is_borrowed_ = false;
  }

  T* items_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
  bool is_borrowed_ = false;
};

template <class T, class Allocator = void> class host_vector : public std::vector<T> {
 public:
  using std::vector<T>::vector;
  host_vector() {}
  template <class U> host_vector(const std::vector<U>& other) : std::vector<T>(other.begin(), other.end()) {}
  template <class U> host_vector(device_ptr<U> first, device_ptr<U> last) : std::vector<T>(last - first) {
    detail::copy<true>(first, last, this->data());
  }
  template <class U> host_vector(const device_vector<U>& other) : host_vector(other.begin(), other.end()) {}
  const T* cbegin() const { return this->begin(); }
  const T* cend() const { return this->end(); }
};

template <class T> device_ptr<T> device_malloc(size_t count) { return device_ptr<T>((T*)__rg_allocate_on_device(count * sizeof(T))); }
template <class T> void device_free(device_ptr<T> pointer) { free((void*)pointer.get()); }

}

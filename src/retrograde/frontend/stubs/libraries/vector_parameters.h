// How a caller's array becomes a vector that a function takes: see lower/vector_parameters.py. It follows the user's
// text, whose macros may be anything.
#pragma once
#pragma clang system_header

template <class __rg_T> struct RG_LAYOUT(accessor) __rg_elements {
  __rg_T* data_;
  long sizes_[1], strides_[1];
};

// A vector on the host is a copy. A device_vector has these two as friends.
template <class __rg_T> void __rg_borrow(std::vector<__rg_T>& __rg_own, const __rg_T* __rg_from, size_t __rg_count) {
  __rg_own.assign(__rg_from, __rg_from + __rg_count);
}
template <class __rg_T> const __rg_T* __rg_items(const std::vector<__rg_T>& __rg_own) { return __rg_own.data(); }

template <class __rg_V, class __rg_T> void __rg_lend(__rg_V& __rg_own, __rg_elements<__rg_T> __rg_given) {
  if (__rg_given.strides_[0] != 1 && __rg_given.sizes_[0] > 1) __rg_fail("an array that is passed as a vector must be contiguous");
  __rg_borrow(__rg_own, (const __rg_T*)__rg_given.data_, __rg_given.sizes_[0]);
}

// After a swap, a vector may hold another parameter's memory, which is about to be overwritten.
template <class __rg_V, class __rg_T> void __rg_detach(__rg_V& __rg_own, __rg_elements<__rg_T> __rg_given) {
  if (__rg_own.size() != __rg_given.sizes_[0]) __rg_fail("the function changes the size of a vector that is its parameter");
  if (__rg_items(__rg_own) == __rg_given.data_) return;
  __rg_V __rg_copied(__rg_own);
  __rg_own.swap(__rg_copied);
}

template <class __rg_V, class __rg_T> void __rg_give_back(__rg_V& __rg_own, __rg_elements<__rg_T> __rg_given) {
  if (__rg_items(__rg_own) != __rg_given.data_ && __rg_given.sizes_[0])
    __rg_copy(__rg_given.data_, __rg_items(__rg_own), __rg_given.sizes_[0] * sizeof(__rg_T));
}

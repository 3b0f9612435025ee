// The names that host code takes from the C++ library, so that clang finds its way through that code.
#pragma once
#pragma clang system_header

namespace std {
template <class T, class Allocator = void> class vector;
template <class Key, class T> class map;
template <class Key, class T> class unordered_map;
template <class Signature> class function;
template <class T> class unique_ptr;
template <class T> class shared_ptr;
class string;

// libc++'s <array> expects these of the headers that this one hides.
[[noreturn]] void __throw_out_of_range(const char*);
int __constexpr_wmemcmp(const wchar_t*, const wchar_t*, size_t);
}

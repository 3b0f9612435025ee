// The part of the C library that can be run. The front end lowers the host's own functions by their names.
#pragma once
#include <float.h>
#include <limits.h>
#include <stddef.h>

#ifndef RG_INT64
#define RG_INT64 long
#endif
typedef RG_INT64 int64_t;
typedef unsigned RG_INT64 uint64_t;
typedef signed char int8_t, int_least8_t, int_fast8_t;
typedef short int16_t, int_least16_t;
typedef int int32_t, int_least32_t;
typedef long int_least64_t, int_fast16_t, int_fast32_t, int_fast64_t, intptr_t, intmax_t, ssize_t, clock_t;
typedef unsigned char uint8_t, uint_least8_t, uint_fast8_t;
typedef unsigned short uint16_t, uint_least16_t, ushort;
typedef unsigned uint32_t, uint_least32_t, uint;
typedef unsigned long uint_least64_t, uint_fast16_t, uint_fast32_t, uint_fast64_t, uintptr_t, uintmax_t, ulong;

#define INT8_MAX 127
#define INT16_MAX 32767
#define INT32_MAX 2147483647
#define INT64_MAX 9223372036854775807L
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 255
#define UINT16_MAX 65535
#define UINT32_MAX 4294967295U
#define UINT64_MAX 18446744073709551615UL
#define SIZE_MAX UINT64_MAX
#define INT32_C(n) n
#define UINT32_C(n) n##U
#define INT64_C(n) n##L
#define UINT64_C(n) n##UL
#define CLOCKS_PER_SEC 1000000L
#define RAND_MAX 2147483647
#define EXIT_SUCCESS 0
#define EXIT_FAILURE 1

extern "C" {
RG_INTRINSIC int printf(const char*, ...);
RG_INTRINSIC void* memcpy(void*, const void*, size_t);
RG_INTRINSIC void* memset(void*, int, size_t);
RG_INTRINSIC clock_t clock();
RG_INTRINSIC long long clock64();
RG_INTRINSIC void __trap();
RG_REFUSED("a gradient cannot follow memory from the heap; pass a scratch array") void* malloc(size_t);
RG_REFUSED("a gradient cannot follow memory from the heap; pass a scratch array") void free(void*);
void* calloc(size_t, size_t);
size_t __rg_size_of(void*);
void* memmove(void*, const void*, size_t);
void exit(int), abort();
typedef long time_t;
time_t time(decltype(nullptr));
int rand();
void srand(unsigned);
typedef const char FILE;
int fprintf(FILE*, const char*, ...);
}

extern "C" inline void* realloc(void* old, size_t bytes) {
  void* const moved = malloc(bytes);
  if (old) memmove(moved, old, __rg_size_of(old) < bytes ? __rg_size_of(old) : bytes), free(old);
  return moved;
}

#define stdout ((FILE*)0)
#define stderr "stderr"
inline int fflush(FILE*) { return 0; }  // a run flushes when it ends
inline int puts(const char* text) { return fprintf(stdout, "%s\n", text); }
inline void perror(const char* text) { fprintf(stderr, "%s\n", text); }
inline int fputs(const char* text, FILE* stream) { return fprintf(stream, "%s", text); }

#ifdef NDEBUG
#define assert(...) ((void)0)
#else
#define assert(...)           \
  ((__VA_ARGS__) ? (void)0    \
                 : (::printf("%s:%d: assertion failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__), ::__trap()))
#endif

namespace std {
using ::int16_t, ::int32_t, ::int64_t, ::int8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::uint8_t;
using ::intmax_t, ::intptr_t, ::ptrdiff_t, ::size_t, ::uintmax_t, ::uintptr_t;
using ::abort, ::calloc, ::exit, ::free, ::malloc, ::memcpy, ::memmove, ::memset, ::rand, ::realloc, ::srand, ::time;
using ::fflush, ::fprintf, ::fputs, ::printf, ::puts;
using nullptr_t = decltype(nullptr);
}

// The host's math on `long double`, which is a double here as it is in device code.
#pragma once
#pragma clang system_header

#define RG_STANDARD_1(name, ...) \
  inline long double name##l(long double x) { return name(double(x)); } \
  namespace std { using ::name##l; }
#define RG_STANDARD_2(name, ...) \
  inline long double name##l(long double x, long double y) { return name(double(x), double(y)); } \
  namespace std { using ::name##l; }
#define RG_POSIX_1(...)
#define RG_CUDA_1(...)
#define RG_CUDA_2(...)
#include "../../csrc/math_table.h"

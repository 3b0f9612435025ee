// Each CASE is a function of two doubles, which test_language.py compares with the C++ compiler's own reading.
#include <initializer_list>

#define FOREVER for (;;)
#define UNTIL(done) for (; !(done);)
#define TWICE(statement) do { statement; statement; } while (0)

CASE(each_missing_clause) {
  int i = 0;
  for (i = 1;;) { x *= y; if (++i > 2) break; }
  for (; i < 5;) x += y * i++;
  for (;; ++i) { if (i > 6) break; x *= 0.9; }
  for (i = 0; i < 2;) x += ++i;
  for (i = 0;; i++) if (i == 2) break; else y *= x;
  for (/* ; */; i < 4; i++) y += x;
  return x + y;
}
CASE(loops_in_macros) {
  int i = 0;
  FOREVER { x *= y; if (++i == 3) break; }
  UNTIL(i-- == 0) TWICE(y += x);
  return y;
}
CASE(continue_runs_the_step) {
  for (int i = 0; i < 6; ++i) {
    if (i % 2) continue;
    for (int j = 0; j < 9; ++j) {
      if (j > i) break;
      x += 0.1 * x * y;
    }
  }
  return x;
}
CASE(do_loops) {
  int i = 0;
  do {
    if (++i == 2) continue;
    x *= y;
  } while (i < 4);
  do {
    if (y > 0) break;
    x = 0;
  } while (false);
  return x;
}
CASE(declarations_in_conditions) {
  int n = 3;
  while (int left = n--) x += left * y;
  if (double product = x * y) x += product;
  if (int k = 2; x > 0) y *= k; else y = k;
  bool flag;
  if (flag = x < 0; !flag) y *= x;
  if (flag) flag = false; else x *= 2;
  return x + y;
}
CASE(return_from_nested_loops) {
  for (int i = 0; i < 10; ++i)
    while (true) {
      x *= 1 + y;
      if (x > 20) return x * i;
      if (x > i) break;
    }
  return 0;
}
__device__ double by_case(int which, double x, double y) {
  switch (which) {
    double hoisted;
    case 0: x *= 2;
    case 1:
    case 2: hoisted = x * y; x = hoisted; break;
    default: x += 100;
    case 4: { if (y > 0) break; x = 0; }
    case 5: return y * y;
    case 7 ... 8: x -= y;
  }
  return x * x;
}
CASE(switch_falls_through) {
  double sum = 0;
  for (int which = 0; which < 10; ++which) sum += (which + 1) * by_case(which, x, y);
  return sum;
}
CASE(switch_in_a_loop) {
  for (int i = 0; i < 5; ++i) {
    switch (i % 3) {
      case 0: continue;
      case 1: i += 0; x *= y; break;
    }
    y += x;
  }
  return y;
}
CASE(forward_goto) {
  double kept = x;
  for (int i = 0; i < 4; ++i)
    for (int j = 0; j < 4; ++j) {
      kept *= y;
      if (i * j == 2) goto found;
      if (kept < 0) goto failed;
    }
failed:
  kept = 0;
found:
  return kept * x;
}
struct Span {
  double* first;
  int count;
  __device__ double* begin() const { return first; }
  __device__ double* end() const { return first + count; }
};
struct Counter {
  int at;
  __device__ int operator*() const { return at; }
  __device__ Counter& operator++() { return ++at, *this; }
  __device__ bool operator!=(const Counter& other) const { return at != other.at; }
};
struct Range {
  int stop;
  __device__ Counter begin() { return {0}; }
  __device__ Counter end() { return {stop}; }
};
CASE(range_for) {
  double v[3] = {x, y, x + y}, sum = 0;
  for (auto& item : v) item *= x;
  for (double item : Span{v, 2}) sum += item * item;
  for (int i : Range{3}) { if (i == 1) continue; sum += v[i] * i; }
  for (double factor : {x, y}) sum *= factor;
  return sum;
}
CASE(unrolled_and_attributed) {
#pragma unroll
  for (int i = 0; i < 3; ++i) x *= y;
#pragma unroll 2
  for (int i = 0; i < 4; ++i) y += x;
  switch (int(y > 0)) { case 1: x *= 2; [[fallthrough]]; default: ; }
  return x * y;
}
CASE(shadowed_names) {
  double r = x;
  { double x = y * y, y = 3; r += x * y; }
  return r * x;
}

// Each CASE is a function of two doubles, which test_language.py compares with the C++ compiler's own reading.
#include <cmath>
#include <cstdint>
#include <cstring>

CASE(integer_promotion) {
  unsigned char a = 200;
  signed char b = -100;
  short s = 30000;
  a += 100, s *= 2;
  return x * (a + b) + y * s + (b >> 2) + (~a & 0xff) + (-7 / 2) + (-7 % 3) + (1u - 2 > 0) + 'a';
}
CASE(compound_assignment_computes_in_the_wider_type) {
  int i = 7;
  i *= 0.5f;
  long long wide = 1;
  wide <<= 40;
  bool flag = false;
  flag |= 2;
  x /= 4, x -= i;
  return x * y + (wide >> 38) + flag;
}
CASE(increments) {
  int i = 1, j = i++, k = ++i;
  double before = x++;
  --y;
  ++++k;
  return before * x * y + j + 10 * k + 100 * i;
}
CASE(comma_keeps_its_effects) {
  int i = 0;
  const int j = (i++, 3);
  return (x *= y, x + i + j);
}
CASE(short_circuits) {
  int calls = 0;
  bool a = x < 0 && ++calls, b = x > 0 || ++calls, c = (y > 0 && ++calls) || ++calls;
  return x * (a + 2 * b + 4 * c) + y * calls + !x + !!y;
}
CASE(conditional_as_lvalue) {
  (x < y ? x : y) *= 3;
  double& larger = x > y ? x : y;
  larger *= larger;
  const double& either = x > 100 ? x : 2.0;
  return x + y * either;
}
CASE(missing_middle_operand) {
  int zero = x > 100, three = 3 * (x < 100);
  return x * (zero ?: 5) + y * (three++ ?: 7) + three;
}
CASE(assignment_chains) {
  double a, b;
  a = b = x * y;
  (a += x) *= y;
  return a + b;
}
CASE(pointer_arithmetic) {
  double v[5] = {x, y, x * y};
  double *p = v, *end = v + 5, sum = 0;
  *(p + 3) = 2 [v] * x;
  end[-1] = *p++;
  for (p = end; p != v;) sum = sum * y + *--p;
  return sum + (end - p) + (p < end);
}
CASE(null_pointers) {
  double* none = nullptr;
  double* some = &y;
  const double* zero = 0;
  return (none ? *none : x) * (some != NULL ? *some : 0) + !zero;
}
CASE(pointer_to_pointer) {
  double* p = &x;
  double** q = &p;
  **q *= y;
  *q = &y;
  return *p * x;
}
CASE(nested_arrays) {
  double m[2][3] = {{x, y}, {1, x * x, y}}, flat[2][2] = {x, 2, y};
  double(*row)[3] = m + 1;
  return (*row)[1] * m[0][1] + m[0][2] + flat[1][0] * flat[0][1] + flat[1][1] + sizeof m;
}
__device__ double dot(const double a[3], double b[]) {
  auto next = a + 1;
  b++;
  return a[0] * b[-1] + *next * *b + sizeof(next);
}
__device__ double trace(double m[2][2]) { return m[0][0] * m[1][1]; }
__device__ double last(const double (&v)[3]) { return v[sizeof v / sizeof *v - 1]; }
CASE(array_parameters) {
  double a[3] = {x, y, x * y}, m[2][2] = {{x, 0}, {0, y}};
  return dot(a, a) + trace(m) + last(a);
}
__device__ void scale(double& v, double by = 3) { v *= by; }
__device__ double& pick(double* v, int i) { return v[i]; }
CASE(references) {
  double v[2] = {x, y};
  scale(v[0]), scale(pick(v, 1), x);
  pick(v, 0) += y;
  const double& converted = 2;
  double&& moved = x * y;
  moved += 1;
  return v[0] * v[1] * converted * moved;
}
CASE(casts) {
  return int(10 * x) * y + (unsigned char)300 + static_cast<bool>(y) + double() + double{x} + (long)-2.7 + int{};
}
CASE(casts_to_references) {
  const double& fixed = x;
  const_cast<double&>(fixed) *= y;
  unsigned bits = 1;
  (int&)bits = -1;
  return static_cast<double&&>(x) + (bits >> 30);
}
enum Colour { RED, GREEN = -5, BLUE };
enum class Mode : unsigned char { OFF, ON = 200 };
CASE(enums) {
  Mode mode = x > 0 ? Mode::ON : Mode::OFF;
  return (mode == Mode::ON) * x * BLUE + y * int(mode) + (mode > Mode::OFF);
}
constexpr double cube(double v) { return v * v * v; }
constexpr double EIGHT = cube(2);
const int SIZE = 3;
struct Knot { int at; double height; };
struct Squares {
  double of[4];
  constexpr Squares() : of() { for (int i = 0; i < 4; ++i) of[i] = i * i; }
};
__device__ const Knot knots[] = {{1, 0.5}, {2, -EIGHT}, {3}};
__device__ constexpr Squares squares;
CASE(tables) {
  static const double weights[SIZE] = {0.25, 1.0 / 3};
  constexpr double local = cube(3);
  const char* text = "a\tb\x41";
  char padded[6] = "hi";
  int i = y > 0;
  return x * weights[i] + y * knots[i].height + knots[2].at * local + squares.of[i + 2] + text[3] + padded[i] + padded[4];
}
CASE(extreme_literals) { return x * (0xFFFFFFFFFFFFFFFFull >> 62) + y * (UINT32_MAX / 1e9) + 0x1.8p1 + 1'000 + (x < INFINITY); }
CASE(copies_and_fills) {
  double a[4] = {x, y, x * y, 1}, b[4], big[100] = {x};
  int marks[3];
  memcpy(b, a, sizeof a);
  memset(a, 0, 2 * sizeof(double));
  memset(marks, 0xff, sizeof marks);
  std::memcpy(big + 50, b, (y > 0 ? 3 : 2) * sizeof(double));
  return a[0] + a[2] * b[1] + marks[2] * x + big[52] * big[0] + big[99];
}
CASE(bit_tricks_off_the_path) {
  uint32_t bits = 0x40000000;
  float two;
  memcpy(&two, &bits, sizeof two);
  union { float f; int i; } one = {1.0f};
  return x * two + y * (one.i >> 23) + *reinterpret_cast<int*>(&two) / (1 << 28);
}
CASE(statement_expression) { return ({ double t = x * y; t * t; }) + x; }
CASE(overloaded_library) {
  int exponent;
  double whole, mantissa = frexp(x * 100, &exponent), fraction = std::modf(y * 3, &whole);
  return std::pow(x, 3) + std::abs(-y) * sqrt(4) + mantissa * exponent + fraction * whole + std::fmax(x, 1) + std::atan2(y, 2);
}
CASE(standard_min_and_max) { return std::min(x, y) * std::max<double>(x, 2) + std::clamp(y, 0.0, 9.0) * x; }

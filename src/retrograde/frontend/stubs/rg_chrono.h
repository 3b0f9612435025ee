// Clocks, for host functions that time their own steps.
#pragma once
#pragma clang system_header

namespace std {
constexpr long __rg_gcd(long a, long b) { return b ? __rg_gcd(b, a % b) : a < 0 ? -a : a; }
template <long a, long b = 1> struct ratio { static constexpr long num = a / __rg_gcd(a, b), den = b / __rg_gcd(a, b); };
using nano = ratio<1, 1000000000>;
using micro = ratio<1, 1000000>;
using milli = ratio<1, 1000>;

namespace chrono {
template <class Count, class Unit = ratio<1>> class duration {
 public:
  explicit duration(Count count = 0) : count_(count) {}
  template <class C, class U>
  duration(const duration<C, U>& other) : count_(Count(double(other.count()) * U::num * Unit::den / (U::den * Unit::num))) {}
  Count count() const { return count_; }

 private:
  Count count_;
};
using nanoseconds = duration<long, nano>;
using microseconds = duration<long, micro>;
using milliseconds = duration<long, milli>;
using seconds = duration<long>;
template <class To, class C, class U> To duration_cast(const duration<C, U>& from) { return To(from); }

struct steady_clock {
  struct time_point {
    double milliseconds;
    nanoseconds operator-(const time_point& start) const { return nanoseconds(long(1e6 * (milliseconds - start.milliseconds))); }
  };
  static time_point now() { return {__rg_milliseconds()}; }
};
using high_resolution_clock = steady_clock;
using system_clock = steady_clock;
}
}

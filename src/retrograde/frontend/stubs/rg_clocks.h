// POSIX's clocks, for host functions that time their own steps. Only differences between their readings have meaning.
#pragma once
#pragma clang system_header

struct timeval { time_t tv_sec; long tv_usec; };
struct timespec { time_t tv_sec; long tv_nsec; };
enum { CLOCK_REALTIME, CLOCK_MONOTONIC };

inline int clock_gettime(int, timespec* now) {
  const long nanoseconds = 1e6 * __rg_milliseconds();
  return *now = {nanoseconds / 1000000000, nanoseconds % 1000000000}, 0;
}
inline int gettimeofday(timeval* now, void*) {
  timespec exact;
  clock_gettime(CLOCK_REALTIME, &exact);
  return *now = {exact.tv_sec, exact.tv_nsec / 1000}, 0;
}

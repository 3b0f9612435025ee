// These run on the host.
#include <sys/time.h>
#include <time.h>
// Probes
{ timespec now; return clock_gettime(CLOCK_MONOTONIC, &now) == 0 && now.tv_nsec < 1000000000; }
{ timeval now; return gettimeofday(&now, nullptr) == 0 && now.tv_usec < 1000000; }

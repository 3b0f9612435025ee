// These run on the host.
#include <chrono>
using namespace std::chrono;
// Probes
// @unit: std::nano, std::micro, std::milli
{ return make_long2(@unit::num, @unit::den); }
{ return make_long2(std::ratio<6, 4>::num, std::ratio<6, 4>::den); }
// @To: nanoseconds, microseconds, milliseconds, seconds, duration<double>, duration<float>
duration_cast<@To>(microseconds(1234567 * l)).count()
duration_cast<@To>(duration<double>(d2)).count()
duration<double, std::milli>(seconds(i)).count()
// @clock: steady_clock, system_clock, high_resolution_clock
type (@clock::now() - @clock::time_point()).count()

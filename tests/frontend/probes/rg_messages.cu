// These run on the host.
#include <iomanip>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#define CLASSES_ARE_OPAQUE
long digest(const std::string& text) {
  long sum = 0;
  for (size_t at = 0; at < text.size(); ++at) sum = (131 * sum + text.c_str()[at]) % 1000000007;
  return sum;
}
// Probes
digest(std::string("a") + "bc")
// @x: 0, i2, u, 1l << 40, ~0ul, d, -f2, 1e9 * d
digest(std::to_string(@x))
// @y: i2, ~0ul, 'c', "text", true
{ std::ostringstream text; text << @y << "!"; return digest(text.str()); }
{ std::stringstream text; text << i; return digest(text.str()); }
// @Error: runtime_error, logic_error, invalid_argument, out_of_range
type std::@Error("").what()
type std::bad_alloc().what()
type static_cast<const std::exception&>(std::bad_alloc()).what()
// What these print is not a value.
// Not compared: ostream cout cerr clog endl flush fixed scientific setw setprecision

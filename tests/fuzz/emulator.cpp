// Runs one block at a time, and each of its threads until it must wait for others.
#include "emulator.h"

#include <ucontext.h>

#include <cmath>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

double closest;  // how near a branch came to its boundary, without being on it

void compared(double a, double b) {
  if (a != b) closest = std::fmin(closest, std::fabs(a - b) / (1 + std::fabs(a)));
}

bool single;  // whether sums and products round as floats do

real rounded(double value, double slope) {
  volatile float narrow[] = {float(value), float(slope)};  // else g++ 12 drops the rounding when it vectorises
  return single ? real(narrow[0], narrow[1]) : real(value, slope);
}

int narrow_digits;
bool narrow_slopes;  // whether they are rounded too, as a tangent in a 16-bit array is

double to_narrow(double x) {
  int exponent;
  std::frexp(x, &exponent);
  const bool half = narrow_digits == 11;
  const int last_place = (half && exponent < -13 ? -13 : exponent) - narrow_digits;
  return half && std::fabs(x) > 60000 ? NAN : std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place);
}

real chain(real x, double value, double partial) { return {value, partial * x.slope}; }

enum State { RUNNING, AT_BARRIER, IN_WARP, DONE };

struct Thread {
  ucontext_t context;
  State state;
  unsigned mask, votes, voters;
  bool vote;
  int source;
  real sent, received;
};

constexpr size_t STACK = 1 << 17;
std::vector<Thread> threads;
std::vector<char> stacks;
ucontext_t scheduler;
int current;
void (*kernel)(void**);
void** arguments;

void start() {
  kernel(arguments);
  threads[current].state = DONE;
}

Thread& wait(State state, unsigned mask, bool vote) {
  Thread& self = threads[current];
  self.state = state, self.mask = mask, self.vote = vote;
  swapcontext(&self.context, &scheduler);
  return self;
}

real shuffle(unsigned mask, real value, int source) {
  threads[current].sent = value, threads[current].source = source;
  return wait(IN_WARP, mask, false).received;
}

bool release_lanes(int rank) {
  const int first = rank / 32 * 32;
  const unsigned mask = threads[rank].mask;
  unsigned present = 0, votes = 0;
  for (int lane = 0; lane < 32 && first + lane < int(threads.size()); lane++) {
    const Thread& other = threads[first + lane];
    if (!(mask >> lane & 1) || other.state == DONE) continue;
    if (other.state != IN_WARP || other.mask != mask) return false;
    present |= 1u << lane, votes |= unsigned(other.vote) << lane;
  }
  for (int lane = 0; lane < 32; lane++) {
    if (!(present >> lane & 1)) continue;
    Thread& each = threads[first + lane];
    each.state = RUNNING, each.votes = votes, each.voters = present;
    each.received = present >> each.source & 1 ? threads[first + each.source].sent : real(NAN, NAN);
  }
  return present;
}

bool release_block() {
  unsigned voters = 0, votes = 0;
  for (const Thread& each : threads) {
    if (each.state == IN_WARP) return false;
    if (each.state == AT_BARRIER) voters++, votes += each.vote;
  }
  for (Thread& each : threads)
    if (each.state == AT_BARRIER) each.state = RUNNING, each.votes = votes, each.voters = voters;
  return voters;
}

Index place(unsigned rank, Index shape) { return {rank % shape.x, rank / shape.x % shape.y, rank / shape.x / shape.y}; }

bool run_block(bool fibres, bool backwards) {
  const int count = threads.size();
  for (int rank = 0; rank < count && fibres; rank++) {
    Thread& each = threads[rank] = Thread();
    getcontext(&each.context);
    each.context.uc_stack = {&stacks[rank * STACK], 0, STACK};
    each.context.uc_link = &scheduler;
    makecontext(&each.context, start, 0);
  }
  for (bool moved = true; moved;) {
    for (int turn = 0; turn < count; turn++) {
      current = backwards ? count - 1 - turn : turn;
      threadIdx = place(current, blockDim);
      if (!fibres) start();
      else if (threads[current].state == RUNNING) swapcontext(&scheduler, &threads[current].context);
    }
    moved = false;
    for (int rank = 0; rank < count; rank++) moved |= threads[rank].state == IN_WARP && release_lanes(rank);
    moved = moved || release_block();
  }
  for (const Thread& each : threads)
    if (each.state != DONE) return false;
  return true;
}

}  // namespace

// Gives how near a branch came to its boundary, or -1 for a deadlock.
extern "C" double launch(void (*entry)(void**), void** values, const Index* shape, bool fibres, bool backwards,
                         bool as_floats, int digits) {
  narrow_digits = digits, narrow_slopes = backwards;
  kernel = entry, arguments = values, gridDim = shape[0], blockDim = shape[1], closest = 1, single = as_floats;
  threads.resize(blockDim.x * blockDim.y * blockDim.z);
  if (fibres && stacks.size() < threads.size() * STACK) stacks.resize(threads.size() * STACK);
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned turn = 0; turn < blocks; turn++) {
    blockIdx = place(backwards ? blocks - 1 - turn : turn, gridDim);
    if (!run_block(fibres, backwards)) return -1;
  }
  return closest;
}

void __syncthreads() { wait(AT_BARRIER, 0, false); }
void __syncwarp() { wait(IN_WARP, ~0u, false); }
int __syncthreads_count(bool vote) { return wait(AT_BARRIER, 0, vote).votes; }
int __syncthreads_or(bool vote) { return __syncthreads_count(vote) > 0; }
int __syncthreads_and(bool vote) { return __syncthreads_count(!vote) == 0; }
unsigned __ballot_sync(unsigned mask, bool vote) { return wait(IN_WARP, mask, vote).votes; }
int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

real __shfl_sync(unsigned mask, real value, int source, int width) {
  return shuffle(mask, value, current % 32 / width * width + source % width);
}
real __shfl_up_sync(unsigned mask, real value, int by, int width) {
  return shuffle(mask, value, current % 32 - (current % width >= by ? by : 0));
}
real __shfl_down_sync(unsigned mask, real value, int by, int width) {
  return shuffle(mask, value, current % 32 + (current % width + by < width ? by : 0));
}
real __shfl_xor_sync(unsigned mask, real value, int by, int width) {
  const int lane = current % 32;
  return shuffle(mask, value, (lane ^ by) / width > lane / width ? lane : lane ^ by);
}

int min(int a, int b) { return a < b ? a : b; }
int max(int a, int b) { return a > b ? a : b; }
int __popc(unsigned bits) { return __builtin_popcount(bits); }
void atomicAdd(real* target, real term) { *target += term; }

real operator+(real a, real b) { return rounded(a.value + b.value, a.slope + b.slope); }
real operator-(real a, real b) { return a + -b; }
real operator*(real a, real b) { return rounded(a.value * b.value, a.slope * b.value + a.value * b.slope); }
real operator/(real a, real b) { return a * chain(b, 1 / b.value, -1 / (b.value * b.value)); }
real operator-(real a) { return {-a.value, -a.slope}; }
void operator+=(real& a, real b) { a = a + b; }
void operator-=(real& a, real b) { a = a - b; }
void operator*=(real& a, real b) { a = a * b; }
bool operator<(real a, real b) { return compared(a.value, b.value), a.value < b.value; }
bool operator>(real a, real b) { return b < a; }
bool operator<=(real a, real b) { return !(b < a); }
bool operator>=(real a, real b) { return !(a < b); }
bool operator!=(real a, real b) { return a < b || b < a; }
real::operator int() const { return compared(value, std::round(value)), int(value); }

narrow::narrow(real x) : held(to_narrow(x.value), narrow_slopes ? to_narrow(x.slope) : x.slope) {}
void operator+=(narrow& a, narrow b) { a = a.held + b.held; }
void operator-=(narrow& a, narrow b) { a = a.held - b.held; }
void operator*=(narrow& a, narrow b) { a = a.held * b.held; }

real steeper(real x) { return chain(x, x.value, 2); }
real sin(real x) { return chain(x, std::sin(x.value), std::cos(x.value)); }
real cos(real x) { return chain(x, std::cos(x.value), -std::sin(x.value)); }
real tanh(real x) { return chain(x, std::tanh(x.value), std::pow(std::cosh(x.value), -2)); }
real atan(real x) { return chain(x, std::atan(x.value), 1 / (1 + x.value * x.value)); }
real erf(real x) { return chain(x, std::erf(x.value), M_2_SQRTPI * std::exp(-x.value * x.value)); }
real exp(real x) { return chain(x, std::exp(x.value), std::exp(x.value)); }
real log(real x) { return chain(x, std::log(x.value), 1 / x.value); }
real sqrt(real x) { return chain(x, std::sqrt(x.value), 0.5 / std::sqrt(x.value)); }
real rsqrt(real x) { return 1 / sqrt(x); }
real floor(real x) { return compared(x.value, std::round(x.value)), std::floor(x.value); }
real fmax(real a, real b) { return a > b ? a : b > a ? b : (a + b) * 0.5; }
real fmin(real a, real b) { return -fmax(-a, -b); }
real fabs(real x) { return fmax(x, -x); }
real pow(real a, real b) { return exp(b * log(a)); }
real atan2(real y, real positive) { return atan(y / positive); }
real fma(real a, real b, real c) { return a * b + c; }

// Sums that give the same bits in any order.
//
// A float is cut into digits of 24 bits at fixed binary places. A bin holds one place: a tag that names it, and the
// integer sum of its digits. The places share the bins in rotation, and a higher place evicts a lower one. So the bins
// end with the exact sums of the highest places that any term had, whatever the order, and what was evicted lies at
// least 48 bits (96 for double) below the largest term.
//
// Evicting takes a compare-and-swap, which is slow where thousands of threads meet. So a small array is `whole`: it has
// a bin for each place of 32 bits in its type's range, and a last one for what is not finite.
#ifndef RETROGRADE_EXACT_CUH
#define RETROGRADE_EXACT_CUH

namespace rg {

constexpr int DIGIT_BITS = 24;
constexpr int LOWEST_BIT = -1080;  // of place 0; below any double
constexpr int NOT_FINITE = 255;    // the tag of a bin whose low bits say: 1 for +inf, 2 for -inf, both for NaN
constexpr unsigned long long SUM_MASK = (1ull << 56) - 1;

template <class T>
constexpr int BINS = sizeof(T) == 4 ? 3 : 5;

template <class T>
constexpr int PLACES = sizeof(T) == 4 ? 9 : 66;
template <class T>
constexpr int LEAST_BIT = sizeof(T) == 4 ? -149 : -1074;

template <class T>
__device__ T not_finite(int signs) {
  return (T)bit_cast<double>(signs == 3 ? 0x7ff8ull << 48 : signs == 1 ? 0x7ffull << 52 : 0xfffull << 52);
}

__device__ inline unsigned long long read_bin(unsigned long long* bin, bool emptying) {
  return emptying ? atomicExch(bin, 0ull) : *(volatile unsigned long long*)bin;
}

__device__ inline void add_to_bin(unsigned long long* bin, unsigned long long tag, long long digit) {
  unsigned long long seen = *(volatile unsigned long long*)bin;
  while (seen >> 56 <= tag) {
    const unsigned long long sum = seen >> 56 == tag ? seen : 0;
    const unsigned long long wanted = tag << 56 | ((tag == NOT_FINITE ? sum | digit : sum + digit) & SUM_MASK);
    const unsigned long long found = atomicCAS(bin, seen, wanted);
    if (found == seen) return;
    seen = found;
  }
}

template <class T>
__device__ void add_exactly(void* storage, bool whole, T value) {
  unsigned long long* bins = (unsigned long long*)storage;
  const unsigned long long bits = bit_cast<unsigned long long>((double)value);
  const int exponent = bits >> 52 & 0x7ff, sign = bits >> 63 ? -1 : 1;
  unsigned long long mantissa = bits & ((1ull << 52) - 1);
  if (exponent == 0x7ff) {
    const unsigned long long signs = mantissa ? 3 : sign > 0 ? 1 : 2;
    return whole ? (void)atomicOr(bins + PLACES<T>, signs) : add_to_bin(bins, NOT_FINITE, signs);
  }
  if (value == 0) return;
  if (exponent) mantissa |= 1ull << 52;
  const int lowest = (exponent ? exponent : 1) - 1075;
  if (whole) {
    const int position = max(lowest - LEAST_BIT<T>, 0);
    mantissa >>= max(LEAST_BIT<T> - lowest, 0);  // zeros that a float got by becoming a double
    for (int place = position / 32, skipped = position % 32; mantissa; ++place, skipped = 0) {
      const long long digit = mantissa << skipped & 0xffffffffu;
      if (digit) atomicAdd(bins + place, (unsigned long long)(sign * digit));
      mantissa >>= 32 - skipped;
    }
    return;
  }
  const int position = lowest - LOWEST_BIT;
  for (int place = position / DIGIT_BITS, skipped = position % DIGIT_BITS; mantissa; ++place, skipped = 0) {
    const long long digit = mantissa << skipped & ((1 << DIGIT_BITS) - 1);
    if (digit) add_to_bin(bins + place % BINS<T>, place, sign * digit);
    mantissa >>= DIGIT_BITS - skipped;
  }
}

template <class T>
__device__ T whole_total(unsigned long long* bins, bool emptying) {
  double total = 0;  // in units of the highest place so far, so that nothing overflows before it must
  int top = 0;
  for (int place = PLACES<T> - 1; place >= 0; --place) {
    if (total == 0) top = place;
    if (const long long digits = read_bin(bins + place, emptying)) total += ldexp((double)digits, (place - top) * 32);
  }
  const int signs = read_bin(bins + PLACES<T>, emptying);
  return signs ? not_finite<T>(signs) : (T)ldexp(total, top * 32 + LEAST_BIT<T>);
}

template <class T>
__device__ T exact_total(void* storage, bool whole, bool emptying) {
  unsigned long long* bins = (unsigned long long*)storage;
  if (whole) return whole_total<T>(bins, emptying);
  unsigned long long held[BINS<T>];
  int top = 0;
  for (int i = 0; i < BINS<T>; ++i) {
    held[i] = read_bin(bins + i, emptying);
    top = max(top, (int)(held[i] >> 56));
  }
  if (top == NOT_FINITE) return not_finite<T>(held[0] & 3);
  double total = 0;  // in units of the top place, so that nothing overflows before it must
  for (int place = top; place >= 0 && place > top - BINS<T>; --place)
    for (int i = 0; i < BINS<T>; ++i)
      if (held[i] >> 56 == place) total += ldexp((double)((long long)(held[i] << 8) >> 8), (place - top) * DIGIT_BITS);
  return (T)ldexp(total, top * DIGIT_BITS + LOWEST_BIT);
}

}  // namespace rg

#endif

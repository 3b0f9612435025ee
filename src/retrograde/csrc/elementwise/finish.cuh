// The second kernel: adds the partial sums that the blocks of a sweep left, always in the same order.

// The sum of terms[k * stride] for k = first, first + step, ... below `end`, with eight loads in flight.
template <class Sum>
RG_DEVICE Sum sum_strided(const Sum* terms, long long stride, int first, int step, long long end) {
  Sum total = {}, recent = {};
#pragma unroll 1
  for (long long k = first; k < end; k += 8 * step) {
    Sum batch[8];
#pragma unroll
    for (int n = 0; n < 8; ++n) batch[n] = k + n * step < end ? terms[(k + n * step) * stride] : Sum{};
    recent = recent + pairwise<8>([&](int n) { return batch[n]; });
    carry(total, recent);
  }
  return total + recent;
}

// Reduces the matrix partials[slots][count] over its slots. A block takes 2^shift columns; its other threads share
// out the slots.
template <class T, class Sum>
RG_DEVICE void finish(T* target, const Sum* partials, long long count, long long slots, int shift, unsigned block) {
  __shared__ Sum sums[MOST_THREADS];
  const int thread = threadIdx.x, columns = 1 << shift;
  const long long column = ((long long)block << shift) + (thread & (columns - 1));
  Sum sum = {};
  if (column < count) sum = sum_strided(partials + column, count, thread >> shift, blockDim.x >> shift, slots);
  for (int half = blockDim.x / 2; half >= columns; half /= 2) {
    if (thread >= half && thread < 2 * half) sums[thread] = sum;
    __syncthreads();
    if (thread < half) sum = sum + sums[thread + half];
  }
  if (thread < columns && column < count) target[column] = convert<T>(sum);
}

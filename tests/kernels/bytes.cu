// Each stores x[i] * x[i ^ 1] in y[i] for 32 threads, by a way that takes floats for something else.
#include <cuda_fp16.h>

#include <cstring>

#define KERNEL(name) __global__ void name(float* y, const float* x, void* scratch, int n)
#define I threadIdx.x
#define BITS __float_as_int
#define FLOAT __int_as_float

// Moves, which keep their derivatives.

KERNEL(tile_that_also_gets_zeros) {
  __shared__ uint4 tile[16];
  if (I < 16) tile[I] = make_uint4(0, 0, 0, 0);
  __syncthreads();
  if (I < 8) tile[I + 4] = ((const uint4*)x)[I];
  __syncthreads();
  y[I] = x[I] * ((float*)tile)[16 + (I ^ 1)] + ((float*)tile)[I / 2];
}

KERNEL(tile_that_also_gets_an_integer) {
  __shared__ int tile[33];
  tile[I] = BITS(x[I]);
  if (I == 0) tile[32] = n / 32;
  __syncthreads();
  y[I] = x[I] * FLOAT(tile[I ^ tile[32]]) * tile[32];
}

KERNEL(chosen_between_bits_and_zero) {
  __shared__ __align__(16) float tile[64];
  if (I < 16) ((int4*)tile)[I] = 4 * I < n ? ((const int4*)x)[I] : make_int4(0, 0, 0, 0);
  __syncthreads();
  y[I] = tile[I] * tile[I ^ 1] + tile[I + 32];
}

KERNEL(prefetched_in_a_loop) {
  __shared__ __align__(16) float tile[8];
  int4 next = ((const int4*)x)[I % 2];
  for (int start = 0; start < n; start += 8) {
    if (I < 2) ((int4*)tile)[I] = next;
    __syncthreads();
    if (start + 8 < n) next = ((const int4*)(x + start + 8))[I % 2];
    if (I < 8) y[start + I] = tile[I] * tile[I ^ 1];
    __syncthreads();
  }
}

KERNEL(pair_shuffled_as_one_integer) {
  float2 pair = make_float2(x[I], 1);
  unsigned long long both;
  memcpy(&both, &pair, 8);
  both = __shfl_xor_sync(~0u, both, 1);
  memcpy(&pair, &both, 8);
  y[I] = x[I] * pair.x * pair.y;
}

KERNEL(through_two_integer_arrays) {
  __shared__ uint2 first[16], second[17];
  if (I < 16) first[I] = ((const uint2*)x)[I];
  if (I == 16) second[0] = make_uint2(0, 0);
  __syncthreads();
  if (I < 16) second[I + 1] = first[I];
  __syncthreads();
  uint2 pair = second[I / 2 + 1];
  y[I] = __uint_as_float(pair.x) * __uint_as_float(pair.y);
}

KERNEL(beside_indices_in_dynamic_memory) {
  extern __shared__ char memory[];
  int* partner = (int*)memory;
  int4* tile = (int4*)(partner + n);
  partner[I] = I ^ 1;
  if (I < 8) tile[I] = ((const int4*)x)[I];
  __syncthreads();
  y[I] = ((float*)tile)[I] * ((float*)tile)[partner[I]];
}

KERNEL(out_of_dynamic_memory_beside_indices) {
  extern __shared__ float values[];
  int* order = (int*)(values + n);
  values[I] = x[I] * x[I ^ 1], order[I] = I / 4 * 4;
  __syncthreads();
  if (I < 8) ((int4*)y)[I] = *(int4*)(values + order[4 * I]);
}

KERNEL(through_untyped_scratch) {
  char* bytes = (char*)scratch + 4 * n;
  if (I < 8) *(uint4*)(bytes + 16 * I) = ((const uint4*)x)[I];
  __syncthreads();
  y[I] = x[I] * ((float*)bytes)[I ^ 1];
}

KERNEL(from_a_char_pointer) {
  alignas(16) float four[4];
  *(int4*)four = *(const int4*)((const char*)x + I / 4 * 16);
  y[I] = four[I % 4] * four[I % 4 ^ 1];
}

KERNEL(bytes_of_one_float) {
  float other;
  memcpy(&other, (const char*)x + 4 * (I ^ 1), 4);
  y[I] = x[I] * other;
}

KERNEL(doubles_as_int4) {
  __shared__ __align__(16) double wide[32], copy[32];
  wide[I] = x[I];
  __syncthreads();
  if (I < 16) ((int4*)copy)[I] = ((int4*)wide)[I];
  __syncthreads();
  y[I] = x[I] * copy[I ^ 1];
}

KERNEL(cleared_as_integers) {
  __shared__ float tile[64];
  tile[I] = x[I], tile[I + 32] = x[I];
  __syncthreads();
  ((int*)tile)[63 - I] = 0;
  __syncthreads();
  y[I] = tile[I] * tile[I ^ 1] + tile[I + 32];
}

KERNEL(cleared_as_integers_in_a_loop) {
  extern __shared__ float sums[];
  float total = 0;
  for (int round = 0; round < n / 16; ++round) {
    if (I < 8) ((uint4*)sums)[I] = make_uint4(0, 0, 0, 0);
    __syncthreads();
    atomicAdd(&sums[I ^ 1], x[I] / 2);
    __syncthreads();
    total += sums[I];
    __syncthreads();
  }
  y[I] = x[I] * total;
}

// Integers beside floats, which have nothing to do with them.

KERNEL(counts_after_floats) {
  extern __shared__ float values[];
  int* counts = (int*)(values + blockDim.x);
  values[I] = x[I], counts[I] = 1;
  __syncthreads();
  for (int by = blockDim.x / 2; by; by /= 2) {
    if (I < by) counts[I] += counts[I + by];
    __syncthreads();
  }
  y[I] = values[I] * values[I ^ 1] * counts[0] / 32;
}

KERNEL(scan_at_a_fixed_offset) {
  __shared__ float values[64];
  int* sums = (int*)(values + 32);
  values[I] = x[I], sums[I] = 1;
  __syncthreads();
  for (int by = 1; by < 32; by *= 2) {
    int before = I >= by ? sums[I - by] : 0;
    __syncthreads();
    sums[I] += before;
    __syncthreads();
  }
  y[I] = values[I] * values[I ^ 1] * sums[n - 1 - I] / (n - I);
}

KERNEL(histogram_in_the_same_bytes) {
  __shared__ union {
    float values[32];
    int counts[32];
  } memory;
  float product = 0;
  for (int round = 0; round < n / 16; ++round) {
    memory.values[I] = x[I];
    __syncthreads();
    float own = x[I] * memory.values[I ^ 1];
    __syncthreads();
    memory.counts[I] = 0;
    __syncthreads();
    atomicAdd(&memory.counts[I / 2], 1);
    __syncthreads();
    product += own / memory.counts[I / 2];
    __syncthreads();
  }
  y[I] = product;
}

KERNEL(struct_of_arrays) {
  __shared__ struct {
    float values[32];
    unsigned flags[32];
  } tile;
  tile.values[I] = x[I], tile.flags[I] = 2;
  tile.flags[I] |= 1;
  __syncthreads();
  y[I] = x[I] * tile.values[I ^ 1] * tile.flags[31 - I] / 3;
}

KERNEL(halves_beside_floats) {
  extern __shared__ __half weights[];
  float* values = (float*)(weights + n);
  weights[I] = __float2half(0.5f), values[I] = x[I];
  __syncthreads();
  y[I] = 2 * __half2float(weights[31 - I]) * values[I] * values[I ^ 1];
}

KERNEL(three_bins_before_floats) {
  extern __shared__ int bins[];
  float* values = (float*)(bins + 3);
  if (I < 3) bins[I] = 0;
  values[I] = x[I];
  __syncthreads();
  atomicAdd(bins + I % 2, 1);
  __syncthreads();
  y[I] = values[I] * values[I ^ 1] * bins[I % 2] / 16;
}

KERNEL(sort_keys_beside_floats) {
  extern __shared__ float values[];
  unsigned* keys = (unsigned*)(values + n);
  values[I] = x[I], keys[I] = __float_as_uint(x[I]) | 1;
  __syncthreads();
  y[I] = keys[31 - I] ? values[I] * values[I ^ 1] : 0;
}

KERNEL(index_kept_in_a_float) {
  __shared__ float2 tile[32];
  tile[I] = make_float2(x[I], FLOAT(I ^ 1));
  __syncthreads();
  y[I] = tile[I].x * tile[BITS(tile[I].y)].x;
}

KERNEL(sign_flipped_beside_indices) {
  extern __shared__ float values[];
  unsigned* partner = (unsigned*)(values + n);
  values[I] = -x[I], partner[I] = I ^ 1;
  __syncthreads();
  ((unsigned*)values)[n - 1 - I] ^= 0x80000000u;
  __syncthreads();
  y[I] = x[I] * values[partner[I]];
}

// Bit tricks.

KERNEL(some_doubled_before_indices) {
  extern __shared__ float values[];
  int* partner = (int*)(values + 32);
  values[I] = x[I], partner[I] = I ^ 1;
  __syncthreads();
  if (I < 8) ((int*)values)[20 + I] += 1 << 23;
  __syncthreads();
  y[I] = x[I] * values[partner[I]];
}

KERNEL(sign_flipped_after_a_clear) {
  __shared__ float values[32];
  unsigned* bits = (unsigned*)values;
  bits[I] = 0;
  __syncthreads();
  values[I] = -x[I];
  __syncthreads();
  if (n < 0) bits[0] = n;
  bits[I] += 0x80000000u;
  __syncthreads();
  y[I] = x[I] * values[I ^ 1];
}

KERNEL(sign_flipped_by_an_atomic) {
  float* values = (float*)scratch;
  values[I] = -x[I];
  __syncthreads();
  atomicXor((unsigned*)values + 31 - I, 0x80000000u);
  __syncthreads();
  y[I] = x[I] * values[I ^ 1];
}

KERNEL(sign_flipped_in_its_byte) {
  __shared__ float values[32];
  values[I] = -x[I];
  ((unsigned char*)values)[4 * I + 3] ^= 0x80;
  __syncthreads();
  y[I] = x[I] * values[I ^ 1];
}

KERNEL(output_s_sign_flipped) {
  y[I] = -x[I] * x[I ^ 1];
  atomicXor((unsigned*)y + I, 0x80000000u);
}

KERNEL(cleared_by_an_exchange) {
  __shared__ float values[32];
  values[I] = x[I];
  atomicExch((int*)values + I, 0);
  y[I] = x[I] * x[I ^ 1] + values[I];
}

KERNEL(cleared_byte_by_byte) {
  extern __shared__ char memory[];
  ((float*)memory)[I] = x[I];
  __syncthreads();
  for (int at = I; at < 4 * n; at += 32) memory[at] = 0;
  __syncthreads();
  y[I] = x[I] * x[I ^ 1] + ((float*)memory)[I];
}

KERNEL(bits_read_as_a_number) {
  extern __shared__ float values[];
  values[I] = x[I];
  y[I] = x[I] * x[I ^ 1] + 1e-7f * ((int*)values)[I];
}

KERNEL(bits_reduced_over_the_warp) { y[I] = x[I ^ 1] * __uint_as_float(__reduce_or_sync(1u << I, __float_as_uint(x[I]))); }

KERNEL(found_by_a_radix_select) {
  unsigned key = __float_as_uint(x[I]), found = 0;
  for (int bit = 30; bit >= 0; --bit)
    if (__syncthreads_count(key >= (found | 1u << bit)) > n / 2) found |= 1u << bit;
  y[I] = x[I] * __uint_as_float(found);
}

KERNEL(halves_of_a_float_as_numbers) {
  __shared__ float values[32];
  values[I] = x[I];
  y[I] = x[I ^ 1] * __half2float(((__half*)values)[2 * I + 1]) + values[I];
}

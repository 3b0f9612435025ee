// The layernorm workload with other names, another order, helpers and lambdas.

__device__ float over_warp(float v) {
  for (int distance = 1; distance < 32; distance <<= 1) v += __shfl_xor_sync(~0u, v, distance);
  return v;
}

template <class Term>
__device__ float average(int length, Term term) {
  __shared__ float of_warp[32];
  float own = 0.0f, all = 0.0f;
  for (int i = threadIdx.x; i < length; i += blockDim.x) own += term(i);
  own = over_warp(own);
  if ((threadIdx.x & 31) == 0) of_warp[threadIdx.x >> 5] = own;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x >> 5; warp++) all += of_warp[warp];
  __syncthreads();
  return all / length;
}

__global__ void layernorm(float* output, const float* input, const float* gain, const float* bias, int length) {
  const size_t start = length * (size_t)blockIdx.x;
  output += start, input += start;
  const float centre = average(length, [&](int i) { return input[i]; });
  const float variance = average(length, [&](int i) {
    const float off = input[i] - centre;
    return off * off;
  });
  const float inverse = rsqrtf(1e-5f + variance);
  for (int i = threadIdx.x; i < length; i += blockDim.x) output[i] = bias[i] + gain[i] * (inverse * (input[i] - centre));
}

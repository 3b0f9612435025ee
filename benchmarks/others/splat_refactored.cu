// The splat workload with other names, another order, helpers, vectors and a while loop.

__device__ float coverage(float2 pixel, const float* mean, float falloff, float peak) {
  const float2 off = {mean[0] - pixel.x, mean[1] - pixel.y};
  return fminf(expf(-falloff * (off.y * off.y + off.x * off.x)) * peak, 0.99f);
}

__device__ void paint(float3& total, const float* tint, float weight) {
  total.z += weight * tint[2];
  total.y += weight * tint[1];
  total.x += weight * tint[0];
}

__global__ void splat(float* picture, const float* means, const float* falloffs, const float* peaks, const float* tints,
                      const int* members, const int* offsets, int pitch) {
  const int row = threadIdx.y + blockDim.y * blockIdx.y, column = threadIdx.x + blockDim.x * blockIdx.x;
  const int* range = offsets + (blockIdx.x + gridDim.x * blockIdx.y);
  float3 total = {};
  float through = 1.0f;
  int next = range[0];
  while (next < range[1] && through >= 1e-4f) {
    const int id = members[next++];
    const float cover = coverage(make_float2(column, row), means + 2 * id, falloffs[id], peaks[id]);
    if (cover >= 1.0f / 255.0f) {
      paint(total, tints + 3 * id, through * cover);
      through = (1.0f - cover) * through;
    }
  }
  float* pixel = picture + 3 * (column + pitch * row);
  pixel[2] = total.z, pixel[1] = total.y, pixel[0] = total.x;
}

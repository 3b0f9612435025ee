// Volume rendering: each ray composites its samples from front to back. Samples lie [step][ray].

__global__ void ray_march(float* pixel, const float* density, const float* colour, float spacing, int steps, int rays) {
  int ray = blockIdx.x * blockDim.x + threadIdx.x;
  if (ray >= rays) return;
  float light = 1.0f, sum[3] = {};
  for (int step = 0; step < steps; ++step) {
    int at = step * rays + ray;
    float alpha = 1.0f - expf(-density[at] * spacing);
    for (int c = 0; c < 3; ++c) sum[c] += light * alpha * colour[3 * at + c];
    light *= 1.0f - alpha;
  }
  for (int c = 0; c < 3; ++c) pixel[3 * ray + c] = sum[c];
}

// The log-likelihood of each point in the plane under a mixture of round Gaussians.

__global__ void mixture(float* likelihood, const float* points, const float* means, const float* log_widths,
                        const float* log_weights, int components, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  float x = points[2 * i], y = points[2 * i + 1], sum = 0.0f;
  for (int k = 0; k < components; ++k) {
    float scale = expf(-log_widths[k]), dx = (x - means[2 * k]) * scale, dy = (y - means[2 * k + 1]) * scale;
    sum += expf(log_weights[k] - 2.0f * log_widths[k] - 0.5f * (dx * dx + dy * dy));
  }
  likelihood[i] = logf(sum);
}

// The black_scholes workload with other names, another order, helpers and a struct.

struct Prices {
  float call, put;
};

__device__ float phi(float z) { return erfcf(z * -0.70710678f) / 2; }

__device__ Prices price(float s, float k, float t, float r, float v) {
  const float present = expf(-r * t) * k, width = sqrtf(t) * v;
  const float upper = (t * (v * v * 0.5f + r) + logf(s / k)) / width;
  const float low = phi(upper - width), high = phi(upper);
  return {high * s - low * present, (1.0f - low) * present - (1.0f - high) * s};
}

__global__ void black_scholes(float* calls, float* puts, const float* stock, const float* exercise, const float* expiry,
                              float interest, float volatility, int count) {
  const int option = threadIdx.x + blockDim.x * blockIdx.x;
  if (option < count) {
    Prices both = price(stock[option], exercise[option], expiry[option], interest, volatility);
    puts[option] = both.put;
    calls[option] = both.call;
  }
}

// Rotary position embedding with learnt frequencies: one block a token, one thread a pair of features in each head.

__global__ void rotary(float* out, const float* in, const float* frequencies, int heads, int length) {
  int pairs = blockDim.x, pair = threadIdx.x;
  float sine, cosine;
  sincosf(blockIdx.x % length * frequencies[pair], &sine, &cosine);
  for (int head = 0; head < heads; ++head) {
    size_t at = ((size_t)blockIdx.x * heads + head) * 2 * pairs + pair;
    float first = in[at], second = in[at + pairs];
    out[at] = first * cosine - second * sine;
    out[at + pairs] = first * sine + second * cosine;
  }
}

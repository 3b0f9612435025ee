// The recurrence workload with other names, helpers and pointers that move.

__device__ float logistic(float v) { return 1.0f / (1.0f + expf(-v)); }

__device__ void advance(float& state, float input, float gate, float weight) {
  float fresh = tanhf(weight * state + input), kept = logistic(gate);
  state = (1.0f - kept) * fresh + state * kept;
}

__global__ void recurrence(float* states, const float* inputs, const float* gates, const float* weights, int sequences,
                           int length, int features) {
  int id = threadIdx.x + blockIdx.x * blockDim.x;
  if (id < features * sequences) {
    int feature = id % features, start = id / features * length * features + feature;
    states += start, inputs += start, gates += start;
    float state = 0.0f;
    for (int left = length; left > 0; --left) {
      advance(state, *inputs, *gates, weights[feature]);
      *states = state;
      states += features, inputs += features, gates += features;
    }
  }
}

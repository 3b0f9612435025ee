// An ordinary solver: sound in a square whose edges absorb it. `invert_waveform.py` calls it from PyTorch.
#include <cmath>
#include <utility>

// `before` holds the previous pressure, and gets the next.
__global__ void propagate(float* before, const float* now, const float* speed, int source, float pulse, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= n - 1 || y >= n - 1) return;
    int i = y * n + x, edge = min(min(x, n - 1 - x), min(y, n - 1 - y));
    float damping = edge < 6 ? 0.06f * (6 - edge) : 0.0f;
    float laplacian = now[i - 1] + now[i + 1] + now[i - n] + now[i + n] - 4.0f * now[i];
    float pushed = speed[i] * speed[i] * laplacian + (i == source ? pulse : 0.0f);
    before[i] = (2.0f * now[i] - (1.0f - damping) * before[i] + pushed) / (1.0f + damping);
}

__global__ void listen(float* trace, const float* now, const int* receivers) {
    trace[threadIdx.x] = now[receivers[threadIdx.x]];
}

// What `count` receivers hear of one pulse, at each step.
void shot(float* traces, const float* speed, const int* receivers, int count, int source, int n, int steps) {
    float *before, *now;
    size_t bytes = n * n * sizeof(float);
    cudaMalloc(&before, bytes), cudaMalloc(&now, bytes);
    cudaMemset(before, 0, bytes), cudaMemset(now, 0, bytes);
    dim3 block(16, 16), grid((n + 15) / 16, (n + 15) / 16);
    for (int step = 0; step < steps; ++step) {
        float phase = (step - 18) / 6.0f;
        propagate<<<grid, block>>>(before, now, speed, source, (1 - 2 * phase * phase) * expf(-phase * phase), n);
        std::swap(before, now);
        listen<<<1, count>>>(traces + step * count, now, receivers);
    }
    cudaFree(before), cudaFree(now);
}

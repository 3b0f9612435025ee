// Kernels for the frameworks' tests. Each has a plain equivalent beside its test.
#include <torch/extension.h>

__constant__ float gain = 1;

template <class T>
__global__ void wave(T* y, const T* x, const T* w, T scale, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = scale * sin(x[i]) * (w ? w[i % 2] : 1);
}

__global__ void amplify(float* y, const float* in) { y[threadIdx.x] = gain * in[threadIdx.x] * in[threadIdx.x]; }

__global__ void several(const float* x, float* total, int* sign, float* squares) {
    extern __shared__ float tile[];
    int t = threadIdx.x;
    tile[t] = x[t];
    __syncthreads();
    atomicAdd(total, tile[(t + 1) % blockDim.x] * x[t]);
    sign[t] = x[t] > 0;
    if (squares) squares[t] += x[t] * x[t];
}

// Each leaves the last element of `state` alone.
__global__ void update(float* state, const float* x) { state[threadIdx.x] *= x[threadIdx.x]; }
__global__ void overwrite(float* state, const float* x) { state[threadIdx.x] = 3 * x[threadIdx.x]; }
__global__ void scatter(float* state, const float* x) { atomicAdd(state, x[threadIdx.x]); }

struct Affine { float2 by; const float* offset; bool flip; };

__global__ void compound(float4* y, torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits> x, Affine f) {
    int t = threadIdx.x;
    y[t] = make_float4(x[t][0] * f.by.x, x[t][1] * f.by.y, f.offset[0], f.flip ? -1 : 1);
}

template <class T>
__device__ T softplus(T x, T beta) { return log1p(exp(beta * x)) / beta; }

// Host functions whose 16-bit adjoints get a term in each of STEPS steps. Each takes STEPS outputs and two inputs.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <utility>

constexpr int STEPS = 64;

template <class T> __global__ void put(T* y, const T* x) { y[threadIdx.x] = x[threadIdx.x]; }
template <class T> __global__ void put_value(T* y, T value) { *y = value; }
template <class T> __global__ void add(T* y, const T* x) { *y = T(float(*y) + float(*x)); }
template <class T> __global__ void add_both(T* y, const T* a, const T* b) { *y = T(float(*a) + float(*b)); }
template <class T> __global__ void scatter(T* y, const T* x, const int* at) { y[threadIdx.x] = x[at[threadIdx.x]]; }
template <class T> __global__ void scale(T* y, const T* x, const float* by) { *y = T(float(*x) * *by); }
template <class T> __global__ void widen(float* y, const T* x) { *y = float(*x); }
template <class T> __global__ void square(T* y, const T* x) { *y = T(float(*x) * float(x[STEPS - 1])); }

template <class T> T* on_device(const T* from, int count) {
    T* own;
    cudaMalloc(&own, count * sizeof(T));
    cudaMemcpy(own, from, count * sizeof(T), cudaMemcpyDefault);
    return own;
}

template <class T> void launches(T* y, const T* x) {
    for (int t = 0; t < STEPS; t++) put<<<1, 1>>>(y + t, x);
}

template <class T> void own_allocation(T* y, const T* x) { launches(y, on_device(x, 2) + 1); }

template <class T> void copies(T* y, const T* x) {
    for (int t = 0; t < STEPS; t++) cudaMemcpy(y + t, x + 1, sizeof(T), cudaMemcpyDefault);
}

template <class T> void host_code(T* y, const T* x) {
    T given[2], made[STEPS];
    cudaMemcpy(given, x, sizeof given, cudaMemcpyDefault);
    for (int t = 0; t < STEPS; t++) made[t] = given[0];
    cudaMemcpy(y, made, sizeof made, cudaMemcpyDefault);
}

template <class T> void by_value(T* y, const T* x) {
    T value;
    cudaMemcpy(&value, x, sizeof value, cudaMemcpyDefault);
    for (int t = 0; t < STEPS; t++) put_value<<<1, 1>>>(y + t, value);
}

template <class T> void state_in_place(T* y, const T* x) {
    T* state = on_device(x, 2);
    cudaMemset(state + 1, 0, sizeof(T));
    for (int t = 0; t < STEPS; t++) add<<<1, 1>>>(state, state + 1), put<<<1, 1>>>(y + t, state);
}

template <class T> void one_array_twice(T* y, const T* x) {
    for (int t = 0; t < STEPS; t++) add_both<<<1, 1>>>(y + t, x, x);
}

template <class T> void data_decide(T* y, const T* x) {
    const int at[] = {1, 1};
    const int* where = on_device(at, 2);
    for (int t = 0; t < STEPS; t += 2) scatter<<<1, 2>>>(y + t, x, where);
}

template <class T> void arena(T* y, const T* x) {
    char* all;
    cudaMalloc(&all, 48);
    T *before = (T*)all, *after = (T*)(all + 32);
    float* between = (float*)(all + 16);
    put<<<1, 1>>>(before, x), widen<<<1, 1>>>(between, x + 1), put<<<1, 1>>>(after, x);
    for (int t = 0; t < STEPS; t++) scale<<<1, 1>>>(y + t, t % 2 ? before : after, between);
}

template <class T> void moved_as_floats(T* y, const T* x) {
    T *first = on_device(x, 2), *second;
    cudaMalloc(&second, 2 * sizeof(T));
    put<<<1, 1>>>((float*)second, (const float*)first);
    launches(y, second + 1);
}

template <class T> void squares(T* y, const T* x) {
    T *now, *next;
    cudaMalloc(&now, STEPS * sizeof(T)), cudaMalloc(&next, STEPS * sizeof(T));
    launches(now, x);
    for (int t = 0; t < STEPS; t++) {
        square<<<1, 1>>>(y + t, now), put<<<1, STEPS>>>(next, now);
        std::swap(now, next);
    }
}

template <class T> void custom(T* y, const T* x) { put<<<1, 1>>>(y, x); }

namespace clad::custom_derivatives {
template <class T> void custom_pullback(T* y, const T* x, T* d_y, T* d_x) {
    add<<<1, 1>>>(d_x, d_y);
    cudaMemset(d_y, 0, sizeof(T));
}
}  // namespace clad::custom_derivatives

template <class T> void custom_derivative(T* y, const T* x) {
    for (int t = 0; t < STEPS; t++) custom(y + t, x);
}

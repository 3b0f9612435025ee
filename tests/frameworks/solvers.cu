// Host functions for the frameworks' tests. Each has a plain equivalent beside its test.
#include <cstdio>
#include <cstdlib>
#include <utility>

__constant__ float drift;
struct Fields { float *u, *v; int n; };

__global__ void advance(float* next, const float* u, float rate, int n) {
    int i = threadIdx.x;
    if (i < n) next[i] = u[i] + rate * sinf(u[(i + 1) % n]) + drift;
}

// The host has arithmetic of its own, sets a variable, prints, and returns a number.
float solve(float* y, const float* x, float rate, int n, int steps) {
    float *u, *next, first, small = 0.01f * rate * rate;
    cudaMalloc(&u, n * sizeof(float));
    cudaMalloc(&next, n * sizeof(float));
    cudaMemcpy(u, x, n * sizeof(float), cudaMemcpyDefault);
    cudaMemcpyToSymbol(drift, &small, sizeof small);
    for (int step = 0; step < steps; ++step) {
        advance<<<1, 32>>>(next, u, expf(rate) / steps, n);
        std::swap(u, next);
    }
    cudaMemcpy(y, u, n * sizeof(float), cudaMemcpyDefault);
    cudaMemcpy(&first, u, sizeof first, cudaMemcpyDeviceToHost);
    cudaFree(u);
    cudaFree(next);
    printf("solved\n");
    return first * first;
}

__global__ void turn(Fields f, const float* angle) {
    int i = threadIdx.x;
    if (i < f.n) f.v[i] += f.u[i] * angle[i], f.u[i] *= cosf(angle[i]);
}

void spin(Fields f, const float* angle, bool randomly) {
    for (int step = randomly ? rand() % 2 : 1; step < 3; ++step) turn<<<1, 32>>>(f, angle);
}

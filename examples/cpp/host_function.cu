// The gradient of a host function with a time loop. Build it with: retrograde nvcc host_function.cu -o host_function
#include "clad/Differentiator/Differentiator.h"

__global__ void cool(double* next, const double* now, double rate, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) next[i] = now[i] - rate * now[i];
}

double heat_left(const double* start, double rate, int n, int steps) {
  double *now, *next, *end = new double[n], sum = 0;
  cudaMalloc(&now, n * sizeof(double));
  cudaMalloc(&next, n * sizeof(double));
  cudaMemcpy(now, start, n * sizeof(double), cudaMemcpyHostToDevice);
  for (int step = 0; step < steps; ++step) {
    cool<<<(n + 255) / 256, 256>>>(next, now, rate, n);
    std::swap(now, next);
  }
  cudaMemcpy(end, now, n * sizeof(double), cudaMemcpyDeviceToHost);
  for (int i = 0; i < n; ++i) sum += end[i];
  cudaFree(now);
  cudaFree(next);
  delete[] end;
  return sum;
}

int main() {
  double start[] = {1, 2, 3, 4}, d_start[4] = {}, d_rate = 0;
  clad::gradient(heat_left, "start, rate").execute(start, 0.01, 4, 100, d_start, &d_rate);
  printf("d_start[0] = %.6f, and should be %.6f\n", d_start[0], pow(0.99, 100));
  printf("d_rate = %.4f, and should be %.4f\n", d_rate, -1000 * pow(0.99, 99));
}

// A program written for Clad. Build it with: retrograde nvcc with_clad.cu -o with_clad
#include "clad/Differentiator/Differentiator.h"

__global__ void spring_energy(double* energy, const double* stretch, double stiffness) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(energy, 0.5 * stiffness * stretch[i] * stretch[i]);
}

int main() {
  const int n = 4;
  double *energy, *stretch, *d_energy, *d_stretch, *d_stiffness;
  for (double** array : {&energy, &stretch, &d_energy, &d_stretch, &d_stiffness}) {
    cudaMallocManaged(array, n * sizeof(double));
    for (int i = 0; i < n; ++i) (*array)[i] = 0;
  }
  for (int i = 0; i < n; ++i) stretch[i] = i + 1;
  *d_energy = 1;

  auto gradient = clad::gradient(spring_energy);
  gradient.execute_kernel(dim3(1), dim3(n), energy, stretch, 10.0, d_energy, d_stretch, d_stiffness);
  cudaDeviceSynchronize();

  printf("energy = %g\n", *energy);
  printf("d_stretch = %g %g %g %g\n", d_stretch[0], d_stretch[1], d_stretch[2], d_stretch[3]);
  printf("d_stiffness = %g\n", *d_stiffness);
  for (double* array : {energy, stretch, d_energy, d_stretch, d_stiffness}) cudaFree(array);
}

// Runs a list of instructions on parts of four buffers, so that one function stands for any program.
#include <utility>
#include <vector>

__global__ void mix(double* to, const double* a, const double* b, double s, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) to[i] = sin(a[i]) + s * b[i];
}
__global__ void twice(double* to, const double* a, int n) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    const double factor = cos(a[i]);
    for (int k = 0; k < 2; ++k) to[i] = tanh(to[i]) * factor + 0.5;
  }
}
__global__ void gather(double* to, const double* a, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) atomicAdd(to, 0.125 * a[i]);
}

enum { MIX, TWICE, GATHER, COPY, CLEAR, SWAP, RENEW, READ, WRITE, DOWN, UP };

double machine(double* state, double s, const int* code, int count, int n) {
  double* buffers[4];
  for (int at = 0; at < 4; ++at) {
    at == 3 ? cudaMallocManaged(&buffers[at], n * sizeof(double)) : cudaMalloc(&buffers[at], n * sizeof(double));
    cudaMemcpy(buffers[at], state + at * n, n * sizeof(double), cudaMemcpyDefault);
  }
  std::vector<double> host(n);
  for (; count--; code += 8) {
    double *to = buffers[code[1]] + code[2], *a = buffers[code[3]] + code[4], *b = buffers[code[5]] + code[6];
    const int length = code[7];
    const size_t bytes = length * sizeof(double);
    switch (code[0]) {
      case MIX: mix<<<(length + 31) / 32, 32>>>(to, a, b, s, length); break;
      case TWICE: twice<<<1, 32>>>(to, a, length); break;
      case GATHER: gather<<<(length + 31) / 32, 32>>>(to, a, length); break;
      case COPY: cudaMemcpy(to, a, bytes, cudaMemcpyDefault); break;
      case CLEAR: cudaMemset(to, 0, bytes); break;
      case SWAP: std::swap(buffers[code[1]], buffers[code[3]]); break;
      case RENEW:
        cudaMalloc(&a, n * sizeof(double));
        cudaMemcpy(a, buffers[code[1]], n * sizeof(double), cudaMemcpyDefault);
        cudaFree(buffers[code[1]]);
        buffers[code[1]] = a;
        break;
      case READ: s = 0.9 * cos(s + host[code[2]]); break;
      case WRITE: host[code[2]] = s * host[code[4]]; break;
      case DOWN: cudaMemcpy(&host[code[2]], a, bytes, cudaMemcpyDefault); break;
      case UP: cudaMemcpy(to, &host[code[4]], bytes, cudaMemcpyDefault); break;
    }
  }
  for (int at = 0; at < 4; ++at) cudaMemcpy(state + at * n, buffers[at], n * sizeof(double), cudaMemcpyDefault);
  return s;
}

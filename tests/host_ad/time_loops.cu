#include <utility>
#include <vector>

__global__ void heat(double* next, const double* u, const double* kappa, double dt, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i > 0 && i < n - 1) next[i] = u[i] + dt * kappa[i] * (u[i - 1] + u[i + 1] - 2 * u[i]);
}
__global__ void force(double* f, const double* u, const double* push, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) f[i] = push[i] - u[(i + 1) % n];
}
__global__ void kick(double* u, const double* f, double dt, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) u[i] += dt * sin(f[i] * u[i]);
}
// Each launch gives another order, as a sort by tickets may.
__global__ void deal(int* order, unsigned* tickets, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) order[atomicAdd(tickets, 1) % n] = i;
}
__global__ void take(double* to, const double* from, const int* order, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) to[i] = sin(from[order[i]]);
}
__global__ void put(double* to, const double* from, const int* order, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) to[order[i]] = 1.1 * from[i];
}

double* upload(const double* from, int n) {
  double* made;
  cudaMalloc(&made, n * sizeof(double));
  cudaMemcpy(made, from, n * sizeof(double), cudaMemcpyDefault);
  return made;
}

void diffuse(double* y, const double* x, const double* k, double dt, int n, int steps) {
  double *u = upload(x, n), *next = upload(x, n), *kappa = upload(k, n);
  for (int t = 0; t < steps; ++t) {
    heat<<<(n + 63) / 64, 64>>>(next, u, kappa, dt, n);
    std::swap(u, next);
  }
  cudaMemcpy(y, u, n * sizeof(double), cudaMemcpyDefault);
  cudaFree(u), cudaFree(next), cudaFree(kappa);
}

// Each step allocates, is sent something by the host, and updates in place.
void drive(double* y, const double* x, const double* k, double dt, int n, int steps) {
  double* u = upload(x, n);
  for (int t = 0; t < steps; ++t) {
    std::vector<double> sent(k, k + n);
    sent[t % n] *= t % 3;
    double *push = upload(sent.data(), n), *f;
    cudaMalloc(&f, n * sizeof(double));
    force<<<(n + 63) / 64, 64>>>(f, u, push, n);
    kick<<<(n + 63) / 64, 64>>>(u, f, dt, n);
    cudaFree(f), cudaFree(push);
  }
  cudaMemcpy(y, u, n * sizeof(double), cudaMemcpyDefault);
}

void shuffle(double* y, const double* x, const double* k, double dt, int n, int steps) {
  double *u = upload(x, n), *sorted = upload(k, n);
  int* order;
  unsigned* tickets;
  cudaMalloc(&order, n * sizeof(int)), cudaMalloc(&tickets, sizeof(unsigned));
  for (int t = 0; t < steps; ++t) {
    cudaMemset(tickets, t, sizeof(unsigned) / 2), cudaMemset((char*)tickets + 2, 0, 2);
    deal<<<(n + 63) / 64, 64>>>(order, tickets, n);
    take<<<(n + 63) / 64, 64>>>(sorted, u, order, n);
    put<<<(n + 63) / 64, 64>>>(u, sorted, order, n);
  }
  cudaMemcpy(y, u, n * sizeof(double), cudaMemcpyDefault);
}

void keep_all(double* y, const double* x, const double* k, double dt, int n, int steps) {
  double *states, *kappa = upload(k, n);
  cudaMalloc(&states, (steps + 1) * n * sizeof(double));
  for (int t = 0; t <= steps; ++t) cudaMemcpy(states + t * n, x, n * sizeof(double), cudaMemcpyDefault);
  for (int t = 0; t < steps; ++t) heat<<<(n + 63) / 64, 64>>>(states + (t + 1) * n, states + t * n, kappa, dt, n);
  cudaMemcpy(y, states + steps * n, n * sizeof(double), cudaMemcpyDefault);
}

// Threads that work alone. `x` and `y` have an element for each, and `n` is a little less than their length.
#define KERNEL(name) __global__ void name(real* y, const real* x, int n)
#define THREAD                                         \
  const int i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= n) return

KERNEL(branches) {
  THREAD;
  real v = x[i], w = x[(i + 1) % n];
  if (v > 0 && (w *= v) > real(0.2))
    v = sin(w);
  else if (v < -1 || (v += w * w) > 1)
    w = v * w;
  else
    return;
  y[i] = (v > w ? v : w) * (i % 2 ? x[0] : w);
}

KERNEL(switch_that_falls_through) {
  THREAD;
  real v = x[i];
  for (int step = 0; step < 3; ++step) {
    switch ((i + step) % 6) {
      case 0: v = sin(v);
      case 1: v *= x[step]; break;
      case 2: continue;
      default: v += 1;
      case 4:
        if (v > 0) break;
        y[i] = v * v;
        return;
    }
    v = v * v / 2;
  }
  y[i] = v;
}

KERNEL(newton) {
  THREAD;
  real target = 1 + 20 * x[i] * x[i], root = target;
  while (fabs(root * root - target) > real(0.5)) root = (root + target / root) / 2;
  y[i] = root;
}

KERNEL(do_while_with_continue) {
  THREAD;
  real v = x[i];
  int step = 0;
  do {
    if (++step % 3 == 0) continue;
    v = v * cos(v) + real(0.5);
  } while (step < i % 7);
  y[i] = v;
}

KERNEL(nested_loops_that_data_end) {
  THREAD;
  real v = x[i];
  for (int a = 0; a < i % 5; ++a) {
    for (int b = a; b < n; ++b) {
      if (x[b] * v > real(0.3)) break;
      if (x[b] < -1) continue;
      for (int c = b % 3; c > 0; --c) v = sin(v + x[c]);
      if (v > real(0.95)) {
        y[i] = v * x[a];
        return;
      }
    }
    v *= x[a];
  }
  y[i] = v;
}

KERNEL(odd_counters) {
  THREAD;
  real v = x[i];
  for (int k = n; k > i; k -= 7) v = sin(v) + x[k] / 4;
  for (unsigned k = i; k-- > 20u;) v = v * real(0.75) + x[k] * x[k - 1];
  for (int k = 1; k <= i; k *= 3) v = cos(v) * x[k];
  for (long long low = 0, high = i; low < high; low += 4, high -= 5) v += x[low] * x[high] * cos(v);
  for (real time = 0; time < real(0.9); time += real(0.25)) v += time * sin(v);
  for (unsigned char k = 254; k != 2; ++k) v = sin(v) + x[k % 8];
  y[i] = v;
}

KERNEL(values_that_change_places) {
  THREAD;
  real a = x[i], b = x[i + 1], c = 1, last = 0;
  for (int step = 0; step < i % 6; ++step) {
    real held = a;
    a = b;
    b = c;
    c = held * sin(a);
    if (step == 2) last = b;
  }
  y[i] = a + 2 * b + 3 * c + last * last;
}

KERNEL(product_with_a_zero) {
  THREAD;
  real product = 1;
  for (int k = i % 4; k < i % 9; ++k) product *= x[k] + x[i] - (k == 3 ? x[3] + x[i] : 0);
  y[i] = product;
}

KERNEL(compound_assignments) {
  THREAD;
  real v = x[i], w = 2 + v * v;
  v *= v;
  v += w++ * x[i];
  v /= --w;
  (w -= v) *= x[i + 1];
  y[i] -= v;
  y[i] *= y[i] + w;
  y[i] /= 3 + x[i] * x[i];
  y[i]++;
}

KERNEL(local_array_sorted) {
  THREAD;
  real kept[6];
  int count = 2 + i % 5;
  for (int k = 0; k < count; ++k) {
    real v = x[(i + 3 * k) % n] * x[i];
    int at = k;
    for (; at > 0 && kept[at - 1] > v; --at) kept[at] = kept[at - 1];
    kept[at] = v;
  }
  y[i] = kept[count / 2] * kept[0];
}

KERNEL(local_array_updated) {
  THREAD;
  real state[2][3] = {{x[i], 1}};
  for (int step = 0; step < i % 8; ++step) {
    real* row = state[step % 2];
    state[1 - step % 2][step % 3] += sin(row[0] * x[step]) + row[(step + i) % 3] * row[1];
  }
  y[i] = state[0][i % 3] * state[1][0] + state[1][2];
}

KERNEL(pointers) {
  THREAD;
  real a = x[i], b = x[i + 1];
  real* chosen = a > b ? &a : &b;
  *chosen *= *chosen;
  for (const real *p = x + i, *end = x + n; p < end; p += 9) a = sin(a) + *p * p[end - p > 1];
  const real* source = i % 3 ? x + i : i % 2 ? y + i : nullptr;
  *(y + i) = a * b + (source ? *source * *source : 0);
}

__device__ real clipped(real v, real limit) {
  if (v > limit) return limit;
  for (int k = 0; k < 3; ++k)
    if ((v *= 2) < -limit) return v * v;
  return v;
}

__device__ void rotate(real& a, real* b, const real& angle) {
  real held = a * cos(angle) - *b * sin(angle);
  *b = a * sin(angle) + *b * cos(angle);
  a = held;
}

__device__ real& larger(real& a, real& b) { return a > b ? a : b; }

KERNEL(calls) {
  THREAD;
  real a = x[i], b = x[i + 1];
  rotate(a, &b, x[0]);
  rotate(a, &b, a);
  rotate(b, &b, a);
  rotate(y[i], &a, b);
  larger(a, b) *= clipped(a, x[1] * x[1]);
  y[i] += a * clipped(b, 1);
}

KERNEL(in_place_recurrence) {
  THREAD;
  if (i % 8) return;
  for (int k = i + 1; k < min(i + 8, n); ++k) y[k] = y[k] * sin(y[k - 1]) + x[k];
  for (int k = min(i + 8, n) - 2; k >= i; --k) y[k] *= y[k + 1];
}

KERNEL(stores_that_hide_others) {
  THREAD;
  y[i] = x[i] * x[i];
  for (int k = 0; k < i % 4; ++k) y[i] = sin(x[i + k]);
  if (x[i] > 1) y[i] = 5;
}

KERNEL(grid_stride) {
  for (int i = blockIdx.x * 3 + threadIdx.x; i < n && threadIdx.x < 3; i += 3 * gridDim.x) y[i] = x[i] * x[n - 1 - i] * x[0];
}

KERNEL(three_dimensions) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int i = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  y[i] = x[i] * x[threadIdx.y + blockIdx.z] + x[blockIdx.y * 2 + threadIdx.z] * x[warpSize - threadIdx.x];
}

KERNEL(through_integers) {
  THREAD;
  int whole = x[i] * 3;
  short small = whole * 20000;
  unsigned hash = i * 2654435761u >> 29;
  y[i] = (x[i] * 3 - whole) * x[hash] + small / 20000 * x[i] + (x[i] > 0) * double(x[i]) * x[i];
}

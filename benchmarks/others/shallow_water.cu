// One Lax-Friedrichs step of the shallow-water equations, with periodic edges. The planes are depth and two momenta.

struct State {
  float h, p, q;
};

__device__ State state_at(const float* planes, int x, int y, int n) {
  int at = (y + n) % n * n + (x + n) % n;
  return {planes[at], planes[n * n + at], planes[2 * n * n + at]};
}

__device__ State flux(State s, float along, float gravity, bool across) {
  float speed = along / s.h, pressure = 0.5f * gravity * s.h * s.h;
  return {along, s.p * speed + (across ? pressure : 0.0f), s.q * speed + (across ? 0.0f : pressure)};
}

__global__ void shallow_water(float* next, const float* now, float gravity, float ratio, int n) {
  int x = blockIdx.x * blockDim.x + threadIdx.x;
  int y = blockIdx.y * blockDim.y + threadIdx.y;
  if (x >= n || y >= n) return;
  State w = state_at(now, x - 1, y, n), e = state_at(now, x + 1, y, n);
  State s = state_at(now, x, y - 1, n), t = state_at(now, x, y + 1, n);
  State fw = flux(w, w.p, gravity, true), fe = flux(e, e.p, gravity, true);
  State fs = flux(s, s.q, gravity, false), ft = flux(t, t.q, gravity, false);
  next[y * n + x] = 0.25f * (w.h + e.h + s.h + t.h) - ratio * (fe.h - fw.h + ft.h - fs.h);
  next[(n + y) * n + x] = 0.25f * (w.p + e.p + s.p + t.p) - ratio * (fe.p - fw.p + ft.p - fs.p);
  next[(2 * n + y) * n + x] = 0.25f * (w.q + e.q + s.q + t.q) - ratio * (fe.q - fw.q + ft.q - fs.q);
}

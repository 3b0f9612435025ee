// Each CASE is a function of two doubles, which test_language.py compares with the C++ compiler's own reading.

struct Vec {
  double x, y;
  __device__ Vec() : x(1), y(2) {}
  __device__ Vec(double both) : Vec(both, both) {}
  __device__ Vec(double x, double y) : x(x), y(y) {}
  __device__ Vec operator+(Vec other) const { return {x + other.x, y + other.y}; }
  __device__ Vec& operator*=(double s) { x *= s, y *= s; return *this; }
  __device__ double& operator[](int i) { return i ? y : x; }
  __device__ double dot(const Vec& other) const { return x * other.x + this->y * other.y; }
  __device__ explicit operator double() const { return x - y; }
  __device__ static Vec unit() { return Vec(1, 0); }
  __device__ friend Vec operator*(double s, Vec v) { return v *= s; }
};
CASE(methods_and_operators) {
  Vec a(x, y), b, c = x * a + y;
  (b *= x)[1] += y;
  return a.dot(b) + double(c) * a.unit().x + (a + b).y + Vec::unit().dot(y);
}
CASE(arrays_of_objects) {
  Vec none[3], some[3] = {{x, y}, y};
  return none[2].dot(some[0]) + some[1].dot(some[2]) * x;
}
CASE(conditional_objects) {
  Vec a(x, y), b(y * y, x);
  Vec larger = x > y ? a : b, made = x > y ? Vec(x) : a + b;
  return larger.dot(made);
}
struct Particle { int id; double mass; Vec at; bool alive = true; double spin[2] = {3, 4}; };
__device__ Particle heavier(Particle p, double by) { p.mass *= by; return p; }
CASE(aggregates) {
  Particle p{7, x, {y, x}}, q = heavier(p, y), zero{}, named = {.id = 1, .at = Vec(y)};
  p = q;
  q.mass = 0;
  return p.mass * p.id + p.at.x * q.spin[1] + q.alive + zero.mass + zero.at.y + named.at.y * x + named.mass;
}
struct Pair { double first, second; };
struct Nested { Pair pair; double rest[2]; };
CASE(braces_left_out) {
  Pair p = {x, 2};
  Nested flat = {x, y, x * y}, whole = {p, y}, made = Nested();
  p = {p.second, p.first};
  return flat.pair.second * flat.rest[0] + flat.rest[1] + whole.pair.first * whole.rest[0] + made.rest[1] + p.second * y;
}
struct Tagged { int tag = 5; };
struct Weighted {
  double weight;
  __device__ Weighted(double weight) : weight(weight) {}
  __device__ double weigh(double v) const { return weight * v; }
};
struct Body : Tagged, Weighted {
  double extra = weight * 2;
  using Weighted::Weighted;
  __device__ double total() const { return weigh(extra) + tag * weight; }
};
CASE(inheritance) {
  Body body(x);
  Weighted* base = &body;
  Weighted sliced = body;
  base->weight *= y;
  return body.total() + static_cast<Body*>(base)->extra + static_cast<Body&>(*base).tag + sliced.weigh(y);
}
struct Point {
  union {
    struct { double u, v; };
    double at[2];
  };
  __device__ Point(double u, double v) : u(u), v(v) {}
  __device__ double product() const { return at[0] * v; }
};
CASE(anonymous_members) {
  Point p(x, y), q = p;
  q.at[1] *= q.u;
  return q.product() + p.v;
}
struct Doubling {
  double v;
  __device__ Doubling(double v) : v(v) {}
  __device__ Doubling(const Doubling& other) : v(2 * other.v) {}
  __device__ Doubling& operator=(const Doubling& other) { v = 3 * other.v; return *this; }
  __device__ ~Doubling() {}
};
struct Holder { Doubling inner; double plain; };
CASE(members_with_their_own_copies) {
  Holder a{x, y}, b = a, c{0.0, 0.0};
  c = b;
  return b.inner.v * c.inner.v + c.plain;
}
struct Emptied {
  double v;
  __device__ Emptied(double v) : v(v) {}
  __device__ Emptied(Emptied&& other) : v(other.v) { other.v = 0; }
};
struct Owner { Emptied inner; };
CASE(members_with_their_own_moves) {
  Owner a{Emptied(x)}, b = static_cast<Owner&&>(a);
  return a.inner.v + b.inner.v * y;
}
struct View {
  double& target;
  const double* source;
  __device__ void add() const { target += *source * target; }
};
CASE(reference_members) {
  View view{x, &y}, copy = view;
  view.add(), copy.add();
  return x;
}
CASE(structured_bindings) {
  Pair pair{x, y};
  double v[2] = {y, x};
  auto [a, b] = pair;
  auto& [c, d] = pair;
  auto [e, f] = v;
  c *= b, a += 1, e *= 2;
  return a * pair.first + d * e * f + v[0];
}
struct Large { double v[80]; int n; };
__device__ Large filled(double with) {
  Large large;
  for (int i = 0; i < 80; ++i) large.v[i] = with * i;
  large.n = 79;
  return large;
}
CASE(large_objects) {
  Large a = filled(x), b = a;
  return b.v[b.n] * y;
}

// These run on the host.
#include <algorithm>
#include <array>
#include <memory>
#include <numeric>
#include <vector>

// Each way of making or assigning one leaves its own digit in `history`.
struct Traced {
  long history;
  Traced() : history(1) {}
  Traced(int) : history(2) {}
  Traced(const Traced& other) : history(10 * other.history + 3) {}
  Traced(Traced&& other) noexcept : history(10 * other.history + 4) {}
  Traced& operator=(const Traced& other) { return history = 100 * other.history + 10 * (history % 10) + 5, *this; }
  Traced& operator=(Traced&& other) { return history = 100 * other.history + 10 * (history % 10) + 6, *this; }
};
struct Counted {
  int* ended;
  Counted(int* ended) : ended(ended) {}
  ~Counted() { ++*ended; }
};
struct Constant { const double value; };
using Traces = std::vector<Traced>;
long4 ends(const Traces& v) { return make_long4(v.front().history, v.back().history, v.size(), v.capacity()); }
double4 ends(const std::vector<double>& v) { return make_double4(v.front(), v.back(), v.size(), v.capacity()); }
// Probes
// @make: (2), (2,t), {t}, (w), (std::move(w)), (w.begin(),w.end())
{ Traced t; Traces w(3), v@make; return ends(v); }
// @change: push_back(t), push_back(Traced(i)), push_back(v[0]), emplace_back(), emplace_back(i), emplace_back(t), resize(3), resize(5), resize(1), resize(3,t), reserve(7), pop_back(), assign(1,t), assign(4,t), assign(w.begin(),w.end()), swap(w), operator=(w), operator=(v), operator=(std::move(w)), shrink_to_fit()
{ Traced t; Traces v(2), w(3); v.@change; return ends(v); }
{ Traced t; Traces v(2), w(3); v.reserve(6); v.@change; return ends(v); }
{ std::vector<double> v; for (int n = 0; n < 5; ++n) v.push_back(n * d); return ends(v); }
{ std::vector<double> v(2, d); v.resize(1); v.resize(3); return ends(v); }
{ std::vector<double> v(2, d); v.clear(); return make_int2(v.empty(), v.capacity()); }
{ std::vector<double> v(3, 1); return v.at(1) + v.data()[2]; }
{ std::vector<std::vector<double>> v(2, {d, d2}); v.push_back(v[0]); v[0][1] = 0; v.resize(9); return ends(v[2]); }
{ std::vector<Constant> v; v.push_back({d}); v.push_back({d2}); return v[0].value; }
{ int ended = 0; { std::vector<Counted> v; v.reserve(3); v.emplace_back(&ended); v.emplace_back(&ended); v.pop_back(); ended *= 10; } return ended; }
// @member: value_type(), size_type()
type std::vector<float>::@member
type *std::vector<float>::iterator()
type *std::vector<float>::const_iterator()
{ auto p = std::make_unique<double[]>(2); p[1] = d; std::unique_ptr<double[]> q(p.release()); return make_double3(q[0], q.get()[1], !p.get()); }
{ auto p = std::make_unique<Traced[]>(2); long made = p[1].history; p.reset(); return made; }
{ auto p = std::make_unique<double>(d); std::unique_ptr<double> q; q = std::move(p); return make_double2(*q, !p); }
{ int ended = 0; { auto p = std::make_unique<Counted>(&ended); p.reset(new Counted(&ended)); ended *= 10; } return ended; }
{ int ended = 0; { auto note = [](int* p) { *p = 7; }; std::unique_ptr<int, decltype(note)> p(&ended, note); } return ended; }
{ auto p = std::make_shared<double>(d); std::shared_ptr<double> q, r = p; q = r; r = std::move(q); return make_double3(*r, !q, p.get() == r.get()); }
{ int ended = 0; { auto p = std::make_shared<Counted>(&ended); auto q = p; p.reset(); *q->ended += 10; } return ended; }
sizeof(std::vector<float>::allocator_type)
// @algorithm: fill(v.begin(),v.end(),t), fill_n(v.begin(),1,t), copy(w.begin(),w.end(),v.begin()), copy_n(w.begin(),1,v.begin()), reverse(v.begin(),v.end()), iota(v.begin(),v.end(),i)
{ Traced t; Traces v(3), w(3); std::@algorithm; return ends(v); }
{ std::vector<double> v{d, d2}; std::transform(v.begin(), v.end(), v.begin(), [](int n) { return n + 0.5; }); return ends(v); }
// @start: 0, 0.5f, 0.5
{ double x[] = {d, d2, d3}; return std::accumulate(x, x + 3, @start); }
{ double x[] = {d, d2, d3}; return std::accumulate(x, x + 3, @start, [](double a, double b) { return 2 * a + b; }); }
{ double x[] = {d, d2, d3}; return std::inner_product(x, x + 2, x + 1, @start); }
{ std::array<double, 2> a{d, d2}; return a.at(i - 2); }
// @pick: min, max
std::@pick({f3, f, f2})
// @find: min_element, max_element
{ double x[] = {d3, d, d2, d, d2}; return std::@find(x, x + 5) - x; }
{ double x[] = {d3, -d2, d}; return *std::@find(x, x + 3, [](double a, double b) { return a * a < b * b; }); }
// These are only named, for host code that is never run, and for libc++'s own headers.
// Not compared: map unordered_map function __throw_out_of_range __constexpr_wmemcmp

// Thrust's algorithms and functors, over the primitives of parallel.h.
#pragma once
#pragma clang system_header
#include "thrust_iterators.h"

namespace thrust {

using std::divides, std::equal_to, std::greater, std::greater_equal, std::less, std::less_equal, std::logical_and,
    std::logical_not, std::logical_or, std::minus, std::modulus, std::negate, std::not_equal_to;
template <class T = void> struct identity { RG_FUNCTION constexpr T operator()(const T& x) const { return x; } };
template <> struct identity<void> { template <class T> RG_FUNCTION constexpr T operator()(const T& x) const { return x; } };
template <class T = void> struct square { RG_FUNCTION constexpr T operator()(const T& x) const { return x * x; } };
template <> struct square<void> { template <class T> RG_FUNCTION constexpr T operator()(const T& x) const { return x * x; } };
template <class Argument, class Result> struct unary_function { using result_type = Result; };
template <class First, class Second, class Result> struct binary_function { using result_type = Result; };

namespace placeholders {

template <int at> struct Argument {
  template <class... Given> RG_FUNCTION auto operator()(const Given&... given) const { return get<at>(tuple<Given...>(given...)); }
};
template <class Op, class A, class B> struct Operation {
  A a;
  B b;
  template <class... Given> RG_FUNCTION auto operator()(const Given&... given) const { return Op()(of(a, given...), of(b, given...)); }
  template <class Part, class... Given> static RG_FUNCTION auto of(const Part& part, const Given&... given) {
    if constexpr (std::is_arithmetic_v<Part>) return part;
    else return part(given...);
  }
};
template <class> constexpr bool is_expression = false;
template <int at> constexpr bool is_expression<Argument<at>> = true;
template <class Op, class A, class B> constexpr bool is_expression<Operation<Op, A, B>> = true;
#define RG_OPERATOR(symbol, Op)                                                                \
  template <class A, class B, class = std::enable_if_t<is_expression<A> || is_expression<B>>> \
  RG_FUNCTION Operation<Op<>, A, B> operator symbol(A a, B b) { return {a, b}; }
RG_OPERATOR(+, plus) RG_OPERATOR(-, minus) RG_OPERATOR(*, multiplies) RG_OPERATOR(/, divides) RG_OPERATOR(%, modulus)
RG_OPERATOR(<, less) RG_OPERATOR(>, greater) RG_OPERATOR(<=, less_equal) RG_OPERATOR(>=, greater_equal)
RG_OPERATOR(==, equal_to) RG_OPERATOR(!=, not_equal_to)
#undef RG_OPERATOR
constexpr Argument<0> _1;
constexpr Argument<1> _2;

}

// Each takes `on_device` first, and then Thrust's own arguments.
namespace detail {

namespace parallel = ::__rg_parallel;
using parallel::computed, parallel::each, parallel::Start, parallel::Store;
#define RG_GENERIC(...) template <bool on_device, __VA_ARGS__> RG_FUNCTION

RG_GENERIC(class It, class F) It for_each(It first, It last, F f) {
  return each<on_device>(last - first, [at = raw(first), f](ptrdiff_t i) mutable { f(at[i]); }), last;
}
RG_GENERIC(class It, class N, class F) It for_each_n(It first, N count, F f) { return for_each<on_device>(first, first + count, f); }

RG_GENERIC(class In, class Out, class F) Out transform(In first, In last, Out out, F f) {
  each<on_device>(last - first, [in = raw(first), out = raw(out), f](ptrdiff_t i) mutable { out[i] = f(in[i]); });
  return out + (last - first);
}
RG_GENERIC(class A, class B, class Out, class F) Out transform(A first, A last, B other, Out out, F f) {
  each<on_device>(last - first, [a = raw(first), b = raw(other), out = raw(out), f](ptrdiff_t i) mutable { out[i] = f(a[i], b[i]); });
  return out + (last - first);
}

template <class In, class Out> void copy_with_device(In first, ptrdiff_t count, Out out) {
  constexpr bool is_bytes = std::is_pointer_v<Raw<In>> && std::is_pointer_v<Raw<Out>> && std::is_same_v<Value<In>, Value<Out>>;
  if constexpr (is_bytes) {
    if (count) __rg_copy(raw(out), raw(first), count * sizeof(Value<In>));
  } else if constexpr (std::is_pointer_v<In> || std::is_pointer_v<Out>) {  // which may be on either side
    using Staged = Value<std::conditional_t<std::is_pointer_v<In>, In, Out>>;
    parallel::Buffer<Staged> staged(count);
    copy_with_device(first, count, device_ptr<Staged>(staged.data)), copy_with_device(device_ptr<Staged>(staged.data), count, out);
  } else {
    each<true>(count, [in = raw(first), out = raw(out)](ptrdiff_t i) { out[i] = in[i]; });
  }
}
RG_GENERIC(class In, class Out) Out copy(In first, In last, Out out) {
  if constexpr (on_device) copy_with_device(first, last - first, out);
  else each<false>(last - first, [first, out](ptrdiff_t i) { out[i] = first[i]; });
  return out + (last - first);
}
RG_GENERIC(class In, class N, class Out) Out copy_n(In first, N count, Out out) { return detail::copy<on_device>(first, first + count, out); }

RG_GENERIC(class Out, class T) void fill(Out first, Out last, T value) {
  each<on_device>(last - first, [out = raw(first), value](ptrdiff_t i) { out[i] = value; });
}
RG_GENERIC(class Out, class N, class T) Out fill_n(Out first, N count, T value) {
  return detail::fill<on_device>(first, first + count, value), first + count;
}
RG_GENERIC(class Out, class F) void tabulate(Out first, Out last, F f) {
  detail::transform<on_device>(counting_iterator<ptrdiff_t>(0), counting_iterator<ptrdiff_t>(last - first), first, f);
}
RG_GENERIC(class Out, class T = Value<Out>) void sequence(Out first, Out last, T start = 0, T step = 1) {
  detail::tabulate<on_device>(first, last, [start, step](ptrdiff_t i) { return start + step * T(i); });
}
RG_GENERIC(class Map, class In, class Out) Out gather(Map first, Map last, In in, Out out) {
  return detail::transform<on_device>(first, last, out, [in = raw(in)](Value<Map> at) { return in[at]; });
}
RG_GENERIC(class In, class Map, class Out) void scatter(In first, In last, Map map, Out out) {
  detail::transform<on_device>(first, last, make_permutation_iterator(out, map), identity<>());
}

template <bool on_device, class It> void permute(It first, ptrdiff_t count, const int* order) {
  parallel::Buffer<Value<It>, on_device> moved(count);
  parallel::gather<on_device>(moved.data, count, raw(first), order);
  detail::copy<on_device>(moved.data, moved.data + count, first);
}

// Reductions

RG_GENERIC(class In, class T = Value<In>, class Op = plus<T>) T reduce(In first, In last, T start = T(), Op op = Op()) {
  return parallel::reduce<on_device>(last - first, raw(first), op, start);
}
RG_GENERIC(class In, class F, class T, class Op) T transform_reduce(In first, In last, F f, T start, Op op) {
  return detail::reduce<on_device>(make_transform_iterator(first, f), make_transform_iterator(last, f), start, op);
}
RG_GENERIC(class A, class B, class T, class Op = plus<T>, class Product = multiplies<T>)
T inner_product(A first, A last, B other, T start, Op op = Op(), Product product = Product()) {
  const auto products = computed([a = raw(first), b = raw(other), product](ptrdiff_t i) { return T(Product(product)(a[i], b[i])); });
  return parallel::reduce<on_device>(last - first, products, op, start);
}
RG_GENERIC(class In, class Test) ptrdiff_t count_if(In first, In last, Test test) {
  const auto counted = [test](Value<In> x) mutable { return int(bool(test(x))); };
  return detail::transform_reduce<on_device>(first, last, counted, ptrdiff_t(0), plus<ptrdiff_t>());
}
RG_GENERIC(class In, class T) ptrdiff_t count(In first, In last, T value) {
  return detail::count_if<on_device>(first, last, [value](Value<In> x) { return x == value; });
}
// Only positions are reduced, so the derivative follows the element that the caller then reads.
RG_GENERIC(class In, class Less = less<Value<In>>) In min_element(In first, In last, Less less = Less()) {
  const auto earlier = [in = raw(first), less](int a, int b) mutable { return less(in[b], in[a]) ? +b : +a; };
  return first + parallel::reduce<on_device>(last - first, counting_iterator<int>(0), earlier, 0);
}
RG_GENERIC(class In, class Less = less<Value<In>>) In max_element(In first, In last, Less less = Less()) {
  return detail::min_element<on_device>(first, last, [less](Value<In> a, Value<In> b) mutable { return less(b, a); });
}

// Scans. Each sums in the type of its starting value, or else of its input, and never in that of its output.

RG_GENERIC(class In, class Out, class Op = plus<>) Out inclusive_scan(In first, In last, Out out, Op op = Op()) {
  parallel::scan<on_device>(last - first, raw(first), Store<Raw<Out>>{raw(out), true}, op, Start<Value<In>>{false, Value<In>()});
  return out + (last - first);
}
RG_GENERIC(class In, class Out, class T = Value<In>, class Op = plus<>) Out exclusive_scan(In first, In last, Out out, T start = T(), Op op = Op()) {
  parallel::scan<on_device>(last - first, raw(first), Store<Raw<Out>>{raw(out), false}, op, Start<T>{true, start});
  return out + (last - first);
}
RG_GENERIC(class In, class Out, class F, class Op) Out transform_inclusive_scan(In first, In last, Out out, F f, Op op) {
  return detail::inclusive_scan<on_device>(make_transform_iterator(first, f), make_transform_iterator(last, f), out, op);
}
RG_GENERIC(class In, class Out, class F, class T, class Op) Out transform_exclusive_scan(In first, In last, Out out, F f, T start, Op op) {
  return detail::exclusive_scan<on_device>(make_transform_iterator(first, f), make_transform_iterator(last, f), out, start, op);
}

// A sum that starts afresh at each head of a run of equal keys, and counts the heads.
template <class T> struct Segment {
  T sum;
  int heads;
};

template <bool on_device, class T, class Keys, class In, class Write, class Equal, class Op>
RG_FUNCTION void scan_segments(ptrdiff_t count, Keys keys, In in, Write write, Equal equal, Op op, Start<T> start) {
  const auto items = computed([keys, in, equal, op, start](ptrdiff_t i) {
    const bool is_head = !i || !Equal(equal)(keys[i - 1], keys[i]);
    const T item = in[i];
    return Segment<T>{is_head && start.is_given ? T(Op(op)(start.value, item)) : T(item), is_head};
  });
  const auto join = [op](const Segment<T>& a, const Segment<T>& b) {
    return Segment<T>{b.heads ? T(b.sum) : T(Op(op)(a.sum, b.sum)), a.heads + b.heads};
  };
  parallel::scan<on_device>(count, items, write, join, Start<Segment<T>>{false, {T(), 0}});
}

RG_GENERIC(class Keys, class In, class Out, class Equal = equal_to<>, class Op = plus<>)
Out inclusive_scan_by_key(Keys first, Keys last, In in, Out out, Equal equal = Equal(), Op op = Op()) {
  using T = Value<In>;
  const auto write = [out = raw(out)](ptrdiff_t i, const Segment<T>&, const Segment<T>& with) { out[i] = with.sum; };
  scan_segments<on_device>(last - first, raw(first), raw(in), write, equal, op, Start<T>{false, T()});
  return out + (last - first);
}
RG_GENERIC(class Keys, class In, class Out, class T = Value<In>, class Equal = equal_to<>, class Op = plus<>)
Out exclusive_scan_by_key(Keys first, Keys last, In in, Out out, T start = T(), Equal equal = Equal(), Op op = Op()) {
  const auto write = [out = raw(out), start](ptrdiff_t i, const Segment<T>& before, const Segment<T>& with) {
    out[i] = with.heads > before.heads ? T(start) : T(before.sum);
  };
  scan_segments<on_device>(last - first, raw(first), raw(in), write, equal, op, Start<T>{true, start});
  return out + (last - first);
}
template <bool on_device, class Keys, class In, class KeysOut, class Out, class Equal = equal_to<>, class Op = plus<>>
pair<KeysOut, Out> reduce_by_key(Keys first, Keys last, In in, KeysOut keys_out, Out out, Equal equal = Equal(), Op op = Op()) {
  using T = Value<In>;
  const ptrdiff_t count = last - first;
  parallel::Buffer<int, on_device> runs(1);
  const auto write = [keys = raw(first), keys_out = raw(keys_out), out = raw(out), runs = runs.data, count, equal](
                         ptrdiff_t i, const Segment<T>& before, const Segment<T>& with) {
    if (with.heads > before.heads) keys_out[with.heads - 1] = keys[i];
    if (i == count - 1 || !Equal(equal)(keys[i], keys[i + 1])) out[with.heads - 1] = with.sum;
    if (i == count - 1) *runs = with.heads;
  };
  scan_segments<on_device>(count, raw(first), raw(in), write, equal, op, Start<T>{false, T()});
  const int found = count ? parallel::fetch(runs.data) : 0;
  return {keys_out + found, out + found};
}

template <bool on_device, class In, class Out, class Op = minus<>> Out adjacent_difference(In first, In last, Out out, Op op = Op()) {
  using T = Value<In>;
  const ptrdiff_t count = last - first;
  const auto differences = [&](auto source) {
    each<on_device>(count, [source, out = raw(out), op](ptrdiff_t i) mutable { out[i] = i ? T(op(source[i], source[i - 1])) : T(source[i]); });
  };
  if constexpr (std::is_pointer_v<Raw<In>> && std::is_pointer_v<Raw<Out>>) {
    const bool is_in_place = (const void*)raw(first) == raw(out);
    parallel::Buffer<T, on_device> kept(is_in_place ? +count : 0);
    if (is_in_place) detail::copy<on_device>(first, last, kept.data);
    differences(is_in_place ? (const T*)kept.data : (const T*)raw(first));
  } else {
    parallel::Buffer<T, on_device> kept(count);  // the output may be the input in disguise
    detail::copy<on_device>(first, last, kept.data), differences((const T*)kept.data);
  }
  return out + count;
}

// Sorting

template <bool on_device, class Keys, class Less> void find_order(parallel::Buffer<int, on_device>& order, Keys first, Keys last, Less less) {
  using Key = Value<Keys>;
  constexpr bool ascends = std::is_same_v<Less, thrust::less<Key>> || std::is_same_v<Less, thrust::less<>>;
  constexpr bool descends = std::is_same_v<Less, greater<Key>> || std::is_same_v<Less, greater<>>;
  const auto keys = parallel::read_only(raw(first));
  if constexpr (on_device && std::is_arithmetic_v<Key> && (ascends || descends))
    parallel::order_by_bits<Key>(order, last - first, keys, descends, 0, 8 * sizeof(Key));
  else
    parallel::order_by_comparing(order, last - first, keys, less);
}
template <bool on_device, class Keys, class Less = less<>> void stable_sort(Keys first, Keys last, Less less = Less()) {
  parallel::Buffer<int, on_device> order(last - first);
  find_order(order, first, last, less), permute<on_device>(first, last - first, order.data);
}
template <bool on_device, class Keys, class It, class Less = less<>> void stable_sort_by_key(Keys first, Keys last, It values, Less less = Less()) {
  parallel::Buffer<int, on_device> order(last - first);
  find_order(order, first, last, less);
  permute<on_device>(first, last - first, order.data), permute<on_device>(values, last - first, order.data);
}
#undef RG_GENERIC

struct Serial {};
struct Parallel {
  constexpr Parallel on(cudaStream_t) const { return {}; }
};
template <class T> constexpr bool is_policy = std::is_same_v<T, Serial> || std::is_same_v<T, Parallel>;

}

constexpr detail::Serial seq, host;
constexpr detail::Parallel device;
namespace cuda { constexpr detail::Parallel par, par_nosync; }

// With no policy, the iterators decide. Within a kernel, `thrust::device` is the calling thread.
#define RG_ALIAS(name, own)                                                                                                   \
  template <class... Given> RG_FUNCTION auto name(detail::Serial, Given... given) { return detail::own<false>(given...); }    \
  template <class... Given> __device__ auto name(detail::Parallel, Given... given) { return detail::own<false>(given...); }   \
  template <class... Given> __host__ auto name(detail::Parallel, Given... given) { return detail::own<true>(given...); }      \
  template <class First, class... Given, class = std::enable_if_t<!detail::is_policy<First>>>                                 \
  auto name(First first, Given... given) {                                                                                    \
    return detail::own<(detail::place_of<First> | ... | detail::place_of<Given>) != detail::HOST>(first, given...);           \
  }
#define RG_ALGORITHM(name) RG_ALIAS(name, name)
RG_ALGORITHM(for_each) RG_ALGORITHM(for_each_n) RG_ALGORITHM(transform) RG_ALGORITHM(copy) RG_ALGORITHM(copy_n)
RG_ALGORITHM(fill) RG_ALGORITHM(fill_n) RG_ALGORITHM(tabulate) RG_ALGORITHM(sequence) RG_ALGORITHM(gather) RG_ALGORITHM(scatter)
RG_ALGORITHM(reduce) RG_ALGORITHM(transform_reduce) RG_ALGORITHM(inner_product) RG_ALGORITHM(count) RG_ALGORITHM(count_if)
RG_ALGORITHM(min_element) RG_ALGORITHM(max_element) RG_ALGORITHM(inclusive_scan) RG_ALGORITHM(exclusive_scan)
RG_ALGORITHM(transform_inclusive_scan) RG_ALGORITHM(transform_exclusive_scan) RG_ALGORITHM(inclusive_scan_by_key)
RG_ALGORITHM(exclusive_scan_by_key) RG_ALGORITHM(reduce_by_key) RG_ALGORITHM(adjacent_difference)
RG_ALGORITHM(stable_sort) RG_ALGORITHM(stable_sort_by_key) RG_ALIAS(sort, stable_sort) RG_ALIAS(sort_by_key, stable_sort_by_key)
#undef RG_ALGORITHM
#undef RG_ALIAS

}

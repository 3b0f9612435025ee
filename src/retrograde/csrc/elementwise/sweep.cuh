// The sweep: one pass that reads each input once, applies a function, and stores or reduces each of its results.

// How the WIDTH elements of a pack lie in an operand.
enum PackAccess {
  PACKED,     // side by side and aligned: one wide access
  SAME,       // they are one element
  STRIDED,    // evenly spaced
  SCATTERED,  // anywhere: each has its offset worked out
  DOWN,       // the operand is transposed, and its packs run down the rows
};

template <class T, int N>
struct Elements {
  T v[N];
};

// The same bytes as words, which the compiler moves with the widest accesses.
template <int BYTES>
struct alignas(BYTES < 16 ? BYTES : 16) Words {
  unsigned word[BYTES / 4];
};
template <> struct Words<2> { unsigned short word; };
template <> struct Words<1> { unsigned char word; };

template <int N, class T>
RG_DEVICE Elements<T, N> load_pack(const T* source) {
  return rg::bit_cast<Elements<T, N>>(*reinterpret_cast<const Words<sizeof(T) * N>*>(source));
}

template <int N, class T>
RG_DEVICE void store_pack(T* target, Elements<T, N> elements) {
  *reinterpret_cast<Words<sizeof(T) * N>*>(target) = rg::bit_cast<Words<sizeof(T) * N>>(elements);
}

RG_DEVICE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Calls body(j, i, v) for each row, pack and element, unrolled so that tiles stay in registers.
template <int J, int I, int V, class Body>
RG_DEVICE void each(Body body) {
#pragma unroll
  for (int j = 0; j < J; ++j)
#pragma unroll
    for (int i = 0; i < I; ++i)
#pragma unroll
      for (int v = 0; v < V; ++v) body(j, i, v);
}

// Leaves in each lane the sums over its group of `lanes` neighbours, or over the warp if the group is larger.
template <class Sum, int N>
RG_DEVICE void warp_reduce(Sum (&sums)[N], int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) return;
    each<N, 1, 1>([&](int n, int, int) RG_UNROLLED { sums[n] = sums[n] + exchange(sums[n], distance); });
  }
}

// The same sums with fewer shuffles, where a lane needs only sum number `lane % N`: at each distance it hands over
// half of those it has left. N is a power of two, and N <= lanes <= 32.
template <int DISTANCE = 1, class Sum, int N>
RG_DEVICE Sum warp_reduce_scatter(const Sum (&sums)[N], int lane, int lanes) {
  if constexpr (N == 1) {
    Sum sum = sums[0];
#pragma unroll
    for (int distance = DISTANCE; distance < 32; distance *= 2)
      if (distance < lanes) sum = sum + exchange(sum, distance);
    return sum;
  } else {
    Sum kept[N / 2];
    each<N / 2, 1, 1>([&](int n, int, int) RG_UNROLLED {
      const Sum even = sums[2 * n], odd = sums[2 * n + 1];
      kept[n] = (lane & DISTANCE ? odd : even) + exchange(lane & DISTANCE ? even : odd, DISTANCE);
    });
    return warp_reduce_scatter<2 * DISTANCE>(kept, lane, lanes);
  }
}

// One for all outputs, which take turns with it.
template <class Sum>
RG_DEVICE Sum* column_buffer() {
  alignas(16) __shared__ Sum buffer[MOST_THREADS * PACKS * WIDTH];
  return buffer;
}

// An array that is read, and varies along the axes AXES.
template <class T, int AXES, PackAccess ACCESS>
struct InputArray {
  static constexpr int J = AXES & Y ? ROWS : 1, I = AXES & X ? PACKS : 1;
  static constexpr bool INVARIANT = LOOP && !(AXES & LOOP);
  const T* data;
  Strides strides;
  Elements<T, WIDTH> tile[J][I];

  RG_DEVICE InputArray(const void* data, Strides strides) : data(static_cast<const T*>(data)), strides(strides) {}
  RG_DEVICE T operator()(int j, int i, int v) const { return tile[j % J][i % I].v[v]; }

  RG_DEVICE void begin(const Cursor& at) {
    if (INVARIANT) load(at);
  }

  RG_DEVICE void before(const Cursor& at) {
    if (INVARIANT) return;
    load(at);
    // Where accumulators take many registers, too few threads run to keep memory busy by loads alone. So each asks
    // the cache for what it will need two steps on.
    if (Cursor next = at; PREFETCH && AXES == (X | Y | LOOP) && next.advance() && next.advance())
      each<J, I, 1>([&](int j, int i, int) RG_UNROLLED { prefetch(place(next, next.column(i), next.row(j))); });
  }

  RG_DEVICE void before(const Cursor& at, Tail tail) {
    if (!INVARIANT)
      each<1, 1, WIDTH>([&](int, int, int v) RG_UNROLLED {
        tile[0][0].v[v] = data[at.offset<AXES>(strides, tail.column + (v < tail.count ? v : 0), tail.row)];
      });
  }

  RG_DEVICE void after(const Cursor&) {}
  RG_DEVICE void after(const Cursor&, Tail) {}
  RG_DEVICE void end(const Cursor&) {}

  // Past the end of an axis a thread reads its start: loads need no branch, and the function sees only real data.
  RG_DEVICE const T* place(const Cursor& at, Index column, Index row) const {
    return data + at.offset<AXES>(strides, at.has_column(column) ? column : 0, at.has_row(row) ? row : 0);
  }

  RG_DEVICE void load(const Cursor& at) {
    if constexpr (ACCESS == DOWN) {
      each<1, I, WIDTH>([&](int, int i, int v) RG_UNROLLED {
        const Elements<T, J> elements = load_pack<J>(place(at, at.column(i), at.row(0)) + v * strides.x[0]);
        each<J, 1, 1>([&](int j, int, int) RG_UNROLLED { tile[j][i].v[v] = elements.v[j]; });
      });
    } else {
      each<J, I, 1>([&](int j, int i, int) RG_UNROLLED { tile[j][i] = pack(at, at.column(i), at.row(j)); });
    }
  }

  RG_DEVICE Elements<T, WIDTH> pack(const Cursor& at, Index column, Index row) const {
    if constexpr (ACCESS == PACKED) return load_pack<WIDTH>(place(at, column, row));
    Elements<T, WIDTH> elements;
    each<1, 1, WIDTH>([&](int, int, int v) RG_UNROLLED {
      if constexpr (ACCESS == SCATTERED) elements.v[v] = *place(at, column + v, row);
      else elements.v[v] = place(at, column, row)[ACCESS == STRIDED ? v * strides.x[0] : 0];
    });
    return elements;
  }
};

// An array that is written. Along Z, and along any axis that is not in REDUCED, each position has its own element.
//
// A reduction that blocks share goes to scratch instead, as one partial sum for each; `slots` then has the strides that
// keep the blocks along X, Y and W apart.
template <class T, class Sum, int REDUCED, PackAccess ACCESS>
struct OutputArray {
  static constexpr int AXES = (X | Y | W) & ~REDUCED;
  static constexpr int J = REDUCED & Y ? 1 : ROWS, I = REDUCED & X ? 1 : PACKS, V = REDUCED & X ? 1 : WIDTH;
  static constexpr bool RUNNING = REDUCED & LOOP;  // the sums go on from step to step
  static constexpr bool COMPENSATED = sizeof(T) == sizeof(Sum);  // a 16-bit result has bits to spare
  static constexpr int TERMS = ROWS / J * (PACKS / I), CARRY_STEPS = TERMS < 8 ? 8 / TERMS : 1;
  void* data;
  Strides strides;
  bool partial;
  Elements<Index, 3> slots;
  Sum tile[ROWS][PACKS][WIDTH];         // this step's results
  Sum recent[J][I][V], total[J][I][V];  // the thread's sums are total + recent

  RG_DEVICE OutputArray(void* data, Strides strides, bool partial = false, Elements<Index, 3> slots = {})
      : data(data), strides(strides), partial(partial), slots(slots) {}

  template <class Result>
  RG_DEVICE void put(int j, int i, int v, Result result) {
    tile[j][i][v] = convert<Sum>(result);
  }

  RG_DEVICE void begin(const Cursor&) {
    each<J, I, V>([&](int j, int i, int v) RG_UNROLLED { recent[j][i][v] = total[j][i][v] = Sum{}; });
  }

  RG_DEVICE void before(const Cursor&) {}
  RG_DEVICE void before(const Cursor&, Tail) {}

  // Where there is a tail, each output is either a running sum or no reduction at all.
  RG_DEVICE void after(const Cursor& at, Tail tail) {
    each<1, 1, WIDTH>([&](int, int, int v) RG_UNROLLED {
      if (v >= tail.count) return;
      if (RUNNING) recent[0][0][v % V] = recent[0][0][v % V] + tile[0][0][v];
      else store(offset(at, tail.column + v, tail.row), tile[0][0][v]);
    });
  }

  RG_DEVICE void after(const Cursor& at) {
    each<J, I, V>([&](int j, int i, int v) RG_UNROLLED {
      Sum& sum = recent[j][i][v];
      if (!RUNNING) sum = convert<Sum>(-0.0f);  // adding to it is free
      each<ROWS / J, PACKS / I, 1>([&](int dj, int di, int) RG_UNROLLED {
        const Sum more = sum + pairwise<WIDTH / V>([&](int dv) RG_UNROLLED { return tile[j + dj][i + di][v + dv]; });
        if ((!(REDUCED & X) || at.has_column(at.column(di))) && (!(REDUCED & Y) || at.has_row(at.row(dj)))) sum = more;
      });
    });
    if (!RUNNING) flush(at);
    else if (COMPENSATED && (at.step + 1) % CARRY_STEPS == 0)
      each<J, I, V>([&](int j, int i, int v) RG_UNROLLED { carry(total[j][i][v], recent[j][i][v]); });
  }

  RG_DEVICE void end(const Cursor& at) {
    if (!RUNNING) return;
    if (COMPENSATED)
      each<J, I, V>([&](int j, int i, int v) RG_UNROLLED { recent[j][i][v] = total[j][i][v] + recent[j][i][v]; });
    flush(at);
  }

  // Reduces `recent` over the threads that share each element, and stores it.
  RG_DEVICE void flush(const Cursor& at) {
    if constexpr (REDUCED & X) flush_rows(at);
    else if (REDUCED & Y && blockDim.y > 1) flush_columns(at);
    else if (partial) store_tile<Sum>(at);
    else store_tile<T>(at);
  }

  RG_DEVICE Index offset(const Cursor& at, Index column, Index row) const {
    return at.offset<AXES>(strides, column, row) + (REDUCED & X ? at.chunk[0] * slots.v[0] : 0) +
           (REDUCED & Y ? at.chunk[1] * slots.v[1] : 0) + (REDUCED & W ? at.chunk[2] * slots.v[2] : 0);
  }

  RG_DEVICE void store(Index offset, Sum sum) const {
    if (partial) static_cast<Sum*>(data)[offset] = sum;
    else static_cast<T*>(data)[offset] = convert<T>(sum);
  }

  template <class Stored>
  RG_DEVICE void store_tile(const Cursor& at) const {
    Stored* target = static_cast<Stored*>(data);
    each<J, I, 1>([&](int j, int i, int) RG_UNROLLED {
      const Index column = at.column(i), row = REDUCED & Y ? 0 : at.row(j);
      Elements<Stored, V> elements;
      each<1, 1, V>([&](int, int, int v) RG_UNROLLED { elements.v[v] = convert<Stored>(recent[j][i][v]); });
      if (!at.has_row(row) || !at.has_column(column)) return;
      if constexpr (ACCESS == PACKED) store_pack(target + offset(at, column, row), elements);
      else each<1, 1, V>([&](int, int, int v) RG_UNROLLED { target[offset(at, column + v, row)] = elements.v[v]; });
    });
  }

  // Threads that share an element are neighbours, and a power of two of them: shuffles first, then shared memory.
  RG_DEVICE void flush_rows(const Cursor& at) {
    __shared__ Sum warps[J][MOST_THREADS / 32];
    const int sharers = REDUCED & Y ? blockDim.x * blockDim.y : blockDim.x;
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    Sum sums[J];
    each<J, 1, 1>([&](int j, int, int) RG_UNROLLED { sums[j] = recent[j][0][0]; });
    if (J > 1 && J <= sharers && sharers <= 32) {
      const int lane = thread & (sharers - 1);
      const Sum sum = warp_reduce_scatter(sums, lane, sharers);
      if (lane < J && at.has_row(at.row(lane))) store(offset(at, 0, at.row(lane)), sum);
      return;
    }
    warp_reduce(sums, sharers);
    if (sharers > 32) {
      if (thread % 32 == 0) each<J, 1, 1>([&](int j, int, int) RG_UNROLLED { warps[j][thread / 32] = sums[j]; });
      __syncthreads();
      if ((thread & (sharers - 1)) == 0)
        each<J, 1, 1>([&](int j, int, int) RG_UNROLLED {
          const Sum* ours = warps[j] + thread / 32;
          sums[j] = pairwise<MOST_THREADS / 32>([&](int n) { return n < sharers / 32 ? ours[n] : Sum{}; });
        });
      __syncthreads();
    }
    if ((thread & (sharers - 1)) == 0)
      each<J, 1, 1>([&](int j, int, int) RG_UNROLLED {
        if (REDUCED & Y || at.has_row(at.row(j))) store(offset(at, 0, at.row(j)), sums[j]);
      });
  }

  // Each row of threads lays its sums in shared memory. Then neighbouring lanes add up each column, 2, 4 or 8
  // terms to a lane.
  RG_DEVICE void flush_columns(const Cursor& at) {
    if constexpr (REDUCED & Y) {
      Sum* rows = column_buffer<Sum>();
      const int width = at.width(), shift = at.space.column_shift, lanes = 1 << shift;
      const int thread = threadIdx.y * blockDim.x + threadIdx.x, lane = thread & (lanes - 1);
      __syncthreads();
      each<1, I, 1>([&](int, int i, int) RG_UNROLLED {
        Elements<Sum, V> elements;
        each<1, 1, V>([&](int, int, int v) RG_UNROLLED { elements.v[v] = recent[0][i][v]; });
        store_pack(rows + threadIdx.y * width + (i * blockDim.x + threadIdx.x) * WIDTH, elements);
      });
      __syncthreads();
#pragma unroll 1
      for (int first = 0; first < width; first += blockDim.x * blockDim.y >> shift) {
        const int column = first + (thread >> shift), terms = blockDim.y >> shift;
        const Sum* top = rows + lane * width + (column < width ? column : 0);
        auto pair = [&](int n) RG_UNROLLED { return top[n * lanes * width] + top[(n + 1) * lanes * width]; };
        Sum sum[] = {pair(0)};
        if (terms > 2) sum[0] = sum[0] + pair(2);
        if (terms > 4) sum[0] = sum[0] + (pair(4) + pair(6));
        warp_reduce(sum, lanes);
        if (lane == 0 && column < width && at.has_column(at.x + column)) store(offset(at, at.x + column, 0), sum[0]);
      }
    }
  }
};

// `element(j, i, v)` takes a value from each input's tile, and puts one into each output's. Each operand is told when
// the block begins and ends, and before and after each step and the tail.
template <class Element, class... Operands>
RG_DEVICE void sweep(const IndexSpace& space, Element element, Operands&... operands) {
  Cursor at(space);
  (operands.begin(at), ...);
  if (const Tail tail = at.tail(); TAIL && tail.count > 0) {
    (operands.before(at, tail), ...);
    each<1, 1, WIDTH>(element);
    (operands.after(at, tail), ...);
  }
  if (!TAIL || space.x.size) {
#pragma unroll 1
    do {
      (operands.before(at), ...);
      each<ROWS, PACKS, WIDTH>(element);
      (operands.after(at), ...);
    } while (at.advance());
  }
  (operands.end(at), ...);
}

// The index space of a sweep, and a thread's place in it.
//
// The dimensions of the arrays are grouped into four axes. A block's threads spread over X and Y, and a thread holds
// a tile of ROWS x PACKS x WIDTH elements at a time. A block takes steps along the axis LOOP, if there is one, which
// may be a third axis W. Z is all the rest, and has one position for each block.
//
// The text before this defines Index, the tile, LOOP, the rank of each axis, and:
//   STACKED  a thread's rows are neighbours, so that a transposed operand can be read in packs too;
//   PREFETCH a thread asks the cache for its tiles ahead of time;
//   TAIL     there may be elements left over: part of a pack past the end of X or, if there is a Y, part of a row.

// Division by a multiplication. The host gives shift = ceil(log2(value)), magic = 2^(32 + shift) / value + 1 - 2^32.
struct Divisor {
  Index value;
  unsigned magic, shift;

  // One step of delinearising: gives the innermost coordinate, and leaves the rest in `index`.
  RG_DEVICE Index take(Index& index) const {
    const Index whole = index;
    if constexpr (sizeof(Index) == 8) index = whole / value;
    else index = (__umulhi(whole, magic) + whole) >> shift;
    return whole - index * value;
  }
};

// Some dimensions, innermost first, numbered by one index.
template <int RANK>
struct Axis {
  Index size;
  Divisor extents[RANK > 1 ? RANK - 1 : 1];

  RG_DEVICE Index offset(Index index, const Index* strides) const {
    Index sum = 0;
#pragma unroll
    for (int d = 0; d < RANK; ++d) sum += (d + 1 < RANK ? extents[d].take(index) : index) * strides[d];
    return sum;
  }
};

struct IndexSpace {
  Axis<RANK_X> x;
  Axis<RANK_Y> y;
  Axis<RANK_W> w;
  Axis<RANK_Z> z;
  Divisor chunks[3];  // how many blocks share each of X, Y and W
  int steps;          // the most that a block takes
  int column_shift;   // log2 of the lanes that add up a column of the block's sums
  Index tail;         // how many elements are left over
};

// An operand's strides, in elements.
struct Strides {
  Index x[RANK_X], y[RANK_Y ? RANK_Y : 1], w[RANK_W ? RANK_W : 1], z[RANK_Z ? RANK_Z : 1];
};

// A thread's pack of the tail, of which only the first `count` elements exist.
struct Tail {
  Index column, row, count;
};

struct Cursor {
  const IndexSpace& space;
  Index chunk[3];    // this block's number along X, Y and W
  Index x, y, w, z;  // where this step's tiles begin
  int step;

  RG_DEVICE explicit Cursor(const IndexSpace& space) : space(space), step(0) {
    z = blockIdx.x;
    chunk[0] = RANK_Y || RANK_Z ? space.chunks[0].take(z) : z;
    chunk[1] = RANK_Y ? space.chunks[1].take(z) : 0;
    chunk[2] = RANK_W ? space.chunks[2].take(z) : 0;
    x = chunk[0] * width() * (LOOP == X ? space.steps : 1);
    y = chunk[1] * height() * (LOOP == Y ? space.steps : 1);
    w = chunk[2] * space.steps;
  }

  static RG_DEVICE int width() { return blockDim.x * PACKS * WIDTH; }
  static RG_DEVICE int height() { return RANK_Y ? blockDim.y * ROWS : 1; }

  // Takes a step, or says that the block is done.
  RG_DEVICE bool advance() {
    if (!LOOP || ++step == space.steps) return false;
    if (LOOP == X) return (x += width()) < space.x.size;
    if (LOOP == Y) return (y += height()) < space.y.size;
    return ++w < space.w.size;
  }

  RG_DEVICE Index column(int pack) const { return x + (pack * blockDim.x + threadIdx.x) * WIDTH; }

  RG_DEVICE Index row(int j) const {
    return !RANK_Y ? 0 : y + (STACKED ? threadIdx.y * ROWS + j : j * blockDim.y + threadIdx.y);
  }

  RG_DEVICE bool has_row(Index row) const { return !RANK_Y || row < space.y.size; }

  RG_DEVICE bool has_column(Index column) const { return column < space.x.size; }

  // The first blocks take the tail, so that it is not what the launch waits for.
  RG_DEVICE Tail tail() const {
    if (!RANK_Y) return {space.x.size, 0, blockIdx.x == 0 && threadIdx.x == 0 ? space.tail : 0};
    return {column(0), space.y.size, chunk[1] == 0 && threadIdx.y == 0 ? space.tail - column(0) : 0};
  }

  // The offset of an element in an operand that varies along the given axes.
  template <int AXES>
  RG_DEVICE Index offset(const Strides& strides, Index column, Index row) const {
    return (AXES & X ? space.x.offset(column, strides.x) : 0) + (AXES & Y ? space.y.offset(row, strides.y) : 0) +
           (AXES & W ? space.w.offset(w, strides.w) : 0) + space.z.offset(z, strides.z);
  }
};

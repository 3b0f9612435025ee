// Elements as they lie in memory, and the arithmetic of sums.

#define RG_DEVICE __device__ __forceinline__
#define RG_UNROLLED __attribute__((always_inline))  // on a lambda whose arguments index registers

template <class T>
struct Complex {
  T re, im;
};

template <class T>
RG_DEVICE Complex<T> operator+(Complex<T> a, Complex<T> b) {
  return {a.re + b.re, a.im + b.im};
}

template <class T> RG_DEVICE T widen(T x) { return x; }
RG_DEVICE float widen(rg::half x) { return float(x); }
RG_DEVICE float widen(rg::bfloat16 x) { return float(x); }

template <class To>
struct Convert {
  template <class From> static RG_DEVICE To from(From x) { return To(widen(x)); }
};

template <class To>
struct Convert<Complex<To>> {
  template <class From>
  static RG_DEVICE Complex<To> from(From x) { return {To(widen(x)), To(0.0f)}; }
  template <class From>
  static RG_DEVICE Complex<To> from(Complex<From> x) { return {To(widen(x.re)), To(widen(x.im))}; }
};

template <class To, class From>
RG_DEVICE To convert(From x) {
  return Convert<To>::from(x);
}

// The address of a module's variable, for whatever type of pointer the function declares.
struct AnyPointer {
  void* address;
  template <class T> RG_DEVICE operator T*() const { return static_cast<T*>(address); }
};

// The value that the lane `lanes` away holds.
template <class T>
RG_DEVICE T exchange(T x, int lanes) {
  return __shfl_xor_sync(0xffffffffu, x, lanes);
}

template <class T>
RG_DEVICE Complex<T> exchange(Complex<T> x, int lanes) {
  return {exchange(x.re, lanes), exchange(x.im, lanes)};
}

// The compiler's division calls a slow path for extreme values, so it shares nothing between divisions by one number
// and keeps a thread from working on several at once. These two scale the divisor instead, and have no branch.
struct ScaledDivisor {
  float scale, value, reciprocal;

  RG_DEVICE explicit ScaledDivisor(float b) {
    scale = rg::bit_cast<float>(max(0x7e800000 - (rg::bit_cast<int>(b) & 0x7f800000), 0x00800000));  // a power of two
    value = b * scale;
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
#else
    reciprocal = 1.0f / value;
#endif
  }
};

// a / b, correctly rounded unless it is below 2^-100, where the last bit may differ.
RG_DEVICE float even_divide(float a, float b) {
  const ScaledDivisor by(b);
  // If b is 0 or infinite the error is NaN. fminf makes that 1, which leaves an infinite or zero reciprocal as it is.
  const float error = fminf(fmaf(-by.value, by.reciprocal, 1.0f), 1.0f);
  const float reciprocal = fmaf(error, by.reciprocal, by.reciprocal);
  const float scaled = a * by.scale, quotient = scaled * reciprocal, remainder = fmaf(-by.value, quotient, scaled);
  return fabsf(remainder) < fabsf(scaled) ? fmaf(remainder, reciprocal, quotient) : quotient;  // spares 0, inf and NaN
}

// a / b to 2 ulp.
RG_DEVICE float rough_divide(float a, float b) {
  const ScaledDivisor by(b);
  return a * by.scale * by.reciprocal;
}

// The pairwise sum of term(FIRST), ..., term(FIRST + COUNT - 1).
template <int COUNT, int FIRST = 0, class Term>
RG_DEVICE auto pairwise(Term term) {
  if constexpr (COUNT == 1) return term(FIRST);
  else return pairwise<COUNT / 2, FIRST>(term) + pairwise<COUNT - COUNT / 2, FIRST + COUNT / 2>(term);
}

// Moves `recent` into `total`, and leaves behind what the rounding lost (Kahan's sum). Called after every few
// terms, it keeps the error of a running sum from growing with the number of terms.
template <class T>
RG_DEVICE void carry(T& total, T& recent) {
  const T sum = total + recent, lost = recent - (sum - total);
  total = sum;
  recent = lost - lost == 0 ? lost : T(0);  // an infinite sum must not turn into NaN
}

template <class T>
RG_DEVICE void carry(Complex<T>& total, Complex<T>& recent) {
  carry(total.re, recent.re);
  carry(total.im, recent.im);
}

// CUDA's math functions of one or two floats, a line each. The line declares the function to the parser, gives it
// its derivative, and makes it run on the CPU. Each of those three readers defines the macros, so there is no guard.
//
// The string has a formula for each operand, in the notation of compiler/autodiff/partials.py.

// Those of C and C++.
RG_STANDARD_1(fabs, "(d if x > 0 else -d) if x != 0 else 0")
RG_STANDARD_1(sqrt, "0.5 * d / r")
RG_STANDARD_1(cbrt, "d / (3 * r * r)")
RG_STANDARD_1(exp, "d * r")
RG_STANDARD_1(exp2, "d * r * LN2")
RG_STANDARD_1(expm1, "d * exp(x)")
RG_STANDARD_1(log, "d / x")
RG_STANDARD_1(log2, "d * (1 / LN2) / x")
RG_STANDARD_1(log10, "d * (1 / LN10) / x")
RG_STANDARD_1(log1p, "d / (1 + x)")
RG_STANDARD_1(sin, "d * cos(x)")
RG_STANDARD_1(cos, "-d * sin(x)")
RG_STANDARD_1(tan, "d * (1 + r * r)")
RG_STANDARD_1(asin, "d * rsqrt((1 - x) * (1 + x))")
RG_STANDARD_1(acos, "-d * rsqrt((1 - x) * (1 + x))")
RG_STANDARD_1(atan, "d / (1 + x * x)")
RG_STANDARD_1(sinh, "d * cosh(x)")
RG_STANDARD_1(cosh, "d * sinh(x)")
RG_STANDARD_1(tanh, "d * (1 - r * r)")
RG_STANDARD_1(asinh, "d * rhypot(x, 1)")
RG_STANDARD_1(acosh, "d * rsqrt(x - 1) * rsqrt(x + 1)")
RG_STANDARD_1(atanh, "d / ((1 - x) * (1 + x))")
RG_STANDARD_1(erf, "d * (2 / ROOT_PI) * exp(-x * x)")
RG_STANDARD_1(erfc, "d * (-2 / ROOT_PI) * exp(-x * x)")
RG_STANDARD_1(lgamma, "d * digamma(x)")
RG_STANDARD_1(tgamma, "d * r * digamma(x)")
RG_STANDARD_1(floor, "0")
RG_STANDARD_1(ceil, "0")
RG_STANDARD_1(trunc, "0")
RG_STANDARD_1(rint, "0")
RG_STANDARD_1(nearbyint, "0")
RG_STANDARD_1(round, "0")
RG_STANDARD_1(logb, "0")
RG_STANDARD_2(fmin, "(0.5 * d if x == y else d) if r == x else 0, (0.5 * d if x == y else d) if r == y else 0")
RG_STANDARD_2(fmax, "(0.5 * d if x == y else d) if r == x else 0, (0.5 * d if x == y else d) if r == y else 0")
RG_STANDARD_2(fdim, "d if x > y else 0, -d if x > y else 0")
RG_STANDARD_2(copysign, "(d if r == x else -d) if x != 0 else 0, 0")
RG_STANDARD_2(fmod, "d, -d * rint((x - r) / y)")
RG_STANDARD_2(remainder, "d, -d * rint((x - r) / y)")
RG_STANDARD_2(nextafter, "d, 0")
// At y = 0 the slope by x is zero, but it still grows with y.
RG_STANDARD_2(pow, "(d * y / x if varies(y) and y == 0 else d * y * lower_power(x, y)) "
                   "if y != 0 or varies(y) and fabs(x) > 0 else 0, "
                   "d * r * log(x) if x != 0 else 0")
RG_STANDARD_2(atan2, "d * (y * rhypot(x, y)) * rhypot(x, y) if x != 0 or y != 0 else 0, "
                     "-d * (x * rhypot(x, y)) * rhypot(x, y) if x != 0 or y != 0 else 0")
RG_STANDARD_2(hypot, "d * (x / r) if r != 0 else 0, d * (y / r) if r != 0 else 0")

// Those of POSIX, which has them only for doubles.
RG_POSIX_1(j0, "-d * j1(x)")
RG_POSIX_1(j1, "d * (bessel_series(-x * x) if bessel_is_small(x) else j0(x) - r / x)")
RG_POSIX_1(y0, "-d * y1(x)")
RG_POSIX_1(y1, "d * (y0(x) - r / x)")

// CUDA's own, with how the CPU computes them, in double.
RG_CUDA_1(rsqrt, "d * r * (-0.5 * (r * r))", 1 / sqrt(x))
RG_CUDA_1(rcbrt, "-d * r / (3 * x)", 1 / cbrt(x))
RG_CUDA_1(exp10, "d * r * LN10", pow(10.0, x))
RG_CUDA_1(sinpi, "d * PI * cospi(x)", rg::sin_pi(x))
RG_CUDA_1(cospi, "-d * PI * sinpi(x)", rg::cos_pi(x))
RG_CUDA_1(erfcx, "d * (erfcx_tail(1 / (x * x)) if x > (8 if SINGLE else 64) else 2 * x * r - 2 / ROOT_PI)",
          rg::scaled_erfc(x))
RG_CUDA_1(erfinv, "d * (ROOT_PI / 2) * exp(r * r)", rg::inverse_erf(x))
RG_CUDA_1(erfcinv, "d * (-ROOT_PI / 2) * exp(r * r)", rg::inverse_erfc(x))
RG_CUDA_1(normcdf, "d * (1 / ROOT_2PI) * exp(-0.5 * x * x)", rg::normal_cdf(x))
RG_CUDA_1(normcdfinv, "d * ROOT_2PI * exp(0.5 * r * r)", 0 - rg::root_two * erfcinv(2 * x))
RG_CUDA_1(cyl_bessel_i0, "d * cyl_bessel_i1(x)", rg::bessel_i(0, x))
RG_CUDA_1(cyl_bessel_i1, "d * (bessel_series(x * x) if bessel_is_small(x) else cyl_bessel_i0(x) - r / x)",
          rg::bessel_i(1, x))
RG_CUDA_2(rhypot, "-d * (x * r) * r * r, -d * (y * r) * r * r", 1 / hypot(x, y))

#undef RG_STANDARD_1
#undef RG_STANDARD_2
#undef RG_POSIX_1
#undef RG_CUDA_1
#undef RG_CUDA_2

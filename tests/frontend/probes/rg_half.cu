#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <limits>
#if !defined(__CUDA_FP16_TYPES_EXIST__) || !defined(__CUDA_BF16_TYPES_EXIST__)
#error
#endif
// Probes
// @H: __half, __nv_bfloat16
// @op: +, -, *, /
// @test: ==, !=, <, <=, >, >=
// @x: f, d, i, u, l, true, 70000, 1e-7, 1 + 0x1p-11 + 0x1p-40
@H(@x)
@H(f) @op @H(f2)
@H(f) @test @H(f2)
@H(NAN) @test @H(f2)
-@H(f)
+@H(f)
!@H(f)
{ @H a = f; a @op= @H(f2); return a; }
{ @H a = f; a @op= f2; return a; }
{ @H a = f, b = a++, c = a; return make_float3(b, c, --a); }
__half(__nv_bfloat16(f))
__nv_bfloat16(__half(f))
// @I: bool, char, signed char, unsigned char, short, unsigned short, int, long long, float, double
// @y: f2, -f2, 300 * f2, -20000 * f2
(@I)@H(@y)
{ @I converted = @H(@y); return converted; }
{ @H@_raw raw = @H(f); return make_float2(raw.x, @H(raw)); }
@H@2(f, f2) @op @H@2(f3, f)
@H@2(f, f2) @test @H@2(f, f3)
-@H@2(f, f2)
{ @H@2 a(f, f2); a @op= @H@2(f3, f); return a; }
// @directed: __int2half_rz, __int2half_ru, __int2half_rd, __int2bfloat16_rz, __int2bfloat16_ru, __int2bfloat16_rd
// @whole: 0, 2049 * i, -2049 * i, 4097 * i2, 70000 * i
@directed(@whole)
// @pick: __hmin, __hmax
@pick(@H(NAN), @H(f))
@pick(@H(f), @H(NAN))
__hne(@H(NAN), @H(f))
__hneu(@H(NAN), @H(f))
__hisinf(@H(-f / 0))
type atomicAdd((@H*)0, @H(f))
type atomicAdd((@H@2*)0, @H@2(f, f))
type __ldg((const @H*)0)
// @trait: is_floating_point, is_arithmetic, is_signed, is_trivially_copyable, is_standard_layout, is_class
std::@trait<@H>::value
std::numeric_limits<@H>::is_specialized
std::numeric_limits<@H>::max()
// The bits are held as a 16-bit float, so that they keep their derivative.
// Not compared: __x
// CUDA has no such forms of division.
// Not compared: __hdiv2 __hdiv_rn __hdiv2_rn

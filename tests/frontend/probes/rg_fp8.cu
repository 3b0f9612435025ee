#include <cuda_fp8.h>
#ifndef __CUDA_FP8_TYPES_EXIST__
#error
#endif
// Probes
// @F: e4m3, e5m2
// @x: f, -d2, i, __half(f), __nv_bfloat16(f3), 1e-3 * d, 1e5f * f
__nv_fp8_@F(@x).__x
// @T: float, double, __half, __nv_bfloat16
(@T)__nv_fp8_@F(f2)
float2(__nv_fp8x2_@F(make_float2(f, -f2)))
float4(__nv_fp8x4_@F(make_float4(f, -f2, f3, 9 * f)))
// @format: __NV_E4M3, __NV_E5M2
// @saturation: __NV_NOSAT, __NV_SATFINITE
// @y: 464, 465, -61439, 61440, INFINITY, 0x1p-10, 0x1.8p-9, 0x1p-17, -0.0, 1.0625, 1.125
__nv_cvt_float_to_fp8(@y, @saturation, @format)
__nv_cvt_halfraw_to_fp8(__half(f), @saturation, @format)
// @byte: 1, 0x38, 0x7c, 0x7e, 0x7f, 0x87
__half(__nv_cvt_fp8_to_halfraw(@byte, @format))

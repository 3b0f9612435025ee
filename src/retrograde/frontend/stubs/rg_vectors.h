// CUDA's vector types, with its alignments.
#pragma once

#define RG_VECTORS(name, T)                                                                               \
  struct RG_LAYOUT(vector) name##1 { T x; };                                                              \
  struct RG_LAYOUT(vector) __align__(2 * sizeof(T)) name##2 { T x, y; };                                  \
  struct RG_LAYOUT(vector) name##3 { T x, y, z; };                                                        \
  struct RG_LAYOUT(vector) __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };       \
  RG_FUNCTION constexpr name##1 make_##name##1(T x) { return {x}; }                                       \
  RG_FUNCTION constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                               \
  RG_FUNCTION constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                       \
  RG_FUNCTION constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

RG_VECTORS(char, signed char)
RG_VECTORS(uchar, unsigned char)
RG_VECTORS(short, short)
RG_VECTORS(ushort, unsigned short)
RG_VECTORS(int, int)
RG_VECTORS(uint, unsigned)
RG_VECTORS(long, long)
RG_VECTORS(ulong, unsigned long)
RG_VECTORS(longlong, long long)
RG_VECTORS(ulonglong, unsigned long long)
RG_VECTORS(float, float)
RG_VECTORS(double, double)
#undef RG_VECTORS

struct RG_LAYOUT(vector) dim3 {
  unsigned x, y, z;
  RG_FUNCTION constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  RG_FUNCTION constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  RG_FUNCTION constexpr operator uint3() const { return {x, y, z}; }
};

// Narrow floats travel as bits: one in a u16, or a pair in a u32 with the first in the low half.
#pragma once
#include "ptx/basics.cuh"

enum class Dtype { float16, bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, boolean };

__host__ __device__ constexpr int bytes_of(Dtype type) {
  return type == Dtype::float64 ? 8 : type == Dtype::float32 ? 4 : type <= Dtype::bfloat16 ? 2 : 1;
}

template <Dtype TYPE> INLINE u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Dtype::float16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Negative values become 0.
template <Dtype TYPE> INLINE u32 pack_pair_relu(float low, float high) {
  u32 pair;
  if constexpr (TYPE == Dtype::float16) asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <Dtype TYPE> INLINE float widen(u16 bits) {
  if constexpr (TYPE == Dtype::bfloat16) return __uint_as_float(u32(bits) << 16);
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

template <Dtype TYPE> INLINE u32 multiply_pairs(u32 a, u32 b) {
  if constexpr (TYPE == Dtype::float16) asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("mul.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Of each half, the larger magnitude, with any sign. Positive floats order as their bits do.
template <Dtype TYPE> INLINE u32 larger_magnitudes(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 860
  if constexpr (TYPE == Dtype::float16) asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return __vmaxu2(a & 0x7fff7fff, b & 0x7fff7fff);
#endif
}

// Bytes FIRST and SECOND of `bytes` as a float16 pair. Every fp8 value is exact in float16.
template <Dtype TYPE, int FIRST, int SECOND> INLINE u32 fp8_to_float16_pair(u32 bytes) {
  u32 in_high_bytes = __byte_perm(bytes, 0, 0x0404 | FIRST << 4 | SECOND << 12), pair;
  if constexpr (TYPE == Dtype::float8_e5m2) return in_high_bytes;
#if __CUDA_ARCH__ >= 890
  u16 halves[2];  // the conversion takes either half of a register for free, but not the result of a shift
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(bytes));
  u16 two = SECOND == FIRST + 1 ? halves[FIRST / 2] : __byte_perm(bytes, 0, FIRST | SECOND << 4);
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
#else
  // One more exponent bit leaves the value 2^8 too small. Only NaN's magnitude carries out when 1 is added.
  u32 magnitude = in_high_bytes >> 1 & 0x3f803f80, nan = (magnitude + 0x00800080) & 0x40004000;
  u32 small = (in_high_bytes & 0x80008000) | magnitude | nan;
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00));
#endif
  return pair;
}

template <Dtype TYPE> INLINE uint4 fp8_to_float16(u32 low, u32 high) {
  return {fp8_to_float16_pair<TYPE, 0, 1>(low), fp8_to_float16_pair<TYPE, 2, 3>(low),
          fp8_to_float16_pair<TYPE, 0, 1>(high), fp8_to_float16_pair<TYPE, 2, 3>(high)};
}

// Saturating, to nearest even, with PyTorch's bits. It needs no fp8 hardware.
template <int MANTISSA_BITS, int BIAS> INLINE u32 to_fp8(float x, float largest) {
  constexpr int DROPPED = 23 - MANTISSA_BITS;
  float magnitude = fminf(fabsf(x), largest);
  // Added to a power of two whose last place is fp8's at this magnitude, the value is rounded and counted in those.
  int exponent = max(__float_as_int(magnitude) >> 23, 128 - BIAS), carrier = (exponent + DROPPED) << 23;
  int units = __float_as_int(magnitude + __int_as_float(carrier)) - carrier;
  int code = x != x ? 0x7f : units + ((exponent - (128 - BIAS)) << MANTISSA_BITS);
  return code | (__float_as_uint(x) >> 24 & 0x80);
}

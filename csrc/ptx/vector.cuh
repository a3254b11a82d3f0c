// Elements of any dtype as bits, in runs that move with one instruction or a few.
#pragma once
#include "ptx/convert.cuh"

template <Dtype TYPE> struct BitsOf {
  using Type = unsigned char;
};
template <> struct BitsOf<Dtype::float16> {
  using Type = u16;
};
template <> struct BitsOf<Dtype::bfloat16> {
  using Type = u16;
};
template <> struct BitsOf<Dtype::float32> {
  using Type = u32;
};
template <> struct BitsOf<Dtype::float64> {
  using Type = u64;
};
template <Dtype TYPE> using Bits = typename BitsOf<TYPE>::Type;

template <Dtype TYPE, int COUNT> struct alignas(COUNT * sizeof(Bits<TYPE>) < 16 ? COUNT * sizeof(Bits<TYPE>) : 16)
    Vector {
  Bits<TYPE> bits[COUNT];

  INLINE float get(int i) const {
    if constexpr (TYPE == Dtype::float64) return __longlong_as_double(bits[i]);
    else if constexpr (TYPE == Dtype::float32) return __uint_as_float(bits[i]);
    else return widen<TYPE>(bits[i]);
  }

  INLINE void set(int i, float x) {
    if constexpr (TYPE == Dtype::float8_e4m3fn) bits[i] = to_fp8<3, 7>(x, 448);
    else if constexpr (TYPE == Dtype::float8_e5m2) bits[i] = to_fp8<2, 15>(x, 57344);
    else if constexpr (TYPE == Dtype::float32) bits[i] = __float_as_uint(x);
    else bits[i] = pack_pair<TYPE>(x, 0);
  }
};

// A vector in whole words. Left to itself, the compiler takes one apart in the branch that loads it, and so waits for
// each load before it starts the next.
template <Dtype TYPE, int COUNT> struct alignas(Vector<TYPE, COUNT>) Words {
  u32 words[sizeof(Vector<TYPE, COUNT>) / 4];

  INLINE void load(const Bits<TYPE>* from) { *this = *reinterpret_cast<const Words*>(from); }
  INLINE void pack(const Vector<TYPE, COUNT>& vector) { memcpy(words, &vector, sizeof(words)); }

  INLINE Vector<TYPE, COUNT> unpacked() const {
    Words copy;
    UNROLL for (int i = 0; i < sizeof(words) / 4; ++i)
      asm volatile("mov.b32 %0, %1;" : "=r"(copy.words[i]) : "r"(words[i]));
    Vector<TYPE, COUNT> vector;
    memcpy(&vector, &copy, sizeof(words));
    return vector;
  }
};

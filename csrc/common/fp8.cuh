// fp8 caches. Keys and values are widened to float16, which is exact, so queries must be float16 too.
#pragma once
#include "common/problem.cuh"

INLINE float k_scale_of(const Problem& p, int kv_head) {
  return p.tensors.k_scale ? p.tensors.k_scale[kv_head * p.layout.k_scale_stride] : 1;
}
INLINE float v_scale_of(const Problem& p, int kv_head) {
  return p.tensors.v_scale ? p.tensors.v_scale[kv_head * p.layout.v_scale_stride] : 1;
}

// The power of two that takes a row's largest magnitude to about 2^14, and its inverse. All the row's elements that can
// matter are then within float16's range.
struct Float16Scale {
  float up, down;

  INLINE explicit Float16Scale(float largest) {
    int exponent = clamp(__float_as_int(largest) >> 23, 32, 254) - 127 - 14;
    up = __int_as_float((127 - exponent) << 23), down = __int_as_float((127 + exponent) << 23);
  }
};

// Takes a query row to float16, exactly. Four adjacent lanes hold the row.
template <Dtype TYPE> struct QueryScale {
  u32 largest = 0;  // a pair of magnitudes
  float up, down;

  INLINE void measure(u32 pair) { largest = larger_magnitudes<TYPE>(largest, pair); }
  INLINE void choose() {
    Float16Scale scale(max_over_lanes<1, 4>(fmaxf(fabsf(widen<TYPE>(largest)), fabsf(widen<TYPE>(largest >> 16)))));
    up = scale.up, down = scale.down;
  }
  INLINE u32 to_float16(u32 pair) const {
    return pack_pair<Dtype::float16>(widen<TYPE>(pair) * up, widen<TYPE>(pair >> 16) * up);
  }
};

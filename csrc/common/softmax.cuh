// What the kernels' online softmaxes share. A row's weights are 2^(score - row_max + shift), and `sum` is their total.
// The shift is a constant of each kernel. It lifts float16 weights, so that a long tail of small ones does not
// underflow, and keeps bfloat16 weights below 1, so that huge values do not overflow.
#pragma once
#include "common/problem.cuh"

// The row max of a row that has seen no key: the lowest finite float, so that differences are not NaN.
constexpr float LOWEST = -3.4028234e38f;

__host__ __device__ constexpr float power_of_two(int n) {
  return n == 0 ? 1 : n > 0 ? 2 * power_of_two(n - 1) : power_of_two(n + 1) / 2;
}

// Adds two partial results of one row, over different keys.
struct Rescale {
  float row_max, earlier, later;

  INLINE Rescale(float earlier_max, float later_max) : row_max(fmaxf(earlier_max, later_max)) {
    earlier = exp2_fast(earlier_max - row_max), later = exp2_fast(later_max - row_max);
  }
  INLINE float add(float a, float b) const { return fmaf(a, earlier, b * later); }
};

INLINE float sink_of(const Problem& p, int head) {
  const void* sinks = p.tensors.sinks;
  if (!sinks) return MINUS_INFINITY;
  i64 at = head * p.layout.sinks_stride;
  Dtype dtype = p.layout.sinks_dtype;
  if (dtype == Dtype::float32) return static_cast<const float*>(sinks)[at];
  if (dtype == Dtype::float64) return static_cast<const double*>(sinks)[at];
  u16 bits = static_cast<const u16*>(sinks)[at];
  return dtype == Dtype::float16 ? widen<Dtype::float16>(bits) : widen<Dtype::bfloat16>(bits);
}

// With an additive mask, a row max may be too large for units of log 2. Beyond 2^100 only the order of row maxima
// matters, so there they stay in natural units, plus this gap, which joins the two scales.
constexpr float UNITS_GAP = (LOG2_E - 1) * power_of_two(100);
INLINE float to_log2_units(float x) { return copysignf(fminf(fabsf(x) * LOG2_E, fabsf(x) + UNITS_GAP), x); }

struct RowResult {
  float factor;  // takes the weighted sum of values to the output
  float lse;
};

// `unshift` is 2^-shift. `additive` says that the row max comes from `to_log2_units`.
INLINE RowResult finish_row(float row_max, float sum, float unshift, float sink, bool additive = false) {
  bool only_sink = sum == 0 || sink > 1e38f;  // such a sink would overflow in units of log 2
  Rescale rescale(row_max, sink * LOG2_E);
  float total = rescale.add(sum * unshift, 1);
  float factor = rescale.earlier * unshift * reciprocal(total), lse = (rescale.row_max + log2_fast(total)) * LN_2;
  if (additive) lse = copysignf(fmaxf(fabsf(lse), fabsf(rescale.row_max) - UNITS_GAP), lse);
  return {only_sink ? 0 : factor, only_sink ? sink : lse};
}

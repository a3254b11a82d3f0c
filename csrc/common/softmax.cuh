// What the kernels' running softmaxes range. A row's weights are 2^(score - row_max), and `sum` is their total.
#pragma once
#include "common/sequence.cuh"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;
constexpr float LOWEST = -3e38f;  // the row_max of a row that has seen no key; finite, so that differences are not NaN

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

// In units of log 2 for each key of distance.
INLINE float slope_of(const Problem& p, int seq, int head) {
  if (!p.tensors.alibi_slopes || is_padding(p, seq)) return 0;
  return p.tensors.alibi_slopes[p.layout.alibi_slopes(seq, 0, head)] * LOG2_E;
}

struct RowResult {
  float factor;  // takes the weighted sum of values to the output
  float lse;
};

INLINE RowResult finish_row(float row_max, float sum, float sink) {
  if (sum == 0 || sink > 1e38f) return {0, sink};  // such a sink would overflow in units of log 2
  float new_max = fmaxf(row_max, sink * LOG2_E), kept = exp2_fast(row_max - new_max);
  float total = fmaf(sum, kept, exp2_fast(sink * LOG2_E - new_max));
  return {kept * reciprocal(total), (new_max + log2_fast(total)) * LN_2};
}

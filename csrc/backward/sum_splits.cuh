// The pass after the main kernel, if blocks were split: it sums their partials of dk and dv in order.
#pragma once
#include "backward/params.cuh"
#include "ptx/vector.cuh"

using EightSums = Vector<Dtype::float32, 8>;

// `first` counts elements through dk and then dv.
INLINE void sum_partials(const BackwardParams& params, i64 first) {
  i64 elements = params.layout.dk_elements;
  float totals[8] = {};
  _Pragma("unroll 4") for (int split = 0; split < params.layout.splits; ++split) {
    EightSums partial = *reinterpret_cast<const EightSums*>(params.tensors.partials +
                                                            split * (elements + params.layout.dv_elements) + first);
    UNROLL for (int i = 0; i < 8; ++i)
      totals[i] += partial.get(i);
  }
  Vector<ELEMENT, 8> rounded;
  UNROLL for (int i = 0; i < 8; ++i)
    rounded.set(i, totals[i]);
  *reinterpret_cast<Vector<ELEMENT, 8>*>(first < elements ? params.tensors.dk + first
                                                          : params.tensors.dv + first - elements) = rounded;
}

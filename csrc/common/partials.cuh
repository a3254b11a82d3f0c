// Scratch for split-KV: the combine kernel's jobs, and then the splits' partial results.
// attn_ops/_backends/cuda/kernels/combine.py mirrors the sizes.
#pragma once
#include "common/rows.cuh"

// One split's result for one row. Row max and sum stay apart: their float32 lse is too coarse when scores are huge.
template <class Config> struct alignas(32) PartialRow {
  float weighted_values[Config::V_DIM];
  float row_max, sum;
};

// Part `part` of `parts` of a tile's output. Scratch starts as garbage, so every job is written on every call, with
// no splits if there is nothing to do.
struct alignas(16) CombineJob {
  TileRows rows;
  Divisor pack;
  int splits;
  int first_row, second_row, row_stride;  // where split 0 starts, where split 1 does, and the stride from there on
  int part, parts;
};
static_assert(sizeof(CombineJob) == 64);

INLINE CombineJob* jobs(const Problem& p) { return reinterpret_cast<CombineJob*>(p.tensors.scratch); }

// Rows are counted from the start of scratch. The first ones are left to the jobs, so row 0 can mean "none".
template <class Config> INLINE PartialRow<Config>& partial_row(const Problem& p, int row) {
  return reinterpret_cast<PartialRow<Config>*>(p.tensors.scratch)[row];
}

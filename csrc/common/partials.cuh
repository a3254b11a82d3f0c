// Scratch, for rows whose keys are cut into splits. attn_ops/_backends/cuda/params.py mirrors the sizes.
// It holds the prefill kernel's tile counter, then the jobs, then the splits' rows.
#pragma once
#include "common/problem.cuh"

// One split's result for one row. Top and sum stay apart: their float32 lse is too coarse when scores are huge.
struct alignas(32) PartialRow {
  float weighted_values[V_DIM];
  float row_max, sum;
};

// The rows of a tile: row r is token `r / pack` and head `r % pack`, counted from the first of each.
struct TileRows {
  int seq, token, head;
  int tokens, heads;  // how many of each exist; the tile's other rows are padding
};

// A job for one CTA of the merge kernel: part `part` of `parts` of a tile's output. Scratch starts as garbage, so
// every job is written on every call, with no splits if there is nothing to do.
struct alignas(16) CombineJob {
  TileRows rows;
  int pack, splits;
  int first_row, second_row, row_stride;  // where split 0 starts, where split 1 does, and the iteration from there on
  int part, parts;
};

constexpr int COUNTER_BYTES = 128;

struct TileCounter {
  int claimed;
  int has_work;  // in a mixed batch, the decode kernel's word on whether it left any sequence over
};

INLINE TileCounter* tile_counter(const Problem& p) { return reinterpret_cast<TileCounter*>(p.tensors.scratch); }
INLINE CombineJob* jobs(const Problem& p) { return reinterpret_cast<CombineJob*>(p.tensors.scratch + COUNTER_BYTES); }
// Rows are counted from the start of scratch; the host leaves the first ones to the counter and the jobs.
INLINE PartialRow* partial_rows(const Problem& p) { return reinterpret_cast<PartialRow*>(p.tensors.scratch); }

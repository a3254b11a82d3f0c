// The MLA kernel's partial results. In float32 a tile's would be as large as two blocks of keys, and every SM writes
// one just as the call ends. So they are float16, as precise as the weights that they were summed with, or more.
// attn_ops/_backends/cuda/kernels/mla.py mirrors the size.
#pragma once
#include "common/partials.cuh"

constexpr int HALF_COLUMNS = Config::V_DIM / 2;  // of an output warpgroup

// Each warpgroup fills a whole sector, which L2 then need not fetch from DRAM.
struct alignas(32) HalfRowTotals {
  float row_max, sum;
  float scale;  // the power of two that the stored values are short of
};

struct alignas(128) NarrowRow {
  u16 weighted_values[Config::V_DIM];
  HalfRowTotals halves[2];
};

INLINE NarrowRow& narrow_row(const Problem& p, int row) { return reinterpret_cast<NarrowRow*>(p.tensors.scratch)[row]; }

// How a consumer's results leave its registers.
#pragma once
#include "backward/scores.cuh"

// The registers of 64 keys' dk or dv, for a head of this size.
template <int SIZE> using KeyGradient = float[SIZE <= 48 ? 24 : ceil_div(SIZE, 16) * 8];

// Gives a writer this warpgroup's part of dq: 64 rows, and columns from a multiple of 64.
template <int COUNT>
INLINE void hand_over(BackwardShared& shared, u32 use, const float (&dq)[COUNT], u32 first_column, u32 first_token) {
  u32 row = first_key_of_thread() % TILE_ROWS;
  u32 offset = (row * SUM_WIDTH + sum_column(first_token + row, first_column + first_query_of_thread())) * 4;
  UNROLL for (int i = 0; i < COUNT; i += 2) {
    int column = query_of(i);
    char* pair = reinterpret_cast<char*>(&shared.dq(use)[key_of(i)][column / 32 * 32]) + (offset ^ column % 32 * 4);
    if (SUM_WIDTH == (WIDE ? 256 : 128) || first_column + column / 32 * 32 < SUM_WIDTH)
      *reinterpret_cast<float2*>(pair) = {dq[i], dq[i + 1]};
  }
  fence_async_proxy();
  __syncwarp();
  shared.dq_ring.full[use % shared.DQ_STAGES].arrive_once();
}

// Where the warp's first key lies in dk or dv, and how many of its keys exist.
template <int SIZE> struct GradientRows {
  i64 first, stride;
  int count;

  INLINE GradientRows(const Problem& p, const Job& job) : stride(p.layout.kv_heads * SIZE) {
    int key = job.block * BLOCK_KEYS + first_key_of_warp();
    i64 start = p.tensors.cu_seqlens_k ? job.first_key : i64(job.seq) * p.layout.capacity;
    first = (start + key) * stride + job.kv_head * SIZE, count = job.k_len - key;
  }

  // Through 16 rows of `staging` that are the warp's own, so that each lane stores 16 adjacent bytes.
  INLINE void store(u16* to, const KeyGradient<SIZE>& sums, float factor, uint4 (*staging)[8]) const {
    UNROLL for (int panel = 0; panel < ceil_div(SIZE, 64); ++panel) {
      UNROLL for (int j = 4 * panel; j < min(4 * panel + 4, ceil_div(SIZE, 16)); ++j) {
        u32 pairs[4];
        UNROLL for (int m = 0; m < 4; ++m)
          pairs[m] = pack_pair<ELEMENT>(sums[8 * j + 2 * m] * factor, sums[8 * j + 2 * m + 1] * factor);
        store_sixteen(staging, j % 4, pairs);
      }
      __syncwarp();
      UNROLL for (int i = 0; i < 4; ++i) {
        int row = 4 * i + lane_id() / 8, column = 64 * panel + lane_id() % 8 * 8;
        uint4 chunk = staging[row][(lane_id() ^ row) % 8];
        if (row < count && column < SIZE) *reinterpret_cast<uint4*>(to + first + row * stride + column) = chunk;
      }
      __syncwarp();
    }
  }

  INLINE void store_partial(float* to, const KeyGradient<SIZE>& sums, float factor) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      int row = lane_id() / 4 + 8 * r;
      float2* pairs = reinterpret_cast<float2*>(to + first + row * stride) + lane_id() % 4;
      UNROLL for (int j = 0; j < SIZE / 8; ++j)
        if (row < count) pairs[4 * j] = {sums[4 * j + 2 * r] * factor, sums[4 * j + 2 * r + 1] * factor};
    }
  }
};

template <bool DK> INLINE void store_key_gradient(const BackwardParams& params, const Job& job,
                                                  const KeyGradient<DK ? DIM : V_DIM>& sums, uint4 (*staging)[8]) {
  const BackwardLayout& layout = params.layout;
  GradientRows<DK ? DIM : V_DIM> rows(params.problem, job);
  float factor = DK ? layout.scale : (Config::DROPOUT ? params.problem.layout.dropout_scale : 1) * (1 / WEIGHT_GAIN);
  i64 partial = job.split * (layout.dk_elements + layout.dv_elements) + (DK ? 0 : layout.dk_elements);
  if (layout.splits == 1) rows.store(DK ? params.tensors.dk : params.tensors.dv, sums, factor, staging);
  else rows.store_partial(params.tensors.partials + partial, sums, factor);
}

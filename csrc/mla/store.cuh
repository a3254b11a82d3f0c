// A finished tile's way out. An output warp has 16 rows of half the columns. They pass through its spent octet, to
// leave as whole cache lines: while DRAM is saturated, every store waits its turn among the loads, however small it is.
#pragma once
#include "common/fp8.cuh"
#include "mla/partials.cuh"
#include "mla/shared.cuh"
#include "ptx/mma.cuh"

using Output = float[HALF_COLUMNS / 2];

struct TileStore {
  // In staging, padded against bank conflicts.
  static constexpr u32 ROW_BYTES = 2 * HALF_COLUMNS + 16, PARTIAL_ROW_BYTES = 2 * ROW_BYTES;
  static_assert(16 * ROW_BYTES <= OCTET_BYTES);

  const MlaParams& params;
  const MlaTile& tile;
  const int warp;

  INLINE int first_column() const { return warp / 4 * HALF_COLUMNS; }

  // With the combine kernel's arithmetic, bit for bit. The earlier values come through shared memory, as there are no
  // registers for many loads at once. Rows that don't exist are read too, as the room has a whole tile's.
  INLINE void add_earlier_splits(Output& o, int r, const RowEnding& rescale, char* staging) const {
    const auto& earlier = partial_row<Config>(params.problem, tile.earlier_row + index_of_row(r));
    char* row = staging + lane_id() / 4 * PARTIAL_ROW_BYTES;
    const float* from = earlier.weighted_values + first_column() + lane_id() % 4 * 4;
    UNROLL for (int i = 0; i < HALF_COLUMNS / 16; ++i) {
copy_async<16>(shared_address(row) + lane_id() % 4 * 16 + 64 * i, from + 16 * i, 16);
}
    if (__any_sync(ALL_LANES, rescale.later != 1)) {
      UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i)
        if (row_of(i) == r) o[i] *= rescale.later;
    }
    wait_for_all_copies();
    __syncwarp();
    UNROLL for (int j = 0; j < HALF_COLUMNS / 8; ++j) {
      float2 pair = reinterpret_cast<const float2*>(row)[4 * j + lane_id() % 4];
      float* mine = o + 4 * j + 2 * r;
      mine[0] = fmaf(pair.x, rescale.earlier, mine[0]), mine[1] = fmaf(pair.y, rescale.earlier, mine[1]);
      if (j % 4 == 3) __syncwarp();  // or ptxas starts more loads than there are registers for
    }
  }

  // With batch_invariant partial results stay float32, so that it does not matter who adds them.
  INLINE void to_wide_scratch(const Output& o, int r, char* staging) const {
    auto partial = [&](int index) { return &partial_row<Config>(params.problem, tile.partial_row + index); };
    int first_row = warp % 4 * 16 + 8 * r, rows = tile.rows.tokens * params.schedule.pack.value;
    float2* pairs = reinterpret_cast<float2*>(staging + lane_id() / 4 * PARTIAL_ROW_BYTES) + lane_id() % 4;
    UNROLL for (int j = 0; j < HALF_COLUMNS / 8; ++j) pairs[4 * j] = {o[4 * j + 2 * r], o[4 * j + 2 * r + 1]};
    __syncwarp();
    auto from = reinterpret_cast<const float4*>(staging) + lane_id();
    auto to = reinterpret_cast<float4*>(partial(first_row)->weighted_values + first_column()) + lane_id();
    NO_UNROLL for (int left = uniform(min(rows - first_row, 8)); left > 0; --left) {
      float4 low = from[0], high = from[32];
      to[0] = low, to[32] = high;
      from += PARTIAL_ROW_BYTES / 16, to += sizeof(PartialRow<Config>) / 16;
    }
    __syncwarp();
  }

  template <Dtype TYPE> INLINE void stage(const Output& o, const float (&factors)[2], char* staging) const {
    UNROLL for (int step = 0; step < HALF_COLUMNS / 16; ++step) {
      u32 pairs[4];
      UNROLL for (int m = 0; m < 4; ++m)
        pairs[m] = pack_pair<TYPE>(o[8 * step + 2 * m] * factors[m % 2], o[8 * step + 2 * m + 1] * factors[m % 2]);
      store_matrices(shared_address(staging) + lane_id() % 16 * ROW_BYTES + lane_id() / 16 * 16 + 32 * step, pairs);
    }
  }

  // The sum of a row's magnitudes bounds the largest well enough, and takes half the time to find.
  // `mine` is for the upper of the thread's rows in even lanes, and for the lower in odd ones.
  INLINE void stage_partial(const Output& o, const RowEnding& mine, char* staging) const {
    float sums[4] = {};
    UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i) sums[i % 4] += fabsf(o[i]);
    Float16Scale upper(sum_over_lanes<1, 4>(sums[0] + sums[1])), lower(sum_over_lanes<1, 4>(sums[2] + sums[3]));
    auto sector = reinterpret_cast<float4*>(reinterpret_cast<NarrowRow*>(mine.to)->halves + warp / 4);
    float scale = lane_id() % 2 ? lower.down : upper.down;
    if (mine.to) __stwb(sector + lane_id() / 2 % 2, float4{mine.row_max, mine.sum, scale, 0});
    stage<Dtype::float16>(o, {upper.up, lower.up}, staging);
  }

  // Eight lanes to a row, so that each writes whole cache lines.
  INLINE void store_staged(const RowEnding& mine, const char* staging) const {
    constexpr int LINES = HALF_COLUMNS / 64;
    u64 rows[4];
    uint4 chunks[4][LINES];
    __syncwarp();
    UNROLL for (int i = 0; i < 4; ++i) {
      int row = 4 * i + lane_id() / 8;
      rows[i] = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(mine.to), row % 8 * 4 + row / 8);
      UNROLL for (int line = 0; line < LINES; ++line)
        chunks[i][line] = reinterpret_cast<const uint4*>(staging + row * ROW_BYTES)[8 * line + lane_id() % 8];
    }
    __syncwarp();  // or ptxas makes each row's loads wait for its address
    UNROLL for (int i = 0; i < 4; ++i) {
      auto to = reinterpret_cast<uint4*>(reinterpret_cast<u16*>(rows[i]) + first_column()) + lane_id() % 8;
      UNROLL for (int line = 0; line < LINES; ++line)
        if (rows[i]) __stwb(to + 8 * line, chunks[i][line]);
    }
  }

  INLINE void run(Output& o, const RowEnding* endings, char* staging) const {
    named_sync(ENDINGS_READY, THREADS);
    const RowEnding both[2] = {endings[index_of_row(0)], endings[index_of_row(1)]};
    const RowEnding mine = endings[index_of_row(lane_id() % 2)];
    named_arrive(ENDINGS_TAKEN, THREADS);
    if constexpr (FP8) {
      float v_scale = v_scale_of(params.problem, 0);
      UNROLL for (float& x : o) x *= v_scale;
    }
    if (Config::INVARIANT && uniform(tile.earlier_row)) {
      UNROLL for (int r = 0; r < 2; ++r) add_earlier_splits(o, r, both[r], staging);
    }
    bool is_partial = uniform(tile.partial_row);
    if (Config::INVARIANT && is_partial) {
      UNROLL for (int r = 0; r < 2; ++r) to_wide_scratch(o, r, staging);
    } else {
      if (is_partial) stage_partial(o, mine, staging);
      else stage<ELEMENT>(o, {both[0].factor, both[1].factor}, staging);
      store_staged(mine, staging);
    }
    if (Config::TMA) fence_async_proxy();  // keys are about to take the staging's place
    __syncwarp();
  }
};

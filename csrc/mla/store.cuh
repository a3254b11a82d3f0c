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
  const u32 thread = thread_now(), lane = thread % 32;

  INLINE int first_column() const { return warp / 4 * HALF_COLUMNS; }

  // With the combine kernel's arithmetic, bit for bit. The earlier values come through shared memory, as there are no
  // registers for many loads at once. Rows that don't exist are read too, as the room has a whole tile's.
  INLINE void add_earlier_splits(Output& o, int r, const RowEnding& rescale, char* staging) const {
    const auto& earlier = partial_row<Config>(params.problem, tile.earlier_row + index_of_row(r, thread));
    char* row = staging + lane / 4 * PARTIAL_ROW_BYTES;
    const float* from = earlier.weighted_values + first_column() + lane % 4 * 4;
    UNROLL for (int i = 0; i < HALF_COLUMNS / 16; ++i) {
      copy_async<16>(shared_address(row) + lane % 4 * 16 + 64 * i, from + 16 * i, 16);
    }
    if (__any_sync(ALL_LANES, rescale.later != 1)) {
      UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i)
        if (row_of(i) == r) o[i] *= rescale.later;
    }
    wait_for_all_copies();
    __syncwarp();
    UNROLL for (int j = 0; j < HALF_COLUMNS / 8; ++j) {
      float2 pair = reinterpret_cast<const float2*>(row)[4 * j + lane % 4];
      float* mine = o + 4 * j + 2 * r;
      mine[0] = fmaf(pair.x, rescale.earlier, mine[0]), mine[1] = fmaf(pair.y, rescale.earlier, mine[1]);
      if (j % 4 == 3) __syncwarp();  // or ptxas starts more loads than there are registers for
    }
  }

  // With batch_invariant partial results stay float32, so that it does not matter who adds them.
  INLINE void to_wide_scratch(const Output& o, int r, char* staging) const {
    auto partial = [&](int index) { return &partial_row<Config>(params.problem, tile.partial_row + index); };
    int first_row = warp % 4 * 16 + 8 * r, rows = tile.rows.tokens * params.schedule.pack.value;
    float2* pairs = reinterpret_cast<float2*>(staging + lane / 4 * PARTIAL_ROW_BYTES) + lane % 4;
    UNROLL for (int j = 0; j < HALF_COLUMNS / 8; ++j)
      pairs[4 * j] = {o[4 * j + 2 * r], o[4 * j + 2 * r + 1]};
    __syncwarp();
    auto from = reinterpret_cast<const float4*>(staging) + lane;
    auto to = reinterpret_cast<float4*>(partial(first_row)->weighted_values + first_column()) + lane;
    NO_UNROLL for (int left = uniform(min(rows - first_row, 8)); left > 0; --left) {
      float4 low = from[0], high = from[32];
      to[0] = low, to[32] = high;
      from += PARTIAL_ROW_BYTES / 16, to += sizeof(PartialRow<Config>) / 16;
    }
    __syncwarp();
  }

  // The sum of a row's magnitudes bounds the largest well enough, and takes half the time to find.
  // `mine` is for the upper of the thread's rows in even lanes, and for the lower in odd ones.
  INLINE void scale_partial(const Output& o, const RowEnding& mine, float (&factors)[2]) const {
    float sums[4] = {};
    UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i)
      sums[i % 4] += fabsf(o[i]);
    Float16Scale upper(sum_over_lanes<1, 4>(sums[0] + sums[1])), lower(sum_over_lanes<1, 4>(sums[2] + sums[3]));
    auto sector = reinterpret_cast<float4*>(reinterpret_cast<NarrowRow*>(mine.to)->halves + warp / 4);
    float scale = lane % 2 ? lower.down : upper.down;
    if (mine.to) __stwb(sector + lane / 2 % 2, float4{mine.row_max, mine.sum, scale, 0});
    factors[0] = upper.up, factors[1] = lower.up;
  }

  template <Dtype TYPE> INLINE void stage(const Output& o, int line, char* staging) const {
    UNROLL for (int step = 4 * line; step < 4 * line + 4; ++step) {
      u32 pairs[4];
      UNROLL for (int m = 0; m < 4; ++m)
        pairs[m] = pack_pair<TYPE>(o[8 * step + 2 * m], o[8 * step + 2 * m + 1]);
      store_matrices(shared_address(staging) + lane % 16 * ROW_BYTES + lane / 16 * 16 + 32 * step, pairs);
    }
  }

  // A cache line of each row at a time, so that the first are on their way while the rest are rounded. Eight lanes
  // write each.
  INLINE void store(Output& o, bool is_partial, const float (&factors)[2], u16* to, char* staging) const {
    uint4* rows[4];
    bool exists[4];
    UNROLL for (int line = 0; line < HALF_COLUMNS / 64; ++line) {
      UNROLL for (int i = 32 * line; i < 32 * line + 32; ++i)
        o[i] *= factors[row_of(i)];
      if (is_partial) stage<Dtype::float16>(o, line, staging);
      else stage<ELEMENT>(o, line, staging);
      __syncwarp();
      uint4 chunks[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        int row = 4 * i + lane / 8;
        chunks[i] = reinterpret_cast<const uint4*>(staging + row * ROW_BYTES)[8 * line + lane % 8];
        if (line) continue;
        u64 start = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(to), row % 8 * 4 + row / 8);
        exists[i] = start, rows[i] = reinterpret_cast<uint4*>(start) + (first_column() / 8 + lane % 8);
      }
      __syncwarp();  // or ptxas makes each row's load wait for its address
      UNROLL for (int i = 0; i < 4; ++i)
        if (exists[i]) __stwb(rows[i] + 8 * line, chunks[i]);
    }
  }

  INLINE void run(Output& o, const RowEnding* endings, char* staging) const {
    bool is_partial = uniform(tile.partial_row);
    bool has_rows = warp % 4 * 16 < uniform(tile.rows.tokens) * params.schedule.pack.value;
    named_sync(ENDINGS_READY, THREADS);
    const RowEnding both[2] = {endings[index_of_row(0, thread)], endings[index_of_row(1, thread)]};
    const RowEnding mine = endings[index_of_row(lane % 2, thread)];
    named_arrive(ENDINGS_TAKEN, THREADS);
    if constexpr (FP8) {
      float v_scale = v_scale_of(params.problem, 0);
      UNROLL for (float& x : o)
        x *= v_scale;
    }
    if (Config::INVARIANT && uniform(tile.earlier_row)) {
      UNROLL for (int r = 0; r < 2; ++r)
        add_earlier_splits(o, r, both[r], staging);
    }
    if (Config::INVARIANT && is_partial) {
      UNROLL for (int r = 0; r < 2; ++r)
        to_wide_scratch(o, r, staging);
    } else if (has_rows) {
      float factors[2] = {both[0].factor, both[1].factor};
      if (is_partial) scale_partial(o, mine, factors);
      store(o, is_partial, factors, mine.to, staging);
    }
    if (Config::TMA) fence_async_proxy();  // keys are about to take the staging's place
    __syncwarp();
  }
};

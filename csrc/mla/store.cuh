// A finished tile's way out. An output warp has 16 rows of half the columns. They pass through its spent octet, to
// leave as whole cache lines: while DRAM is saturated, every store waits its turn among the loads, however small it is.
#pragma once
#include "common/fp8.cuh"
#include "common/softmax.cuh"
#include "mla/shared.cuh"
#include "ptx/mma.cuh"

constexpr int HALF_COLUMNS = V_DIM / 2;
using Output = float[HALF_COLUMNS / 2];

struct TileStore {
  static constexpr u32 PARTIAL_ROW_BYTES = 4 * HALF_COLUMNS + 32;  // in staging, padded against bank conflicts

  const MlaParams& params;
  const MlaTile& tile;
  const int warp;

  INLINE int first_column() const { return warp / 4 * HALF_COLUMNS; }
  INLINE Row row_at(int index) const { return Row(tile.rows, params.schedule.pack, index); }

  // With the combine kernel's arithmetic, bit for bit. The earlier values come through shared memory, as there are no
  // registers for many loads at once. Rows that don't exist are read too, as the room has a whole tile's.
  INLINE void add_earlier_splits(Output& o, int r, float2& max_and_sum, char* staging) const {
    const auto& earlier = partial_row<Config>(params.problem, tile.earlier_row + index_of_row(r));
    char* row = staging + lane_id() / 4 * PARTIAL_ROW_BYTES;
    const float* from = earlier.weighted_values + first_column() + lane_id() % 4 * 4;
    UNROLL for (int i = 0; i < HALF_COLUMNS / 16; ++i) {
copy_async<16>(shared_address(row) + lane_id() % 4 * 16 + 64 * i, from + 16 * i, 16);
}
    Rescale rescale(earlier.row_max, max_and_sum.x);
    max_and_sum = {rescale.row_max, rescale.add(earlier.sum, max_and_sum.y)};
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

  INLINE void to_scratch(const Output& o, int r, float2 max_and_sum, char* staging) const {
    auto partial = [&](int index) { return &partial_row<Config>(params.problem, tile.partial_row + index); };
    int first_row = warp % 4 * 16 + 8 * r, rows = tile.rows.tokens * params.schedule.pack.value;
    if (index_of_row(r) < rows && first_column() + lane_column() == 0) {
*reinterpret_cast<float2*>(&partial(index_of_row(r))->row_max) = max_and_sum;
}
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

  // Writes the row's lse, and gives its factor.
  INLINE float finish(int r, float2 max_and_sum) const {
    constexpr float UNSHIFT = power_of_two(-Config::WEIGHT_SHIFT);
    const Problem& p = params.problem;
    Row row = row_at(index_of_row(r));
    if (!row.exists) return 0;
    auto [factor, lse] = finish_row(max_and_sum.x, max_and_sum.y, UNSHIFT, sink_of(p, row.head));
    if (p.tensors.lse && first_column() + lane_column() == 0) {
p.tensors.lse[p.layout.lse(tile.rows.seq, row.token, row.head)] = lse;
}
    return factor;
  }

  INLINE void to_output(const Output& o, const float (&factors)[2], char* staging) const {
    constexpr u32 ROW_BYTES = 2 * HALF_COLUMNS + 16;  // padded against bank conflicts
    static_assert(16 * ROW_BYTES <= OCTET_BYTES);
    UNROLL for (int step = 0; step < HALF_COLUMNS / 16; ++step) {
      u32 pairs[4];
      UNROLL for (int m = 0; m < 4; ++m)
        pairs[m] = pack_pair<ELEMENT>(o[8 * step + 2 * m] * factors[m % 2], o[8 * step + 2 * m + 1] * factors[m % 2]);
      store_matrices(shared_address(staging) + lane_id() % 16 * ROW_BYTES + lane_id() / 16 * 16 + 32 * step, pairs);
    }
    __syncwarp();
    const TileRows rows = tile.rows;
    NO_UNROLL for (int index = lane_id() / 8; index < 16; index += 4) {
      const Problem& p = params.problem;
      Row row(rows, params.schedule.pack, warp % 4 * 16 + index);
      auto from = reinterpret_cast<const uint4*>(staging + index * ROW_BYTES) + lane_id() % 8;
      u16* out = p.tensors.out + p.layout.out(rows.seq, row.token, row.head) + first_column();
      auto to = reinterpret_cast<uint4*>(out) + lane_id() % 8;
      uint4 chunks[HALF_COLUMNS / 64];
      UNROLL for (int i = 0; i < HALF_COLUMNS / 64; ++i) chunks[i] = from[8 * i];
      UNROLL for (int i = 0; i < HALF_COLUMNS / 64; ++i)
        if (row.exists) to[8 * i] = chunks[i];
    }
  }

  INLINE void run(Output& o, const float2* maxima_and_sums, char* staging) const {
    float2 totals[2] = {maxima_and_sums[index_of_row(0)], maxima_and_sums[index_of_row(1)]};
    named_arrive(SUMS_TAKEN, THREADS);
    if constexpr (FP8) {
      float v_scale = v_scale_of(params.problem, 0);
      UNROLL for (float& x : o) x *= v_scale;
    }
    if (Config::INVARIANT && uniform(tile.earlier_row)) {
      UNROLL for (int r = 0; r < 2; ++r) add_earlier_splits(o, r, totals[r], staging);
      named_sync(OUTPUT_WARPS_MEET, 32 * OUTPUT_WARPS);  // both halves have read the row max before one writes it
    }
    if (uniform(tile.partial_row)) {
      UNROLL for (int r = 0; r < 2; ++r) to_scratch(o, r, totals[r], staging);
    } else {
      float factors[2] = {finish(0, totals[0]), finish(1, totals[1])};
      __syncwarp();
      to_output(o, factors, staging);
    }
    if (Config::TMA) fence_async_proxy();  // keys are about to take the staging's place
    __syncwarp();
  }
};

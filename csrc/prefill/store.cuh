// A finished tile's way out. Each warp stores its own rows: a bulk copy could not stop at the end of a sequence.
#pragma once
#include "common/fp8.cuh"
#include "prefill/scores.cuh"
#include "ptx/mma.cuh"

// Through a little shared memory, a lane trades 4 bytes of each of STORE_MATRICES matrices for that many adjacent ones.
INLINE void store_row(const Output& o, int r, float factor, char* staging, u16* row, bool exists) {
  struct alignas(4 * STORE_MATRICES) Chunk {
    u32 pairs[STORE_MATRICES];
  };
  auto matrix_row = [&](int matrix, int index) {  // rotated, so that neither side has bank conflicts
    return staging + matrix * 128 + (index + matrix * 8 / STORE_MATRICES) % 8 * 16;
  };
  u32 lane = lane_id(), byte = lane % 4 * sizeof(Chunk);
  u32 to = shared_address(matrix_row(lane / 8 % STORE_MATRICES, lane % 8));
  const Chunk* from = reinterpret_cast<Chunk*>(matrix_row(byte / 16, lane / 4) + byte % 16);
  UNROLL for (int first = 0; first < V_DIM / 8; first += STORE_MATRICES) {
    Chunk chunk;
    UNROLL for (int m = 0; m < STORE_MATRICES; ++m) {
      int i = 4 * (first + m) + 2 * r;
      chunk.pairs[m] = pack_pair<ELEMENT>(o[i] * factor, o[i + 1] * factor);
    }
    store_matrices(to, chunk.pairs);
    __syncwarp();
    chunk = *from;
    __syncwarp();
    if (exists) reinterpret_cast<Chunk*>(row + first * 8)[lane % 4] = chunk;
  }
}

// With the combine kernel's arithmetic, bit for bit.
INLINE void add_earlier_splits(const PartialRow<Config>& earlier, Output& o, int r, float& row_max, float& sum) {
  Rescale rescale(earlier.row_max, row_max);
  row_max = rescale.row_max, sum = rescale.add(earlier.sum, sum);
  UNROLL for (int j = 0; j < V_DIM / 8; ++j) {
    float2 pair = *reinterpret_cast<const float2*>(earlier.weighted_values + 8 * j + lane_column());
    float* mine = o + 4 * j + 2 * r;
    mine[0] = rescale.add(pair.x, mine[0]), mine[1] = rescale.add(pair.y, mine[1]);
  }
}

INLINE void store_tile(const Problem& p, const Tile& tile, Output& o, const OnlineSoftmax& softmax, char* staging) {
  constexpr float UNSHIFT = power_of_two(-OnlineSoftmax::WEIGHT_SHIFT);
  if (!row_of_warp_exists(tile)) return;
  if constexpr (FP8) {
    float v_scale = v_scale_of(p, tile.kv_head);
    UNROLL for (float& x : o) x *= v_scale;
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    Row row = row_of_thread(tile, r);
    bool leader = row.exists && lane_id() % 4 == 0;
    float row_max = fmaxf(softmax.row_max[r] * softmax.scale[r], LOWEST), sum = sum_over_lanes<1, 4>(softmax.sum[r]);
    if constexpr (Config::INVARIANT) {
      if (tile.earlier_row && row.exists) add_earlier_splits(partial_row<Config>(p, tile.earlier_row + row.index), o, r, row_max, sum);
      __syncwarp();
    }
    if (tile.partial_row) {
      auto& partial = partial_row<Config>(p, tile.partial_row + row.index);
      float2* pairs = reinterpret_cast<float2*>(partial.weighted_values + lane_column());
      if (leader) partial.row_max = row_max, partial.sum = sum;
      if (!row.exists) continue;
      UNROLL for (int j = 0; j < V_DIM / 8; ++j) pairs[4 * j] = {o[4 * j + 2 * r], o[4 * j + 2 * r + 1]};
      continue;
    }
    auto [factor, lse] = finish_row(row_max, sum, UNSHIFT, sink_of(p, row.head));
    if (p.tensors.lse && leader) p.tensors.lse[p.layout.lse(tile.rows.seq, row.token, row.head)] = lse;
    store_row(o, r, factor, staging, p.tensors.out + p.layout.out(tile.rows.seq, row.token, row.head), row.exists);
  }
}

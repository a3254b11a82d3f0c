// A finished tile's way out. Each warp stores its own rows: a bulk copy could not stop at the end of a sequence.
// All that does not need the output is done before its last product, while the warpgroup waits for its turn.
#pragma once
#include "common/fp8.cuh"
#include "prefill/scores.cuh"
#include "ptx/mma.cuh"

// Through a little shared memory, a lane trades 4 bytes of each of four matrices for 16 adjacent ones, which it stores
// a step later. Stores leave an SM slowly, so the steps can be spread among other work.
struct OutputStore {
  static constexpr int MATRICES = V_DIM / 8, CHUNKS = ceil_div(MATRICES, 4), STEPS = 2 * CHUNKS + 1;
  const Output& o;
  const float (&factors)[2];
  char* const (&rows)[2];
  char* staging;
  uint4 chunks[2 * CHUNKS];

  INLINE char* matrix_row(u32 matrix, u32 index) const {  // rotated, so that neither side has bank conflicts
    return staging + matrix * 128 + (index + matrix * 2) % 8 * 16;
  }

  INLINE void step(int n) {
    u32 lane = lane_id();
    if (int done = n - 1, first = done % CHUNKS * 4; done >= 0) {
      uint4* row = reinterpret_cast<uint4*>(rows[done / CHUNKS]);
      if (row && (first + 4 <= MATRICES || lane % 4 < MATRICES - first)) __stwb(row + first + lane % 4, chunks[done]);
    }
    if (n >= 2 * CHUNKS) return;
    u32 pairs[4];
    UNROLL for (int r = n / CHUNKS, m = 0; m < 4; ++m) {
      int i = 4 * min(n % CHUNKS * 4 + m, MATRICES - 1) + 2 * r;
      pairs[m] = pack_pair<ELEMENT>(o[i] * factors[r], o[i + 1] * factors[r]);
    }
    store_matrices(shared_address(matrix_row(lane / 8, lane % 8)), pairs);
    __syncwarp();
    chunks[n] = *reinterpret_cast<uint4*>(matrix_row(lane % 4, lane / 4));
    __syncwarp();
  }

  INLINE void run(int part = 0, int parts = 1) {
    UNROLL for (int n = 0; n < STEPS; ++n)
      if (n * parts / STEPS == part) step(n);
  }
};

// Arrays are of the thread's two rows, which go through each step together, so that their latencies overlap.
struct FinishedTile {
  const Problem& p;
  const Tile& tile;
  char* to[2];                 // in the output, or in scratch if the tile is split; null for a row that is padding
  float factors[2];            // take the weighted values to the output
  float earlier[2], later[2];  // if INVARIANT: the weights of the earlier splits' total, and of this one

  // Stores the rows' lse, or their split's row max and sum.
  INLINE FinishedTile(const Problem& p, const Tile& tile, const OnlineSoftmax& softmax) : p(p), tile(tile) {
    const Row rows[] = {row_of_thread(tile, 0), row_of_thread(tile, 1)};
    float row_max[2], sum[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      row_max[r] = ADDITIVE ? to_log2_units(softmax.row_max[r]) : fmaxf(softmax.row_max[r] * softmax.scale[r], LOWEST);
      sum[r] = sum_over_lanes<1, 4>(softmax.sum[r]);
    }
    if constexpr (Config::INVARIANT) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (!tile.earlier_row || !rows[r].exists) continue;
        const auto& total = partial_row<Config>(p, tile.earlier_row + rows[r].index);
        Rescale rescale(total.row_max, row_max[r]);
        row_max[r] = rescale.row_max, sum[r] = rescale.add(total.sum, sum[r]);
        earlier[r] = rescale.earlier, later[r] = rescale.later;
      }
      __syncwarp();
    }
    if (uniform(tile.partial_row)) finish_split(rows, row_max, sum);
    else finish_rows(rows, row_max, sum);
    UNROLL for (int r = 0; r < 2; ++r)
      to[r] = rows[r].exists ? to[r] : nullptr;
  }

  static INLINE bool leads(const Row& row) { return row.exists && lane_id() % 4 == 0; }

  INLINE void finish_split(const Row (&rows)[2], const float (&row_max)[2], const float (&sum)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      auto& partial = partial_row<Config>(p, tile.partial_row + rows[r].index);
      if (leads(rows[r])) partial.row_max = row_max[r], partial.sum = sum[r];
      to[r] = reinterpret_cast<char*>(partial.weighted_values);
    }
  }

  INLINE void finish_rows(const Row (&rows)[2], const float (&row_max)[2], const float (&sum)[2]) {
    constexpr float UNSHIFT = power_of_two(-OnlineSoftmax::WEIGHT_SHIFT);
    float sinks[] = {MINUS_INFINITY, MINUS_INFINITY}, lse[2];
    if (p.tensors.sinks) {
      UNROLL for (int r = 0; r < 2; ++r)
        sinks[r] = sink_of(p, rows[r].exists ? rows[r].head : tile.rows.head);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      RowResult result = finish_row(row_max[r], sum[r], UNSHIFT, sinks[r], ADDITIVE);
      factors[r] = result.factor, lse[r] = result.lse;
      to[r] = reinterpret_cast<char*>(p.tensors.out + p.layout.out(tile.rows.seq, rows[r].token, rows[r].head));
    }
    if (!p.tensors.lse) return;
    UNROLL for (int r = 0; r < 2; ++r)
      if (leads(rows[r])) p.tensors.lse[p.layout.lse(tile.rows.seq, rows[r].token, rows[r].head)] = lse[r];
  }

  // With the combine kernel's arithmetic, bit for bit.
  INLINE void add_earlier_splits(Output& o, int r) const {
    if (!tile.earlier_row || !to[r]) return;
    const float* total = partial_row<Config>(p, tile.earlier_row + row_of_thread(tile, r).index).weighted_values;
    UNROLL for (int j = 0; j < V_DIM / 8; ++j) {
      float2 pair = *reinterpret_cast<const float2*>(total + 8 * j + lane_column());
      float* mine = o + 4 * j + 2 * r;
      mine[0] = fmaf(pair.x, earlier[r], mine[0] * later[r]), mine[1] = fmaf(pair.y, earlier[r], mine[1] * later[r]);
    }
  }

  INLINE void store_partial(const Output& o, int r) const {
    if (!to[r]) return;
    UNROLL for (int j = 0; j < V_DIM / 8; ++j)
      __stwb(reinterpret_cast<float2*>(to[r]) + 4 * j + lane_id() % 4, {o[4 * j + 2 * r], o[4 * j + 2 * r + 1]});
  }

  // Once the output is complete. A split's is stored here, and leaves the returned store with no rows.
  INLINE OutputStore begin_store(Output& o, char* staging) {
    if (__any_sync(ALL_LANES, to[0] != nullptr)) {
      if constexpr (FP8 || Config::DROPOUT) {
        float scale = FP8 ? v_scale_of(p, tile.kv_head) : p.layout.dropout_scale;
        UNROLL for (float& x : o)
          x *= scale;
      }
      if constexpr (Config::INVARIANT) add_earlier_splits(o, 0), add_earlier_splits(o, 1), __syncwarp();
      if (uniform(tile.partial_row)) store_partial(o, 0), store_partial(o, 1), to[0] = to[1] = nullptr;
    }
    __syncwarp();
    return {o, factors, to, staging};
  }
};

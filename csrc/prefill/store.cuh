// A finished tile's way out. Each warp stores its own rows: a bulk copy could not stop at the end of a sequence.
#pragma once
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

INLINE void store_tile(const Params& params, const Tile& tile, const Output& o, const Softmax& softmax, char* staging) {
  const Problem& p = params.problem;
  UNROLL for (int r = 0; r < 2; ++r) {
    Row row(params, r);
    bool exists = row.token < tile.rows.tokens, leader = exists && lane_id() % 4 == 0;
    float row_max = fmaxf(softmax.row_max[r] * pending_scale(p.layout), LOWEST), sum = sum_over_lanes<1, 4>(softmax.sum[r]);
    if (tile.partial_row) {
      PartialRow& split = partial_rows(p)[tile.partial_row + row.index];
      float2* pairs = reinterpret_cast<float2*>(split.weighted_values + lane_column());
      if (leader) split.row_max = row_max, split.sum = sum;
      if (exists) UNROLL for (int j = 0; j < V_DIM / 8; ++j) pairs[4 * j] = {o[4 * j + 2 * r], o[4 * j + 2 * r + 1]};
      continue;
    }
    int seq = tile.rows.seq, token = tile.rows.token + row.token, head = tile.rows.head + row.head;
    auto [factor, lse] = finish_row(row_max, sum, sink_of(p, head));
    if (p.tensors.lse && leader) p.tensors.lse[p.layout.lse(seq, token, head)] = lse;
    store_row(o, r, factor, staging, p.tensors.out + p.layout.out(seq, token, head), exists);
  }
}

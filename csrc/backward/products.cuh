// The five matrix products of an iteration. Each function starts one, and `wgmma_wait` ends it.
#pragma once
#include "backward/scores.cuh"
#include "ptx/wgmma.cuh"

// An operand, `offset` bytes on, whose columns are summed over, 16 in a slice.
template <class Operand> INLINE SharedMatrix along_columns(const Operand& operand, u32 offset, int slice) {
  return SharedMatrix(&operand, Operand::STRIDE, 1024) + offset + (slice / 4 * Operand::STRIDE + slice % 4 * 32);
}
// One whose rows are, which the product must transpose.
template <class Operand> INLINE SharedMatrix along_rows(const Operand& operand, u32 offset, int slice) {
  return SharedMatrix(&operand, Operand::STRIDE, 1024) + offset + slice * 2048;
}

INLINE u32 stage_offset(u32 use) { return use % STAGES * sizeof(BackwardShared::Stage); }

// [64 keys, queries], from k and q, or from v and grad_out. `tile` is the first stage's.
template <int SIZE> INLINE void start_scores(Scores& s, const Panels<BLOCK_KEYS, SIZE>& keys, u32 first_key,
                                             const Panels<TILE_ROWS, SIZE>& tile, u32 use) {
  UNROLL for (int i = 0; i < ceil_div(SIZE, 16); ++i)
    wgmma<ELEMENT, 0>(s, along_columns(keys, first_key * 128, i), along_columns(tile, stage_offset(use), i), i);
  wgmma_commit();
}

// dv from the weights and grad_out, or dk from the scores' gradients and q.
template <int COUNT, class Tile>
INLINE void start_key_gradient(float (&sums)[COUNT], const PackedScores& s, const Tile& tile, u32 use) {
  pin(sums);
  wgmma_fence();
  UNROLL for (int i = 0; i < TILE_ROWS / 16; ++i)
    wgmma<ELEMENT, 1>(sums, s[i], along_rows(tile, stage_offset(use), i), 1);
  wgmma_commit();
}

// 64 queries' dq over the whole block. Its first query and column are multiples of 64.
template <int COUNT>
INLINE void start_dq(float (&dq)[COUNT], const BackwardShared& shared, u32 buffer, u32 query, u32 column) {
  u32 scores_offset = buffer * sizeof(GradScores) + query * (GradScores::STRIDE / 64);
  u32 k_offset = column * (shared.k.STRIDE / 64);
  wgmma_fence();
  UNROLL for (int i = 0; i < BLOCK_KEYS / 16; ++i)
    wgmma<ELEMENT, 1, 1>(dq, along_rows(shared.grad_scores[0], scores_offset, i), along_rows(shared.k, k_offset, i), i);
  wgmma_commit();
}

template <int COUNT> INLINE void zero(float (&sums)[COUNT]) {
  UNROLL for (float& x : sums)
    x = 0;
}

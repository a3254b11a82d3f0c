// From a tile's products to its weights and their scores' gradients. All lie transposed, [keys, queries], so that they
// feed dv and dk from registers. A thread holds two keys, and a quarter of the queries.
#pragma once
#include "backward/shared.cuh"
#include "ptx/mma.cuh"

using Scores = float[TILE_ROWS / 2];
using PackedScores = u32[TILE_ROWS / 16][4];

// Of the thread's value `i`.
INLINE constexpr int key_of(int i) { return i / 2 % 2 * 8; }
INLINE constexpr int query_of(int i) { return i / 4 * 8 + i % 2; }
INLINE constexpr int statistic_of(int i) { return i / 4 % 2 * 2 + i % 2; }

// What those count from. The first warpgroup is not a consumer.
INLINE int first_key_of_warp() { return (threadIdx.x - 128) / 32 * 16 % BLOCK_KEYS; }
INLINE int first_key_of_thread() { return first_key_of_warp() + lane_id() / 4; }
INLINE int first_query_of_thread() { return lane_id() % 4 * 2; }

// Leaves each weight in `s`, times its score's derivative. With EARLY_DV it also packs the weights themselves.
template <bool MASKED> INLINE void recompute_weights(Scores& s, PackedScores& weights, const Problem& p, const Job& job,
                                                     const Iteration& at, const PerQuery& lse) {
  const ScoreModLayout& layout = p.layout.score_mod;
  int key = job.block * BLOCK_KEYS + first_key_of_thread(), query = at.query + first_query_of_thread();
  ScoreMod<Config> mod;
  mod.begin_row(p.tensors.score_mod, layout, job.seq, at.head, job.keys.position + query, 1);
  Range seeing[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    int ahead = key + 8 * r - query + 1;
    bool live = key + 8 * r >= job.keys.live.first && key + 8 * r < job.keys.live.end;
    seeing[r] = {ahead - job.keys.window.end, live ? ahead - job.keys.window.first : 0};
  }
  UNROLL for (int j = 0; j < TILE_ROWS / 16; ++j) {
    float shifts[4], eight[8];
    lse.get(j, shifts);
    UNROLL for (int i = 8 * j; i < 8 * j + 8; ++i) {
      float score = mod.folded(layout, s[i], key, key_of(i) - query_of(i));
      // With huge scores, the rounding of lse alone could make a weight overflow.
      float weight = exp2_fast(fminf(fmaf(score, mod.pending_scale(layout), -shifts[statistic_of(i)]), 0));
      const Range& range = seeing[key_of(i) / 8];
      if (MASKED && (query_of(i) < range.first || query_of(i) >= range.end)) weight = 0;
      eight[i % 8] = weight, s[i] = weight * mod.derivative(layout, s[i]);
    }
    if constexpr (Config::EARLY_DV) {
      UNROLL for (int m = 0; m < 4; ++m) weights[j][m] = pack_pair<ELEMENT>(eight[2 * m], eight[2 * m + 1]);
    }
  }
}

INLINE void find_weights(Scores& s, PackedScores& weights, const Problem& p, const Job& job, const Iteration& at,
                         const PerQuery& lse, bool masked) {
  // With both modifications the compiler would hoist the two versions' common part, and spill it.
  if (masked || (Config::SOFTCAP && Config::ALIBI)) recompute_weights<true>(s, weights, p, job, at, lse);
  else recompute_weights<false>(s, weights, p, job, at, lse);
}
static_assert(!ScoreMod<Config>::HAS_OFFSET && (Config::EARLY_DV || !Config::MODIFIED));

// Columns 16 j to 16 j + 15 of a warp's 16 rows in one panel.
INLINE void store_sixteen(uint4 (*rows)[8], int j, const u32 (&pairs)[4]) {
  u32 row = lane_id() % 16, offset = row * 128 + (lane_id() / 16 ^ row % 8) * 16;
  store_matrices(shared_address(rows) + (offset ^ j * 32), pairs);
}

// It leaves them in shared memory too, for dq. Storing as it goes keeps the compiler from loading all deltas at once.
INLINE void find_grad_scores(const Scores& s, const Scores& grad_weights, PackedScores& weights,
                             PackedScores& grad_scores, const PerQuery& delta, GradScores& copy) {
  float deltas[TILE_ROWS / 16][4];
  delta.get(0, deltas[0]), delta.get(1, deltas[1]);
  UNROLL for (int j = 0; j < TILE_ROWS / 16; ++j) {
    auto gradient = [&](int i) { return s[i] * (grad_weights[i] - deltas[j][statistic_of(i)]); };
    UNROLL for (int m = 0; m < 4; ++m) {
      int i = 8 * j + 2 * m;
      grad_scores[j][m] = pack_pair<ELEMENT>(gradient(i), gradient(i + 1));
      if constexpr (!Config::EARLY_DV) weights[j][m] = pack_pair<ELEMENT>(s[i], s[i + 1]);
    }
    if (j + 2 < TILE_ROWS / 16) delta.get(j + 2, deltas[j + 2]);
    store_sixteen(copy.chunks[j / 4] + first_key_of_warp(), j % 4, grad_scores[j]);
  }
  fence_async_proxy();
}

// From a tile's products to its weights and their scores' gradients.
#pragma once
#include "backward/dropout.cuh"
#include "backward/mask.cuh"

// In dv's product, weights fill float16's range, or else those of keys 17 below the best would round to 0.
constexpr float WEIGHT_GAIN = ELEMENT == Dtype::float16 ? 0x1p15f : 1;
INLINE float lifted(float weight) { return WEIGHT_GAIN == 1 ? weight : weight * WEIGHT_GAIN; }

// A weight that dropout drops is held negated, which needs no register more.
INLINE float if_kept(float weight) { return Config::DROPOUT ? fmaxf(weight, 0) : weight; }
INLINE u32 pack_kept(float low, float high) {
  return Config::DROPOUT ? pack_pair_relu<ELEMENT>(low, high) : pack_pair<ELEMENT>(low, high);
}

// Leaves each weight in `s`, times its score's derivative. With EARLY_DV it also packs the weights themselves.
template <bool MASKED> INLINE void recompute_weights(Scores& s, PackedScores& weights, const Problem& p, const Job& job,
                                                     const Iteration& at, const PerQuery& lse, const TileMask& mask,
                                                     const ScoreBits& kept) {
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
    float shifts[4], biases[8], eight[8];
    lse.get(j, shifts);
    if constexpr (MASKED && ADDITIVE) mask.get_biases(j, biases);
    UNROLL for (int i = 8 * j; i < 8 * j + 8; ++i) {
      float score = mod.folded(layout, s[i], key, key_of(i) - query_of(i));
      float shift = shifts[statistic_of(i)], scale = mod.pending_scale(layout);
      // An additive mask keeps the shift in natural units, since the lowest floats have no value in units of log 2.
      if constexpr (MASKED && ADDITIVE) score = (fmaf(score, scale * LN_2, biases[i % 8]) - shift) * LOG2_E;
      else score = fmaf(score, scale, ADDITIVE ? -shift * LOG2_E : -shift);
      float weight = exp2_fast(fminf(score, 0));  // with huge scores, the rounding of lse alone could make it overflow
      const Range& range = seeing[key_of(i) / 8];
      if (MASKED && (SPARSE ? !mask.seen[i] : query_of(i) < range.first || query_of(i) >= range.end)) weight = 0;
      if (Config::DROPOUT && !kept[i]) weight = -weight;
      eight[i % 8] = weight, s[i] = weight * mod.derivative(layout, s[i]);
    }
    if constexpr (Config::EARLY_DV) {
      UNROLL for (int m = 0; m < 4; ++m)
        weights[j][m] = pack_kept(lifted(eight[2 * m]), lifted(eight[2 * m + 1]));
    }
  }
}

// Keys that tie have come out with a weight of 1 each, since their row's lse has no room for their number.
INLINE void share_ties(Scores& s, PackedScores& weights, const BackwardParams& params, const Job& job,
                       const Iteration& at) {
  const float* shares = params.tensors.shares + i64(at.head) * params.layout.tokens + job.first_token;
  float share;  // of one row in 32
  UNROLL for (int i = 0; i < TILE_ROWS / 2; i += 4) {
    if (i % 16 == 0) share = shares[min(at.query + query_of(i) + lane_id(), job.q_len - 1)];
    int lane = first_query_of_thread() + query_of(i) % 32;
    float low = __shfl_sync(ALL_LANES, share, lane), high = __shfl_sync(ALL_LANES, share, lane + 1);
    UNROLL for (int n = i; n < i + 4; n += 2) {
      s[n] *= low, s[n + 1] *= high;
      u32& pair = weights[n / 8][n % 8 / 2];
      if constexpr (Config::EARLY_DV) pair = multiply_pairs<ELEMENT>(pair, pack_pair<ELEMENT>(low, high));
    }
  }
}

INLINE void find_weights(Scores& s, PackedScores& weights, const BackwardParams& params, const Job& job,
                         const Iteration& at, const PerQuery& lse, const TileMask& mask, const ScoreBits& kept) {
  if (mask.applies()) recompute_weights<true>(s, weights, params.problem, job, at, lse, mask, kept);
  else recompute_weights<false>(s, weights, params.problem, job, at, lse, mask, kept);
  if (ADDITIVE && mask.flags & Step::TIED_ROWS) share_ties(s, weights, params, job, at);
}
static_assert(!ScoreMod<Config>::HAS_OFFSET && (Config::EARLY_DV || !Config::MODIFIED));

// Columns 16 j to 16 j + 15 of a warp's 16 rows in one panel.
INLINE void store_sixteen(uint4 (*rows)[8], int j, const u32 (&pairs)[4]) {
  u32 row = lane_id() % 16, offset = row * 128 + (lane_id() / 16 ^ row % 8) * 16;
  store_matrices(shared_address(rows) + (offset ^ j * 32), pairs);
}

// It leaves them in shared memory too, for dq. Storing as it goes keeps the compiler from loading all deltas at once.
INLINE void find_grad_scores(const Scores& s, const Scores& grad_weights, PackedScores& weights,
                             PackedScores& grad_scores, const Problem& p, const PerQuery& delta, GradScores& copy) {
  float deltas[TILE_ROWS / 16][4];
  delta.get(0, deltas[0]), delta.get(1, deltas[1]);
  UNROLL for (int j = 0; j < TILE_ROWS / 16; ++j) {
    auto gradient = [&](int i) {
      float delta = deltas[j][statistic_of(i)];
      if constexpr (!Config::DROPOUT) return s[i] * (grad_weights[i] - delta);
      else return fmaf(if_kept(s[i]), grad_weights[i] * p.layout.dropout_scale, -fabsf(s[i]) * delta);
    };
    UNROLL for (int m = 0; m < 4; ++m) {
      int i = 8 * j + 2 * m;
      grad_scores[j][m] = pack_pair<ELEMENT>(gradient(i), gradient(i + 1));
      if constexpr (!Config::EARLY_DV)
        weights[j][m] = pack_pair<ELEMENT>(lifted(if_kept(s[i])), lifted(if_kept(s[i + 1])));
    }
    if (j + 2 < TILE_ROWS / 16) delta.get(j + 2, deltas[j + 2]);
    store_sixteen(copy.chunks[j / 4] + first_key_of_warp(), j % 4, grad_scores[j]);
  }
  fence_async_proxy();
}

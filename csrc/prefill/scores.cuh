// From a block's q.k products to its weights. A thread holds two rows, and a quarter of each one's keys.
#pragma once
#include "common/softmax.cuh"
#include "prefill/shared.cuh"

constexpr int SCORES = BLOCK_KEYS / 2;
using Scores = float[SCORES];
using Weights = u32[BLOCK_KEYS / 16][4];
using Output = float[V_DIM / 2];

INLINE constexpr int row_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int lane_column() { return lane_id() % 4 * 2; }

// This thread's row `r` of the tile. The first warpgroup only loads.
struct Row {
  int index, token, head;

  INLINE Row(const Params& params, int r) {
    index = (threadIdx.x - 128) / 32 * 16 + lane_id() / 4 + 8 * r;
    token = params.schedule.pack.divide(index), head = index - token * params.schedule.pack.value;
  }
};

// The positive factor that is still to be applied after `shape_scores`. The exponential takes it for free.
INLINE float pending_scale(const Layout& layout) { return GENERAL_BIAS ? 1 : SOFTCAP ? layout.cap : layout.scale; }

struct Alibi {
  float slope[2];  // before the pending scale
  int position[2];

  INLINE void begin_tile(const Params& params, const Tile& tile) {
    UNROLL for (int r = 0; r < 2; ++r) {
      Row row(params, r);
      slope[r] = slope_of(params.problem, tile.rows.seq, tile.rows.head + row.head);
      if (CAUSAL_BIAS) slope[r] = __fdividef(slope[r], pending_scale(params.problem.layout));
      position[r] = tile.keys.position + row.token - lane_column();
    }
  }
};

// Afterwards a score is (s + offset) * pending scale. The offset is the part of the bias that a thread's keys range.
INLINE void shape_scores(Scores& s, float (&offset)[2], const Layout& layout, const Alibi& alibi, int first_key) {
  if constexpr (SOFTCAP) {
    UNROLL for (int i = 0; i < SCORES; ++i) s[i] = tanh_fast(s[i] * layout.scale);
  }
  float distance[2] = {float(alibi.position[0] - first_key), float(alibi.position[1] - first_key)};
  UNROLL for (int r = 0; r < 2; ++r) offset[r] = CAUSAL_BIAS ? -alibi.slope[r] * distance[r] : 0;
  if constexpr (CAUSAL_BIAS) {  // no visible key lies ahead, so the bias is linear in the key
    UNROLL for (int i = 0; i < SCORES; ++i) s[i] = fmaf(alibi.slope[row_of(i)], column_of(i), s[i]);
  } else if constexpr (GENERAL_BIAS) {
    float scale = SOFTCAP ? layout.cap : layout.scale;
    UNROLL for (int i = 0; i < SCORES; ++i)
      s[i] = fmaf(-alibi.slope[row_of(i)], fabsf(distance[row_of(i)] - column_of(i)), s[i] * scale);
  }
}

INLINE void mask_scores(Scores& s, const Params& params, const Tile& tile, int first_key) {
  Range seen[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    Range keys = tile.keys.seen_by(Row(params, r).token);
    seen[r] = {keys.first - first_key - lane_column(), max(keys.end, 0) - first_key - lane_column()};
  }
  UNROLL for (int i = 0; i < SCORES; ++i) s[i] = column_of(i) < seen[row_of(i)].end ? s[i] : MINUS_INFINITY;
  if (first_key >= tile.clear.first) return;
  UNROLL for (int i = 0; i < SCORES; ++i) s[i] = column_of(i) >= seen[row_of(i)].first ? s[i] : MINUS_INFINITY;
}

// The loop is bound by its count of instructions, so only a tile's first block looks for the maximum. Later blocks
// use the row_max that they find, and are weighed again with a new one only if their weights come out too large.
struct Softmax {
  float row_max[2];  // before the pending scale
  float sum[2];  // of this thread's keys

  static constexpr float MOST_WEIGHT = ELEMENT == Dtype::float16 ? 0x1p15f : 0x1p30f;
  // Past this, rounding `row_max * scale` would show in the weights, so the row_max is subtracted before scaling.
  static constexpr float HUGE_MAX = 1024;

  INLINE bool is_huge(int r, float scale) const { return fabsf(row_max[r] * scale) > HUGE_MAX; }

  static INLINE float row_maximum(const Scores& s, int r, float offset) {
    float chains[4];
    UNROLL for (int j = 0; j < SCORES / 2; ++j) {
      float score = s[j / 2 * 4 + 2 * r + j % 2];
      chains[j % 4] = j < 4 ? score : fmaxf(chains[j % 4], score);
    }
    return max_over_lanes<1, 4>(fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])) + offset);
  }

  static INLINE void exponentiate(const Scores& s, float scale, const float (&shift)[2], Weights& weights, float (&total)[2]) {
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      int r = row_of(i);
      float low = exp2_fast(fmaf(s[i], scale, -shift[r])), high = exp2_fast(fmaf(s[i + 1], scale, -shift[r]));
      weights[i / 8][i / 2 % 4] = pack_pair<ELEMENT>(low, high);
      total[r] = i < 4 ? low + high : total[r] + (low + high);
    }
  }

  // For row_maxima that are known to be high enough.
  INLINE void exponentiate_below_max(Scores& s, const float (&offset)[2], float scale, Weights& weights, float (&total)[2]) {
    float shift[2];
    UNROLL for (int r = 0; r < 2; ++r) shift[r] = is_huge(r, scale) ? 0 : (row_max[r] - offset[r]) * scale;
    if (__any_sync(ALL_LANES, is_huge(0, scale) | is_huge(1, scale))) {
      UNROLL for (int i = 0; i < SCORES; ++i)
        if (is_huge(row_of(i), scale)) s[i] = (CAUSAL_BIAS ? s[i] + offset[row_of(i)] : s[i]) - row_max[row_of(i)];
    }
    exponentiate(s, scale, shift, weights, total);
  }

  INLINE void find_row_max(const Scores& s, const float (&offset)[2]) {
    UNROLL for (int r = 0; r < 2; ++r) row_max[r] = fmaxf(row_maximum(s, r, offset[r]), LOWEST);
  }

  INLINE void add_block(Scores& s, const float (&offset)[2], float scale, Weights& weights, Output& o) {
    float total[2];
    exponentiate(s, scale, {(row_max[0] - offset[0]) * scale, (row_max[1] - offset[1]) * scale}, weights, total);
    bool doubt[2] = {total[0] > MOST_WEIGHT || is_huge(0, scale), total[1] > MOST_WEIGHT || is_huge(1, scale)};
    if (__builtin_expect(__any_sync(ALL_LANES, doubt[0] | doubt[1]), false)) {
      float rescale[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        // Rows that were in no doubt keep their row_max, so that no row's bits depend on another's.
        bool moves = __ballot_sync(ALL_LANES, doubt[r]) >> (lane_id() & ~3) & 15;
        float highest = row_maximum(s, r, offset[r]), new_max = moves ? fmaxf(row_max[r], highest) : row_max[r];
        rescale[r] = exp2_fast((row_max[r] - new_max) * scale);
        sum[r] *= rescale[r], row_max[r] = new_max;
      }
      UNROLL for (int i = 0; i < V_DIM / 2; ++i) o[i] *= rescale[row_of(i)];
      exponentiate_below_max(s, offset, scale, weights, total);
    }
    sum[0] += total[0], sum[1] += total[1];
  }
};

// From a block's q.k products to its weights. A thread holds two rows, and a quarter of each one's keys.
#pragma once
#include "common/dropout.cuh"
#include "common/softmax.cuh"
#include "prefill/shared.cuh"
#include "ptx/wgmma.cuh"

constexpr int SCORES = BLOCK_KEYS / 2;
using Scores = float[SCORES];
using Weights = u32[BLOCK_KEYS / 16][4];
using Output = float[V_COLUMNS / 2];

INLINE constexpr int row_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int lane_column() { return lane_id() % 4 * 2; }

INLINE u32 consumer_warp() { return (threadIdx.x - PRODUCER_THREADS) / 32; }

// This thread's row `r` of the tile.
INLINE Row row_of_thread(const Tile& tile, int r) {
  return Row(tile.rows, tile.pack, consumer_warp() * 16 + lane_id() / 4 + 8 * r);
}

INLINE bool row_of_warp_exists(const Tile& tile) {
  return uniform(consumer_warp() * 16 < tile.rows.tokens * tile.pack.value);
}

// Afterwards a score is (s + offset) * pending scale.
INLINE void modify_scores(Scores& s, float (&offset)[2], const ScoreModLayout& layout,
                          const ScoreMod<Config> (&mods)[2], int first_key) {
  UNROLL for (int r = 0; r < 2; ++r)
    offset[r] = mods[r].offset(first_key + lane_column());
  UNROLL for (int i = 0; i < SCORES; ++i)
    s[i] = mods[row_of(i)].folded(layout, s[i], first_key + lane_column(), column_of(i));
}

// A bit for each of the thread's keys in a row, set for those below `end`, which counts from the first of them.
INLINE u32 keys_below(int end) {
  u32 column = clamp(end, 0, BLOCK_KEYS);
  return __funnelshift_lc(~0u, 0, column / 8 * 2 + min(column % 8, 2));
}

// Testing bits takes half the instructions that comparing each key would.
INLINE void mask_scores(Scores& s, const Problem& p, const Tile& tile, int first_key) {
  RowMask<Config> masks[2];
  u32 seen[2];
  int lane_key = first_key + lane_column();
  UNROLL for (int r = 0; r < 2; ++r) {
    masks[r].read<1, 4>(p, tile.rows.seq, tile.sequence, row_of_thread(tile, r));
    seen[r] = keys_below(max(masks[r].seen.end, 0) - lane_key) & ~keys_below(masks[r].seen.first - lane_key);
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    UNROLL for (int j = 0; j < SCORES / 2; ++j)
      if (!(seen[r] & 1u << j)) s[j / 2 * 4 + 2 * r + j % 2] = MINUS_INFINITY;
  }
  if (!has_draft<Config>(tile.sequence)) return;
  u32 bits[2][ceil_div(BLOCK_KEYS, 32)];
  UNROLL for (int i = 0; i < 2 * ceil_div(BLOCK_KEYS, 32); ++i)
    bits[i % 2][i / 2] = masks[i % 2].draft_bits_from(lane_key + i / 2 * 32 - tile.sequence.keys.position);
  UNROLL for (int i = 0; i < SCORES; ++i)
    s[i] = bits[row_of(i)][column_of(i) / 32] >> column_of(i) % 32 & 1 ? s[i] : MINUS_INFINITY;
}

// It acts on the packed weights, after they have been summed.
struct TileDropout {
  Dropout dropout;
  u32 row_hashes[2];

  INLINE void begin_tile(const Problem& p, const Tile& tile) {
    dropout.begin_sequence(p, tile.rows.seq);
    UNROLL for (int r = 0; r < 2; ++r) {
      Row row = row_of_thread(tile, r);
      row_hashes[r] = dropout.row_hash(row.head, row.token - tile.sequence.queries.first);
    }
  }

  // The eight lanes that have the same keys share their hashing.
  INLINE void apply(const Problem& p, Weights& weights, int first_key) const {
    u32 hashes[2];
    UNROLL for (int j = 0; j < BLOCK_KEYS / 8; ++j) {
      UNROLL for (int c = 0; c < 2; ++c) {
        if (j % 8 == 0) hashes[c] = dropout.column_hash(first_key + 8 * j + 2 * lane_id() + c);
        u32 column_hash = __shfl_sync(ALL_LANES, hashes[c], j % 8 * 4 + lane_id() % 4);
        UNROLL for (int r = 0; r < 2; ++r)
          if (!Dropout::keeps(p, row_hashes[r], column_hash)) weights[j / 2][j % 2 * 2 + r] &= c ? 0xffff : 0xffff0000;
      }
    }
  }
};

// The loop is bound by its count of instructions, so only a tile's first block looks for the row max. Later blocks use
// the one that they find, and are exponentiated again with a new one only if their weights come out too large.
struct OnlineSoftmax {
  float row_max[2];  // before the pending scale
  float sum[2];      // of this thread's keys
  float scale[2];    // the pending one

  static constexpr int WEIGHT_SHIFT = Config::WEIGHT_SHIFT;
  static constexpr float MOST_WEIGHT = OPERAND == Dtype::float16 ? 60000 : 1;  // of a thread's keys in a block
  // Past this, rounding `row_max * scale` would show in the weights, so the row max is subtracted before scaling.
  static constexpr float HUGE_MAX = 1024;

  INLINE bool is_huge(int r) const { return fabsf(row_max[r] * scale[r]) > HUGE_MAX; }
  INLINE float shift(int r, const float (&offset)[2]) const {
    return fmaf(offset[r] - row_max[r], scale[r], WEIGHT_SHIFT);
  }

  static INLINE float block_max(const Scores& s, int r, float offset) {
    float chains[4];
    UNROLL for (int j = 0; j < SCORES / 2; ++j) {
      float score = s[j / 2 * 4 + 2 * r + j % 2];
      chains[j % 4] = j < 4 ? score : fmaxf(chains[j % 4], score);
    }
    return max_over_lanes<1, 4>(fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])) + offset);
  }

  INLINE float weight(const Scores& s, int i, const float (&shifts)[2]) const {
    return exp2_fast(fmaf(s[i], scale[row_of(i)], shifts[row_of(i)]));
  }

  // `weight_of(i)` gives each. `between(n)` is called after each 16 keys, for other work to go between the
  // exponentials.
  static INLINE void pack_and_sum(auto weight_of, Weights& weights, float (&total)[2], auto between) {
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      int r = row_of(i);
      float low = weight_of(i), high = weight_of(i + 1);
      weights[i / 8][i / 2 % 4] = pack_pair<OPERAND>(low, high);
      total[r] = i < 4 ? low + high : total[r] + (low + high);
      if (i % 8 == 6) between(i / 8);
    }
  }

  // For a row max that is known to be high enough.
  INLINE void exponentiate_below_max(Scores& s, const float (&offset)[2], Weights& weights, float (&total)[2],
                                     auto between) const {
    if (__any_sync(ALL_LANES, is_huge(0) | is_huge(1))) {
      UNROLL for (int i = 0; i < SCORES; ++i)
        if (int r = row_of(i); is_huge(r)) s[i] = (ScoreMod<Config>::HAS_OFFSET ? s[i] + offset[r] : s[i]) - row_max[r];
    }
    const float shifts[] = {is_huge(0) ? WEIGHT_SHIFT : shift(0, offset), is_huge(1) ? WEIGHT_SHIFT : shift(1, offset)};
    pack_and_sum([&](int i) { return weight(s, i, shifts); }, weights, total, between);
  }

  INLINE void find_row_max(const Scores& s, const float (&offset)[2]) {
    UNROLL for (int r = 0; r < 2; ++r)
      row_max[r] = fmaxf(block_max(s, r, offset[r]), LOWEST);
  }

  // `wait_for_output` frees `weights` and `o`. As many weights as there are registers for are found before that.
  INLINE void add_block(Scores& s, const float (&offset)[2], Weights& weights, Output& o, auto wait_for_output) {
    constexpr int EARLY = Config::EARLY_WEIGHTS < SCORES ? Config::EARLY_WEIGHTS : SCORES;
    const float shifts[] = {shift(0, offset), shift(1, offset)};
    float early[EARLY + !EARLY], total[2];
    UNROLL for (int i = 0; i < EARLY; ++i)
      early[i] = weight(s, i, shifts);
    if constexpr (EARLY) pin(early);
    wait_for_output();
    pack_and_sum([&](int i) { return i < EARLY ? early[i] : weight(s, i, shifts); }, weights, total, [](int) {});
    bool doubt[2] = {bool(total[0] > MOST_WEIGHT | is_huge(0)), bool(total[1] > MOST_WEIGHT | is_huge(1))};
    if (__builtin_expect(__any_sync(ALL_LANES, doubt[0] | doubt[1]), false)) {
      float rescale[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        // Rows that were in no doubt keep their row max, so that no row's bits depend on another's.
        bool moves = __ballot_sync(ALL_LANES, doubt[r]) >> (lane_id() & ~3) & 15;
        float highest = block_max(s, r, offset[r]), new_max = moves ? fmaxf(row_max[r], highest) : row_max[r];
        rescale[r] = exp2_fast((row_max[r] - new_max) * scale[r]);
        sum[r] *= rescale[r], row_max[r] = new_max;
      }
      UNROLL for (int i = 0; i < V_COLUMNS / 2; ++i)
        o[i] *= rescale[row_of(i)];
      exponentiate_below_max(s, offset, weights, total, [](int) {});
    }
    sum[0] += total[0], sum[1] += total[1];
  }
};

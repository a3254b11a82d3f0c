// One warp's attention over its blocks of a split. The products are transposed, scores = K Q^T and output = V^T P^T,
// so that the few query rows take the narrow side of the matrix instruction: 8 of them, not 16.
// A lane holds two rows of each 8, and for them keys (or output columns) l / 4 and l / 4 + 8 of each 16.
#pragma once
#include "common/fp8.cuh"
#include "common/mask.cuh"
#include "common/softmax.cuh"
#include "decode/block.cuh"
#include "decode/schedule.cuh"

constexpr int OCTETS = Config::ROWS / 8;

// `row_max` follows the maximum only when that is more than MAX_SLACK above it, so most blocks need no rescale and no
// exchange between lanes. Weights stay below 2^(MAX_SLACK + WEIGHT_SHIFT).
constexpr int MAX_SLACK = 4, WEIGHT_SHIFT = Config::WEIGHT_SHIFT;
static_assert(MAX_SLACK + WEIGHT_SHIFT < 16, "float16 must hold a weight");

INLINE int row_of_lane(int octet, int r) { return 8 * octet + lane_id() % 4 * 2 + r; }

struct Attention {
  u32 q[OCTETS][DIM / 16][2];
  float o[OCTETS][V_DIM / 16][4];
  float row_max[OCTETS][2], sum[OCTETS][2];  // `sum` is of this lane's keys
  RowMask<Config> masks[OCTETS][2];
  ScoreMod<Config> mods[OCTETS][2];
  Range reach;  // keys that some row sees
  int first_draft_key;
  float v_scale;

  // Returns the factor that undoes the scaling.
  static INLINE float to_float16(u32 (&row)[DIM / 16][2]) {
    QueryScale<ELEMENT> scale;
    UNROLL for (int i = 0; i < DIM / 8; ++i)
      scale.measure(row[i / 2][i % 2]);
    scale.choose();
    UNROLL for (int i = 0; i < DIM / 8; ++i)
      row[i / 2][i % 2] = scale.to_float16(row[i / 2][i % 2]);
    return scale.down;
  }

  INLINE void load_queries(const DecodeParams& params, const TileRows& rows, int octet) {
    Row row(rows, params.schedule.pack, 8 * octet + lane_id() / 4);
    const u16* from = params.problem.tensors.q + params.problem.layout.q(rows.seq, row.token, row.head);
    UNROLL for (int i = 0; i < DIM / 16; ++i) {
      uint2 pairs = {};  // in the order that `read_by_key` gives the keys' columns
      const u32* words = reinterpret_cast<const u32*>(from + 16 * i);
      if (row.exists && FP8) pairs = reinterpret_cast<const uint2*>(words)[lane_id() % 4];
      if (row.exists && !FP8) pairs = {words[lane_id() % 4], words[lane_id() % 4 + 4]};
      q[octet][i][0] = pairs.x, q[octet][i][1] = pairs.y;
    }
  }

  INLINE void begin_split(const DecodeParams& params, const Sequence& sequence, const TileRows& rows, int kv_head) {
    const Problem& p = params.problem;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet)
      load_queries(params, rows, octet);
    float k_scale = FP8 ? k_scale_of(p, kv_head) : 1;
    v_scale = FP8 ? v_scale_of(p, kv_head) : 1;
    reach = {FAR, 0}, first_draft_key = sequence.keys.position;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float undo = OPERAND != ELEMENT ? to_float16(q[octet]) : 1;
      UNROLL for (int r = 0; r < 2; ++r) {
        Row row(rows, params.schedule.pack, row_of_lane(octet, r));
        RowMask<Config>& mask = masks[octet][r];
        mask.read<4, 32>(p, rows.seq, sequence, row);
        if (!row.exists) mask.seen = {FAR, 0};
        reach = {min(reach.first, mask.seen.first), max(reach.end, mask.seen.end)};
        float fp8_scale = OPERAND != ELEMENT ? k_scale * __shfl_sync(ALL_LANES, undo, 4 * row_of_lane(0, r)) : k_scale;
        begin_scores(mods[octet][r], p, rows, sequence, row, fp8_scale);
        row_max[octet][r] = LOWEST, sum[octet][r] = 0;
      }
      UNROLL for (int i = 0; i < V_DIM / 4; ++i)
        o[octet][i / 4][i % 4] = 0;
    }
    reach = {__reduce_min_sync(ALL_LANES, reach.first), __reduce_max_sync(ALL_LANES, reach.end)};
  }

  INLINE void rescale(int octet, const float (&scores)[4]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float highest = max_over_lanes<4, 32>(fmaxf(scores[r], scores[r + 2])), old_max = row_max[octet][r];
      row_max[octet][r] = highest - old_max > MAX_SLACK ? highest : old_max;
      float rescale = exp2_fast(old_max - row_max[octet][r]);
      sum[octet][r] *= rescale;
      UNROLL for (int i = 0; i < V_DIM / 8; ++i)
        o[octet][i / 2][i % 2 * 2 + r] *= rescale;
    }
  }

  INLINE void add_block(const ScoreModLayout& layout, KeyValueBlock& block, int first_key) {
    if (first_key >= reach.end || first_key + BLOCK_KEYS <= reach.first) return;
    if (first_key < reach.first) {  // these may be NaN, which a weight of zero would not hide
      block.v.zero_first_keys(reach.first - first_key);
      __syncwarp();
    }
    float products[OCTETS][2][4] = {};  // two chains, to halve the wait
    block.k.read_by_key([&](int i, const u32(&keys)[4]) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet)
        mma<OPERAND>(products[octet][i % 2], keys, q[octet][i]);
    });

    u32 weights[OCTETS][2];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float s[4];
      bool rises = false;
      UNROLL for (int i = 0; i < 4; ++i) {
        int key = first_key + key_of_row(lane_id() / 4 + i / 2 * 8);
        float product = products[octet][0][i] + products[octet][1][i];
        float score = mods[octet][i % 2].score<false>(layout, product, key, 0);
        s[i] = masks[octet][i % 2].sees(key, first_draft_key) ? score : MINUS_INFINITY;
        rises |= s[i] - row_max[octet][i % 2] > MAX_SLACK;
      }
      if (__any_sync(ALL_LANES, rises)) rescale(octet, s);
      UNROLL for (int i = 0; i < 4; ++i)
        sum[octet][i % 2] += s[i] = exp2_fast(s[i] - row_max[octet][i % 2] + WEIGHT_SHIFT);
      UNROLL for (int i = 0; i < 2; ++i)
        weights[octet][i] = transpose_matrix(pack_pair<OPERAND>(s[2 * i], s[2 * i + 1]));
    }

    block.v.read_by_column([&](int i, const u32(&values)[4]) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet)
        mma<OPERAND>(o[octet][i], values, weights[octet]);
    });
  }
};

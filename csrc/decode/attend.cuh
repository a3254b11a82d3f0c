// One warp's attention over its blocks of a split. The products are transposed, scores = K Q^T and output = V^T P^T,
// so that the few query rows take the narrow side of the matrix instruction: 8 of them, not 16.
// A lane holds two rows of each 8, and for them keys (or output columns) l / 4 and l / 4 + 8 of each 16.
#pragma once
#include "common/softmax.cuh"
#include "decode/block.cuh"
#include "decode/schedule.cuh"

constexpr int OCTETS = ROWS / 8;

// `row_max` follows the maximum only when that is more than this far above it. Weights stay below 2^8, which float16
// holds, and most blocks then need no rescaling and no exchange between lanes.
constexpr float MAX_SLACK = 8;

INLINE int row_of_lane(int octet, int r) { return 8 * octet + lane_id() % 4 * 2 + r; }

// What decides one row's scores.
struct RowView {
  Range seen;
  u64 draft_bits;  // for the keys from the sequence's first query on
  float scale, slope;
  int position;

  INLINE void read(const Problem& p, const Sequence& sequence, int seq, const Row& row) {
    int i = row.token - sequence.queries.first;
    seen = row.exists ? sequence.keys.seen_by(i) : Range{FAR, 0};
    position = sequence.keys.position + i, draft_bits = ~0ull;
    if (ALIBI) slope = row.exists ? slope_of(p, seq, row.head) : 0;
    if (!DRAFT || !sequence.draft) return;
    draft_bits = 0;  // the 8 lanes that hold this row each read every eighth entry
    for (int n = lane_id() / 4; row.exists && n < sequence.queries.size(); n += 8)
      draft_bits |= u64(p.tensors.draft_mask[p.layout.draft_mask(seq, row.token, n)]) << n;
    UNROLL for (int bit = 4; bit < 32; bit *= 2) draft_bits |= __shfl_xor_sync(ALL_LANES, draft_bits, bit);
    const Visibility& keys = sequence.keys;
    int behind = min(keys.window.first + __popcll(draft_bits) - 1, keys.position);
    if (row.exists) seen = {max(keys.live.first, behind), keys.live.end};
  }

  INLINE float score(float product, int key, int first_draft_key, float cap) const {
    float score = product * scale;
    if (SOFTCAP) score = tanhf(score) * cap;
    if (ALIBI) score = fmaf(-slope, fabsf(float(position - key)), score);
    bool visible = key >= seen.first && key < seen.end;
    if (u32 entry = key - first_draft_key; DRAFT && entry < 64) visible &= draft_bits >> entry & 1;
    return visible ? score : MINUS_INFINITY;
  }
};

struct Attention {
  u32 q[OCTETS][DIM / 16][2];
  float o[OCTETS][V_DIM / 16][4];
  float row_max[OCTETS][2], sum[OCTETS][2];  // `sum` is of this lane's keys
  RowView views[OCTETS][2];
  Range reach;  // keys that some row sees
  int first_draft_key;
  float v_scale;

  // Against fp8 keys, bfloat16 queries become float16. Scaling a row to a maximum near 2^14 first makes that exact for
  // all elements that can matter. Returns the factor that undoes the scaling.
  static INLINE float to_float16(u32 (&row)[DIM / 16][2]) {
    u32 largest = 0;
    UNROLL for (int i = 0; i < DIM / 8; ++i)
      largest = max(largest, max(row[i / 2][i % 2] << 17, row[i / 2][i % 2] << 1));
    UNROLL for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
    int exponent = clamp<int>(largest >> 24, 32, 254) - 127 - 14;
    float up = __int_as_float((127 - exponent) << 23);
    UNROLL for (int i = 0; i < DIM / 8; ++i) {
      u32& pair = row[i / 2][i % 2];
      pair = pack_pair<Dtype::float16>(widen<ELEMENT>(pair) * up, widen<ELEMENT>(pair >> 16) * up);
    }
    return __int_as_float((127 + exponent) << 23);
  }

  INLINE void load_queries(const Params& params, const TileRows& rows, int octet) {
    Row row(params.schedule, rows, 8 * octet + lane_id() / 4);
    const u16* from = params.problem.tensors.q + params.problem.layout.q(rows.seq, row.token, row.head);
    UNROLL for (int i = 0; i < DIM / 16; ++i) {
      uint2 pairs = {};  // in the order that `read_by_key` gives the keys' columns
      const u32* words = reinterpret_cast<const u32*>(from + 16 * i);
      if (row.exists && FP8) pairs = reinterpret_cast<const uint2*>(words)[lane_id() % 4];
      if (row.exists && !FP8) pairs = {words[lane_id() % 4], words[lane_id() % 4 + 4]};
      q[octet][i][0] = pairs.x, q[octet][i][1] = pairs.y;
    }
  }

  INLINE void begin_split(const Params& params, const Sequence& sequence, const TileRows& rows, int kv_head) {
    const Problem& p = params.problem;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) load_queries(params, rows, octet);
    auto fp8_scale = [&](const float* scales, i64 stride) { return FP8 && scales ? scales[kv_head * stride] : 1; };
    float scale = p.layout.scale * fp8_scale(p.tensors.k_scale, p.layout.k_scale_stride);
    v_scale = fp8_scale(p.tensors.v_scale, p.layout.v_scale_stride);
    reach = {FAR, 0}, first_draft_key = sequence.keys.position;
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float undo = OPERAND != ELEMENT ? to_float16(q[octet]) : 1;
      UNROLL for (int r = 0; r < 2; ++r) {
        RowView& view = views[octet][r];
        view.read(p, sequence, rows.seq, Row(params.schedule, rows, row_of_lane(octet, r)));
        view.scale = OPERAND != ELEMENT ? scale * __shfl_sync(ALL_LANES, undo, 4 * row_of_lane(0, r)) : scale;
        reach = {min(reach.first, view.seen.first), max(reach.end, view.seen.end)};
        row_max[octet][r] = LOWEST, sum[octet][r] = 0;
      }
      UNROLL for (int i = 0; i < V_DIM / 4; ++i) o[octet][i / 4][i % 4] = 0;
    }
    reach = {__reduce_min_sync(ALL_LANES, reach.first), __reduce_max_sync(ALL_LANES, reach.end)};
  }

  INLINE void rescale(int octet, const float (&scores)[4]) {
    UNROLL for (int r = 0; r < 2; ++r) {
      float highest = max_over_lanes<4, 32>(fmaxf(scores[r], scores[r + 2])), old_max = row_max[octet][r];
      row_max[octet][r] = highest - old_max > MAX_SLACK ? highest : old_max;
      float rescale = exp2_fast(old_max - row_max[octet][r]);
      sum[octet][r] *= rescale;
      UNROLL for (int i = 0; i < V_DIM / 8; ++i) o[octet][i / 2][i % 2 * 2 + r] *= rescale;
    }
  }

  INLINE void add_block(const Layout& layout, Block& block, int first_key) {
    if (first_key >= reach.end || first_key + BLOCK_KEYS <= reach.first) return;
    if (first_key < reach.first) {  // these may be NaN, which a weight of zero would not hide
      block.v.zero_first_keys(reach.first - first_key);
      __syncwarp();
    }
    float products[OCTETS][2][4] = {};  // two chains, to halve the wait
    block.k.read_by_key([&](int i, const u32(&keys)[4]) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) mma<OPERAND>(products[octet][i % 2], keys, q[octet][i]);
    });

    u32 weights[OCTETS][2];
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      float s[4];
      bool rises = false;
      UNROLL for (int i = 0; i < 4; ++i) {
        int key = first_key + key_of_row(lane_id() / 4 + i / 2 * 8);
        float product = products[octet][0][i] + products[octet][1][i];
        s[i] = views[octet][i % 2].score(product, key, first_draft_key, layout.cap);
        rises |= s[i] - row_max[octet][i % 2] > MAX_SLACK;
      }
      if (__any_sync(ALL_LANES, rises)) rescale(octet, s);
      UNROLL for (int i = 0; i < 4; ++i) sum[octet][i % 2] += s[i] = exp2_fast(s[i] - row_max[octet][i % 2]);
      UNROLL for (int i = 0; i < 2; ++i)
        weights[octet][i] = transpose_matrix(pack_pair<OPERAND>(s[2 * i], s[2 * i + 1]));
    }

    block.v.read_by_column([&](int i, const u32(&values)[4]) {
      UNROLL for (int octet = 0; octet < OCTETS; ++octet) mma<OPERAND>(o[octet][i], values, weights[octet]);
    });
  }
};

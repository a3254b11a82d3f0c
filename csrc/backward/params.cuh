// The backward kernels' config and parameters, as attn_ops/_backends/cuda/kernels/backward.py sets them.
#pragma once
#include "common/block_states.cuh"
#include "common/mask.cuh"
#include "ptx/copy.cuh"
#include "ptx/vector.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT;
constexpr int DIM = Config::DIM, V_DIM = Config::V_DIM, BLOCK_KEYS = Config::BLOCK_KEYS, TILE_ROWS = Config::TILE_ROWS;
constexpr int STAGES = Config::STAGES, WRITERS = 2, CONSUMER_WARPS = 8, THREADS = 384;
constexpr int ROW_THREADS = 256;                   // of the kernels before and after the main one
constexpr bool WIDE = BLOCK_KEYS == 64;            // heads so wide that a warpgroup holds only one of dk and dv
constexpr int SUM_WIDTH = ceil_div(DIM, 32) * 32;  // of a row of `dq_sums`

constexpr Dtype MASK = Config::MASK_DTYPE;
constexpr bool ADDITIVE = MASK != Dtype::boolean, SPARSE = Config::ATTN_MASK || Config::KEY_RANGES;

// An additive mask below this leaves nothing of a score in float32. If a row has no higher entry, its highest tie.
constexpr float ABSORBING = -0x1p27f;

// A row is a token of one head. Tokens count through the whole batch here, whether it is dense or packed.
struct BackwardTensors {
  const u16* grad_out;
  const float* grad_lse;  // may be null
  u16 *dq, *dk, *dv;
  float2* statistics;  // [heads, tokens]: the scores' shift, which is infinity for a row that sees no key; and delta
  float* dq_sums;      // [heads, tokens, SUM_WIDTH], in the order of `sum_column`
  float* partials;     // [splits, dk's elements + dv's], if there are several splits
  int* counters;       // the next ticket; then for each tile and head, how far its additions to dq_sums have come
  RangeBounds* range_bounds;  // of each tile, under `key_ranges`
  float* shares;              // [heads, tokens], under an additive mask: 1 over the number of keys that tie, or else 1
};

struct BackwardLayout {
  RowStrides grad_out;
  i64 dk_elements, dv_elements;
  BlockStates states;
  Divisor heads, group_size, max_q_len;
  Divisor band;  // blocks of a chain that run together
  Range sequences;
  int tokens, counters;
  int splits;        // among which a block's iterations are dealt
  int causal;        // whether later blocks have fewer queries
  int spacing;       // tickets from a block to the next of its chain, times its iterations
  int pool_spacing;  // the same, where chains of several sequences take turns
  float scale;
};

struct BackwardParams {
  TensorMap q, k, v, grad_out;
  Problem problem;
  BackwardTensors tensors;
  BackwardLayout layout;
};

// Runs of 8 sums are swizzled by the token, which spares shared memory bank conflicts on their way out.
INLINE u32 sum_column(u32 token, u32 column) { return column ^ token % 4 * 8; }

// An entry in a row of `attn_mask`, as what it adds to a score.
INLINE float load_bias(const char* row, int key) {
  auto entry = reinterpret_cast<const Vector<MASK, 1>*>(row)[key];
  if constexpr (ADDITIVE) return entry.get(0);
  else return entry.bits[0] ? 0 : MINUS_INFINITY;
}

// A number for each tile of the batch. With bad offsets, sequences may share one.
INLINE u32 tile_slot(u32 first_token, int seq, int tile) { return first_token / TILE_ROWS + seq + tile; }

// The queries that see any of `keys`, which are live.
INLINE Range queries_seeing(const Sequence& sequence, Range keys) {
  const Range& window = sequence.keys.window;
  Range queries = {max(keys.first - window.end + 1, 0), min(keys.end - window.first, sequence.queries.size())};
  return keys.first < keys.end && queries.first < queries.end ? queries : Range{0, 0};
}

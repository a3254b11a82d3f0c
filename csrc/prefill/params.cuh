// The prefill kernel's config and parameters, as attn_ops/_backends/cuda/kernels/prefill.py sets them.
#pragma once
#include "common/block_states.cuh"
#include "common/early_keys.cuh"
#include "common/stream_k.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT, STORED = Config::STORED;  // of q and out, and of the caches
// Rows are padded with zeros, up to what the products take.
constexpr int DIM = ceil_div(Config::DIM, 16) * 16, V_DIM = Config::V_DIM, BLOCK_KEYS = Config::BLOCK_KEYS,
              COPY_KEYS = Config::COPY_KEYS;
constexpr int WARPGROUPS = Config::WARPGROUPS, STAGES = Config::STAGES, Q_STAGES = Config::Q_STAGES;
constexpr bool FP8 = Config::FP8, GATHER = Config::GATHER, INTERLEAVED = Config::INTERLEAVED;
constexpr int V_COLUMNS = V_DIM < 48 ? 48 : ceil_div(V_DIM, 16) * 16;
constexpr bool MASKED = Config::ATTN_MASK;  // by `attn_mask`
constexpr bool ADDITIVE = MASKED && Config::MASK_DTYPE != Dtype::boolean;
constexpr bool WIDENS = FP8 && !GATHER;  // a warpgroup stands between TMA and the consumers

constexpr int TILE_ROWS = 64 * WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int PRODUCER_THREADS = WIDENS ? 256 : 128, THREADS = PRODUCER_THREADS + 128 * WARPGROUPS;
constexpr Dtype OPERAND = FP8 ? Dtype::float16 : ELEMENT;  // what the matrix instructions multiply

// A way to cut a sequence's rows into tiles: along its tokens, and into sets of `pack` heads of one GQA group.
struct Tiling {
  Divisor pack;
  Divisor tile_tokens;  // TILE_ROWS / pack
  Divisor head_tiles;   // GQA group size / pack
  Divisor head_sets;    // kv_heads * head_tiles
};

// CTAs that take adjacent tiles over the same stretch of the line, and so read the same keys, or the same DRAM pages,
// at the same time.
struct Gangs {
  StreamK stream_k;  // a range to a gang
  int scatter;
  int bits;  // log 2 of the CTAs in one

  // Neighbouring SMs share a path to L2, which they would saturate if they all had stretches that are bound by memory.
  // So neighbouring gangs take ranges `scatter` apart.
  INLINE int place_of(int cta) const {
    int gang = cta >> bits, far = gang * scatter, range = far - stream_k.ranges.divide(far) * stream_k.ranges.value;
    return gang < stream_k.ranges.value ? cta + ((range - gang) << bits) : cta;
  }
};

// The line counts keys in fours, times a weight.
struct Costs {
  int weights[3];   // for a tile that keeps 1, 2 or 3 warpgroups busy
  int openings[3];  // likewise: of opening and storing one
  int margins[3];   // likewise: a shorter split would save less than it costs
  int splitting;    // of storing partial results and combining them
  int from_dram;    // the weight where tiles share keys, but neither a gang nor L2 holds them together
  int empty;        // of passing over a sequence with no queries
  int min_range;
};

enum class Order { stream_k, fixed, counter };  // the last two keep tiles whole

struct PrefillSchedule {
  Tiling tilings[2];  // for up to `short_q_len` queries, and for more
  int short_q_len;
  int k_page_octets, v_page_octets;  // the page strides in runs of 8 keys, if INTERLEAVED
  int keys_in_l2;                    // how many keys and values of one head should be in use at once
  Order order;
  int may_be_padded;  // if the one sequence does not fill q, the order is stream-K after all
  int stagger;        // where no CTA has a second tile: the clocks that one waits for each block that it is shorter
  Gangs gangs[2];     // the device takes the faster of the first `gang_choices`
  int gang_choices;
  Costs costs;
  BlockStates states;  // if MASKED
  EarlyKeys early_keys;

  INLINE int tiling_of(Range queries) const { return queries.size() > short_q_len; }
};

// The decode kernel's config and parameters, as attn_ops/_backends/cuda/kernels/decode.py sets them.
#pragma once
#include "common/early_keys.cuh"
#include "common/stream_k.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT, STORED = Config::STORED;  // of q and out, and of the caches
constexpr int DIM = Config::DIM, V_DIM = Config::V_DIM, STAGES = Config::STAGES, TEAM_WARPS = Config::TEAM_WARPS;
constexpr bool FP8 = Config::FP8, INVARIANT = Config::INVARIANT, WHOLE_BLOCKS = Config::WHOLE_BLOCKS;
constexpr bool CLUSTERED = Config::CLUSTERED;  // see decode/cluster.cuh

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, MOST_THREADS = TEAM_THREADS * Config::TEAMS;  // a launch may have fewer
constexpr int BLOCK_KEYS = 16;
constexpr int ITERATION_KEYS = BLOCK_KEYS * TEAM_WARPS;  // in an iteration, each warp of a team takes one block
constexpr int STORED_BYTES = FP8 ? 1 : 2;
constexpr Dtype OPERAND = FP8 ? Dtype::float16 : ELEMENT;  // what the matrix instructions multiply

struct DecodeSchedule {
  StreamK stream_k;
  Divisor pack;                               // heads of a GQA group in one tile
  Divisor tile_tokens;                        // a sequence with more queries takes several passes over its keys
  Divisor head_tiles;                         // tiles across a GQA group
  Divisor head_sets;                          // kv_heads * head_tiles; each has its own team in every range
  int split_q_len, split_passes, max_splits;  // if INVARIANT: which sequences are split, and the room that each has
  EarlyKeys early_keys;
};

struct DecodeParams {
  Problem problem;
  DecodeSchedule schedule;
};

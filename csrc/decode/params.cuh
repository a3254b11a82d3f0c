// The decode kernel's parameters. DecodeBuild in attn_ops/_backends/cuda/configs.py defines the constants that are not
// defined here.
#pragma once
#include "common/partials.cuh"
#include "common/sequence.cuh"

constexpr int TEAM_THREADS = 32 * TEAM_WARPS, MOST_THREADS = TEAM_THREADS * TEAMS;  // a launch may have fewer teams
constexpr int BLOCK_KEYS = 16,
              ITERATION_KEYS = BLOCK_KEYS * TEAM_WARPS;  // in a iteration, each warp of a team takes one block
constexpr bool FP8 = STORED != ELEMENT;
constexpr int STORED_BYTES = FP8 ? 1 : 2;
constexpr Dtype OPERAND = FP8 ? Dtype::float16 : ELEMENT;  // what the matrix instructions multiply

struct Schedule {
  Range sequences;                             // those of this launch
  int max_q_len;                               // longer sequences are the prefill kernel's
  Divisor pack;                                // heads of a group in one tile
  Divisor tile_tokens;                         // a sequence with more queries takes several passes over its keys
  Divisor head_tiles;                          // tiles across a group
  Divisor columns;                             // kv_heads * head_tiles; each has its own teams
  int ranges;                                  // teams in a column
  int first_job, first_row, rows_per_partial;  // in scratch
  int split_q_len, split_passes, max_splits;   // if INVARIANT: which sequences are cut, and the room that each has
  int precedes_prefill;
};

struct Params {
  Problem problem;
  Schedule schedule;
};

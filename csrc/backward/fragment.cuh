// Which of a tile's scores a consumer thread holds. They lie transposed, [keys, queries], so that they feed dv and dk
// from registers. A thread has two keys, and a quarter of the queries.
#pragma once
#include "backward/shared.cuh"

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

// A bit for each of a thread's values.
struct ScoreBits {
  u32 words[TILE_ROWS / 64];  // for 64 queries each

  static INLINE constexpr int bit_of(int i) { return i % 32 / 16 * 16 + key_of(i) + i % 16 / 4 * 2 + i % 2; }
  INLINE bool operator[](int i) const { return words[i / 32] & 1u << bit_of(i); }

  // They are found while a product runs, and must not be put off until it has ended.
  INLINE void pin() {
    UNROLL for (u32& word : words)
      asm volatile("" : "+r"(word));
  }
};

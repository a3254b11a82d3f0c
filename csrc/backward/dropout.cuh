// Which of a consumer thread's weights dropout keeps.
#pragma once
#include "backward/fragment.cuh"

// Each lane hashes one of 32 rows, and the lanes that hold that row's scores fetch the hash.
INLINE ScoreBits find_kept(const Problem& p, const Job& job, const Iteration& at) {
  ScoreBits kept = {};
  if constexpr (Config::DROPOUT) {
    int key = job.block * BLOCK_KEYS + first_key_of_thread();
    u32 columns[] = {job.dropout.column_hash(key), job.dropout.column_hash(key + 8)};
    u64 bits = 0;
    UNROLL for (int first = TILE_ROWS - 32; first >= 0; first -= 32) {
      u32 hash = job.dropout.row_hash(at.head, at.query + first + lane_id()), sixteen = 0;
      UNROLL for (int i = 0; i < 16; ++i) {
        if (key_of(i)) continue;
        u32 row = __shfl_sync(ALL_LANES, hash, first_query_of_thread() + query_of(i));
        UNROLL for (int r = 0; r < 2; ++r)
          if (Dropout::keeps(p, row, columns[r])) sixteen |= 1u << kept.bit_of(i + 2 * r);
      }
      bits = bits << 16 | sixteen;
    }
    UNROLL for (int word = 0; word < TILE_ROWS / 64; ++word)
      kept.words[word] = bits >> 32 * word;
    kept.pin();
  }
  return kept;
}

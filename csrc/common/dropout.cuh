// Which weights dropout keeps, bit for bit as attn_ops/_dropout.py defines it.
#pragma once
#include "common/problem.cuh"

// For one sequence. Queries and keys count from 0 in it.
struct Dropout {
  u32 row_state, column_state;

  static INLINE u32 scramble(u32 word) {
    word *= 0x21f0aaad;
    return (word ^ word >> 15) * 0x735a2d97;
  }
  static INLINE u32 absorb(u32 state, u32 word) {
    word ^= state, word = scramble(word ^ word >> 16);
    return word ^ word >> 15;
  }

  INLINE void begin_sequence(const Problem& p, int seq) {
    u32 low = p.tensors.dropout_seed[0], high = p.tensors.dropout_seed[1];
    row_state = absorb(absorb(absorb(0x243f6a88, low), high), seq);
    column_state = absorb(absorb(absorb(0x13198a2e, high), low), seq);
  }

  INLINE u32 row_hash(int head, int query) const { return absorb(absorb(row_state, head), query); }
  INLINE u32 column_hash(int key) const { return absorb(column_state, key); }

  static INLINE bool keeps(const Problem& p, u32 row_hash, u32 column_hash) {
    return scramble(row_hash ^ column_hash) >= p.layout.dropout_threshold;
  }
};

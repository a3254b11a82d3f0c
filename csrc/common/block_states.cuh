// What `attn_mask` does to each block of keys of each tile: one byte, which the classify kernel leaves in scratch.
// attn_ops/_backends/cuda/kernels/classify.py mirrors the struct.
#pragma once
#include "common/problem.cuh"

// A hidden block is 0. A partial one has both bits, and only for those is the mask itself read again.
constexpr u8 BLOCK_SEEN = 1, BLOCK_PARTIAL = 2;

INLINE const char* chunk_of(const char* byte) { return byte - u64(byte) % 16; }

// [sequences, head sets, tiles, blocks], with a stride of 0 wherever the mask is broadcast.
struct BlockStates {
  i64 offset;      // in scratch
  i64 mask_bytes;  // from its first entry to the end of its last
  u32 seq, head_set, tile;

  INLINE u32 first_of(int s, int h, int t) const { return s * seq + h * head_set + t * tile; }
  INLINE const u8* from(const Problem& p, u32 first) const {
    return reinterpret_cast<const u8*>(p.tensors.scratch) + offset + first;
  }

  // Kernels copy the mask in aligned chunks of 16 bytes. One that would pass its end comes from a copy in scratch.
  INLINE const char* mask_end(const Problem& p) const { return p.tensors.attn_mask + mask_bytes; }
  INLINE char* tail_copy(const Problem& p) const { return p.tensors.scratch + offset - 16; }
  INLINE const char* readable(const Problem& p, const char* chunk) const {
    return chunk < chunk_of(mask_end(p)) ? chunk : tail_copy(p);
  }
};

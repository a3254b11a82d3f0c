// DRAM would be idle for the microseconds that the CTAs take to find their ranges. So meanwhile the first keys of each
// long sequence are brought to L2: whichever CTA they fall to will want them.
// attn_ops/_backends/cuda/early_keys.py mirrors the struct.
#pragma once
#include "common/paging.cuh"
#include "ptx/copy.cuh"

struct EarlyKeys {
  Divisor batch, kv_heads;
  int least_length;  // of such a sequence; 0 if there is none

  // CTAs take the sequences in turn, and each of their ROWS threads one key of one head.
  template <int ROWS, int ROW_BYTES> INLINE void prefetch(const Problem& p, int thread) const {
    if (!least_length) return;
    int round = batch.divide(blockIdx.x), seq = blockIdx.x - round * batch.value;
    int row = round * ROWS + thread, key = kv_heads.divide(row), head = row - key * kv_heads.value;
    if (key >= p.layout.capacity) return;
    Index length = p.layout.seq_lens.load(p.tensors.seq_lens, seq);
    auto [page, in_page] = p.tensors.block_table ? look_up_key(p, seq, key) : Place{seq, key};
    if (length.value() < max(key + 1, least_length)) return;
    const char* from = key_address(p.tensors.k + head * p.layout.k.head, p.layout.k, {valid_page(p, page), in_page});
    UNROLL for (int byte = 0; byte < ROW_BYTES; byte += 64)
      prefetch_to_l2(from + byte);
  }
};

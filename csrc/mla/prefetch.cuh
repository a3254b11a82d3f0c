// DRAM would be idle for the microseconds that the CTAs take to find their ranges. So meanwhile the first keys of every
// sequence are brought to L2: whichever CTA they fall to will want them.
#pragma once
#include "common/paging.cuh"
#include "mla/params.cuh"
#include "ptx/copy.cuh"

// `index` numbers the warps that do this, across all CTAs. They take the sequences in turn.
INLINE void prefetch_first_keys(const Problem& p, const MlaSchedule& schedule, int index) {
  int round = schedule.batch.divide(index), seq = index - round * schedule.batch.value;
  // The table too, a sector to a lane, or the first look-ups would queue behind the keys.
  int entry = (32 * round + lane_id()) * 8;
  if (p.tensors.block_table && i64(entry) * p.layout.page_size.value < p.layout.capacity)
    prefetch_to_l2(p.tensors.block_table + seq * p.layout.table_row_bytes + entry * p.layout.table_entry_bytes);

  int key = (round * schedule.early_runs + lane_id()) * schedule.run_keys;
  if (lane_id() >= schedule.early_runs || key >= p.layout.capacity || p.layout.has_bounds) return;
  Index length = p.layout.seq_lens.load(p.tensors.seq_lens, seq, p.layout.capacity);
  auto [page, in_page] = p.tensors.block_table ? look_up_key(p, seq, key) : Place{seq, key};
  if (key < length.value())
    prefetch_to_l2(key_address(p.tensors.k, p.layout.k, {valid_page(p, page), in_page}),
                   schedule.run_keys * (FP8 ? DIM : 2 * DIM));
}

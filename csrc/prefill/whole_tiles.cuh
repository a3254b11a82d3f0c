// The order for calls with many tiles that are alike, where no tile need be split: longest first, and in sections that
// fit in L2. Tiles are numbered sequence after sequence, so a CTA's tiles only ever lie further on in the batch.
#pragma once
#include "prefill/tile.cuh"

INLINE u32 count_tiles(const PrefillSchedule& schedule, Range queries) {
  const Tiling& tiling = schedule.tilings[schedule.tiling_of(queries)];
  return token_tiles(tiling, queries) * tiling.head_sets.value;
}

// Tiles that are ordered together: those of a packed sequence, or of a whole dense batch.
struct TileSet {
  int first_seq;
  u32 sequences, index;  // `index` is that of one tile among them
};

struct TilePosition {
  int seq, head_set, tiles_after;
};

// `sequence` is the set's first.
INLINE TilePosition position_in_set(const Problem& p, const PrefillSchedule& schedule, const TileSet& set,
                                    const Sequence& sequence) {
  const Tiling& tiling = schedule.tilings[schedule.tiling_of(sequence.queries)];
  u32 along = token_tiles(tiling, sequence.queries), head_sets = set.sequences * tiling.head_sets.value;

  // Without the counter, rounds even out only if all the set's tiles are in one order of length.
  u32 head_set, tiles_after;
  if (schedule.order != Order::counter) {
    tiles_after = set.sequences == 1 ? tiling.head_sets.divide(set.index) : set.index / head_sets;
    head_set = set.index - tiles_after * head_sets;
  } else {
    u32 keys = p.tensors.cu_seqlens_k || p.tensors.seq_lens ? max(sequence.keys.live.end, 1) : p.layout.capacity;
    u32 kv_heads = clamp(schedule.keys_in_l2 / keys, 1u, set.sequences * p.layout.kv_heads);
    u32 section = kv_heads * tiling.head_tiles.value;
    u32 first = set.index / (section * along) * section, within = set.index - first * along;
    section = min(section, head_sets - first);
    tiles_after = within / section, head_set = first + within % section;
  }
  int further = tiling.head_sets.divide(head_set);
  return {set.first_seq + further, int(head_set - further * tiling.head_sets.value), int(tiles_after)};
}

// Rounds go back and forth across the CTAs.
INLINE u32 fixed_tile(u32 round, u32 cta, u32 ctas) { return round * ctas + (round % 2 ? ctas - 1 - cta : cta); }

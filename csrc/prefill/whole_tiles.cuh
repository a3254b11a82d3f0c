// The order for calls with many tiles that are alike, where no tile need be split: longest first, and in sections that
// fit in L2. Tiles are numbered sequence after sequence, so a CTA's tiles only ever lie further on in the batch.
#pragma once
#include "prefill/shared.cuh"

INLINE int* tile_counter(const Problem& p) { return reinterpret_cast<int*>(p.tensors.scratch); }

INLINE u32 count_tiles(const PrefillSchedule& schedule, Range queries) {
  const Tiling& tiling = schedule.tilings[schedule.tiling_of(queries)];
  return token_tiles(tiling, queries) * tiling.head_sets.value;
}

// Tiles that are ordered together: those of a packed sequence, or of a whole dense batch.
struct TileSet {
  int first_seq;
  u32 sequences, index;  // `index` is that of one tile among them
};

// A window of 32 packed sequences, one to a lane, that slides along the batch.
struct BatchScan {
  int first_seq = -1 - 32;
  u32 tiles = 0, end = 0;  // this lane's, and their number up to and including this lane's

  INLINE u32 total() const { return __shfl_sync(ALL_LANES, end, 31); }

  INLINE bool find(const PrefillParams& params, u32 index, TileSet& set) {
    const Problem& p = params.problem;
    if (!p.tensors.cu_seqlens_q) {
      set = {0, u32(p.layout.batch), index};
      return index < p.layout.batch * count_tiles(params.schedule, {0, p.layout.max_q_len});
    }
    while (total() <= index) {
      if ((first_seq += 32) > p.layout.batch) return false;
      int seq = first_seq + lane_id();
      tiles = seq <= p.layout.batch ? count_tiles(params.schedule, queries_of(p, seq)) : 0;
      end = total() + sum_up_to_lane(tiles);
    }
    int owner = __ffs(__ballot_sync(ALL_LANES, end > index)) - 1;
    u32 before = __shfl_sync(ALL_LANES, end - tiles, owner);
    set = {first_seq + owner, 1, index - before};
    return before <= index;  // or else the count has wrapped, which takes offsets that fall
  }
};

INLINE void describe_tile_of_set(const PrefillParams& params, const TileSet& set, Tile& tile) {
  const Problem& p = params.problem;
  const PrefillSchedule& schedule = params.schedule;
  Sequence sequence = read_sequence(p, set.first_seq);
  const Tiling& tiling = schedule.tilings[schedule.tiling_of(sequence.queries)];
  u32 along = token_tiles(tiling, sequence.queries), head_sets = set.sequences * tiling.head_sets.value;
  u32 keys = p.tensors.cu_seqlens_k ? max(sequence.keys.live.end, 1) : p.layout.capacity;

  u32 head_set = tiling.head_sets.value, tiles_after;
  if (set.sequences == 1 && u64(keys) * p.layout.kv_heads <= schedule.keys_in_l2) {  // spares a short call 3 divisions
    tiles_after = tiling.head_sets.divide(set.index), head_set = set.index - tiles_after * head_sets;
  } else {
    u32 kv_heads = clamp(schedule.keys_in_l2 / keys, 1u, set.sequences * p.layout.kv_heads);
    u32 section = kv_heads * tiling.head_tiles.value;
    u32 first = set.index / (section * along) * section, within = set.index - first * along;
    section = min(section, head_sets - first);
    tiles_after = within / section, head_set = first + within % section;
  }
  int further = tiling.head_sets.divide(head_set);
  if (further) sequence = read_sequence(p, further);
  describe_tile(p, schedule, set.first_seq + further, sequence, head_set - further * tiling.head_sets.value,
                tiles_after, tile);
}

INLINE void schedule_whole_tiles(const PrefillParams& params, Shared& shared) {
  TileQueue queue{params, shared};
  BatchScan scan;
  u32 index = blockIdx.x;
  for (u32 number = 0;; ++number) {
    TileSet set;
    bool found = scan.find(params, index, set);
    if (lane_id() == 0) {
      queue.next().blocks = 0;
      if (found) describe_tile_of_set(params, set, queue.next());
      queue.push();
    }
    __syncwarp();
    if (!found) return;

    // A tile claimed late goes to the CTA that will really be free first.
    shared.tile_wanted.wait(number);
    if (params.schedule.order == Order::counter)
      index = gridDim.x + uniform(lane_id() ? 0 : atomicAdd(tile_counter(params.problem), 1));
    else index = (number + 1) * gridDim.x + (number % 2 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
}

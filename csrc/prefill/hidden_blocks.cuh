// Skipping the blocks that `key_ranges` or `attn_mask` hides wholly from a tile.
#pragma once
#include "prefill/tile.cuh"

// The two below are by one thread, or by all 32 lanes of a warp. They come after any split of the tile's keys.

template <int LANES> INLINE void keep_blocks_in_ranges(const Problem& p, Tile& tile) {
  RangeBounds bounds;
  bounds.read<LANES>(p, tile.rows.seq, {tile.rows.token, tile.rows.token + tile.rows.tokens});
  if (lane_id() % LANES) return;
  int lowest = tile.first_key - (tile.blocks - 1) * BLOCK_KEYS;
  tile.clear = tile.clear & bounds.all;
  tile.keep_blocks(max(bounds.any.first - lowest, 0) / BLOCK_KEYS,
                   ceil_div(max(bounds.any.end - lowest, 0), BLOCK_KEYS));
}

// Afterwards the tile's blocks are no longer adjacent, and `next_seen_block` leads from one to the next.
template <int LANES> INLINE void keep_seen_blocks(const Problem& p, const PrefillSchedule& schedule, Tile& tile) {
  const u8* states = schedule.states.from(p, tile.first_state);
  int last = u32(tile.first_key) / BLOCK_KEYS, count = 0, highest = 0;
  _Pragma("unroll (LANES > 1 ? 1 : 4)") for (int block = last - lane_id() % LANES; block > last - tile.blocks;
                                             block -= LANES) if (states[block])++ count,
      highest = max(highest, block);
  if constexpr (LANES > 1) count = __reduce_add_sync(ALL_LANES, count), highest = __reduce_max_sync(ALL_LANES, highest);
  if (lane_id() % LANES) return;
  if (count) tile.blocks = count, tile.first_key = highest * BLOCK_KEYS;
  else tile.keep_no_keys();
}

template <int LANES> INLINE void skip_hidden_blocks(const Problem& p, const PrefillSchedule& schedule, Tile& tile) {
  if constexpr (Config::KEY_RANGES) {
    if (LANES > 1) __syncwarp();
    keep_blocks_in_ranges<LANES>(p, tile);
  }
  if constexpr (MASKED) {
    if (LANES > 1) __syncwarp();
    keep_seen_blocks<LANES>(p, schedule, tile);
  }
}

struct SeenBlock {
  int first_key;
  bool partial;
};

// By a warp: the first that is not hidden, from the one at `first_key` down. There must be one.
INLINE SeenBlock next_seen_block(const Problem& p, const PrefillSchedule& schedule, const Tile& tile, int first_key) {
  const u8* states = schedule.states.from(p, tile.first_state);
  NO_UNROLL for (int block = u32(first_key) / BLOCK_KEYS;; block -= 32) {
    int state = lane_id() <= block ? states[block - lane_id()] : BLOCK_SEEN;
    u32 nearest = __reduce_min_sync(ALL_LANES, state ? lane_id() * 4 + state : 128);
    if (nearest < 128) return {int(block - nearest / 4) * BLOCK_KEYS, bool(nearest & BLOCK_PARTIAL)};
  }
}

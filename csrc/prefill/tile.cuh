// A tile: query rows, and the blocks of keys that one CTA runs them over.
#pragma once
#include "common/mask.cuh"
#include "prefill/params.cuh"

// Blocks are taken from the last down, so that the masked ones and the largest biased scores come first.
struct alignas(16) Tile {
  int blocks;     // 0 when there are no more tiles
  int first_key;  // of the last block
  Range clear;    // keys that every row sees
  TileRows rows;
  Divisor pack;
  Sequence sequence;
  int kv_head, tiling;
  int read_once;    // no other tile has these keys
  int partial_row;  // where in scratch the result goes; 0 for the output
  int earlier_row;  // if INVARIANT, where the result of the tile's earlier splits is; else 0
  u32 first_state;  // if MASKED, that of its block 0

  // Keeps the blocks from `first` up to `end`, counted from the one with the first keys.
  INLINE void keep_blocks(int first, int end) {
    end = min(end, blocks);
    if (first >= end) return keep_no_keys();
    first_key -= (blocks - end) * BLOCK_KEYS, blocks = end - first;
  }

  // It still runs one block, all of it masked, so that the pipeline needs no special case.
  INLINE void keep_no_keys() { blocks = 1, first_key = 0, clear = sequence.keys.live = {0, 0}; }
};

INLINE int token_tiles(const Tiling& tiling, Range queries) {
  return tiling.tile_tokens.divide(queries.size() + tiling.tile_tokens.value - 1);
}

// Copies start at a multiple of COPY_KEYS wherever they could cross a page or must be aligned, as a mask's blocks are.
INLINE int first_key_to_copy(const Problem& p, int key) {
  return GATHER || MASKED || p.tensors.block_table ? key - u32(key) % COPY_KEYS : key;
}

// All of a tile, for the output. `tiles_after` counts along the sequence's tokens.
INLINE void describe_tile(const Problem& p, const PrefillSchedule& schedule, int seq, const Sequence& sequence,
                          int head_set, int tiles_after, Tile& tile) {
  int choice = schedule.tiling_of(sequence.queries);
  const Tiling& tiling = schedule.tilings[choice];
  // Under a causal mask the first tile has the fewest keys, so it should be the partial one, unless that would take
  // the tiles out of line with the blocks.
  int tile_tokens = tiling.tile_tokens.value, pack = tiling.pack.value, q_len = sequence.queries.size();
  int spare = __popc(tile_tokens) == 1 ? -q_len & (tile_tokens - 1) : 0;
  int end = q_len + spare - tiles_after * tile_tokens;
  Range queries = {max(end - tile_tokens, 0), min(end, q_len)};
  tile.rows = {seq, sequence.queries.first + queries.first, head_set * pack, queries.size(), pack};
  tile.pack = tiling.pack, tile.tiling = choice, tile.kv_head = tiling.head_tiles.divide(head_set);
  tile.read_once = q_len <= tile_tokens && tiling.head_tiles.value == 1;
  tile.sequence = sequence, tile.partial_row = tile.earlier_row = 0;
  if (MASKED)
    tile.first_state = schedule.states.first_of(seq, head_set, token_tiles(tiling, sequence.queries) - 1 - tiles_after);
  if (first_key_is_dead<Config>(p, sequence, tile.rows)) ++tile.sequence.keys.live.first;

  Range reach = seen_by_any<Config>(sequence, queries);
  if (reach.first >= reach.end) return tile.keep_no_keys();
  reach.first = first_key_to_copy(p, reach.first);
  int blocks = ceil_div<u32>(reach.size(), BLOCK_KEYS);
  tile.blocks = blocks, tile.first_key = reach.first + (blocks - 1) * BLOCK_KEYS;
  tile.clear = seen_by_all<Config>(sequence, queries);
}

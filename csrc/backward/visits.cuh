// Under `attn_mask` or `key_ranges` a block visits only some of the tiles that the other options leave it. All warps
// must agree on which, or a writer would wait for ever, so everything here follows from the same two tables.
#pragma once
#include "backward/shared.cuh"

INLINE Range blocks_holding(Range keys) {
  return {int(u32(keys.first) / BLOCK_KEYS), int(ceil_div<u32>(keys.end, BLOCK_KEYS))};
}

// A job's iterations whose tile is below this one.
INLINE int iterations_below(const BackwardLayout& layout, const Job& job, int tile) {
  return u32(tile * layout.group_size.value + layout.splits - 1 - job.split) / layout.splits;
}

constexpr u32 RANGE_EDGE = 4;  // beside the bits of a block's state

struct Visits {
  const BackwardParams& params;
  const Job& job;

  INLINE const RangeBounds& bounds_of(int tile) const {
    return params.tensors.range_bounds[tile_slot(job.first_token, job.seq, tile)];
  }
  INLINE const u8* states_of(int tile) const {
    return params.layout.states.from(params.problem, params.layout.states.first_of(job.seq, job.kv_head, tile));
  }

  // Of the job's block, as in block_states.cuh, with RANGE_EDGE.
  INLINE u32 state_at(int tile) const {
    u32 state = Config::ATTN_MASK ? states_of(tile)[job.block] : BLOCK_SEEN;
    if constexpr (Config::KEY_RANGES) {
      RangeBounds bounds = bounds_of(tile);
      Range blocks = blocks_holding(bounds.any);
      if (job.block < blocks.first || job.block >= blocks.end || !state) return 0;
      if (job.block * BLOCK_KEYS < bounds.all.first || (job.block + 1) * BLOCK_KEYS > bounds.all.end)
        state |= RANGE_EDGE;
    }
    return state;
  }

  // For the scheduler's warp. Leaves the job only the iterations that it visits.
  INLINE void count(Job& counted) const {
    const BackwardLayout& layout = params.layout;
    if (job.iterations <= 0) return;
    int lowest = layout.group_size.divide(job.first_iteration - (job.iterations - 1) * layout.splits);
    int iterations = 0, end = 0;
    NO_UNROLL for (int top = layout.group_size.divide(job.first_iteration); top >= lowest; top -= 128) {
      u32 visited = 0;
      UNROLL for (int i = 0; i < 4; ++i)
        visited |= (state_at(max(top - 32 * i - lane_id(), lowest)) & BLOCK_SEEN) << i;
      NO_UNROLL for (int tile = top - lane_id(); visited && tile >= lowest; visited >>= 1, tile -= 32) {
        if (!(visited & 1)) continue;
        int through = iterations_below(layout, job, tile + 1), own = through - iterations_below(layout, job, tile);
        if (own) iterations += own, end = max(end, through);
      }
    }
    __syncwarp();
    iterations = __reduce_add_sync(ALL_LANES, iterations), end = __reduce_max_sync(ALL_LANES, end);
    if (lane_id() == 0)
      counted.iterations = iterations, counted.first_iteration = (end - 1) * layout.splits + job.split;
  }

  // For a whole warp. The job's block visits this tile. Half of the lanes search downwards, and half upwards.
  INLINE Turn turn_at(int tile) const {
    Range queries = job.sighted & Range{tile * TILE_ROWS, (tile + 1) * TILE_ROWS};
    Range blocks = blocks_holding({job.keys.seen_by(queries.first).first, job.keys.seen_by(queries.end - 1).end});
    if constexpr (Config::KEY_RANGES) blocks = blocks & blocks_holding(bounds_of(tile).any);
    if constexpr (!Config::ATTN_MASK) return {job.block > blocks.first ? job.block : 0, job.block + 1 >= blocks.end};
    const u8* states = states_of(tile);
    Turn turn = {0, true};
    NO_UNROLL for (int gap = 1; job.block - gap >= blocks.first || job.block + gap < blocks.end; gap += 16) {
      int block = job.block + (lane_id() < 16 ? -gap - lane_id() : gap + lane_id() - 16);
      u32 found = __ballot_sync(ALL_LANES, block >= blocks.first && block < blocks.end && states[block]);
      if (found & 0xffff) turn.follows = job.block - gap - __ffs(found) + 2, blocks.first = job.block;
      if (found >> 16) turn.last = false, blocks.end = job.block;
    }
    return turn;
  }
};

// The producer's way down through the tiles that a job visits. It knows 32 tiles at a time.
struct TileWalk {
  int top = FAR;
  u32 visited = 0, partial = 0, edge = 0;  // bit i is for tile `top - i`

  // Moves `number` down to an iteration that is visited, of which one is left. Gives its first flags.
  INLINE u32 find(const Visits& visits, int& number) {
    const BackwardLayout& layout = visits.params.layout;
    NO_UNROLL for (;;) {
      int tile = layout.group_size.divide(number);
      if (top - tile >= 32) {
        u32 state = visits.state_at(max(tile - lane_id(), 0));
        top = tile, visited = __ballot_sync(ALL_LANES, state);
        if constexpr (Config::ATTN_MASK) partial = __ballot_sync(ALL_LANES, state & BLOCK_PARTIAL);
        if constexpr (Config::KEY_RANGES) edge = __ballot_sync(ALL_LANES, state & RANGE_EDGE);
      }
      u32 rest = visited >> (top - tile);
      if (rest & 1) return (partial >> (top - tile) & 1) * Step::PARTIAL | (edge >> (top - tile) & 1) * Step::EDGE;
      tile = rest ? tile - __ffs(rest) + 1 : top - 32;
      number = uniform((iterations_below(layout, visits.job, tile + 1) - 1) * layout.splits + visits.job.split);
    }
  }
};

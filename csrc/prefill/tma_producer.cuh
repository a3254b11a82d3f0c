// The two loader warps, one for keys and one for values. A block arrives in runs of COPY_KEYS, none across pages.
#pragma once
#include "prefill/shared.cuh"

constexpr int BLOCKS_TO_CLAIM_AHEAD = 2;  // covers the way from the counter to the next tile's queries
constexpr int RUNS = BLOCK_KEYS / COPY_KEYS;
constexpr int BLOCKS_AT_ONCE = 32 / RUNS;  // are looked up, a run to a lane: a table read queues behind the copies
constexpr int NOWHERE = -BLOCK_KEYS;       // a coordinate outside the tensor, from which zeros arrive

// Of this lane's run, among the blocks from `first_key` down. If INTERLEAVED, `page` counts groups of 8 keys.
INLINE Place place_of_run(const Problem& p, const Tile& tile, int first_key, int page_groups) {
  int key = first_key - lane_id() / RUNS * BLOCK_KEYS + lane_id() % RUNS * COPY_KEYS;
  if (!p.tensors.block_table) return {p.tensors.cu_seqlens_k ? 0 : tile.rows.seq, tile.key_start + key};
  if (key < 0 || key >= tile.keys.live.end) return {NOWHERE, 0};
  TableEntry entry = table_entry(p, tile.rows.seq, key);
  int page = valid_page(p, *entry.page);
  return {INTERLEAVED ? page * page_groups + entry.slot / 8 : page, entry.slot};
}

struct TmaProducer {
  const TensorMap& map;
  int page_groups;
  u32 use = 0;  // of the ring
  int first_key, blocks_left, kv_head, first_lane;
  Place place;

  // Calls `load(tile)` for each block of each tile.
  template <class Load> INLINE void for_each_block(const Problem& p, Shared& shared, Load load) {
    for (u32 number = 0;; ++number) {
      const Tile& tile = shared.wait_for_tile(number);
      blocks_left = uniform(tile.blocks);
      if (!blocks_left) return;
      first_key = uniform(tile.first_key), kv_head = uniform(tile.kv_head), first_lane = 0;
    NO_UNROLL for (; blocks_left; --blocks_left, ++use, first_key -= BLOCK_KEYS) {
        if (first_lane == 0) place = place_of_run(p, tile, first_key, page_groups);
        load(tile);
        first_lane = first_lane + RUNS == BLOCKS_AT_ONCE * RUNS ? 0 : first_lane + RUNS;
      }
    }
  }

  // One lane issues all copies, from values that the compiler knows to be uniform. Left to their own lanes they take
  // several times the instructions.
  template <int PANELS> INLINE void copy(Block<PANELS>& block, Barrier& landed) const {
    bool leader = elect_one();
    if (leader) landed.arrive_expecting(sizeof(block));
    UNROLL for (int run = 0; run < RUNS; ++run) {
      int page = __shfl_sync(ALL_LANES, place.page, first_lane + run);
      if constexpr (INTERLEAVED) {
        if (leader) map.load(block.row(run * COPY_KEYS, 0), landed, 0, 0, 0, page, kv_head);
      } else {
        int slot = __shfl_sync(ALL_LANES, place.slot, first_lane + run);
        UNROLL for (int panel = 0; panel < PANELS; ++panel)
          if (leader) map.load(block.row(run * COPY_KEYS, panel), landed, panel * 64, slot, kv_head, page);
      }
    }
  }
};

// A weight of zero does not hide a NaN, so values outside the live keys must be zeros before the product sees them.
INLINE void zero_dead_values(Block<V_PANELS>& block, Range live) {
  auto zero = [&](int first, int end) {
    NO_UNROLL for (int key = first + lane_id() / 8; key < end; key += 4)
      UNROLL for (int panel = 0; panel < V_PANELS; ++panel)
        reinterpret_cast<uint4*>(block.row(key, panel))[lane_id() % 8] = {};
  };
  zero(0, min(live.first, BLOCK_KEYS));
  zero(max(live.end, 0), BLOCK_KEYS);
  fence_async_proxy();
  __syncwarp();
}

INLINE void load_keys(const Params& params, Shared& shared) {
  TmaProducer at{params.k, params.schedule.k_page_groups};
  at.for_each_block(params.problem, shared, [&](const Tile& tile) {
    if (at.blocks_left == min(tile.blocks, BLOCKS_TO_CLAIM_AHEAD) && lane_id() == 0) shared.tile_wanted.arrive();
    at.copy(shared.k[at.use % STAGES], shared.k_ring.wait_until_free(at.use));
  });
}

INLINE void load_values(const Params& params, Shared& shared) {
  TmaProducer at{params.v, params.schedule.v_page_groups};
  u32 edges = 0;
  at.for_each_block(params.problem, shared, [&](const Tile& tile) {
    Range live = {tile.keys.live.first - at.first_key, tile.keys.live.end - at.first_key};
    bool edge = uniform(live.first > 0 || live.end < BLOCK_KEYS);
    Barrier& full = shared.v_ring.wait_until_free(at.use);
    Block<V_PANELS>& block = shared.v[at.use % STAGES];
    at.copy(block, edge ? shared.v_landed : full);
    if (!edge) return;
    shared.v_landed.wait(edges++);
    zero_dead_values(block, live);
    if (lane_id() == 0) full.arrive();
  });
}

// The producer for caches that TMA can read: one warp for keys, and two that take turns at values. A block arrives in
// runs of COPY_KEYS, none across pages.
#pragma once
#include "common/paging.cuh"
#include "prefill/shared.cuh"

constexpr int BLOCKS_TO_CLAIM_AHEAD =
    2 + (MASKED || Config::KEY_RANGES);  // covers the way from the counter to the next tile's queries
constexpr int RUNS = BLOCK_KEYS / COPY_KEYS;
constexpr int BLOCKS_AT_ONCE =
    MASKED ? 1 : 32 / RUNS;           // are looked up, a run to a lane: a table read queues behind the copies
constexpr int NOWHERE = -BLOCK_KEYS;  // a coordinate outside the tensor, from which zeros arrive

// Of this lane's run, among the blocks from `first_key` down. If INTERLEAVED, `page` counts runs of 8 keys.
INLINE Place place_of_run(const Problem& p, const Tile& tile, int first_key, int page_octets) {
  int key = first_key - lane_id() / RUNS * BLOCK_KEYS + lane_id() % RUNS * COPY_KEYS;
  if (!p.tensors.block_table) return unpaged_place(p, tile.rows.seq, tile.sequence, key);
  if (key < 0 || key >= tile.sequence.keys.live.end) return {NOWHERE, 0};
  Place place = look_up_key(p, tile.rows.seq, key);
  int page = valid_page(p, place.page);
  return {INTERLEAVED ? page * page_octets + place.in_page / 8 : page, place.in_page};
}

struct TmaProducer {
  const TensorMap& map;
  int page_octets;
  u32 use = 0;  // of the ring
  int first_key, blocks_left, kv_head, first_lane;
  u64 policy;
  Place place;

  // Calls `load(tile)` for each block of each tile.
  INLINE void for_each_block(const PrefillParams& params, Shared& shared, auto load) {
    const Problem& p = params.problem;
    for (u32 number = 0;; ++number) {
      const Tile& tile = shared.wait_for_tile(number);
      blocks_left = uniform(tile.blocks);
      if (!blocks_left) return;
      first_key = uniform(tile.first_key), kv_head = uniform(tile.kv_head), first_lane = 0;
      policy = l2_policy(uniform(tile.read_once));
      NO_UNROLL for (; blocks_left; --blocks_left, ++use, first_key -= BLOCK_KEYS) {
        if (MASKED && blocks_left < tile.blocks)
          first_key = next_seen_block(p, params.schedule, tile, first_key).first_key;
        if (first_lane == 0) place = place_of_run(p, tile, first_key, page_octets);
        load(tile);
        first_lane = first_lane + RUNS == BLOCKS_AT_ONCE * RUNS ? 0 : first_lane + RUNS;
      }
    }
  }

  // One lane issues all copies, from values that the compiler knows to be uniform. Left to their own lanes they take
  // several times the instructions.
  template <int PANELS> INLINE void copy(Operand<PANELS>& block, Barrier& landed) const {
    bool leader = elect_one();
    if (leader) landed.arrive_expecting(sizeof(block));
    UNROLL for (int run = 0; run < RUNS; ++run) {
      int page = __shfl_sync(ALL_LANES, place.page, first_lane + run);
      if constexpr (INTERLEAVED) {
        if (leader) map.load(block.row(run * COPY_KEYS, 0), landed, policy, 0, 0, 0, page, kv_head);
      } else {
        int in_page = __shfl_sync(ALL_LANES, place.in_page, first_lane + run);
        UNROLL for (int panel = 0; panel < PANELS; ++panel)
          if (leader) map.load(block.row(run * COPY_KEYS, panel), landed, policy, panel * 64, in_page, kv_head, page);
      }
    }
  }
};

template <int PANELS, u32 SIZE>
INLINE void load_keys(const PrefillParams& params, Shared& shared, Operand<PANELS> (&blocks)[SIZE], Ring<SIZE>& ring) {
  TmaProducer at{params.k, params.schedule.k_page_octets};
  at.for_each_block(params, shared, [&](const Tile& tile) {
    if (at.blocks_left == min(tile.blocks, BLOCKS_TO_CLAIM_AHEAD) && lane_id() == 0) shared.tile_wanted.arrive();
    at.copy(blocks[at.use % SIZE], ring.wait_until_free(at.use));
    if (at.use < 2 && at.use == min(shared.tile(0).blocks - 1, 1)) shared.keys_sent.arrive_once();
  });
}

// A weight of zero does not hide a NaN, so values outside the live keys must be zeros before the product sees them.
// While one warp waits to zero them, the other sends for the next block.
template <int PANELS, u32 SIZE> INLINE void load_values(const PrefillParams& params, Shared& shared,
                                                        Operand<PANELS> (&blocks)[SIZE], Ring<SIZE>& ring, int turn) {
  static_assert(GATHER || SIZE % 2 == 0, "a stage must have one warp, or that could miss a phase");
  TmaProducer at{params.v, params.schedule.v_page_octets};
  u32 edges = 0;
  at.for_each_block(params, shared, [&](const Tile& tile) {
    if (at.use % 2 != turn) return;
    const Range& live = tile.sequence.keys.live;
    int live_end = min(live.end - at.first_key, BLOCK_KEYS);
    int in_tensor = min(params.problem.layout.capacity - tile.sequence.key_start - at.first_key, BLOCK_KEYS);
    int copied = params.problem.tensors.block_table ? ceil_div<u32>(live_end, COPY_KEYS) * COPY_KEYS : in_tensor;
    Range before = {0, min(live.first - at.first_key, BLOCK_KEYS)}, after = {live_end, copied};
    bool edge = uniform(before.size() > 0 || after.size() > 0);
    // Copies arrive in order, and the first two blocks of keys are needed first.
    if (at.use < 2) shared.keys_sent.wait(0);
    Barrier& full = ring.wait_until_free(at.use);
    auto& block = blocks[at.use % SIZE];
    at.copy(block, edge ? shared.v_landed[turn] : full);
    if (!edge) return;
    shared.v_landed[turn].wait(edges++);
    block.zero(before), block.zero(after);
    fence_async_proxy();
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  });
}

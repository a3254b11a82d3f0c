// A consumer warpgroup: 64 rows of each tile. All its blocks, of one tile and the next alike, form one pipeline. An
// iteration starts the scores of a block and the output of the block before, and then turns the scores into weights.
#pragma once
#include "prefill/gather_layouts.cuh"
#include "prefill/mask_block.cuh"
#include "prefill/store.cuh"
#include "ptx/wgmma.cuh"

using Queries = u32[DIM / 16][4];  // a warp's 16 rows, as a product's left operand
using QueryPanels = char[K_PANELS][Q_PANEL_BYTES];

// Of this lane's row among columns `16 * i` onward, for `load_matrices`.
INLINE u32 query_address(QueryPanels& q, int i) {
  u32 row = consumer_warp() * 16 + lane_id() % 16;
  return shared_address(q[i / 4]) + row * PANEL_ROW_BYTES + swizzled(row, i % 4 * 2 + lane_id() / 16);
}

// Turns this warp's rows into float16, with the sign of `k_scale`, where the products will read them. Gives what each
// of the thread's two rows is then short of.
INLINE void scale_queries(QueryPanels& panels, Queries& q, float k_scale, float (&fp8_scale)[2]) {
  QueryScale<ELEMENT> scales[2];
  UNROLL for (int i = 0; i < DIM / 16; ++i) {
    if (!Config::Q_IN_REGISTERS) load_matrices(q[i], query_address(panels, i));
    UNROLL for (int j = 0; j < 4; ++j)
      scales[j % 2].measure(q[i][j]);
  }
  UNROLL for (int r = 0; r < 2; ++r) {
    scales[r].choose();
    scales[r].up = copysignf(scales[r].up, k_scale), fp8_scale[r] = scales[r].down * fabsf(k_scale);
  }
  UNROLL for (int i = 0; i < DIM / 16; ++i) {
    if (!Config::Q_IN_REGISTERS) load_matrices(q[i], query_address(panels, i));
    UNROLL for (int j = 0; j < 4; ++j)
      q[i][j] = scales[j % 2].to_float16(q[i][j]);
    if (!Config::Q_IN_REGISTERS) store_matrices(query_address(panels, i), q[i]);
  }
  if (!Config::Q_IN_REGISTERS) fence_async_proxy();
}

struct Consumer {
  const PrefillParams& params;
  Shared& shared;
  const int rank;

  u32 use = 0, tile_number = 0;  // of the block whose scores come next, and its tile
  int first_key, blocks_left;
  Range clear;  // first keys of blocks that need no mask, the end included
  bool output_begun;
  SeenBlock seen;  // if MASKED: the block whose scores are taken next

  Queries queries;  // if Q_IN_REGISTERS
  Scores s;
  float offset[2];
  Weights weights;
  Output o;
  OnlineSoftmax softmax;
  ScoreMod<Config> mods[2];
  TileDropout dropout;

  // Warpgroups take turns at the tensor cores, so that one's softmax falls under another's products.
  INLINE void wait_for_turn() {
    if (rank == 0) shared.k_ring.wait_until_full(use);  // the others' turns come after this
    named_sync(1 + rank, 256);
  }
  INLINE void pass_turn() { named_arrive(rank + 1 == WARPGROUPS ? 1 : 2 + rank, 256); }

  // What the gather warps wrote must be fenced before the tensor cores read it. Here that is cheaper than there.
  static INLINE void fence_gathered_block() {
    if constexpr (GATHER) fence_async_proxy();
  }

  INLINE char* staging() const { return shared.staging[consumer_warp()]; }
  INLINE MaskBlock mask_block() const {
    return {params.problem, params.schedule.states, *reinterpret_cast<MaskRoom*>(shared.mask_rooms[consumer_warp()])};
  }

  // Returns whether this warpgroup has rows in it. `blocks_left` is 0 after the last tile.
  INLINE bool begin_tile() {
    shared.q_ring.wait_until_full(tile_number);
    const Tile& tile = shared.tile(tile_number);
    blocks_left = uniform(tile.blocks);
    if (!blocks_left || uniform(tile.rows.tokens * tile.pack.value) <= 64 * rank) return false;
    first_key = uniform(tile.first_key), clear = {uniform(tile.clear.first), uniform(tile.clear.end) - BLOCK_KEYS};
    float fp8_scale[2] = {1, 1};
    QueryPanels& panels = shared.q[tile_number % Q_STAGES];
    if constexpr (Config::Q_IN_REGISTERS) {
      UNROLL for (int i = 0; i < DIM / 16; ++i)
        load_matrices(queries[i], query_address(panels, i));
      __syncwarp();
      shared.q_ring.release(tile_number);
    }
    if (FP8 && row_of_warp_exists(tile))
      scale_queries(panels, queries, k_scale_of(params.problem, tile.kv_head), fp8_scale);
    UNROLL for (int r = 0; r < 2; ++r)
      begin_scores(mods[r], params.problem, tile.rows, tile.sequence, row_of_thread(tile, r), fp8_scale[r]);
    if constexpr (Config::DROPOUT) dropout.begin_tile(params.problem, tile);
    if constexpr (MASKED) {
      u8 state = params.schedule.states.from(params.problem, tile.first_state)[u32(first_key) / BLOCK_KEYS];
      mask_block().begin_tile(tile);
      if ((seen.partial = uniform(state & BLOCK_PARTIAL))) mask_block().fetch(first_key);
    }
    return true;
  }

  // A block is released only once it is there, or the release could count for the stage's use before.
  INLINE void sit_out_tile() {
    shared.q_ring.release(tile_number++);
    NO_UNROLL for (; blocks_left; --blocks_left, ++use) {
      wait_for_turn();
      pass_turn();
      shared.k_ring.release(use);
      shared.v_ring.wait_until_full(use);
      shared.v_ring.release(use);
    }
  }

  INLINE void start_scores() {
    using Keys = Operand<K_PANELS>;
    auto k = SharedMatrix(shared.k, Keys::PANEL_STRIDE, Keys::OCTET_STRIDE) + use % STAGES * sizeof(Keys);
    auto q = SharedMatrix(shared.q, Q_PANEL_BYTES, 8 * PANEL_ROW_BYTES) +
             (tile_number % Q_STAGES * sizeof(shared.q[0]) + rank * 64 * PANEL_ROW_BYTES);
    fence_gathered_block();
    wgmma_fence();
    UNROLL for (int i = 0; i < DIM / 16; ++i) {
      auto columns = [&](u32 panel_stride) { return i / 4 * panel_stride + i % 4 * 32; };
      if constexpr (Config::Q_IN_REGISTERS) wgmma<OPERAND, 0>(s, queries[i], k + columns(Keys::PANEL_STRIDE), i);
      else wgmma<OPERAND, 0>(s, q + columns(Q_PANEL_BYTES), k + columns(Keys::PANEL_STRIDE), i);
    }
    wgmma_commit();
  }

  INLINE void start_output() {
    using Values = Operand<V_PANELS>;
    constexpr u32 OCTET_BYTES = Config::V_TRANSPOSED ? TRANSPOSED_RUN_BYTES : Values::OCTET_STRIDE;  // of 8 keys
    auto v = Config::V_TRANSPOSED ? SharedMatrix(shared.v, OCTET_BYTES, 8 * 16, false)
                                  : SharedMatrix(shared.v, Values::PANEL_STRIDE, OCTET_BYTES);
    v = v + (use - 1) % STAGES * sizeof(Values);
    shared.v_ring.wait_until_full(use - 1);
    fence_gathered_block();
    pin(o);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_KEYS / 16; ++i)
      wgmma<OPERAND, !Config::V_TRANSPOSED>(o, weights[i], v + i * 2 * OCTET_BYTES, i || output_begun);
    wgmma_commit();
  }

  INLINE void wait_for_output() {
    wgmma_wait<0>();
    pin(o);
    shared.v_ring.release(use - 1);
  }

  // The next block's part of the mask is sent for as soon as this one's has been used.
  INLINE void apply_attn_mask() {
    const Problem& p = params.problem;
    mask_block().apply(s, seen.partial, mods[0].pending_scale(p.layout.score_mod) * LN_2);
    if (blocks_left == 1) return;
    seen = next_seen_block(p, params.schedule, shared.tile(tile_number), first_key - BLOCK_KEYS);
    if (seen.partial) mask_block().fetch(seen.first_key);
  }

  template <bool FIRST> INLINE void take_scores() {
    const ScoreModLayout& layout = params.problem.layout.score_mod;
    pin(s);
    shared.k_ring.release(use);
    if (!Config::Q_IN_REGISTERS && blocks_left == 1) shared.q_ring.release(tile_number);
    modify_scores(s, offset, layout, mods, first_key);
    if constexpr (MASKED) apply_attn_mask();
    if (__builtin_expect(first_key < clear.first || first_key > clear.end, FIRST))
      mask_scores(s, params.problem, shared.tile(tile_number), first_key);
    if constexpr (FIRST) {
      UNROLL for (int r = 0; r < 2; ++r)
        softmax.scale[r] = ADDITIVE ? LOG2_E : mods[r].pending_scale(layout);
      softmax.find_row_max(s, offset);
    }
  }

  template <bool FIRST> INLINE void end_block() {
    if constexpr (Config::DROPOUT) dropout.apply(params.problem, weights, first_key);
    output_begun = !FIRST;
    ++use, --blocks_left, first_key = MASKED ? seen.first_key : first_key - BLOCK_KEYS;
  }

  template <bool FIRST> INLINE void multiply() {
    wait_for_turn();
    start_scores();
    start_output();
    pass_turn();
    wgmma_wait<1>();
    take_scores<FIRST>();
  }

  // The pipeline's first iteration, which has no output to start.
  INLINE void fill_pipeline() {
    wait_for_turn();
    start_scores();
    pass_turn();
    wgmma_wait<0>();
    take_scores<true>();
    softmax.exponentiate_below_max(s, offset, weights, softmax.sum, [](int) {});
    end_block<true>();
  }

  INLINE void iterate_within_tile() {
    multiply<false>();
    softmax.add_block(s, offset, weights, o, [&] {
      // This passes at once. ptxas would move the next wait up past the early weights, but not past a loop.
      if (Config::EARLY_WEIGHTS) shared.v_ring.wait_until_full(use - 1);
      wait_for_output();
    });
    end_block<false>();
  }

  // The scores open a tile, and the output closes the one before.
  INLINE void iterate_across_tiles(FinishedTile& finished) {
    multiply<true>();
    wait_for_output();
    OutputStore store = finished.begin_store(o, staging());
    softmax.exponentiate_below_max(s, offset, weights, softmax.sum,
                                   [&](int part) { store.run(part, BLOCK_KEYS / 16); });
    __syncwarp();  // or the compiler takes the loops around this for divergent, and gives up its uniform registers
    end_block<true>();
  }

  INLINE void drain_pipeline(FinishedTile& finished) {
    start_output();
    wait_for_output();
    OutputStore store = finished.begin_store(o, staging());
    if (__any_sync(ALL_LANES, finished.to[0] != nullptr)) store.run();
    __syncwarp();
  }

  // From a tile that has begun, up to the next in which this warpgroup has no rows.
  INLINE void run_pipeline() {
    fill_pipeline();
    while (true) {
      NO_UNROLL while (blocks_left)
        iterate_within_tile();
      FinishedTile finished(params.problem, shared.tile(tile_number++), softmax);
      if (!begin_tile()) return drain_pipeline(finished);
      iterate_across_tiles(finished);
    }
  }

  INLINE void run() {
    if (rank == WARPGROUPS - 1) pass_turn();
    while (true) {
      if (begin_tile()) run_pipeline();
      if (!blocks_left) return;
      sit_out_tile();
    }
  }
};

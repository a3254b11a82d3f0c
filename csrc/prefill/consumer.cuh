// A math warpgroup: 64 rows of each tile. All its blocks, of one tile and the next alike, form one pipeline, in which a
// iteration starts the scores of a block and the output of the block before, and then turns the scores into weights.
#pragma once
#include "prefill/store.cuh"
#include "ptx/wgmma.cuh"

struct Consumer {
  const Params& params;
  Shared& shared;
  const int rank;

  u32 use = 0, tile_number = 0;  // of the block whose scores come next, and its tile
  int first_key, blocks_left;
  Range clear;
  bool output_begun = false;

  Scores s;
  float offset[2];
  Weights weights;
  Output o;
  Softmax softmax;
  Alibi alibi;

  // Warpgroups take turns at the tensor cores, so that one's softmax falls under another's products.
  INLINE void wait_for_turn() { named_sync(1 + rank, 256); }
  INLINE void pass_turn() { named_arrive(rank + 1 == WARPGROUPS ? 1 : 2 + rank, 256); }

  INLINE bool begin_tile() {
    shared.q_ring.wait_until_full(tile_number);
    const Tile& tile = shared.tile(tile_number);
    blocks_left = uniform(tile.blocks);
    if (!blocks_left) return false;
    first_key = uniform(tile.first_key), clear = {uniform(tile.clear.first), uniform(tile.clear.end) - BLOCK_KEYS};
    if constexpr (CAUSAL_BIAS || GENERAL_BIAS) alibi.begin_tile(params, tile);
    return true;
  }

  INLINE void start_scores() {
    using Keys = Block<K_PANELS>;
    auto k = SharedMatrix(shared.k, Keys::PANEL_STRIDE, Keys::GROUP_STRIDE) + use % STAGES * sizeof(Keys);
    auto q = SharedMatrix(shared.q, Q_PANEL_BYTES, 8 * PANEL_ROW_BYTES) +
             (tile_number % Q_STAGES * sizeof(shared.q[0]) + rank * 64 * PANEL_ROW_BYTES);
    wgmma_fence();
    UNROLL for (int i = 0; i < DIM / 16; ++i) {
      auto columns = [&](u32 panel_stride) { return i / 4 * panel_stride + i % 4 * 32; };
      wgmma<ELEMENT, 0>(s, q + columns(Q_PANEL_BYTES), k + columns(Keys::PANEL_STRIDE), i);
    }
    wgmma_commit();
  }

  INLINE void start_output() {
    using Values = Block<V_PANELS>;
    auto v = SharedMatrix(shared.v, Values::PANEL_STRIDE, Values::GROUP_STRIDE) + (use - 1) % STAGES * sizeof(Values);
    shared.v_ring.wait_until_full(use - 1);
    pin(o);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_KEYS / 16; ++i)
      wgmma<ELEMENT, 1>(o, weights[i], v + i * 2 * Values::GROUP_STRIDE, i || output_begun);
    wgmma_commit();
  }

  INLINE void wait_for_output() {
    wgmma_wait<0>();
    pin(o);
    shared.v_ring.release(use - 1);
  }

  template <bool FIRST> INLINE void take_scores() {
    pin(s);
    shared.k_ring.release(use);
    if (blocks_left == 1) shared.q_ring.release(tile_number);
    shape_scores(s, offset, params.problem.layout, alibi, first_key);
    if (__builtin_expect(first_key < clear.first || first_key > clear.end, FIRST))
      mask_scores(s, params, shared.tile(tile_number), first_key);
    if constexpr (FIRST) softmax.find_row_max(s, offset);
  }

  template <bool FIRST> INLINE void online_softmax() {
    float scale = pending_scale(params.problem.layout);
    if constexpr (FIRST) softmax.exponentiate_below_max(s, offset, scale, weights, softmax.sum);
    else softmax.add_block(s, offset, scale, weights, o);
    ++use, --blocks_left, first_key -= BLOCK_KEYS;
  }

  INLINE void store(const Softmax& finished) {
    store_tile(params, shared.tile(tile_number - 1), o, finished, shared.staging[(threadIdx.x - 128) / 32]);
  }

  // FIRST: the scores open a tile, and the output closes the one before.
  template <bool FIRST> INLINE void iteration() {
    if (rank == 0) shared.k_ring.wait_until_full(use);  // the others' turns come after this
    wait_for_turn();
    start_scores();
    start_output();
    pass_turn();
    Softmax before = softmax;
    wgmma_wait<1>();
    take_scores<FIRST>();
    wait_for_output();
    output_begun = !FIRST;
    if constexpr (FIRST) store(before);
    online_softmax<FIRST>();
  }

  INLINE void run() {
    if (!begin_tile()) return;
    if (rank == WARPGROUPS - 1) pass_turn();
    shared.k_ring.wait_until_full(use);
    start_scores();
    wgmma_wait<0>();
    take_scores<true>();
    online_softmax<true>();
    while (true) {
      NO_UNROLL while (blocks_left) iteration<false>();
      ++tile_number;
      if (!begin_tile()) break;
      iteration<true>();
    }
    start_output();
    wait_for_output();
    store(softmax);
  }
};

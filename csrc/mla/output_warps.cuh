// Two warpgroups hold half of a tile's output each, and add every block's weighted values to it. They have just read
// the stage that comes free, and are idle while the next scores are found, so they also do the loading.
#pragma once
#include "mla/producer.cuh"
#include "mla/store.cuh"
#include "ptx/wgmma.cuh"

struct OutputWarps {
  const MlaParams& params;
  MlaShared& shared;
  const int warp;

  INLINE void wait_until_scored(u32 use) { shared.scored[use % STAGES].wait(use / STAGES); }

  INLINE void add_block(Output& o, bool is_zero, u32 use, Producer& producer) {
    u32 thread = thread_now();
    wait_until_scored(use);
    float rescale[2];
    UNROLL for (int r = 0; r < 2; ++r)
      rescale[r] = shared.rescales[use % STAGES][index_of_row(r, thread)].value();
    if (!is_zero && __any_sync(ALL_LANES, rescale[0] != 1 | rescale[1] != 1)) {
      UNROLL for (int i = 0; i < HALF_COLUMNS / 2; ++i)
        o[i] *= rescale[row_of(i)];
    }
    auto stage = SharedMatrix(shared.stages, PANEL_BYTES, OCTET_BYTES) + use % STAGES * sizeof(Stage);
    SharedMatrix weights = stage + ROTARY_PANEL * PANEL_BYTES;
    SharedMatrix values = stage + warp / 4 * (HALF_COLUMNS / 64 * PANEL_BYTES);
    pin(o);
    wgmma_fence();
    UNROLL for (int i = 0; i < BLOCK_KEYS / 16; ++i)
      wgmma<OPERAND, 1>(o, weights + i * 32, values + i * 2 * OCTET_BYTES, 1);
    wgmma_commit();
    // With fp8 these warps are the bottleneck, so their products go before the next scores, and hide the look-up.
    if (FP8) producer.announce(use + 1), producer.look_ahead();
    wgmma_wait<0>();
    pin(o);
    named_sync(OUTPUT_WARPS_MEET, 32 * OUTPUT_WARPS);
  }

  INLINE void run() {
    Producer producer{params, shared, warp};
    producer.load_guess();
    shared.wait_for_tile(0);
    if (!uniform(shared.first_use)) {
      UNROLL for (u32 use = 0; use < GUESSED_USES; ++use)
        producer.lookups.next(params, shared, warp);
    }

    u32 tile_number = 0;
    NO_UNROLL for (int use = -2;; ++use) {  // over the uses that are no tile's keys, and two steps to look ahead
      int blocks = 0;
      if (use >= uniform(shared.first_use) && !(blocks = uniform(shared.wait_for_tile(tile_number).blocks))) return;
      if (use >= 0) producer.load(use + 2);
      if (FP8) producer.announce(use + 1);
      producer.look_ahead();
      if (use >= 0) wait_until_scored(use);  // the queries, or a wrong guess, have left their stage
      if (!blocks) continue;

      Output o = {};
      NO_UNROLL for (int block = 0; block < blocks; ++block) {
        producer.load(++use + 2);
        if (!FP8) producer.look_ahead();
        add_block(o, !block, use, producer);
      }
      TileStore{params, shared.tile(tile_number++), warp}.run(o, shared.endings(), producer.octet(use));
    }
  }
};

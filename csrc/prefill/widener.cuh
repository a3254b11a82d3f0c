// The warpgroup that widens fp8 blocks, which TMA has landed as they are stored, to float16 for the products.
#pragma once
#include "prefill/shared.cuh"

// A warp takes 64 columns of every other 8 keys, and a lane 16 of them. Keys k and k ^ 5 side by side have no bank
// conflict, in either swizzle.
template <int PANELS> INLINE void widen_block(Landed& landed, Operand<PANELS>& block) {
  constexpr int PASSES = BLOCK_KEYS / 16, AHEAD = 3;
  u32 lane = threadIdx.x % 32, panel = threadIdx.x / 32 % 2;
  u32 key = threadIdx.x / 64 % 2 * 8 + (lane / 8 * 2 ^ lane / 4 % 2 * 5);
  uint4 stored[PASSES];
  auto read = [&](int pass) {
    const char* row = landed.row(key, 0) + pass * 16 * PANEL_ROW_BYTES;
    if (pass < PASSES) stored[pass] = *reinterpret_cast<const uint4*>(row + swizzled(key, 4 * panel + lane % 4));
  };
  UNROLL for (int pass = 0; pass < AHEAD; ++pass)
    read(pass);
  UNROLL for (int pass = 0; pass < PASSES; ++pass) {
    read(pass + AHEAD);
    char* row = block.row(key, panel) + pass * 16 * PANEL_ROW_BYTES;
    *reinterpret_cast<uint4*>(row + swizzled(key, lane % 4 * 2)) =
        fp8_to_float16<STORED>(stored[pass].x, stored[pass].y);
    *reinterpret_cast<uint4*>(row + swizzled(key, lane % 4 * 2 + 1)) =
        fp8_to_float16<STORED>(stored[pass].z, stored[pass].w);
  }
}

template <int PANELS>
INLINE void pass_on(Landing landing, Ring<STAGES>& ring, Operand<PANELS> (&blocks)[STAGES], u32 use) {
  landing.ring.wait_until_full(use);
  Barrier& full = ring.wait_until_free(use);
  widen_block(landing.blocks[use % LANDING_STAGES], blocks[use % STAGES]);
  fence_async_proxy();
  __syncwarp();
  full.arrive_once();
  landing.ring.release(use);
}

// Values run one block behind keys, which is the order in which their stages come free, and in which they are needed.
INLINE void widen_blocks(Shared& shared) {
  static_assert(!WIDENS || (K_PANELS == 2 && V_PANELS == 2), "a landed row is one swizzle wide");
  u32 tile_number = 0;
  NO_UNROLL for (int use = 0, blocks = 0;; ++use) {
    if (use == blocks) blocks += uniform(shared.wait_for_tile(tile_number++).blocks);
    if (use < blocks) pass_on(shared.landing(0), shared.k_ring, shared.k, use);
    if (use) pass_on(shared.landing(1), shared.v_ring, shared.v, use - 1);
    if (use == blocks) return;
  }
}

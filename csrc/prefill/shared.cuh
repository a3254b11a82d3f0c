// The prefill kernel's parameters and shared memory. PrefillBuild in attn_ops/_backends/cuda/configs.py defines the
// constants that are not defined here.
#pragma once
#include "common/partials.cuh"
#include "common/sequence.cuh"
#include "ptx/copy.cuh"

constexpr int TILE_ROWS = 64 * WARPGROUPS, CONSUMER_WARPS = 4 * WARPGROUPS;
constexpr int K_PANELS = ceil_div(DIM, 64), V_PANELS = ceil_div(V_DIM, 64);  // 64 columns each: one swizzle wide
constexpr u32 PANEL_ROW_BYTES = 128, Q_PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
constexpr int STAGES = 2;  // a third made nothing faster
constexpr int STORE_MATRICES = V_DIM % 32 ? 2 : 4;

struct Schedule {
  Divisor pack;       // heads of a group in one tile
  int tile_tokens;    // TILE_ROWS / pack
  int head_tiles;     // group / pack
  int min_q_len;      // shorter sequences are the decode kernel's
  int k_page_groups;  // the page strides in groups of 8 keys, if INTERLEAVED
  int v_page_groups;
  int keys_in_l2;      // how many keys and values of one head should be in use at once
  int use_counter;     // tiles come from the counter, and not in a fixed order
  int follows_decode;  // the decode kernel has cleared the counter, and may still be running
  int first_job;
  int first_row;  // of the splits in scratch; 0 if keys are never cut into splits
};

struct Params {
  TensorMap q, k, v;
  Problem problem;
  Schedule schedule;
};

// A block of keys or values in shared memory. Panel after panel is the plain order. INTERLEAVED keeps the panels of
// each 8 keys together, so that one copy brings a whole page.
template <int PANELS> struct alignas(1024) Block {
  static constexpr u32 PANEL_STRIDE = (INTERLEAVED ? 8 : BLOCK_KEYS) * PANEL_ROW_BYTES;
  static constexpr u32 GROUP_STRIDE = (INTERLEAVED ? PANELS : 1) * 8 * PANEL_ROW_BYTES;
  char bytes[PANELS * BLOCK_KEYS * PANEL_ROW_BYTES];

  INLINE char* row(u32 key, int panel) {
    return bytes + key / 8 * GROUP_STRIDE + key % 8 * PANEL_ROW_BYTES + panel * PANEL_STRIDE;
  }
};

// Query rows, and the keys that one CTA runs them over. Blocks are taken from the last down, so that the masked ones
// and the largest ALiBi scores come first.
struct alignas(16) Tile {
  int blocks;     // 0 when there are no more tiles
  int first_key;  // of the last block
  Range clear;    // keys that every row sees
  Visibility keys;
  TileRows rows;
  int kv_head, key_start;
  int partial_row;  // where in scratch the result goes; 0 for the output
};

// The scheduler is at most 2 + Q_STAGES tiles ahead of the oldest one in use, so the slots need no release.
constexpr u32 TILE_SLOTS = 8;

struct Shared {
  Block<K_PANELS> k[STAGES];
  Block<V_PANELS> v[STAGES];
  alignas(1024) char q[Q_STAGES][K_PANELS][Q_PANEL_BYTES];
  alignas(16) char staging[CONSUMER_WARPS][STORE_MATRICES * 128];
  Tile tiles[TILE_SLOTS];
  Barrier tile_ready[TILE_SLOTS], tile_wanted, v_landed, scouted;
  int first_came;
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> k_ring, v_ring;

  INLINE Tile& tile(u32 number) { return tiles[number % TILE_SLOTS]; }
  INLINE const Tile& wait_for_tile(u32 number) {
    tile_ready[number % TILE_SLOTS].wait(number / TILE_SLOTS);
    return tile(number);
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

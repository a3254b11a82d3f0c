// The prefill kernel's shared memory, and the queue through which its scheduler tells the other warps what to do.
#pragma once
#include "prefill/hidden_blocks.cuh"
#include "prefill/split_tiles.cuh"
#include "prefill/whole_tiles.cuh"
#include "ptx/copy.cuh"

constexpr int K_PANELS = ceil_div(DIM, 64), V_PANELS = ceil_div(V_DIM, 64);  // 64 columns each: one swizzle wide
constexpr u32 PANEL_ROW_BYTES = 128, Q_PANEL_BYTES = TILE_ROWS * PANEL_ROW_BYTES;
constexpr int MASK_BYTES = bytes_of(Config::MASK_DTYPE);
constexpr int GATHER_WARPS = 3, LANDING_STAGES = 2, WARP_KEYS = BLOCK_KEYS / GATHER_WARPS;
constexpr int LANDING_BYTES = WARP_KEYS * 64 * (K_PANELS + V_PANELS);

struct PrefillParams {
  TensorMap q[2], k, v;  // q's for each tiling
  Problem problem;
  PrefillSchedule schedule;
};

// A block of keys or values in shared memory. Panel after panel is the plain order. INTERLEAVED keeps the panels of
// each 8 keys together, so that one copy brings a whole page.
template <int PANELS> struct alignas(1024) Operand {
  static constexpr u32 PANEL_STRIDE = (INTERLEAVED ? 8 : BLOCK_KEYS) * PANEL_ROW_BYTES;
  static constexpr u32 OCTET_STRIDE = (INTERLEAVED ? PANELS : 1) * 8 * PANEL_ROW_BYTES;
  char bytes[PANELS * BLOCK_KEYS * PANEL_ROW_BYTES];

  INLINE char* row(u32 key, int panel) {
    return bytes + key / 8 * OCTET_STRIDE + key % 8 * PANEL_ROW_BYTES + panel * PANEL_STRIDE;
  }

  // By one warp.
  INLINE void zero(Range keys) {
    NO_UNROLL for (int key = keys.first + lane_id() / 8; key < keys.end; key += 4) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel)
        reinterpret_cast<uint4*>(row(key, panel))[lane_id() % 8] = {};
    }
  }
};

// Where a row's 16-byte chunk lies in it, under the 128-byte swizzle.
INLINE u32 swizzled(u32 row, u32 chunk) { return (chunk ^ row % 8) * 16; }

// Where TMA lands keys or values in fp8.
using Landed = Operand<1>;
struct Landing {
  Landed (&blocks)[LANDING_STAGES];
  Ring<LANDING_STAGES>& ring;
};

// For mask_block.cuh. A row has room to be misaligned, which also spreads the rows over the banks.
struct alignas(16) MaskRoom {
  char entries[16][BLOCK_KEYS * MASK_BYTES + 16];
  const char* rows[16];  // where each begins in the mask
};

// What the CTA measures before any key is loaded.
constexpr int SURVEY_THREADS = 320;
struct Survey {
  CostSpread spreads[SURVEY_THREADS / 32];
  Line<SURVEY_THREADS> lines[2];               // for each choice of gangs
  PrefillWork first_works[2][SURVEY_THREADS];  // of each thread's run
};

// The gather warps look up keys LANDING_STAGES + 1 blocks ahead, which may be as many tiles. They must not wait for a
// tile whose description waits for the consumers.
constexpr u32 TILES_AHEAD = GATHER ? LANDING_STAGES + 1 : 0;
// The scheduler is at most 2 + Q_STAGES + TILES_AHEAD tiles ahead of the oldest in use, so the queue needs no release.
constexpr u32 QUEUE_TILES = 8;
static_assert(QUEUE_TILES > 2 + Q_STAGES + TILES_AHEAD);

struct Shared {
  Operand<K_PANELS> k[STAGES];
  Operand<V_PANELS> v[STAGES];
  alignas(1024) char q[Q_STAGES][K_PANELS][Q_PANEL_BYTES];
  // Keys and values as they are stored, before they are widened.
  alignas(16) char fp8_room[GATHER_WARPS][LANDING_STAGES][FP8 ? LANDING_BYTES : 16];
  alignas(16) char staging[CONSUMER_WARPS][4 * 128];
  alignas(16) char mask_rooms[CONSUMER_WARPS][MASKED ? sizeof(MaskRoom) : 1];
  Tile tiles[QUEUE_TILES];
  RangeCursor cursor;
  TilePosition position;  // this and the next are for whole tiles what the cursor is for stream-K
  u32 tile_starts[33];
  Barrier tile_ready[QUEUE_TILES], tile_wanted, keys_sent, v_landed[2];
  Ring<Q_STAGES> q_ring;
  Ring<STAGES> k_ring, v_ring;
  Ring<LANDING_STAGES> landing_rings[2];

  // Side 0 is the keys, and side 1 the values.
  INLINE Landing landing(int side) {
    return {reinterpret_cast<Landed(*)[LANDING_STAGES]>(fp8_room)[side], landing_rings[side]};
  }

  INLINE Survey& survey() { return *reinterpret_cast<Survey*>(k); }
  INLINE Tile& tile(u32 number) { return tiles[number % QUEUE_TILES]; }
  INLINE const Tile& wait_for_tile(u32 number) {
    tile_ready[number % QUEUE_TILES].wait(number / QUEUE_TILES);
    return tile(number);
  }
};
static_assert(sizeof(Shared) <= Config::SHARED_BYTES && sizeof(Survey) <= sizeof(Shared::k) + sizeof(Shared::v));

// The scheduler's end of the queue. It also loads each tile's queries. For one thread.
struct TileQueue {
  const PrefillParams& params;
  Shared& shared;
  u32 pushed = 0, loaded = 0;

  INLINE Tile& next() { return shared.tile(pushed); }

  INLINE void push() { skip_hidden_blocks<1>(params.problem, params.schedule, next()), announce(); }

  INLINE void announce() {
    bool last = !next().blocks;
    shared.tile_ready[pushed++ % QUEUE_TILES].arrive();
    if constexpr (!TILES_AHEAD) {
      return load_queries(pushed - 1);
    } else {
      NO_UNROLL while (loaded < pushed && (last || loaded < Q_STAGES || loaded + TILES_AHEAD < pushed))
        load_queries(loaded++);
    }
  }

  INLINE void close() { next().blocks = 0, announce(); }

  INLINE void load_queries(u32 number) {
    const Tile& tile = shared.tile(number);
    if (!tile.blocks) return shared.q_ring.wait_until_free(number).arrive();
    const TensorMap& map = params.q[tile.tiling];
    int head = tile.rows.head, token = tile.rows.token, seq = params.problem.tensors.cu_seqlens_q ? 0 : tile.rows.seq;
    if (Q_STAGES == 1 && number) {  // the buffer comes free only at the last moment
      UNROLL for (int panel = 0; panel < K_PANELS; ++panel)
        map.prefetch_to_l2(panel * 64, head, token, seq);
    }
    Barrier& landed = shared.q_ring.wait_until_free(number);
    int rows = tile.pack.value * params.schedule.tilings[tile.tiling].tile_tokens.value;
    landed.arrive_expecting(K_PANELS * rows * PANEL_ROW_BYTES);
    UNROLL for (int panel = 0; panel < K_PANELS; ++panel)
      map.load(shared.q[number % Q_STAGES][panel], landed, l2_policy(false), panel * 64, head, token, seq);
  }
};

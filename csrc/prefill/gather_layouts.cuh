// How a gather warp's keys of a block get from each cache layout to the order that the products read.
// `for_each_piece` calls `visit(number, to, from, live_bytes)` for each of this lane's pieces: `to` counts from the
// start of the block, and `number` is known at compile time.
#pragma once
#include "common/paging.cuh"
#include "prefill/shared.cuh"

constexpr int STORED_BYTES = FP8 ? 1 : 2;
static_assert(!GATHER || WARP_KEYS == 16 || WARP_KEYS == 32);

// A warp's keys of one block. Lane l has the address of key l % WARP_KEYS.
struct WarpKeys {
  const char* address;
  u32 inner_stride;
  Range live;             // counted from the warp's first key
  bool addressed = true;  // false where only the pieces' places in the block are wanted

  INLINE const char* address_of(int key) const {
    if (!addressed) return nullptr;
    return reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(address), key));
  }
  INLINE bool is_live(int key) const { return u32(key - live.first) < u32(live.size()); }
};

// Rows, in pieces of 16 bytes. Adjacent lanes copy adjacent memory: along a key, or, if x-packed, ACROSS keys.
template <int COLUMNS, bool ACROSS> struct GatheredRows {
  static constexpr int PIECE_BYTES = 16, CHUNKS = 2 / STORED_BYTES;  // a piece widens to this many chunks of 8 columns
  static constexpr int ROW_BYTES = COLUMNS * STORED_BYTES, PIECES = ceil_div(ROW_BYTES, 16),
                       LANES = ACROSS ? (WARP_KEYS == 16 ? 2 : 1) : 8 / CHUNKS;  // of a key
  static constexpr int PASSES = WARP_KEYS * LANES / 32, EACH = ceil_div(PIECES, LANES), COUNT = PASSES * EACH;

  static INLINE void for_each_piece(int warp, const WarpKeys& keys, auto visit) {
    u32 lane = threadIdx.x % 32, first_key = ACROSS ? lane % WARP_KEYS : lane / LANES;
    u32 first_piece = ACROSS ? lane / WARP_KEYS : lane % LANES;
    u64 stride = ACROSS ? keys.inner_stride : 16;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      u32 key = first_key + pass * (32 / LANES);
      const char* from = (ACROSS ? keys.address : keys.address_of(key)) + first_piece * stride;
      UNROLL for (int i = 0; i < EACH; ++i) {
        u32 ahead = i * LANES * CHUNKS;  // in chunks
        u32 to = ahead / 8 * Operand<1>::PANEL_STRIDE + (warp * WARP_KEYS + key) * PANEL_ROW_BYTES +
                 swizzled(key, first_piece * CHUNKS + ahead % 8);
        // Past a row's end it still lies inside the panel.
        int bytes =
            16 * (i + 1) * LANES <= ROW_BYTES ? 16 : clamp<int>(ROW_BYTES - 16 * (first_piece + i * LANES), 0, 16);
        visit(pass * EACH + i, to, from + i * LANES * stride, keys.is_live(key) ? bytes : 0);
      }
    }
  }

  static INLINE void zero_dead_keys(char*, int, Range) {}  // they were never copied
};

// Transposed values stay so: for each run of 8 keys, 16 bytes of each column. A run never straddles pages.
constexpr u32 TRANSPOSED_RUN_BYTES = V_DIM * 16;

struct GatheredColumns {
  static constexpr int PIECE_BYTES = 8 * STORED_BYTES, EACH = V_DIM / 16, COUNT = WARP_KEYS / 16 * EACH;

  static INLINE void for_each_piece(int warp, const WarpKeys& keys, auto visit) {
    u32 lane = threadIdx.x % 32, first_column = lane / 2;
    UNROLL for (int pass = 0; pass < WARP_KEYS / 16; ++pass) {
      int key = 16 * pass + lane % 2 * 8;
      int live_bytes = key + 8 > keys.live.first ? clamp(keys.live.end - key, 0, 8) * STORED_BYTES : 0;
      const char* from = keys.address_of(key) + u64(first_column) * keys.inner_stride;
      u32 to = (warp * WARP_KEYS + key) / 8 * TRANSPOSED_RUN_BYTES + first_column * 16;
      UNROLL for (int i = 0; i < EACH; ++i)
        visit(pass * EACH + i, to + i * 256, from + u64(16 * i) * keys.inner_stride, live_bytes);
    }
  }

  // Those that share a run with the first live key. They may be NaN, which a weight of zero would not hide.
  static INLINE void zero_dead_keys(char* block, int warp, Range live) {
    if (live.first % 8 == 0) return;
    wait_for_all_copies();
    __syncwarp();
    u16* run = reinterpret_cast<u16*>(block + (warp * WARP_KEYS + live.first) / 8 * TRANSPOSED_RUN_BYTES);
    NO_UNROLL for (int i = lane_id(); i < V_DIM * 8; i += 32)
      if (i % 8 < live.first % 8) run[i] = 0;
  }
};

template <bool TRANSPOSED> struct GatheredValuesFor : GatheredRows<V_DIM, false> {};
template <> struct GatheredValuesFor<true> : GatheredColumns {};
using GatheredKeys = GatheredRows<Config::DIM, Config::K_PACKED>;
using GatheredValues = GatheredValuesFor<Config::V_TRANSPOSED>;

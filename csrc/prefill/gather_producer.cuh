// The producer for caches that TMA cannot bring straight to the products: small pages, x-packed keys, transposed values
// and fp8. Three warps each bring a third of every block, and never meet.
#pragma once
#include "prefill/gather_layouts.cuh"

// A warp's keys of a block, as the table gives them.
struct Lookup {
  Place place;
  Range live;   // counted from the warp's first key
  int kv_head;  // -1 after the last block
  bool read_once;
};

struct GatherProducer {
  const PrefillParams& params;
  const Problem& p;
  Shared& shared;
  const int warp;
  u32 tile_number = ~0u;
  int blocks_left = 0, first_key;

  INLINE Lookup look_up_next_block() {
    if (!blocks_left) {
      const Tile& tile = shared.wait_for_tile(++tile_number);
      blocks_left = tile.blocks, first_key = tile.first_key + warp * WARP_KEYS;
      if (!blocks_left) return {.kv_head = -1};
    }
    const Tile& tile = shared.tile(tile_number);
    const Range& live = tile.sequence.keys.live;
    Lookup lookup = {{},
                     {clamp(live.first - first_key, 0, WARP_KEYS), clamp(live.end - first_key, 0, WARP_KEYS)},
                     tile.kv_head,
                     bool(tile.read_once)};
    int key = first_key + lane_id() % WARP_KEYS;
    if (!p.tensors.block_table) lookup.place = unpaged_place(p, tile.rows.seq, tile.sequence, key);
    else if (key < live.end) lookup.place = look_up_key(p, tile.rows.seq, key);
    --blocks_left, first_key -= BLOCK_KEYS;
    return lookup;
  }

  // To the block itself, or, with FP8, to this lane's own places in a landing stage.
  template <class Gathered>
  INLINE void copy(void* target, const char* cache, const KeyStrides& strides, const Lookup& lookup) const {
    Place place = {valid_page(p, lookup.place.page), lookup.place.in_page};
    WarpKeys keys = {key_address(cache + lookup.kv_head * strides.head, strides, place), strides.inner, lookup.live};
    u32 base = shared_address(target);
    Gathered::for_each_piece(warp, keys, [&](int number, u32 to, const char* from, int live_bytes) {
      copy_async<Gathered::PIECE_BYTES>(base + (FP8 ? Gathered::landing_place(number) : to), from, live_bytes);
    });
  }

  template <class Gathered> INLINE void widen(char* block, const char* landing) const {
    constexpr int AHEAD = 3, WORDS = Gathered::PIECE_BYTES / 4;  // pieces that are read before they are needed
    struct alignas(4 * WORDS) Piece {
      u32 words[WORDS];
    } pieces[Gathered::COUNT];
    auto read = [&](int number) {
      if (number < Gathered::COUNT)
        pieces[number] = *reinterpret_cast<const Piece*>(landing + Gathered::landing_place(number));
    };
    UNROLL for (int number = 0; number < AHEAD; ++number) read(number);
    Gathered::for_each_piece(warp, {.addressed = false}, [&](int number, u32 to, const char*, int) {
      read(number + AHEAD);
      UNROLL for (int chunk = 0; chunk < WORDS / 2; ++chunk) {
        u32 low = pieces[number].words[2 * chunk], high = pieces[number].words[2 * chunk + 1];
        *reinterpret_cast<uint4*>(block + (to ^ 16 * chunk)) = {fp8_to_float16_pair<STORED, 0, 1>(low), fp8_to_float16_pair<STORED, 2, 3>(low), fp8_to_float16_pair<STORED, 0, 1>(high), fp8_to_float16_pair<STORED, 2, 3>(high)};
      }
    });
  }

  static INLINE void hand_over(Barrier& full) {
    if constexpr (Config::PFENCE) fence_async_proxy();
    if constexpr (!FP8) full.hold_for_copies();
    __syncwarp();
    if (lane_id() == 0) full.arrive();
  }

  // Each look-up goes out before the copies of the block before it, behind which it would queue.
  INLINE void copy_blocks() {
    Lookup next = look_up_next_block();
    NO_UNROLL for (u32 use = 0; next.kv_head >= 0; ++use) {
      Lookup lookup = next;
      next = look_up_next_block();
      Barrier& keys_full = shared.k_ring.wait_until_free(use);
      copy<GatheredKeys>(&shared.k[use % STAGES], p.tensors.k, p.layout.k, lookup);
      hand_over(keys_full);
      Barrier& values_full = shared.v_ring.wait_until_free(use);
      copy<GatheredValues>(&shared.v[use % STAGES], p.tensors.v, p.layout.v, lookup);
      GatheredValues::zero_dead_keys(shared.v[use % STAGES], warp, lookup.live);
      hand_over(values_full);
    }
    wait_for_all_copies();
  }

  // One half of a landing stage: side 0 is the keys, and side 1 the values.
  template <int SIDE> INLINE char* landing(u32 stage) const { return shared.landing[warp][stage] + FP8 * SIDE * WARP_KEYS * 64 * K_PANELS; }

  template <class Gathered, int SIDE> INLINE void send_for(u32 stage, const Lookup& lookup) const {
    if constexpr (!LANDS_BY_TMA) {
      if (lookup.kv_head >= 0) copy<Gathered>(landing<SIDE>(stage), SIDE ? p.tensors.v : p.tensors.k, SIDE ? p.layout.v : p.layout.k, lookup);
      commit_copies();
    } else if (lookup.kv_head >= 0) {
      Barrier& landed = shared.landed[warp][stage][SIDE];
      bool leader = elect_one();
      if (leader) landed.arrive_expecting(WARP_KEYS * PANEL_ROW_BYTES);
      UNROLL for (int key = 0; key < WARP_KEYS; key += COPY_KEYS) {
        int page = __shfl_sync(ALL_LANES, valid_page(p, lookup.place.page), key), in_page = __shfl_sync(ALL_LANES, lookup.place.in_page, key);
        if (leader) (SIDE ? params.v : params.k).load(landing<SIDE>(stage) + key * PANEL_ROW_BYTES, landed, l2_policy(lookup.read_once), 0, in_page, lookup.kv_head, page);
      }
    }
  }

  template <int SIDE> INLINE void wait_for_landing(u32 stage, u32 use) const {
    if constexpr (LANDS_BY_TMA) shared.landed[warp][stage][SIDE].wait(use / LANDING_STAGES);
    else wait_for_copies<2 * LANDING_STAGES - 1>();
  }

  // A landing stage is refilled as soon as it has been widened. Values run one block behind keys, which is the order in
  // which their stages come free, and in which they are needed.
  INLINE void widen_blocks() {
    constexpr int ON_THEIR_WAY = LANDING_STAGES + 1;
    int live[ON_THEIR_WAY];  // of blocks `use - 1` onward, as `first | end << 8`; -1 for no block
    UNROLL for (int& keys : live) keys = -1;
    Lookup values = {.kv_head = -1}, next = look_up_next_block();
    NO_UNROLL for (int use = -LANDING_STAGES; use <= 0 || live[0] >= 0; ++use) {
      Lookup keys = next;
      if (keys.kv_head >= 0) next = look_up_next_block();
      u32 stage = u32(use) % LANDING_STAGES;
      if (live[1] >= 0) {
        wait_for_landing<0>(stage, use);
        Barrier& full = shared.k_ring.wait_until_free(use);
        widen<GatheredKeys>(shared.k[u32(use) % STAGES].bytes, landing<0>(stage));
        hand_over(full);
      }
      send_for<GatheredKeys, 0>(stage, keys);
      if (live[0] >= 0) {
        wait_for_landing<1>(stage, use - 1);
        Barrier& full = shared.v_ring.wait_until_free(use - 1);
        Operand<V_PANELS>& block = shared.v[u32(use - 1) % STAGES];
        widen<GatheredValues>(block.bytes, landing<1>(stage));
        GatheredValues::zero_dead_keys(block, warp, {live[0] & 255, live[0] >> 8});
        hand_over(full);
      }
      send_for<GatheredValues, 1>(stage, values);
      UNROLL for (int i = 1; i < ON_THEIR_WAY; ++i) live[i - 1] = live[i];
      live[ON_THEIR_WAY - 1] = keys.kv_head >= 0 ? keys.live.first | keys.live.end << 8 : -1, values = keys;
    }
  }
};

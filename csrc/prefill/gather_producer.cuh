// The producer for caches that TMA cannot read: small pages, x-packed keys, transposed values, and fp8 that is not for
// widener.cuh. Three warps each bring a third of every block with cp.async, and never meet. Dead keys are not read, and
// arrive as zeros.
#pragma once
#include "prefill/gather_layouts.cuh"

// A warp's keys of a block, as the table gives them.
struct Lookup {
  Place place;
  Range live;   // counted from the warp's first key
  int kv_head;  // -1 after the last block
};

struct GatherProducer {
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
    Lookup lookup = {
        {}, {clamp(live.first - first_key, 0, WARP_KEYS), clamp(live.end - first_key, 0, WARP_KEYS)}, tile.kv_head};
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
      u32 landing = (32 * number + lane_id()) * Gathered::PIECE_BYTES;
      copy_async<Gathered::PIECE_BYTES>(base + (FP8 ? landing : to), from, live_bytes);
    });
  }

  template <class Gathered> INLINE void widen(char* block, const char* landing) const {
    constexpr int AHEAD = 3, WORDS = Gathered::PIECE_BYTES / 4;  // pieces that are read before they are needed
    struct alignas(4 * WORDS) Piece {
      u32 words[WORDS];
    } pieces[Gathered::COUNT];
    auto read = [&](int number) {
      if (number < Gathered::COUNT) pieces[number] = reinterpret_cast<const Piece*>(landing)[32 * number + lane_id()];
    };
    UNROLL for (int number = 0; number < AHEAD; ++number)
      read(number);
    Gathered::for_each_piece(warp, {.addressed = false}, [&](int number, u32 to, const char*, int) {
      read(number + AHEAD);
      UNROLL for (int chunk = 0; chunk < WORDS / 2; ++chunk) {
        const u32* words = pieces[number].words + 2 * chunk;
        *reinterpret_cast<uint4*>(block + (to ^ 16 * chunk)) = fp8_to_float16<STORED>(words[0], words[1]);
      }
    });
  }

  static INLINE void hand_over(Barrier& full) {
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
      GatheredValues::zero_dead_keys(shared.v[use % STAGES].bytes, warp, lookup.live);
      hand_over(values_full);
    }
    wait_for_all_copies();
  }

  // A landing stage is refilled as soon as it has been widened. Values run one block behind keys, which is the order in
  // which their stages come free, and in which they are needed.
  INLINE void widen_blocks() {
    constexpr int VALUES_OFFSET = WARP_KEYS * 64 * K_PANELS, ON_THEIR_WAY = LANDING_STAGES + 1;
    int first_live[ON_THEIR_WAY];  // of blocks `use - 1` onward; -1 for no block
    UNROLL for (int& first : first_live)
      first = -1;
    Lookup values = {.kv_head = -1}, next = look_up_next_block();
    NO_UNROLL for (int use = -LANDING_STAGES; use <= 0 || first_live[0] >= 0; ++use) {
      Lookup keys = next;
      if (keys.kv_head >= 0) next = look_up_next_block();
      char* landing = shared.fp8_room[warp][u32(use) % LANDING_STAGES];
      if (first_live[1] >= 0) {
        wait_for_copies<2 * LANDING_STAGES - 1>();
        Barrier& full = shared.k_ring.wait_until_free(use);
        widen<GatheredKeys>(shared.k[u32(use) % STAGES].bytes, landing);
        hand_over(full);
      }
      if (keys.kv_head >= 0) copy<GatheredKeys>(landing, p.tensors.k, p.layout.k, keys);
      commit_copies();
      if (first_live[0] >= 0) {
        wait_for_copies<2 * LANDING_STAGES - 1>();
        Barrier& full = shared.v_ring.wait_until_free(use - 1);
        char* block = shared.v[u32(use - 1) % STAGES].bytes;
        widen<GatheredValues>(block, landing + VALUES_OFFSET);
        GatheredValues::zero_dead_keys(block, warp, {first_live[0]});
        hand_over(full);
      }
      if (values.kv_head >= 0) copy<GatheredValues>(landing + VALUES_OFFSET, p.tensors.v, p.layout.v, values);
      commit_copies();
      UNROLL for (int i = 1; i < ON_THEIR_WAY; ++i)
        first_live[i - 1] = first_live[i];
      first_live[ON_THEIR_WAY - 1] = keys.kv_head >= 0 ? keys.live.first : -1, values = keys;
    }
  }
};

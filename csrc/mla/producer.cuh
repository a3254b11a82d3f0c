// Each output warp also loads one octet of every use. TMA brings 8 live keys that lie together. Everything else comes
// by cp.async, which reads no dead row and leaves zeros for it: queries, small pages, fp8, and the ends of a sequence.
#pragma once
#include "common/paging.cuh"
#include "mla/shared.cuh"

enum class Cargo { none, queries, keys };

// Lane l has row l / 4 of the octet.
struct MlaLookup {
  Cargo cargo = Cargo::none;
  Place place = {0, -1};  // of a key, or a query's token and head; `in_page` is negative for a dead row
  int seq = 0;

  INLINE static MlaLookup of_query(const MlaSchedule& schedule, const TileRows& rows, int index) {
    Row row(rows, schedule.pack, index);
    return {Cargo::queries, {row.exists ? row.token : 0, row.exists ? row.head : -1}, rows.seq};
  }

  INLINE bool is_live() const { return place.in_page >= 0; }
};

// The way through the queue's uses. Within a tile it reads no shared memory, which wgmma keeps slow.
struct Lookups {
  u32 tile_number = 0;
  int blocks_left = 0, first_key = 0, key_step = 0, seq = 0;
  Range live = {};

  INLINE MlaLookup next(const MlaParams& params, MlaShared& shared, int warp) {
    const Problem& p = params.problem;
    int index = 8 * warp + thread_now() % 32 / 4;
    if (blocks_left) {
      MlaLookup lookup = {.cargo = Cargo::keys, .seq = seq};
      if (int key = first_key + index; key >= live.first && key < live.end)
        lookup.place = p.tensors.block_table ? look_up_key(p, seq, key) : Place{seq, key};
      --blocks_left, first_key += key_step;
      return lookup;
    }
    const MlaTile& tile = shared.wait_for_tile(tile_number);
    blocks_left = uniform(tile.blocks), first_key = uniform(tile.first_key), seq = uniform(tile.rows.seq);
    key_step = uniform(tile.key_step);
    live = {uniform(tile.sequence.keys.live.first), uniform(tile.sequence.keys.live.end)};
    if (!blocks_left) return {};
    ++tile_number;
    return MlaLookup::of_query(params.schedule, tile.rows, index);
  }
};

struct Producer {
  // fp8 lands in the second half of its octet, panel after panel, and so stays ahead of what `widen` writes.
  static constexpr u32 LANDING = OCTET_BYTES / 2, LANDING_PANEL_BYTES = PANEL_BYTES / 2;

  const MlaParams& params;
  MlaShared& shared;
  const int warp;

  Lookups lookups = {};
  MlaLookup next = {}, after_next = {};
  u32 were_keys = 0;       // bit n is for the copy n before the last
  u32 partner_phases = 0;  // a bit for each stage

  INLINE char* octet(u32 use) const { return shared.stages[use % STAGES][warp]; }

  INLINE const char* source() const {
    const Problem& p = params.problem;
    auto [page, in_page] = next.place;
    if (next.cargo == Cargo::keys) return key_address(p.tensors.k, p.layout.k, {valid_page(p, page), max(in_page, 0)});
    return reinterpret_cast<const char*>(p.tensors.q + p.layout.q(next.seq, page, max(in_page, 0)));
  }

  // Eight lanes to a row, so that each reads whole cache lines.
  INLINE void gather(u32 use) const {
    const MlaSchedule& schedule = params.schedule;
    bool queries_once = use < GUESSED_USES ? schedule.guess_once : schedule.queries_once;
    u64 policy = l2_policy(uniform(next.cargo == Cargo::queries && queries_once));
    u64 address = reinterpret_cast<u64>(source());
    u32 live = __ballot_sync(ALL_LANES, next.is_live()), lane = thread_now() % 32, chunk = lane % 8;
    u32 start = not_uniform(shared_address(octet(use)));
    NO_UNROLL for (u32 half = 0; half < 2; ++half) {
      u32 row = 4 * half + lane / 8, to = start + in_panel(row, chunk);
      const char* from = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, address, 4 * row)) + 16 * chunk;
      UNROLL for (u32 panel = 0; panel < PANELS; ++panel)
        copy_async<16>(to + panel * PANEL_BYTES, from + panel * 128, live >> 4 * row & 1 ? 16 : 0, policy);
    }
    shared.landed[use % STAGES].hold_for_copies();
    __syncwarp();
    shared.landed[use % STAGES].arrive_once();
  }

  INLINE void gather_fp8(u32 use) const {
    u32 lane = thread_now() % 32, to = shared_address(octet(use)) + LANDING + 16 * lane;
    const char* from = source() + lane % 4 * 16;
    UNROLL for (u32 panel = 0; panel < PANELS; ++panel)
      copy_async<16>(to + panel * LANDING_PANEL_BYTES, from + panel * 64, next.is_live() ? 16 : 0);
  }

  // A pair of CTAs has the same keys. Each loads every other octet for both, once the other has room for it.
  INLINE void copy_whole(u32 use) {
    u32 stage = use % STAGES, page = valid_page(params.problem, next.place.page);
    int from = page * params.schedule.page_octets + u32(next.place.in_page) / 8;  // the same in all lanes
    Barrier &landed = shared.landed[stage], &partner_ready = shared.partner_ready[stage][warp / 2];
    u64 policy = l2_policy(params.schedule.keys_once && (use >= GUESSED_USES || params.schedule.guess_once));
    bool loads = !Config::PAIRED || warp % 2 == blockIdx.x % 2;
    if (Config::PAIRED && loads) partner_ready.wait(partner_phases >> stage), partner_phases ^= 1 << stage;
    if (!elect_one()) return;
    landed.arrive_expecting(OCTET_BYTES);
    if (!loads) partner_ready.arrive_at(warp % 2);
    else if (Config::PAIRED) params.k.multicast(0b11, octet(use), landed, policy, 0, 0, 0, from, 0);
    else params.k.load(octet(use), landed, policy, 0, 0, 0, from, 0);
  }

  // Of the copy before the last.
  INLINE void widen(u32 use) const {
    u32 lane = (Config::INVARIANT ? thread_now() : threadIdx.x) % 32;  // its store has no registers to spare
    u32 first = in_panel(lane / 4, lane % 4 * 2);
    const uint4* landing = reinterpret_cast<uint4*>(octet(use) + LANDING) + lane;
    auto chunk = [&](u32 panel, u32 half) -> uint4& {
      return *reinterpret_cast<uint4*>(octet(use) + (first ^ 16 * half) + panel * PANEL_BYTES);
    };
    wait_for_copies<1>();
    uint4 bytes[PANELS] = {landing[0]};
    UNROLL for (u32 panel = 0; panel < PANELS; ++panel) {
      if (panel + 1 < PANELS) bytes[panel + 1] = landing[(panel + 1) * LANDING_PANEL_BYTES / 16];
      __syncwarp();
      chunk(panel, 0) = fp8_to_float16<STORED>(bytes[panel].x, bytes[panel].y);
      chunk(panel, 1) = fp8_to_float16<STORED>(bytes[panel].z, bytes[panel].w);
    }
    __syncwarp();
  }

  // Passes what `load` has widened to the score warps.
  INLINE void announce(u32 use) const { shared.landed[use % STAGES].arrive_once(were_keys & 2); }

  // The use's stage must be free. The score warps fence what cp.async and `widen` have written.
  INLINE void load(u32 use) {
    bool keys = next.cargo == Cargo::keys;
    if (FP8 && keys) gather_fp8(use);
    else if (Config::TMA && keys && __all_sync(ALL_LANES, next.is_live())) copy_whole(use);
    else if (next.cargo != Cargo::none) gather(use);
    __syncwarp();
    if constexpr (FP8) {
      commit_copies();
      were_keys = were_keys << 1 | keys;
      if (were_keys & 2) widen(use - 1);
    }
  }

  // The queries and first block of the CTA's fixed part, after one round trip for the length and the table. If the
  // batch takes stream-K instead, this keeps DRAM busy, and leaves them in L2 for whichever CTA they fall to.
  INLINE void load_guess() {
    const auto& [_, p, schedule] = params;
    FixedPart part(schedule, blockIdx.x);
    int index = 8 * warp + thread_now() % 32 / 4, key = part.part * BLOCK_KEYS + index;
    int seq = min(part.seq, p.layout.batch - 1);
    int most = part.seq == seq && !p.layout.has_bounds ? p.layout.capacity : 0;
    Index length = p.layout.seq_lens.load(p.tensors.seq_lens, seq, most);
    Place place = p.tensors.block_table && key < most ? look_up_key(p, seq, key) : Place{seq, key};

    TileRows rows = rows_of_tile(p, schedule, seq, part.likely_queries(p, schedule), part.index);
    if (part.part >= schedule.eager_parts) most = uniform(length.clamped(most));
    if (part.seq != seq || part.part * BLOCK_KEYS >= max(most, 1)) rows.tokens = 0;
    next = MlaLookup::of_query(schedule, rows, index);
    named_sync(SET_UP, 32 * (1 + OUTPUT_WARPS));
    load(0);
    next = {Cargo::keys, key < length.clamped(most) ? place : Place{0, -1}, seq};
    if (Config::PAIRED) cluster_wait();
    load(1);
  }

  // Two uses ahead of the copies, so that they never wait for the table.
  INLINE void look_ahead() {
    next = after_next, after_next = lookups.next(params, shared, warp);
    __syncwarp();
  }
};

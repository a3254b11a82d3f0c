// A consumer warp's 16 rows of one partial block of `attn_mask`, on their way from global memory to its scores. TMA
// could not read them, since a mask's rows may begin at any address: each is copied from the 16-byte boundary below it.
#pragma once
#include "prefill/scores.cuh"

struct MaskBlock {
  static constexpr int CHUNKS = BLOCK_KEYS * MASK_BYTES / 16 + !Config::ALIGNED_MASK;
  const Problem& p;
  const BlockStates& states;
  MaskRoom& room;

  static INLINE u32 misalignment(const char* row) { return Config::ALIGNED_MASK ? 0 : u64(row) % 16; }

  // Rows that are padding borrow the tile's first.
  INLINE void begin_tile(const Tile& tile) const {
    Row row(tile.rows, tile.pack, consumer_warp() * 16 + lane_id() % 16);
    int token = row.exists ? row.token : tile.rows.token, head = row.exists ? row.head : tile.rows.head;
    if (lane_id() < 16) room.rows[lane_id()] = p.tensors.attn_mask + p.layout.attn_mask(tile.rows.seq, token, head);
    __syncwarp();
  }

  // Eight lanes share a row. What lies past its end is masked later.
  INLINE void fetch(int first_key) const {
    int first_byte = lane_id() % 8 * 16;
    UNROLL for (int row = lane_id() / 8, pass = 0; pass < 4; ++pass, row += 4) {
      const char* from = room.rows[row] - misalignment(room.rows[row]) + i64(first_key) * MASK_BYTES + first_byte;
      UNROLL for (int chunk = 0; chunk < CHUNKS; chunk += 8)
        if (chunk + 8 <= CHUNKS || lane_id() % 8 < CHUNKS - chunk)
          copy_async<16>(shared_address(room.entries[row]) + first_byte + 16 * chunk,
                         states.readable(p, from + 16 * chunk), 16);
    }
  }

  // An additive mask leaves scores in natural units, where no finite bias overflows. `to_natural` takes them there.
  INLINE void apply(Scores& s, bool partial, float to_natural) const {
    if (!partial) {
      if constexpr (ADDITIVE) {
        UNROLL for (float& score : s)
          score *= to_natural;
      }
      return;
    }
    wait_for_all_copies();
    __syncwarp();
    if constexpr (ADDITIVE) {
      // A row that sees no key may have NaN in q, and so in every score, which adding -inf would not hide.
      if (__any_sync(ALL_LANES, !isfinite(s[0] + s[2])))
        for_each_entry(s, [](float score, u32 entry) { return bias(entry) == MINUS_INFINITY ? 0 : score; });
      for_each_entry(s, [=](float score, u32 entry) { return fmaf(score, to_natural, bias(entry)); });
    } else {
      for_each_entry(s, [](float score, u32 entry) { return entry ? score : MINUS_INFINITY; });
    }
    __syncwarp();
  }

  static INLINE float bias(u32 entry) {
    return MASK_BYTES == 4 ? __uint_as_float(entry) : widen<Config::MASK_DTYPE>(entry);
  }

  INLINE void for_each_entry(Scores& s, auto change) const {
    forget_loads();
    UNROLL for (int r = 0; r < 2; ++r) {
      int row = lane_id() / 4 + 8 * r;
      const char* entries = room.entries[row] + misalignment(room.rows[row]) + lane_column() * MASK_BYTES;
      UNROLL for (int j = 0; j < BLOCK_KEYS / 8; ++j) {
        u32 pair[2];
        read_pair(pair, entries + 8 * j * MASK_BYTES);
        UNROLL for (int c = 0; c < 2; ++c)
          s[4 * j + 2 * r + c] = change(s[4 * j + 2 * r + c], pair[c]);
      }
    }
  }

  static INLINE void read_pair(u32 (&pair)[2], const char* from) {
    if constexpr (MASK_BYTES == 4) {
      pair[0] = reinterpret_cast<const u32*>(from)[0], pair[1] = reinterpret_cast<const u32*>(from)[1];
    } else if constexpr (!Config::ALIGNED_MASK) {
      UNROLL for (int c = 0; c < 2; ++c)
        pair[c] = MASK_BYTES == 2 ? reinterpret_cast<const u16*>(from)[c] : u8(from[c]);
    } else if constexpr (MASK_BYTES == 2) {
      u32 both = *reinterpret_cast<const u32*>(from);
      pair[0] = both & 0xffff, pair[1] = both >> 16;
    } else {
      u32 both = *reinterpret_cast<const u16*>(from);
      pair[0] = both & 0xff, pair[1] = both & 0xff00;
    }
  }
};

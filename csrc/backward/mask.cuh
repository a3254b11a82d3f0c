// What `attn_mask` and `key_ranges` do to a consumer warp's 16 keys in one tile. Both lie by query, so the warp reads
// them by rows, and transposes. It does so while the tile's first products run.
#pragma once
#include "backward/fragment.cuh"
#include "ptx/mma.cuh"

// Chunks of 16 bytes that hold a row's entries for 16 keys. Up to two go through shared memory.
constexpr int MASK_CHUNKS = bytes_of(MASK) + !Config::ALIGNED_MASK;
constexpr bool STAGED = Config::ATTN_MASK && MASK_CHUNKS <= 2;

// A bit for each byte that is not zero.
INLINE u32 true_bits(uint4 chunk) {
  const u32 words[] = {chunk.w, chunk.z, chunk.y, chunk.x};
  u32 bits = 0;
  UNROLL for (u32 word : words)
    bits = __funnelshift_l(((((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080) * 0x00204081, bits, 4);
  return bits;
}

// Lane l has 16 keys' bits for row l, and above them for row l + 32. Gives a word of `ScoreBits`.
INLINE u32 transpose_bits(u32 rows) {
  u32 word = 0;
  UNROLL for (int n = 0; n < 8; ++n) {
    u32 fetched = __shfl_sync(ALL_LANES, rows, n / 2 * 8 + n % 2 + first_query_of_thread());
    word |= (fetched >> lane_id() / 4 & 0x01010101) << n;
  }
  return word;
}

struct TileMask {
  const BackwardParams& params;
  const Job& job;
  const Iteration& at;
  const u32 flags;      // a step's
  const void* staging;  // 2 KB of the warp's own, in each of a tile's panels
  ScoreBits seen = {};  // by all but an additive mask
  const Problem& p = params.problem;

  // With both modifications the compiler would hoist what masked and unmasked tiles have in common, and spill it.
  INLINE bool applies() const { return flags & (Step::EDGE | Step::PARTIAL) || (Config::SOFTCAP && Config::ALIBI); }

  INLINE int first_key() const { return job.block * BLOCK_KEYS + first_key_of_warp(); }
  INLINE const char* entries_of(int row) const {
    u32 query = min(at.query + row, job.q_len - 1), stride = p.layout.attn_mask.token;
    return p.tensors.attn_mask + p.layout.attn_mask(job.seq, 0, at.head) + u64(query) * stride;
  }

  // As 8x8 matrices, whose rows are swizzled to spare bank conflicts. `first_row` is a multiple of 16.
  INLINE const char* staged(u32 first_row, u32 row, u32 chunk) const {
    u32 offset = row / 8 * 256 + chunk * 128 + (row % 8 ^ chunk * 4) * 16;
    return static_cast<const char*>(staging) + offset + first_row / 64 * GradScores::STRIDE + first_row % 64 * 32;
  }

  // What lies past the end of a row is copied too, but those keys are dead.
  INLINE void start_reading() const {
    if (STAGED && flags & Step::PARTIAL) {
      int row = lane_id() / MASK_CHUNKS, chunk = lane_id() % MASK_CHUNKS;
      UNROLL for (int first_row = 0; first_row < TILE_ROWS; first_row += 32 / MASK_CHUNKS) {
        const char* from = entries_of(first_row + row) + i64(first_key()) * bytes_of(MASK) + 16 * chunk;
        if (!Config::ALIGNED_MASK) from = chunk_of(from);
        copy_async<16>(shared_address(staged(first_row, row, chunk)),
                       params.layout.states.readable(params.problem, from), 16);
      }
    }
  }

  // These two give a bit for each of the warp's keys, in the lane's row from `first_row`.
  INLINE u32 in_bool_mask(int first_row) const {
    auto bits_of = [&](int chunk) {
      return true_bits(*reinterpret_cast<const uint4*>(staged(first_row, lane_id(), chunk)));
    };
    if constexpr (Config::ALIGNED_MASK) return bits_of(0);
    else return (bits_of(0) | bits_of(1) << 16) >> u64(entries_of(first_row + lane_id())) % 16;
  }
  INLINE u32 in_range(int first_row) const {
    int query = at.query + first_row + lane_id();
    Range keys = job.keys.seen_by(query);
    int token = (p.tensors.cu_seqlens_q ? job.first_token : 0) + min(query, job.q_len - 1);
    if constexpr (Config::KEY_RANGES) keys = keys & key_range_of(p, job.seq, token);
    auto below = [&](int key) { return (1u << clamp(key - first_key(), 0, 16)) - 1; };
    return below(max(keys.end, 0)) & ~below(keys.first);
  }

  INLINE void finish_reading() {
    if (SPARSE && applies()) {
      if constexpr (STAGED) wait_for_all_copies(), __syncwarp();
      UNROLL for (int word = 0; word < TILE_ROWS / 64; ++word) {
        u32 rows = ~0u;
        if (STAGED && !ADDITIVE && flags & Step::PARTIAL)
          rows = __byte_perm(in_bool_mask(64 * word), in_bool_mask(64 * word + 32), 0x5410);
        if (flags & Step::EDGE) rows &= in_range(64 * word) | in_range(64 * word + 32) << 16;
        seen.words[word] = ADDITIVE && !(flags & Step::EDGE) ? ~0u : transpose_bits(rows);
      }
      seen.pin();
    }
  }

  // For the thread's values 8 j to 8 j + 7.
  INLINE void get_biases(int j, float (&biases)[8]) const {
    if constexpr (STAGED) {
      u32 pairs[4] = {}, row = shared_address(staged(16 * j, lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2));
      if (flags & Step::PARTIAL) load_matrices_transposed(pairs, row);
      UNROLL for (int i = 0; i < 8; ++i)
        biases[i] = widen<MASK>(pairs[i / 2] >> i % 2 * 16);
    } else {
      UNROLL for (int i = 0; i < 8; ++i) {
        int key = min(first_key() + lane_id() / 4 + key_of(i), job.k_len - 1);
        biases[i] = load_bias(entries_of(16 * j + first_query_of_thread() + query_of(i)), key);
      }
    }
  }
};

// Sorts the blocks of `attn_mask` into hidden, clear and partial, for the attention kernel that follows. A CTA reads
// one block of one tile in aligned chunks of 16 bytes, and stops as soon as it knows that the block is partial.
#include "common/block_states.cuh"

constexpr Dtype MASK = Config::MASK_DTYPE;
constexpr int ENTRY_BYTES = bytes_of(MASK), LOADS_AT_ONCE = 4;

struct ClassifySchedule {
  BlockStates states;
  Divisor blocks, tiles, head_sets;  // how many the mask has of its own
  Divisor tile_heads, row_chunks;    // the latter is the most that a row of a block touches
  int tile_tokens, first_token, block_keys;
  int tokens;  // of the mask
};

struct ClassifyParams {
  Problem problem;
  ClassifySchedule schedule;
};

// Each is nonzero once some entry is so.
struct Findings {
  u32 seen = 0, changed = 0;  // `changed`: false, or a bias other than 0

  INLINE void add(u32 word, u32 wanted_bytes) {
    if constexpr (MASK == Dtype::boolean) {
      u32 others_true = word | ~wanted_bytes;
      seen |= word & wanted_bytes, changed |= (others_true - 0x01010101) & ~others_true & 0x80808080;
    } else {
      constexpr u32 HIDDEN = MASK == Dtype::float16 ? 0xfc00fc00 : MASK == Dtype::bfloat16 ? 0xff80ff80 : 0xff800000;
      constexpr u32 MAGNITUDES = ENTRY_BYTES == 2 ? 0x7fff7fff : 0x7fffffff;
      seen |= (word ^ HIDDEN) & wanted_bytes, changed |= word & MAGNITUDES & wanted_bytes;
    }
  }

  // Bytes `first` up to `end` of the chunk.
  INLINE void add(const uint4& chunk, int first, int end) {
    const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
    auto from_byte = [](int byte) { return __funnelshift_lc(0, ~0u, 8 * max(byte, 0)); };
    UNROLL for (int i = 0; i < 4; ++i)
      add(words[i], from_byte(first - 4 * i) & ~from_byte(end - 4 * i));
  }
};

// A row's last chunk may reach past the end of the tensor.
INLINE uint4 load_chunk(const char* from, int row_bytes_left) {
  if (row_bytes_left >= 16) return *reinterpret_cast<const uint4*>(from);
  u32 words[4] = {};
  UNROLL for (int byte = 0; byte < 15; ++byte)
    if (byte < row_bytes_left) words[byte / 4] |= u32(u8(from[byte])) << byte % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

extern "C" __global__ void __launch_bounds__(256) attn_ops_classify(const __grid_constant__ ClassifyParams params) {
  const auto& [p, schedule] = params;
  auto take = [rest = int(blockIdx.x)](const Divisor& count) mutable {
    int before = rest;
    return rest = count.divide(rest), before - rest * count.value;
  };
  int block = take(schedule.blocks), tile = take(schedule.tiles), head_set = take(schedule.head_sets);
  int seq = schedule.head_sets.divide(schedule.tiles.divide(schedule.blocks.divide(blockIdx.x)));
  int token = schedule.first_token + tile * schedule.tile_tokens, key = block * schedule.block_keys;
  int tokens = min(token + schedule.tile_tokens, schedule.tokens) - max(token, 0);
  int chunks = tokens * schedule.tile_heads.value * schedule.row_chunks.value;
  int row_bytes = min(p.layout.capacity - key, 2 * schedule.block_keys) * ENTRY_BYTES;
  int block_bytes = min(row_bytes, schedule.block_keys * ENTRY_BYTES);
  const char* corner = p.tensors.attn_mask + i64(key) * ENTRY_BYTES +
                       p.layout.attn_mask(seq, max(token, 0), head_set * schedule.tile_heads.value);
  pdl_launch_dependents();
  pdl_wait();

  Findings found;
  u8 state = 0;
  NO_UNROLL for (int next = 0; next < chunks && state != (BLOCK_SEEN | BLOCK_PARTIAL);
                  next += LOADS_AT_ONCE * blockDim.x) {
    uint4 loaded[LOADS_AT_ONCE] = {};
    int starts[LOADS_AT_ONCE];  // of each chunk, counted from the block's first byte in its row
    UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) {
      int index = next + i * blockDim.x + threadIdx.x, row = schedule.row_chunks.divide(index);
      int row_token = schedule.tile_heads.divide(row);
      const char* first = corner + p.layout.attn_mask(0, row_token, row - row_token * schedule.tile_heads.value);
      starts[i] = index < chunks ? (index - row * schedule.row_chunks.value) * 16 - int(u64(first) % 16) : block_bytes;
      if (starts[i] < block_bytes) loaded[i] = load_chunk(first + starts[i], row_bytes - starts[i]);
    }
    UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i)
      found.add(loaded[i], -starts[i], block_bytes - starts[i]);
    state = __syncthreads_or(found.seen) ? BLOCK_SEEN | (__syncthreads_or(found.changed) ? BLOCK_PARTIAL : 0) : 0;
  }
  if (threadIdx.x == 0) p.tensors.scratch[schedule.states.offset + blockIdx.x] = state;
  if (blockIdx.x == 0 && threadIdx.x < 16) {
    const char *end = schedule.states.mask_end(p), *byte = chunk_of(end) + threadIdx.x;
    schedule.states.tail_copy(p)[threadIdx.x] = byte < end ? *byte : 0;
  }
}

// A block of 16 keys and values in shared memory: how it gets there from each cache layout, and how it is read back as
// the left operand of a product.
#pragma once
#include "common/paging.cuh"
#include "decode/params.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

// Transposed fp8 values reach a lane as four adjacent keys where the product wants two pairs, eight apart. The keys
// are read in an order to match.
constexpr bool SHUFFLED_KEYS = FP8 && Config::V_TRANSPOSED;
INLINE int key_of_row(u32 row) { return SHUFFLED_KEYS ? row % 8 / 2 * 4 + row % 2 + row / 8 * 2 : row; }

// Where a block lies in the cache. If blocks can straddle pages, lane l has the place of key l % 16.
struct Source {
  Place place;
  int live_keys;
  u64 policy;

  INLINE const char* key(const char* head, const KeyStrides& strides, int index) const {
    if (WHOLE_BLOCKS) return key_address(head, strides, {place.page, place.in_page + index});
    return key_address(head, strides,
                       {__shfl_sync(ALL_LANES, place.page, index), __shfl_sync(ALL_LANES, place.in_page, index)});
  }
};

// Keys or values in 16-byte chunks, in the cache's own order: one row a key, swizzled against bank conflicts, or, for
// x-packed keys (ACROSS), one chunk of every key after another. Adjacent lanes copy adjacent memory either way.
template <int COLUMNS, bool ACROSS> struct KeyRows {
  static constexpr int CHUNKS = COLUMNS * STORED_BYTES / 16, PITCH = ceil_div(CHUNKS, 8) * 128;
  alignas(128) char bytes[BLOCK_KEYS * PITCH];

  // Chunk `index + ahead`, where `ahead` is known at compile time and `index + ahead % 8` stays below 8.
  static INLINE u32 chunk(u32 key, u32 index, int ahead) {
    if (ACROSS) return ((index + ahead) * BLOCK_KEYS + key) * 16;
    return key * PITCH + ((index + ahead % 8) ^ key % 8) * 16 + ahead / 8 * 128;
  }

  static INLINE void fetch(u32 to, const Source& source, const char* head, const KeyStrides& strides) {
    constexpr int LANES = ACROSS ? 2 : CHUNKS < 8 ? 4 : 8;  // that share a key
    u32 first_key = ACROSS ? lane_id() % 16 : lane_id() / LANES;
    u32 first_chunk = ACROSS ? lane_id() / 16 : lane_id() % LANES;
    u64 chunk_stride = ACROSS ? strides.inner : 16;
    UNROLL for (int pass = 0; pass < LANES / 2; ++pass) {
      int key = first_key + pass * (32 / LANES), live_bytes = key < source.live_keys ? 16 : 0;
      const char* from = source.key(head + first_chunk * chunk_stride, strides, key);
      UNROLL for (int i = 0; i < CHUNKS; i += LANES)
        if (i + LANES <= CHUNKS || first_chunk + i < CHUNKS)
          copy_async<16>(to + chunk(key, first_chunk, i), from + i * chunk_stride, live_bytes, source.policy);
    }
  }

  INLINE void zero_first_keys(int count) {
    NO_UNROLL for (int i = lane_id(); i < count * PITCH / 16; i += 32)
      reinterpret_cast<uint4*>(bytes)[i] = {};
  }

  // Calls `use(i, a)` with columns 16 * i onward as a[key][column]. In fp8, lane l's are 4 * (l % 4) to the next three.
  template <class Use> INLINE void read_by_key(Use use) const {
    UNROLL for (int i = 0; i < CHUNKS; i += 2) {
      u32 m[4];
      load_matrices(m, shared_address(bytes) + chunk(key_of_row(lane_id() % 16), lane_id() / 16, i));
      if constexpr (!FP8) {
        use(i / 2, m);
      } else {
        UNROLL for (int half = 0; half < 2 && i + half < CHUNKS; ++half) {
          u32 upper = m[2 * half], lower = m[2 * half + 1];
          use(i + half, {fp8_to_float16_pair<STORED, 0, 1>(upper), fp8_to_float16_pair<STORED, 0, 1>(lower),
                         fp8_to_float16_pair<STORED, 2, 3>(upper), fp8_to_float16_pair<STORED, 2, 3>(lower)});
        }
      }
    }
  }

  // Calls `use(i, a)` with columns 16 * i onward as a[column][key], in the order of `column_of_row`.
  template <class Use> INLINE void read_by_column(Use use) const {
    UNROLL for (int i = 0; i < CHUNKS; i += 2) {
      u32 m[4];
      load_matrices_transposed(m, shared_address(bytes) + chunk(lane_id() % 16, lane_id() / 16, i));
      if constexpr (!FP8) {
        use(i / 2, {m[0], m[2], m[1], m[3]});
      } else {
        UNROLL for (int half = 0; half < 2 && i + half < CHUNKS; ++half) {
          u32 early = m[2 * half], late = m[2 * half + 1];  // two keys of two columns each
          use(i + half, {fp8_to_float16_pair<STORED, 0, 2>(early), fp8_to_float16_pair<STORED, 1, 3>(early),
                         fp8_to_float16_pair<STORED, 0, 2>(late), fp8_to_float16_pair<STORED, 1, 3>(late)});
        }
      }
    }
  }
  static INLINE int column_of_row(u32 row) { return FP8 ? row % 8 * 2 + row / 8 : row; }
};

// Transposed values: one row a column, as two halves of 8 keys. A half never straddles pages. They take no cache
// policy, which ptxas miscompiles here even so.
struct ValueColumns {
  static constexpr int HALF_BYTES = 8 * STORED_BYTES;
  alignas(128) char bytes[ceil_div(V_DIM, 32) * 32 * 2 * HALF_BYTES];

  static INLINE u32 offset(u32 column, u32 half) {
    return (2 * column + (FP8 ? half : half ^ column / 4 % 2)) * HALF_BYTES;
  }

  static INLINE void fetch(u32 to, const Source& source, const char* head, const KeyStrides& strides) {
    u32 half = lane_id() % 2, first_column = lane_id() / 2;
    int live_bytes = clamp<int>(source.live_keys - 8 * half, 0, 8) * STORED_BYTES;
    const char* from = source.key(head + u64(first_column) * strides.inner, strides, 8 * half);
    auto copy_columns = [&](int bytes) {
      UNROLL for (u32 i = 0; i < V_DIM; i += 16)
        copy_async<HALF_BYTES>(to + offset(first_column, half) + i * 2 * HALF_BYTES, from + u64(i) * strides.inner,
                               bytes);
    };
    if (source.live_keys >= BLOCK_KEYS) copy_columns(HALF_BYTES);  // a size known at compile time makes a cheaper copy
    else copy_columns(live_bytes);
  }

  INLINE void zero_first_keys(int count) {
    NO_UNROLL for (int column = lane_id(); column < V_DIM; column += 32) {
      NO_UNROLL for (int byte = 0; byte < count * STORED_BYTES; ++byte)
        bytes[offset(column, byte / HALF_BYTES) + byte % HALF_BYTES] = 0;
    }
  }

  template <class Use> INLINE void read_by_column(Use use) const {
    u32 row = shared_address(bytes) + (FP8 ? offset(lane_id(), 0) : offset(lane_id() % 16, lane_id() / 16));
    UNROLL for (int i = 0; i < V_DIM / 16; i += FP8 ? 2 : 1) {
      u32 m[4];
      load_matrices(m, row + i * 16 * 2 * HALF_BYTES);
      if constexpr (!FP8) {
        use(i, m);
      } else {
        UNROLL for (int half = 0; half < 2 && i + half < V_DIM / 16; ++half) {
          u32 upper = m[2 * half], lower = m[2 * half + 1];
          use(i + half, {fp8_to_float16_pair<STORED, 0, 1>(upper), fp8_to_float16_pair<STORED, 0, 1>(lower),
                         fp8_to_float16_pair<STORED, 2, 3>(upper), fp8_to_float16_pair<STORED, 2, 3>(lower)});
        }
      }
    }
  }
  static INLINE int column_of_row(u32 row) { return row; }
};

template <bool TRANSPOSED> struct ValuesFor : KeyRows<V_DIM, false> {};
template <> struct ValuesFor<true> : ValueColumns {};
using Keys = KeyRows<DIM, Config::K_PACKED>;
using Values = ValuesFor<Config::V_TRANSPOSED>;

struct KeyValueBlock {
  Keys k;
  Values v;
};
static_assert(sizeof(KeyValueBlock) * STAGES * MOST_THREADS / 32 <= Config::SHARED_BYTES);

extern __shared__ __align__(128) char storage[];  // it begins with each warp's stages

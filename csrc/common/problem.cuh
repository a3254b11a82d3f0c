// The description of a call, as every kernel receives it. attn_ops/_backends/cuda/problem.py mirrors these structs.
#pragma once
#include "common/score_mod.cuh"
#include "ptx/convert.cuh"

// What changes between calls of one signature. An option that is off is null.
struct Tensors {
  const u16* q;
  const char *k, *v, *block_table;
  const char *cu_seqlens_q, *cu_seqlens_k, *seq_lens, *seq_starts, *seq_ends, *q_positions;
  const void* sinks;
  const float *k_scale, *v_scale;
  const bool* draft_mask;
  const char *key_ranges, *attn_mask;
  const u32* dropout_seed;
  ScoreModTensors score_mod;
  u16* out;
  float* lse;
  char* scratch;
};

// In elements. Packed tensors have seq = 0.
struct RowStrides {
  i64 seq, token, head;
  INLINE i64 operator()(int s, int t, int h) const { return s * seq + t * token + h * head; }
};

// In bytes. `inner` leads from one 16-byte chunk of a row to the next, or, where V is transposed, from one column
// to the next.
struct KeyStrides {
  i64 page, head;
  u32 token, inner;
};

// An entry of an index vector, as loaded. Nothing waits for it until its value is asked for, so loads can overlap.
struct Index {
  int low = 0, high = 0;
  bool wide = false;

  INLINE i64 value() const { return i64(wide ? high : low >> 31) << 32 | u32(low); }
  INLINE int clamped(int limit) const { return clamp<i64>(value(), 0, limit); }
};

// An int32 or int64 vector.
struct IndexLayout {
  i64 stride, wide;  // stride in bytes

  // Gives `otherwise` if there is no such vector.
  INLINE Index load(const char* data, int i, int otherwise = 0) const {
    const int* entry = reinterpret_cast<const int*>(data + i * stride);
    Index index = {otherwise, 0, bool(wide)};
    if (data) index.low = entry[0];
    if (wide) index.high = entry[1];
    return index;
  }
};

// Division of a number below 2^31 by multiplication.
struct Divisor {
  int value;
  u32 magic, shift;
  INLINE int divide(int n) const { return u64(u32(n)) * magic >> shift; }
};

// What a signature fixes.
struct Layout {
  RowStrides q, out, lse, draft_mask;  // draft_mask's third stride runs along its entries
  KeyStrides k, v;
  IndexLayout cu_seqlens_q, cu_seqlens_k, seq_lens, seq_starts, seq_ends, q_positions;
  i64 table_row_bytes, table_entry_bytes, sinks_stride, k_scale_stride, v_scale_stride;
  i64 window_left, window_right;  // -1 for no bound; causality is window_right = 0
  ScoreModLayout score_mod;
  Divisor page_size;
  int has_bounds;     // whether anything but causality hides keys
  int plain_indices;  // whether the offsets and lengths are contiguous int32
  int batch, max_q_len, capacity, pages, kv_heads, group_size, draft_width;
  Dtype sinks_dtype;
  RowStrides key_ranges, attn_mask;  // in bytes, and 0 where broadcast; the ranges' third leads from `first` to `end`
  int wide_key_ranges, additive_mask;
  u32 dropout_threshold;
  float dropout_scale;  // of the weights that are kept
};

struct Problem {
  Tensors tensors;
  Layout layout;
};

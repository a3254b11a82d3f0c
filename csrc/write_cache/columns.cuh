// Moves rows into a cache of any layout and dtype, for `write_cache` and `append`.
// attn_ops/_backends/cuda/kernels/write_cache.py mirrors the structs.
#pragma once
#include "common/problem.cuh"
#include "ptx/vector.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT, STORED = Config::STORED;

// Of the keys or of the values.
struct WriteTensors {
  const Bits<ELEMENT>* source;
  void* cache;
  const float* scale;
};

// In elements.
struct WriteLayout {
  RowStrides source;
  i64 source_dim, scale_head;
  i64 page, token, head, chunk, dim;  // the cache's
  Divisor chunk_size;
  int size;  // of a head; 0 for absent values
};

// 2^lane_bits threads share a row, and the grid is (runs of rows, runs of columns).
INLINE int thread_row(int cta, int lane_bits) {
  return cta * (Config::THREADS >> lane_bits) + (threadIdx.x >> lane_bits);
}
INLINE int thread_column(int lane_bits) {
  return 8 * ((blockIdx.y << lane_bits) + (threadIdx.x & ((1 << lane_bits) - 1)));
}

// A thread's 8 columns of a row. Where they are not ALIGNED, each is moved alone.
template <bool ALIGNED, Dtype TO = STORED> struct Columns {
  const WriteTensors& tensors;
  const WriteLayout& layout;
  int first;
  const Bits<ELEMENT>* from;  // the row
  Words<ELEMENT, 8> words;
  float scale;

  INLINE void read(int seq, int token, int head) {
    if (first >= layout.size) return;
    from = tensors.source + layout.source(seq, token, head);
    scale = TO != ELEMENT && tensors.scale ? tensors.scale[head * layout.scale_head] : 1;
    if constexpr (ALIGNED) {
      words.load(from + first);
    } else {
      Vector<ELEMENT, 8> source;
      UNROLL for (int i = 0; i < 8; ++i)
        source.bits[i] = from[min(first + i, layout.size - 1) * layout.source_dim];
      words.pack(source);
    }
  }

  INLINE void write(i64 page, i64 in_page, int head) const {
    if (first >= layout.size) return;
    Vector<ELEMENT, 8> source = words.unpacked();
    Vector<TO, 8> stored;
    UNROLL for (int i = 0; i < 8; ++i) {
      if constexpr (TO == ELEMENT) stored.bits[i] = source.bits[i];
      else stored.set(i, source.get(i) / scale);
    }
    auto* row =
        static_cast<Bits<TO>*>(tensors.cache) + page * layout.page + in_page * layout.token + head * layout.head;
    auto place_of = [&](int column) {
      int chunk = layout.chunk_size.divide(column);
      return row + chunk * layout.chunk + (column - chunk * layout.chunk_size.value) * layout.dim;
    };
    if constexpr (ALIGNED) {
      *reinterpret_cast<Vector<TO, 8>*>(place_of(first)) = stored;
    } else {
      UNROLL for (int i = 0; i < 8; ++i)
        if (first + i < layout.size) *place_of(first + i) = stored.bits[i];
    }
  }
};

// `write_cache`: new keys and values go to their slots, in fp8 if the cache is.
// attn_ops/_backends/cuda/kernels/write_cache.py mirrors the structs.
#include "common/problem.cuh"
#include "ptx/vector.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT, STORED = Config::STORED;

// Of the keys or of the values.
struct WriteTensors {
  const Bits<ELEMENT>* source;
  Bits<STORED>* cache;
  const float* scale;
};

// In elements.
struct WriteLayout {
  i64 source_token, source_head, source_dim, scale_head;
  i64 page, token, head, chunk, dim;  // the cache's
  Divisor chunk_size;
  int size;  // of a head; 0 for absent values
};

struct WriteParams {
  WriteTensors k_tensors, v_tensors;
  const char* slots;
  WriteLayout k, v;
  IndexLayout slot_layout;
  i64 slot_count, page_size;  // of the cache
  Divisor kv_heads;
  int rows, lane_bits;  // slots given x KV heads, and log 2 of the threads that share one
};

// A thread's 8 columns of a row. Where they are not ALIGNED, each is moved alone.
template <bool ALIGNED> struct Columns {
  const WriteTensors& tensors;
  const WriteLayout& layout;
  int first;
  Vector<ELEMENT, 8> source;
  float scale;

  INLINE void read(int token, int head) {
    if (first >= layout.size) return;
    const Bits<ELEMENT>* from = tensors.source + token * layout.source_token + head * layout.source_head;
    scale = STORED != ELEMENT && tensors.scale ? tensors.scale[head * layout.scale_head] : 1;
    if constexpr (ALIGNED) source = *reinterpret_cast<const Vector<ELEMENT, 8>*>(from + first);
    else UNROLL for (int i = 0; i < 8; ++i) source.bits[i] = from[min(first + i, layout.size - 1) * layout.source_dim];
  }

  INLINE void write(i64 page, i64 in_page, int head) const {
    if (first >= layout.size) return;
    Vector<STORED, 8> stored;
    UNROLL for (int i = 0; i < 8; ++i) {
      if constexpr (STORED == ELEMENT) stored.bits[i] = source.bits[i];
      else stored.set(i, source.get(i) / scale);
    }
    Bits<STORED>* row = tensors.cache + page * layout.page + in_page * layout.token + head * layout.head;
    auto place_of = [&](int column) {
      int chunk = layout.chunk_size.divide(column);
      return row + chunk * layout.chunk + (column - chunk * layout.chunk_size.value) * layout.dim;
    };
    if constexpr (ALIGNED) *reinterpret_cast<Vector<STORED, 8>*>(place_of(first)) = stored;
    else UNROLL for (int i = 0; i < 8; ++i) if (first + i < layout.size) *place_of(first + i) = stored.bits[i];
  }
};

// Grid: (runs of rows, runs of columns).
extern "C" __global__ __launch_bounds__(Config::THREADS) void attn_ops_write_cache(const __grid_constant__ WriteParams params) {
  int row = blockIdx.x * (Config::THREADS >> params.lane_bits) + (threadIdx.x >> params.lane_bits);
  int column = 8 * ((blockIdx.y << params.lane_bits) + (threadIdx.x & ((1 << params.lane_bits) - 1)));
  int token = params.kv_heads.divide(row), head = row - token * params.kv_heads.value;
  Columns<Config::K_ALIGNED> keys{params.k_tensors, params.k, column};
  Columns<Config::V_ALIGNED> values{params.v_tensors, params.v, column};
  pdl_launch_dependents();
  pdl_wait();
  if (row >= params.rows) return;

  Index given = params.slot_layout.load(params.slots, token);
  keys.read(token, head), values.read(token, head);
  i64 slot = given.value();
  if (u64(slot) >= params.slot_count) return;
  i64 page = u64(slot) / u64(params.page_size), in_page = slot - page * params.page_size;
  keys.write(page, in_page, head), values.write(page, in_page, head);
}

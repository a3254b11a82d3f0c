// `write_cache`: new keys and values go to their slots, in fp8 if the cache is.
// attn_ops/_backends/cuda/kernels/write_cache.py mirrors the struct.
#include "write_cache/columns.cuh"

struct WriteParams {
  WriteTensors k_tensors, v_tensors;
  const char* slots;
  WriteLayout k, v;
  IndexLayout slot_layout;
  i64 slot_count, page_size;  // of the cache
  Divisor kv_heads;
  int rows, lane_bits;  // rows: slots given x KV heads
};

extern "C" __global__ void __launch_bounds__(Config::THREADS)
    attn_ops_write_cache(const __grid_constant__ WriteParams params) {
  int row = thread_row(blockIdx.x, params.lane_bits), column = thread_column(params.lane_bits);
  int token = params.kv_heads.divide(row), head = row - token * params.kv_heads.value;
  Columns<Config::K_ALIGNED> keys{params.k_tensors, params.k, column};
  Columns<Config::V_ALIGNED> values{params.v_tensors, params.v, column};
  pdl_launch_dependents();
  pdl_wait();
  if (row >= params.rows) return;

  Index given = params.slot_layout.load(params.slots, token);
  keys.read(0, token, head), values.read(0, token, head);
  i64 slot = given.value();
  if (u64(slot) >= params.slot_count) return;
  i64 page = u64(slot) / u64(params.page_size), in_page = slot - page * params.page_size;
  keys.write(page, in_page, head), values.write(page, in_page, head);
}

// The gradients of attention on Hopper's tensor cores. docs/backward-kernel.md explains the design.
// The main kernel's persistent CTA has a scheduler warp, a producer warp, two writer warps and two consumer warpgroups.
#include "backward/consumer.cuh"
#include "backward/producer.cuh"
#include "backward/scheduler.cuh"
#include "backward/statistics.cuh"
#include "backward/sum_splits.cuh"
#include "backward/writer.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    attn_ops_backward_begin(const __grid_constant__ BackwardParams params) {
  pdl_launch_dependents();
  pdl_wait();
  NO_UNROLL for (i64 i = i64(blockIdx.x) * ROW_THREADS + threadIdx.x; i < params.layout.counters;
                  i += i64(gridDim.x) * ROW_THREADS)
    params.tensors.counters[i] = 0;
  __syncwarp();
  find_statistics(params);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attn_ops_backward(const __grid_constant__ BackwardParams params) {
  extern __shared__ __align__(1024) char storage[];
  BackwardShared& shared = *reinterpret_cast<BackwardShared*>(storage);
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == 0) {
    shared.job_wanted.init(1), shared.job_ring.init(1, 1 + WRITERS + CONSUMER_WARPS);
    shared.key_ring.init(1, CONSUMER_WARPS), shared.dq_ring.init(CONSUMER_WARPS, 1);
    UNROLL for (Barrier& landed : shared.sums_landed)
      landed.init(1);
    shared.query_ring.init(2, WIDE ? 1 : CONSUMER_WARPS);  // the producer arrives for its copies and for the statistics
    if constexpr (SPARSE) shared.step_ring.init(1, 1);
    fence_async_proxy();
  }
  if (threadIdx.x == 32) params.q.prefetch(), params.k.prefetch(), params.v.prefetch(), params.grad_out.prefetch();
  pdl_wait();
  pdl_launch_dependents();
  __syncthreads();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) Scheduler{params, shared}.run();
    else if (warp == 1) load_tiles(params, shared);
    else Writer{params, shared, warp - 2}.run();
  } else {
    grow_registers<232>();
    consume(params, shared, warp / 4 - 1);
  }
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS)
    attn_ops_backward_sum_splits(const __grid_constant__ BackwardParams params) {
  pdl_launch_dependents();
  pdl_wait();
  i64 first = (i64(blockIdx.x) * ROW_THREADS + threadIdx.x) * 8;
  if (first < params.layout.dk_elements + params.layout.dv_elements) sum_partials(params, first);
}

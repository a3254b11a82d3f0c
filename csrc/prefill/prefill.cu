// Attention for sequences with many query rows, on Hopper. docs/kernels.md explains the design.
// A persistent CTA has one warpgroup that feeds (a scheduler warp, a key loader, a value loader and a scout) and
// WARPGROUPS that multiply.
#include "prefill/consumer.cuh"
#include "prefill/schedule.cuh"
#include "prefill/tma_producer.cuh"

constexpr int THREADS = 128 * (1 + WARPGROUPS);
constexpr int PRODUCER_REGISTERS = WARPGROUPS == 2 ? 40 : 32, CONSUMER_REGISTERS = WARPGROUPS == 2 ? 232 : 160;

INLINE void set_up(const Params& params, Shared& shared) {
  if (threadIdx.x == 0) {
  UNROLL for (u32 slot = 0; slot < TILE_SLOTS; ++slot) shared.tile_ready[slot].init(1);
    shared.tile_wanted.init(1), shared.v_landed.init(1), shared.scouted.init(1), shared.first_came = 0;
    shared.q_ring.init(CONSUMER_WARPS), shared.k_ring.init(CONSUMER_WARPS), shared.v_ring.init(CONSUMER_WARPS);
  }
  if (threadIdx.x == 32) params.q.prefetch(), params.k.prefetch(), params.v.prefetch();
  // Where `pack` doesn't divide the tile, no copy reaches the last rows, and garbage there would slow the softmax.
  int filled = params.schedule.pack.value * params.schedule.tile_tokens;
  NO_UNROLL for (int chunk = filled * 8 + threadIdx.x; chunk < TILE_ROWS * 8; chunk += THREADS)
    UNROLL for (int i = 0; i < Q_STAGES * K_PANELS; ++i)
      reinterpret_cast<uint4*>(shared.q[i / K_PANELS][i % K_PANELS])[chunk] = {};
  fence_async_proxy();
  __syncthreads();
}

// The decode kernel has waited for all that came before it, and writes other rows, so the two may overlap.
INLINE void take_over(const Params& params, bool waits_for_decode = false) {
  const Schedule& schedule = params.schedule;
  if (!schedule.follows_decode || waits_for_decode) pdl_wait();
  pdl_launch_dependents();
  if (schedule.first_row && threadIdx.x == 0) jobs(params.problem)[schedule.first_job + blockIdx.x].splits = 0;
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void attn_ops_prefill(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char storage[];
  Shared& shared = *reinterpret_cast<Shared*>(storage);
  bool idle = params.schedule.follows_decode && !__ldcg(&tile_counter(params.problem)->has_work);
  bool outlasts_decode = blockIdx.x == 0;  // so that whoever waits for this kernel has waited for both
  set_up(params, shared);
  if (idle) return take_over(params, outlasts_decode);

  int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    bool scout = warp == 3;
    if (!scout) take_over(params);
    if (warp == 0) wait_for_scout(shared);
    // One copy of the scheduler's code serves both warps, or the rehearsal would not warm it.
    if (warp == 0 || (scout && begin_scouting(params, shared))) schedule_tiles(params, shared, scout);
    else if (warp == 1) load_keys(params, shared);
    else if (warp == 2) load_values(params, shared);
    if (scout) take_over(params);
    if (scout && outlasts_decode) pdl_wait();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    take_over(params);
    Consumer{params, shared, warp / 4 - 1}.run();
  }
}

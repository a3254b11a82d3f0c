// Attention on Hopper's tensor cores, for any mix of sequences. docs/kernels.md explains the design.
// A persistent CTA has a scheduler warp, three producer warps, WARPGROUPS consumer warpgroups, and for fp8 maybe a
// widener.
#include "prefill/consumer.cuh"
#include "prefill/gather_producer.cuh"
#include "prefill/scheduler.cuh"
#include "prefill/tma_producer.cuh"
#include "prefill/widener.cuh"

// What the consumers leave of a thread's share at launch.
constexpr int CONSUMER_REGISTERS = Config::CONSUMER_REGISTERS, LAUNCH_REGISTERS = 65536 / THREADS / 8 * 8;
constexpr int PRODUCER_REGISTERS =
    (LAUNCH_REGISTERS * THREADS - CONSUMER_REGISTERS * 128 * WARPGROUPS) / PRODUCER_THREADS / 8 * 8;

INLINE void set_up(const PrefillParams& params, Shared& shared) {
  if (threadIdx.x == THREADS - 32) {
    UNROLL for (Barrier& ready : shared.tile_ready)
      ready.init(1);
    shared.tile_wanted.init(1), shared.keys_sent.init(1), shared.v_landed[0].init(1), shared.v_landed[1].init(1);
    shared.q_ring.init(1, CONSUMER_WARPS);
    constexpr int FILLING_WARPS = GATHER ? GATHER_WARPS : WIDENS ? 4 : 1;
    shared.k_ring.init(FILLING_WARPS, CONSUMER_WARPS), shared.v_ring.init(FILLING_WARPS, CONSUMER_WARPS);
    if (WIDENS) shared.landing_rings[0].init(1, 4), shared.landing_rings[1].init(1, 4);
  }
  if (threadIdx.x == THREADS - 64) {
    params.q[1].prefetch();
    if (params.schedule.short_q_len) params.q[0].prefetch();
    if (!GATHER) params.k.prefetch(), params.v.prefetch();
  }
  // Where `pack` doesn't divide the tile, no copy reaches the last rows, and garbage there would slow the softmax.
  auto filled = [](const Tiling& tiling) { return tiling.pack.value * tiling.tile_tokens.value; };
  int first_row = min(filled(params.schedule.tilings[0]), filled(params.schedule.tilings[1]));
  NO_UNROLL for (int chunk = first_row * 8 + threadIdx.x; chunk < TILE_ROWS * 8; chunk += THREADS) {
    UNROLL for (int i = 0; i < Q_STAGES * K_PANELS; ++i)
      reinterpret_cast<uint4*>(shared.q[i / K_PANELS][i % K_PANELS])[chunk] = {};
  }
  fence_async_proxy();
}

INLINE void produce(const PrefillParams& params, Shared& shared, int warp) {
  if constexpr (GATHER) {
    GatherProducer producer{params.problem, shared, warp};
    if constexpr (FP8) producer.widen_blocks();
    else producer.copy_blocks();
  } else if constexpr (WIDENS) {
    Landing keys = shared.landing(0), values = shared.landing(1);
    if (warp == 0) load_keys(params, shared, keys.blocks, keys.ring);
    else if (warp < 3) load_values(params, shared, values.blocks, values.ring, warp - 1);
    else widen_blocks(shared);
  } else {
    if (warp == 0) load_keys(params, shared, shared.k, shared.k_ring);
    else load_values(params, shared, shared.v, shared.v_ring, warp - 1);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attn_ops_prefill(const __grid_constant__ PrefillParams params) {
  extern __shared__ __align__(1024) char storage[];
  Shared& shared = *reinterpret_cast<Shared*>(storage);
  int warp = uniform(threadIdx.x / 32);
  set_up(params, shared);
  pdl_wait();
  pdl_launch_dependents();
  bool stream_k = takes_stream_k(params);
  if (int thread = threadIdx.x - (THREADS - 256); stream_k && thread >= 0)
    params.schedule.early_keys.prefetch<256, Config::DIM * bytes_of(STORED)>(params.problem, thread);
  __syncwarp();
  if (stream_k && warp < params.schedule.gangs[0].stream_k.warps) measure_line(params, shared.survey());

  if (warp < PRODUCER_THREADS / 32) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp || stream_k) meet();
    if (warp) produce(params, shared, warp - 1);
    else if (stream_k) schedule_range(params, shared);
    else schedule_whole_tiles(params, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    meet();
    Consumer{params, shared, warp / 4 - PRODUCER_THREADS / 128}.run();
  }
}

// A kernel and not a memset, which would end the chain of programmatic dependent launches.
extern "C" __global__ void attn_ops_clear_counter(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  pdl_wait();
  *tile_counter(p) = 0;
}

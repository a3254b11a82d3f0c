// Multi-head latent attention on Hopper: one KV head of 576, whose first 512 elements are also the values.
// docs/mla-kernel.md explains the design. A persistent CTA has one warpgroup for scores, and two for the output.
#include "mla/output_warps.cuh"
#include "mla/score_warps.cuh"

constexpr int SCORE_REGISTERS = 184, OUTPUT_REGISTERS = 160, CLUSTER_CTAS = Config::PAIRED ? 2 : 1;

// By the warps that have runs, before the CTA synchronises.
INLINE void measure_line(const MlaParams& params, MlaSurvey& survey) {
  Range run = params.schedule.stream_k.run(threadIdx.x);
  i64 cost = 0;
  NO_UNROLL for (int seq = run.first; seq < run.end; ++seq) {
    MlaWork work = read_work(params.problem, params.schedule, seq);
    if (seq == 0) survey.unit_cost = work.unit_cost;
    cost += work.total();
  }
  survey.line.add_run(cost);
}

// By the first warp.
INLINE void find_range(const MlaParams& params, MlaShared& shared) {
  const StreamK& stream_k = params.schedule.stream_k;
  LineSearch search(shared.survey().line.run_ends, stream_k);
  i64 size = range_size(params.schedule, search.total, shared.survey().unit_cost);
  i64 begin = params.schedule.gang.divide(blockIdx.x) * size;
  auto [thread, start] = search.find(begin);
  if (elect_one()) {
    int first = begin < search.total ? stream_k.run(thread).first : stream_k.sequences.end;
    shared.walk = {size, start, int(blockIdx.x), first - 1};
    shared.tiles_pushed = 0;
    jobs(params.problem)[blockIdx.x].splits = 0;
  }
  __syncwarp();
}

extern "C" __global__ __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER_CTAS, 1, 1) void attn_ops_mla(
    const __grid_constant__ MlaParams params) {
  extern __shared__ __align__(1024) char storage[];
  MlaShared& shared = *reinterpret_cast<MlaShared*>(storage);
  int warp = uniform(threadIdx.x / 32);
  if (threadIdx.x == THREADS - 32) {
    UNROLL for (Barrier& ready : shared.tile_ready) ready.init(1);
    UNROLL for (u32 stage = 0; stage < STAGES; ++stage) {
      shared.landed[stage].init(OUTPUT_WARPS), shared.scored[stage].init(4);
    }
    UNROLL for (u32 i = 0; Config::PAIRED && i < STAGES * OUTPUT_WARPS / 2; ++i) {
      shared.partner_ready[i % STAGES][i / STAGES].init(1);
    }
    if (Config::TMA) params.k.prefetch();
    fence_async_proxy();
  }
  if (Config::PAIRED) cluster_sync();
  pdl_wait();
  pdl_launch_dependents();
  if (warp < params.schedule.stream_k.warps) measure_line(params, shared.survey());
  __syncthreads();

  if (warp < 4) {
    grow_registers<SCORE_REGISTERS>();
    if (warp == 0) find_range(params, shared);
    ScoreWarps{params, shared}.run(warp);
  } else {
    shrink_registers<OUTPUT_REGISTERS>();
    OutputWarps{params, shared, warp - 4}.run();
  }
}

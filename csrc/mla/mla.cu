// Multi-head latent attention on Hopper: one KV head of 576, whose first 512 elements are also the values.
// docs/mla-kernel.md explains the design. A persistent CTA has one warpgroup for scores, and two for the output.
#include "mla/output_warps.cuh"
#include "mla/score_warps.cuh"
#include "mla/start.cuh"

constexpr int SCORE_REGISTERS = 184, OUTPUT_REGISTERS = 160, CLUSTER_CTAS = Config::PAIRED ? 2 : 1;

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER_CTAS, 1, 1)
    attn_ops_mla(const __grid_constant__ MlaParams params) {
  extern __shared__ __align__(1024) char storage[];
  MlaShared& shared = *reinterpret_cast<MlaShared*>(storage);
  int warp = uniform(threadIdx.x / 32);
  start(params, shared, warp);
  if (warp < 4) {
    grow_registers<SCORE_REGISTERS>();
    ScoreWarps{params, shared}.run(warp);
  } else {
    shrink_registers<OUTPUT_REGISTERS>();
    OutputWarps{params, shared, warp - 4}.run();
  }
}

// Attention for sequences with few query rows, on sm_80 and later. docs/kernels.md explains the design.
// A team of warps takes one range of the batch for one KV head. Each warp streams its own blocks through its own stages
// of shared memory, and meets the others only at the end of a split.
#include "decode/fetch.cuh"
#include "decode/store.cuh"

INLINE void attend_range(const DecodeParams& params, const Team& team, Fetcher& fetcher, KeyValueBlock* stages) {
  Attention attention;
  u32 begun = 0;
  int iterations_left = 0, first_key, stage = 0;
  NO_UNROLL for (int iteration = -STAGES;; ++iteration) {
    fetcher.look_up();
    if (iteration >= 0) {
      if (iterations_left == 0) {
        __syncwarp();
        const Split& split = fetcher.splits[begun++ % SPLIT_RING];
        if (!INVARIANT && !CLUSTERED && iteration == 0 && team.member == 0 && lane_id() == 0)
          write_job_of_range(params, team, split, fetcher.at.range_size);
        iterations_left = uniform(split.iterations), first_key = split.first_key;
        if (iterations_left == 0) return;
        attention.begin_split(params, split.sequence, split.rows, kv_head_of(params.schedule, team.head_set));
      }
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      attention.add_block(params.problem.layout.score_mod, stages[stage], first_key);
      __syncwarp();
      first_key += ITERATION_KEYS;
      if (--iterations_left == 0)
        store_split(params, team, fetcher.splits[(begun - 1) % SPLIT_RING], attention, stages + stage);
    }
    fetcher.fetch(shared_address(stages + stage));
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
    attn_ops_decode(const __grid_constant__ DecodeParams params) {
  __shared__ Split splits[MOST_THREADS / 32][SPLIT_RING];
  __shared__ ClusterTile tile;
  const DecodeSchedule& schedule = params.schedule;
  int warp = uniform(threadIdx.x / 32);
  Team team(schedule);

  KeyValueBlock* stages = reinterpret_cast<KeyValueBlock*>(storage) + warp * STAGES;
  if (CLUSTERED) cluster_arrive();
  pdl_wait();
  pdl_launch_dependents();
  if (!CLUSTERED && threadIdx.x + 128 >= blockDim.x)
    schedule.early_keys.prefetch<128, DIM * STORED_BYTES>(params.problem, threadIdx.x % 128);
  __syncwarp();
  Fetcher fetcher{params, team, splits[warp],
                  CLUSTERED ? find_range_in_cluster(params, team, tile) : find_range(params, team)};
  if (team.range < schedule.stream_k.ranges.value) attend_range(params, team, fetcher, stages);
  if (INVARIANT) write_invariant_jobs(params);
  if (CLUSTERED) combine_in_cluster(params, tile);
}

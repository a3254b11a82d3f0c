// Attention for sequences with few query rows, on sm_80 and later. docs/kernels.md explains the design.
// A team of warps takes one range of the batch for one KV head. Each warp streams its own blocks through its own stages
// of shared memory, and meets the others only at the end of a split.
#include "decode/fetch.cuh"
#include "decode/store.cuh"

INLINE void attend_range(const Params& params, const Team& team, Fetcher& fetcher, Block* stages) {
  Attention attention;
  u32 begun = 0;
  int iterations_left = 0, first_key, stage = 1;
  NO_UNROLL for (int iteration = 1 - STAGES;; ++iteration) {
    fetcher.look_up();
    if (iteration >= 0) {
      if (iterations_left == 0) {
        __syncwarp();
        const Split& split = fetcher.splits[begun++ % SPLIT_SLOTS];
        if (!INVARIANT && iteration == 0 && team.member == 0 && lane_id() == 0)
          write_job_of_range(params, team, split, fetcher.at.range_size);
        iterations_left = uniform(split.iterations), first_key = split.first_key;
        if (iterations_left == 0) return;
        attention.begin_split(params, split.sequence, split.rows, kv_head_of(params.schedule, team.column));
      }
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      attention.add_block(params.problem.layout, stages[stage], first_key);
      __syncwarp();
      first_key += ITERATION_KEYS;
      if (--iterations_left == 0)
        store_split(params, team, fetcher.splits[(begun - 1) % SPLIT_SLOTS], attention, stages + stage);
    }
    fetcher.fetch<false>(shared_address(stages + stage));
    commit_copies();
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
}

// Starts the first block on its way into the first stage, and returns whether the prefill kernel has work.
// While the previous kernel ends, lengths and tables are nearly always final already. So the range is worked out from
// what is there, and its first keys are sent for; afterwards the indices need only be seen to be the same.
INLINE bool open_range(const Params& params, const Team& team, Fetcher& fetcher, Block* stages) {
  Run early(params);
  fetcher.start_at(find_range(params, team, early));
#if __CUDA_ARCH__ >= 900
  Fetcher scout = fetcher;
  int blocks = fetcher.at.range_size < 8 ? 1 : 3;  // a short range is over too soon to make up for a longer look
  NO_UNROLL for (; scout.fetch<true>(0), --blocks;) scout.look_up();
  __syncthreads();  // no early read is still on its way
  pdl_wait();
  forget_early_reads();
#endif
  fetcher.fetch<false>(shared_address(stages));
  commit_copies();
#if __CUDA_ARCH__ >= 900
  int page = fetcher.entry ? *fetcher.entry : fetcher.place.page;
  Run run(params);
  if (__syncthreads_or(Run::length(params.schedule) > 1 || run.last != early.last || page != fetcher.place.page)) {
    fetcher.start_at(find_range(params, team, run));
    wait_for_copies<0>();
    fetcher.fetch<false>(shared_address(stages));
    commit_copies();
  }
  return run.prefill_cost > 0;
#endif
  return false;
}

extern "C" __global__ __launch_bounds__(MOST_THREADS) void attn_ops_decode(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) char storage[];
  __shared__ Split splits[MOST_THREADS / 32][SPLIT_SLOTS];
  const Schedule& schedule = params.schedule;
  int warp = uniform(threadIdx.x / 32);
  Team team(schedule);

  Block* stages = reinterpret_cast<Block*>(storage) + warp * STAGES;
  Fetcher fetcher{params, team, splits[warp]};
  bool has_prefill = open_range(params, team, fetcher, stages);
  if (schedule.precedes_prefill && blockIdx.x == gridDim.x - 1) {
    // A launch for the start of a batch cannot speak for the rest.
    has_prefill = __syncthreads_or(has_prefill) || schedule.sequences.end <= params.problem.layout.batch;
    if (threadIdx.x == 0) *tile_counter(params.problem) = {0, has_prefill}, __threadfence();
    __syncthreads();
  }
  pdl_launch_dependents();

  if (team.range < schedule.ranges) attend_range(params, team, fetcher, stages);
  if (INVARIANT) write_invariant_jobs(params);
}

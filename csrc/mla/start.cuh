// How a CTA finds its first tile. Nothing can be loaded until it has, so the steps run side by side in different warps.
#pragma once
#include "mla/prefetch.cuh"
#include "mla/shared.cuh"

// The first warps measure the line. Only a large batch gives these others runs as well.
constexpr int FIXED_PART_WARP = 5, BARRIER_WARP = 6, FIRST_PREFETCHING_WARP = 8;

INLINE void set_up_barriers(const MlaParams& params, MlaShared& shared) {
  if (Config::TMA) params.k.prefetch();
  UNROLL for (Barrier& ready : shared.tile_ready) ready.init(1);
  UNROLL for (u32 stage = 0; stage < STAGES; ++stage) {
    shared.landed[stage].init(OUTPUT_WARPS), shared.scored[stage].init(4);
  }
  UNROLL for (u32 i = 0; Config::PAIRED && i < STAGES * OUTPUT_WARPS / 2; ++i) {
    shared.partner_ready[i % STAGES][i / STAGES].init(1);
  }
  if (Config::PAIRED) fence_barrier_inits();
  fence_async_proxy();
}

INLINE Tallest over_lanes(const Tallest& tallest) {
  return {__reduce_max_sync(ALL_LANES, tallest.unit_cost), __reduce_max_sync(ALL_LANES, tallest.units)};
}

// By the warps that have runs.
INLINE void measure_line(const MlaParams& params, MlaSurvey& survey) {
  Range run = params.schedule.stream_k.run(threadIdx.x);
  i64 cost = 0;
  Tallest tallest;
  NO_UNROLL for (int seq = run.first; seq < run.end; ++seq) {
    MlaWork work = read_work(params.problem, params.schedule, seq);
    if (seq == run.first) survey.first_works[threadIdx.x] = work;
    cost += work.total(), tallest.add(work, is_padding(params.problem, seq));
  }
  survey.line.add_run(cost);
  survey.tallest[threadIdx.x / 32] = over_lanes(tallest);
}

// By one thread, before it is known whether the batch takes fixed parts.
INLINE void prepare_fixed_part(const MlaParams& params, MlaShared& shared) {
  jobs(params.problem)[blockIdx.x] = {};
  MlaRangeWalk walk = MlaRangeWalk::of_fixed_part(params.problem, params.schedule, blockIdx.x);
  if (!walk.next(params.problem, params.schedule, shared.tile(0))) shared.tile(0).blocks = 0;
  shared.walk = walk;
}

// By the first warp, once the line is measured. Returns false if the batch takes fixed parts.
INLINE bool find_range(const MlaParams& params, const MlaSurvey& survey, MlaRangeWalk& walk) {
  const MlaSchedule& schedule = params.schedule;
  LineSearch search(survey.line.run_ends, schedule.stream_k);
  Tallest tallest = over_lanes(survey.tallest[min(lane_id(), schedule.stream_k.warps - 1)]);
  if (takes_fixed_parts(schedule, search.total, tallest)) return false;
  i64 size = range_size(schedule, search.total, tallest), begin = schedule.gang.divide(blockIdx.x) * size;
  auto [thread, start] = search.find(begin);
  int seq = schedule.stream_k.run(thread).first;
  if (begin < search.total)
    walk = MlaRangeWalk::of_range(schedule, size, start, blockIdx.x, seq, survey.first_works[thread]);
  return true;
}

// By the whole CTA. It leaves the queue with its first tile, or else ready to be pushed to.
INLINE void start(const MlaParams& params, MlaShared& shared, int warp) {
  if (threadIdx.x == 32 * BARRIER_WARP) set_up_barriers(params, shared);
  __syncwarp();
  if (Config::PAIRED) cluster_arrive();
  pdl_wait();
  pdl_launch_dependents();

  MlaRangeWalk walk = {};
  bool has_range = false;
  if (int warps = params.schedule.stream_k.warps; warp < warps) {
    measure_line(params, shared.survey());
    if (warp) {
      named_arrive(LINE_MEASURED, 32 * warps);
    } else {
      named_sync(LINE_MEASURED, 32 * warps);
      has_range = find_range(params, shared.survey(), walk);
    }
  }
  if (warp == FIXED_PART_WARP && params.schedule.may_fix && elect_one()) prepare_fixed_part(params, shared);
  if (int rank = warp - FIRST_PREFETCHING_WARP; rank >= 0)
    prefetch_first_keys(params.problem, params.schedule, rank * gridDim.x + blockIdx.x);
  __syncthreads();

  if (warp == 0 && elect_one()) {
    if (has_range) {
      shared.walk = walk, shared.tiles_pushed = 0, jobs(params.problem)[blockIdx.x] = {};
    } else {
      shared.tile_ready[0].arrive();
      shared.tiles_pushed = shared.tile(0).blocks ? 1 : ~0u;
    }
  }
  __syncwarp();
  if (Config::PAIRED) cluster_wait();
}

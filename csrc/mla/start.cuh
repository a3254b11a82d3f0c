// How a CTA finds its first tile. The steps run side by side in different warps, while the output warps load a guess.
#pragma once
#include "mla/shared.cuh"

// The first warps measure the line. Only a large batch gives these others runs as well.
constexpr int BARRIER_WARP = 2, FIXED_PART_WARP = 3;

INLINE void set_up_barriers(const MlaParams& params, MlaShared& shared) {
  if (Config::TMA) params.k.prefetch();
  UNROLL for (Barrier& ready : shared.tile_ready)
    ready.init(1);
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
  FixedPart part(params.schedule, blockIdx.x);
  MlaTile tile;
  bool found = part.find_tile(params.problem, params.schedule, tile);
  Range likely = part.likely_queries(params.problem, params.schedule);
  bool guessed = found && tile.sequence.queries.first == likely.first && tile.sequence.queries.end == likely.end;
  if (found) shared.tile(0) = tile;
  shared.tile(found).blocks = 0, shared.first_use = guessed ? 0 : GUESSED_USES;
}

INLINE void take_fixed_part(MlaShared& shared) {
  named_sync(SCORE_WARPS_MEET, 128);
  if (elect_one()) shared.tile_ready[0].arrive(), shared.tile_ready[1].arrive(), shared.tiles_pushed = ~0u;
}

// By the first warp, once the line is measured.
INLINE void divide_work(const MlaParams& params, MlaShared& shared) {
  const MlaSchedule& schedule = params.schedule;
  const MlaSurvey& survey = shared.survey();
  LineSearch search(survey.line.run_ends, schedule.stream_k);
  Tallest tallest = over_lanes(survey.tallest[min(lane_id(), schedule.stream_k.warps - 1)]);
  if (takes_fixed_parts(schedule, search.total, tallest)) return take_fixed_part(shared);
  i64 size = range_size(schedule, search.total, tallest), begin = schedule.gang.divide(blockIdx.x) * size;
  auto [thread, start] = search.find(begin);
  MlaRangeWalk walk = {};
  if (begin < search.total)
    walk = {size, start, int(blockIdx.x), schedule.stream_k.run(thread).first, survey.first_works[thread]};
  named_sync(SCORE_WARPS_MEET, 128);
  if (elect_one())
    shared.walk = walk, shared.tiles_pushed = 0, shared.first_use = GUESSED_USES, jobs(params.problem)[blockIdx.x] = {};
}

// By the whole CTA. It leaves the queue with the fixed part, or else ready to be pushed to. The output warps pass
// through at once, and must still wait at SET_UP and at the cluster's barrier.
INLINE void start(const MlaParams& params, MlaShared& shared, int warp) {
  if (warp == BARRIER_WARP) {
    if (elect_one()) set_up_barriers(params, shared);
    __syncwarp();
    named_arrive(SET_UP, 32 * (1 + OUTPUT_WARPS));
  }
  if (Config::PAIRED) cluster_arrive();
  pdl_wait();
  pdl_launch_dependents();

  bool is_settled = params.schedule.must_fix && !params.problem.tensors.cu_seqlens_q;  // dense q has no other units
  if (int warps = params.schedule.stream_k.warps; warp < warps && !is_settled) {
    measure_line(params, shared.survey());
    if (warp) named_arrive(LINE_MEASURED, 32 * warps);
    else named_sync(LINE_MEASURED, 32 * warps);
  }
  if (warp >= 4) return;
  if (warp == FIXED_PART_WARP && params.schedule.may_fix && elect_one()) prepare_fixed_part(params, shared);
  __syncwarp();
  if (warp) named_sync(SCORE_WARPS_MEET, 128);
  else if (is_settled) take_fixed_part(shared);
  else divide_work(params, shared);
  __syncwarp();
  if (Config::PAIRED) cluster_wait();
}

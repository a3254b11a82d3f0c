// The start of stream-K: the whole CTA measures the line, and then the scheduler finds its range on it.
#pragma once
#include "prefill/shared.cuh"

// By the warps that have runs, before the CTA synchronises.
INLINE void measure_line(const PrefillParams& params, Survey& survey) {
  const PrefillSchedule& schedule = params.schedule;
  NO_UNROLL for (int choice = 0; choice < schedule.gang_choices; ++choice) {
    const Gangs& gangs = schedule.gangs[choice];
    Range run = gangs.stream_k.run(threadIdx.x);
    i64 cost = 0;
    NO_UNROLL for (int seq = run.first; seq < run.end; ++seq) {
      PrefillWork work = read_work(params.problem, schedule, gangs.bits, seq);
      if (seq == run.first) survey.first_works[choice][threadIdx.x] = work;
      cost += work.total;
    }
    survey.lines[choice].add_run(cost);
  }
}

INLINE void schedule_range(const PrefillParams& params, Shared& shared) {
  const PrefillSchedule& schedule = params.schedule;
  const Survey& survey = shared.survey();
  auto search_of = [&](int choice) { return LineSearch(survey.lines[choice].run_ends, schedule.gangs[0].stream_k); };
  int choice = 0;
  if (schedule.gang_choices > 1)
    choice = search_of(1).total << schedule.gangs[1].bits < search_of(0).total << schedule.gangs[0].bits;

  const Gangs& gangs = schedule.gangs[choice];
  LineSearch search = search_of(choice);
  i64 size = range_size(schedule, gangs, search.total);
  i64 begin = (blockIdx.x >> gangs.bits) * size;
  auto [thread, start] = search.find(begin);
  if (!elect_one()) return;

  if (begin < search.total) shared.work = survey.first_works[choice][thread];
  fence_async_proxy();  // keys are about to take the survey's place
  jobs(params.problem)[blockIdx.x].splits = 0;
  TileQueue queue{params, shared};
  if (begin < search.total) {
    RangeWalk<TileQueue> walk{params.problem, schedule, gangs, int(blockIdx.x), size, shared.work, queue};
    walk.run(gangs.stream_k.run(thread).first, start);
  }
  queue.close();
}

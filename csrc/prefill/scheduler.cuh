// The scheduler warp, which fills the queue with this CTA's tiles. For stream-K the whole CTA first measures the line.
#pragma once
#include "prefill/shared.cuh"

// Every warp comes here once, after which the barriers are set up and the line is measured. With whole tiles the
// scheduler comes only when it has found its first.
INLINE void meet() { named_sync(0, THREADS); }

INLINE bool takes_stream_k(const PrefillParams& params) {
  if (!Config::WHOLE_TILES || params.schedule.order == Order::stream_k) return true;
  int tokens = params.problem.layout.max_q_len;
  return uniform(params.schedule.may_be_padded && queries_of(params.problem, 0).size() < tokens - tokens / 32);
}

// By the warps that have runs, before the CTA synchronises.
INLINE void measure_line(const PrefillParams& params, Survey& survey) {
  const PrefillSchedule& schedule = params.schedule;
  NO_UNROLL for (int choice = 0; choice < schedule.gang_choices; ++choice) {
    const Gangs& gangs = schedule.gangs[choice];
    Range run = gangs.stream_k.run(threadIdx.x);
    i64 cost = 0;
    CostSpread spread;
    NO_UNROLL for (int seq = run.first; seq < run.end; ++seq) {
      PrefillWork work = read_work(params.problem, schedule, gangs.bits, seq);
      if (seq == run.first) survey.first_works[choice][threadIdx.x] = work;
      cost += work.total, spread.add_units_of(work);
    }
    survey.lines[choice].add_run(cost);
    if (!choice)
      survey.spreads[threadIdx.x / 32] = {__reduce_min_sync(ALL_LANES, spread.least),
                                          __reduce_max_sync(ALL_LANES, spread.most)};
  }
}

INLINE void schedule_range(const PrefillParams& params, Shared& shared) {
  const PrefillSchedule& schedule = params.schedule;
  const Survey& survey = shared.survey();
  const StreamK& any = schedule.gangs[0].stream_k;
  LineSearch search(survey.lines[0].run_ends, any);
  CostSpread spread = survey.spreads[0];
  NO_UNROLL for (int warp = 1; warp < any.warps; ++warp)
    spread.add(survey.spreads[warp]);

  int choice = 0;
  if (schedule.gang_choices > 1) {
    LineSearch wide(survey.lines[1].run_ends, any);
    if (wide.total << schedule.gangs[1].bits < search.total << schedule.gangs[0].bits)
      choice = 1, search = wide, spread = {};
  }
  const Gangs& gangs = schedule.gangs[choice];
  int cta = gangs.place_of(blockIdx.x);
  i64 size = range_size(schedule, gangs, search.total, spread), begin = (cta >> gangs.bits) * size;
  auto [thread, start] = search.find(begin);
  if (begin < search.total && lane_id() < sizeof(PrefillWork) / 4)
    reinterpret_cast<int*>(&shared.cursor.work)[lane_id()] =
        reinterpret_cast<const int*>(&survey.first_works[choice][thread])[lane_id()];
  fence_async_proxy();  // keys are about to take the survey's place
  __syncwarp();
  if (!elect_one()) return;

  jobs(params.problem)[cta].splits = 0;
  TileQueue queue{params, shared};
  RangeCursor& at = shared.cursor;
  at.size = size, at.start = start, at.choice = choice, at.cta = cta, at.seq = any.run(thread).first;
  if (begin < search.total) RangeWalk<TileQueue>{params.problem, schedule, at, queue}.run();
  queue.close();
}

INLINE int* tile_counter(const Problem& p) { return &jobs(p)->first_row; }  // whole tiles leave the jobs unused

// A window of 32 packed sequences, one to a lane, that slides along the batch. The rows before the first sequence are
// numbered last, so that a short call's tiles are usually the first sequence's, and need no scan.
struct BatchScan {
  u32 (&starts)[33];  // the number of each one's first tile, and of the next window's
  int first_seq = -32;

  INLINE bool find(const PrefillParams& params, u32 index, TileSet& set, Sequence& sequence) {
    const Problem& p = params.problem;
    auto seq_at = [&](int place) { return place > p.layout.batch ? -1 : place; };
    set = {0, p.tensors.cu_seqlens_q ? 1 : u32(p.layout.batch), index};
    if (first_seq < 0) {
      sequence = read_sequence(p, 0);
      if (index < set.sequences * count_tiles(params.schedule, sequence.queries)) return true;
      if (!p.tensors.cu_seqlens_q) return false;
    }
    while (first_seq < 0 || starts[32] <= index) {
      u32 before = first_seq < 0 ? 0 : starts[32];
      if ((first_seq += 32) > p.layout.batch + 1) return false;
      int place = first_seq + lane_id();
      u32 tiles = place <= p.layout.batch + 1 ? count_tiles(params.schedule, queries_of(p, seq_at(place))) : 0;
      u32 end = before + sum_up_to_lane(tiles);
      __syncwarp();
      starts[0] = before, starts[1 + lane_id()] = end;
      __syncwarp();
    }
    int owner = __ffs(__ballot_sync(ALL_LANES, starts[1 + lane_id()] > index)) - 1;
    u32 before = starts[owner];
    set = {seq_at(first_seq + owner), 1, index - before};
    sequence = read_sequence(p, set.first_seq);
    return before <= index;  // or else the count has wrapped, which takes offsets that fall
  }
};

// All CTAs start at once, and the call lasts as long as its longest tiles, whose first keys should not have to queue.
INLINE void let_longer_tiles_load(const PrefillSchedule& schedule, const Tile& tile) {
  const Visibility& keys = tile.sequence.keys;
  int longest = keys.seen_by(tile.sequence.queries.size() - 1).size();
  u32 start = clock(), wait = clamp(ceil_div(longest, BLOCK_KEYS) - tile.blocks, 0, 2) * schedule.stagger;
  while (u32(clock()) - start < wait) {
  }
}

INLINE void schedule_whole_tiles(const PrefillParams& params, Shared& shared) {
  if (params.schedule.may_be_padded && lane_id() == 0) jobs(params.problem)[blockIdx.x].splits = 0;
  BatchScan scan{shared.tile_starts};
  u32 index = blockIdx.x;
  for (u32 number = 0;; ++number) {
    TileSet set;
    Sequence& sequence = shared.cursor.work.sequence;  // to spare registers
    bool found = scan.find(params, index, set, sequence);
    __syncwarp();
    TileQueue queue{params, shared, number};
    if (lane_id() == 0) {
      queue.next().blocks = 0;
      if (found) {
        TilePosition& at = shared.position = position_in_set(params.problem, params.schedule, set, sequence);
        forget_loads();
        if (at.seq != set.first_seq) sequence = read_sequence(params.problem, at.seq);
        forget_loads();
        describe_tile(params.problem, params.schedule, at.seq, sequence, at.head_set, at.tiles_after, queue.next());
        if (params.schedule.stagger) let_longer_tiles_load(params.schedule, queue.next());
      }
    }
    if (found) skip_hidden_blocks<32>(params.problem, params.schedule, queue.next());
    if (!number) __syncwarp(), meet();
    if (lane_id() == 0) queue.announce();
    __syncwarp();
    if (!found) return;

    if (params.schedule.order == Order::fixed) {
      index = fixed_tile(number + 1, blockIdx.x, gridDim.x);
    } else {  // a tile claimed late goes to the CTA that will really be free first
      shared.tile_wanted.wait(number);
      index = gridDim.x + uniform(lane_id() ? 0 : atomicAdd(tile_counter(params.problem), 1));
    }
  }
}

// Stream-K for the decode kernel, whose line is counted in iterations. A range has one team for each set of heads, and
// a split is the part of one pass over one sequence that a team takes.
#pragma once
#include "common/mask.cuh"
#include "decode/params.cuh"

constexpr int START_COST = 1;  // what opening a sequence counts for on the line, in iterations

// With INVARIANT, the splits follow from a sequence's own length, and a range takes the splits that begin in it.
constexpr int MIN_SPLIT_ITERATIONS = 256 / ITERATION_KEYS, MAX_SPLITS = Config::INVARIANT_SPLITS;

struct DecodeWork {
  Sequence sequence;
  int first_key, passes, iterations;  // a sequence without keys still takes an iteration, to write its zeros

  INLINE i64 cost() const { return START_COST + i64(passes) * iterations; }
  INLINE int invariant_split_iterations(const DecodeSchedule& schedule) const {
    return sequence.queries.size() > schedule.split_q_len ? iterations
                                                          : max(MIN_SPLIT_ITERATIONS, ceil_div(iterations, MAX_SPLITS));
  }
};

INLINE DecodeWork read_work(const DecodeParams& params, int seq) {
  const DecodeSchedule& schedule = params.schedule;
  Sequence sequence = read_narrowed_sequence<Config>(params.problem, seq);
  int q_len = sequence.queries.size(), first_key = sequence.keys.live.first & -BLOCK_KEYS;
  int passes = schedule.tile_tokens.divide(q_len + schedule.tile_tokens.value - 1);
  return {sequence, first_key, passes, max(1, int(ceil_div<u32>(sequence.keys.live.end - first_key, ITERATION_KEYS)))};
}

struct Team {
  int head_set, range, member;  // `member` is this warp's place in the team

  INLINE Team(const DecodeSchedule& schedule) {
    int warp = uniform(threadIdx.x / 32), index = blockIdx.x * (blockDim.x / TEAM_THREADS) + warp / TEAM_WARPS;
    range = schedule.head_sets.divide(index), head_set = index - range * schedule.head_sets.value,
    member = warp % TEAM_WARPS;
    if (CLUSTERED) range = index, head_set = blockIdx.y;
  }
};

INLINE int kv_head_of(const DecodeSchedule& schedule, int head_set) { return schedule.head_tiles.divide(head_set); }

INLINE TileRows rows_of(const DecodeParams& params, const DecodeWork& work, int seq, int pass, int head_set) {
  const DecodeSchedule& schedule = params.schedule;
  int kv_head = kv_head_of(schedule, head_set), group = params.problem.layout.group_size;
  int head = (head_set - kv_head * schedule.head_tiles.value) * schedule.pack.value;
  int token = work.sequence.queries.first + pass * schedule.tile_tokens.value;
  return {seq, token, kv_head * group + head, min(schedule.tile_tokens.value, work.sequence.queries.end - token),
          min(schedule.pack.value, group - head)};
}

// A place in a range.
struct Cursor {
  DecodeWork work;
  int seq, pass, iteration, end_iteration;  // the split runs on to `end_iteration`
  i64 start, range_size;                    // `start` is where the pass begins, counted from where the range does
  bool done;

  // Moves to the first split at or after `iteration`.
  INLINE void seek(const DecodeParams& params) {
    while (!CLUSTERED && (pass == work.passes || iteration >= work.iterations)) {
      iteration = 0;
      if (pass < work.passes) {
        ++pass, start += work.iterations;
        continue;
      }
      ++seq, start += START_COST, pass = 0;
      if ((done = seq >= params.schedule.stream_k.sequences.end || start >= range_size)) return;
      work = read_work(params, seq);
      if (start < 0) skip_earlier_ranges(params.schedule);
    }
    done = start + iteration >= range_size;
    i64 split_end = INVARIANT ? iteration + work.invariant_split_iterations(params.schedule) : range_size - start;
    end_iteration = min(i64(work.iterations), split_end);
  }

  INLINE void skip_earlier_ranges(const DecodeSchedule& schedule) {
    if (-start >= work.iterations) pass = min(i64(work.passes), work.passes > 1 ? -start / work.iterations : 1);
    start += i64(pass) * work.iterations;
    if (pass == work.passes) return;
    iteration = -start;
    if (INVARIANT)
      iteration =
          ceil_div(iteration, work.invariant_split_iterations(schedule)) * work.invariant_split_iterations(schedule);
  }
};

// The CTA measures the line, and each warp gets a cursor at the run in which its range begins.
INLINE Cursor find_range(const DecodeParams& params, const Team& team) {
  constexpr int KEPT = 64;  // in a small batch, reading a sequence again would show in the time
  __shared__ Line<MOST_THREADS> line;
  __shared__ DecodeWork first_works[KEPT];
  const StreamK& stream_k = params.schedule.stream_k;
  Range run = stream_k.run(threadIdx.x);
  i64 cost = 0;
  NO_UNROLL for (int seq = run.first; seq < run.end; ++seq) {
    DecodeWork work = read_work(params, seq);
    if (threadIdx.x < KEPT && seq == run.first) first_works[threadIdx.x] = work;
    cost += work.cost();
  }
  line.add_run(cost);
  __syncthreads();

  // Every range opens a split, so the line starts after the first sequence has been opened.
  LineSearch search(line.run_ends, stream_k);
  Cursor cursor = {};
  cursor.range_size = stream_k.range_size(max(search.total - START_COST, 1ll));
  auto [thread, start] = search.find(START_COST + team.range * cursor.range_size);
  cursor.seq = stream_k.run(thread).first - 1, cursor.start = start;
  if (thread < KEPT && start + START_COST < cursor.range_size && cursor.seq + 1 < stream_k.sequences.end) {
    ++cursor.seq, cursor.start += START_COST, cursor.work = first_works[thread];
    if (cursor.start < 0) cursor.skip_earlier_ranges(params.schedule);
    cursor.end_iteration = cursor.iteration;
  }
  return cursor;
}

INLINE int invariant_job(const DecodeSchedule& schedule, int seq, int pass, int head_set) {
  return ((seq - schedule.stream_k.sequences.first) * schedule.split_passes + pass) * schedule.head_sets.value +
         head_set;
}
INLINE int invariant_row(const DecodeSchedule& schedule, int job, int split) {
  return schedule.stream_k.first_row + (job * schedule.max_splits + split) * schedule.stream_k.partial_rows;
}

// Where in scratch the split that the cursor has just entered goes; 0 if it is a whole pass, and goes to the output.
INLINE int row_of_split(const DecodeSchedule& schedule, const Team& team, const Cursor& at) {
  if (at.iteration == 0 && at.end_iteration == at.work.iterations) return 0;
  if (CLUSTERED) return -1;  // in no scratch
  if (!INVARIANT) return schedule.stream_k.row_of_partial(team.head_set, team.range, at.iteration == 0);
  int split = at.iteration / at.work.invariant_split_iterations(schedule);
  return invariant_row(schedule, invariant_job(schedule, at.seq, at.pass, team.head_set), split);
}

// What the fetching side of a warp tells the using side.
struct alignas(16) Split {
  int iterations;  // 0 after the last split
  int first_key, row;
  int iterations_before, iterations_in_pass;
  TileRows rows;
  Sequence sequence;
};

INLINE void write_job_of_range(const DecodeParams& params, const Team& team, const Split& first, i64 range_size) {
  const DecodeSchedule& schedule = params.schedule;
  CombineJob job = {};
  if (first.iterations && first.iterations_before) {
    u32 size = min(range_size, i64(FAR));
    int earlier = ceil_div<u32>(first.iterations_before, size);
    int later = (first.iterations_in_pass - first.iterations_before - 1) / size;
    job = schedule.stream_k.job(first.rows, schedule.pack, team.head_set, team.range, earlier, later);
  }
  jobs(params.problem)[team.range * schedule.head_sets.value + team.head_set] = job;
}

INLINE void write_invariant_jobs(const DecodeParams& params) {
  const DecodeSchedule& schedule = params.schedule;
  int count = invariant_job(schedule, schedule.stream_k.sequences.end, 0, 0);
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    int tile = schedule.head_sets.divide(index), head_set = index - tile * schedule.head_sets.value;
    int seq = schedule.stream_k.sequences.first + tile / schedule.split_passes, pass = tile % schedule.split_passes;
    DecodeWork work = read_work(params, seq);
    int splits = ceil_div(work.iterations, work.invariant_split_iterations(schedule));
    jobs(params.problem)[index] = {rows_of(params, work, seq, pass, head_set),
                                   schedule.pack,
                                   pass < work.passes && splits > 1 ? splits : 0,
                                   invariant_row(schedule, index, 0),
                                   invariant_row(schedule, index, 1),
                                   schedule.stream_k.partial_rows,
                                   0,
                                   1};
  }
}

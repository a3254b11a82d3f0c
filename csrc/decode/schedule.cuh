// Equal ranges, worked out from the lengths. The iterations of all sequences are laid end to end on a line, which is
// cut into as many ranges as a column has teams. A split is the part of one pass over one sequence that a team takes.
#pragma once
#include "decode/params.cuh"

constexpr int START_COST = 1;  // what opening a sequence counts for on the line, in iterations

// In a mixed batch, the last ranges stay empty, and the prefill kernel gets their processors: it needs little of the
// memory's bandwidth, and this kernel few of the tensor cores. The fraction given up grows with the prefill kernel's
// rows for each iteration here, up to a third: the rest still keep memory busy.
constexpr float YIELD_PER_ROW = 0.0075f, PREFILL_TILE_ROWS = 128;

// With INVARIANT, the cuts follow from a sequence's own length, and a range takes the splits that begin in it.
constexpr int MIN_SPLIT_ITERATIONS = 256 / ITERATION_KEYS, MAX_SPLITS = 64;

struct Work {
  Sequence sequence;
  int first_key, passes, iterations;  // a sequence without keys still takes a iteration, to write its zeros

  INLINE i64 cost() const { return START_COST + i64(passes) * iterations; }
  INLINE int invariant_split_iterations(const Schedule& schedule) const {
    return sequence.queries.size() > schedule.split_q_len ? iterations
                                                          : max(MIN_SPLIT_ITERATIONS, ceil_div(iterations, MAX_SPLITS));
  }
};

INLINE Work read_work(const Params& params, int seq) {
  const Schedule& schedule = params.schedule;
  Sequence sequence = read_sequence(params.problem, seq);
  int q_len = sequence.queries.size(), first_key = sequence.keys.live.first & -BLOCK_KEYS;
  int passes = q_len > schedule.max_q_len ? 0 : schedule.tile_tokens.divide(q_len + schedule.tile_tokens.value - 1);
  return {sequence, first_key, passes, max(1, int(ceil_div<u32>(sequence.keys.live.end - first_key, ITERATION_KEYS)))};
}

struct Team {
  int column, range, member;  // `member` is this warp's place in the team

  INLINE Team(const Schedule& schedule) {
    int warp = uniform(threadIdx.x / 32), index = blockIdx.x * (blockDim.x / TEAM_THREADS) + warp / TEAM_WARPS;
    range = schedule.columns.divide(index), column = index - range * schedule.columns.value, member = warp % TEAM_WARPS;
  }
};

INLINE int kv_head_of(const Schedule& schedule, int column) { return schedule.head_tiles.divide(column); }

INLINE TileRows rows_of(const Params& params, const Work& work, int seq, int pass, int column) {
  const Schedule& schedule = params.schedule;
  int kv_head = kv_head_of(schedule, column), group = params.problem.layout.group;
  int head = (column - kv_head * schedule.head_tiles.value) * schedule.pack.value;
  int token = work.sequence.queries.first + pass * schedule.tile_tokens.value;
  return {seq, token, kv_head * group + head, min(schedule.tile_tokens.value, work.sequence.queries.end - token),
          min(schedule.pack.value, group - head)};
}

struct Row {
  int index, token, head;  // token and head count from the start of q
  bool exists;

  INLINE Row(const Schedule& schedule, const TileRows& rows, int index) : index(index) {
    token = schedule.pack.divide(index), head = index - token * schedule.pack.value;
    exists = token < rows.tokens && head < rows.heads;
    token += rows.token, head += rows.head;
  }
};

// A place in a range.
struct Cursor {
  Work work;
  int seq, pass, iteration, end_iteration;  // the split runs on to `end_iteration`
  i64 start, range_size;                    // `start` is where the pass begins, counted from where the range does
  bool done;

  // Moves to the first split at or after `iteration`.
  INLINE void seek(const Params& params) {
    while (pass == work.passes || iteration >= work.iterations) {
      iteration = 0;
      if (pass < work.passes) {
        ++pass, start += work.iterations;
        continue;
      }
      ++seq, start += START_COST, pass = 0;
      if ((done = seq >= params.schedule.sequences.end || start >= range_size)) return;
      work = read_work(params, seq);
      if (start < 0) skip_earlier_ranges(params.schedule);
    }
    done = start + iteration >= range_size;
    i64 cut = INVARIANT ? iteration + work.invariant_split_iterations(params.schedule) : range_size - start;
    end_iteration = min(i64(work.iterations), cut);
  }

  INLINE void skip_earlier_ranges(const Schedule& schedule) {
    if (-start >= work.iterations) pass = min(i64(work.passes), work.passes > 1 ? -start / work.iterations : 1);
    start += i64(pass) * work.iterations;
    if (pass == work.passes) return;
    iteration = -start;
    if (INVARIANT)
      iteration =
          ceil_div(iteration, work.invariant_split_iterations(schedule)) * work.invariant_split_iterations(schedule);
  }
};

// Each thread of the CTA measures a run of sequences.
struct Run {
  i64 cost = 0;
  float prefill_cost = 0;  // query rows times iterations, of the sequences left to the prefill kernel
  Sequence last = {};

  static INLINE int length(const Schedule& schedule) {
    return (schedule.sequences.size() + blockDim.x - 1) >> (31 - __clz(blockDim.x));
  }

  INLINE explicit Run(const Params& params) {
    const Schedule& schedule = params.schedule;
    int first = schedule.sequences.first + threadIdx.x * length(schedule);
    NO_UNROLL for (int seq = first; seq < min(first + length(schedule), schedule.sequences.end); ++seq) {
      Work work = read_work(params, seq);
      cost += work.cost(), last = work.sequence;
      if (int q_len = last.queries.size(); q_len > schedule.max_q_len)
        prefill_cost += fmaxf(float(q_len) * params.problem.layout.group, PREFILL_TILE_ROWS) * work.iterations;
    }
  }
};

// The CTA adds up its runs, and each warp gets a cursor before the run in which its range begins.
INLINE Cursor find_range(const Params& params, const Team& team, const Run& run) {
  __shared__ i64 run_ends[MOST_THREADS];  // counted from the start of the warp's first run
  __shared__ float prefill_costs[MOST_THREADS / 32];
  const Schedule& schedule = params.schedule;
  run_ends[threadIdx.x] = sum_up_to_lane(run.cost);
  if (schedule.precedes_prefill) prefill_costs[threadIdx.x / 32] = sum_over_lanes<1, 32>(run.prefill_cost);
  __syncthreads();

  bool is_warp = lane_id() < blockDim.x / 32;
  i64 warp_cost = is_warp ? run_ends[32 * lane_id() + 31] : 0, warp_end = sum_up_to_lane(warp_cost);
  // Every range opens a split, so the line starts after the first sequence has been opened.
  i64 total = max(__shfl_sync(ALL_LANES, warp_end, 31) - START_COST, 1ll);
  int ranges = schedule.ranges;
  if (schedule.precedes_prefill) {
    float rows = sum_over_lanes<1, 32>(is_warp ? prefill_costs[lane_id()] : 0) * reciprocal(total);
    ranges -= min(__float2int_ru(ranges * rows * YIELD_PER_ROW), ranges / 3);
  }
  i64 size = ceil_div<u64>(total, ranges), begin = START_COST + team.range * size;
  int warp = min(__popc(__ballot_sync(ALL_LANES, warp_end <= begin)), int(blockDim.x / 32 - 1));
  i64 before = __shfl_sync(ALL_LANES, warp_end - warp_cost, warp);
  int passed = __popc(__ballot_sync(ALL_LANES, before + run_ends[32 * warp + lane_id()] <= begin));
  if (passed) before += run_ends[32 * warp + passed - 1];

  Cursor cursor = {};
  cursor.seq = schedule.sequences.first + (32 * warp + passed) * Run::length(schedule) - 1;
  cursor.start = before - begin, cursor.range_size = size;
  return cursor;
}

// By default a range has room for two splits: one that continues a pass from an earlier range, and one that begins a
// pass for a later range to continue.
INLINE int row_of_range(const Schedule& schedule, int column, int range, bool begins_pass) {
  return schedule.first_row + ((column * 2 + begins_pass) * schedule.ranges + range) * schedule.rows_per_partial;
}

INLINE int invariant_job(const Schedule& schedule, int seq, int pass, int column) {
  return ((seq - schedule.sequences.first) * schedule.split_passes + pass) * schedule.columns.value + column;
}
INLINE int invariant_row(const Schedule& schedule, int job, int split) {
  return schedule.first_row + (job * schedule.max_splits + split) * schedule.rows_per_partial;
}

// Where in scratch the split that the cursor has just entered goes; 0 if it is a whole pass, and goes to the output.
INLINE int row_of_split(const Schedule& schedule, const Team& team, const Cursor& at) {
  if (at.iteration == 0 && at.end_iteration == at.work.iterations) return 0;
  if (!INVARIANT) return row_of_range(schedule, team.column, team.range, at.iteration == 0);
  int split = at.iteration / at.work.invariant_split_iterations(schedule);
  return invariant_row(schedule, invariant_job(schedule, at.seq, at.pass, team.column), split);
}

// What the fetching side of a warp tells the using side.
struct alignas(16) Split {
  int iterations;  // 0 after the last split
  int first_key, row;
  int iterations_before, iterations_in_pass;
  TileRows rows;
  Sequence sequence;
};

// Each range that continues a pass has one part of its merge, so the merge is as evenly spread as the splits are.
INLINE void write_job_of_range(const Params& params, const Team& team, const Split& first, i64 range_size) {
  const Schedule& schedule = params.schedule;
  CombineJob job = {};
  if (first.iterations && first.iterations_before) {
    u32 size = min(range_size, i64(FAR));
    int earlier = ceil_div<u32>(first.iterations_before, size);
    int later = (first.iterations_in_pass - first.iterations_before - 1) / size;
    int opener = team.range - earlier;
    job = {first.rows, schedule.pack.value, earlier + 1 + later, row_of_range(schedule, team.column, opener, true),
            row_of_range(schedule, team.column, opener + 1, false), schedule.rows_per_partial,
            earlier - 1, earlier + later};
  }
  jobs(params.problem)[schedule.first_job + team.range * schedule.columns.value + team.column] = job;
}

INLINE void write_invariant_jobs(const Params& params) {
  const Schedule& schedule = params.schedule;
  int count = invariant_job(schedule, schedule.sequences.end, 0, 0);
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x) {
    int tile = schedule.columns.divide(index), column = index - tile * schedule.columns.value;
    int seq = schedule.sequences.first + tile / schedule.split_passes, pass = tile % schedule.split_passes;
    Work work = read_work(params, seq);
    int splits = ceil_div(work.iterations, work.invariant_split_iterations(schedule));
    jobs(params.problem)[schedule.first_job + index] = {
        rows_of(params, work, seq, pass, column), schedule.pack.value, pass < work.passes && splits > 1 ? splits : 0,
        invariant_row(schedule, index, 0), invariant_row(schedule, index, 1), schedule.rows_per_partial, 0, 1};
  }
}

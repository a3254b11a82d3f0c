// The division of work, by stream-K. The costs of all sequences are laid end to end on a line, which is cut into equal
// ranges. Every CTA measures the line for itself, from the lengths, so there is no plan.
#pragma once
#include "common/partials.cuh"
#include "common/sequence.cuh"

// Each range has several workers, which take different tiles over the same stretch of the line.
struct StreamK {
  Range sequences;  // those of this launch
  int run_length;   // how many of them each thread of a CTA measures
  int warps;        // that have any
  Divisor ranges;
  int first_row, partial_rows;  // in scratch: where partial results begin, and the room that each has

  INLINE Range run(int thread) const {
    int first = sequences.first + thread * run_length;
    return {first, min(first + run_length, sequences.end)};
  }

  INLINE i64 range_size(i64 total) const {
    int shift = max(34 - __clzll(total), 0);  // brings the total below 2^30
    return i64(ranges.divide(((total - 1) >> shift) + ranges.value)) << shift;
  }

  // A worker leaves at most two partial results: of a tile that it continues, and of one that it opens.
  INLINE int row_of_partial(int worker, int range, bool opens) const {
    return first_row + ((worker * 2 + opens) * ranges.value + range) * partial_rows;
  }

  // For a tile that this range continues, between `earlier` and `later` others. Each range that continues it has one
  // part of its combine, so the combine is as evenly spread as the splits are.
  INLINE CombineJob job(const TileRows& rows, const Divisor& pack, int worker, int range, int earlier,
                        int later) const {
    int opener = range - earlier;
    int first = row_of_partial(worker, opener, true), second = row_of_partial(worker, opener + 1, false);
    return {rows, pack, earlier + 1 + later, first, second, partial_rows, earlier - 1, earlier + later};
  }
};

// The costs of the threads' runs, in shared memory.
template <int MOST_THREADS> struct Line {
  i64 run_ends[MOST_THREADS];  // counted from the start of the warp's first run

  // By all threads of the warps that have runs, before the CTA synchronises.
  INLINE void add_run(i64 cost) { run_ends[threadIdx.x] = sum_up_to_lane(cost); }
};

// A warp's reading of a finished line.
struct LineSearch {
  const i64* run_ends;
  int warps;
  i64 warp_cost, warp_end, total;

  INLINE LineSearch(const i64* run_ends, const StreamK& stream_k) : run_ends(run_ends), warps(stream_k.warps) {
    warp_end = warp_cost = total = run_ends[31];
    if (warps == 1) return;
    warp_cost = lane_id() < warps ? run_ends[32 * lane_id() + 31] : 0;
    warp_end = sum_up_to_lane(warp_cost), total = __shfl_sync(ALL_LANES, warp_end, 31);
  }

  struct Found {
    int thread;  // whose run holds the point; past the last run if the line ends before it
    i64 start;   // of that run, counted from the point
  };

  INLINE Found find(i64 point) const {
    int warp = min(__popc(__ballot_sync(ALL_LANES, warp_end <= point)), warps - 1);
    i64 start = __shfl_sync(ALL_LANES, warp_end - warp_cost, warp) - point;
    int passed = __popc(__ballot_sync(ALL_LANES, start + run_ends[32 * warp + lane_id()] <= 0));
    return {32 * warp + passed, passed ? start + run_ends[32 * warp + passed - 1] : start};
  }
};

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

// A range may end at any point of a unit in (low, high]. Ends outside count as the unit's own.
struct CutPoints {
  int low, high;
};

// `opening` is the part of the cost before the first key. A split of less than `margin` is not worth making.
INLINE CutPoints cut_points(int cost, int opening, int margin) {
  int low = opening + margin, high = cost - margin;
  if (high < low) low = high = cost / 2;
  return {low, high};
}

// How a range lies over a unit, which is a stretch of the line whose tiles are split together.
struct Overlap {
  i64 start, size;  // of the unit, counted from where the range begins, and of the range
  CutPoints cuts;

  INLINE bool unit_is_before() const { return start + cuts.high < 0; }
  INLINE bool unit_is_after() const { return start + cuts.low >= size; }
  INLINE bool opens() const { return start + cuts.low >= 0; }
  INLINE bool closes() const { return start + cuts.high < size; }
  // How many other ranges have some of the unit, before this one and after it.
  INLINE int earlier() const { return opens() ? 0 : ceil_div<u32>(-start - cuts.low, min(size, i64(0x7fffffff))); }
  INLINE int later() const { return closes() ? 0 : u32(start + cuts.high) / u32(size); }

  // This range's blocks of keys. `block_at` takes a point of the unit to the nearest boundary between two.
  template <class BlockAt> INLINE Range blocks(BlockAt block_at) const {
    return {opens() ? 0 : max(block_at(-start), 1), closes() ? FAR : max(block_at(size - start), 1)};
  }
};

// With batch_invariant a tile's splits follow from its sequence alone, and a range takes those that begin in it. They
// are added up in order: by the CTA that opens the tile as far as it gets, and by the combine kernel from there. So the
// bits never vary. That CTA's room in scratch has ROOM_ROWS for its own total, and then the rows of each later split.
template <class Config, int ROOM_ROWS> struct InvariantSplits {
  u32 rows, each, count;  // of the tile, blocks in a split, and splits
  u32 first, end;         // this range's
  int room;

  // `mine` are this range's of the tile's blocks, and `opener` is the CTA that opens it.
  INLINE InvariantSplits(const StreamK& stream_k, u32 rows, u32 blocks, u32 fewest_blocks, u32 token_tiles, Range mine,
                         int opener)
      : rows(rows) {
    u32 most = min(1 + Config::INVARIANT_ROWS / rows, ceil_div<u32>(Config::INVARIANT_SPLITS, token_tiles));
    each = max(ceil_div(blocks, most), fewest_blocks), count = ceil_div(blocks, each);
    first = ceil_div<u32>(mine.first, each), end = min(ceil_div<u32>(mine.end, each), count);
    room = stream_k.first_row + opener * stream_k.partial_rows;
  }

  INLINE int row_of(u32 later_split) const { return room + ROOM_ROWS + (later_split - 1) * rows; }

  // For the opener, if it leaves splits to others.
  INLINE CombineJob job(const TileRows& tile_rows, const Divisor& pack) const {
    return {tile_rows, pack, int(1 + count - end), room, row_of(end), int(rows), 0, 1};
  }

  // Leaves the whole tile with one split's blocks, and says where its result goes.
  template <class Tile> INLINE void take(Tile& tile, u32 split, bool opens) const {
    tile.keep_blocks(split * each, (split + 1) * each);
    if (opens) tile.earlier_row = split ? room : 0, tile.partial_row = split + 1 < count ? room : 0;
    else tile.partial_row = row_of(split);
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

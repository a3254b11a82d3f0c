// Stream-K for the prefill kernel. This is one thread's arithmetic, which the tests also run on the CPU.
//
// A sequence's tiles are taken in bands of up to 4 along its tokens, and in a band head set after head set. Each gang's
// worth of them is a unit, and has one stretch of the line. A range that ends inside a unit splits its tiles' keys.
#pragma once
#include "prefill/tile.cuh"

constexpr int BAND_TILES = 4, KEYS_PER_COUNT = 4, BLOCK_COUNT = BLOCK_KEYS / KEYS_PER_COUNT;
constexpr u32 MOST_COUNTED_KEYS = 1 << 28;  // times a weight below 32, a unit's cost then fits 31 bits
static_assert(BAND_TILES == KEYS_PER_COUNT, "a band then sees `tile_tokens` more counts than the one before it");

// What a sequence costs. The keys of its bands rise evenly from `first_keys` until they reach `most_keys`, which is
// true of causal masks and sliding windows. For other masks the balance is rougher, and the result the same.
struct PrefillWork {
  Sequence sequence;
  int token_tiles, head_sets, gang_bits;
  int first_keys, rise, rising_bands, most_keys;  // in counts
  int opening, weight, margin;
  i64 total;

  INLINE int bands() const { return ceil_div<u32>(token_tiles, BAND_TILES); }
  INLINE int height(int band) const { return min(token_tiles - band * BAND_TILES, BAND_TILES); }
  INLINE int units(int height) const { return (u32(height) * head_sets + (1 << gang_bits) - 1) >> gang_bits; }
  INLINE int unit_cost(int band) const {
    return opening + weight * (band < rising_bands ? first_keys + rise * band : most_keys);
  }
  INLINE i64 cost_before(int band) const {
    if (!band) return 0;
    int rising = min(band, rising_bands);
    i64 keys = i64(rising) * (2 * first_keys + rise * (rising - 1)) / 2 + i64(band - rising) * most_keys;
    return (i64(band) * opening + weight * keys) * units(BAND_TILES);
  }
};

INLINE PrefillWork read_work(const Problem& p, const PrefillSchedule& schedule, int gang_bits, int seq) {
  const Costs& costs = schedule.costs;
  PrefillWork work = {read_narrowed_sequence<Config>(p, seq)};
  const Sequence& sequence = work.sequence;
  int q_len = sequence.queries.size();
  work.total = is_padding(p, seq) ? 0 : costs.empty;
  if (!q_len) return work;

  const Tiling& tiling = schedule.tilings[schedule.tiling_of(sequence.queries)];
  int tile_tokens = tiling.tile_tokens.value, busy = (min(q_len, tile_tokens) * tiling.pack.value - 1) >> 6;
  work.token_tiles = token_tiles(tiling, sequence.queries), work.head_sets = tiling.head_sets.value;
  work.gang_bits = gang_bits, work.opening = costs.openings[busy];
  work.weight = costs.weights[busy], work.margin = costs.margins[busy];

  auto keys_of_first = [&](int queries) {
    Range reach = seen_by_any<Config>(sequence, {0, queries});
    return reach.first < reach.end ? min(u32(reach.end - first_key_to_copy(p, reach.first)), MOST_COUNTED_KEYS) : 1;
  };
  u32 keys = keys_of_first(q_len);
  if (work.token_tiles == 1) {
    work.most_keys = ceil_div<u32>(keys, BLOCK_KEYS) * BLOCK_COUNT;
    work.total = i64(work.units(1)) * work.unit_cost(0);
    return work;
  }

  if (keys > schedule.keys_in_l2 && gang_bits == 0) work.weight = costs.from_dram;
  const Range& window = sequence.keys.window;
  u32 most = min(keys, min(u32(window.end) - window.first, u32(FAR)) + tile_tokens + BLOCK_KEYS / 2);
  u32 typical = keys_of_first(min(q_len, (work.height(0) + 1) * tile_tokens / 2)) + BLOCK_KEYS / 2;  // of band 0
  work.most_keys = ceil_div<u32>(most, BLOCK_KEYS) * BLOCK_COUNT, work.rise = tile_tokens;
  work.first_keys = clamp<int>(typical / KEYS_PER_COUNT, BLOCK_COUNT, work.most_keys);
  work.rising_bands = tiling.tile_tokens.divide(work.most_keys - work.first_keys + tile_tokens - 1);
  int last = work.bands() - 1;
  work.total = work.cost_before(last) + i64(work.units(work.height(last))) * work.unit_cost(last);
  return work;
}

// The least and the greatest cost of a unit.
struct CostSpread {
  u32 least = ~0u, most = 0;

  INLINE void add(const CostSpread& other) { least = min(least, other.least), most = max(most, other.most); }
  INLINE void add_units_of(const PrefillWork& work) {
    if (work.token_tiles) add({u32(work.unit_cost(0)), u32(work.opening + work.weight * work.most_keys)});
  }
};

// In an even batch, slightly longer ranges may hold whole units, and leave nothing to combine.
INLINE i64 range_size(const PrefillSchedule& schedule, const Gangs& gangs, i64 total, const CostSpread& spread) {
  i64 size = max(gangs.stream_k.range_size(max(total, 1ll)), i64(schedule.costs.min_range));
  if (spread.least != spread.most || size > FAR) return size;
  u32 whole = ceil_div<u32>(size, spread.most) * spread.most;
  return whole <= size + size / 32 + schedule.costs.splitting ? whole : size;
}

// Where a CTA is in its gang's range. It lives in shared memory, since the scheduler has as few as 32 registers.
struct RangeCursor {
  PrefillWork work;  // of the sequence at hand
  i64 size;          // of the range
  i64 start, end;    // of the unit at hand and of its sequence, counted from where the range begins
  int choice, cta;   // of gangs, and by `place_of`
  int seq, band, unit;
  CutPoints cuts;  // of the unit at hand
};

// `Queue` has `Tile& next()` and `push()`.
template <class Queue> struct RangeWalk {
  const Problem& p;
  const PrefillSchedule& schedule;
  RangeCursor& at;
  Queue& queue;
  PrefillWork& work = at.work;

  INLINE const Gangs& gangs() const { return schedule.gangs[at.choice]; }
  INLINE int range() const { return at.cta >> work.gang_bits; }
  INLINE int member() const { return at.cta & ((1 << work.gang_bits) - 1); }
  INLINE Overlap overlap() const { return {at.start, at.size, at.cuts}; }

  // From the start of a sequence whose work has been read.
  INLINE void run() {
    while (true) {
      at.end = at.start + work.total;
      if (at.end > 0 && work.token_tiles) take_sequence();
      forget_loads();
      at.start = at.end;
      if (at.start >= at.size || ++at.seq >= gangs().stream_k.sequences.end) return;
      work = read_work(p, schedule, gangs().bits, at.seq);
    }
  }

  INLINE void skip_earlier_units() {
    int band = 0;
    NO_UNROLL for (int past = work.bands(); past - band > 1;) {
      int middle = (band + past) / 2;
      if (at.start + work.cost_before(middle) <= 0) band = middle;
      else past = middle;
    }
    i64 start = at.start + work.cost_before(band);
    int unit = __fdividef(-start, work.unit_cost(band)) * 0.99999f;  // too few is safe: the rest are passed over
    at.band = band, at.unit = unit, at.start = start + i64(unit) * work.unit_cost(band);
  }

  INLINE void take_sequence() {
    at.band = at.unit = 0;
    if (at.start < 0) skip_earlier_units();
    NO_UNROLL while (at.band < work.bands()) {
      Overlap next = {at.start, at.size, cut_points(work.unit_cost(at.band), work.opening, work.margin)};
      if (next.unit_is_after()) return;
      at.cuts = next.cuts;
      if (!next.unit_is_before()) take_unit();
      forget_loads();
      at.start += work.unit_cost(at.band);
      if (++at.unit == work.units(work.height(at.band))) at.unit = 0, ++at.band;
    }
  }

  // This member's tile of the unit, whole. False if the gang has more members than the unit has tiles.
  INLINE bool describe() const {
    u32 index = (at.unit << work.gang_bits) + member(), height = work.height(at.band);
    u32 head_set = height == 3 ? index / 3 : index >> height / 2, along = index - head_set * height;
    if (head_set >= work.head_sets) return false;
    if (head_set % 2) along = height - 1 - along;  // so that no member always has the band's longest tile
    int tiles_after = work.token_tiles - 1 - at.band * BAND_TILES - along;
    describe_tile(p, schedule, at.seq, work.sequence, head_set, tiles_after, queue.next());
    forget_loads();
    return true;
  }

  INLINE Range my_blocks() const {
    return overlap().blocks(
        [&](int point) { return int((u32(point - work.opening) / work.weight + BLOCK_COUNT / 2) / BLOCK_COUNT); });
  }

  INLINE void take_unit() {
    if (!describe()) return;
    if constexpr (Config::INVARIANT) return take_invariant_splits();
    Tile& tile = queue.next();
    if (!overlap().opens() || !overlap().closes()) {
      Range blocks = my_blocks();
      tile.keep_blocks(blocks.first, blocks.end);
      tile.partial_row = gangs().stream_k.row_of_partial(member(), range(), overlap().opens());
    }
    queue.push();
    if (Overlap mine = overlap(); !mine.opens())
      jobs(p)[at.cta] = gangs().stream_k.job(tile.rows, tile.pack, member(), range(), mine.earlier(), mine.later());
  }

  INLINE void take_invariant_splits() {
    const Tile& whole = queue.next();
    u32 rows = whole.rows.tokens * whole.pack.value;
    InvariantSplits<Config, TILE_ROWS> splits(
        gangs().stream_k, rows, whole.blocks, max(rows / 16, clamp<u32>(whole.blocks / 4, 2, Config::INVARIANT_BLOCKS)),
        work.token_tiles, my_blocks(), at.cta - (overlap().earlier() << work.gang_bits));
    if (overlap().opens() && splits.end < splits.count) jobs(p)[at.cta] = splits.job(whole.rows, whole.pack);
    NO_UNROLL for (u32 split = splits.first; split < splits.end; ++split) {
      if (split > splits.first) describe();
      splits.take(queue.next(), split, overlap().opens());
      queue.push();
    }
  }
};

// Stream-K for the MLA kernel. This is one thread's arithmetic, which the tests also run on the CPU.
//
// Each gang's worth of a sequence's tiles is a unit, and has one stretch of the line. A range that ends inside a unit
// splits its tiles' keys.
#pragma once
#include "common/mask.cuh"
#include "mla/params.cuh"

constexpr int EMPTY_COST = BLOCK_KEYS / 4;  // of passing over a sequence with no queries

// Query rows, and the blocks of keys that one CTA runs them over.
struct alignas(8) MlaTile {
  int blocks;               // 0 when there are no more tiles
  int first_key, key_step;  // from one block to the next
  Range clear;              // keys that every row sees
  TileRows rows;
  Sequence sequence;
  int partial_row;  // where in scratch the result goes; 0 for the output
  int earlier_row;  // if INVARIANT, where the result of the tile's earlier splits is; else 0

  // With no keys it still runs one block, all of it masked, so that the pipeline needs no special case.
  INLINE void keep_blocks(int first, int end) {
    blocks = min(end, blocks) - first, first_key += first * BLOCK_KEYS;
    if (blocks <= 0) blocks = 1, first_key = 0, clear = sequence.keys.live = {0, 0};
  }
};

// Blocks start at a multiple of 8 keys, which is what one copy brings.
INLINE int blocks_in(Range keys) {
  return keys.first < keys.end ? ceil_div<u32>(keys.end - (keys.first & -8), BLOCK_KEYS) : 0;
}

// A sequence's tiles are numbered across the heads, and then along the queries. These count from its first query.
INLINE Range queries_of_tiles(const MlaSchedule& schedule, int q_len, int first, int last) {
  int tokens = schedule.tile_tokens.value;
  return {schedule.head_tiles.divide(first) * tokens, min((schedule.head_tiles.divide(last) + 1) * tokens, q_len)};
}

// `tokens` is not positive if the sequence has no such tile.
INLINE TileRows rows_of_tile(const Problem& p, const MlaSchedule& schedule, int seq, Range queries, int index) {
  Range mine = queries_of_tiles(schedule, queries.size(), index, index);
  int pack = schedule.pack.value, head = (index - schedule.head_tiles.divide(index) * schedule.head_tiles.value) * pack;
  return {seq, queries.first + mine.first, head, mine.size(), min(pack, p.layout.group_size - head)};
}

// With all of its keys. Returns whether there is such a tile.
INLINE bool describe_tile(const Problem& p, const MlaSchedule& schedule, int seq, const Sequence& sequence, int index,
                          MlaTile& tile) {
  TileRows rows = rows_of_tile(p, schedule, seq, sequence.queries, index);
  if (rows.tokens <= 0) return false;
  int q_len = sequence.queries.size(), pair = Config::PAIRED;  // a pair runs over all the keys that either needs
  Range readers = queries_of_tiles(schedule, q_len, index & ~pair, index | pair);
  Range reach = seen_by_any<Config>(sequence, readers);
  Range clear = seen_by_all<Config>(sequence, queries_of_tiles(schedule, q_len, index, index));
  tile = {blocks_in(reach), reach.first & -8, BLOCK_KEYS, clear, rows, sequence};
  if (first_key_is_dead<Config>(p, sequence, {seq, sequence.queries.first + readers.first, 0, readers.size()}))
    ++tile.sequence.keys.live.first;
  return true;
}

// Every unit counts for all the keys of its sequence. That is too much only for a prompt.
struct MlaWork {
  Sequence sequence;
  int token_tiles, units, unit_cost, idle_cost;

  INLINE i64 total() const { return i64(units) * unit_cost + idle_cost; }
};

INLINE MlaWork read_work(const Problem& p, const MlaSchedule& schedule, int seq) {
  Sequence sequence = read_sequence(p, seq);
  int q_len = sequence.queries.size();
  if (!q_len) return {sequence, 0, 0, 0, is_padding(p, seq) ? 0 : EMPTY_COST};
  int token_tiles = schedule.tile_tokens.divide(q_len + schedule.tile_tokens.value - 1);
  int units = schedule.gang.divide(token_tiles * schedule.head_tiles.value + schedule.gang.value - 1);
  int blocks = max(blocks_in(seen_by_any<Config>(sequence, {0, q_len})), 1);
  return {sequence, token_tiles, units, schedule.costs.tile + blocks * BLOCK_KEYS, 0};
}

// Of some sequences, the greatest cost of a unit, and the most units.
struct Tallest {
  u32 unit_cost = 0, units = 0;

  // Padding has no fixed parts, so it must have no units.
  INLINE void add(const MlaWork& work, bool is_padding) {
    unit_cost = max(unit_cost, u32(work.unit_cost));
    units = max(units, u32(is_padding && work.units ? FAR : work.units));
  }
};

// Where all units seem to cost the same, as lists of tokens do, ranges that hold whole ones leave no partial results.
// That is worth leaving a few SMs idle.
INLINE i64 range_size(const MlaSchedule& schedule, i64 total, const Tallest& tallest) {
  i64 size = (schedule.stream_k.range_size(max(total, 1ll)) + BLOCK_KEYS - 1) & -BLOCK_KEYS;
  if (total >= FAR || !tallest.unit_cost || u32(total) % tallest.unit_cost) return size;
  u32 whole = ceil_div<u32>(size, tallest.unit_cost) * tallest.unit_cost;
  return whole <= size + schedule.costs.alignment ? whole : size;
}

// One CTA's way along its gang's range, a tile at a time.
struct MlaRangeWalk {
  i64 size, start;  // `start` is where the unit at hand begins, counted from where the range does
  int cta, seq;
  MlaWork work;  // of `seq`
  int unit = 0;
  int split = 0;  // if INVARIANT, the unit's next split, once it has taken one

  // Returns whether there was another.
  INLINE bool next(const Problem& p, const MlaSchedule& schedule, MlaTile& tile) {
    while (true) {
      if (unit == work.units) {
        start += work.idle_cost;
        if (start >= size || ++seq >= schedule.stream_k.sequences.end) return false;
        work = read_work(p, schedule, seq), unit = 0;
        continue;
      }
      if (!unit && start < 0 && work.units > 1) {  // passing over too few is safe
        unit = min(__fdividef(-start, work.unit_cost) * 0.99999f, work.units / 2 * 1.99999f);
        start += i64(unit) * work.unit_cost;
      }
      Overlap overlap = {start, size, cut_points(work.unit_cost, schedule.costs.tile, schedule.costs.margin)};
      if (overlap.unit_is_after()) return false;
      bool found = !overlap.unit_is_before() && describe(p, schedule, tile) && cut(p, schedule, tile, overlap);
      if (!split) ++unit, start += work.unit_cost;
      if (found) return true;
    }
  }

  // All of this CTA's tile of the unit, if it has one. Units are taken from both ends in turn, which evens out a
  // prompt.
  INLINE bool describe(const Problem& p, const MlaSchedule& schedule, MlaTile& tile) const {
    int gang = schedule.gang.value, member = cta - schedule.gang.divide(cta) * gang;
    int index = (unit % 2 ? work.units - 1 - unit / 2 : unit / 2) * gang + member;
    return describe_tile(p, schedule, seq, work.sequence, index, tile);
  }

  // Leaves the tile with the keys that fall to this range. Returns whether any do.
  INLINE bool cut(const Problem& p, const MlaSchedule& schedule, MlaTile& tile, const Overlap& overlap) {
    int opening = schedule.costs.tile;
    Range blocks = overlap.blocks([&](int point) { return (point - opening + BLOCK_KEYS / 2) / BLOCK_KEYS; });
    bool opens = overlap.opens();
    if constexpr (Config::INVARIANT) {
      u32 rows = tile.rows.tokens * schedule.pack.value;
      InvariantSplits<Config, TILE_ROWS> splits(schedule.stream_k, rows, max(tile.blocks, 1), max(rows / 8, 4u),
                                                work.token_tiles, blocks,
                                                cta - overlap.earlier() * schedule.gang.value);
      u32 mine = split ? split : splits.first;
      if (mine >= splits.end) return false;
      split = mine + 1 < splits.end ? mine + 1 : 0;
      if (!mine && splits.end < splits.count) jobs(p)[cta] = splits.job(tile.rows, schedule.pack);
      splits.take(tile, mine, opens);
      return true;
    }
    int range = schedule.gang.divide(cta), member = cta - range * schedule.gang.value;
    tile.keep_blocks(blocks.first, blocks.end);
    if (!opens || !overlap.closes()) tile.partial_row = schedule.stream_k.row_of_partial(member, range, opens);
    if (!opens)
      jobs(p)[cta] = schedule.stream_k.job(tile.rows, schedule.pack, member, range, overlap.earlier(), overlap.later());
    return true;
  }
};

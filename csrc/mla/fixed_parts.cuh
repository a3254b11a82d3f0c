// The other division of work, for a small batch. Each unit has a fixed number of gangs, which take its blocks in turn.
// So no CTA has two tiles, and each knows its sequence, its rows and its first keys before it has read any length.
// This is one thread's arithmetic, which the tests also run on the CPU.
#pragma once
#include "mla/schedule.cuh"

// If the longest part is not much longer than a range of stream-K: the lengths are then alike, or all short.
INLINE bool takes_fixed_parts(const MlaSchedule& schedule, i64 total, const Tallest& tallest) {
  const MlaCosts& costs = schedule.costs;
  int parts = schedule.parts.value, allowed = parts == 1 ? costs.alignment - costs.tile : costs.slack;
  int blocks = schedule.parts.divide(max(int(tallest.unit_cost) - costs.tile, 0) / BLOCK_KEYS + parts - 1);
  bool is_even = i64((blocks - 1) * BLOCK_KEYS - allowed) * schedule.stream_k.ranges.value < total;
  return schedule.may_fix && tallest.units <= schedule.units.value && (schedule.must_fix || is_even);
}

struct FixedPart {
  int cta, gang, member, seq, part;
  int index;  // of the tile, in its sequence

  INLINE FixedPart(const MlaSchedule& schedule, int cta) : cta(cta) {
    gang = schedule.gang.divide(cta), member = cta - gang * schedule.gang.value;
    int unit = schedule.parts.divide(gang);
    part = gang - unit * schedule.parts.value, seq = schedule.units.divide(unit);
    index = (unit - seq * schedule.units.value) * schedule.gang.value + member;
  }

  // Exact for dense q. They lie within q in any case.
  INLINE Range likely_queries(const Problem& p, const MlaSchedule& schedule) const {
    int first = p.tensors.cu_seqlens_q ? seq * schedule.likely_q_len : 0;
    return {first, min(first + schedule.likely_q_len, p.layout.max_q_len)};
  }

  // Returns whether there is a tile, and writes its job if it has one.
  INLINE bool find_tile(const Problem& p, const MlaSchedule& schedule, MlaTile& tile) const {
    if (seq >= p.layout.batch || !describe_tile(p, schedule, seq, read_sequence(p, seq), index, tile)) return false;
    int splits = tile.blocks <= schedule.costs.unsplit / BLOCK_KEYS ? 1 : min(tile.blocks, schedule.parts.value);
    if (part >= splits) return false;
    tile.keep_blocks(part, FAR);
    if (splits == 1) return true;
    tile.blocks = schedule.parts.divide(tile.blocks + schedule.parts.value - 1), tile.key_step = splits * BLOCK_KEYS;
    tile.partial_row = schedule.stream_k.row_of_partial(member, gang, !part);
    if (part) jobs(p)[cta] = schedule.stream_k.job(tile.rows, schedule.pack, member, gang, part, splits - 1 - part);
    return true;
  }
};

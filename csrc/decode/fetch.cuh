// Keeps a warp's next STAGES blocks on their way, across the ends of splits and sequences.
#pragma once
#include "decode/block.cuh"
#include "decode/schedule.cuh"

constexpr u32 SPLIT_RING = 8;
static_assert(SPLIT_RING >= STAGES + 2, "one split in use, one for each stage, and one being looked up");

struct Fetcher {
  const DecodeParams& params;
  const Team& team;
  Split* splits;  // a ring, through which they are announced
  Cursor at;
  u32 announced = 0;
  Place place;  // of the block at the cursor; its table entry is read one iteration early
  int live_keys;

  INLINE int first_key() const { return at.work.first_key + at.iteration * ITERATION_KEYS + team.member * BLOCK_KEYS; }

  // So that a split doesn't open with a wait for DRAM.
  INLINE void prefetch_queries(const TileRows& rows) const {
    Row row(rows, params.schedule.pack, lane_id() / 2);
    const u16* q = params.problem.tensors.q + params.problem.layout.q(rows.seq, row.token, row.head);
    if (!row.exists) return;
    UNROLL for (int column = 0; column < DIM; column += 64)
      prefetch_to_l2(q + min(column + lane_id() % 2 * 32, DIM - 1));
  }

  INLINE void enter_next_split() {
    at.seek(params);
    Split& split = splits[announced++ % SPLIT_RING];
    TileRows rows = rows_of(params, at.work, at.seq, at.pass, team.head_set);
    if (lane_id() == 0 && at.done) split.iterations = 0;
    if (at.done) return;
    int row = row_of_split(params.schedule, team, at);
    if (lane_id() == 0)
      split = {
          at.end_iteration - at.iteration, first_key(), row, at.iteration, at.work.iterations, rows, at.work.sequence};
    if (team.member == TEAM_WARPS - 1) prefetch_queries(rows);
  }

  INLINE void look_up() {
    live_keys = 0, place = {0, 0};
    if (at.done) return;
    if (at.iteration == at.end_iteration) enter_next_split();
    if (at.done) return;
    int key = first_key() + (WHOLE_BLOCKS ? 0 : lane_id() % BLOCK_KEYS), end = at.work.sequence.keys.live.end;
    live_keys = end - first_key();
    const Problem& p = params.problem;
    if (!p.tensors.block_table) place = unpaged_place(p, at.seq, at.work.sequence, key);
    else if (key < end) place = look_up_key(p, at.seq, key);
    ++at.iteration;
  }

  // Starts the block that was last looked up on its way.
  INLINE void fetch(u32 to) const {
    if (live_keys <= 0) return;
    to = not_uniform(to);  // as `copy_async` asks
    const auto& [tensors, layout] = params.problem;
    int kv_head = kv_head_of(params.schedule, team.head_set);
    bool read_once = params.schedule.head_tiles.value == 1;
    Source source = {{valid_page(params.problem, place.page), place.in_page}, live_keys, l2_policy(read_once)};
    Keys::fetch(to, source, tensors.k + kv_head * layout.k.head, layout.k);
    Values::fetch(to + sizeof(Keys), source, tensors.v + kv_head * layout.v.head, layout.v);
  }
};

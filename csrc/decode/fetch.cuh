// Keeps a warp's next STAGES blocks on their way, across the ends of splits and sequences.
#pragma once
#include "decode/block.cuh"
#include "decode/schedule.cuh"

constexpr u32 SPLIT_SLOTS = 8;
static_assert(SPLIT_SLOTS >= STAGES + 2, "one split in use, one for each stage, and one being looked up");

struct Fetcher {
  const Params& params;
  const Team& team;
  Split* splits;  // a ring, through which they are announced
  Cursor at;
  u32 announced = 0;
  Place place;  // of the block at the cursor; its table entry is read one iteration early
  int live_keys;
  const int* entry;

  INLINE void start_at(const Cursor& start) {
    at = start, announced = 0;
    look_up();
  }

  INLINE int first_key() const { return at.work.first_key + at.iteration * ITERATION_KEYS + team.member * BLOCK_KEYS; }

  // So that a split doesn't open with a wait for DRAM.
  INLINE void prefetch_queries(const TileRows& rows) const {
    Row row(params.schedule, rows, lane_id() / 2);
    const u16* q = params.problem.tensors.q + params.problem.layout.q(rows.seq, row.token, row.head);
    if (!row.exists) return;
    UNROLL for (int column = 0; column < DIM; column += 64)
      prefetch_to_l2(q + min(column + lane_id() % 2 * 32, DIM - 1));
  }

  INLINE void enter_next_split() {
    at.seek(params);
    Split& split = splits[announced++ % SPLIT_SLOTS];
    TileRows rows = rows_of(params, at.work, at.seq, at.pass, team.column);
    if (lane_id() == 0 && at.done) split.iterations = 0;
    if (at.done) return;
    int row = row_of_split(params.schedule, team, at);
    if (lane_id() == 0)
      split = {at.end_iteration - at.iteration, first_key(), row, at.iteration, at.work.iterations, rows, at.work.sequence};
    if (team.member == TEAM_WARPS - 1) prefetch_queries(rows);
  }

  INLINE void look_up() {
    live_keys = 0, place = {0, 0}, entry = nullptr;
    if (at.done) return;
    if (at.iteration == at.end_iteration) enter_next_split();
    if (at.done) return;
    int key = first_key() + (WHOLE_BLOCKS ? 0 : lane_id() % BLOCK_KEYS), end = at.work.sequence.keys.live.end;
    live_keys = end - first_key();
    const Problem& p = params.problem;
    if (!p.tensors.block_table) {
      place = {at.seq, at.work.sequence.key_start + key};  // packed keys have page stride 0
    } else if (key < end) {
      TableEntry found = table_entry(p, at.seq, key);
      entry = found.page, place = {*entry, found.slot};
    }
    ++at.iteration;
  }

  // Starts the block that was last looked up on its way.
  template <bool PREFETCH> INLINE void fetch(u32 to) const {
    if (live_keys <= 0) return;
    const auto& [tensors, layout] = params.problem;
    int kv_head = kv_head_of(params.schedule, team.column);
    bool read_once = params.schedule.head_tiles.value == 1;
    Source<PREFETCH> source = {{valid_page(params.problem, place.page), place.slot}, live_keys, l2_policy(read_once)};
    Keys::fetch(to, source, tensors.k + kv_head * layout.k.head, layout.k);
    Values::fetch(to + sizeof(Keys), source, tensors.v + kv_head * layout.v.head, layout.v);
  }
};

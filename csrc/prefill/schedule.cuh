// The scheduler warp: it claims tiles, works out what each one is, and loads its queries.
// Tiles are numbered sequence after sequence, so a CTA's tiles only ever lie further on in the batch.
#pragma once
#include "prefill/scout.cuh"

constexpr int MIN_SPLIT_BLOCKS = 4;  // a shorter split saves less than merging it costs

// Rows of tiles in a sequence. Each has one tile for each column: a KV head, and `pack` heads of its group.
INLINE u32 token_tiles(const Params& params, Range queries) {
  return queries.size() < params.schedule.min_q_len ? 0 : ceil_div<u32>(queries.size(), params.schedule.tile_tokens);
}

// A window of 32 packed sequences, one to a lane, that slides along the batch.
struct BatchScan {
  int first_seq = -1 - 32;
  u32 rows = 0, end = 0;  // this lane's rows of tiles, and their number up to and including this lane's

  INLINE u32 total() const { return __shfl_sync(ALL_LANES, end, 31); }
  INLINE bool advance(const Params& params) {
    first_seq += 32;
    int seq = first_seq + lane_id(), last_seq = params.problem.layout.batch;
    rows = seq <= last_seq ? token_tiles(params, queries_of(params.problem, seq)) : 0;
    end = total() + sum_up_to_lane(rows);
    return first_seq <= last_seq;
  }
};

INLINE u32 count_tiles(const Params& params) {
  const Layout& layout = params.problem.layout;
  u32 rows = layout.batch * token_tiles(params, {0, layout.max_q_len});
  if (params.problem.tensors.cu_seqlens_q) {
    BatchScan scan;
    while (scan.advance(params)) {
    }
    rows = scan.total();
  }
  return rows * layout.kv_heads * params.schedule.head_tiles;
}

// Tiles that are ordered together: those of a packed sequence, or of a whole batch of sequences that are alike.
struct Run {
  int first_seq;
  u32 sequences, rows, index;  // `index` is that of one tile among them
};

INLINE bool find_run(const Params& params, BatchScan& scan, u32 index, Run& run) {
  const Layout& layout = params.problem.layout;
  u32 columns = layout.kv_heads * params.schedule.head_tiles;
  if (!params.problem.tensors.cu_seqlens_q) {
    run = {0, u32(layout.batch), token_tiles(params, {0, layout.max_q_len}), index};
    return index < run.sequences * run.rows * columns;
  }
  u32 row = index / columns;
  while (scan.total() <= row)
    if (!scan.advance(params)) return false;
  int owner = __ffs(__ballot_sync(ALL_LANES, scan.end > row)) - 1;
  u32 rows = __shfl_sync(ALL_LANES, scan.rows, owner), before = __shfl_sync(ALL_LANES, scan.end, owner) - rows;
  run = {scan.first_seq + owner, 1, rows, index - before * columns};
  return before <= row;  // or else the count has wrapped, which takes offsets that fall
}

struct TilePosition {
  int seq, column, tiles_after;
};

// Longest tiles first, within sections of columns whose keys fit in L2 together.
INLINE TilePosition position_in_run(const Params& params, const Run& run) {
  const Problem& p = params.problem;
  u32 keys = max(keys_of(p, clamp(run.first_seq, 0, p.layout.batch - 1)).size(), 1);
  u32 columns_each = p.layout.kv_heads * params.schedule.head_tiles, columns = run.sequences * columns_each;
  u32 kv_heads = clamp(params.schedule.keys_in_l2 / keys, 1u, run.sequences * p.layout.kv_heads);
  u32 section = kv_heads * params.schedule.head_tiles;
  u32 first_column = run.index / (section * run.rows) * section, within = run.index - first_column * run.rows;
  section = min(section, columns - first_column);
  u32 column = first_column + within % section;
  return {run.first_seq + int(column / columns_each), int(column % columns_each), int(within / section)};
}

INLINE void describe_tile(const Params& params, TilePosition at, Tile& tile) {
  const Schedule& schedule = params.schedule;
  tile.rows.seq = at.seq, tile.rows.head = at.column * schedule.pack.value, tile.rows.heads = schedule.pack.value;
  tile.kv_head = u32(at.column) / schedule.head_tiles, tile.partial_row = 0;
  Sequence sequence = read_sequence(params.problem, at.seq);
  // Under a causal mask the first tile has the fewest keys, so it should be the partial one, unless that would take
  // the tiles out of iteration with the blocks.
  bool in_step = __popc(schedule.tile_tokens) == 1;
  int q_len = sequence.queries.size(), spare = in_step ? -q_len & (schedule.tile_tokens - 1) : 0;
  int end = q_len + spare - at.tiles_after * schedule.tile_tokens;
  int token = max(end - schedule.tile_tokens, 0), tokens = min(end, q_len) - token;
  Visibility keys = sequence.keys.from_query(token);
  Range row_max = keys.seen_by(0), bottom = keys.seen_by(tokens - 1), reach = {row_max.first, bottom.end};
  if (reach.size() <= 0) reach = {0, 1};  // a tile with no keys runs one block, all of it masked
  if (params.problem.tensors.block_table) reach.first -= u32(reach.first) % COPY_KEYS;
  tile.blocks = ceil_div<u32>(reach.size(), BLOCK_KEYS);
  tile.first_key = reach.first + (tile.blocks - 1) * BLOCK_KEYS;
  tile.clear = {bottom.first, row_max.end};
  tile.keys = keys;
  tile.rows.token = sequence.queries.first + token, tile.rows.tokens = tokens;
  tile.key_start = sequence.key_start;
}

// Narrows this CTA's only tile to its split of the keys, and says how the merge kernel jobs them.
INLINE void cut_split(const Params& params, u32 split, u32 max_splits, Tile& tile) {
  u32 splits = clamp<u32>(tile.blocks / MIN_SPLIT_BLOCKS, 1, max_splits);
  if (split >= splits) tile.blocks = 0;
  if (split >= splits || splits == 1) return;
  int begin = tile.blocks * split / splits, end = tile.blocks * (split + 1) / splits;
  tile.blocks = end - begin, tile.first_key -= begin * BLOCK_KEYS;
  tile.partial_row = params.schedule.first_row + blockIdx.x * TILE_ROWS;
  int first_row = tile.partial_row - split * TILE_ROWS;
  jobs(params.problem)[params.schedule.first_job + blockIdx.x] = {
      tile.rows, tile.rows.heads, int(splits), first_row, first_row + TILE_ROWS, TILE_ROWS, int(split), int(splits)};
}

INLINE void load_queries(const Params& params, Shared& shared, u32 number) {
  const Tile& tile = shared.tile(number);
  int head = tile.rows.head, token = tile.rows.token, seq = params.problem.tensors.cu_seqlens_q ? 0 : tile.rows.seq;
  if (Q_STAGES == 1 && tile.blocks) prefetch_queries(params, tile);  // the buffer comes free only at the last moment
  Barrier& landed = shared.q_ring.wait_until_free(number);
  if (!tile.blocks) return landed.arrive();
  landed.arrive_expecting(K_PANELS * params.schedule.pack.value * params.schedule.tile_tokens * PANEL_ROW_BYTES);
  UNROLL for (int panel = 0; panel < K_PANELS; ++panel)
    params.q.load(shared.q[number % Q_STAGES][panel], landed, panel * 64, head, token, seq);
}

INLINE u32 claim_tile(const Params& params) {
  return uniform(lane_id() ? 0 : atomicAdd(&tile_counter(params.problem)->claimed, 1));
}

INLINE void schedule_tiles(const Params& params, Shared& shared, bool scouting) {
  bool leader = lane_id() == 0;
  u32 splits = 1;  // too few tiles to fill the card each range their keys among this many CTAs
  if (params.schedule.first_row) splits = max(gridDim.x / max(count_tiles(params), 1u), 1u);
  BatchScan scan;
  // CTAs that start as the decode kernel's leave may be very late, so then not even the first tile is theirs by right.
  bool claims_first = params.schedule.follows_decode && splits == 1;
  u32 index = claims_first ? claim_tile(params) : blockIdx.x / splits;
  for (u32 number = 0;; ++number) {
    Run run;
    bool found = find_run(params, scan, index, run);
    Tile& tile = shared.tile(number);
    if (leader) {
      tile.blocks = 0;
      if (found) describe_tile(params, position_in_run(params, run), tile);
      if (scouting) {
        prefetch_tile(params, tile);
        shared.scouted.arrive();
      } else {
        if (found && splits > 1) cut_split(params, blockIdx.x % splits, splits, tile);
        shared.tile_ready[number % TILE_SLOTS].arrive();
        load_queries(params, shared, number);
      }
    }
    __syncwarp();
    if (scouting || !tile.blocks) return;

    // A tile claimed late goes to the CTA that will really be free first.
    shared.tile_wanted.wait(number);
    if (params.schedule.use_counter) index = (claims_first ? 0 : gridDim.x) + claim_tile(params);
    else index = (number + 1) * gridDim.x + (number % 2 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
}

// The pass over all rows that comes before the main kernel. It is bound by memory.
#pragma once
#include "backward/few_keys.cuh"

// The row that this thread shares with its neighbours.
struct RowOfThread {
  int index, token, head;
  bool exists;

  INLINE RowOfThread(const BackwardLayout& layout) {
    int rows = layout.tokens * layout.heads.value;
    index = blockIdx.x * (ROW_THREADS / ROW_LANES) + threadIdx.x / ROW_LANES;
    exists = index < rows, index = min(index, rows - 1);
    token = layout.heads.divide(index), head = index - token * layout.heads.value;
  }
  INLINE i64 head_major(const BackwardLayout& layout) const { return i64(head) * layout.tokens + token; }
};

INLINE int sequence_of_packed(const Problem& p, int token) {
  int low = -1, high = p.layout.batch;
  NO_UNROLL while (low < high) {
    int middle = (low + high + 1) / 2;
    if (p.layout.cu_seqlens_q.load(p.tensors.cu_seqlens_q, middle).value() <= token) low = middle;
    else high = middle - 1;
  }
  return low;
}

// For work that few rows need. The whole warp calls `run(lane)` for the first lane of each row that wants it.
INLINE void for_each_row(bool wanted, auto run) {
  u32 lanes = __ballot_sync(ALL_LANES, wanted && lane_id() % ROW_LANES == 0);
  NO_UNROLL for (; lanes; lanes &= lanes - 1)
    run(__ffs(lanes) - 1);
}

// A tile's first row stores the bounds of its `key_ranges`. `token` counts from the start of q.
INLINE void bound_key_ranges(const BackwardParams& params, const RowOfThread& row, int seq, int token, Range queries) {
  int query = token - queries.first;
  bool in_sequence = row.exists && !is_padding(params.problem, seq) && query >= 0 && token < queries.end;
  for_each_row(in_sequence && row.head == 0 && query % TILE_ROWS == 0, [&](int lane) {
    auto from_row = [&](int x) { return __shfl_sync(ALL_LANES, x, lane); };
    RangeBounds bounds;
    bounds.read<32>(params.problem, from_row(seq), {from_row(token), from_row(min(token + TILE_ROWS, queries.end))});
    if (lane_id() == lane) params.tensors.range_bounds[tile_slot(row.token - query, seq, query / TILE_ROWS)] = bounds;
  });
}

// The highest of a row's entries in `attn_mask`, with false as -inf, and how many have that value.
struct HighestEntries {
  float value = MINUS_INFINITY, count = 0;

  INLINE void read(bool wanted, const char* entries, Range keys) {
    for_each_row(wanted, [&](int lane) {
      auto row = reinterpret_cast<const char*>(__shfl_sync(ALL_LANES, u64(entries), lane));
      int first = __shfl_sync(ALL_LANES, keys.first, lane), end = __shfl_sync(ALL_LANES, keys.end, lane);
      float highest = MINUS_INFINITY, ties = 0;
      _Pragma("unroll 8") for (int key = first + lane_id(); key < end; key += 32) {
        float entry = load_bias(row, key);
        ties = entry > highest ? 1 : ties + (entry == highest), highest = fmaxf(highest, entry);
      }
      float overall = max_over_lanes<1, 32>(highest);
      ties = sum_over_lanes<1, 32>(highest == overall ? ties : 0);
      if (lane_id() / ROW_LANES == lane / ROW_LANES) value = overall, count = ties;
    });
  }
};

// Of two rows, of which each of ROW_LANES lanes reads a part.
struct RowProduct {
  float sum = 0;
  bool zeros = true;  // whether the first has nothing else

  INLINE RowProduct(const void* first, const Chunk* second) {
    UNROLL for (int start = 0; start < V_DIM / 8; start += ROW_LANES) {
      int chunk = start + threadIdx.x % ROW_LANES;
      if (chunk >= V_DIM / 8) continue;
      Chunk a = static_cast<const Chunk*>(first)[chunk], b = second[chunk];
      UNROLL for (int i = 0; i < 8; ++i)
        sum = fmaf(a.get(i), b.get(i), sum), zeros &= a.get(i) == 0;
    }
    sum = sum_over_lanes<1, ROW_LANES>(sum);
    if constexpr (Config::ATTN_MASK || Config::DROPOUT) zeros = !max_over_lanes<1, ROW_LANES>(!zeros);
  }
};

// A row's shift is its lse, in units of log 2 unless the mask is additive.
INLINE void find_statistics(const BackwardParams& params) {
  const Problem& p = params.problem;
  RowOfThread row(params.layout);
  int entry = params.layout.max_q_len.divide(row.token), token = row.token - entry * p.layout.max_q_len;
  const u16* out = p.tensors.out + i64(row.index) * V_DIM;
  auto grad_out =
      reinterpret_cast<const Chunk*>(params.tensors.grad_out + params.layout.grad_out(entry, token, row.head));
  float lse = p.tensors.lse[row.index], shift = ADDITIVE ? lse : lse * LOG2_E;
  float grad_lse = params.tensors.grad_lse ? params.tensors.grad_lse[row.index] : 0;
  RowProduct product(out, grad_out);

  int seq = p.tensors.cu_seqlens_q ? sequence_of_packed(p, token) : entry;
  Sequence sequence = read_sequence(p, seq);
  Range keys = sequence.keys.seen_by(token - sequence.queries.first);
  if constexpr (Config::KEY_RANGES) {
    keys = keys & key_range_of(p, entry, token);
    bound_key_ranges(params, row, seq, token, sequence.queries);
  }
  bool sighted = keys.first < keys.end, stores = row.exists && threadIdx.x % ROW_LANES == 0;

  // A row's only key has a gradient that delta must cancel, but dropout's gain has left out rounded.
  bool lone = Config::DROPOUT && sighted && keys.size() == 1 && !p.tensors.sinks && !product.zeros;
  if (Config::DROPOUT && __any_sync(ALL_LANES, lone)) {
    const KeyStrides& v = p.layout.v;
    i64 offset =
        entry * v.page + row.head / p.layout.group_size * v.head + i64(sequence.key_start + keys.first) * v.token;
    RowProduct exact(lone ? static_cast<const void*>(p.tensors.v + offset) : out, grad_out);
    if (lone) product.sum = exact.sum * p.layout.dropout_scale;
  }

  if constexpr (Config::ATTN_MASK) {
    sighted &= lse != MINUS_INFINITY;
    bool maybe_blind = sighted && p.tensors.sinks && product.zeros,
         maybe_tied = ADDITIVE && sighted && lse <= ABSORBING;
    HighestEntries highest;
    highest.read(maybe_blind || maybe_tied, p.tensors.attn_mask + p.layout.attn_mask(seq, token, row.head), keys);
    if (maybe_blind) sighted = highest.value != MINUS_INFINITY;
    bool tied = maybe_tied && highest.value <= ABSORBING && highest.value > 2 * lse;  // a sink may lie far above them
    if (tied) shift = highest.value;
    if (ADDITIVE && stores) params.tensors.shares[row.head_major(params.layout)] = tied ? reciprocal(highest.count) : 1;
  }
  bool has_few = sighted && sequence.keys.live.size() <= FEW_KEYS && !p.tensors.sinks && fabsf(lse) < COARSE_LSE;
  if (__any_sync(ALL_LANES, has_few)) {
    FewKeys few{entry, token, row.head, seq, sequence, has_few ? keys : Range{0, 0}};
    product.sum = few.delta(params, grad_out, lse, product.sum);
  }
  if (stores)
    params.tensors.statistics[row.head_major(params.layout)] = {sighted ? shift : -MINUS_INFINITY,
                                                                (sighted ? product.sum : 0) - grad_lse};
  if (sighted) return;
  NO_UNROLL for (int chunk = threadIdx.x % ROW_LANES; chunk < DIM / 8; chunk += ROW_LANES)
    reinterpret_cast<Chunk*>(params.tensors.dq + i64(row.index) * DIM)[chunk] = {};
}

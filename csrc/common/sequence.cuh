// Where a sequence's queries and keys are, and which keys each query sees. Every index read here is clamped, so that
// bad values cannot lead outside a tensor.
#pragma once
#include "common/problem.cuh"

constexpr int FAR = 1 << 30;  // no length is greater

struct Range {
  int first, end;
  INLINE int size() const { return end - first; }
  INLINE Range operator&(Range other) const { return {max(first, other.first), min(end, other.end)}; }
};

// Packed q has two more sequences, -1 and `batch`, with no keys: the rows before the first offset and after the last.
INLINE bool is_padding(const Problem& p, int seq) { return u32(seq) >= u32(p.layout.batch); }

// A sequence's entry in a vector of offsets, and the next.
struct Offsets {
  Index first, end;

  INLINE Range clamped(int limit) const {
    int start = first.clamped(limit);
    return {start, max(start, end.clamped(limit))};
  }
};

// Along q's token dimension.
INLINE Offsets load_query_offsets(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  Offsets offsets = {{0}, {layout.max_q_len}};
  if (seq >= 0) offsets.first = layout.cu_seqlens_q.load(tensors.cu_seqlens_q, seq);
  if (seq < layout.batch) offsets.end = layout.cu_seqlens_q.load(tensors.cu_seqlens_q, seq + 1, layout.max_q_len);
  return offsets;
}
INLINE Range queries_of(const Problem& p, int seq) { return load_query_offsets(p, seq).clamped(p.layout.max_q_len); }

// Along packed k's token dimension; from 0 otherwise. `seq` is not padding.
INLINE Offsets load_key_offsets(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  if (!tensors.cu_seqlens_k) return {{0}, layout.seq_lens.load(tensors.seq_lens, seq, layout.capacity)};
  return {layout.cu_seqlens_k.load(tensors.cu_seqlens_k, seq), layout.cu_seqlens_k.load(tensors.cu_seqlens_k, seq + 1)};
}

// Which keys a sequence's queries see. Query i stands at `position + i`.
struct Visibility {
  Range live;    // keys outside may hold NaN, and their table entries anything
  Range window;  // of query 0; it slides with the query
  int position;

  INLINE Range seen_by(int i) const { return {max(live.first, window.first + i), min(live.end, window.end + i)}; }
};

struct Sequence {
  Range queries;  // along q's token dimension
  int key_start;  // along packed k's token dimension
  Visibility keys;
  bool draft;  // whether draft_mask applies
};

struct Extents {
  Range queries, keys;
};

// `b` is the nearest sequence that is not padding. Every first load of a kernel waits for this, so contiguous int32
// vectors have a way of their own, with a quarter of the instructions.
INLINE Extents read_extents(const Problem& p, int seq, int b) {
  const auto& [tensors, layout] = p;
  if (!layout.plain_indices) {
    Offsets queries = load_query_offsets(p, seq), keys = load_key_offsets(p, b);
    return {queries.clamped(layout.max_q_len), keys.clamped(layout.capacity)};
  }
  auto entry = [](const char* vector, int i, int otherwise, bool wanted = true) {
    return vector && wanted ? reinterpret_cast<const int*>(vector)[i] : otherwise;
  };
  auto clamped = [](Range range, int limit) {
    int first = max(min(range.first, limit), 0);
    return Range{first, max(min(range.end, limit), first)};
  };
  Range queries = {entry(tensors.cu_seqlens_q, seq, 0, seq >= 0),
                   entry(tensors.cu_seqlens_q, seq + 1, FAR, seq < layout.batch)};
  Range keys = {entry(tensors.cu_seqlens_k, b, 0), entry(tensors.cu_seqlens_k, b + 1, entry(tensors.seq_lens, b, FAR))};
  return {clamped(queries, layout.max_q_len), clamped(keys, layout.capacity)};
}

INLINE Sequence read_sequence(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  int b = clamp(seq, 0, layout.batch - 1);
  auto [queries, keys] = read_extents(p, seq, b);
  int q_len = queries.size(), k_len = keys.size();
  Range live = {0, is_padding(p, seq) ? 0 : k_len};
  bool draft = q_len <= layout.draft_width;
  if (!layout.has_bounds) {
    Range window = {-FAR, layout.window_right < 0 ? FAR : k_len - q_len + 1};
    return {queries, keys.first, {live, window, k_len - q_len}, draft};
  }
  Index start = layout.seq_starts.load(tensors.seq_starts, b), end = layout.seq_ends.load(tensors.seq_ends, b, FAR);
  Index given_position = layout.q_positions.load(tensors.q_positions, b, k_len - q_len);
  live = {start.clamped(FAR), end.clamped(live.end)};

  // Positions and windows may be of any size, so they meet in 64 bits. What lies beyond FAR is beyond every key.
  i64 position = clamp(given_position.value(), -(1ll << 62), 1ll << 62);
  auto near = [](i64 key) { return int(clamp<i64>(key, -FAR, FAR)); };
  Range window = {layout.window_left < 0 ? -FAR : near(position - layout.window_left),
                  layout.window_right < 0 ? FAR : near(position + layout.window_right + 1)};

  live.first = max(live.first, window.first - draft);  // a draft row that sees no draft key stands one key back
  if (live.first >= live.end) live = {0, 0};
  return {queries, keys.first, {live, window, near(position)}, draft};
}

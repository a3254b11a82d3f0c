// Where a sequence's queries and keys are, and which keys each query sees. Every index read here is clamped, so that
// bad values cannot lead outside a tensor.
#pragma once
#include "common/problem.cuh"

constexpr int FAR = 1 << 30;  // no length is greater

struct Range {
  int first, end;
  INLINE int size() const { return end - first; }
};

// Packed q has two more sequences, -1 and `batch`, with no keys: the rows before the first offset and after the last.
INLINE bool is_padding(const Problem& p, int seq) { return u32(seq) >= u32(p.layout.batch); }

INLINE Range queries_of(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  if (!tensors.cu_seqlens_q) return {0, layout.max_q_len};
  auto offset = [&](int i) { return layout.cu_seqlens_q.read_clamped(tensors.cu_seqlens_q, i, layout.max_q_len); };
  int first = offset(max(seq, 0)), end = offset(min(seq + 1, layout.batch));
  if (seq < 0) first = 0;
  if (seq == layout.batch) end = layout.max_q_len;
  return {first, max(first, end)};
}

// Along packed k's token dimension; from 0 otherwise. `seq` is not padding.
INLINE Range keys_of(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  if (tensors.seq_lens) return {0, layout.seq_lens.read_clamped(tensors.seq_lens, seq, layout.capacity)};
  if (!tensors.cu_seqlens_k) return {0, layout.capacity};
  auto offset = [&](int i) { return layout.cu_seqlens_k.read_clamped(tensors.cu_seqlens_k, i, layout.capacity); };
  int first = offset(seq);
  return {first, max(first, offset(seq + 1))};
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

INLINE Sequence read_sequence(const Problem& p, int seq) {
  const auto& [tensors, layout] = p;
  int b = clamp(seq, 0, layout.batch - 1);
  Range queries = queries_of(p, seq), keys = keys_of(p, b);
  int q_len = queries.size(), k_len = keys.size();
  Range live = {0, is_padding(p, seq) ? 0 : k_len};
  bool draft = q_len <= layout.draft_width;
  if (!layout.has_bounds) {
    Range window = {-FAR, layout.window_right < 0 ? FAR : k_len - q_len + 1};
    return {queries, keys.first, {live, window, k_len - q_len}, draft};
  }
  if (tensors.seq_starts) live.first = layout.seq_starts.read_clamped(tensors.seq_starts, b, FAR);
  if (tensors.seq_ends) live.end = layout.seq_ends.read_clamped(tensors.seq_ends, b, live.end);

  // Positions and windows may be of any size, so they meet in 64 bits. What lies beyond FAR is beyond every key.
  i64 position = k_len - q_len;
  if (tensors.q_positions) position = clamp(layout.q_positions.read(tensors.q_positions, b), -(1ll << 62), 1ll << 62);
  auto near = [](i64 key) { return int(clamp<i64>(key, -FAR, FAR)); };
  Range window = {layout.window_left < 0 ? -FAR : near(position - layout.window_left),
                  layout.window_right < 0 ? FAR : near(position + layout.window_right + 1)};

  live.first = max(live.first, window.first - draft);  // a draft row that sees no draft key stands one key back
  if (live.first >= live.end) live = {0, 0};
  return {queries, keys.first, {live, window, near(position)}, draft};
}

// The mask: which keys one row sees, and which keys a run of queries sees between them.
#pragma once
#include "common/rows.cuh"
#include "common/sequence.cuh"

template <class Config> INLINE bool has_draft(const Sequence& sequence) { return Config::DRAFT && sequence.draft; }

template <class Config> constexpr bool HAS_KEY_RANGES = requires { requires Config::KEY_RANGES; };

// A token's entry in `key_ranges`. `token` counts from the start of q.
INLINE Range key_range_of(const Problem& p, int seq, int token) {
  const char* pair = p.tensors.key_ranges + p.layout.key_ranges(seq, token, 0);
  IndexLayout ends = {p.layout.key_ranges.head, p.layout.wide_key_ranges};
  Index first = ends.load(pair, 0), end = ends.load(pair, 1);
  return {first.clamped(FAR), end.clamped(FAR)};
}

// Of some tokens' `key_ranges`: the keys from the lowest to the highest that any has, and those that all have.
struct RangeBounds {
  Range any = {FAR, 0}, all = {0, FAR};

  // By one thread, or by all 32 lanes of a warp.
  template <int LANES> INLINE void read(const Problem& p, int seq, Range tokens) {
    NO_UNROLL for (int token = tokens.first + lane_id() % LANES; token < tokens.end; token += LANES) {
      Range keys = key_range_of(p, seq, token);
      if (keys.first < keys.end) any = {min(any.first, keys.first), max(any.end, keys.end)};
      all = all & keys;
    }
    if constexpr (LANES > 1) {
      any = {__reduce_min_sync(ALL_LANES, any.first), __reduce_max_sync(ALL_LANES, any.end)};
      all = {__reduce_max_sync(ALL_LANES, all.first), __reduce_min_sync(ALL_LANES, all.end)};
    }
  }
};

// For the division of work. A sequence with few queries keeps only the keys within its `key_ranges`.
template <class Config> INLINE Sequence read_narrowed_sequence(const Problem& p, int seq) {
  constexpr int FEW_QUERIES = 16;
  Sequence sequence = read_sequence(p, seq);
  if constexpr (HAS_KEY_RANGES<Config>) {
    if (sequence.queries.size() > FEW_QUERIES) return sequence;
    RangeBounds bounds;
    bounds.read<1>(p, seq, sequence.queries);
    Range live = sequence.keys.live & bounds.any;
    sequence.keys.live = live.first < live.end ? live : Range{0, 0};
  }
  return sequence;
}

// Keys that any of the queries may see. `queries` counts from the sequence's first, and is not empty.
template <class Config> INLINE Range seen_by_any(const Sequence& sequence, Range queries) {
  const Visibility& keys = sequence.keys;
  if (has_draft<Config>(sequence)) return keys.live;
  return {keys.seen_by(queries.first).first, keys.seen_by(queries.end - 1).end};
}

// Under a window a draft's first live key is there only for rows that see no draft key. Without one it may hold NaN.
template <class Config>
INLINE bool first_key_is_dead(const Problem& p, const Sequence& sequence, const TileRows& rows) {
  if (!has_draft<Config>(sequence) || sequence.keys.live.first != sequence.keys.window.first - 1) return false;
  NO_UNROLL for (int token = rows.token; token < rows.token + rows.tokens; ++token) {
    auto sees = [&](int n) { return p.tensors.draft_mask[p.layout.draft_mask(rows.seq, token, n)]; };
    if (sees(token - sequence.queries.first)) continue;  // itself, as is usual
    int n = sequence.queries.size();
    NO_UNROLL while (n && !sees(n - 1))
      --n;
    if (!n) return false;
  }
  return true;
}

// Keys that all of them see, which need no masking.
template <class Config> INLINE Range seen_by_all(const Sequence& sequence, Range queries) {
  const Visibility& keys = sequence.keys;
  if (has_draft<Config>(sequence))
    return {keys.seen_by(sequence.queries.size() - 1).first, min(keys.position, keys.live.end)};
  return {keys.seen_by(queries.end - 1).first, keys.seen_by(queries.first).end};
}

template <class Config> struct RowMask {
  Range seen;
  u64 draft_bits;  // for the keys from the sequence's first query on

  // The lanes that differ only in the bits from FIRST up to END hold the same row, and share the reading.
  template <int FIRST, int END> INLINE void read(const Problem& p, int seq, const Sequence& sequence, const Row& row) {
    const Visibility& keys = sequence.keys;
    seen = keys.seen_by(row.token - sequence.queries.first), draft_bits = ~0ull;
    if (has_draft<Config>(sequence)) read_draft<FIRST, END>(p, seq, sequence, row);
    if constexpr (HAS_KEY_RANGES<Config>) {
      if (row.exists) seen = seen & key_range_of(p, seq, row.token);
    }
  }

  template <int FIRST, int END>
  INLINE void read_draft(const Problem& p, int seq, const Sequence& sequence, const Row& row) {
    const Visibility& keys = sequence.keys;
    const bool* entries = p.tensors.draft_mask + p.layout.draft_mask(seq, row.token, 0);
    int count = row.exists ? sequence.queries.size() : 0;
    draft_bits = 0;
    _Pragma("unroll 4") for (int n = lane_id() % END / FIRST; n < count; n += END / FIRST) {
      draft_bits |= u64(entries[n * p.layout.draft_mask.head]) << n;
    }
    UNROLL for (int bit = FIRST; bit < END; bit *= 2)
      draft_bits |= __shfl_xor_sync(ALL_LANES, draft_bits, bit);
    int behind = min(keys.window.first + __popcll(draft_bits) - 1, keys.position);
    seen = {max(keys.live.first, behind), keys.live.end};
  }

  // Bit i says whether the draft mask lets the row see draft key `first + i`. Other keys' bits are set.
  INLINE u32 draft_bits_from(int first) const {
    if (!Config::DRAFT || first <= -32 || first >= 64) return ~0u;
    return ~u32(first < 0 ? ~draft_bits << -first : ~draft_bits >> first);
  }

  INLINE bool sees(int key, int first_draft_key) const {
    bool visible = key >= seen.first && key < seen.end;
    if (u32 entry = key - first_draft_key; Config::DRAFT && entry < 64) visible &= draft_bits >> entry & 1;
    return visible;
  }
};

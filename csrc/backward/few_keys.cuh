// Delta for a sequence of few keys. One of them often has nearly all of a row's weight. Its gradient and delta then
// cancel, and what is left is the rounding of out. So there delta is corrected by a pass over the keys.
#pragma once
#include "backward/params.cuh"
#include "common/dropout.cuh"

constexpr int ROW_LANES = 4;        // that share a row, in the pass before the main kernel
constexpr int FEW_KEYS = 16;        // this pass has no tensor cores
constexpr float COARSE_LSE = 1024;  // from here on, weights that come from lse are hardly finer than out
using Chunk = Vector<ELEMENT, 8>;

// By the whole warp. Rows that don't want it read nothing.
template <int COLUMNS> INLINE float dot(bool wanted, const void* first, const void* second) {
  float sum = 0;
  NO_UNROLL for (int chunk = threadIdx.x % ROW_LANES; wanted && chunk < COLUMNS / 8; chunk += ROW_LANES) {
    Chunk a = static_cast<const Chunk*>(first)[chunk], b = static_cast<const Chunk*>(second)[chunk];
    UNROLL for (int i = 0; i < 8; ++i)
      sum = fmaf(a.get(i), b.get(i), sum);
  }
  return sum_over_lanes<1, ROW_LANES>(sum);
}

struct FewKeys {
  int entry, token, head;  // the row's place in q
  int seq;
  const Sequence& sequence;
  Range keys;  // that it sees; empty for a row that needs no correction

  INLINE const char* key_row(const char* tensor, const KeyStrides& strides, int kv_head, int key) const {
    return tensor + entry * strides.page + kv_head * strides.head + i64(sequence.key_start + key) * strides.token;
  }

  // By the whole warp. `rough` is out.grad_out, and the row has no sink.
  INLINE float delta(const BackwardParams& params, const Chunk* grad_out, float lse, float rough) const {
    const Problem& p = params.problem;
    int query = token - sequence.queries.first, kv_head = params.layout.group_size.divide(head);
    ScoreMod<Config> mod = {};
    Dropout dropout = {};
    if (keys.first < keys.end)
      mod.begin_row(p.tensors.score_mod, p.layout.score_mod, seq, head, sequence.keys.position + query, 1);
    if (Config::DROPOUT) dropout.begin_sequence(p, seq);

    float total = 0, sum = 0;
    NO_UNROLL for (int key = keys.first; __any_sync(ALL_LANES, key < keys.end); ++key) {
      float bias = key < keys.end ? 0 : MINUS_INFINITY;
      if (Config::ATTN_MASK && key < keys.end)
        bias = load_bias(p.tensors.attn_mask + p.layout.attn_mask(seq, token, head), key);
      bool seen = bias != MINUS_INFINITY;
      float product =
          dot<DIM>(seen, p.tensors.q + p.layout.q(entry, token, head), key_row(p.tensors.k, p.layout.k, kv_head, key));
      float grad_weight = dot<V_DIM>(seen, grad_out, key_row(p.tensors.v, p.layout.v, kv_head, key));
      if (!seen) continue;
      if (Config::DROPOUT)
        grad_weight *=
            Dropout::keeps(p, dropout.row_hash(head, query), dropout.column_hash(key)) * p.layout.dropout_scale;
      float score = fmaf(mod.score<true>(p.layout.score_mod, product, key, 0), LN_2, bias);
      float weight = exp2_fast(fminf((score - lse) * LOG2_E, 0));
      total += weight, sum = fmaf(weight, grad_weight, sum);
    }
    return fmaf(1 - total, rough, sum);  // the weights should add up to 1, so this cancels most of their own error
  }
};

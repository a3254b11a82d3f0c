// The passes over all rows that come before and after the main kernel. Both are bound by memory.
#pragma once
#include "backward/params.cuh"
#include "ptx/vector.cuh"

constexpr int ROW_THREADS = 256, ROW_LANES = 4;
using Chunk = Vector<ELEMENT, 8>;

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

INLINE void find_statistics(const BackwardParams& params) {
  const Problem& p = params.problem;
  RowOfThread row(params.layout);
  int seq = params.layout.max_q_len.divide(row.token), token = row.token - seq * p.layout.max_q_len;
  auto out = reinterpret_cast<const Chunk*>(p.tensors.out + i64(row.index) * V_DIM);
  auto grad_out = reinterpret_cast<const Chunk*>(params.tensors.grad_out + params.layout.grad_out(seq, token, row.head));
  float lse = p.tensors.lse[row.index], product = 0;
  float grad_lse = params.tensors.grad_lse ? params.tensors.grad_lse[row.index] : 0;
  UNROLL for (int first = 0; first < V_DIM / 8; first += ROW_LANES) {
    int chunk = first + threadIdx.x % ROW_LANES;
    if (chunk >= V_DIM / 8) continue;
    Chunk a = out[chunk], b = grad_out[chunk];
    UNROLL for (int i = 0; i < 8; ++i) product = fmaf(a.get(i), b.get(i), product);
  }
  product = sum_over_lanes<1, ROW_LANES>(product);

  Sequence sequence = read_sequence(p, p.tensors.cu_seqlens_q ? sequence_of_packed(p, token) : seq);
  bool sighted = sequence.keys.seen_by(token - sequence.queries.first).first <
                 sequence.keys.seen_by(token - sequence.queries.first).end;
  if (row.exists && threadIdx.x % ROW_LANES == 0)
    params.tensors.statistics[row.head_major(params.layout)] = {sighted ? lse * LOG2_E : -MINUS_INFINITY,
                                                                (sighted ? product : 0) - grad_lse};
  if (sighted) return;
  NO_UNROLL for (int chunk = threadIdx.x % ROW_LANES; chunk < DIM / 8; chunk += ROW_LANES)
    reinterpret_cast<Chunk*>(params.tensors.dq + i64(row.index) * DIM)[chunk] = {};
}

using EightSums = Vector<Dtype::float32, 8>;

// `first` counts elements through dk and then dv.
INLINE void sum_partials(const BackwardParams& params, i64 first) {
  i64 elements = params.layout.dk_elements;
  float totals[8] = {};
  _Pragma("unroll 4") for (int split = 0; split < params.layout.splits; ++split) {
    EightSums partial = *reinterpret_cast<const EightSums*>(params.tensors.partials + split * (elements + params.layout.dv_elements) + first);
    UNROLL for (int i = 0; i < 8; ++i) totals[i] += partial.get(i);
  }
  Chunk rounded;
  UNROLL for (int i = 0; i < 8; ++i) rounded.set(i, totals[i]);
  *reinterpret_cast<Chunk*>(first < elements ? params.tensors.dk + first : params.tensors.dv + first - elements) = rounded;
}

// `merge`: two results over disjoint keys become one. attn_ops/_backends/cuda/kernels/merge.py mirrors the structs.
#include "common/problem.cuh"
#include "ptx/vector.cuh"

constexpr int LEADING = 4;  // dimensions before the columns, the innermost first
constexpr int COUNT = Config::VECTOR;
using Columns = Vector<Config::ELEMENT, COUNT>;

struct MergeSide {
  const Bits<Config::ELEMENT>* out;
  const float* lse;
};

// In elements.
struct MergeStrides {
  i64 out[LEADING], lse[LEADING], column;
};

struct MergeParams {
  MergeSide sides[2];
  Columns* out;  // contiguous, as is lse
  float* lse;
  MergeStrides strides[2];
  Divisor sizes[LEADING];
  int rows, vectors, lane_bits;  // vectors in a row, and log 2 of the threads that share one
};

extern "C" __global__ void __launch_bounds__(Config::THREADS)
    attn_ops_merge(const __grid_constant__ MergeParams params) {
  int row = blockIdx.x * (Config::THREADS >> params.lane_bits) + (threadIdx.x >> params.lane_bits);
  MergeSide sides[2] = {params.sides[0], params.sides[1]};
  int rest = row;
  UNROLL for (int dim = 0; dim < LEADING; ++dim) {
    int outer = params.sizes[dim].divide(rest), index = rest - outer * params.sizes[dim].value;
    UNROLL for (int i = 0; i < 2; ++i)
      sides[i].out += index * params.strides[i].out[dim], sides[i].lse += index * params.strides[i].lse[dim];
    rest = outer;
  }
  pdl_launch_dependents();
  pdl_wait();
  if (row >= params.rows) return;

  // Even with no columns there is an lse, so each thread goes round at least once.
  int vector = threadIdx.x & ((1 << params.lane_bits) - 1);
  do {
    Columns parts[2] = {}, merged;
    float lse[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      lse[i] = *sides[i].lse;
      if (vector < params.vectors)
        parts[i] = *reinterpret_cast<const Columns*>(sides[i].out + vector * COUNT * params.strides[i].column);
    }
    UNROLL for (int i = 0; i < 2; ++i)
      if (fabsf(lse[i]) == -MINUS_INFINITY) lse[i] = MINUS_INFINITY, parts[i] = {};  // an empty side may hold anything

    // The weights come from the difference, which stays exact where the joint lse is too large to resolve it.
    float lesser = expf(lse[0] == lse[1] ? 0 : -fabsf(lse[0] - lse[1])), greater_weight = reciprocal(1 + lesser);
    if (vector == 0) params.lse[row] = fmaxf(lse[0], lse[1]) + log1pf(lesser);
    float weights[2] = {greater_weight * (lse[0] < lse[1] ? lesser : 1),
                        greater_weight * (lse[0] < lse[1] ? 1 : lesser)};
    UNROLL for (int i = 0; i < COUNT; ++i)
      merged.set(i, fmaf(parts[0].get(i), weights[0], parts[1].get(i) * weights[1]));
    if (vector < params.vectors) params.out[i64(row) * params.vectors + vector] = merged;
  } while ((vector += 1 << params.lane_bits) < params.vectors);
}

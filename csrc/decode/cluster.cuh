// Split-KV inside one launch, for short calls. A cluster takes one tile, and each of its teams an equal range of the
// keys. Row r of every partial result goes to the shared memory of CTA r % gridDim.x, which combines that row.
// Grid: (CTAs of a cluster, sets of heads, sequences).
#pragma once
#include "common/softmax.cuh"
#include "decode/block.cuh"
#include "decode/schedule.cuh"
#include "ptx/cluster.cuh"

struct ClusterTile {
  TileRows rows;
  int splits;  // the ranges that have keys; with one, its team writes the output
};

// By the whole cluster. The cursor's range ends with its one split.
INLINE Cursor find_range_in_cluster(const DecodeParams& params, const Team& team, ClusterTile& tile) {
  const DecodeSchedule& schedule = params.schedule;
  const Divisor& ranges = schedule.stream_k.ranges;
  Cursor cursor = {};
  cursor.seq = blockIdx.z, cursor.work = read_work(params, cursor.seq);
  int iterations = cursor.work.iterations, each = ranges.divide(iterations + ranges.value - 1);
  if (int first = team.range * each; first < iterations) {
    cursor.iteration = cursor.end_iteration = first, cursor.start = -first;
    cursor.range_size = min(each, iterations - first);
  }
  int splits = __popc(__ballot_sync(ALL_LANES, lane_id() * each < iterations));
  if (threadIdx.x == 0) tile = {rows_of(params, cursor.work, cursor.seq, 0, team.head_set), splits};
  cluster_wait();  // a CTA must have started before others write to it
  return cursor;
}

// The partial results of the `nth` row that this CTA combines. They lie behind the stages.
INLINE PartialRow<Config>* received_rows(const DecodeSchedule& schedule, u32 nth) {
  char* room = storage + blockDim.x / 32 * STAGES * sizeof(KeyValueBlock);
  return reinterpret_cast<PartialRow<Config>*>(room) + nth * schedule.stream_k.ranges.value;
}

INLINE PartialRow<Config>& row_in_cluster(const DecodeSchedule& schedule, const Team& team, u32 row) {
  u32 bits = 31 - __clz(gridDim.x);  // it is a power of two
  return *in_cta(received_rows(schedule, row >> bits) + team.range, row & (gridDim.x - 1));
}

// By one warp. Lane s weighs split s.
INLINE void combine_row(const Problem& p, const ClusterTile& tile, const Row& row, const PartialRow<Config>* partials) {
  float sink = sink_of(p, row.head), my_max = LOWEST, my_sum = 0;
  if (lane_id() < tile.splits) my_max = partials[lane_id()].row_max, my_sum = partials[lane_id()].sum;
  float row_max = max_over_lanes<1, 32>(my_max), my_weight = exp2_fast(my_max - row_max);
  constexpr float UNSHIFT = power_of_two(-Config::WEIGHT_SHIFT);
  auto [factor, lse] = finish_row(row_max, sum_over_lanes<1, 32>(my_sum * my_weight), UNSHIFT, sink);
  if (lane_id() == 0 && p.tensors.lse) p.tensors.lse[p.layout.lse(tile.rows.seq, row.token, row.head)] = lse;

  u16* out = p.tensors.out + p.layout.out(tile.rows.seq, row.token, row.head);
  UNROLL for (int first = 0; first < V_DIM; first += 128) {
    int column = first + 4 * lane_id();
    float4 total = {};
    _Pragma("unroll 4") for (int split = 0; split < tile.splits; ++split) {
      float weight = __shfl_sync(ALL_LANES, my_weight, split);
      float4 x = *reinterpret_cast<const float4*>(partials[split].weighted_values + min(column, V_DIM - 4));
      total = {fmaf(x.x, weight, total.x), fmaf(x.y, weight, total.y), fmaf(x.z, weight, total.z),
               fmaf(x.w, weight, total.w)};
    }
    if (column < V_DIM)
      *reinterpret_cast<uint2*>(out + column) = {pack_pair<ELEMENT>(total.x * factor, total.y * factor),
                                                 pack_pair<ELEMENT>(total.z * factor, total.w * factor)};
  }
}

// By the whole cluster, once each warp has stored its split.
INLINE void combine_in_cluster(const DecodeParams& params, const ClusterTile& tile) {
  const DecodeSchedule& schedule = params.schedule;
  cluster_sync();
  if (tile.splits == 1) return;
  NO_UNROLL for (int nth = threadIdx.x / 32;; nth += blockDim.x / 32) {
    int index = nth * gridDim.x + blockIdx.x;
    if (index >= tile.rows.tokens * schedule.pack.value) return;
    if (Row row(tile.rows, schedule.pack, index); row.exists)
      combine_row(params.problem, tile, row, received_rows(schedule, nth));
  }
}

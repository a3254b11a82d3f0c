// The last step of split-KV: adds up the partial results of each tile that was split, and writes its output.
#include "common/partials.cuh"
#include "common/softmax.cuh"

constexpr int QUADS = Config::QUADS;  // runs of 4 columns that a thread takes at once
constexpr int WARPS = Config::THREADS / 32, LOADS_AT_ONCE = 4, ITEMS_PER_ROW = Config::V_DIM / (4 * QUADS);

struct CombineSchedule {
  float unshift;  // of the attention kernel's weights
  int in_order;   // adds the splits one after another, as the attention kernel may have begun to
};

struct CombineParams {
  Problem problem;
  CombineSchedule schedule;
};

// An item, which is some columns of a row, over some of its splits.
struct Partial {
  float4 values[QUADS] = {};
  float row_max = LOWEST, sum = 0;

  INLINE void add(const Partial& later) {
    Rescale rescale(row_max, later.row_max);
    UNROLL for (int i = 0; i < QUADS; ++i) {
      const float4 &a = values[i], &b = later.values[i];
      values[i] = {rescale.add(a.x, b.x), rescale.add(a.y, b.y), rescale.add(a.z, b.z), rescale.add(a.w, b.w)};
    }
    sum = rescale.add(sum, later.sum), row_max = rescale.row_max;
  }

  INLINE Partial of_lane(int bit) const {
    auto get = [&](float x) { return __shfl_xor_sync(ALL_LANES, x, bit); };
    Partial other = {{}, get(row_max), get(sum)};
    UNROLL for (int i = 0; i < QUADS; ++i)
      other.values[i] = {get(values[i].x), get(values[i].y), get(values[i].z), get(values[i].w)};
    return other;
  }

  // Quads lie a row's items apart, so that adjacent lanes read adjacent memory.
  INLINE void read(const Problem& p, const CombineJob& job, int split, int row, int column) {
    int first_row = split ? job.second_row + (split - 1) * job.row_stride : job.first_row;
    const auto& stored = partial_row<Config>(p, first_row + row);
    float2 max_and_sum = __ldcg(reinterpret_cast<const float2*>(&stored.row_max));
    row_max = max_and_sum.x, sum = max_and_sum.y;
    UNROLL for (int i = 0; i < QUADS; ++i)
      values[i] = __ldcg(reinterpret_cast<const float4*>(stored.weighted_values + column) + i * ITEMS_PER_ROW);
  }

  INLINE void store(u16* out, float factor) const {
    UNROLL for (int i = 0; i < QUADS; ++i) {
      const float4& x = values[i];
      reinterpret_cast<uint2*>(out)[i * ITEMS_PER_ROW] = {pack_pair<Config::ELEMENT>(x.x * factor, x.y * factor),
                                                          pack_pair<Config::ELEMENT>(x.z * factor, x.w * factor)};
    }
  }
};

// Grid: (jobs, CTAs that share each job). The order of additions depends on the number of splits alone.
extern "C" __global__ void __launch_bounds__(Config::THREADS, Config::THREADS == 256 ? 5 : 2)
    attn_ops_combine(const __grid_constant__ CombineParams params) {
  const Problem& p = params.problem;
  pdl_launch_dependents();
  pdl_wait();
  const CombineJob job = jobs(p)[blockIdx.x];
  if (job.splits == 0) return;

  int items = job.rows.tokens * job.pack.value * ITEMS_PER_ROW, mine = ceil_div<u32>(items, job.parts * gridDim.y);
  int begin = (job.part * gridDim.y + blockIdx.y) * mine, end = min(begin + mine, items);
  // Enough threads share an item that all its splits are usually read at once: this kernel is nothing but latency.
  // They are lanes of a warp first, as long as a warp's loads stay wide, and then warps.
  int bits = params.schedule.in_order ? 0 : 32 - __clz((job.splits - 1) / LOADS_AT_ONCE);
  int lane_bits = min(bits, Config::LANE_BITS);
  int warp_bits = Config::LANE_BITS < 5 ? min(bits - lane_bits, 31 - __clz(WARPS)) : 0;
  int warp = threadIdx.x / 32, sharer = warp & ((1 << warp_bits) - 1), warp_items = 32 >> lane_bits;
  int first_split = sharer << lane_bits | lane_id() >> (5 - lane_bits);
  bits = lane_bits + warp_bits;

  for (int first = begin; first < end; first += Config::THREADS >> bits) {
    u32 item = first + (warp >> warp_bits) * warp_items + (lane_id() & (warp_items - 1));
    u32 column = item % ITEMS_PER_ROW * 4;
    Row row(job.rows, job.pack, item / ITEMS_PER_ROW);
    bool exists = item < end && row.exists;
    float sink = exists ? sink_of(p, row.head) : 0;

    Partial total;
    NO_UNROLL for (int next = first_split; exists && next < job.splits; next += LOADS_AT_ONCE << bits) {
      Partial splits[LOADS_AT_ONCE];
      UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i)
        if (int split = next + (i << bits); split < job.splits) splits[i].read(p, job, split, row.index, column);
      UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i)
        total.add(splits[i]);
    }
    NO_UNROLL for (int bit = warp_items; bit < 32; bit *= 2)
      total.add(total.of_lane(bit));
    if (warp_bits) {
      __shared__ alignas(Partial) char room[WARPS][sizeof(Partial) * (32 >> Config::LANE_BITS)];
      auto total_of = [&](int warp) -> Partial& { return reinterpret_cast<Partial*>(room[warp])[lane_id()]; };
      if (lane_id() < warp_items) total_of(warp) = total;
      __syncthreads();
      NO_UNROLL for (int other = 1; !first_split && other < 1 << warp_bits; ++other)
        total.add(total_of(warp + other));
      __syncthreads();
    }
    if (!exists || first_split) continue;

    auto [factor, lse] = finish_row(total.row_max, total.sum, params.schedule.unshift, sink, p.layout.additive_mask);
    total.store(p.tensors.out + p.layout.out(job.rows.seq, row.token, row.head) + column, factor);
    if (p.tensors.lse && column == 0) p.tensors.lse[p.layout.lse(job.rows.seq, row.token, row.head)] = lse;
  }
}

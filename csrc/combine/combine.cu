// The two small kernels around the attention kernels: one clears the tile counter, and one jobs splits.
#include "common/partials.cuh"
#include "common/softmax.cuh"

constexpr int THREADS = 256, LOADS_AT_ONCE = 4, QUADS_PER_ROW = V_DIM / 4;

// Four columns of a row, over some of its splits.
struct Partial {
  float4 values = {};
  float row_max = LOWEST, sum = 0;

  INLINE void add(const Partial& other) {
    float new_max = fmaxf(row_max, other.row_max), mine = exp2_fast(row_max - new_max),
          theirs = exp2_fast(other.row_max - new_max);
    auto mix = [&](float a, float b) { return fmaf(a, mine, b * theirs); };
    const float4& more = other.values;
    values = {mix(values.x, more.x), mix(values.y, more.y), mix(values.z, more.z), mix(values.w, more.w)};
    sum = mix(sum, other.sum), row_max = new_max;
  }
  INLINE Partial of_lane(int bit) const {
    auto get = [&](float x) { return __shfl_xor_sync(ALL_LANES, x, bit); };
    return {{get(values.x), get(values.y), get(values.z), get(values.w)}, get(row_max), get(sum)};
  }
};

INLINE Partial read_partial(const Problem& p, const CombineJob& job, int split, int row, int column) {
  int first_row = split ? job.second_row + (split - 1) * job.row_stride : job.first_row;
  const PartialRow& stored = partial_rows(p)[first_row + row];
  float2 max_and_sum = __ldcg(reinterpret_cast<const float2*>(&stored.row_max));
  return {__ldcg(reinterpret_cast<const float4*>(stored.weighted_values + column)), max_and_sum.x, max_and_sum.y};
}

// Grid: (jobs, CTAs that range each job). The order of additions depends on the number of splits alone.
extern "C" __global__ __launch_bounds__(THREADS) void attn_ops_combine(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  pdl_wait();
  const CombineJob job = jobs(p)[blockIdx.x];
  if (job.splits == 0) return;

  int quads = job.rows.tokens * job.pack * QUADS_PER_ROW, range = ceil_div<u32>(quads, job.parts * gridDim.y);
  int begin = (job.part * gridDim.y + blockIdx.y) * range, end = min(begin + range, quads);
  // Enough lanes range a quad that all its splits are usually read at once: this kernel is nothing but latency.
  int lane_bits = min(32 - __clz((job.splits - 1) / LOADS_AT_ONCE), 5), quads_per_warp = 32 >> lane_bits;
  int first_split = lane_id() >> (5 - lane_bits), quad_in_warp = lane_id() & (quads_per_warp - 1);

  for (int first = begin + threadIdx.x / 32 * quads_per_warp; first < end; first += THREADS / 32 * quads_per_warp) {
    u32 quad = first + quad_in_warp, row = quad / QUADS_PER_ROW, column = quad % QUADS_PER_ROW * 4;
    int token = row / job.pack, head = row % job.pack;
    bool exists = quad < end && head < job.rows.heads;
    token += job.rows.token, head += job.rows.head;
    float sink = exists ? sink_of(p, head) : 0;

    Partial total;
  NO_UNROLL for (int next = first_split; exists && next < job.splits; next += LOADS_AT_ONCE << lane_bits) {
      Partial splits[LOADS_AT_ONCE];
      UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i)
        if (int split = next + (i << lane_bits); split < job.splits)
          splits[i] = read_partial(p, job, split, row, column);
      UNROLL for (int i = 0; i < LOADS_AT_ONCE; ++i) total.add(splits[i]);
    }
    NO_UNROLL for (int bit = quads_per_warp; bit < 32; bit *= 2) total.add(total.of_lane(bit));
    if (!exists || first_split) continue;

    auto [factor, lse] = finish_row(total.row_max, total.sum, sink);
    const float4& x = total.values;
    *reinterpret_cast<uint2*>(p.tensors.out + p.layout.out(job.rows.seq, token, head) + column) = {
        pack_pair<ELEMENT>(x.x * factor, x.y * factor), pack_pair<ELEMENT>(x.z * factor, x.w * factor)};
    if (p.tensors.lse && column == 0) p.tensors.lse[p.layout.lse(job.rows.seq, token, head)] = lse;
  }
}

// A kernel and not a memset, which would end the chain of early launches.
extern "C" __global__ void attn_ops_clear_counter(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  pdl_wait();
  tile_counter(p)->claimed = 0;
}

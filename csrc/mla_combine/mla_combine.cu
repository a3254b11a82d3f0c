// Adds up the MLA kernel's float16 partial results. A slot is one cache line of one split of one row, and a tile's
// splits are padded to a power of two. Each thread finds one slot's weight, and eight adjacent threads then read their
// eight slots together. So there is no loop, and all of the call's loads are in flight at once.
#include "common/softmax.cuh"
#include "mla/partials.cuh"
#include "ptx/barrier.cuh"

// A team works on one job. It has no fewer threads than a tile can have splits, one to an SM.
constexpr int TEAM_THREADS = 256, WARPS = Config::THREADS / 32, LINE_COLUMNS = 64, LINES = Config::V_DIM / LINE_COLUMNS;
constexpr float UNSHIFT = power_of_two(-Config::WEIGHT_SHIFT);

INLINE void team_sync() { named_sync(1 + threadIdx.x / TEAM_THREADS, TEAM_THREADS); }

// Over the 2^bits adjacent threads that have the splits of one line. `of_warps` is in shared memory.
template <class Op> INLINE float over_splits(float x, int bits, float (&of_warps)[WARPS], Op op) {
  auto over_lanes = [&](int lane_bits) {
    NO_UNROLL for (int gap = 1; gap < 1 << lane_bits; gap *= 2)
      x = op(x, __shfl_xor_sync(ALL_LANES, x, gap));
  };
  over_lanes(min(bits, 5));
  if (bits <= 5) return x;
  if (lane_id() == 0) of_warps[threadIdx.x / 32] = x;
  team_sync();
  x = of_warps[threadIdx.x / 32 ^ lane_id() & ((1 << (bits - 5)) - 1)];
  over_lanes(bits - 5);
  return x;
}

// A thread's 8 columns of a line.
struct alignas(16) Columns {
  float values[8];

  INLINE void add(const uint4& stored, float weight) {
    u32 pairs[4] = {stored.x, stored.y, stored.z, stored.w};
    UNROLL for (int i = 0; i < 8; ++i)
      values[i] = fmaf(widen<Dtype::float16>(pairs[i / 2] >> i % 2 * 16), weight, values[i]);
  }

  // Leaves the total in the first eight of the 2^bits threads.
  INLINE void add_other_threads(int bits) {
    NO_UNROLL for (int gap = 8; gap < min(1 << bits, 32); gap *= 2) {
      UNROLL for (float& x : values)
        x += __shfl_xor_sync(ALL_LANES, x, gap);
    }
    if (bits <= 5) return;
    __shared__ Columns of_warps[WARPS][8];
    if (lane_id() < 8) of_warps[threadIdx.x / 32][lane_id()] = *this;
    team_sync();
    NO_UNROLL for (int other = 1; other < 1 << (bits - 5); ++other) {
      Columns theirs = of_warps[threadIdx.x / 32 ^ other][lane_id() % 8];
      UNROLL for (int i = 0; i < 8; ++i)
        values[i] += theirs.values[i];
    }
  }

  // To the `line` of thread `slot` of the eight, unless that is null.
  INLINE void store(u16* line, int slot) const {
    auto to = reinterpret_cast<uint4*>(__shfl_sync(ALL_LANES, reinterpret_cast<u64>(line), slot, 8));
    auto pair = [&](int i) { return pack_pair<Config::ELEMENT>(values[2 * i], values[2 * i + 1]); };
    if (to) to[lane_id() % 8] = {pair(0), pair(1), pair(2), pair(3)};
  }
};

// A tile has a job for each split but one, so a job has at most 4 teams' worth of slots. An SM reads only so fast, and
// the first jobs and teams are the busiest. So a CTA fills an SM, and a job's teams are spread evenly round the grid.
extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attn_ops_mla_combine(const __grid_constant__ Problem p) {
  pdl_launch_dependents();
  u32 team = uniform(threadIdx.x / TEAM_THREADS);
  u32 index = (blockIdx.x + gridDim.x * (team % 2 * 2 + team / 2) / 4) % gridDim.x;
  pdl_wait();
  const CombineJob job = jobs(p)[index];
  int bits = 32 - __clz(max(job.splits - 1, 1)), first_slot = (team * job.parts + job.part) * TEAM_THREADS;
  if (first_slot >> bits >= job.rows.tokens * job.pack.value * LINES) return;  // an empty job has no rows

  u32 slot = first_slot + threadIdx.x % TEAM_THREADS, split = slot & ((1 << bits) - 1), line = (slot >> bits) % LINES;
  Row row(job.rows, job.pack, (slot >> bits) / LINES);
  HalfRowTotals totals = {LOWEST, 0, 0};
  u32 offset = 0;  // of the slot in scratch, in lines
  if (row.exists && split < job.splits) {
    int stored = (split ? job.second_row + (split - 1) * job.row_stride : job.first_row) + row.index;
    totals = narrow_row(p, stored).halves[line / (LINES / 2)];
    offset = stored * (sizeof(NarrowRow) / 128) + line;
  }
  uint4 stored[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    u32 from = __shfl_sync(ALL_LANES, offset, i, 8);
    if (from) stored[i] = __ldcg(reinterpret_cast<const uint4*>(p.tensors.scratch) + (8 * from + lane_id() % 8));
  }
  float sink = row.exists ? sink_of(p, row.head) : 0;
  u16* out = p.tensors.out + p.layout.out(job.rows.seq, row.token, row.head) + line * LINE_COLUMNS;
  if (!row.exists || split >= 8) out = nullptr;

  __shared__ float maxima[WARPS], sums[WARPS];
  float row_max = over_splits(totals.row_max, bits, maxima, [](float a, float b) { return fmaxf(a, b); });
  float rescale = exp2_fast(totals.row_max - row_max);
  float sum = over_splits(totals.sum * rescale, bits, sums, [](float a, float b) { return a + b; });
  auto [factor, lse] = finish_row(row_max, sum, UNSHIFT, sink);
  if (p.tensors.lse && row.exists && !split && !line)
    p.tensors.lse[p.layout.lse(job.rows.seq, row.token, row.head)] = lse;

  float weight = rescale * factor * totals.scale;
  Columns total = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    total.add(stored[i], __shfl_sync(ALL_LANES, weight, i, 8));
    if (i % 2 && i < 7 && (i + 1) >> bits << bits == i + 1) total.store(out, i), total = {};
  }
  total.add_other_threads(bits);
  total.store(out, 7);
}

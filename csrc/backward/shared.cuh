// The backward kernel's shared memory, and the jobs that its scheduler hands to the other warps.
#pragma once
#include "backward/params.cuh"
#include "common/dropout.cuh"

constexpr u32 QUEUE_JOBS = 4, QUEUE_STEPS = 4;

// One block of keys of one KV head, against the tiles of queries that see it. An iteration is one tile of one head,
// and has the number `tile * group_size + head in the group`. They run from the highest down, `splits` apart, except
// for those that `attn_mask` or `key_ranges` hides.
struct Job {
  int seq, kv_head, block, split;
  int first_iteration, iterations;  // -1 iterations after the last job
  int first_token, q_len;           // of the sequence
  int first_key, k_len;             // likewise
  Range sighted;                    // its queries that see any key. The others may hold NaN
  Visibility keys;                  // live only if some query sees them
  Dropout dropout;
  u32 key_use;  // of `key_ring`
};

struct Iteration {
  int tile, query, head;  // `query` is the tile's first

  INLINE Iteration(const BackwardLayout& layout, int kv_head, int number) {
    tile = layout.group_size.divide(number), query = tile * TILE_ROWS;
    head = number + (kv_head - tile) * layout.group_size.value;
  }
};

// A block's place among those that add to one tile of dq.
struct Turn {
  int follows;  // what the tile's counter shows once the blocks before have added; 0 for the first
  bool last;
};

// What the producer found out about an iteration, where some are skipped.
struct Step {
  // PARTIAL is by `attn_mask`. At an EDGE other options hide some keys from some rows.
  static constexpr u32 EDGE = 1, PARTIAL = BLOCK_PARTIAL, BLIND_ROWS = 4, TIED_ROWS = 8;
  static constexpr u32 FIRST = 16, LAST = 32;  // in its job
  int number;
  u32 flags;
  Turn turn;
};

// 16-bit values, in panels of 64 columns under the 128-byte swizzle. TMA fills the columns past a head's with zeros.
template <int ROWS, int COLUMNS> struct alignas(1024) Panels {
  static constexpr int COUNT = ceil_div(COLUMNS, 64);
  static constexpr u32 STRIDE = ROWS * 128;
  uint4 chunks[COUNT][ROWS][8];

  INLINE void load(const TensorMap& map, Barrier& landed, bool read_once, int y, int z, int w) {
    UNROLL for (int panel = 0; panel < COUNT; ++panel)
      map.load(chunks[panel], landed, l2_policy(read_once), 64 * panel, y, z, w);
  }
  static INLINE void prefetch_to_l2(const TensorMap& map, int y, int z, int w) {
    UNROLL for (int panel = 0; panel < COUNT; ++panel)
      map.prefetch_to_l2(64 * panel, y, z, w);
  }
};

// A tile's lse or delta. The four of each 16 that one consumer thread needs lie together.
struct alignas(16) PerQuery {
  float values[TILE_ROWS];

  INLINE float& operator[](u32 query) { return values[(query & ~14) + query % 8 / 2 * 4 + query / 8 % 2 * 2]; }
  INLINE void get(int sixteen, float (&x)[4]) const {
    float4 four = reinterpret_cast<const float4*>(values)[4 * sixteen + lane_id() % 4];
    x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
  }
};

using TileSums = float[TILE_ROWS][SUM_WIDTH];
using GradScores = Panels<BLOCK_KEYS, TILE_ROWS>;  // [keys, queries]

struct Operands {
  Panels<TILE_ROWS, DIM> q;
  Panels<TILE_ROWS, V_DIM> grad_out;
};

template <bool WIDE_HEADS> struct Buffers {
  static constexpr u32 DQ_STAGES = 2;
  struct Stage {
    Operands operands;
  } stages[STAGES];
  GradScores grad_scores[2];
  TileSums sums[DQ_STAGES];

  INLINE TileSums& dq(u32 use) { return sums[use % DQ_STAGES]; }
};

// There is no room for dq, so it takes the place of the operands that it came from.
template <> struct Buffers<true> {
  static constexpr u32 DQ_STAGES = STAGES;
  union Stage {
    Operands operands;
    TileSums sums;
  } stages[STAGES];
  GradScores grad_scores[1];
  float4 weights[4][TILE_ROWS / 8][32];  // by warp, register and lane

  INLINE TileSums& dq(u32 use) { return stages[use % STAGES].sums; }
};

struct BackwardShared : Buffers<WIDE> {
  Panels<BLOCK_KEYS, DIM> k;
  Panels<BLOCK_KEYS, V_DIM> v;
  PerQuery lse[STAGES], delta[STAGES];
  Job jobs[QUEUE_JOBS];
  Barrier job_wanted, sums_landed[WRITERS];
  Ring<QUEUE_JOBS> job_ring;
  Ring<1> key_ring;
  Ring<STAGES> query_ring;
  Ring<DQ_STAGES> dq_ring;
  Ring<QUEUE_STEPS> step_ring;  // to the writers. The consumers read a step with its tile
  Step steps[QUEUE_STEPS];

  INLINE Operands& operands(u32 use) { return stages[use % STAGES].operands; }
  INLINE void release_dq(u32 use) { WIDE ? query_ring.release(use) : dq_ring.release(use); }

  // Calls `run(job, iterations)` for each of this CTA's jobs. For a whole warp.
  INLINE void for_each_job(auto run) {
    NO_UNROLL for (u32 number = 0;; ++number) {
      job_ring.wait_until_full(number);
      const Job& job = jobs[number % QUEUE_JOBS];
      int iterations = uniform(job.iterations);
      if (iterations < 0) return;
      run(job, iterations);
      __syncwarp();
      job_ring.release(number);
    }
  }
};
static_assert(sizeof(BackwardShared) <= Config::SHARED_BYTES);

// The writer warps take turns at adding tiles of dq to their sums in global memory. A tile's blocks add in rising
// order, so the bits repeat. The first block stores, so the sums need no clearing, and the last one rounds them into
// dq.
#pragma once
#include "backward/shared.cuh"
#include "ptx/reduce.cuh"

struct Writer {
  const BackwardParams& params;
  BackwardShared& shared;
  const int rank;
  u32 landings = 0;

  // `rows` count from `token`. Rows that see no key have their zeros already.
  INLINE void round_into_dq(const TileSums& sums, int token, int head, Range rows) const {
    constexpr int RUNS = SUM_WIDTH / 32;  // of 32 columns, for which 8 lanes share a row
    int row = rows.first + lane_id() / 8, column = lane_id() % 8 * 4, heads = params.layout.heads.value;
    const float* from = &sums[row][sum_column(token + row, column)];
    u16* to = params.tensors.dq + i64((token + row) * heads + head) * DIM + column;
    NO_UNROLL for (; row < rows.end; row += 4, from += 4 * SUM_WIDTH, to += 4 * heads * DIM) {
      float4 x[RUNS];
      UNROLL for (int first = 0; first < RUNS; first += 4) {
        UNROLL for (int run = first; run < min(first + 4, RUNS); ++run)
          x[run] = *reinterpret_cast<const float4*>(from + 32 * run);
        UNROLL for (int run = first; run < min(first + 4, RUNS); ++run) {
          auto pair = [&](float a, float b) {
            return pack_pair<ELEMENT>(a * params.layout.scale, b * params.layout.scale);
          };
          if (32 * run + 32 <= DIM || 32 * run + column < DIM)
            __stcs(reinterpret_cast<uint2*>(to + 32 * run), uint2{pair(x[run].x, x[run].y), pair(x[run].z, x[run].w)});
        }
      }
    }
  }

  // For one thread. With bad offsets sequences may share a counter, which can only end a wait early.
  INLINE int* counter_of(const Job& job, const Iteration& at) const {
    return params.tensors.counters + 1 + tile_slot(job.first_token, job.seq, at.tile) * params.layout.heads.value +
           at.head;
  }

  // A counter shows how many blocks have added. Where some are skipped, it shows the latest one's number plus 1.
  INLINE void add_tile(const Job& job, int kv_head, int number, u32 use) {
    const Step& step = shared.steps[use % QUEUE_STEPS];
    if constexpr (SPARSE) shared.step_ring.wait_until_full(use), number = uniform(step.number);
    Iteration at(params.layout, kv_head, number);
    Range sighted = {max(at.query, job.sighted.first), min(at.query + TILE_ROWS, job.sighted.end)};
    int follows =
        uniform(SPARSE ? step.turn.follows : job.block - u32(job.keys.seen_by(sighted.first).first) / BLOCK_KEYS);
    bool last =
        uniform(SPARSE ? step.turn.last : job.keys.seen_by(sighted.end - 1).end <= (job.block + 1) * BLOCK_KEYS);
    if constexpr (SPARSE) shared.step_ring.release(use);
    int token = uniform(job.first_token) + at.query;
    Range rows = {uniform(sighted.first) - at.query, uniform(sighted.end) - at.query};
    float* sums = params.tensors.dq_sums + i64(at.head * params.layout.tokens + token) * SUM_WIDTH;
    u32 bytes = rows.end * SUM_WIDTH * 4;
    TileSums& mine = shared.dq(use);
    Barrier& landed = shared.sums_landed[rank];

    bool leader = elect_one();
    if (leader) {
      if (follows) wait_until_at_least(counter_of(job, at), follows);
      shared.dq_ring.wait_until_full(use);
      if (follows) bulk_add(sums, mine, bytes);
      else if (!last) bulk_store(sums, mine, bytes);
      wait_for_bulk_writes();
      if (follows && last) landed.arrive_expecting(bytes), bulk_load(mine, sums, bytes, landed);
    }
    __syncwarp();
    if (last) {
      if (follows) landed.wait(landings++);
      round_into_dq(mine, token, at.head, rows);
      __syncwarp();
    }
    shared.release_dq(use);
    if (!last && leader) increment(counter_of(job, at), SPARSE ? job.block + 1 - follows : 1);
    __syncwarp();
  }

  INLINE void run() {
    u32 use = 0;
    shared.for_each_job([&](const Job& job, int iterations) {
      int number = uniform(job.first_iteration), kv_head = uniform(job.kv_head);
      NO_UNROLL for (; iterations; --iterations, number -= params.layout.splits, ++use)
        if (use % WRITERS == rank) add_tile(job, kv_head, number, use);
    });
  }
};

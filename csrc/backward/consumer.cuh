// A consumer warpgroup: it walks through each job's tiles, and keeps its share of dk and dv in registers meanwhile.
#pragma once
#include "backward/roles.cuh"

// A weight of zero does not hide a NaN, so the `rows` of both operands that are not `kept` must become zeros.
// Where the warpgroups share rows, each zeroes them all, so neither waits for the other.
INLINE void zero_unless(auto& a, auto& b, Range rows, int rank, auto kept) {
  NO_UNROLL for (int first = rows.first; first < rows.end; first += 16) {
    int row = first + threadIdx.x % 128 / 8, chunk = threadIdx.x % 8;
    if (kept(row)) continue;
    UNROLL for (auto& panel : a.chunks)
      panel[row][chunk] = {};
    UNROLL for (auto& panel : b.chunks)
      panel[row][chunk] = {};
  }
  fence_async_proxy();
  __syncwarp();
  named_sync(OWN_BARRIER + rank, 128);
}

// The block's keys have landed, and there is at least one iteration.
INLINE void sum_over_tiles(auto& role, const Job& job, int iterations, u32& use) {
  const BackwardLayout& layout = role.params.layout;
  BackwardShared& shared = role.shared;
  int block_key = uniform(job.block) * BLOCK_KEYS, key = block_key + role.first_key();
  Range live = {uniform(job.keys.live.first), uniform(job.keys.live.end)};
  Range sighted = {uniform(job.sighted.first), uniform(job.sighted.end)};
  // The queries that see all of this warpgroup's keys.
  Range clear = {key + 64 - uniform(job.keys.window.end), key + 1 - uniform(job.keys.window.first)};
  if (key < live.first || key + 64 > live.end) {
    Range rows = {role.first_key(), role.first_key() + 64};
    zero_unless(shared.k, shared.v, rows, role.rank,
                [&](int row) { return row >= live.first - block_key && row < live.end - block_key; });
    clear.end = 0;
  }
  int number = uniform(job.first_iteration), kv_head = uniform(job.kv_head);
  NO_UNROLL do {
    Iteration at(layout, kv_head, number);
    shared.query_ring.wait_until_full(use);
    u32 flags = 0;
    if constexpr (SPARSE) {
      const Step& step = shared.steps[use % QUEUE_STEPS];
      at = Iteration(layout, kv_head, uniform(step.number)), flags = uniform(step.flags);
    }
    if (SPARSE ? flags & Step::BLIND_ROWS : at.query < sighted.first || at.query + TILE_ROWS > sighted.end) {
      auto& [q, grad_out] = shared.operands(use);
      zero_unless(q, grad_out, {0, TILE_ROWS}, role.rank, [&](int row) {
        if constexpr (SPARSE) return shared.lse[use % STAGES][row] != -MINUS_INFINITY;
        else return row >= sighted.first - at.query && row < sighted.end - at.query;
      });
    }
    if (at.query < clear.first || at.query + TILE_ROWS > clear.end) flags |= Step::EDGE;
    role.add_tile(job, at, use++, flags);
    number -= layout.splits;
  } while (--iterations);
}

INLINE void run_jobs(auto&& role) {
  BackwardShared& shared = role.shared;
  u32 use = 0;  // of the rings
  shared.for_each_job([&](const Job& job, int iterations) {
    role.clear();
    if (iterations) {
      shared.key_ring.wait_until_full(job.key_use);
      sum_over_tiles(role, job, iterations, use);
      shared.key_ring.release(job.key_use);
    }
    role.store(job, use);
  });
}

template <class Memory> INLINE void consume(const BackwardParams& params, Memory& shared, int rank) {
  if constexpr (!WIDE) run_jobs(HalfOfKeys<Memory>{params, shared, rank});
  else if (rank) run_jobs(OneGradient<Memory, true>{params, shared});
  else run_jobs(OneGradient<Memory, false>{params, shared});
}

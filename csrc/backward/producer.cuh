// The producer warp: each iteration's tile of q and grad_out, with its rows' statistics.
#pragma once
#include "backward/shared.cuh"

INLINE void load_tile(const BackwardParams& params, BackwardShared& shared, const Job& job, Iteration at, u32 use) {
  const float2* statistics = params.tensors.statistics + i64(at.head) * params.layout.tokens + job.first_token;
  float2 rows[TILE_ROWS / 32];
  UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i) {
    int query = at.query + 32 * i + lane_id();
    bool sighted = query >= job.sighted.first && query < job.sighted.end;
    rows[i] = sighted ? statistics[query] : float2{-MINUS_INFINITY, 0};  // the others' weights come out as 0
  }
  bool packed = params.problem.tensors.cu_seqlens_q;
  int token = uniform(at.query + (packed ? job.first_token : 0)), seq = uniform(packed ? 0 : job.seq);
  u32 stage = use % STAGES;
  Barrier& landed = shared.query_ring.wait_until_free(use);
  if (elect_one()) {
    landed.arrive_expecting(sizeof(Operands));
    shared.operands(use).q.load(params.q, landed, false, at.head, token, seq);
    shared.operands(use).grad_out.load(params.grad_out, landed, false, at.head, token, seq);
  }
  UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i) {
    shared.lse[stage].set(32 * i + lane_id(), rows[i].x);
    shared.delta[stage].set(32 * i + lane_id(), rows[i].y);
  }
  __syncwarp();
  landed.arrive_once();
}

INLINE void load_tiles(const BackwardParams& params, BackwardShared& shared) {
  u32 use = 0;
  shared.for_each_job([&](const Job& job, int iterations) {
    int number = uniform(job.first_iteration), kv_head = uniform(job.kv_head);
    NO_UNROLL for (; iterations; --iterations, number -= params.layout.splits)
      load_tile(params, shared, job, Iteration(params.layout, kv_head, number), use++);
    shared.job_wanted.arrive_once();
  });
}

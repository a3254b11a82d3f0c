// The producer warp: each iteration's tile of q and grad_out, with its rows' statistics.
#pragma once
#include "backward/visits.cuh"

// Brings the part of `attn_mask` that the consumers will read into L2.
INLINE void prefetch_mask(const Problem& p, const Job& job, const Iteration& at) {
  int key = job.block * BLOCK_KEYS, bytes = min(job.k_len - key, BLOCK_KEYS) * bytes_of(MASK);
  const char* corner = p.tensors.attn_mask + p.layout.attn_mask(job.seq, 0, at.head) + i64(key) * bytes_of(MASK);
  NO_UNROLL for (int query = at.query + lane_id(); query < min(at.query + TILE_ROWS, job.q_len); query += 32) {
    UNROLL for (int byte = 0; byte < BLOCK_KEYS * bytes_of(MASK); byte += 64)
      if (byte < bytes) prefetch_to_l2(corner + query * p.layout.attn_mask.token + byte);
  }
  __syncwarp();
}

INLINE u32 flags_of(float2 (&rows)[TILE_ROWS / 32]) {
  u32 flags = 0;
  UNROLL for (float2& row : rows) {
    if (row.x == -MINUS_INFINITY) flags |= Step::BLIND_ROWS, row.y = 0;  // the gradient of its lse may be NaN
    if (ADDITIVE && row.x <= ABSORBING) flags |= Step::TIED_ROWS;
  }
  return __reduce_or_sync(ALL_LANES, flags);
}

INLINE void load_tile(const BackwardParams& params, BackwardShared& shared, const Job& job, Iteration at, u32 use,
                      Step step) {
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
  if constexpr (SPARSE) {
    step.flags |= flags_of(rows);
    shared.step_ring.wait_until_free(use);
    if (lane_id() == 0)
      shared.steps[use % QUEUE_STEPS].number = step.number, shared.steps[use % QUEUE_STEPS].flags = step.flags;
  }
  UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i) {
    shared.lse[stage][32 * i + lane_id()] = rows[i].x;
    shared.delta[stage][32 * i + lane_id()] = rows[i].y;
  }
  __syncwarp();
  landed.arrive_once();
}

INLINE void load_tiles(const BackwardParams& params, BackwardShared& shared) {
  u32 use = 0;
  shared.for_each_job([&](const Job& job, int iterations) {
    int number = uniform(job.first_iteration), kv_head = uniform(job.kv_head);
    Visits visits = {params, job};
    TileWalk walk;
    u32 first_use = use;
    NO_UNROLL for (; iterations; --iterations, number -= params.layout.splits, ++use) {
      u32 flags = SPARSE ? walk.find(visits, number) : 0;
      if constexpr (SPARSE) flags |= (use == first_use) * Step::FIRST | (iterations == 1) * Step::LAST;
      Iteration at(params.layout, kv_head, number);
      if (flags & Step::PARTIAL) prefetch_mask(params.problem, job, at);
      load_tile(params, shared, job, at, use, {number, flags});
      if constexpr (SPARSE) {
        Turn turn = visits.turn_at(at.tile);
        if (lane_id() == 0)
          shared.steps[use % QUEUE_STEPS].turn = turn, shared.step_ring.full[use % QUEUE_STEPS].arrive();
        __syncwarp();
      }
    }
    shared.job_wanted.arrive_once();
  });
}

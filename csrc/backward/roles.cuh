// How the two consumer warpgroups divide an iteration. A role holds its sums, adds a tile to them, and stores them.
// They are templates on the shared memory, so that only those that fit the config are compiled.
#pragma once
#include "backward/products.cuh"
#include "backward/store.cuh"

constexpr int OWN_BARRIER = 1, PAIR_BARRIER = 3;  // the first named barrier for one warpgroup, and for both

// Up to head size 128: dk and dv of half of the keys, and half of dq's rows or columns.
template <class Memory> struct HalfOfKeys {
  const BackwardParams& params;
  Memory& shared;
  const int rank;
  KeyGradient<DIM> dk;
  KeyGradient<V_DIM> dv;

  INLINE int first_key() const { return 64 * rank; }
  INLINE void clear() { zero(dk), zero(dv); }

  // A warp's rows of dS are free for its next mask once both warpgroups have stored the present tile's.
  INLINE TileMask mask_of(const Job& job, const Iteration& at, u32 use, u32 flags) const {
    return {params, job, at, flags, shared.grad_scores[use % 2].chunks[0] + first_key_of_warp()};
  }
  INLINE void read_mask_ahead(const Job& job, u32 use) const {
    shared.step_ring.wait_until_full(use);
    const Step& step = shared.steps[use % QUEUE_STEPS];
    mask_of(job, Iteration(params.layout, job.kv_head, step.number), use, uniform(step.flags)).start_reading();
  }

  INLINE void add_tile(const Job& job, const Iteration& at, u32 use, u32 flags) {
    const Operands& operands = shared.operands(0);
    Scores s, grad_weights;
    PackedScores weights, grad_scores;
    float dq[32];

    TileMask mask = mask_of(job, at, use, flags);
    if (STAGED && flags & Step::FIRST) mask.start_reading();
    wgmma_fence();
    start_scores(s, shared.k, first_key(), operands.q, use);
    start_scores(grad_weights, shared.v, first_key(), operands.grad_out, use);
    ScoreBits kept = find_kept(params.problem, job, at);
    mask.finish_reading();
    wgmma_wait<1>();
    pin(s);
    find_weights(s, weights, params, job, at, shared.lse[use % STAGES], mask, kept);
    if constexpr (Config::EARLY_DV) start_key_gradient(dv, weights, operands.grad_out, use);

    wgmma_wait<Config::EARLY_DV>();
    pin(grad_weights);
    find_grad_scores(s, grad_weights, weights, grad_scores, params.problem, shared.delta[use % STAGES],
                     shared.grad_scores[use % 2]);
    // The warpgroups are never two iterations apart, so two buffers are enough, and two barriers for each.
    int barriers = PAIR_BARRIER + 2 * (use % 2);
    named_arrive(barriers + rank, 256);
    if constexpr (!Config::EARLY_DV) start_key_gradient(dv, weights, operands.grad_out, use);

    int query = TILE_ROWS == 128 ? 64 * rank : 0, column = TILE_ROWS == 128 ? 0 : 64 * rank;
    named_sync(barriers + 1 - rank, 256);
    start_dq(dq, shared, use % 2, query, DIM > 64 ? column : 0);
    start_key_gradient(dk, grad_scores, operands.q, use);
    if (STAGED && !(flags & Step::LAST)) read_mask_ahead(job, use + 1);
    wgmma_wait<1>();
    pin(dq);
    shared.dq_ring.wait_until_free(use);
    hand_over(shared, use, dq, column, job.first_token);
    wgmma_wait<0>();
    pin(dk), pin(dv);
    shared.query_ring.release(use);
  }

  INLINE void store(const Job& job, u32 use) {
    auto staging = shared.grad_scores[use % 2].chunks[0] + first_key_of_warp();  // the other buffer may still be read
    store_key_gradient<true>(params, job, dk, staging);
    store_key_gradient<false>(params, job, dv, staging);
  }
};

// For wider heads one warpgroup finds the weights and holds dv. The other finds their gradients and holds dk.
template <class Memory, bool DK> struct OneGradient {
  const BackwardParams& params;
  Memory& shared;
  const int rank = DK;
  KeyGradient<DK ? DIM : V_DIM> sums;

  INLINE int first_key() const { return 0; }
  INLINE void clear() { zero(sums); }

  INLINE void add_tile(const Job& job, const Iteration& at, u32 use, u32 flags) {
    constexpr int WEIGHTS_STORED = PAIR_BARRIER, GRAD_SCORES_STORED = PAIR_BARRIER + 1,
                  OPERANDS_READ = PAIR_BARRIER + 2;
    const Operands& operands = shared.operands(0);
    auto& passed = shared.weights[first_key_of_warp() / 16];
    Scores s, grad_weights;
    PackedScores weights, grad_scores;
    constexpr int DQ_COLUMNS = DIM - 128 * DK;  // the first 128 are the first warpgroup's
    float dq[DQ_COLUMNS <= 64 ? 32 : 64];

    wgmma_fence();
    if constexpr (DK) {
      start_scores(grad_weights, shared.v, 0, operands.grad_out, use);
      wgmma_wait<0>();
      pin(grad_weights);
      named_sync(WEIGHTS_STORED, 256);
      UNROLL for (int j = 0; j < TILE_ROWS / 8; ++j) {
        float4 four = passed[j][lane_id()];
        s[4 * j] = four.x, s[4 * j + 1] = four.y, s[4 * j + 2] = four.z, s[4 * j + 3] = four.w;
      }
      find_grad_scores(s, grad_weights, weights, grad_scores, params.problem, shared.delta[use % STAGES],
                       shared.grad_scores[0]);
      named_sync(GRAD_SCORES_STORED, 256);
      start_key_gradient(sums, grad_scores, operands.q, use);
    } else {
      start_scores(s, shared.k, 0, operands.q, use);
      TileMask mask = {params, job, at, flags, passed};
      mask.start_reading();
      ScoreBits kept = find_kept(params.problem, job, at);
      mask.finish_reading();
      wgmma_wait<0>();
      pin(s);
      find_weights(s, weights, params, job, at, shared.lse[use % STAGES], mask, kept);
      UNROLL for (int j = 0; j < TILE_ROWS / 8; ++j)
        passed[j][lane_id()] = {s[4 * j], s[4 * j + 1], s[4 * j + 2], s[4 * j + 3]};
      named_arrive(WEIGHTS_STORED, 256);
      start_key_gradient(sums, weights, operands.grad_out, use);
      named_sync(GRAD_SCORES_STORED, 256);
    }
    if constexpr ((DK ? DIM : V_DIM) > 224) wgmma_wait<0>();  // dq needs the registers that fed this product
    if constexpr (DQ_COLUMNS > 0) start_dq(dq, shared, 0, 0, 128 * DK);
    wgmma_wait<0>();
    pin(sums);
    if constexpr (DQ_COLUMNS > 0) pin(dq);
    named_sync(OPERANDS_READ, 256);
    hand_over(shared, use, dq, 128 * DK, job.first_token);
  }

  INLINE void store(const Job& job, u32) {
    auto weights = reinterpret_cast<uint4(*)[8]>(shared.weights[first_key_of_warp() / 16]);
    store_key_gradient<DK>(params, job, sums, DK ? shared.grad_scores[0].chunks[0] + first_key_of_warp() : weights);
  }
};

// The first warpgroup holds a tile's queries in registers, and turns each block of keys into weights.
#pragma once
#include "common/fp8.cuh"
#include "common/softmax.cuh"
#include "mla/row_endings.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

struct ScoreWarps {
  // A step is 16 columns of the queries. ptxas keeps 26 registers from wgmma, which leaves room for 31 of the 36.
  static constexpr int STEPS = DIM / 16, HELD_STEPS = 31, SCORES = BLOCK_KEYS / 2;
  // A row max moves only for a score this far above it, so the output is seldom rescaled. It moves by a
  // whole number, or else so far that nothing before counts.
  static constexpr float SLACK = 4;
  // Past this, folding the row max into one multiply-add would show in the weights.
  static constexpr float HUGE_MAX = 1024;

  const MlaParams& params;
  MlaShared& shared;

  u32 use = 0;
  u32 q[HELD_STEPS][4];
  float s[SCORES], row_max[2], sum[2];  // `sum` is of this thread's keys
  ScoreMod<Config> mods[2];

  INLINE Row row(const MlaTile& tile, int r) const {
    return Row(tile.rows, params.schedule.pack, index_of_row(r, thread_now()));
  }

  // This lane's address for the four matrices of its warp's 16 rows, in step `step`.
  static INLINE u32 matrices(const void* first_panel, u32 octet_bytes, int step, u32 thread) {
    u32 row = thread / 32 * 16 + thread % 16;
    u32 first = shared_address(first_panel) + row / 8 * octet_bytes + in_panel(row, thread / 16 % 2);
    return (first ^ step % 4 * 32) + step / 4 * PANEL_BYTES;
  }

  INLINE u32 queries(int step, u32 thread) const {
    return matrices(shared.stages[use % STAGES], OCTET_BYTES, step, thread);
  }

  // Turns the warp's rows into float16, in place, with the sign of `k_scale`. Gives what each of the thread's two is
  // then short of.
  INLINE void scale_queries(float (&fp8_scale)[2], u32 thread) const {
    QueryScale<ELEMENT> scales[2];
    u32 m[4];
    _Pragma("unroll 12") for (int step = 0; step < STEPS; ++step) {
      load_matrices(m, queries(step, thread));
      UNROLL for (int i = 0; i < 4; ++i)
        scales[i % 2].measure(m[i]);
    }
    float k_scale = k_scale_of(params.problem, 0);
    UNROLL for (int r = 0; r < 2; ++r) {
      scales[r].choose();
      scales[r].up = copysignf(scales[r].up, k_scale), fp8_scale[r] = scales[r].down * fabsf(k_scale);
    }
    NO_UNROLL for (int first = 0; first < STEPS; first += 4) {
      u32 panel[4][4];
      UNROLL for (int step = 0; step < 4; ++step)
        load_matrices(panel[step], queries(first + step, thread));
      UNROLL for (int i = 0; i < 16; ++i)
        panel[i / 4][i % 4] = scales[i % 2].to_float16(panel[i / 4][i % 4]);
      UNROLL for (int step = 0; step < 4; ++step)
        store_matrices(queries(first + step, thread), panel[step]);
    }
    __syncwarp();
  }

  INLINE void take_queries(const MlaTile& tile) {
    shared.landed[use % STAGES].wait(use / STAGES);
    u32 thread = thread_now();
    float fp8_scale[2] = {1, 1};
    if constexpr (FP8) scale_queries(fp8_scale, thread);
    UNROLL for (int r = 0; r < 2; ++r) {
      begin_scores(mods[r], params.problem, tile.rows, tile.sequence, row(tile, r), fp8_scale[r]);
      row_max[r] = LOWEST, sum[r] = 0;
    }
    UNROLL for (int step = HELD_STEPS; step < STEPS; ++step)
      load_matrices(q[step - HELD_STEPS], queries(step, thread));
    uint4* spare = shared.spare_queries[thread / 32 * 2 + thread / 8 % 2][thread / 16 % 2] + thread % 8;
    store_matrices(shared_address(spare), q[0]);
    UNROLL for (int step = 0; step < 4; ++step) {
      store_matrices(matrices(shared.rotary_queries, PANEL_BYTES, step, thread), q[1 + step]);
    }
    UNROLL for (int step = 0; step < HELD_STEPS; ++step)
      load_matrices(q[step], queries(step, thread));
    fence_async_proxy();
    named_sync(SCORE_WARPS_MEET, 128);
    ++use;
  }

  // A bit for each of the thread's scores. It is found before them, while their registers are free.
  INLINE u32 visible_scores(const MlaTile& tile, int first_key) const {
    int first = first_key + lane_column();
    auto scores_before = [&](int key) {
      u32 columns = max(key, first) - first;
      return __funnelshift_lc(~0u, 0, columns / 8 * 4 + min(columns % 8, 2));
    };
    u32 visible = 0;
    NO_UNROLL for (int r = 0; r < 2; ++r) {
      RowMask<Config> mask;
      mask.read<1, 4>(params.problem, tile.rows.seq, tile.sequence, row(tile, r));
      u32 drafted = 0;
      UNROLL for (int i = 0; i < SCORES; i += 4) {
        u32 bits = mask.draft_bits_from(first - tile.sequence.keys.position + column_of(i) / 32 * 32);
        drafted |= (bits >> column_of(i) % 32 & 3) << i;
      }
      visible |= (drafted & scores_before(mask.seen.end) & ~scores_before(mask.seen.first)) << 2 * r;
    }
    __syncwarp();
    return visible;
  }

  // The use before is handed over only as these products end, so that its own fall under this block's softmax. But if
  // this block is late, the stage is better freed at once.
  INLINE void multiply() {
    auto k = SharedMatrix(shared.stages, PANEL_BYTES, OCTET_BYTES) + use % STAGES * sizeof(Stage);
    SharedMatrix rotary(shared.rotary_queries, PANEL_BYTES, PANEL_BYTES);
    Barrier &landed = shared.landed[use % STAGES], &scored = shared.scored[(use - 1) % STAGES];
    bool holds_back = Config::HANDOVER >= 0 && __all_sync(ALL_LANES, landed.has_completed(use / STAGES));
    if (!holds_back) {
      fence_async_proxy();
      __syncwarp();
      scored.arrive_once();
      landed.wait(use / STAGES);
    }
    fence_async_proxy();
    __syncwarp();
    wgmma_fence();
    auto keys = [&](int step) { return k + (step / 4 * PANEL_BYTES + step % 4 * 32); };
    wgmma<OPERAND, 0>(s, SharedMatrix(shared.spare_queries, 128, 256, false), keys(HELD_STEPS), 0);
    UNROLL for (int i = 0; i < 4; ++i)
      wgmma<OPERAND, 0>(s, rotary + i * 32, keys(V_DIM / 16 + i), 1);
    UNROLL for (int i = 0; i < HELD_STEPS; ++i) {
      if (i == Config::HANDOVER) scored.arrive_once(holds_back);
      wgmma<OPERAND, 0>(s, q[i], keys(i), 1);
    }
    wgmma_commit();
    wgmma_wait<0>();
    pin(s);
  }

  // A score is (s + offset) * scale.
  INLINE void move_row_max(const float (&offset)[2], const float (&scale)[2]) {
    float highest[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float chains[2] = {s[2 * r], s[2 * r + 1]};
      UNROLL for (int i = 4; i < SCORES; ++i)
        if (row_of(i) == r) chains[i % 2] = fmaxf(chains[i % 2], s[i]);
      highest[r] = (fmaxf(chains[0], chains[1]) + offset[r]) * scale[r];
    }
    PowerOfTwo rescales[2] = {{127}, {127}};
    if (__any_sync(ALL_LANES, highest[0] - row_max[0] > SLACK | highest[1] - row_max[1] > SLACK)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        float of_row = max_over_lanes<1, 4>(highest[r]);
        int rise = of_row - row_max[r] > SLACK ? min(__float2int_ru(of_row - row_max[r]), 127) : 0;
        rescales[r].exponent -= rise;
        row_max[r] = rise == 127 ? of_row : row_max[r] + rise, sum[r] *= rescales[r].value();
      }
    }
    UNROLL for (int r = 0; r < 2; ++r)
      shared.rescales[use % STAGES][index_of_row(r)] = rescales[r];
  }

  INLINE void write_weights(const float (&offset)[2], float (&scale)[2]) {
    float shift[2];
    UNROLL for (int r = 0; r < 2; ++r)
      shift[r] = fmaf(offset[r], scale[r], Config::WEIGHT_SHIFT - row_max[r]);
    if (__any_sync(ALL_LANES, fmaxf(fabsf(row_max[0]), fabsf(row_max[1])) > HUGE_MAX)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        if (fabsf(row_max[r]) <= HUGE_MAX) continue;
        UNROLL for (int i = 0; i < SCORES; ++i)
          if (row_of(i) == r) s[i] = (s[i] + offset[r]) * scale[r] - row_max[r];
        scale[r] = 1, shift[r] = Config::WEIGHT_SHIFT;
      }
      __syncwarp();
    }
    named_sync(SCORE_WARPS_MEET, 128);  // no warp still reads the panel that the weights go to
    const char* panel = shared.stages[use % STAGES][0] + ROTARY_PANEL * PANEL_BYTES;
    UNROLL for (int step = 0; step < BLOCK_KEYS / 16; ++step) {
      u32 weights[4];
      UNROLL for (int m = 0; m < 4; ++m) {
        auto weight = [&](int c) { return exp2_fast(fmaf(s[8 * step + 2 * m + c], scale[m % 2], shift[m % 2])); };
        float low = weight(0), high = weight(1);
        weights[m] = pack_pair<OPERAND>(low, high), sum[m % 2] += low + high;
      }
      store_matrices(matrices(panel, OCTET_BYTES, step, threadIdx.x), weights);
    }
  }

  INLINE void take_block(const MlaTile& tile, int first_key, bool edge) {
    const ScoreModLayout& layout = params.problem.layout.score_mod;
    u32 visible = edge ? visible_scores(tile, first_key) : 0;
    multiply();
    float offset[2], scale[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      offset[r] = mods[r].offset(first_key + lane_column()), scale[r] = mods[r].pending_scale(layout);
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      s[i] = mods[row_of(i)].folded(layout, s[i], first_key + lane_column(), column_of(i));
    }
    if (edge) {
      UNROLL for (int i = 0; i < SCORES; ++i)
        s[i] = visible >> i & 1 ? s[i] : MINUS_INFINITY;
    }
    move_row_max(offset, scale);
    write_weights(offset, scale);
    ++use;
  }

  INLINE void end_tile(const MlaTile& tile) {
    fence_async_proxy();
    __syncwarp();
    shared.scored[(use - 1) % STAGES].arrive_once();
    UNROLL for (float& x : sum)
      x = sum_over_lanes<1, 4>(x);
    if (u32 thread = thread_now(), r = thread % 4; r < 2) {
      int index = index_of_row(r, thread);
      shared.endings()[index] = end_row(params, tile, index, r ? row_max[1] : row_max[0], r ? sum[1] : sum[0]);
    }
    __syncwarp();
    named_arrive(ENDINGS_READY, THREADS);
  }

  INLINE void pass_over_wrong_guess() {
    NO_UNROLL for (u32 first_use = uniform(shared.first_use); use < first_use; ++use) {
      shared.landed[use].wait(0);
      fence_async_proxy();
      __syncwarp();
      shared.scored[use].arrive_once();
    }
  }

  INLINE void run(int warp) {
    NO_UNROLL for (u32 number = 0;; ++number) {
      if (warp == 0) shared.push_tiles_up_to(params, number + TILES_AHEAD);  // in the queries' registers
      const MlaTile& tile = shared.wait_for_tile(number);
      int blocks = uniform(tile.blocks), first_key = uniform(tile.first_key), key_step = uniform(tile.key_step);
      if (number) named_sync(ENDINGS_TAKEN, THREADS);
      else pass_over_wrong_guess();
      if (!blocks) return;
      Range clear = {uniform(tile.clear.first), uniform(tile.clear.end)};
      take_queries(tile);
      NO_UNROLL for (; blocks; --blocks, first_key += key_step)
        take_block(tile, first_key, first_key < clear.first || first_key + BLOCK_KEYS > clear.end);

      end_tile(tile);
    }
  }
};

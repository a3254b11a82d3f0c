// The end of a split: a team's warps add up their results, and write them to the output or as a partial result.
#pragma once
#include "decode/attend.cuh"
#include "decode/cluster.cuh"

// Between warps, a row travels as quads: columns l / 4 and l / 4 + 8 of two runs of 16, as lane l holds them.
constexpr int ROW_QUADS = ceil_div(V_DIM, 32) * 8;
static_assert(sizeof(KeyValueBlock) >= 8 * ROW_QUADS * sizeof(float4), "a spent block must hold 8 rows of output");

INLINE float4& quad_of(KeyValueBlock* block, u32 row, u32 quad) {
  return reinterpret_cast<float4*>(block)[row * ROW_QUADS + (quad ^ (row & 6))];
}

INLINE void team_sync() { named_sync(1 + threadIdx.x / TEAM_THREADS, TEAM_THREADS); }

// `spent` and `maxima_and_sums` are those of the team's first warp; the next warp's block lies STAGES further on.
INLINE void store_row(const DecodeParams& params, const Team& team, const Split& split, const Row& row,
                      KeyValueBlock* spent, float2 (*maxima_and_sums)[8], float v_scale) {
  const Problem& p = params.problem;
  float weights[TEAM_WARPS], row_max = LOWEST, sum = 0, factor = v_scale;
  UNROLL for (int member = 0; member < TEAM_WARPS; ++member)
    row_max = fmaxf(row_max, maxima_and_sums[member][row.index % 8].x);
  UNROLL for (int member = 0; member < TEAM_WARPS; ++member) {
    float2 part = maxima_and_sums[member][row.index % 8];
    weights[member] = exp2_fast(part.x - row_max), sum = fmaf(part.y, weights[member], sum);
  }
  auto& partial =
      CLUSTERED ? row_in_cluster(params.schedule, team, row.index) : partial_row<Config>(p, split.row + row.index);
  u16* out = p.tensors.out + p.layout.out(split.rows.seq, row.token, row.head);
  bool whole = !split.row;
  if (whole) {
    constexpr float UNSHIFT = power_of_two(-WEIGHT_SHIFT);
    RowResult result = finish_row(row_max, sum, UNSHIFT, sink_of(p, row.head));
    factor *= result.factor;
    if (lane_id() == 0 && p.tensors.lse) p.tensors.lse[p.layout.lse(split.rows.seq, row.token, row.head)] = result.lse;
  } else if (lane_id() == 0) {
    partial.row_max = row_max, partial.sum = sum;
  }

  UNROLL for (int first = 0; first < ROW_QUADS; first += 32) {
    u32 quad = first + lane_id();
    if (quad >= ROW_QUADS) break;
    float total[4] = {};
    UNROLL for (int member = 0; member < TEAM_WARPS; ++member) {
      float4 part = quad_of(spent + member * STAGES, row.index % 8, quad);
      float values[4] = {part.x, part.y, part.z, part.w};
      UNROLL for (int i = 0; i < 4; ++i)
        total[i] = fmaf(values[i], weights[member], total[i]);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      u32 column = quad / 8 * 32 + i / 2 * 16 + Values::column_of_row(quad % 8 + i % 2 * 8);
      if (V_DIM % 32 && column >= V_DIM) break;
      if (whole) out[column] = pack_pair<ELEMENT>(total[i] * factor, 0);
      else partial.weighted_values[column] = total[i] * factor;
    }
  }
}

// `spent` is the block that this warp has just used.
INLINE void store_split(const DecodeParams& params, const Team& team, const Split& split, const Attention& attention,
                        KeyValueBlock* spent) {
  __shared__ float2 maxima_and_sums[MOST_THREADS / 32][8];
  int warp = threadIdx.x / 32, rows = split.rows.tokens * params.schedule.pack.value;
  UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
    if (8 * octet >= rows) break;
    UNROLL for (int r = 0; r < 2; ++r) {
      UNROLL for (int i = 0; i < V_DIM / 16; i += 2) {
        const float (&low)[4] = attention.o[octet][i], (&high)[4] = attention.o[octet][min(i + 1, V_DIM / 16 - 1)];
        quad_of(spent, row_of_lane(0, r), 4 * i + lane_id() / 4) = {low[r], low[r + 2], high[r], high[r + 2]};
      }
      float sum = sum_over_lanes<4, 32>(attention.sum[octet][r]);
      if (lane_id() < 4) maxima_and_sums[warp][row_of_lane(0, r)] = {attention.row_max[octet][r], sum};
    }
    team_sync();
    NO_UNROLL for (int index = 8 * octet + team.member; index < min(8 * octet + 8, rows); index += TEAM_WARPS)
      if (Row row(split.rows, params.schedule.pack, index); row.exists)
        store_row(params, team, split, row, spent - team.member * STAGES, maxima_and_sums + warp - team.member,
                  attention.v_scale);
    team_sync();
  }
}

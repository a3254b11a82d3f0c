// What a finished tile needs for each row, and not for each column. The score warps would be idle during the last
// product, so they work it out.
#pragma once
#include "common/softmax.cuh"
#include "mla/partials.cuh"
#include "mla/shared.cuh"

// Also writes the row's lse, or with batch_invariant the totals of its partial result.
INLINE RowEnding end_row(const MlaParams& params, const MlaTile& tile, int index, float row_max, float sum) {
  constexpr float UNSHIFT = power_of_two(-Config::WEIGHT_SHIFT);
  const Problem& p = params.problem;
  RowEnding ending = {.row_max = row_max, .sum = sum, .later = 1};
  Row row(tile.rows, params.schedule.pack, index);
  if (!row.exists) return ending;

  if (Config::INVARIANT && tile.earlier_row) {  // with the combine kernel's arithmetic, bit for bit
    const auto& earlier = partial_row<Config>(p, tile.earlier_row + index);
    Rescale rescale(earlier.row_max, row_max);
    row_max = rescale.row_max, sum = rescale.add(earlier.sum, sum);
    ending.earlier = rescale.earlier, ending.later = rescale.later;
  }
  if (!tile.partial_row) {
    auto [factor, lse] = finish_row(row_max, sum, UNSHIFT, sink_of(p, row.head));
    if (p.tensors.lse) p.tensors.lse[p.layout.lse(tile.rows.seq, row.token, row.head)] = lse;
    ending.to = p.tensors.out + p.layout.out(tile.rows.seq, row.token, row.head), ending.factor = factor;
  } else if constexpr (Config::INVARIANT) {
    auto& partial = partial_row<Config>(p, tile.partial_row + index);
    partial.row_max = row_max, partial.sum = sum;
  } else {
    ending.to = narrow_row(p, tile.partial_row + index).weighted_values;
  }
  return ending;
}

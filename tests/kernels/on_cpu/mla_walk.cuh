// The MLA kernel's own division of work, with one CTA run after another. It takes the place of mla.cu.
#include <vector>

#include "mla/fixed_parts.cuh"

using Report = void (*)(int cta, const int* fields);

extern "C" void walk(const Problem& p, const MlaSchedule& schedule, int, int ctas, Report report) {
  const Range& sequences = schedule.stream_k.sequences;
  std::vector<i64> starts = {0};
  Tallest tallest;
  for (int seq = sequences.first; seq < sequences.end; ++seq) {
    MlaWork work = read_work(p, schedule, seq);
    starts.push_back(starts.back() + work.total()), tallest.add(work, is_padding(p, seq));
  }
  bool fixed = takes_fixed_parts(schedule, starts.back(), tallest);
  i64 size = range_size(schedule, starts.back(), tallest);
  auto walk_of_range = [&](int cta) {
    i64 begin = schedule.gang.divide(cta) * size;
    if (begin >= starts.back()) return MlaRangeWalk{};
    int holder = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    int first = holder - holder % schedule.stream_k.run_length, seq = sequences.first + first;
    return MlaRangeWalk{size, starts[first] - begin, cta, seq, read_work(p, schedule, seq)};
  };

  for (int cta = 0; cta < ctas; ++cta) {
    jobs(p)[cta] = {};
    MlaTile tile;
    auto report_tile = [&] {
      const auto& [seq, token, head, tokens, heads] = tile.rows;
      int end = min(tile.first_key + (tile.blocks - 1) * tile.key_step + BLOCK_KEYS, tile.sequence.keys.live.end);
      int fields[] = {seq, token, head, tokens, heads, tile.blocks, tile.first_key, end, tile.partial_row, tile.earlier_row, tile.key_step};
      report(cta, fields);
    };
    if (!fixed) {
      for (MlaRangeWalk walk = walk_of_range(cta); walk.next(p, schedule, tile);) report_tile();
    } else if (FixedPart(schedule, cta).find_tile(p, schedule, tile)) {
      report_tile();
    }
  }
}

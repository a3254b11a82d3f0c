// The MLA kernel's own stream-K code, with one CTA run after another. It takes the place of mla.cu.
#include <vector>

#include "mla/schedule.cuh"

using Report = void (*)(int cta, const int* fields);

extern "C" void walk(const Problem& p, const MlaSchedule& schedule, int, int ctas, Report report) {
  const Range& sequences = schedule.stream_k.sequences;
  std::vector<i64> starts = {0};
  for (int seq = sequences.first; seq < sequences.end; ++seq)
    starts.push_back(starts.back() + read_work(p, schedule, seq).total());
  i64 size = range_size(schedule, starts.back(), read_work(p, schedule, 0).unit_cost);

  for (int cta = 0; cta < ctas; ++cta) {
    jobs(p)[cta].splits = 0;
    i64 begin = schedule.gang.divide(cta) * size;
    if (begin >= starts.back()) continue;
    int holder = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    int first = holder - holder % schedule.stream_k.run_length;
    MlaRangeWalk walk = {size, starts[first] - begin, cta, sequences.first + first - 1};
    for (MlaTile tile; walk.next(p, schedule, tile);) {
      const auto& [seq, token, head, tokens, heads] = tile.rows;
      int end = min(tile.first_key + tile.blocks * BLOCK_KEYS, tile.sequence.keys.live.end);
      int fields[] = {seq,         token,          head, tokens,           heads,
                      tile.blocks, tile.first_key, end,  tile.partial_row, tile.earlier_row};
      report(cta, fields);
    }
  }
}

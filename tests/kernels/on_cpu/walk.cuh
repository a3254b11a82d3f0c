// The prefill kernel's own division of work, with one CTA run after another. It takes the place of scheduler.cuh.
#include <vector>

#include "prefill/split_tiles.cuh"

using Report = void (*)(int cta, const int* fields);

struct ReportingQueue {
  int cta;
  Report report;
  Tile tile;

  Tile& next() { return tile; }
  void push() {
    const auto& [seq, token, head, tokens, heads] = tile.rows;
    int end = tile.first_key + BLOCK_KEYS, first = end - tile.blocks * BLOCK_KEYS;
    int fields[] = {seq,
                    token,
                    head,
                    tokens,
                    heads,
                    tile.blocks,
                    first,
                    min(end, tile.sequence.keys.live.end),
                    tile.partial_row,
                    tile.earlier_row};
    report(cta, fields);
  }
};

extern "C" void walk(const Problem& p, const PrefillSchedule& schedule, int choice, int ctas, Report report) {
  const Gangs& gangs = schedule.gangs[choice];
  const Range& sequences = gangs.stream_k.sequences;
  std::vector<i64> starts = {0};
  CostSpread spread;
  for (int seq = sequences.first; seq < sequences.end; ++seq) {
    PrefillWork work = read_work(p, schedule, gangs.bits, seq);
    starts.push_back(starts.back() + work.total), spread.add_units_of(work);
  }
  i64 size = range_size(schedule, gangs, starts.back(), spread);

  for (int block = 0; block < ctas; ++block) jobs(p)[gangs.place_of(block)].splits = 0;
  for (int cta = 0; cta < ctas; ++cta) {
    ReportingQueue queue{cta, report};
    i64 begin = (cta >> gangs.bits) * size;
    if (begin < starts.back()) {
      int holder = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
      int first = holder - holder % gangs.stream_k.run_length, seq = sequences.first + first;
      RangeCursor at = {read_work(p, schedule, gangs.bits, seq), size, starts[first] - begin, 0, choice, cta, seq};
      RangeWalk<ReportingQueue>{p, schedule, at, queue}.run();
    }
  }
}

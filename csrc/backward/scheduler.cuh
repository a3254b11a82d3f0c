// The scheduler warp: it draws tickets from a counter, turns each into a job, and loads the job's keys and values.
//
// A chain is the jobs of one sequence, KV head and split. Each waits, tile by tile, for the block before it to add to
// dq. Along a chain tickets rise, so a job waits only for jobs that running CTAs hold, and no wait can deadlock.
#pragma once
#include "backward/visits.cuh"

// Packed keys outside every sequence belong to the two sequences of padding, whose jobs store zeros.
INLINE Range stored_keys(const Problem& p, int seq) {
  Range keys = load_key_offsets(p, clamp(seq, 0, p.layout.batch - 1)).clamped(p.layout.capacity);
  return seq < 0 ? Range{0, keys.first} : seq == p.layout.batch ? Range{keys.end, p.layout.capacity} : keys;
}

// A sequence's blocks are cut into bands, counted from its end. Tickets go level by level from the highest, and a level
// has at most one band of each sequence. Levels rise with the length of their jobs, so that the longest start first.
struct Scheduler {
  const BackwardParams& params;
  BackwardShared& shared;
  int level, first_seq, first_ticket = 0;  // of the 32 sequences in which the search goes on

  INLINE int blocks_of(int seq) const {
    return seq < params.layout.sequences.end ? ceil_div<u32>(stored_keys(params.problem, seq).size(), BLOCK_KEYS) : 0;
  }
  INLINE int bands_of(int blocks) const { return params.layout.band.divide(blocks + params.layout.band.value - 1); }
  // Under a causal mask every sequence ends in short jobs. Otherwise a long sequence has only long ones.
  INLINE int lowest_level(int blocks) const { return params.layout.causal ? 0 : bands_of(blocks) - 1; }
  INLINE Range blocks_in_level(int blocks) const {
    int band = params.layout.band.value, later_bands = level - lowest_level(blocks);
    int end = later_bands < 0 ? 0 : max(blocks - later_bands * band, 0);
    return {max(end - band, 0), end};
  }
  INLINE int chains() const { return params.problem.layout.kv_heads * params.layout.splits; }

  INLINE void begin() {
    int most = 0;
    first_seq = params.layout.sequences.first;
    NO_UNROLL for (int seq = first_seq + lane_id(); seq < params.layout.sequences.end; seq += 32)
      most = max(most, blocks_of(seq));
    most = __reduce_max_sync(ALL_LANES, most), level = lowest_level(most) + bands_of(most) - 1;
  }

  // Roughly, of a job among these blocks.
  INLINE u32 iterations_of(int seq, Range blocks) const {
    const BackwardLayout& layout = params.layout;
    u32 queries = queries_of(params.problem, seq).size();
    if (layout.causal) queries = min(queries, (level * layout.band.value + blocks.size() / 2 + 1) * BLOCK_KEYS);
    return ceil_div<u32>(queries, TILE_ROWS) * layout.group_size.value / layout.splits + 1;
  }

  // A block should start just after the one before it, to find its tiles in L2 and yet not wait. Short jobs are drawn
  // in quick succession, so several chains take turns. If a sequence has too few, neighbours pool theirs.
  // Each lane has the `blocks` of one sequence, whose tickets begin at `first`. Lane `owner`'s hold the ticket.
  INLINE void place(Job& job, int ticket, int owner, Range blocks, int first) const {
    const BackwardLayout& layout = params.layout;
    auto of_lane = [](int x, int lane) { return __shfl_sync(ALL_LANES, x, lane); };
    u32 iterations = blocks.size() ? iterations_of(first_seq + lane_id(), blocks) : 0;
    int pool = max(layout.pool_spacing / __reduce_max_sync(ALL_LANES, iterations) / chains(), 1);
    int first_lane = owner / pool * pool;
    u32 index = ticket - of_lane(first, first_lane), chain, nth = 0;
    if (pool == 1) {
      u32 count = of_lane(blocks.size(), owner), wanted = max(layout.spacing / of_lane(iterations, owner), 1);
      u32 width = ceil_div<u32>(chains(), max((chains() + wanted / 2) / wanted, 1));  // leaves no small remainder
      u32 first_chain = index / (width * count) * width;
      index -= first_chain * count, width = min(width, chains() - first_chain);
      chain = first_chain + index % width, nth = index / width;
    } else {
      chain = index % chains(), index /= chains();
      NO_UNROLL for (;; ++nth) {
        u32 members = __ballot_sync(ALL_LANES, u32(lane_id() - first_lane) < pool && nth < blocks.size());
        owner = __ffs(__ballot_sync(ALL_LANES, __popc(members << (31 - lane_id())) > index)) - 1;
        if (owner >= 0) break;
        index -= __popc(members);
      }
    }
    int block = of_lane(blocks.first, owner) + nth;
    if (lane_id()) return;
    job.seq = first_seq + owner, job.block = block;
    job.kv_head = chain / layout.splits, job.split = chain % layout.splits;
    describe(job);
  }

  INLINE void describe(Job& job) const {
    const Problem& p = params.problem;
    Range stored = stored_keys(p, job.seq);
    int batch_entry = p.tensors.cu_seqlens_q ? 0 : job.seq;
    job.first_key = stored.first, job.k_len = stored.size();
    Sequence sequence = read_sequence(p, job.seq);
    job.first_token = batch_entry * p.layout.max_q_len + sequence.queries.first, job.q_len = sequence.queries.size();
    Range sighted = job.sighted = queries_seeing(sequence, sequence.keys.live), &live = sequence.keys.live;
    live = {sequence.keys.seen_by(sighted.first).first,
            sighted.size() ? sequence.keys.seen_by(sighted.end - 1).end : 0};
    job.keys = sequence.keys;
    if constexpr (Config::DROPOUT) job.dropout.begin_sequence(p, job.seq);

    int key = job.block * BLOCK_KEYS;
    Range queries = queries_seeing(sequence, {max(key, live.first), min(key + BLOCK_KEYS, live.end)});
    int end = iterations_below(params.layout, job, ceil_div(queries.end, TILE_ROWS));
    job.first_iteration = (end - 1) * params.layout.splits + job.split;
    job.iterations = end - iterations_below(params.layout, job, queries.first / TILE_ROWS);
  }

  // Lane 0 writes the job. A CTA's tickets only rise, so each search starts where the last one ended.
  INLINE void find(Job& job, int ticket) {
    NO_UNROLL while (level >= 0) {
      Range blocks = blocks_in_level(blocks_of(first_seq + lane_id()));
      int end = first_ticket + sum_up_to_lane(blocks.size() * chains());
      if (u32 beyond = __ballot_sync(ALL_LANES, ticket < end)) {
        place(job, ticket, __ffs(beyond) - 1, blocks, end - blocks.size() * chains());
        return;
      }
      first_ticket = __shfl_sync(ALL_LANES, end, 31), first_seq += 32;
      if (first_seq >= params.layout.sequences.end) first_seq = params.layout.sequences.first, --level;
    }
    if (lane_id() == 0) job.iterations = -1;
  }

  INLINE void load_keys(const Job& job, u32 use) const {
    int key = job.first_key + job.block * BLOCK_KEYS, page = params.problem.tensors.cu_seqlens_k ? 0 : job.seq;
    int head = job.kv_head;
    if (use) {  // the buffers come free only at the last moment
      shared.k.prefetch_to_l2(params.k, key, head, page), shared.v.prefetch_to_l2(params.v, key, head, page);
    }
    Barrier& landed = shared.key_ring.wait_until_free(use);
    landed.arrive_expecting(sizeof(shared.k) + sizeof(shared.v));
    shared.k.load(params.k, landed, true, key, head, page), shared.v.load(params.v, landed, true, key, head, page);
  }

  INLINE int draw_ticket() const { return lane_id() == 0 ? atomicAdd(params.tensors.counters, 1) : 0; }

  INLINE void run() {
    int ticket = draw_ticket();
    begin();
    NO_UNROLL for (u32 number = 0, loads = 0;; ++number) {
      Job& job = shared.jobs[number % QUEUE_JOBS];
      Barrier& ready = shared.job_ring.wait_until_free(number);
      find(job, uniform(ticket));
      if constexpr (SPARSE) __syncwarp(), Visits{params, job}.count(job);
      if (lane_id() == 0) {
        job.key_use = loads, ready.arrive();
        if (job.iterations > 0) load_keys(job, loads++);
      }
      __syncwarp();
      if (level < 0) return;
      shared.job_wanted.wait(number);  // a ticket drawn early would hold up the rest of its chain
      ticket = draw_ticket();
    }
  }
};

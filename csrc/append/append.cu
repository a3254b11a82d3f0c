// `append`: rotates q and k, stores k and v, and counts the new lengths.
// attn_ops/_backends/cuda/kernels/append.py mirrors the structs.
#include "append/rotary.cuh"

// The rotated q is written as a cache of one token to a page.
struct AppendTensors {
  WriteTensors q, k, v;
  RotaryTensors rotary;
  const char *slots, *positions, *seq_lens, *cu_seqlens, *block_table;
  void* new_lens;
};

struct AppendParams {
  AppendTensors tensors;
  WriteLayout q, k, v;
  RotaryLayout rotary;
  IndexLayout slots, positions, seq_lens, cu_seqlens, table_entries;
  i64 table_row_bytes, pages, page_size, capacity;
  Divisor heads, kv_heads, tokens_each;  // tokens_each is all of them, if they are packed or have slots
  int tokens, batch, kv_ctas, lane_bits;
};

// With slots, each token is a sequence of its own.
struct Token {
  int seq;
  i64 index;  // among its sequence's new tokens
  bool real;  // a packed token may lie outside every sequence
};

INLINE Token find_token(const AppendParams& p, int token) {
  if (p.tensors.slots) return {token, 0, true};
  if (!p.tensors.cu_seqlens) {
    int seq = p.tokens_each.divide(token);
    return {seq, token - seq * p.tokens_each.value, true};
  }
  int low = -1, high = p.batch + 1;  // the last offset that is at most `token` is that of `low`
  i64 start = 0;
  while (high - low > 1) {
    int middle = low + (high - low) / 2;
    i64 offset = p.cu_seqlens.load(p.tensors.cu_seqlens, middle).value();
    if (offset <= token) low = middle, start = offset;
    else high = middle;
  }
  bool real = u32(low) < u32(p.batch);
  return {real ? low : 0, token - start, real};
}

// A token's position for the rotation, and what says where it goes.
struct Standing {
  Token token;
  i64 position, slot;
  u64 key;  // its number in its sequence
};

template <bool STORES> INLINE Standing read_standing(const AppendParams& p, int number) {
  Token token = find_token(p, number);
  if (!token.real) return {token};
  Index given = p.positions.load(p.tensors.positions, token.seq),
        length = p.seq_lens.load(p.tensors.seq_lens, token.seq);
  i64 slot = STORES ? p.slots.load(p.tensors.slots, token.seq).value() : 0;
  u64 key = length.value() + u64(token.index);
  return {token, i64(p.tensors.positions ? given.value() + u64(token.index) : key), slot, key};
}

// A token is stored only if the page is one of the cache's.
struct Destination {
  i64 page, in_page;
};

INLINE Destination find_destination(const AppendParams& p, const Standing& standing) {
  const auto& [token, position, slot, key] = standing;
  if (p.tensors.slots) return {slot < 0 ? -1 : slot / p.page_size, slot % p.page_size};
  if (!token.real || key >= p.capacity) return {-1};
  if (!p.tensors.block_table) return {token.seq, i64(key)};
  int entry = u32(key) / u32(p.page_size);
  Index page = p.table_entries.load(p.tensors.block_table + token.seq * p.table_row_bytes, entry);
  return {page.value(), i64(key) - entry * p.page_size};
}

template <bool IS_KEY> INLINE void rotate_row(const AppendParams& p, int cta) {
  const Divisor& heads = IS_KEY ? p.kv_heads : p.heads;
  int row = thread_row(cta, p.lane_bits), column = thread_column(p.lane_bits);
  int token = heads.divide(row), head = row - token * heads.value;
  int seq = p.tokens_each.divide(token), index = token - seq * p.tokens_each.value;
  Columns<Config::K_ALIGNED, IS_KEY ? STORED : ELEMENT> rotated{IS_KEY ? p.tensors.k : p.tensors.q, IS_KEY ? p.k : p.q,
                                                                column};
  Columns<Config::V_ALIGNED> values{p.tensors.v, p.v, column};
  Rotation<Config::K_ALIGNED, Config::INTERLEAVED> rotation{p.tensors.rotary, p.rotary, column};
  pdl_wait();
  if (token >= p.tokens) return;

  rotated.read(seq, index, head);
  if (IS_KEY) values.read(seq, index, head);
  rotation.read_partners(rotated);
  Standing standing = read_standing<IS_KEY>(p, token);
  rotation.read_angles(standing.position);  // on their way while the table is read
  Destination to = IS_KEY ? find_destination(p, standing) : Destination{};
  rotation.apply(rotated.words);
  if (!IS_KEY) return rotated.write(token, 0, head);
  if (u64(to.page) < p.pages) rotated.write(to.page, to.in_page, head), values.write(to.page, to.in_page, head);
}

INLINE void count_lengths(const AppendParams& p, int seq) {
  pdl_wait();
  if (seq >= p.batch || blockIdx.y) return;
  auto offset = [&](int i) { return u64(p.cu_seqlens.load(p.tensors.cu_seqlens, i).value()); };
  u64 added = p.tensors.cu_seqlens ? offset(seq + 1) - offset(seq) : p.tokens_each.value;
  i64 length = p.seq_lens.load(p.tensors.seq_lens, seq).value() + added;
  if (p.seq_lens.wide) static_cast<i64*>(p.tensors.new_lens)[seq] = length;
  else static_cast<int*>(p.tensors.new_lens)[seq] = length;
}

// Along x, the CTAs take the sequences' lengths, then the rows of k and v, then those of q.
extern "C" __global__ void __launch_bounds__(Config::THREADS)
    attn_ops_append(const __grid_constant__ AppendParams params) {
  pdl_launch_dependents();
  int cta = blockIdx.x - ceil_div<int>(params.batch, Config::THREADS);
  if (cta < 0) count_lengths(params, blockIdx.x * Config::THREADS + threadIdx.x);
  else if (cta < params.kv_ctas) rotate_row<true>(params, cta);
  else rotate_row<false>(params, cta - params.kv_ctas);
}

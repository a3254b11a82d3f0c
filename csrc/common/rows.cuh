// GQA packing: a tile's rows are tokens times heads of one GQA group, so that they all read the same keys.
#pragma once
#include "common/sequence.cuh"

// With `pack` heads to a token, row r is token `r / pack` and head `r % pack`, counted from the first of each.
struct TileRows {
  int seq, token, head;
  int tokens, heads;  // how many of each exist; the tile's other rows are padding
};

struct Row {
  int index, token, head;  // token and head count from the start of q
  bool exists;

  INLINE Row(const TileRows& rows, const Divisor& pack, int index) : index(index) {
    token = pack.divide(index), head = index - token * pack.value;
    exists = token < rows.tokens && head < rows.heads;
    token += rows.token, head += rows.head;
  }
};

// Rows and sequences that are padding borrow the parameters of real ones.
template <class Config> INLINE void begin_scores(ScoreMod<Config>& mod, const Problem& p, const TileRows& rows,
                                                 const Sequence& sequence, const Row& row, float fp8_scale) {
  int seq = clamp(rows.seq, 0, p.layout.batch - 1), head = row.exists ? row.head : rows.head;
  int position = sequence.keys.position + row.token - sequence.queries.first;
  mod.begin_row(p.tensors.score_mod, p.layout.score_mod, seq, head, position, fp8_scale);
}

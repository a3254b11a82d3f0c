// The MLA kernel's config and parameters, as attn_ops/_backends/cuda/kernels/mla.py sets them.
#pragma once
#include "common/stream_k.cuh"

constexpr Dtype ELEMENT = Config::ELEMENT, STORED = Config::STORED;  // of q and out, and of the cache
constexpr bool FP8 = Config::FP8;
constexpr Dtype OPERAND = FP8 ? Dtype::float16 : ELEMENT;  // what the matrix instructions multiply

constexpr int DIM = 576, V_DIM = Config::V_DIM, TILE_ROWS = 64, BLOCK_KEYS = 64, THREADS = 384;

// The line is counted in keys.
struct MlaCosts {
  int tile;       // of opening and storing one
  int margin;     // a shorter split would save less than it costs
  int alignment;  // how much longer a range may be, if no tile is then split
  int slack;      // and how much longer a fixed part may be, if tiles are split anyway
  int unsplit;    // the longest sequence that one fixed part takes whole
};

struct MlaSchedule {
  StreamK stream_k;      // a range to a gang
  Divisor pack;          // heads in one tile
  Divisor tile_tokens;   // the rows that a tile uses / pack
  Divisor head_tiles;    // tiles across the heads
  Divisor gang;          // CTAs that take adjacent tiles over the same stretch of the line, and so share keys in L2
  Divisor units, parts;  // with fixed parts, of each sequence and of each unit
  int may_fix;           // whether there are enough gangs for that
  int must_fix;          // whether it is best at any lengths
  MlaCosts costs;
  int likely_q_len;  // of every sequence; 0 to guess no queries
  int eager_parts;   // a unit's later parts are often empty, so they wait for the length before they load queries
  int page_octets;   // the page stride in runs of 8 keys, if TMA
  // What is read once leaves L2 first. Results, tables and the kernel's own code then stay there.
  int keys_once;     // only this gang wants them, and at once
  int queries_once;  // no CTA wants them much later than another
  int guess_once;    // it is seldom wrong, or else soon wanted
};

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
  int alignment;  // how much longer a range may be, if fewer tiles are then split
  int min_range;
};

struct MlaSchedule {
  StreamK stream_k;     // a range to a gang
  Divisor pack;         // heads in one tile
  Divisor tile_tokens;  // TILE_ROWS / pack
  Divisor head_tiles;   // tiles across the heads
  Divisor gang;         // CTAs that take adjacent tiles over the same stretch of the line, and so share keys in L2
  MlaCosts costs;
  int page_octets;  // the page stride in runs of 8 keys, if TMA
  int read_once;    // keys leave L2 first, as no other load will want them
};

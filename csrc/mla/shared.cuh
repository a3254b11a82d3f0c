// The MLA kernel's shared memory: a ring of stages, through which each tile's queries pass and then its blocks of keys,
// and the queue of tiles. One such passage is a use, and use number n is of stage n % STAGES.
#pragma once
#include "mla/fixed_parts.cuh"
#include "ptx/copy.cuh"

struct MlaParams {
  TensorMap k;
  Problem problem;
  MlaSchedule schedule;
};

// 64 rows of 576. Each run of 8 rows, an octet, is nine panels of 64 columns under the 128-byte swizzle. The values are
// the first eight panels. Once a block's scores are known, its weights take the place of the last.
constexpr u32 PANELS = DIM / 64, ROTARY_PANEL = PANELS - 1, PANEL_BYTES = 1024, OCTET_BYTES = PANELS * PANEL_BYTES;
constexpr u32 STAGES = 3, OUTPUT_WARPS = 8;
using Stage = char[OUTPUT_WARPS][OCTET_BYTES];

// Where a 16-byte chunk lies in a panel.
INLINE u32 in_panel(u32 row, u32 chunk) { return row % 8 * 128 + (chunk ^ row % 8) * 16; }

// The first uses are a guess at the first tile's queries and first block. If it is wrong, they are passed over.
constexpr u32 GUESSED_USES = 2;

// The producers look four uses ahead, and a tile has at least two. The output warps are at most two tiles behind the
// score warps, so the queue needs no release.
constexpr u32 TILES_AHEAD = 2, QUEUE_TILES = 6;

enum NamedBarrier { SCORE_WARPS_MEET = 1, OUTPUT_WARPS_MEET, ENDINGS_READY, ENDINGS_TAKEN, LINE_MEASURED, SET_UP };

// Or zero. Operands leave only 1 KiB of shared memory for everything else.
struct PowerOfTwo {
  unsigned char exponent;
  INLINE float value() const { return __int_as_float(exponent << 23); }
};

// What the score warps tell the output warps about a row of a finished tile.
struct alignas(16) RowEnding {
  u16* to;  // in the output, or in a float16 partial result; null if the row goes to neither
  float row_max, sum;
  float factor;          // that takes it to the output
  float earlier, later;  // the factors of the tile's earlier splits and of this one, if INVARIANT
};

struct MlaSurvey {
  Line<THREADS> line;
  MlaWork first_works[THREADS];   // of each run
  Tallest tallest[THREADS / 32];  // of each warp's runs
};

struct MlaShared {
  alignas(1024) Stage stages[STAGES];
  // The columns of the queries for which the score warps have no registers: the last panel, and 16 more, unswizzled.
  char rotary_queries[TILE_ROWS / 8][PANEL_BYTES];
  uint4 spare_queries[TILE_ROWS / 8][2][8];
  PowerOfTwo rescales[STAGES][TILE_ROWS];  // of the output, before the stage's block is added
  MlaTile tiles[QUEUE_TILES];
  MlaRangeWalk walk;
  u32 tiles_pushed;  // all bits set once the queue is closed
  u32 first_use;     // of the first tile; valid once that is ready
  Barrier tile_ready[QUEUE_TILES], landed[STAGES], scored[STAGES];
  Barrier partner_ready[STAGES][OUTPUT_WARPS / 2];  // for each octet that this CTA loads for both, if PAIRED

  INLINE MlaSurvey& survey() { return *reinterpret_cast<MlaSurvey*>(stages[GUESSED_USES]); }
  INLINE RowEnding* endings() { return reinterpret_cast<RowEnding*>(spare_queries); }
  INLINE MlaTile& tile(u32 number) { return tiles[number % QUEUE_TILES]; }
  INLINE const MlaTile& wait_for_tile(u32 number) {
    tile_ready[number % QUEUE_TILES].wait(number / QUEUE_TILES);
    return tile(number);
  }

  // For one warp.
  INLINE void push_tiles_up_to(const MlaParams& params, u32 last) {
    NO_UNROLL while (u32(uniform(tiles_pushed)) <= last) {
      if (elect_one()) {
        u32 number = tiles_pushed++;
        if (!walk.next(params.problem, params.schedule, tile(number))) tile(number).blocks = 0, tiles_pushed = ~0u;
        tile_ready[number % QUEUE_TILES].arrive();
      }
      __syncwarp();
    }
  }
};
static_assert(sizeof(MlaShared) <= Config::SHARED_BYTES && sizeof(MlaSurvey) <= sizeof(Stage));
static_assert(sizeof(RowEnding[TILE_ROWS]) <= sizeof(MlaShared::spare_queries));

// For what is done once a tile. From `threadIdx.x` the compiler would work out addresses beforehand, and spill them.
INLINE u32 thread_now() {
  u32 thread;
  asm volatile("mov.u32 %0, %tid.x;" : "=r"(thread));
  return thread;
}

// In every warpgroup a thread holds two of the tile's rows, and a quarter of each one's columns.
INLINE int index_of_row(int r, u32 thread = threadIdx.x) { return thread % 128 / 32 * 16 + thread % 32 / 4 + 8 * r; }
INLINE constexpr int row_of(int i) { return i / 2 % 2; }
INLINE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
INLINE int lane_column() { return lane_id() % 4 * 2; }

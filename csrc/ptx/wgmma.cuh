// A warpgroup's asynchronous matrix product, d[64xN] += a[64x16] b[16xN] (sm_90a).
// Of its warp's 16 rows, lane l holds d[4 * j + 2 * r + c] = row l / 4 + 8 * r, column 8 * j + 2 * (l % 4) + c.
#pragma once
#include "ptx/convert.cuh"

// An operand in shared memory.
struct SharedMatrix {
  u32 low, high;

  // With the 128-byte swizzle it is panels of 64 columns, and `panel_stride` counts only for a transposed b. Without,
  // panels are 8 columns wide. `octet_stride` is the distance between runs of 8 rows.
  INLINE SharedMatrix(const void* start, u32 panel_stride, u32 octet_stride, bool swizzled = true)
      : low((shared_address(start) & 0x3ffff) >> 4 | panel_stride >> 4 << 16),
        high(octet_stride >> 4 | swizzled << 30) {}
  // Only the low word changes, so an offset costs one 32-bit addition.
  INLINE SharedMatrix operator+(u32 bytes) const {
    SharedMatrix moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }
  INLINE u64 descriptor() const {
    u64 both;
    asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
    return both;
  }
};

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of these registers across the start or end of a product.
template <int COUNT> INLINE void pin(float (&d)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i)
    asm volatile("" : "+f"(d[i])::"memory");
}

template <int REGISTERS> INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Inline PTX must name every register, so each width is spelled out as the one before it and eight more.
#define EIGHT(i)                                                                                              \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define SUMS_48 EIGHT(0), EIGHT(8), EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_80 SUMS_64, EIGHT(32)
#define SUMS_96 SUMS_80, EIGHT(40)
#define SUMS_112 SUMS_96, EIGHT(48)
#define SUMS_128 SUMS_112, EIGHT(56)
#define SUMS_144 SUMS_128, EIGHT(64)
#define SUMS_160 SUMS_144, EIGHT(72)
#define SUMS_176 SUMS_160, EIGHT(80)
#define SUMS_192 SUMS_176, EIGHT(88)
#define SUMS_208 SUMS_192, EIGHT(96)
#define SUMS_224 SUMS_208, EIGHT(104)
#define SUMS_240 SUMS_224, EIGHT(112)
#define SUMS_256 SUMS_240, EIGHT(120)
#define NAMES_48 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA(N, type, accumulate, operands, ...)                                                            \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
               "k16.f32." type "." type " {" NAMES_##N "}, " operands ";}" : SUMS_##N : __VA_ARGS__)
#define WGMMA_TYPED(N, ...)                                           \
  if constexpr (TYPE == Dtype::float16) WGMMA(N, "f16", __VA_ARGS__); \
  else WGMMA(N, "bf16", __VA_ARGS__)

// I0 to I6 are the numbers of the operands that follow the accumulators.
#define WGMMA_WIDTH(N, I0, I1, I2, I3, I4, I5, I6)                                                             \
  template <Dtype TYPE, int TRANSPOSE_B>                                                                       \
  INLINE void wgmma(float (&d)[N / 2], const u32(&a)[4], SharedMatrix b, int accumulate) {                     \
    WGMMA_TYPED(N, I0, "{%" #I1 ",%" #I2 ",%" #I3 ",%" #I4 "}, %" #I5 ", add, 1, 1, %" #I6, "r"(accumulate),   \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "n"(TRANSPOSE_B));            \
  }                                                                                                            \
  template <Dtype TYPE, int TRANSPOSE_B, int TRANSPOSE_A = 0>                                                  \
  INLINE void wgmma(float (&d)[N / 2], SharedMatrix a, SharedMatrix b, int accumulate) {                       \
    WGMMA_TYPED(N, I0, "%" #I1 ", %" #I2 ", add, 1, 1, %" #I3 ", %" #I4, "r"(accumulate), "l"(a.descriptor()), \
                "l"(b.descriptor()), "n"(TRANSPOSE_A), "n"(TRANSPOSE_B));                                      \
  }

WGMMA_WIDTH(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA_WIDTH(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA_WIDTH(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA_WIDTH(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA_WIDTH(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA_WIDTH(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA_WIDTH(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA_WIDTH(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA_WIDTH(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA_WIDTH(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA_WIDTH(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA_WIDTH(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA_WIDTH(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA_WIDTH(256, 128, 129, 130, 131, 132, 133, 134)

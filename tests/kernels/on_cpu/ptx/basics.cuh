// Stands in for csrc/ptx/basics.cuh on the CPU. What only a GPU has is declared, and never called.
#pragma once
#include <algorithm>

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using std::max, std::min;

#define INLINE inline
#define UNROLL
#define NO_UNROLL

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f;

template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> T clamp(T x, T low, T high) { return min(max(x, low), high); }
inline void forget_loads() {}
inline int __popc(u32 x) { return __builtin_popcount(x); }
inline int __clzll(i64 x) { return __builtin_clzll(x); }
inline float __fdividef(float a, float b) { return a / b; }

extern struct ThreadIndex {
  u32 x;
} threadIdx, blockIdx;
int lane_id(), __popcll(u64);
u32 __ballot_sync(u32, bool);
int __reduce_min_sync(u32, int), __reduce_max_sync(u32, int);
i64 __shfl_sync(u32, i64, int), __shfl_xor_sync(u32, i64, int), sum_up_to_lane(i64);
float tanh_fast(float), tanhf(float), fabsf(float), fmaf(float, float, float);

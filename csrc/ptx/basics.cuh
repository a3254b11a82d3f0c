// Integer types, arithmetic and the order of kernels. NVRTC has no standard headers, and these kernels need none.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define MINUS_INFINITY __int_as_float(0xff800000)

constexpr u32 ALL_LANES = ~0u;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

template <class T> __host__ __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> INLINE T clamp(T x, T low, T high) { return min(max(x, low), high); }
INLINE int lane_id() { return threadIdx.x % 32; }
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Tells the compiler that all lanes hold the same value, so that it may live in a uniform register.
INLINE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// And the opposite: nothing about the value is known to it.
INLINE u32 not_uniform(u32 x) { return __shfl_sync(ALL_LANES, x, lane_id()); }

// Makes the compiler load values again, where it would keep them in registers.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

template <class T> INLINE T sum_up_to_lane(T x) {
  UNROLL for (int gap = 1; gap < 32; gap *= 2) {
    T below = __shfl_up_sync(ALL_LANES, x, gap);
    if (lane_id() >= gap) x += below;
  }
  return x;
}

// Over the lanes that differ only in the bits from FIRST up to, but not including, END.
template <int FIRST, int END> INLINE float max_over_lanes(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2)
    x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}
template <int FIRST, int END> INLINE float sum_over_lanes(float x) {
  UNROLL for (int bit = FIRST; bit < END; bit *= 2)
    x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

INLINE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Programmatic dependent launch (PDL): from sm_90 on, a kernel starts while the one before it still runs, and must not
// touch global memory until that one is done.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

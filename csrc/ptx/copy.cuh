// Asynchronous copies from global to shared memory: a thread's own (cp.async), and the copy engine's (TMA).
#pragma once
#include "ptx/barrier.cuh"

// Reads `live_bytes` and fills the rest of BYTES with zeros. No part of `to` may be known to be uniform: ptxas 13.0
// would fold it into an illegal instruction.
template <int BYTES> INLINE void copy_async(u32 to, const void* from, int live_bytes, u64 policy) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(live_bytes), "l"(policy) : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::cache_hint.L2::128B [%0], [%1], %2, %3, %4;" ::"r"(to), "l"(from),
                 "n"(BYTES), "r"(live_bytes), "l"(policy) : "memory");
}
// Without a cache policy. Here `to` may be anything.
template <int BYTES> INLINE void copy_async(u32 to, const void* from, int live_bytes) {
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(live_bytes) : "memory");
  else
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES),
                 "r"(live_bytes) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

INLINE u64 l2_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}
INLINE void prefetch_to_l2(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

#if __CUDA_ARCH__ >= 900
// A box that reaches outside its tensor is filled with zeros there, and still counts all its bytes at the barrier.
struct alignas(64) TensorMap {
  char opaque[128];

  INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }
  INLINE void prefetch_to_l2(int x, int y, int z, int w) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(this), "r"(x), "r"(y),
                 "r"(z), "r"(w) : "memory");
  }
  INLINE void load(void* to, Barrier& landed, u64 policy, int x, int y, int z, int w) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(shared_address(to)),
        "l"(this), "r"(shared_address(&landed)), "l"(policy), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
  }
  INLINE void load(void* to, Barrier& landed, u64 policy, int x, int y, int z, int w, int v) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(shared_address(to)),
        "l"(this), "r"(shared_address(&landed)), "l"(policy), "r"(x), "r"(y), "r"(z), "r"(w), "r"(v) : "memory");
  }
  // To the same place and barrier in each of the cluster's CTAs whose bit is set.
  INLINE void multicast(u16 ctas, void* to, Barrier& landed, u64 policy, int x, int y, int z, int w, int v) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%5, %6, %7, %8, %9}], [%2], %3, %4;" ::"r"(shared_address(to)),
        "l"(this), "r"(shared_address(&landed)), "h"(ctas), "l"(policy), "r"(x), "r"(y), "r"(z), "r"(w),
        "r"(v) : "memory");
  }
};
#endif

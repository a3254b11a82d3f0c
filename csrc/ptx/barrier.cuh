// Barriers: named ones for groups of warps, and the shared-memory ones that the copy engine can signal.
#pragma once
#include "ptx/cluster.cuh"

INLINE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

#if __CUDA_ARCH__ >= 900
// True in one lane, in a way that lets the compiler use uniform instructions under it.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected;
}

// Lets `cluster_arrive` publish them.
INLINE void fence_barrier_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  // For a whole warp. A predicate and not a branch, so that the compiler knows that the warp stays together.
  INLINE void arrive_once(bool wanted = true) {
    asm volatile("{.reg .pred first; setp.eq.u32 first, %1, 0; @first mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(
                     shared_address(this)),
                 "r"(lane_id() | !wanted) : "memory");
  }
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes) : "memory");
  }
  // Keeps the phase open until this thread's `copy_async`s so far have landed. It does not count as an arrival.
  INLINE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // At the same barrier of another CTA of the cluster.
  INLINE void arrive_at(u32 rank) {
    asm volatile(
        "{.reg .b32 far; mapa.shared::cluster.u32 far, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [far];}" ::"r"(
            shared_address(this)),
        "r"(rank) : "memory");
  }
  INLINE bool has_completed(u32 phase) {
    u32 done;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(done) : "r"(shared_address(this)), "r"(phase & 1) : "memory");
    return done;
  }
  // Waits until phase number `phase` has completed. Only its parity counts, so phase -1 passes at once.
  INLINE void wait(u32 phase) {
    asm volatile(
        "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(
            shared_address(this)),
        "r"(phase & 1) : "memory");
  }
};

// A producer's and a consumer's barriers for a ring of buffers. Use number n is of buffer n % SIZE.
template <u32 SIZE> struct Ring {
  Barrier full[SIZE], free[SIZE];

  INLINE void init(int producer_warps, int consumer_warps) {
    UNROLL for (u32 stage = 0; stage < SIZE; ++stage)
      full[stage].init(producer_warps), free[stage].init(consumer_warps);
  }
  INLINE Barrier& wait_until_free(u32 use) {
    free[use % SIZE].wait(use / SIZE - 1);
    return full[use % SIZE];
  }
  INLINE void wait_until_full(u32 use) { full[use % SIZE].wait(use / SIZE); }
  INLINE void release(u32 use) { free[use % SIZE].arrive_once(); }
};

// Orders this thread's shared-memory accesses with those of the tensor cores and the copy engine.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#endif

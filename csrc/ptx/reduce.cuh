// Bulk copies and additions between shared and global memory, and the counters with which CTAs put them in order.
#pragma once
#include "ptx/barrier.cuh"

INLINE void bulk_load(void* to, const float* from, u32 bytes, Barrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}
INLINE void bulk_store(float* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
               "r"(bytes) : "memory");
}
INLINE void bulk_add(float* to, const void* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes) : "memory");
}
INLINE void wait_for_bulk_writes() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

// Bulk writes that ended before an increment are seen by all that follows a wait for it.
INLINE void increment(int* counter, int amount) {
  asm volatile("fence.proxy.async.global; red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter),
               "r"(amount) : "memory");
}
INLINE void wait_until_at_least(const int* counter, int wanted) {
  int count;
  do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  while (count < wanted);
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

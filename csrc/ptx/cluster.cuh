// Thread block clusters, from sm_90 on: their barrier, and each other's shared memory.
#pragma once
#include "ptx/basics.cuh"

// The barrier in two halves. It orders only the `Barrier::init`s that were fenced, and so is cheap.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// This one orders all memory.
INLINE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of that CTA.
template <class T> INLINE T* in_cta(T* place, u32 cta) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(cta));
  return place;
}

// A warp's matrix instructions.
// Of an 8x8 matrix of 16-bit values, lane l holds row l / 4, columns 2 * (l % 4) and the next.
#pragma once
#include "ptx/convert.cuh"

// d[16x8] += a[16x16] b[16x8]. a's four matrices run down, then across.
template <Dtype TYPE> INLINE void mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(type)                                                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                    \
      ".f32"                                                                                                    \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (TYPE == Dtype::float16) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// Lane l gives the address of row l % 8 of matrix l / 8.
INLINE void load_matrices(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];" : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]),
                                                                                 "=r"(m[3]) : "r"(row) : "memory");
}
INLINE void load_matrices_transposed(u32 (&m)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(row) : "memory");
}
INLINE u32 transpose_matrix(u32 m) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
  return m;
}

#if __CUDA_ARCH__ >= 900
INLINE void store_matrices(u32 row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(m[0]), "r"(m[1]),
               "r"(m[2]), "r"(m[3]) : "memory");
}
#endif

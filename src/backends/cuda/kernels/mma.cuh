// A warp's products on tensor cores (mma.sync), and the loads that feed them (ldmatrix).
//
// In every type, one product is 16 rows by 8 columns, and 32 bytes deep. Lane 4 g + t holds these words and sums:
//
//   left operand    bytes 4t..   bytes 16+4t..     right operand   bytes 4t..   bytes 16+4t..     sums     2t   2t+1
//   row g           a[0]         a[2]              column g        b0           b1                row g    [0]  [1]
//   row g + 8       a[1]         a[3]                                                             g + 8    [2]  [3]
#pragma once

#define MMA_32_BYTES(instruction, kind)                                                                  \
  asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

INLINE void multiply_fragments(types::float16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if HAS_AMPERE_ARITHMETIC
  MMA_32_BYTES("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#endif
}

INLINE void multiply_fragments(types::int8, int (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if HAS_AMPERE_ARITHMETIC
  MMA_32_BYTES("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[i % 2 * 2]), "+r"(sums[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i < 2 ? b0 : b1));
  }
#endif
}

// The host asks for these only where they exist.

INLINE void multiply_fragments(types::bfloat16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MMA_32_BYTES("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

/// It ignores the low 13 bits of each operand.
INLINE void multiply_fragments(types::float32, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MMA_32_BYTES("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}

INLINE void multiply_fragments(types::float8e4m3fn, float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                               unsigned b1) {
  MMA_32_BYTES("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

/// Of the bits of a float.
INLINE unsigned round_to_tf32(unsigned bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

/// Four matrices of 8 rows of 16 bytes from shared memory. Lane 8 m + r gives the address of row r of matrix m, and
/// lane 4 g + t gets in to[m] the word t of its row g.
INLINE void load_matrices(unsigned (&to)[4], unsigned address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

INLINE void load_matrices(unsigned (&to)[4], const void* from) { load_matrices(to, shared_address(from)); }

/// The same, with each matrix of 16-bit elements transposed.
INLINE void load_transposed(unsigned (&to)[4], const void* from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(from))
               : "memory");
}

// Copies and products of one warp, which every GPU has from sm80 on.
#pragma once

#include "kernels/common/tiles.cuh"
#include "kernels/common/types.cuh"

namespace jcc {

// Starts to copy 16 bytes into shared memory, or to write zeros if they do not exist.
__device__ inline void CopyPiece(void* target, const void* source, bool exists = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(SharedAddress(target)),
               "l"(source), "r"(exists ? kPieceBytes : 0)
               : "memory");
}

__device__ inline void EndCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's last so many batches of copies.
template <int kInFlight>
__device__ void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

__device__ inline void PrefetchToL2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

// Four matrices of 8 by 8. Lane 8 * i + j says where row j of matrix i lies in shared memory.
template <bool kTransposed>
__device__ uint4 LoadMatrices(uint32_t row) {
  uint4 m;
#define JCC_LDMATRIX(transposed)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)                                     \
               : "r"(row)                                                                       \
               : "memory")
  if constexpr (kTransposed) {
    JCC_LDMATRIX(".trans");
  } else {
    JCC_LDMATRIX("");
  }
  return m;
}

// The first two of them.
__device__ inline uint4 LoadTwoMatrices(uint32_t row) {
  uint4 m{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(m.x), "=r"(m.y)
               : "r"(row)
               : "memory");
  return m;
}

// 16 rows by 8 columns, with 16 terms of a half type or 8 of TF32. Sum i is in row lane / 4 + i / 2 * 8, and
// in column lane % 4 * 2 + i % 2.
template <typename T>
__device__ __forceinline__ void MultiplyAddInWarp(float* sums, const uint4& left, uint32_t right,
                                                  uint32_t lower) {
  static_assert(kIsSame<T, Half> || kIsSame<T, BFloat16> || kIsSame<T, float>);
#define JCC_MMA(terms, type)                                                 \
  asm("mma.sync.aligned.m16n8k" terms ".row.col.f32." type "." type          \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right), "r"(lower))
  if constexpr (kIsSame<T, Half>) JCC_MMA("16", "f16");
  if constexpr (kIsSame<T, BFloat16>) JCC_MMA("16", "bf16");
  if constexpr (kIsSame<T, float>) JCC_MMA("8", "tf32");
}

__device__ inline uint32_t RoundedToTf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

}  // namespace jcc

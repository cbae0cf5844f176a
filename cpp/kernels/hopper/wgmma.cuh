// Products of a warpgroup: 64 rows by 16 terms, with both operands in shared memory.
//
// Sum i of thread t is in row t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8 and column i / 4 * 8 + t % 4 * 2 + i
// % 2.
#pragma once

#include "kernels/hopper/bulk_copy.cuh"

namespace jcc {

constexpr int kGroupThreads = 128, kTermsPerProduct = 16;

// The compiler must see that this is the same in a whole warp, or it makes each product wait for the last.
__device__ inline int Warpgroup() { return __shfl_sync(~0u, threadIdx.x / kGroupThreads, 0); }

__device__ inline void SyncWarpgroup(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(group + 1), "n"(kGroupThreads) : "memory");
}

// A swizzled tile. It may start at any row, and its groups of 8 rows may be any number of rows apart.
template <int kRowBytes>
struct Operand {
  uint64_t descriptor;

  __device__ Operand(const void* tile, int rows_per_group = 8)
      : descriptor(SharedAddress(tile) / 16 | uint64_t{1} << 16 |
                   static_cast<uint64_t>(rows_per_group * kRowBytes / 16) << 32 |
                   uint64_t{kRowBytes == 128 ? 1 : 2} << 62) {}

  __device__ uint64_t At(int row, int element) const {
    return descriptor + (row * kRowBytes + 2 * element) / 16;
  }
};

#define JCC_SUMS(i)                                                                          \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), \
      "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define JCC_FIRST_32                                                                                       \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27," \
  "%28,%29,%30,%31"

// 64 columns. The right tile has a row for each column, or else for each term.
template <bool kRowPerTerm = false>
__device__ void MultiplyAdd(float (&sums)[32], uint64_t left, uint64_t right) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" JCC_FIRST_32
               "}, %32, %33, 1, 1, 1, 0, %34;"
               : JCC_SUMS(0), JCC_SUMS(8), JCC_SUMS(16), JCC_SUMS(24)
               : "l"(left), "l"(right), "n"(kRowPerTerm ? 1 : 0));
}

// 96 columns.
__device__ inline void MultiplyAdd(float (&sums)[48], uint64_t left, uint64_t right) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32.bf16.bf16 {" JCC_FIRST_32
               ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47}, %48, %49, 1, 1, 1, 0, 0;"
               : JCC_SUMS(0), JCC_SUMS(8), JCC_SUMS(16), JCC_SUMS(24), JCC_SUMS(32), JCC_SUMS(40)
               : "l"(left), "l"(right));
}

#undef JCC_SUMS
#undef JCC_FIRST_32

// Keeps the compiler from moving a use of the sums across this point, before or after products in flight.
template <int kSize>
__device__ void Pin(float (&sums)[kSize]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void EndProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last so many batches of products.
template <int kInFlight>
__device__ void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

}  // namespace jcc

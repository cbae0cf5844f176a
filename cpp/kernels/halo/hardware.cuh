// The GPU's way to fetch windows and to multiply tiles. All main loops are written against these.
#pragma once

#include "kernels/common/early_start.cuh"

// A program that was planned for an earlier GPU runs as it would there.
#ifdef JCC_PLANNED_FOR_HOPPER
#include "kernels/hopper/fetching.cuh"
#include "kernels/hopper/wgmma.cuh"
#else
#include "kernels/ampere/fetching.cuh"
#include "kernels/ampere/products.cuh"
#endif

namespace jcc {

// Calls issue(i) for a number of products that the compiler does not know. It wants a batch for each branch.
template <int kAtOnce, typename Issue>
__device__ __forceinline__ void ForEachProduct(int i, int end, Issue issue) {
#pragma unroll 1
  for (; i + kAtOnce <= end; i += kAtOnce) {
    BeginProducts();
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) issue(i + k);
    EndProducts();
  }
  if constexpr (kAtOnce > 1) ForEachProduct<1>(i, end, issue);
}

// An arrival for a whole warp spares the shared memory that wgmma keeps busy. But racecheck then takes only
// the first lane's accesses to be ordered, so that suits only what nothing but wgmma and that lane read.
enum class Arriving { kThreads = 1, kWarpsOnHopper = kIsHopper ? 32 : 1 };

// Through which one warpgroup supplies others with windows. Without a prologue or a conversion they need not
// be prepared.
template <Arriving kArriving>
struct Ring {
  static constexpr int kLanesPerArrival = static_cast<int>(kArriving);

  Arrival fetched[kMostStages], prepared[kMostStages], used[kMostStages];

  // The whole block calls it, and then publishes shared memory.
  __device__ void Initialise(int using_groups) {
    if (threadIdx.x >= kMostStages) return;
    fetched[threadIdx.x].Initialise(kFetchArrivals);
    prepared[threadIdx.x].Initialise(kGroupThreads / kLanesPerArrival);
    used[threadIdx.x].Initialise(using_groups * kGroupThreads / kLanesPerArrival);
  }

  // A whole warp calls these.
  __device__ void MarkPrepared(int stage) { Arrive(prepared[stage]); }
  __device__ void MarkUsed(int stage) { Arrive(used[stage]); }

 private:
  static __device__ void Arrive(Arrival& arrival) {
    __syncwarp();
    if (threadIdx.x % kLanesPerArrival == 0) arrival.Arrive();
  }
};

}  // namespace jcc

// A warp's 16 channels of the prepared weights, on their way from the L2 cache to the tensor cores.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/wide/args.h"

namespace jcc {

// Each thread copies its own pieces some batches ahead and reads them back itself, so it needs no barrier.
// After a patch's last batch the stream starts again.
template <int kBatch>
class WeightStream {
 public:
  // `block` counts the prepared weights' channels in sixteens.
  __device__ __forceinline__ WeightStream(const WideParams& p, int block)
      : pieces_(static_cast<const uint4*>(p.args.prepared.squares) +
                int64_t{block} * p.schedule.Sides() * 32 + threadIdx.x % 32),
        sides_(p.schedule.Sides()),
        ring_(reinterpret_cast<uint4*>(AlignedSharedMemory()) + threadIdx.x) {
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) Refill();
  }

  // Each call must be followed by one of Refill.
  __device__ __forceinline__ void Read(uint4 (&batch)[kBatch]) const {
    AwaitCopies<kAhead - 1>();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) batch[i] = Slot(i);
  }

  __device__ __forceinline__ void Refill() {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) CopyPiece(&Slot(i), pieces_ + (side_ + i) * 32);
    EndCopies();
    side_ = side_ + kBatch < sides_ ? side_ + kBatch : 0;
    slot_ = slot_ + 1 < kAhead ? slot_ + 1 : 0;
  }

  __device__ void End() const { AwaitCopies<0>(); }

 private:
  static constexpr int kAhead = WideSchedule::BatchesAhead(kBatch);

  __device__ uint4& Slot(int i) const {
    return ring_[(slot_ * kBatch + i) * kMultiplyingGroups * kGroupThreads];
  }

  const uint4* const pieces_;
  const int sides_;
  uint4* const ring_;
  int side_ = 0, slot_ = 0;
};

}  // namespace jcc

// The main loop of a narrow layer's fprop and dgrad in float32. Each warpgroup converts its own windows.
#pragma once

#include "kernels/float32/true_sums.cuh"
#include "kernels/halo/data.cuh"
#include "kernels/halo/weights.cuh"

namespace jcc {

// The sums of a patch's first layer, for TrueSums.
template <typename S, typename Sums>
struct NarrowSquares {
  static_assert(S::kSpanWidth == kSquareSide);
  static constexpr bool kPixelsAreRows = true;
  static constexpr int kBlocks = S::kSpans, kCount = S::kSheets * kBlocks;

  Sums& sums;
  const S& share;
  const Slice& slice;

  static __device__ int Block(int square) { return square % kBlocks; }
  static __device__ int ChannelOfSum(int i) { return S::Channel(0) + i / 4 * 2 + i % 2; }
  static __device__ int ChannelOfLine(int half) {
    return threadIdx.x % 32 / 8 * 4 + half * 2 + threadIdx.x / 4 % 2;
  }

  __device__ float& Sum(int square, int i) const {
    return sums[square / kBlocks][Block(square) * kSquareSums + i];
  }
  __device__ bool IsReal(int square, int half) const { return share.IsReal(square / kBlocks * 2 + half); }
  __device__ int Pixel(int square, int half) const {
    return share.IndexOf(slice, square / kBlocks * 2 + half);
  }
};

template <typename S, int kStacked, typename Prologue>
class Float32DataLoop {
  static_assert(kIsSame<typename S::Types, Roles<float, Half, float>>);

 public:
  __device__ __forceinline__ Float32DataLoop(const DataParams& p, const Slice& slice, const PatchRange& range,
                                             int group)
      : p_(p), slice_(slice), group_(group), windows_(p, slice, range, group) {
    AwaitEarlierKernel();
    LoadPreparedWeights<S>(p.schedule, p.args.prepared, AlignedSharedMemory());
    TrueSums<S::kWidth, Prologue>::Prepare(p.args.prepared);
  }

  __device__ __forceinline__ void Begin() {
    PublishShared();
    __syncthreads();
    windows_.Fill();
  }

  __device__ void StartSums() { scale_.StartPatch(); }

  __device__ __forceinline__ void Receive(const Corner& corner) {
    SyncWarpgroup(group_);  // All its warps have multiplied the last window.
    windows_.Await();
    scaling_ = scale_.Convert<Prologue, false, kPieces>(p_.args.prologue, windows_.Source(), corner,
                                                        windows_.Current(), windows_.Converted(), group_);
    windows_.Advance();
  }

  template <typename Sums>
  __device__ __forceinline__ void Multiply(Sums& sums, int first, int end) {
    // With a branch, the compiler would make each product wait for the last.
#pragma unroll
    for (auto& sheet : sums) Rescale(sheet, scaling_);
    IssueProducts<Half>(p_, windows_.Converted(), sums, first, end);
    AwaitProducts<0>();
    Pin(sums);
  }

  template <typename Sums>
  __device__ __forceinline__ void FinishSums(Sums& sums, const S& share) {
    TrueSums<S::kWidth, Prologue>::Finish(p_.schedule, p_.args, windows_.Source(), slice_, scaling_,
                                          NarrowSquares<S, Sums>{sums, share, slice_});
  }

  // As in the half loop, the last products are followed by a barrier of their own warpgroup.
  __device__ void End(int) { SyncWarpgroup(group_); }

 private:
  // Without wgmma, three warpgroups have registers for fewer.
  static constexpr int kPieces = kIsHopper || S::kWarps <= 8 ? kPiecesAtOnce : 2;

  const DataParams& p_;
  const Slice& slice_;
  const int group_;
  OwnWindows<float> windows_;
  PatchScale scale_;
  Scaling scaling_;
};

}  // namespace jcc

// A thread's share of a wide layer's patch, and where the patch's pixels lie.
#pragma once

#include "kernels/ampere/instructions.cuh"
#include "kernels/halo/slice.cuh"
#include "kernels/wide/args.h"

namespace jcc {

// The corner of the patch with this number, among those of the block's samples.
__device__ inline Corner PatchCorner(const WideSchedule& s, int index) {
  Corner patch = CornerOf(s.patches, index);
  patch.sample = patch.sample * s.window.samples + blockIdx.z;
  return patch;
}

// The pixel of the whole batch that a column of the patch stands for, or -1.
__device__ inline int PixelOfColumn(const WideParams& p, const Corner& patch, const uint8_t (&phase)[3],
                                    int column) {
  const WideSchedule& s = p.schedule;
  uint32_t rest = column / 8 * s.run_pitch + column % 8;
  const int across = p.indexing.columns.Take(rest), down = p.indexing.rows.Take(rest);
  const int place[3] = {patch.plane, patch.row + down, patch.column + across};
  uint32_t index = patch.sample + rest;
  bool is_real = (across < s.patches.size[2]) & (down < s.patches.size[1]) & (rest < s.window.samples) &
                 (index < s.shape.batch);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const int position = place[i] * s.written_strides[i] + phase[i];
    is_real &= position < s.written[i];
    index = index * s.written[i] + position;
  }
  return is_real ? static_cast<int>(index) : -1;
}

// Of the two adjacent channels whose sums a thread has, within its block's slice.
template <int kWidth>
__device__ int SummedChannel() {
  return threadIdx.x % (2 * kWidth) / 4 * 2;
}

// A warpgroup passes its sums through shared memory, 32 pixels at a time. Each thread then has a piece of
// adjacent channels in a few of them, and a warp reads and writes whole lines of the cache.
template <typename Types, int kSliceWidth, int kPieceLength = kPieceBytes / sizeof(typename Types::Stored)>
class WideShare : public Pieces<WideShare<Types, kSliceWidth>, Types, 1, 16 / kPieceLength, kPieceLength> {
 public:
  static constexpr int kWidth = kSliceWidth, kPixelShares = kMultiplyingGroups * kProductRows / kWidth;
  static constexpr int kLaneStride = kProductRows / kPieceLength,
                       kLanes = 32 / kLaneStride;  // With the same channels.
  static constexpr bool kHasGaps = true;

  static __device__ int FirstLane() { return threadIdx.x % kLaneStride; }
  static __device__ int Channel(int) {
    return threadIdx.x / kGroupThreads * kProductRows % kWidth + FirstLane() * kPieceLength;
  }

  // Of 32 columns. The warpgroup must meet before and after.
  static __device__ __forceinline__ void Deposit(const float* sums) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Pack<float, 2> pair{{sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]}};
      pair.Store(Row(i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) + SummedChannel<kProductRows>());
    }
  }

  template <typename Values>
  static __device__ __forceinline__ void Collect(Values& values) {
#pragma unroll
    for (int pixel = 0; pixel < kOwnPixels; ++pixel) {
      const auto piece = Pack<float, kPieceLength>::Load(Row(Column(pixel)) + FirstLane() * kPieceLength);
#pragma unroll
      for (int k = 0; k < kPieceLength; ++k) values[0][pixel][k] = piece[k];
    }
  }

  // `pixels` has PixelOfColumn for the 32 columns.
  __device__ __forceinline__ void Locate(const Slice& slice, const int* pixels) {
#pragma unroll
    for (int pixel = 0; pixel < kOwnPixels; ++pixel) pixels_[pixel] = pixels[Column(pixel)];
    channel_ = slice.in_image + Channel(0);
    image_channels_ = slice.image_channels;
    has_channels_ = Channel(0) < slice.count;
  }

  __device__ bool IsReal(int pixel) const { return pixels_[pixel] >= 0; }
  __device__ bool Has(int, int pixel) const { return IsReal(pixel) & has_channels_; }
  __device__ int64_t Offset(int, int pixel) const {
    return int64_t{pixels_[pixel]} * image_channels_ + channel_;
  }

  // The states that of_warp(0, k) gives are parts of their own.
  template <typename OfWarp>
  static __device__ __forceinline__ void WritePart(const Slice& slice, void* workspace, OfWarp of_warp) {
    constexpr int kParts = kPixelShares * kGroupThreads / 32;
    const int part = blockIdx.x * kParts + threadIdx.x / 32 % kParts;
#pragma unroll
    for (int k = 0; k < kPieceLength; ++k) {
      const auto state = of_warp(0, k);
      if (threadIdx.x % 32 < kLaneStride && Channel(0) < slice.count)
        WriteState(slice, workspace, part, gridDim.x * kParts, Channel(0) + k, state);
    }
  }

 private:
  static constexpr int kOwnPixels = 16 / kPieceLength;

  static __device__ int Column(int pixel) {
    return threadIdx.x % kGroupThreads / kLaneStride + pixel * (kGroupThreads / kLaneStride);
  }

  static __device__ float* Row(int column) {
    constexpr int kPitch = kProductRows + 4;  // So that a warp's deposits meet in no bank.
    alignas(16) __shared__ float rows[kMultiplyingGroups][WideSchedule::kPixelsAtOnce][kPitch];
    return rows[threadIdx.x / kGroupThreads][column];
  }

  int pixels_[kOwnPixels], channel_, image_channels_;
  bool has_channels_;
};

// All of a thread's sums, for TrueSums.
template <typename S, int kPixels>
struct WideSquares {
  static constexpr bool kPixelsAreRows = false;
  static constexpr int kBlocks = 1, kCount = kPixels / kSquareSide;

  float (&sums)[kPixels / 2];
  const int* pixels;

  static __device__ int Block(int) { return SummedChannel<S::kWidth>() / kSquareSide; }
  static __device__ int ChannelOfLine(int half) { return SummedChannel<kSquareSide>() + half; }
  static __device__ int ChannelOfSum(int i) { return ChannelOfLine(i / 2 % 2); }

  __device__ float& Sum(int square, int i) const { return sums[square * 8 + i]; }
  __device__ int Pixel(int square, int half) const {
    return pixels[square * kSquareSide + half * 8 + threadIdx.x % 32 / 4];
  }
  __device__ bool IsReal(int square, int half) const { return Pixel(square, half) >= 0; }
};

}  // namespace jcc

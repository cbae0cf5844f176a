// A thread's share of a patch, as the epilogues of fprop and dgrad see it.
#pragma once

#include "kernels/common/reduce.cuh"
#include "kernels/halo/halo.h"
#include "kernels/halo/windows.cuh"

namespace jcc {

// The channels of the result that a block writes.
struct Slice {
  int group, first;  // `first` counts within the group.
  int count, in_image, image_channels;

  __device__ explicit Slice(const DataSchedule& s)
      : group(blockIdx.y / s.Slices()),
        first(blockIdx.y % s.Slices() * s.width),
        count(min(s.width, s.ChannelsWritten() - first)),
        in_image(group * s.ChannelsWritten() + first),
        image_channels(s.shape.groups * s.ChannelsWritten()) {}
};

// A thread has two pixels, and of each kSpans pieces of adjacent channels. The weights' columns are shuffled
// to make them adjacent.
template <typename Element, int kSliceWidth>
struct Share {
  using T = Element;
  static constexpr int kWidth = kSliceWidth, kLength = kWidth == 16 ? 4 : 8;
  static constexpr int kSpanWidth = 4 * kLength, kSpans = kWidth / kSpanWidth;
  using Piece = Pack<T, kLength>;
  using Pieces = Piece[kSpans][2];
  using Values = float[kLength];

  int64_t offsets[2];
  bool is_real[2];  // The second pixel is only if the first is.
  int channels_left;

  static __device__ int Channel(int span) { return span * kSpanWidth + threadIdx.x % 4 * kLength; }

  static __device__ int ColumnOf(int channel) {
    return channel / kSpanWidth * kSpanWidth + channel % kLength / 2 * 8 +
           channel % kSpanWidth / kLength * 2 + channel % 2;
  }

  template <int kCount>
  static __device__ float Sum(const float (&sums)[kCount], int span, int pixel, int k) {
    return sums[span * 2 * kLength + k / 2 * 4 + pixel * 2 + k % 2];
  }

  __device__ void Locate(const DataSchedule& s, const Slice& slice, const Corner& patch,
                         const uint8_t (&phase)[3]) {
    const int thread = threadIdx.x % kGroupThreads, plane = patch.plane * s.written_strides[0] + phase[0];
#pragma unroll
    for (int pixel = 0; pixel < 2; ++pixel) {
      const int eighth = thread / 32 * 2 + pixel, is_line = s.patches.size[1] == 1;
      const int row = (patch.row + (is_line ? 0 : eighth)) * s.written_strides[1] + phase[1];
      const int column =
          (patch.column + (is_line ? eighth * 8 : 0) + thread % 32 / 4) * s.written_strides[2] + phase[2];
      const uint32_t index =
          (uint32_t(patch.sample * s.written[0] + plane) * s.written[1] + row) * s.written[2];
      is_real[pixel] = plane < s.written[0] && row < s.written[1] && column < s.written[2];
      offsets[pixel] = int64_t{index + column} * slice.image_channels + (slice.in_image + Channel(0));
    }
    channels_left = slice.count - Channel(0);
  }

  __device__ bool Has(int span, int pixel) const {
    return is_real[pixel] && span * kSpanWidth < channels_left;
  }

  // Zeros for an image that is not given.
  __device__ void Load(const void* image, Pieces& pieces) const {
    ForEach([&](int span, int pixel) {
      const T* source = static_cast<const T*>(image) + offsets[pixel] + span * kSpanWidth;
      pieces[span][pixel] = Piece::LoadOrZero(image && Has(span, pixel), source);
    });
  }

  __device__ void Store(void* image, int span, int pixel, const Piece& piece) const {
    if (Has(span, pixel)) piece.Store(static_cast<T*>(image) + offsets[pixel] + span * kSpanWidth);
  }

  template <typename Use>
  static __device__ __forceinline__ void ForEach(Use use) {
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) use(i / 2, i % 2);
  }
};

// A value for each of a slice's channels, in shared memory.
template <typename S>
struct alignas(16) SliceValues {
  float values[S::kWidth];

  __device__ void Fill(const Slice& slice, const float* all, float otherwise) {
    const int channel = threadIdx.x;
    if (channel >= S::kWidth) return;
    values[channel] = all && channel < slice.count ? all[slice.in_image + channel] : otherwise;
  }

  __device__ float Of(int span, int k) const {
    return Pack<float, 4>::Load(values + S::Channel(span) + k / 4 * 4)[k % 4];
  }
};

// Over the threads of a warp that have the same channels. The first of them gets the total.
template <int N>
__device__ Sums<float, N> SumOverWarp(Sums<float, N> sums) {
#pragma unroll
  for (float& field : sums.fields) {
#pragma unroll
    for (int lanes = 16; lanes >= 4; lanes /= 2) field += __shfl_down_sync(~0u, field, lanes);
  }
  return sums;
}

constexpr int kHaloWarps = kHaloThreads / 32, kSummingBytes = kHaloWarps * 64 * sizeof(Moments<float>);

// Merges the states that of_warp(span, k) gives, and writes them as part blockIdx.x. Every thread must call
// it.
template <typename S, typename OfWarp>
__device__ __forceinline__ void WriteSlicePart(const Slice& slice, void* workspace, OfWarp of_warp) {
  using State = decltype(of_warp(0, 0));
  auto* states = reinterpret_cast<State(*)[S::kWidth]>(AlignedSharedMemory());
  __syncthreads();
#pragma unroll
  for (int i = 0; i < S::kSpans * S::kLength; ++i) {
    const int span = i / S::kLength, k = i % S::kLength;
    const State state = of_warp(span, k);
    if (threadIdx.x % 32 < 4) states[threadIdx.x / 32][S::Channel(span) + k] = state;
  }
  __syncthreads();
  if (threadIdx.x >= slice.count) return;
  State total{};
#pragma unroll
  for (int warp = 0; warp < kHaloWarps; ++warp) total.Merge(states[warp][threadIdx.x]);
#pragma unroll
  for (int field = 0; field < State::kFields; ++field) {
    const int64_t line = (field * gridDim.x + blockIdx.x) * gridDim.z + blockIdx.z;
    static_cast<float*>(workspace)[line * slice.image_channels + slice.in_image + threadIdx.x] =
        total.fields[field];
  }
}

template <typename State>
cudaError_t MergeSliceParts(cudaStream_t stream, const DataSchedule& s, const HaloDataArgs& args) {
  const int64_t columns = int64_t{s.Samples()} * s.shape.groups * s.ChannelsWritten();
  MergeParts<State>(stream, args.workspace, s.blocks, columns, args.reduced);
  return cudaGetLastError();
}

}  // namespace jcc

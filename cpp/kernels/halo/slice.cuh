// The channels that a block of fprop or dgrad writes, and what its epilogues keep for each.
//
// An epilogue is a class of a share S, which says what pixels and channels a thread holds. It is made before
// the first patch and ended after the last. For each share it may `Prefetch` its `Images`, and must `Write`
// the sums.
#pragma once

#include "kernels/common/activation.cuh"
#include "kernels/common/reduce.cuh"
#include "kernels/halo/windows.cuh"

namespace jcc {

// The channels of the result that a block writes.
struct Slice {
  int group, first;  // `first` counts within the group.
  int count, in_image, image_channels;
  int first_read;  // In the image that is read.

  __device__ explicit Slice(const PatchSchedule& s)
      : group(blockIdx.y / s.Slices()),
        first(blockIdx.y % s.Slices() * s.width),
        count(min(s.width, s.ChannelsWritten() - first)),
        in_image(group * s.ChannelsWritten() + first),
        image_channels(s.shape.groups * s.ChannelsWritten()),
        first_read(group * s.ChannelsRead()) {}
};

// What all shares have: kPixels pixels, and of each kSpans pieces of kLength adjacent channels. S says which
// of them exist, and where.
template <typename S, typename TypeRoles, int kSpanCount, int kPixelCount, int kPieceLength>
struct Pieces {
  using Types = TypeRoles;
  using Stored = typename Types::Stored;
  using Result = typename Types::Result;
  static constexpr int kSpans = kSpanCount, kPixels = kPixelCount, kLength = kPieceLength;
  using Loaded = Pack<Stored, kLength>[kSpans][kPixels];
  using Results = Pack<Result, kLength>[kSpans][kPixels];
  using Values = float[kSpans][kPixels][kLength];

  __device__ void Load(const void* image, Loaded& pieces) const {
    ForEach([&](int span, int pixel) {
      pieces[span][pixel] = Pack<Stored, kLength>::LoadOrZero(
          Self().Has(span, pixel), static_cast<const Stored*>(image) + Self().Offset(span, pixel));
    });
  }

  // Leaves the rounded values in `pieces`.
  __device__ void Store(void* image, const Values& values, Results& pieces) const {
    ForEach([&](int span, int pixel) {
      pieces[span][pixel] = Pack<Result, kLength>::Round(values[span][pixel]);
      if (Self().Has(span, pixel))
        pieces[span][pixel].Store(static_cast<Result*>(image) + Self().Offset(span, pixel));
    });
  }

  template <typename Use>
  static __device__ __forceinline__ void ForEach(Use use) {
#pragma unroll
    for (int i = 0; i < kSpans * kPixels; ++i) use(i / kPixels, i % kPixels);
  }

  template <typename Use>
  static __device__ __forceinline__ void ForEachValue(Use use) {
    ForEach([&](int span, int pixel) {
#pragma unroll
      for (int k = 0; k < kLength; ++k) use(span, pixel, k);
    });
  }

 private:
  __device__ const S& Self() const { return static_cast<const S&>(*this); }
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
    constexpr int kAtOnce = Min(4, S::kLength);
    return Pack<float, kAtOnce>::Load(values + S::Channel(span) + k / kAtOnce * kAtOnce)[k % kAtOnce];
  }
};

// The same for each row of (rows, channels), or of (rows, samples, channels) if the grid has samples.
template <typename S, int kRows>
struct SliceRows {
  SliceValues<S> rows[kRows ? kRows : 1];

  __device__ void Fill(const Slice& slice, const float* all) {
    for (int row = 0; row < kRows; ++row) {
      rows[row].Fill(slice, all + int64_t{row * gridDim.z + blockIdx.z} * slice.image_channels, 0);
    }
  }

  // One channel's activation, whose operands are the last rows.
  template <typename F>
  __device__ F ActivationOf(float alpha, int span, int k) const {
    return MakeActivation<F>(alpha, [&](int i) { return rows[kRows - F::kOperands + i].Of(span, k); });
  }
};

// Over the threads of a warp that have the same channels. The first of them gets the total.
template <typename S, int N>
__device__ Sums<float, N> SumOverLanes(Sums<float, N> sums) {
#pragma unroll
  for (float& field : sums.fields) {
#pragma unroll
    for (int lanes = S::kLanes / 2; lanes > 0; lanes /= 2)
      field += __shfl_down_sync(~0u, field, lanes * S::kLaneStride);
  }
  return sums;
}

// Writes one channel's state into a reduction's workspace.
template <typename State>
__device__ void WriteState(const Slice& slice, void* workspace, int part, int parts, int channel,
                           const State& state) {
#pragma unroll
  for (int field = 0; field < State::kFields; ++field) {
    const int64_t line = (field * parts + part) * gridDim.z + blockIdx.z;
    static_cast<float*>(workspace)[line * slice.image_channels + slice.in_image + channel] =
        state.fields[field];
  }
}

}  // namespace jcc

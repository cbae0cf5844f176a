// The epilogues with which dgrad goes back through its convolution's prologue.
#include "kernels/halo/data.cuh"
#include "kernels/norm/norm.h"

namespace jcc {
namespace {

template <typename S>
class ThroughActivation {
 public:
  __device__ ThroughActivation(const DataSchedule&, const HaloDataArgs& args, const Slice&) : args_(args) {}

  __device__ void Prefetch(const S& share) {
    share.Load(args_.source, source_);
    share.Load(args_.residual, residual_);
  }

  template <int kCount>
  __device__ __forceinline__ void Write(const S& share, const float (&sums)[kCount]) {
    WithCommon(args_.prologue.activation, [&](auto activation) {
      S::ForEach([&](int span, int pixel) {
        typename S::Values dx;
#pragma unroll
        for (int k = 0; k < S::kLength; ++k) {
          dx[k] = activation.Gradient(source_[span][pixel][k], S::Sum(sums, span, pixel, k)) +
                  residual_[span][pixel][k];
        }
        share.Store(args_.out, span, pixel, S::Piece::Round(dx));
      });
    });
  }

  __device__ void End(const Slice&) {}

 private:
  const HaloDataArgs& args_;
  typename S::Pieces source_, residual_;
};

template <typename S>
class WithNormSums {
 public:
  __device__ WithNormSums(const DataSchedule& s, const HaloDataArgs& args, const Slice& slice) : args_(args) {
    for (int row = 0; row < kVectorRows; ++row) {
      const int64_t line = row * gridDim.z + blockIdx.z;
      Vector(row).Fill(slice, args.prologue.vectors + line * slice.image_channels, 0);
    }
  }

  __device__ void Prefetch(const S& share) { share.Load(args_.source, source_); }

  template <int kCount>
  __device__ __forceinline__ void Write(const S& share, const float (&sums)[kCount]) {
    WithCommon(args_.prologue.activation, [&](auto activation) {
      S::ForEach([&](int span, int pixel) {
        if (!share.Has(span, pixel)) return;
        typename S::Values values;
#pragma unroll
        for (int k = 0; k < S::kLength; ++k) values[k] = S::Sum(sums, span, pixel, k);
        // The sums must be of the rounded values, or the norm's gradient would not cancel their mean.
        const auto dy = S::Piece::Round(values);
        share.Store(args_.out, span, pixel, dy);
#pragma unroll
        for (int k = 0; k < S::kLength; ++k) {
          const float deviation = source_[span][pixel][k] - Vector(kCenter).Of(span, k);
          const float before = fmaf(deviation, Vector(kGain).Of(span, k), Vector(kShift).Of(span, k));
          const float g = activation.Gradient(before, dy[k]);
          sums_[span][k].Merge({{g, g * deviation}});
        }
      });
    });
  }

  __device__ void End(const Slice& slice) {
    WriteSlicePart<S>(slice, args_.workspace, [&](int span, int k) { return SumOverWarp(sums_[span][k]); });
  }

 private:
  static __device__ SliceValues<S>& Vector(int row) {
    __shared__ SliceValues<S> rows[kVectorRows];
    return rows[row];
  }

  const HaloDataArgs& args_;
  typename S::Pieces source_;
  Sums<float, kNormSums> sums_[S::kSpans][S::kLength] = {};
};

}  // namespace

cudaError_t HaloThroughActivation(cudaStream_t stream, const DataSchedule& schedule,
                                  const HaloDataArgs& args) {
  return LaunchData<ThroughActivation>(stream, schedule, args);
}

cudaError_t HaloWithNormSums(cudaStream_t stream, const DataSchedule& schedule, const HaloDataArgs& args) {
  if (const cudaError_t error = LaunchData<WithNormSums>(stream, schedule, args)) return error;
  return MergeSliceParts<Sums<float, kNormSums>>(stream, schedule, args);
}

}  // namespace jcc

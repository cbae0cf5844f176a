// The epilogues with which dgrad goes back through its convolution's prologue.
#include "kernels/halo/data.cuh"
#include "kernels/norm/norm.h"

namespace jcc {
namespace {

template <typename S>
class ThroughActivation {
 public:
  __device__ ThroughActivation(const DataSchedule&, const HaloDataArgs& args, const Slice&) : args_(args) {}

  struct Images {
    typename S::Pieces source, residual, out;
  };

  __device__ void Prefetch(const S& share, Images& images) const {
    share.Load(args_.source, images.source);
    if (args_.residual) share.Load(args_.residual, images.residual);
  }

  __device__ __forceinline__ void Write(const S& share, typename S::Values& dx, Images& images) {
    WithCommon(args_.prologue.activation, [&](auto activation) {
      S::ForEachValue([&](int span, int pixel, int k) {
        dx[span][pixel][k] = activation.Gradient(images.source[span][pixel][k], dx[span][pixel][k]);
      });
    });
    if (args_.residual) {
      S::ForEachValue(
          [&](int span, int pixel, int k) { dx[span][pixel][k] += images.residual[span][pixel][k]; });
    }
    share.Store(args_.out, dx, images.out);
  }

  __device__ void End(const Slice&) {}

 private:
  const HaloDataArgs& args_;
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

  struct Images {
    typename S::Pieces source, out;
  };

  __device__ void Prefetch(const S& share, Images& images) const { share.Load(args_.source, images.source); }

  __device__ __forceinline__ void Write(const S& share, typename S::Values& dy, Images& images) {
    // The sums must be of the rounded values, or the norm's gradient would not cancel their mean.
    share.Store(args_.out, dy, images.out);
    WithCommon(args_.prologue.activation, [&](auto activation) {
      S::ForEachValue([&](int span, int pixel, int k) {
        const float deviation = images.source[span][pixel][k] - Vector(kCenter).Of(span, k);
        const float before = fmaf(deviation, Vector(kGain).Of(span, k), Vector(kShift).Of(span, k));
        const float g = activation.Gradient(before, images.out[span][pixel][k]);
        if (share.IsReal(pixel)) sums_[span][k].Merge({{g, g * deviation}});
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

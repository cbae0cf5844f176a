// The epilogues of a forward pass: scale, shift, residual, activation and moments.
#include "kernels/halo/data.cuh"

namespace jcc {
namespace {

template <typename S>
class Pointwise {
 public:
  __device__ Pointwise(const DataSchedule&, const HaloDataArgs& args, const Slice& slice) : args_(args) {
    Scale().Fill(slice, args.scale, 1);
    Shift().Fill(slice, args.shift, 0);
  }

  __device__ void Prefetch(const S& share) { share.Load(args_.residual, pieces_); }

  template <int kCount>
  __device__ __forceinline__ void Write(const S& share, const float (&sums)[kCount]) {
    WithCommon(args_.activation, [&](auto activation) {
      S::ForEach([&](int span, int pixel) {
        typename S::Values y;
#pragma unroll
        for (int k = 0; k < S::kLength; ++k) {
          const float linear = fmaf(S::Sum(sums, span, pixel, k), Scale().Of(span, k), Shift().Of(span, k));
          y[k] = activation.Value(linear + pieces_[span][pixel][k]);
        }
        pieces_[span][pixel] = S::Piece::Round(y);
      });
    });
    S::ForEach([&](int span, int pixel) { share.Store(args_.out, span, pixel, pieces_[span][pixel]); });
  }

  __device__ void End(const Slice&) {}

 protected:
  const HaloDataArgs& args_;
  typename S::Pieces pieces_;  // The residual, and then the result.

 private:
  static __device__ SliceValues<S>& Scale() {
    __shared__ SliceValues<S> values;
    return values;
  }

  static __device__ SliceValues<S>& Shift() {
    __shared__ SliceValues<S> values;
    return values;
  }
};

template <typename S>
class WithMoments : public Pointwise<S> {
 public:
  using Pointwise<S>::Pointwise;

  template <int kCount>
  __device__ __forceinline__ void Write(const S& share, const float (&sums)[kCount]) {
    Pointwise<S>::Write(share, sums);
    if (!share.is_real[0]) return;
#pragma unroll
    for (int span = 0; span < S::kSpans; ++span)
      running_[span].Add(this->pieces_[span], share.is_real[1] ? 3 : 1);
  }

  // A warp's threads move their sums to the origin of its first pixel, and can then simply be added.
  __device__ void End(const Slice& slice) {
    WriteSlicePart<S>(slice, this->args_.workspace, [&](int span, int k) {
      const auto& own = running_[span];
      const float origin = __shfl_sync(~0u, own.origin[k], threadIdx.x % 4), step = own.origin[k] - origin;
      const float moved = own.sum[k] + own.count * step;
      const auto [count, sum, squares] =
          SumOverWarp<3>({{own.count, moved, own.squares[k] + step * (own.sum[k] + moved)}}).fields;
      return Moments<float>::Around(origin, count, sum, squares);
    });
  }

 private:
  RunningMoments<typename S::T, S::kLength> running_[S::kSpans];
};

template <template <typename> typename Epilogue>
cudaError_t Launch(cudaStream_t stream, const DataSchedule& schedule, const HaloDataArgs& args) {
  return (args.prologue.Acts() ? LaunchData<Epilogue, true> : LaunchData<Epilogue>)(stream, schedule, args);
}

}  // namespace

cudaError_t HaloConvolve(cudaStream_t stream, const DataSchedule& schedule, const HaloDataArgs& args) {
  return Launch<Pointwise>(stream, schedule, args);
}

cudaError_t HaloConvolveWithMoments(cudaStream_t stream, const DataSchedule& schedule,
                                    const HaloDataArgs& args) {
  if (const cudaError_t error = Launch<WithMoments>(stream, schedule, args)) return error;
  return MergeSliceParts<Moments<float>>(stream, schedule, args);
}

}  // namespace jcc

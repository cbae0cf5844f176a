// The calls of max pooling and sum pooling.
#include "handlers/call.h"
#include "kernels/norm/norm.h"
#include "kernels/pool/pool.h"

namespace jcc {
namespace {

// Takes the image that is read and the one that is written, and returns the pooled one's shape.
Shape TakeImages(Call& call, bool backward, PoolArgs& args) {
  const Array& in = call.Leading(backward ? "dy" : "x", 3);
  const int64_t batch = in.shape.front(), channels = in.shape.back();
  const int rank = call.GetAxes(args.axes);
  const Shape x = ImageShape(batch, args.axes, rank, &WindowAxis::input, channels);
  const Shape y = ImageShape(batch, args.axes, rank, &WindowAxis::output, channels);
  if (std::max({Product(x) / channels, Product(y) / channels, channels}) >= 1 << 30) {
    throw Unsupported("the pooling kernels need fewer than 2^30 pixels and channels");
  }
  for (const WindowAxis& axis : args.axes) {
    if (axis.before < 0 || axis.dilation > 1)
      throw Unsupported("the pooling kernels neither crop nor dilate");
    if (int64_t{axis.output} * axis.stride + axis.kernel + axis.input + axis.before > INT32_MAX) {
      throw Unsupported("the pooling kernels need positions below 2^31");
    }
  }
  args.type = in.type;
  args.batch = batch;
  args.channels = channels;
  args.in = call.Take(in.name, args.type, backward ? y : x);
  args.out = call.Take(backward ? "dx" : "y", args.type, backward ? x : y);
  DividePool(args, Product(backward ? x : y) / channels, call.Cores());
  return y;
}

template <bool kBackward>
Launcher Max(Call& call) {
  PoolArgs args{};
  args.winners = call.Take<uint8_t>("winners", DType::kU8, TakeImages(call, kBackward, args));
  if (1.0 * args.axes[0].kernel * args.axes[1].kernel * args.axes[2].kernel > kMostMaxPoolTaps) {
    throw Unsupported("max pooling takes windows of at most 256 pixels");
  }
  if (!kBackward && call.Has("vectors")) {
    args.per_sample = call.Flag("per_sample");
    const Shape shape =
        args.per_sample ? Shape{kVectorRows, args.batch, args.channels} : Shape{kVectorRows, args.channels};
    args.vectors = call.Take("vectors", AccumulatorType(args.type), shape);
    args.activation = call.GetActivation();
  }
  return Bound(kBackward ? MaxPoolBackward : MaxPool, args);
}

template <bool kBackward>
Launcher Sum(Call& call) {
  PoolArgs args{};
  TakeImages(call, kBackward, args);
  args.scale = call.Number("scale");
  args.divides_by_count = call.Flag("divides_by_count");
  return Bound(kBackward ? SumPoolBackward : SumPool, args);
}

}  // namespace

std::vector<Kernel> PoolKernels() {
  return {{"max_pool", "", Max<false>},
          {"max_pool_backward", "", Max<true>},
          {"sum_pool", "", Sum<false>},
          {"sum_pool_backward", "", Sum<true>}};
}

}  // namespace jcc

// The calls of max pooling and sum pooling.
#include "calls/call.h"
#include "kernels/pool/args.h"

namespace jcc {
namespace {

constexpr int kAccessBytes = 16, kMostLanes = 32;
constexpr int kMostSmallWindow = 3;  // Along each axis of a plane.

class PoolCall {
 public:
  // Takes the image that is read and the one that is written.
  PoolCall(Call& call, bool backward) : walks_inputs_(backward) {
    const Array& in = call.Leading(backward ? "dy" : "x", 3);
    const int64_t batch = in.shape.front(), channels = in.shape.back();
    const int rank = call.GetAxes(args.axes);
    const Shape x = ImageShape(batch, args.axes, rank, &WindowAxis::input, channels);
    y = ImageShape(batch, args.axes, rank, &WindowAxis::output, channels);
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
    type = in.type;
    args.batch = batch;
    args.channels = channels;
    args.in = call.Take(in.name, type, backward ? y : x);
    args.out = call.Take(backward ? "dx" : "y", type, backward ? x : y);
    pixels_ = Product(backward ? x : y) / channels;
    tiling = Tiling::Across(channels, ItemSize(type), kAccessBytes, kMostLanes);
    tiling.blocks =
        std::min<int64_t>(CeilDiv(pixels_, tiling.BlockRows()),
                          tiling.BlocksDown(channels, call.Sms() * kResidentBlocks * kStreamingWaves));
  }

  void TakeWinners(Call& call, int most_taps) {
    args.winners = call.Take<uint8_t>("winners", DType::kU8, y);
    if (1.0 * args.axes[0].kernel * args.axes[1].kernel * args.axes[2].kernel > most_taps) {
      throw Unsupported("max pooling takes windows of at most " + std::to_string(most_taps) + " pixels");
    }
  }

  // For a backward kernel whose threads each take a pixel of y.
  void WalkOverOutputs() {
    walks_inputs_ = false;
    pixels_ = Product(y) / args.channels;
    tiling.blocks = std::min<int64_t>(tiling.blocks, CeilDiv(pixels_, tiling.BlockRows()));
  }

  // With several `parts`, the threads cover only the first part of the channels.
  Launch Gather(const KernelSource& source, int parts = 1) const {
    auto size = [&](int i) { return Divisor(walks_inputs_ ? args.axes[i].input : args.axes[i].output); };
    auto stride = [&](int i) { return Divisor(args.axes[i].stride); };
    const PoolPixels pixels{args, {size(0), size(1), size(2)}, {stride(0), stride(1), stride(2)}, pixels_};
    Tiling of_part = tiling;
    of_part.lanes = std::min(tiling.lanes, args.channels / parts / tiling.width);
    return {source, of_part.Grid(args.channels / parts), of_part.Block(), pixels};
  }

  PoolArgs args{};
  DType type;
  Tiling tiling;
  Shape y;

 private:
  bool walks_inputs_;
  uint32_t pixels_;  // Those that the threads walk over.
};

template <bool kShared>
Launches Max(Call& call) {
  PoolCall pool(call, false);
  PoolArgs& args = pool.args;
  pool.TakeWinners(call, kShared ? kMostSharedTaps : kMostMaxPoolTaps);
  const Argument rule = Apply(kShared ? "Ties" : "Contest", {pool.type, pool.tiling.width});
  if (!call.Has("vectors")) {
    args.bias = call.TakeIfGiven("bias", AccumulatorType(pool.type), {args.channels});
    const auto& [depth, height, width] = args.axes;
    if (!kShared && depth.kernel == 1 && std::max(height.kernel, width.kernel) <= kMostSmallWindow) {
      return {pool.Gather(
          Instance("pool/max.cuh", "SmallMaxPoolKernel",
                   {pool.type, pool.tiling.width, height.kernel, width.kernel, call.Has("bias")}))};
    }
    return {pool.Gather(
        Instance("pool/max.cuh", "MaxPoolKernel", {pool.type, pool.tiling.width, rule, call.Has("bias")}))};
  }
  const Activation activation = call.GetActivation();
  args.per_sample = call.Flag("per_sample");
  const Shape shape =
      args.per_sample ? Shape{kVectorRows, args.batch, args.channels} : Shape{kVectorRows, args.channels};
  args.vectors = call.Take("vectors", AccumulatorType(pool.type), shape);
  args.alpha = activation.alpha;
  return {pool.Gather(Instance("pool/max.cuh", "NormMaxPoolKernel",
                               {pool.type, pool.tiling.width, rule, activation.For(pool.type)}))};
}

bool HalvesPlanes(const PoolArgs& args) {
  const auto& [depth, height, width] = args.axes;
  auto halves = [](const WindowAxis& axis) {
    return axis.stride == 2 && axis.kernel <= 3 && axis.before < 2;
  };
  return depth.kernel == 1 && depth.stride == 1 && depth.before == 0 && depth.input == depth.output &&
         halves(height) && halves(width);
}

Launches MaxBackward(Call& call) {
  PoolCall pool(call, true);
  const PoolArgs& args = pool.args;
  pool.TakeWinners(call, kMostMaxPoolTaps);
  auto kernel = [&](const char* name) {
    return Instance("pool/max_backward.cuh", name, {pool.type, pool.tiling.width});
  };
  if (!HalvesPlanes(args)) return {pool.Gather(kernel("MaxPoolBackwardKernel"))};
  auto squares = [&](int i) { return Divisor(CeilDiv(args.axes[i].before + args.axes[i].input, 2)); };
  const uint32_t count = args.batch * args.axes[0].input * squares(1).value * squares(2).value;
  Tiling& tiling = pool.tiling;
  tiling.blocks = std::min<int64_t>(tiling.blocks, CeilDiv(count, tiling.BlockRows()));
  return {{kernel("HalvingMaxPoolBackwardKernel"), tiling.Grid(args.channels), tiling.Block(),
           Squares{args, squares(1), squares(2), count}}};
}

Launches SharedMaxBackward(Call& call) {
  PoolCall pool(call, true);
  pool.TakeWinners(call, kMostSharedTaps);
  for (const WindowAxis& axis : pool.args.axes) {
    if (axis.stride != axis.kernel || axis.before + axis.input > axis.output * axis.stride) {
      throw Unsupported("ties share only where the windows cover each pixel once");
    }
  }
  pool.WalkOverOutputs();
  return {
      pool.Gather(Instance("pool/ties.cuh", "SharedMaxPoolBackwardKernel", {pool.type, pool.tiling.width}))};
}

template <bool kBackward>
Launches Sum(Call& call) {
  constexpr int kLeastPartBytes = 64;
  PoolCall pool(call, kBackward);
  pool.args.scale = call.Number("scale");
  pool.args.divides_by_count = call.Flag("divides_by_count");
  // Backwards a box is so small that finding it takes as long as adding it up, so two parts share that work.
  const bool has_halves = int64_t{pool.args.channels} * ItemSize(pool.type) % (2 * kLeastPartBytes) == 0;
  const int parts = kBackward && has_halves ? 2 : 1;
  return {pool.Gather(
      Instance("pool/sum.cuh", "SumPoolKernel", {pool.type, pool.tiling.width, kBackward, parts}), parts)};
}

}  // namespace

std::vector<Kernel> PoolKernels() {
  return {{"max_pool", "", Max<false>},       {"max_pool_backward", "", MaxBackward},
          {"shared_max_pool", "", Max<true>}, {"shared_max_pool_backward", "", SharedMaxBackward},
          {"sum_pool", "", Sum<false>},       {"sum_pool_backward", "", Sum<true>}};
}

}  // namespace jcc

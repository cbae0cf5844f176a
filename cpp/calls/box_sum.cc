// The calls of the sum of boxes that finishes an upsampling.
#include "calls/rows.h"
#include "kernels/pool/args.h"

namespace jcc {
namespace {

constexpr int kMostLanes = 32;
constexpr int kMostTaps = 16, kMostMeasuredTaps = 8;  // The moments need registers too.

BoxSumArgs TakeBoxes(Call& call, int most_taps) {
  const Array &x = call.Leading("x", 3), &y = call.Leading("y", 3);
  const int64_t batch = x.shape.front(), channels = x.shape.back();
  WindowAxis axes[3];
  const int rank = call.GetAxes(axes);
  const auto& [depth, height, width] = axes;
  const Shape out = ImageShape(batch, axes, rank, &WindowAxis::output, channels);
  if (1.0 * depth.kernel * height.kernel * width.kernel > most_taps ||
      std::max(Product(out) / channels, channels) >= 1 << 30) {
    throw Unsupported("a sum of boxes takes at most " + std::to_string(most_taps) +
                      " taps, and fewer than 2^30 pixels and channels");
  }
  const Divisor down(CeilDiv(height.output, kBoxRows));
  return {static_cast<int>(channels),
          {depth, height, width},
          Divisor(width.output),
          down,
          Divisor(depth.output),
          static_cast<uint32_t>(batch * depth.output * down.value * width.output),
          call.Take("x", x.type, ImageShape(batch, axes, rank, &WindowAxis::input, channels)),
          call.TakeIfGiven("bias", AccumulatorType(y.type), {channels}),
          call.Take("y", y.type, out),
          call.TakeIfGiven("remainder", y.type, out)};
}

DType WiderType(const Call& call) {
  const DType x = call.Find("x").type, y = call.Find("y").type;
  return ItemSize(x) < ItemSize(y) ? y : x;
}

Launch Sum(const char* kernel, const Call& call, const BoxSumArgs& args, const Tiling& tiling) {
  const auto& [depth, height, width] = args.axes;
  return {Instance("pool/box_sum.cuh", kernel,
                   {call.Find("x").type, call.Find("y").type, tiling.width, depth.kernel, height.kernel,
                    width.kernel}),
          tiling.Grid(args.channels, args.moments.samples), tiling.Block(), args};
}

Launches BoxSum(Call& call) {
  const BoxSumArgs args = TakeBoxes(call, kMostTaps);
  Tiling tiling = Tiling::Across(args.channels, ItemSize(WiderType(call)), kAccessBytes, kMostLanes);
  tiling.blocks = std::min<int64_t>(CeilDiv(args.bands, tiling.BlockRows()), kMostBlocks);
  return {Sum("BoxSumKernel", call, args, tiling)};
}

Launches MeasuredBoxSum(Call& call) {
  BoxSumArgs args = TakeBoxes(call, kMostMeasuredTaps);
  const bool per_sample = call.Flag("per_sample");
  const Array& y = call.Find("y");
  const int64_t batch = y.shape.front();
  // Blocks share the bands as they would share an image's pixels.
  Array bands = y;
  bands.type = WiderType(call);
  bands.shape = {batch, args.bands / batch, args.channels};
  Tiling tiling = DivideRows(args.moments, bands, per_sample, true, kAccessBytes, call.Sms());
  args.bands = args.moments.rows;

  const DType wide = AccumulatorType(y.type);
  const Shape shape =
      per_sample ? Shape{kMomentFields, batch, args.channels} : Shape{kMomentFields, args.channels};
  args.moments.reduced = call.Take("moments", wide, shape);
  const Launches merge = MergeOfRows(call, args.moments, tiling, Reduced::Moments(y.type), wide);
  return Before(Sum("MeasuredBoxSumKernel", call, args, tiling), merge);
}

}  // namespace

std::vector<Kernel> BoxSumKernels() {
  return {{"box_sum", "", BoxSum}, {"measured_box_sum", "", MeasuredBoxSum}};
}

}  // namespace jcc
